//! What requests, grammars and replies draw on the node's memory.

use covey_actors::Budget;
use covey_memory::{Priority, RequestMemory};
use covey_proto::{FailureKind, peer::finished::Reason};
use serde_json::{Value, json};

use super::{
    fixture::{self, END, says},
    harness::{Answer, CHAT, COMPLETIONS, CONTEXT, Cluster, chat, conversation},
};
use crate::GatewayConfig;

const MIB: usize = 1 << 20;

fn start(own_bytes: usize) -> (Cluster, RequestMemory) {
    let memory = RequestMemory::new(own_bytes, &Budget::new(0), || ());
    let config = GatewayConfig { memory: memory.clone(), ..GatewayConfig::default() };
    (Cluster::with(config, fixture::header()), memory)
}

fn messages(count: usize) -> Value {
    json!({"messages": vec![json!({"role": "user", "content": "a"}); count]})
}

fn under(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
}

fn wide_schema(properties: usize) -> Value {
    let properties = (0..properties).map(|n| (format!("p{n}"), json!({"type": "string"})));
    json!({"type": "object", "properties": Value::from_iter(properties)})
}

#[actix::test]
async fn a_request_or_a_grammar_that_can_never_fit_is_a_413_that_names_the_flag() {
    let (mut cluster, _) = start(2 * MIB);
    for fields in [messages(1500), under(wide_schema(400)), json!({"user": "x".repeat(MIB)})] {
        let answer = cluster.chat(fields, &[]).await;
        assert!(answer.status == 413 && answer.text.contains("--memory"), "{}", answer.text);
    }
    assert_eq!(cluster.chat(json!({}), &[END]).await.status, 200);
}

#[actix::test]
async fn text_that_is_never_rendered_needs_only_the_memory_to_parse_it() {
    let answer = start(16 * MIB).0.chat(json!({"user": "x".repeat(2 * MIB)}), &[END]).await;
    assert_eq!(answer.status, 200);
}

#[actix::test]
async fn a_large_request_waits_for_memory_while_a_plain_chat_passes_it() {
    let (mut cluster, memory) = start(16 * MIB);
    let others = memory.lease();
    others.try_grow_to(12 * MIB, Priority::Low).unwrap();
    let large = cluster.begin(chat(under(wide_schema(100))));
    let plain = cluster.chat(json!({}), &[END]).await;
    assert!(plain.status == 200 && plain.submits.len() == 1 && !large.is_finished());
    drop(others);
    let submit = cluster.submitted().await;
    cluster.play(&submit, &says("{}"));
    assert_eq!(Answer::of(large).await.status, 200);
}

#[actix::test]
async fn a_reply_holds_its_memory_until_it_has_been_sent_and_cannot_outgrow_the_node() {
    let (mut cluster, memory) = start(4 * MIB);
    let (response, submit) = cluster.running(chat(json!({})), "ab").await;
    cluster.finish(&submit, Reason::Length);
    let response = response.await.unwrap();
    assert!(memory.used_bytes() > 0 && response.headers().contains_key("content-length"));
    drop(response);
    let scored = json!({"logprobs": true, "top_logprobs": 2, "n": 64, "max_tokens": 100});
    assert_eq!(cluster.chat(scored, &[97; 100]).await.status, 413);
}

#[actix::test]
async fn a_constraint_holds_memory_on_the_coordinator_for_as_long_as_it_lives() {
    let (mut gateway, _) = start(64 * MIB);
    let submit = gateway.chat(under(wide_schema(400)), &says("{}")).await.submits.remove(0);
    let (coordinator, memory) = start(64 * MIB);
    let constraint = coordinator.compile(&submit).await.unwrap();
    assert!(memory.used_bytes() > MIB / 4);
    drop(constraint);
    assert_eq!(memory.used_bytes(), 0);
    let failure = start(MIB).0.compile(&submit).await.err().unwrap();
    assert!(failure.kind() == FailureKind::Invalid && failure.message.contains("--memory"));
}

#[actix::test]
async fn a_prompt_far_beyond_the_context_is_refused_with_too_little_memory_to_tokenize_it() {
    let long = "word ".repeat(MIB / 2);
    let cases = [
        (CHAT, conversation(messages(100_001)), "at least 100001", 8),
        (COMPLETIONS, json!({"prompt": long}), "over", 32),
        (CHAT, json!({"messages": [{"role": "user", "content": long}]}), "over", 32),
        (COMPLETIONS, json!({"prompt": "a".repeat(9000)}), "has 9000 tokens", 8),
    ];
    for (path, body, length, mebibytes) in cases {
        let answer = start(mebibytes * MIB).0.post(path, body, &[]).await;
        assert_eq!(answer.json(400)["error"]["code"], "context_length_exceeded");
        assert!(answer.text.contains(length) && answer.text.contains(&CONTEXT.to_string()));
    }
}
