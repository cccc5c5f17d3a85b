//! Measures the time from starting `covey model load` until a first token has come.

use std::{
    fs::{self, File},
    time::Instant,
};

use anyhow::Result;
use covey_formats::{Advice, advise};
use covey_integration::{Cluster, Node};

use crate::{
    Arguments,
    ours::{Reply, pinned_launches, prompt},
    print_titles,
    race::median,
    stem,
};

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "GB",
        "Threads",
        "First load, from disk: s",
        "Later, from disk: s",
        "Warm: s",
        "Warm: GB/s a thread",
    ]);
    for (model, threads) in arguments.models_and_threads() {
        let bytes = fs::metadata(model)?.len();
        let evict = || File::open(model).map(|file| advise(&file, 0..bytes, Advice::DontNeed));
        let mut cluster = Cluster::start(pinned_launches(1, threads, arguments.isa)).await?;
        let node = &mut cluster.nodes[0];
        // The first load also hashes the file, and times the model's layers.
        evict()?;
        let first = time_load(node, model).await?;
        evict()?;
        let cold = time_load(node, model).await?;
        let mut rounds = Vec::new();
        for _ in 0..arguments.rounds {
            rounds.push(time_load(node, model).await?);
        }
        let warm = median(rounds);
        let gb = bytes as f64 / 1e9;
        println!(
            "| {} | {gb:.2} | {threads} | {first:.2} | {cold:.2} | {warm:.2} | {:.2} |",
            stem(model),
            gb / warm / threads as f64,
        );
    }
    Ok(())
}

/// Returns the seconds to the first token. The node is then restarted with no model, so that it keeps
/// only what it has stored.
async fn time_load(node: &mut Node, model: &str) -> Result<f64> {
    node.await_nodes(1).await?;
    let start = Instant::now();
    node.run(&["model", "load", model, "--as", "m"])?;
    let loaded = start.elapsed().as_secs_f64();
    let first_token = Reply::time(&node.api(), prompt(1), 1).await?.first_token_seconds();
    eprintln!("loaded in {loaded:.3} s, and the first token took {first_token:.3} s");
    node.run(&["model", "unload", "m"])?;
    node.restart().await?;
    Ok(loaded + first_token)
}
