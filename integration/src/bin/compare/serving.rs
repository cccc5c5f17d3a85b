//! Measures the prefix cache, memory, idle CPU use and the planner's predictions.

use std::time::Duration;

use anyhow::{Context, Result};
use covey_integration::{Api, Cluster};

use crate::{
    Arguments,
    ours::{Reply, Work, prompt, serve},
    print_titles,
    race::median,
    stem,
};

const IDLE: Duration = Duration::from_secs(10);
const MIB: f64 = (1 << 20) as f64;

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Nodes x threads",
        "Predicted / measured decode",
        "Predicted / measured prefill",
        "Peak MiB",
        "1.15 weights + KV + 100 MiB",
        "Cached turn, times sooner",
        "Idle, % of a core",
    ]);
    for model in &arguments.models {
        for (nodes, threads) in [(1, 2), (2, 1)] {
            let cluster = serve(model, nodes, threads, arguments.isa).await?;
            let cells = measure(&cluster, arguments.rounds).await?;
            println!("| {} | {nodes} x {threads} | {cells} |", stem(model));
        }
    }
    Ok(())
}

/// Returns a row's cells. Memory and idle CPU use are those of the first node.
async fn measure(cluster: &Cluster, rounds: u32) -> Result<String> {
    let node = &cluster.nodes[0];
    let api = cluster.nodes[0].api();
    let mut speeds = Vec::new();
    for _ in 0..rounds {
        speeds.push(Work::SINGLE.time(&api).await?);
    }
    let sooner = second_turn(&api).await?;

    let plan = node.status()?["models"][0].take();
    let figure = |value: &serde_json::Value| value.as_f64().context("the status lacks a figure");
    let decode = figure(&plan["predicted_tokens_per_second"])?
        / median(speeds.iter().map(|speed| speed.decode));
    let prefill = figure(&plan["predicted_prefill_tokens_per_second"])?
        / median(speeds.iter().map(|speed| speed.prefill));
    let mut stages = plan["stages"].as_array().into_iter().flatten();
    let stage = stages.find(|stage| stage["node"] == node.name()).context("it has no stage")?;
    let allowed =
        (1.15 * figure(&stage["weight_bytes"])? + figure(&stage["kv_bytes"])?) / MIB + 100.0;
    let peak = node.peak_resident_bytes()? as f64 / MIB;

    let before = node.cpu_time()?;
    tokio::time::sleep(IDLE).await;
    let idle = 100.0 * (node.cpu_time()? - before).div_duration_f64(IDLE);
    Ok(format!("{decode:.2} | {prefill:.2} | {peak:.0} | {allowed:.0} | {sooner:.0} | {idle:.2}"))
}

/// The first turn's time to first token divided by the second's, with another request between them.
async fn second_turn(api: &Api) -> Result<f64> {
    let mut history = prompt(2000);
    let first = Reply::time(api, history.clone(), 8).await?;
    Reply::time(api, prompt(100), 8).await?;
    history.extend(prompt(30));
    let second = Reply::time(api, history, 8).await?;
    Ok(first.first_token_seconds() / second.first_token_seconds())
}
