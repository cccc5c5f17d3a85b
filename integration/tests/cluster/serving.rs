//! Grammars, embeddings, and the flags that shape what a gateway serves.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
};

use covey_formats::{GgufFile, Header, TensorSource, Writer};
use covey_integration::{Api, Cluster, Launch, refusal, stdout_of};
use covey_model::Synthetic;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use crate::support::{ModelFile, SMOLLM, await_serving, prose, python};

const CHAT: &str = "/v1/chat/completions";

fn chat(fields: Value) -> Value {
    let mut body =
        json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "seed": 7});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

#[tokio::test]
async fn a_schema_holds_across_a_pipeline_and_through_the_loss_of_its_coordinator() {
    let mut cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let model = ModelFile::synthetic(Synthetic { context: 8192, ..Synthetic::dense() });
    cluster.nodes[0].load(&model.path, &["--split", "pipeline"]).unwrap();
    let mut old = cluster.take_coordinator().unwrap();
    let api = cluster.nodes[0].api();
    await_serving(&cluster.nodes[0]).await;
    let word = json!({"type": "string", "pattern": "^[a-z]{5}$"});
    let schema = json!({"type": "array", "items": word, "minItems": 200, "maxItems": 200});
    let request = chat(
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
    );

    let calm = api.post(CHAT, &request).await.unwrap();
    let calm = calm["choices"][0]["message"]["content"].as_str().unwrap();
    let words: Vec<String> = serde_json::from_str(calm).unwrap();
    assert!(words.len() == 200 && words.iter().all(|word| word.len() == 5) && words[0] != words[1]);

    let mut events = api.stream(CHAT, request).await.unwrap();
    let mut all: Vec<_> = events.by_ref().take(10).try_collect().await.unwrap();
    old.kill().unwrap();
    all.extend(events.try_collect::<Vec<_>>().await.unwrap());
    let text = all.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str());
    assert_eq!(text.collect::<String>(), calm);
    assert!(cluster.nodes[0].status().unwrap()["coordinator"] != old.name());
}

#[tokio::test]
async fn a_top_p_of_zero_leaves_only_the_best_token() {
    let node = Launch::named("a").start().await.unwrap();
    let model = ModelFile::synthetic(Synthetic::dense());
    node.load(&model.path, &[]).unwrap();
    let mut replies = Vec::new();
    for (temperature, top_p) in [(0, 1), (2, 0), (2, 1)] {
        let request = chat(json!({"temperature": temperature, "top_p": top_p, "max_tokens": 16}));
        replies.push(node.api().post(CHAT, &request).await.unwrap()["choices"].take());
    }
    assert!(replies[0] == replies[1] && replies[1] != replies[2]);
}

#[tokio::test]
async fn load_flags_give_a_default_model_another_template_and_generic_tools() {
    let node = Launch::named("a").start().await.unwrap();
    let api = node.api();
    let model = ModelFile::synthetic(Synthetic::dense());
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let call = chat(json!({"model": "other", "tools": tools, "tool_choice": "required",
        "parallel_tool_calls": false, "thinking_budget_tokens": 6}));
    node.load(&model.path, &[]).unwrap();
    assert_eq!(api.send(CHAT, call.to_string()).await.unwrap().status(), 404);

    let path = node.data_dir().join("template.jinja");
    let flags =
        ["--default", "--tool-format", "generic", "--chat-template", path.to_str().unwrap()];
    fs::write(&path, " \n").unwrap();
    let load = [&["model", "load", &model.path], &flags[..]].concat();
    assert!(refusal(&mut node.command(&load).unwrap()).unwrap().contains("is empty"));
    fs::write(&path, "{% for message in messages %}{{ message.content }}{% endfor %}<think>")
        .unwrap();
    node.load(&model.path, &flags).unwrap();
    let reply = api.post(CHAT, &call).await.unwrap();
    let function = &reply["choices"][0]["message"]["tool_calls"][0]["function"];
    assert_eq!(function, &json!({"name": "f", "arguments": "{}"}), "{reply}");
    // The count is the budget plus the seven tokens of the closing marker.
    assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 6 + 7);
}

#[tokio::test]
async fn https_is_served_to_listed_hosts_and_origins_and_the_command_still_works() {
    let folder = tempfile::tempdir().unwrap();
    let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let files =
        [("cert", pair.cert.pem()), ("key", pair.key_pair.serialize_pem())].map(|(name, pem)| {
            fs::write(folder.path().join(name), pem).unwrap();
            format!("--tls-{name}={}", folder.path().join(name).display())
        });
    let access = ["--allow-host", "llm.example", "--allow-origin", "https://page.example"];
    let node =
        Launch::named("a").with(&[&files[0], &files[1]]).with(&access).start().await.unwrap();
    let model = ModelFile::synthetic(Synthetic { context: 128, ..Synthetic::dense() });
    node.load(&model.path, &[]).unwrap();

    let root = reqwest::Certificate::from_der(pair.cert.der()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap();
    let cases = [
        ("host", "llm.example", 200),
        ("host", "a.local", 200),
        ("host", "other.example", 403),
        ("origin", "https://page.example", 200),
        ("origin", "https://other.example", 403),
    ];
    for (name, value, status) in cases {
        let request = client.get(format!("https://{}/v1/models", node.api_address()));
        assert_eq!(request.header(name, value).send().await.unwrap().status(), status, "{value}");
    }
    assert!(node.api().send(CHAT, String::new()).await.is_err());
    node.run(&["run", "m", "Hi"]).unwrap();
}

#[tokio::test]
async fn a_client_that_sends_all_of_an_oversized_body_before_it_reads_learns_why_it_was_refused() {
    let node = Launch::named("a").start().await.unwrap();
    let body = vec![b' '; 32 << 20];
    let mut socket = TcpStream::connect(node.api_address()).unwrap();
    write!(socket, "POST {CHAT} HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
    socket.write_all(&body).unwrap();
    let reply = io::read_to_string(socket).unwrap();
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("over 8 MiB"), "{reply}");
}

/// Copies a model into a file that states its pooling by llama.cpp's number.
fn with_pooling(model: &ModelFile, pooling: u32) -> ModelFile {
    ModelFile::made_by(|path| {
        let file = GgufFile::open(&model.path).unwrap();
        let mut metadata = file.header().metadata.clone();
        metadata.insert("llama.pooling_type", pooling);
        let header = Header::new(metadata, file.header().tensors.clone()).unwrap();
        let mut writer = Writer::create(path, &header).unwrap();
        let bytes = fs::read(&model.path).unwrap();
        let start = file.header().data_offset();
        for tensor in &file.header().tensors {
            writer
                .write(&bytes[(start + tensor.offset) as usize..][..tensor.bytes() as usize])
                .unwrap();
        }
        writer.finish().unwrap();
    })
}

async fn embed(api: &Api, texts: &[&str]) -> Vec<f64> {
    let mut reply =
        api.post("/v1/embeddings", &json!({"model": "m", "input": texts})).await.unwrap();
    serde_json::from_value(reply["data"][0]["embedding"].take()).unwrap()
}

#[tokio::test]
async fn an_embedding_has_the_same_bits_on_one_node_and_on_two_in_any_batch() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let node = &cluster.nodes[0];
    let text = &prose()[..900];
    let plain = ModelFile::synthetic(Synthetic { context: 1024, ..Synthetic::dense() });
    let mut vectors = Vec::new();
    for model in [with_pooling(&plain, 1), plain] {
        node.load(&model.path, &["--layers", "a=4"]).unwrap();
        let alone = embed(&node.api(), &[text]).await;
        node.load(&model.path, &["--layers", "b=1,a=3"]).unwrap();
        for _ in 0..2 {
            assert_eq!(embed(&node.api(), &[text, "a pear", &text[..300]]).await, alone);
        }
        vectors.push(alone);
    }
    assert!(vectors[0].len() == 64 && vectors[0] != vectors[1]);
}

#[tokio::test]
#[ignore = "needs the hub, and Python with transformers"]
async fn embeddings_agree_with_transformers() {
    let text = &prose()[..1000];
    let expected = stdout_of(python("transformers_embeddings.py").args([SMOLLM, text])).unwrap();
    let expected: Value = serde_json::from_str(&expected).unwrap();
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let plain = ModelFile::converted(SMOLLM, "f16");
    for (way, pooling) in [("mean", 1), ("first", 2), ("last", 3)] {
        let model = with_pooling(&plain, pooling);
        cluster.nodes[0].load(&model.path, &["--split", "pipeline"]).unwrap();
        let ours = embed(&cluster.nodes[0].api(), &[text]).await;
        let pairs = ours.iter().zip(expected[way].as_array().unwrap());
        let cosine: f64 = pairs.map(|(ours, theirs)| ours * theirs.as_f64().unwrap()).sum();
        println!("{way}: cosine {cosine:.7}");
        assert!(cosine > 0.9999);
    }
}
