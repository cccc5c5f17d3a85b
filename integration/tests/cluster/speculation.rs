//! Speculative decoding and quantized KV, through the command and the API.

use covey_integration::{Cluster, Launch, covey, refusal, stdout_of};
use covey_model::Synthetic;
use serde_json::{Value, json};

use crate::{
    streams::{a_stream_outlives, long_model},
    support::{ModelFile, answers, completion, prose},
};

/// Widens a model's attention heads, so that their KV can be quantized.
pub fn wide(recipe: Synthetic) -> Synthetic {
    Synthetic { hidden_size: 128, ..recipe }
}

const FIXED: [&str; 4] = ["--draft-depth", "3", "--draft-windows", "3"];

#[tokio::test]
async fn a_draft_model_changes_no_token_through_remote_experts_a_stop_string_or_a_loss() {
    let mut cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let model = long_model(wide(Synthetic::moe()));
    let a = &cluster.nodes[0];
    let mut stopped = completion("Once", 300, 0.0);
    a.load(&model.path, &["--draft", "off", "--kv-type", "kvarn3"]).unwrap();
    let whole = a.api().post("/v1/completions", &stopped).await.unwrap();
    stopped["stop"] = whole["choices"][0]["text"]
        .as_str()
        .unwrap()
        .chars()
        .skip(40)
        .take(3)
        .collect::<String>()
        .into();
    let ask = async || {
        (
            answers(&a.api()).await,
            a.api().post("/v1/completions", &stopped).await.unwrap()["choices"].take(),
        )
    };
    let expected = ask().await;

    for split in ["experts", "pipeline"] {
        // The model drafts for itself, and is wrong only where the two KV types give different
        // tokens.
        let flags = ["--draft", &model.path, "--kv-type", "kvarn3", "--split", split];
        a.load(&model.path, &[&flags[..], &FIXED].concat()).unwrap();
        a.await_status(|status| {
            status["models"][1]["name"] == "m:draft" && status["models"][1]["state"] == "ready"
        })
        .await
        .unwrap();
        assert_eq!(ask().await, expected, "{split}");
        let reply = a.api().post("/v1/completions", &completion("Once", 100, 0.0)).await.unwrap();
        let [drafted, accepted] =
            ["draft_n", "draft_n_accepted"].map(|key| reply["timings"][key].as_u64().unwrap());
        assert!(accepted > 70 && drafted >= accepted, "{}", reply["timings"]);
    }
    let mut plain = completion("Once", 20, 0.0);
    plain["draft_depth"] = 0.into();
    assert_eq!(a.api().post("/v1/completions", &plain).await.unwrap()["timings"]["draft_n"], 0);

    let kept = refusal(&mut a.command(&["model", "unload", "m:draft"]).unwrap()).unwrap();
    assert!(kept.contains("drafts for"), "{kept}");

    let mut b = cluster.nodes.pop().unwrap();
    let a = &cluster.nodes[0];
    a_stream_outlives(a, || b.kill().unwrap()).await;
    a.run(&["model", "unload", "m"]).unwrap();
    a.await_status(|status| status["models"] == json!([])).await.unwrap();
}

#[tokio::test]
async fn a_pause_takes_packed_kv_slots_and_an_mtp_head_along() {
    let is_hybrid = |recipe: &Synthetic| {
        recipe.header().unwrap().tensors.iter().any(|tensor| tensor.name.contains("ssm"))
    };
    let model = long_model(wide(Synthetic::every_family().find(is_hybrid).unwrap()));
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let [a, b] = &cluster.nodes[..] else { unreachable!() };
    a.load(&model.path, &[&["--layers", "a=1,b=3", "--kv-type", "q8_0"][..], &FIXED].concat())
        .unwrap();
    let request = completion(&prose()[..1000], 8, 0.9);
    let first = a.api().post("/v1/completions", &request).await.unwrap();
    a_stream_outlives(a, || drop(b.run(&["node", "pause"]).unwrap())).await;
    let again = a.api().post("/v1/completions", &request).await.unwrap();
    assert_eq!(again["choices"], first["choices"]);
    assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 800);
}

#[tokio::test]
async fn another_vocabulary_and_an_impossible_kv_type_are_refused_with_the_reason() {
    let node = Launch::named("a").start().await.unwrap();
    let model = long_model(Synthetic::dense());
    let other = ModelFile::made_by(|path| {
        let mut bytes = std::fs::read(&model.path).unwrap();
        let token = bytes.windows(9).position(|window| window == b"\x01\0\0\0\0\0\0\0q").unwrap();
        bytes[token + 8] = b'r';
        std::fs::write(path, bytes).unwrap();
    });
    for (flags, reason) in [
        (["--draft", &other.path], "another vocabulary"),
        (["--kv-type", "q8_0"], "not a multiple of 32"),
        (["--kv-type", "kvarn7"], "is not a KV type"),
        (["--draft-windows", "0"], "from 1 to 16"),
    ] {
        let message =
            refusal(node.command(&["model", "load", &model.path]).unwrap().args(flags)).unwrap();
        assert!(message.contains(reason), "{message}");
    }
    assert_eq!(node.status().unwrap()["models"], json!([]));
}

#[tokio::test]
async fn a_context_that_does_not_fit_is_told_of_a_kv_type_that_does() {
    let node = Launch::named("a").with(&["--memory", "200MiB"]).start().await.unwrap();
    let model = long_model(wide(Synthetic::dense()));
    let load = |flags: &[&str]| {
        node.command(&[&["model", "load", &model.path, "--context", "300000"], flags].concat())
            .unwrap()
    };
    assert!(refusal(&mut load(&[])).unwrap().contains("use --kv-type kvarn4"));
    stdout_of(&mut load(&["--kv-type", "kvarn4"])).unwrap();
}

#[test]
fn perplexity_diverges_less_with_more_bits_and_not_at_all_from_itself() {
    let model = long_model(wide(Synthetic::dense()));
    let folder = tempfile::tempdir().unwrap();
    let score = |text: &[u8], kv_type| {
        let file = folder.path().join("text");
        let mut command = covey(&[]).unwrap();
        std::fs::write(&file, text).unwrap();
        command.args(["perplexity", &model.path, "--json", "--context", "900", "--against", "f16"]);
        command.arg(file).args(["--kv-type", kv_type]).env("COVEY_DATA_DIR", folder.path());
        command
    };
    let printed = |kv_types| stdout_of(&mut score(&prose().as_bytes()[..1500], kv_types)).unwrap();
    let scores: [Value; 4] = serde_json::from_str(&printed("f16,kvarn8,kvarn4,kvarn2")).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&printed("kvarn4")).unwrap(), scores[2]);
    let divergences =
        scores.each_ref().map(|score| score["kl_divergence"]["mean"].as_f64().unwrap());
    assert!(divergences[0] == 0.0 && divergences.is_sorted_by(|a, b| a < b), "{divergences:?}");
    assert!(scores.iter().all(|score| score["against"]["perplexity"] == scores[0]["perplexity"]));
    assert!(refusal(&mut score(b"", "f16")).unwrap().contains("too little text"));
    assert!(refusal(&mut score(b"\xff\xfe", "f16")).unwrap().contains("UTF-8"));
}
