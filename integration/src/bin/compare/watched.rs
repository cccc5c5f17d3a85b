//! Compares decode while a dashboard and Prometheus poll with decode while nothing does.

use std::time::Duration;

use anyhow::Result;
use covey_integration::{Api, Cluster};
use tokio::time::interval;

use crate::{
    Arguments,
    ours::{Reply, prompt, serve},
    print_titles,
    race::paired_medians,
    stem,
};

const TOKENS: u32 = 192;

/// This is the dashboard's own period, and fifteen times as often as Prometheus usually polls.
const POLL: Duration = Duration::from_secs(1);

/// This many polls show their cost in the nodes' CPU time, which counts in hundredths of a second.
const TIMED_POLLS: u32 = 500;

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&["Model", "Nodes", "Threads", "Watched", "Unwatched", "Ratio", "CPU ms a poll"]);
    for model in &arguments.models {
        for (nodes, threads) in [(1, 2), (2, 1)] {
            let cluster = serve(model, nodes, threads, arguments.isa).await?;
            let api = cluster.nodes[0].api();
            let mut rounds = Vec::new();
            for _ in 0..arguments.close_rounds {
                let watched = tokio::select! {
                    speed = decode(&api) => speed?,
                    error = watch(&api) => return Err(error),
                };
                rounds.push([watched, decode(&api).await?]);
            }
            let [watched, alone, ratio] = paired_medians(&rounds);
            let model = stem(model);
            let poll_ms = poll_cost(&cluster).await?.as_secs_f64() * 1e3;
            println!(
                "| {model} | {nodes} | {threads} | {watched:.1} | {alone:.1} | {ratio:.3} | {poll_ms:.2} |"
            );
        }
    }
    Ok(())
}

async fn decode(api: &Api) -> Result<f64> {
    Ok(f64::from(TOKENS) / Reply::time(api, prompt(1), TOKENS + 1).await?.decode_seconds())
}

/// Polls for ever, and returns only with an error.
async fn watch(api: &Api) -> anyhow::Error {
    let mut ticks = interval(POLL);
    // The first poll then falls among the timed tokens.
    ticks.reset_after(POLL / 4);
    loop {
        ticks.tick().await;
        if let Err(error) = poll(api).await {
            return error;
        }
    }
}

async fn poll(api: &Api) -> Result<()> {
    api.get("/cluster/status").await?;
    api.get("/metrics").await.map(drop)
}

/// The CPU time of one poll, summed over all nodes.
async fn poll_cost(cluster: &Cluster) -> Result<Duration> {
    let spent = || cluster.nodes.iter().map(|node| node.cpu_time()).sum::<Result<Duration>>();
    let before = spent()?;
    let api = cluster.nodes[0].api();
    for _ in 0..TIMED_POLLS {
        poll(&api).await?;
    }
    Ok((spent()? - before) / TIMED_POLLS)
}
