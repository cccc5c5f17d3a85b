//! Ollama's API.

use std::sync::Arc;

use covey_proto::{
    Failure, FailureKind,
    admin::{LoadProgress, Model, NodeProgress, Stage, StatusResponse},
    peer::{Progress, Submit, admin_call, admin_reply::Reply, model_source::Place},
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::{
    fixture::{BUSY_HISTORY, BUSY_TURN, END, says, spell},
    harness::{
        CONTEXT, Cluster, broken_stream, conversation, found, joined, keep_alive, merge, post,
    },
};
use crate::GatewayConfig;

const CHAT: &str = "/api/chat";

fn with_tool(fields: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    conversation(merge(json!({"model": "m:latest", "tools": tools}), fields))
}

#[actix::test]
async fn a_chat_streams_unless_told_not_to_and_its_message_is_valid_as_history() {
    let mut cluster = Cluster::agent();
    let lines = cluster.post(CHAT, with_tool(json!({})), &says(BUSY_TURN)).await.lines();
    assert_eq!(
        [joined(&lines, "/message/thinking"), joined(&lines, "/message/content")],
        ["Hm.", "Wait."]
    );
    assert_eq!(
        found(&lines, "/message/tool_calls/0/function/arguments"),
        json!([{"a": 1}, {"a": 2}])
    );
    assert_eq!(lines.iter().position(|line| line["done"] == true), Some(lines.len() - 1));

    let reply =
        cluster.post(CHAT, with_tool(json!({"stream": false})), &says(BUSY_TURN)).await.json(200);
    assert_eq!([&reply["prompt_eval_count"], &reply["eval_count"]], [12, BUSY_TURN.len() + 1]);
    let messages = json!([reply["message"], {"role": "tool", "content": "one"}, {"role": "tool", "content": "two"}]);
    let answer =
        cluster.post(CHAT, with_tool(json!({"messages": messages, "think": true})), &[END]).await;
    assert_eq!(answer.prompt(), format!("[f]{BUSY_HISTORY}True"));
}

#[actix::test]
async fn a_result_finds_its_call_by_id_or_by_name() {
    let calls = ["f", "g", "g"].into_iter().zip(["a", "b", "c"]);
    let calls: Value =
        calls.map(|(name, id)| json!({"id": id, "function": {"name": name}})).collect();
    let messages = json!([
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "tool_name": "g", "content": "3"},
        {"role": "tool", "tool_name": "g", "content": "2"},
        {"role": "tool", "content": "1"},
    ]);
    let answer = Cluster::agent().post(CHAT, json!({"messages": messages}), &[END]).await;
    assert!(answer.prompt().ends_with("<tool:1><tool:2><tool:3>"), "{}", answer.prompt());
}

#[actix::test]
async fn a_developer_is_the_system() {
    let body = json!({"messages": [{"role": "developer", "content": "Be brief."}]});
    assert_eq!(Cluster::agent().post(CHAT, body, &[END]).await.prompt(), "<system:Be brief.>");
}

#[actix::test]
async fn generate_takes_a_templated_prompt_a_raw_one_or_none() {
    let mut cluster = Cluster::agent();
    let body = json!({"prompt": "Hi", "system": "Be brief.", "options": {"num_predict": 1}});
    let answer = cluster.post("/api/generate", body, &says("ab")).await;
    assert_eq!(answer.prompt(), "<system:Be brief.><user:Hi>");
    assert_eq!(
        joined(&answer.lines(), "/response") + &joined(&answer.lines(), "/done_reason"),
        "alength"
    );
    assert_eq!(
        cluster.post("/api/generate", json!({"prompt": "Hi", "raw": true}), &[END]).await.prompt(),
        "Hi"
    );
    assert_eq!(
        cluster.post("/api/generate", json!({}), &[]).await.json(200)["done_reason"],
        "load"
    );
}

#[actix::test]
async fn a_role_may_be_in_any_case() {
    let body =
        json!({"messages": [{"role": "SYSTEM", "content": "A"}, {"role": "User", "content": "B"}]});
    assert_eq!(Cluster::agent().post(CHAT, body, &[END]).await.prompt(), "<system:A><user:B>");
}

#[actix::test]
async fn generate_goes_on_from_the_context_that_it_gave() {
    const ROUTE: &str = "/api/generate";
    let mut cluster = Cluster::start();
    let lines = cluster.post(ROUTE, json!({"prompt": "Hi"}), &says("Hello")).await.lines();
    let context = &lines.last().unwrap()["context"];
    let body = json!({"prompt": "More", "context": context, "stream": false});
    let answer = cluster.post(ROUTE, body, &says("Yes")).await;
    let prompt = "<user\nHi><assistant\nHello><user\nMore><assistant\n";
    assert_eq!(answer.prompt(), prompt);
    let context: Vec<u32> = serde_json::from_value(answer.json(200)["context"].take()).unwrap();
    assert_eq!(spell(&context), format!("{prompt}Yes"));

    let raw = json!({"prompt": "Hi", "raw": true, "stream": false});
    assert_eq!(cluster.post(ROUTE, raw.clone(), &[END]).await.json(200).get("context"), None);
    for body in [merge(raw, json!({"context": [1]})), json!({"prompt": "Hi", "context": [9999]})] {
        let answer = cluster.post(ROUTE, body, &[]).await;
        assert!(answer.status == 400 && answer.text.contains("`context`"), "{}", answer.text);
    }
}

#[actix::test]
async fn a_running_model_shows_how_much_of_it_is_on_gpus() {
    let status = |_| {
        let stage = |device: &str, weight_bytes| Stage {
            device: device.into(),
            weight_bytes,
            kv_bytes: 5,
            ..Stage::default()
        };
        let stages = vec![stage("cpu", 100), stage("a card", 20)];
        let models = vec![Model { name: "m".into(), stages, ..Model::default() }];
        stream::iter([Reply::Status(StatusResponse { models, ..StatusResponse::default() })])
            .boxed()
    };
    let config = GatewayConfig { admin: Arc::new(status), ..GatewayConfig::default() };
    let entry = &Cluster::agent_with(config).get("/api/ps").await.json(200)["models"][0];
    assert_eq!([&entry["size"], &entry["size_vram"]], [130, 25]);
}

#[actix::test]
async fn the_penalties_see_the_last_64_tokens_unless_told_otherwise() {
    let mut cluster = Cluster::start();
    for (given, window) in [(Value::Null, 64), (json!(0), 0), (json!(9), 9), (json!(-1), u32::MAX)]
    {
        let body = conversation(json!({"options": {"repeat_last_n": given}}));
        let submit = cluster.post(CHAT, body, &[END]).await.submits.remove(0);
        assert_eq!(submit.sampling.unwrap().penalty_window, Some(window));
    }
}

#[actix::test]
async fn another_num_ctx_changes_nothing_that_the_cluster_sees() {
    let mut cluster = Cluster::start();
    let mut submits = Vec::new();
    for num_ctx in [8, 1 << 20] {
        let body =
            conversation(json!({"options": {"num_ctx": num_ctx, "seed": 1}, "keep_alive": 0}));
        submits.push(Submit {
            request: 0,
            ..cluster.post(CHAT, body, &[END]).await.submits.remove(0)
        });
    }
    assert_eq!(submits[0], submits[1]);
}

#[actix::test]
async fn models_are_described_as_chat_apps_read_them() {
    let mut cluster = Cluster::agent();
    let version = cluster.get("/api/version").await.json(200);
    assert!(
        version["version"].as_str().unwrap().split('.').all(|part| part.parse::<u32>().is_ok())
    );
    for route in ["/api/tags", "/api/ps"] {
        let entry = &cluster.get(route).await.json(200)["models"][0];
        assert_eq!([&entry["name"], &entry["model"]], ["m:latest", "m:latest"]);
    }
    let shown = cluster.post("/api/show", json!({"name": "m:latest"}), &[]).await.json(200);
    assert_eq!(shown["capabilities"], json!(["completion", "tools", "thinking"]));
    assert_eq!(shown["model_info"]["llama.context_length"], CONTEXT);
    assert_eq!(cluster.post("/api/show", json!({"model": "x"}), &[]).await.status, 404);
}

#[actix::test]
async fn a_pull_reports_its_progress_and_takes_only_the_hubs_models() {
    let loader = |request| {
        let admin_call::Request::Load(request) = request else { panic!("{request:?}") };
        let progress = Progress { activity: "downloading".into(), done_bytes: 1, total_bytes: 4 };
        let nodes = vec![NodeProgress { node: "a".into(), progress: Some(progress) }];
        let source = request.source.unwrap();
        let last = match source.place {
            Some(Place::Hub(hub)) if hub.repo == "o/r" && source.quant == "Q4_0" => {
                Reply::Model(Model::default())
            }
            _ => Reply::Failure(Failure::new(FailureKind::NotFound, "no such model")),
        };
        stream::iter([Reply::Progress(LoadProgress { nodes }), last]).boxed()
    };
    let mut cluster =
        Cluster::agent_with(GatewayConfig { admin: Arc::new(loader), ..GatewayConfig::default() });
    let mut pull = async |name| cluster.post("/api/pull", json!({"model": name}), &[]).await;
    let lines = pull("hf.co/o/r:Q4_0").await.lines();
    assert_eq!(
        found(&lines, "/status"),
        json!(["pulling manifest", "downloading on a", "success"])
    );
    assert_eq!([&lines[1]["completed"], &lines[1]["total"]], [1, 4]);
    assert_eq!(pull("o/other").await.lines().last().unwrap()["error"], "no such model");
    assert_eq!(pull("m:latest").await.lines().last().unwrap()["status"], "success");
    for name in ["/models/m.gguf", "../m", "llama3"] {
        assert_eq!(pull(name).await.status, 400, "{name}");
    }
}

#[actix::test]
async fn a_bad_request_is_refused_in_ollamas_form_and_names_its_field() {
    let cases = [
        (json!({"messages": [{"role": "user", "images": ["AA=="]}]}), "`messages[0].images[0]`"),
        (json!({"options": {"temperature": "hot"}}), "`options.temperature`"),
        (json!({"format": "yaml"}), "`format`"),
        (json!({"think": 1}), "`think`"),
    ];
    let mut cluster = Cluster::start();
    for (fields, field) in cases {
        let reply = cluster.post(CHAT, conversation(fields), &[]).await.json(400);
        assert!(reply["error"].as_str().unwrap().contains(field), "{reply}");
    }
}

#[actix::test]
async fn a_silent_stream_sends_empty_chunks_and_a_broken_one_an_error() {
    let request = || post(CHAT, conversation(json!({})));
    let chunk: Value = serde_json::from_str(&keep_alive(request(), 0).await).unwrap();
    assert_eq!((&chunk["message"]["content"], &chunk["done"]), (&json!(""), &json!(false)));
    assert_eq!(
        broken_stream(request()).await.lines().last().unwrap(),
        &json!({"error": "it went wrong"})
    );
}
