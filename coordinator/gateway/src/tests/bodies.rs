//! Request bodies that are malformed or too large.

use axum::{body::Body, http::Request};
use futures::stream;
use serde_json::json;

use super::{
    fixture::END,
    harness::{CHAT, Cluster, post},
};
use crate::limits::{MAX_BODY_BYTES, MAX_JSON_VALUES};

#[actix::test]
async fn half_an_emoji_and_a_byte_order_mark_are_read() {
    let cases = [
        (r"cut \ud83c", "cut \u{fffd}"),
        (r"\ud83c cut", "\u{fffd} cut"),
        (r"\udf50\ud83c\udf50", "\u{fffd}🍐"),
    ];
    let mut cluster = Cluster::start();
    for (escaped, text) in cases {
        let body =
            format!("\u{feff}{{\"messages\":[{{\"role\":\"user\",\"content\":\"{escaped}\"}}]}}");
        let answer = cluster.exchange(post(CHAT, body), &[END]).await;
        assert_eq!(answer.prompt(), format!("<user\n{text}><assistant\n"));
    }
}

#[actix::test]
async fn a_calls_arguments_are_mended_and_bounded_as_the_body_is() {
    let body = |arguments: &str| {
        let call = json!({"function": {"name": "f", "arguments": arguments}});
        json!({"messages": [{"role": "assistant", "tool_calls": [call, call]}]})
    };
    let mut cluster = Cluster::agent();
    let answer = cluster.chat(body(r#"{"a": "cut \ud83c"}"#), &[END]).await;
    assert!(answer.prompt().contains("f{\"a\": \"cut \u{fffd}\"}"));
    let many = format!("{{\"a\":[{}0]}}", "0,".repeat(MAX_JSON_VALUES / 2));
    assert_eq!(cluster.chat(body(&many), &[]).await.status, 413);
}

#[actix::test]
async fn malformed_json_is_one_clear_400() {
    let deep = format!("{{\"a\":{}", "[".repeat(100_000));
    let mut cluster = Cluster::start();
    for body in ["", "{", "[]", "{} {}", "{\"a\":1e999}", "model=m", &deep] {
        let error = &cluster.exchange(post(CHAT, body), &[]).await.json(400)["error"];
        let message = error["message"].as_str().unwrap();
        assert!(message.starts_with("the request body") && !message.contains('\n'), "{message}");
    }
}

#[actix::test]
async fn a_body_of_three_mebibytes_is_served() {
    let answer = Cluster::start().chat(json!({"user": "x".repeat(3 << 20)}), &[END]).await;
    assert_eq!(answer.status, 200);
}

#[actix::test]
async fn a_body_past_a_limit_is_a_413_whether_or_not_it_declares_its_length() {
    let mebibytes = (0..64).map(|_| Ok::<_, std::io::Error>(vec![b' '; 1 << 20]));
    let bodies = [
        Body::from(vec![b' '; MAX_BODY_BYTES + 1]),
        Body::from_stream(stream::iter(mebibytes)),
        Body::from(format!("{{\"a\":[{}0]}}", "0,".repeat(MAX_JSON_VALUES))),
    ];
    let mut cluster = Cluster::start();
    for body in bodies {
        let answer = cluster.exchange(Request::post(CHAT).body(body).unwrap(), &[]).await;
        assert_eq!(answer.json(413)["error"]["code"], "request_too_large");
    }
}
