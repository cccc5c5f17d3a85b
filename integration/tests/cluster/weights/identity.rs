//! Files that have one header and one path, but other weights.

use std::fs;

use covey_formats::GgufFile;
use covey_integration::{Cluster, Node, eventually, stdout_of};
use covey_model::Synthetic;
use serde_json::Value;

use super::{HALVES, answers_alone, pair, piece_bytes, pieces};
use crate::{
    streams::{a_stream_outlives, long_model},
    support::{ModelFile, answers, await_serving, completion},
};

/// Makes a file with the header of `model`, which has this recipe, and the weights of another seed.
fn fine_tune(model: &ModelFile, recipe: Synthetic) -> ModelFile {
    let start = GgufFile::read_header(&model.path).unwrap().data_offset() as usize;
    let other = fs::read(long_model(Synthetic { seed: 1, ..recipe }).path.as_str()).unwrap();
    let bytes = [&fs::read(&model.path).unwrap()[..start], &other[start..]].concat();
    ModelFile::made_by(|path| fs::write(path, bytes).unwrap())
}

fn own_file(node: &Node) -> std::path::PathBuf {
    node.data_dir().join("own.gguf")
}

/// Waits until a request through this node gets a 503 that says that the file has changed.
async fn await_refusal(node: &Node) {
    node.await_status(|status| status["models"][0]["state"] == "unavailable").await.unwrap();
    eventually(async || {
        let reply = node.api().send("/v1/completions", completion("a", 1, 0.0).to_string()).await?;
        assert_eq!(reply.status(), 503);
        let message = reply.text().await?;
        anyhow::ensure!(message.contains("own.gguf has changed"), message);
        Ok(())
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn a_node_whose_own_copy_is_a_fine_tune_fetches_and_a_stream_keeps_its_weights() {
    let model = long_model(Synthetic::dense());
    let Ok([mut a, b]) = <[Node; 2]>::try_from(Cluster::named(&["a", "b"]).await.unwrap().nodes)
    else {
        unreachable!()
    };
    fs::copy(&fine_tune(&model, Synthetic::dense()).path, own_file(&b)).unwrap();
    a.load_own_copy(&model.path, &HALVES).unwrap();
    await_serving(&b).await;
    assert_eq!(answers(&b.api()).await, answers_alone(&model).await);
    b.await_status(|status| status["models"][0]["protected"] == true).await.unwrap();
    a_stream_outlives(&b, || a.kill().unwrap()).await;
}

#[tokio::test]
async fn a_node_whose_own_copy_has_the_same_weights_fetches_nothing() {
    let model = long_model(Synthetic::dense());
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    fs::copy(&model.path, own_file(&cluster.nodes[1])).unwrap();
    let shown = cluster.nodes[0].load_own_copy(&model.path, &HALVES).unwrap();
    assert_eq!((piece_bytes(&cluster.nodes[1]), &shown["protected"]), (0, &Value::Bool(true)));
}

#[tokio::test]
async fn a_file_that_is_overwritten_gives_a_503_until_it_is_loaded_again() {
    let ([a, b], model) = pair(&["--no-protect"]).await;
    let tuned = fine_tune(&model, Synthetic::dense());
    await_serving(&b).await;
    fs::copy(&tuned.path, own_file(&a)).unwrap();
    // This request finds the change. It may wait for a new plan, so its end is not awaited.
    let api = b.api();
    let first = tokio::spawn(async move {
        let reply = api.send("/v1/completions", completion("a", 1, 0.0).to_string()).await.unwrap();
        assert_eq!(reply.status(), 503);
    });
    await_refusal(&b).await;
    first.abort();
    assert!(!first.await.is_err_and(|error| error.is_panic()));

    // The model's name stands for its source and its flags.
    stdout_of(a.command(&["model", "load", "m"]).unwrap().current_dir(a.data_dir())).unwrap();
    await_serving(&b).await;
    assert_eq!(answers(&b.api()).await, answers_alone(&tuned).await);
    assert_eq!(crate::support::holders(&a.status().unwrap()["models"][0]), ["a", "b"]);
}

#[tokio::test]
async fn a_protected_model_goes_on_from_its_pieces_when_its_file_is_overwritten() {
    let ([a, b], model) = pair(&[]).await;
    let tuned = fine_tune(&model, Synthetic::dense());
    b.await_status(|status| status["models"][0]["protected"] == true).await.unwrap();
    a_stream_outlives(&b, || _ = fs::copy(&tuned.path, own_file(&a)).unwrap()).await;
    assert_eq!(answers(&a.api()).await, answers_alone(&model).await);
    assert!(!pieces(&b).is_empty());
}

#[tokio::test]
async fn a_file_that_is_renamed_over_serves_its_loaded_weights_through_the_loss_of_a_stage() {
    let ([a, mut b], model) = pair(&["--no-protect"]).await;
    let next = a.data_dir().join("next.gguf");
    fs::copy(&fine_tune(&model, Synthetic::dense()).path, &next).unwrap();
    fs::rename(next, own_file(&a)).unwrap();
    a_stream_outlives(&a, || b.kill().unwrap()).await;
    assert_eq!(answers(&a.api()).await, answers_alone(&model).await);
}

#[tokio::test]
async fn a_working_model_is_replaced_by_a_file_that_only_one_node_has() {
    let ([a, b], model) = pair(&["--no-protect"]).await;
    let tuned = fine_tune(&model, Synthetic::dense());
    fs::remove_file(own_file(&a)).unwrap();
    a.load_own_copy(&tuned.path, &HALVES).unwrap();
    await_serving(&b).await;
    assert_eq!(answers(&b.api()).await, answers_alone(&tuned).await);
}

#[tokio::test]
async fn a_loaded_models_name_stands_for_it_in_plan_inspect_and_load() {
    let model = long_model(Synthetic::dense());
    let node = covey_integration::Launch::named("a").start().await.unwrap();
    // The folder has that one file.
    let folder = std::path::Path::new(&model.path).parent().unwrap();
    node.load(folder.to_str().unwrap(), &["--context", "512"]).unwrap();
    let json = |arguments: &[&str]| -> Value {
        serde_json::from_str(&node.run(arguments).unwrap()).unwrap()
    };
    assert_eq!(json(&["plan", "m", "--json"])["context"], 512);
    assert_eq!(
        json(&["model", "inspect", "m", "--json"]),
        json(&["model", "inspect", &model.path, "--json"])
    );
    node.run(&["model", "load", "m", "--context", "256"]).unwrap();
    let models = json(&["status", "--json"])["models"].take();
    assert_eq!((models.as_array().unwrap().len(), &models[0]["context"]), (1, &256.into()));
    node.run(&["run", "m", "Hello", "--context", "384", "--max-tokens", "1"]).unwrap();
    assert_eq!(json(&["status", "--json"])["models"][0]["context"], 384);
}
