//! A model whose file only one node can see.

mod hub;
mod identity;
mod mock_hub;
mod upgrade;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use covey_integration::{Cluster, Launch, Node, covey, eventually, refusal, signal, stdout_of};
use covey_model::Synthetic;
use serde_json::Value;

use crate::{
    streams::{a_stream_outlives, long_model},
    support::{ModelFile, SMOLLM, answers, await_serving, completion, holders},
};

const HALVES: [&str; 2] = ["--layers", "a=2,b=2"];

/// A node's pieces, each with its size and the time of its writing.
fn pieces(node: &Node) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let files = files(&node.data_dir().join("cache/pieces-v1")).into_iter();
    let is_piece = |file: &PathBuf| file.file_name().unwrap().to_str().unwrap().contains('-');
    let facts = |file: PathBuf| {
        let found = fs::metadata(&file).ok()?;
        Some((file, (found.len(), found.modified().unwrap())))
    };
    files.filter(is_piece).filter_map(facts).collect()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn piece_bytes(node: &Node) -> u64 {
    pieces(node).values().map(|(bytes, _)| bytes).sum()
}

async fn answers_alone(model: &ModelFile) -> Vec<Value> {
    let node = Launch::named("alone").start().await.unwrap();
    node.load(&model.path, &[]).unwrap();
    answers(&node.api()).await
}

/// Starts two nodes, of which "a" has the model's file.
async fn pair(flags: &[&str]) -> ([Node; 2], ModelFile) {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let model = long_model(Synthetic::dense());
    cluster.nodes[0].load_own_copy(&model.path, &[&HALVES, flags].concat()).unwrap();
    let Ok(nodes) = cluster.nodes.try_into() else { unreachable!() };
    (nodes, model)
}

#[tokio::test]
async fn a_node_fetches_only_its_own_layers_and_removal_frees_it() {
    let ([a, b], model) = pair(&["--no-protect"]).await;
    assert_eq!(answers(&b.api()).await, answers_alone(&model).await);
    let shown = &a.status().unwrap()["models"][0];
    let layers = model.last_stage_bytes(2);
    assert!(
        (1.0..1.1).contains(&(piece_bytes(&b) as f64 / layers)),
        "{} of {layers}",
        piece_bytes(&b)
    );
    assert_eq!((&shown["protected"], &shown["transfers"][0]["node"]), (&false.into(), &"b".into()));

    let mut by_path = a.command(&["model", "remove", "/proc/self/cwd/own.gguf"]).unwrap();
    stdout_of(by_path.current_dir(a.data_dir())).unwrap();
    eventually(async || {
        anyhow::ensure!(files(&b.data_dir().join("cache/pieces-v1")).is_empty());
        Ok(())
    })
    .await
    .unwrap();
    assert!(a.data_dir().join("own.gguf").exists());
    assert_eq!(a.status().unwrap()["models"], Value::Array(Vec::new()));
}

#[tokio::test]
async fn a_worker_fetches_its_experts() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let model = long_model(Synthetic::moe());
    let flags = ["--split", "experts", "--layers", "a=4", "--no-protect"];
    let plan = cluster.nodes[0].load_own_copy(&model.path, &flags).unwrap();
    assert_eq!(plan["expert_workers"][0]["node"], "b");
    assert_eq!(answers(&cluster.nodes[0].api()).await, answers_alone(&model).await);
    assert!(piece_bytes(&cluster.nodes[1]) > 0);
}

#[tokio::test]
async fn a_protected_model_outlives_the_node_that_has_its_file() {
    let ([mut a, b], _model) = pair(&[]).await;
    b.await_status(|status| status["models"][0]["protected"] == true).await.unwrap();
    a_stream_outlives(&b, || a.kill().unwrap()).await;
}

#[tokio::test]
async fn an_unprotected_one_says_what_is_missing_and_comes_back_with_the_node() {
    let ([mut a, b], _model) = pair(&["--no-protect"]).await;
    a.kill().unwrap();
    b.await_status(|status| status["models"][0]["state"] == "unavailable").await.unwrap();
    let refused =
        b.api().send("/v1/completions", completion("a", 1, 0.0).to_string()).await.unwrap();
    assert_eq!(refused.status(), 503);
    let message = refused.text().await.unwrap();
    assert!(message.contains("no running node has layers 0-1"), "{message}");
    a.restart().await.unwrap();
    await_serving(&b).await;
}

#[tokio::test]
async fn a_cold_start_fetches_only_the_piece_that_is_corrupt() {
    let ([mut a, mut b], _model) = pair(&["--no-protect"]).await;
    let expected = answers(&b.api()).await;
    for node in [&mut a, &mut b] {
        node.kill().unwrap();
    }
    let mut before = pieces(&b);
    let (rotten, _) = before.pop_last().unwrap();
    let mut bytes = fs::read(&rotten).unwrap();
    bytes[0] ^= 1;
    fs::write(&rotten, bytes).unwrap();

    b.restart().await.unwrap();
    b.await_nodes(1).await.unwrap();
    let refused =
        b.api().send("/v1/completions", completion("a", 1, 0.0).to_string()).await.unwrap();
    assert!(refused.status() == 503 && refused.headers().contains_key("retry-after"));
    a.restart().await.unwrap();
    await_serving(&b).await;
    assert_eq!(answers(&b.api()).await, expected);
    let mut after = pieces(&b);
    after.remove(&rotten).unwrap();
    assert!(after == before && b.log().contains("is corrupt"));
}

#[tokio::test]
async fn a_shard_that_the_disk_cannot_hold_is_refused_before_it_is_fetched() {
    let launches = [Launch::named("a"), Launch::named("b").with(&["--disk", "20KiB"])];
    let cluster = Cluster::start(launches).await.unwrap();
    let model = long_model(Synthetic::dense());
    let message = refusal(&mut cluster.nodes[0].own_copy_command(&model.path, &HALVES).unwrap());
    assert!(message.as_ref().unwrap().contains("--disk"), "{message:?}");
    assert_eq!(piece_bytes(&cluster.nodes[1]), 0);
    // An automatic plan might leave b out for its speed, before its disk is looked at.
    let alone = cluster.nodes[0].load_own_copy(&model.path, &["--split", "pipeline"]).unwrap();
    assert!(
        alone["protected"] == false && alone["unused"].to_string().contains("--disk"),
        "{alone}"
    );
}

#[tokio::test]
async fn a_node_that_is_killed_as_it_fetches_keeps_what_it_has() {
    let model = ModelFile::synthetic(Synthetic { layers: 48, ..Synthetic::dense() });
    let mut cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let flags = ["--layers", "a=1,b=47", "--no-protect"];
    for count in [1, 100, 200] {
        let mut command = cluster.nodes[0].own_copy_command(&model.path, &flags).unwrap();
        let mut loading = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while pieces(&cluster.nodes[1]).len() < count {
            assert!(loading.try_wait().unwrap().is_none_or(|status| status.success()));
        }
        cluster.nodes[1].kill().unwrap();
        loading.kill().and_then(|()| loading.wait()).unwrap();
        let kept = pieces(&cluster.nodes[1]);
        cluster.nodes[1].restart().await.unwrap();
        for node in &cluster.nodes {
            node.await_nodes(2).await.unwrap();
        }
        let now = pieces(&cluster.nodes[1]);
        assert!(kept.iter().all(|(file, facts)| now.get(file) == Some(facts)));
    }
    cluster.nodes[0].load_own_copy(&model.path, &flags).unwrap();
    assert_eq!(answers(&cluster.nodes[1].api()).await, answers_alone(&model).await);
    assert!(!cluster.nodes[1].log().contains("corrupt"));
}

/// A small file system of its own.
struct Disk(tempfile::TempDir);

impl Disk {
    fn mount(size: &str) -> Self {
        let disk = Self(tempfile::tempdir().unwrap());
        let options = ["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"];
        stdout_of(Command::new("mount").args(options).arg(disk.0.path())).unwrap();
        disk
    }

    /// Fills all of the disk's free space.
    fn fill(&self) {
        let mut filler = fs::File::create(self.0.path().join("filler")).unwrap();
        std::io::copy(&mut std::io::repeat(1), &mut filler).unwrap_err();
    }

    fn empty(&self) {
        fs::remove_file(self.0.path().join("filler")).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        stdout_of(Command::new("umount").arg("--lazy").arg(self.0.path())).ok();
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_disk_that_fills_during_a_fetch_or_a_catalog_write_loses_nothing() {
    let disk = Disk::mount("64m");
    let model = ModelFile::synthetic(Synthetic { layers: 48, ..Synthetic::dense() });
    let a = Launch::named("a").start().await.unwrap();
    let b = Launch::named("b").with(&["--peer", a.listen_address()]);
    let mut b = b.start_in(disk.0.path()).await.unwrap();
    a.await_nodes(2).await.unwrap();
    let flags = ["--layers", "a=1,b=47", "--no-protect"];
    let mut command = a.own_copy_command(&model.path, &flags).unwrap();
    let mut loading = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while pieces(&b).is_empty() {
        assert!(loading.try_wait().unwrap().is_none_or(|status| status.success()));
    }
    disk.fill();
    loading.wait().unwrap();
    assert!(!holders(&a.status().unwrap()["models"][0]).contains(&"b"));
    disk.empty();
    a.load_own_copy(&model.path, &flags).unwrap();
    assert_eq!(answers(&b.api()).await, answers_alone(&model).await);

    disk.fill();
    let message = refusal(&mut b.command(&["model", "unload", "m"]).unwrap()).unwrap();
    assert!(message.contains("is full"), "{message}");
    drop(a);
    disk.empty();
    b.await_status(|status| !status.to_string().contains("is full")).await.unwrap();
    b.restart().await.unwrap();
    b.await_status(|status| status["models"] == Value::Array(Vec::new())).await.unwrap();
}

#[test]
#[ignore = "needs root and the hub"]
fn a_conversion_that_is_killed_or_fills_the_disk_leaves_no_file_in_use() {
    let disk = Disk::mount("400m");
    let expected = ModelFile::converted(SMOLLM, "q8_0");
    let pull = || {
        let mut pull = covey(&[]).unwrap();
        pull.args(["model", "pull", SMOLLM]).env("COVEY_DATA_DIR", disk.0.path());
        pull.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let sizes = || {
        files(disk.0.path())
            .into_iter()
            .filter_map(|file| Some((file.metadata().ok()?.len(), file)))
    };
    for (bytes, fills) in [(1 << 20, false), (60 << 20, false), (100 << 20, true)] {
        let mut pulling = pull();
        while sizes().all(|(size, _)| size < bytes) {
            assert_eq!(pulling.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(1));
        }
        if fills {
            signal(pulling.id(), "STOP").unwrap();
            disk.fill();
            signal(pulling.id(), "CONT").unwrap();
        } else {
            pulling.kill().unwrap();
        }
        assert!(!pulling.wait().unwrap().success());
        assert!(
            sizes().all(|(_, file)| file.extension().is_none_or(|extension| extension != "gguf"))
        );
    }
    disk.empty();
    assert!(pull().wait().unwrap().success());
    let large: Vec<_> = sizes().filter(|(size, _)| *size > 1 << 20).collect();
    assert!(
        large.len() == 1 && fs::read(&large[0].1).unwrap() == fs::read(&expected.path).unwrap()
    );
}
