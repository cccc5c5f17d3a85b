//! Embeddings, in OpenAI's dialect and in Ollama's.

use covey_proto::peer::{Manners, Pooling};
use data_encoding::BASE64;
use serde_json::json;

use super::{
    fixture::{self, END, ids},
    harness::{CONTEXT, Cluster, found},
};
use crate::GatewayConfig;

const ROUTE: &str = "/v1/embeddings";

#[actix::test]
async fn vectors_come_in_order_as_floats_or_as_little_endian_base64() {
    let mut cluster = Cluster::start();
    let texts: Vec<_> = (1..=130).map(|length| "a".repeat(length)).collect();
    let reply = cluster.post(ROUTE, json!({"input": texts}), &[]).await.json(200);
    let lengths: Vec<_> = (1..=130).map(f64::from).collect();
    assert_eq!(found(reply["data"].as_array().unwrap(), "/embedding/2"), json!(lengths));
    assert_eq!(reply["data"][129]["index"], 129);
    assert_eq!(reply["usage"]["total_tokens"], 130 * 131 / 2);

    let body = json!({"input": [7, 8], "encoding_format": "base64", "dimensions": 2});
    let reply = cluster.post(ROUTE, body, &[]).await.json(200);
    let bytes = [0.6_f32, 0.8].map(f32::to_le_bytes).concat();
    assert_eq!(reply["data"][0]["embedding"], BASE64.encode(&bytes));
}

#[actix::test]
async fn the_file_decides_the_pooling_and_the_closing_token() {
    let cases = [(None, Pooling::Last), (Some(1_u32), Pooling::Mean), (Some(2), Pooling::First)];
    for (stated, pooling) in cases {
        let mut header = fixture::header();
        header.metadata.insert("tokenizer.ggml.add_eos_token", true);
        if let Some(stated) = stated {
            header.metadata.insert("llama.pooling_type", stated);
        }
        let mut cluster = Cluster::with(GatewayConfig::default(), header);
        let submit = &cluster.post(ROUTE, json!({"input": "<|im_end|>"}), &[]).await.submits[0];
        assert_eq!((submit.pooling(), submit.max_tokens), (pooling, 0));
        assert_eq!(submit.prompt, [ids("<|im_end|>"), vec![END]].concat());
    }
    let mut header = fixture::header();
    header.metadata.insert("llama.pooling_type", 4_u32);
    let answer = Cluster::with(GatewayConfig::default(), header)
        .post(ROUTE, json!({"input": "a"}), &[])
        .await;
    assert_eq!(answer.json(400)["error"]["param"], "model");
}

#[actix::test]
async fn a_bad_field_is_a_400_that_names_it() {
    let cases = [
        (json!({}), "input"),
        (json!({"input": ["a", ""]}), "input"),
        (json!({"input": [9999]}), "input"),
        (json!({"input": vec!["a"; 2049]}), "input"),
        (json!({"input": "a".repeat(3000)}), "input"),
        (json!({"input": "a", "encoding_format": "hex"}), "encoding_format"),
        (json!({"input": "a", "dimensions": 4}), "dimensions"),
    ];
    let mut cluster = Cluster::start();
    for (body, field) in cases {
        assert_eq!(cluster.post(ROUTE, body, &[]).await.json(400)["error"]["param"], field);
    }
}

#[actix::test]
async fn ollama_has_both_of_its_routes_and_cuts_a_text_unless_told_not_to() {
    let mut cluster = Cluster::start();
    let mut body = json!({"input": ["a", "a".repeat(3000)]});
    let reply = cluster.post("/api/embed", body.clone(), &[]).await.json(200);
    assert_eq!(reply["embeddings"], json!([[3.0, 4.0, 1.0], [3.0, 4.0, f64::from(CONTEXT)]]));
    body["truncate"] = false.into();
    assert_eq!(cluster.post("/api/embed", body, &[]).await.status, 400);
    let reply = cluster.post("/api/embeddings", json!({"prompt": "ab"}), &[]).await.json(200);
    assert_eq!(reply, json!({"embedding": [3.0, 4.0, 2.0]}));
}

#[actix::test]
async fn ollama_has_a_vector_for_each_text_of_a_list_and_none_for_no_input() {
    let mut cluster = Cluster::start();
    let answer = cluster.post("/api/embed", json!({"input": ["", "plum", "  "]}), &[]).await;
    let vectors = json!([[3.0, 4.0, 1.0], [3.0, 4.0, 4.0], [3.0, 4.0, 2.0]]);
    assert_eq!(answer.json(200)["embeddings"], vectors);
    for input in [json!(null), json!(""), json!([])] {
        let reply = cluster.post("/api/embed", json!({"input": input}), &[]).await.json(200);
        assert_eq!(reply["embeddings"], json!([]));
        assert_eq!(reply["model"], "m");
    }
    let reply = cluster.post("/api/embeddings", json!({"prompt": ""}), &[]).await.json(200);
    assert_eq!(reply, json!({"embedding": []}));
}

#[actix::test]
async fn the_default_model_never_embeds_under_another_name() {
    let mut cluster = Cluster::start();
    cluster.set_manners(Manners { is_default: true, ..Manners::default() });
    for route in [ROUTE, "/api/embed", "/api/embeddings"] {
        for (name, status) in [("an-embedder", 404), ("m", 200)] {
            let body = json!({"model": name, "input": "a", "prompt": "a"});
            assert_eq!(cluster.post(route, body, &[]).await.status, status, "{route}");
        }
    }
}
