//! Measures the gap that a stream sees when a node is killed, frozen or paused.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use covey_integration::{Cluster, Node};
use futures::TryStreamExt;
use serde_json::json;

use crate::{Arguments, ours::prompt, print_titles, race::median, stem};

const TOKENS: u32 = 120;
const FAULT_AT: usize = 20;
const DEPTH: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Coordinator,
    /// A follower that holds layers, or experts if the model has them.
    Follower,
}

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Split",
        "Nodes",
        "Victim",
        "Signal",
        "Longest gap, s: median",
        "Most",
    ]);
    for model in &arguments.models {
        for nodes in [3, 2] {
            for victim in [Victim::Coordinator, Victim::Follower] {
                for signal in ["KILL", "STOP"] {
                    let mut gaps = Vec::new();
                    let mut split = "";
                    for _ in 0..arguments.rounds {
                        let gap;
                        (split, gap) = lose(model, nodes, victim, signal).await?;
                        gaps.push(gap.as_secs_f64());
                    }
                    let most = gaps.iter().copied().fold(0.0, f64::max);
                    let name = stem(model);
                    let gap = median(gaps);
                    println!(
                        "| {name} | {split} | {nodes} | {victim:?} | {signal} | {gap:.2} | {most:.2} |"
                    );
                }
            }
        }
    }
    Ok(())
}

pub async fn run_pause(arguments: &Arguments) -> Result<()> {
    print_titles(&["Model", "Paused", "Prefill of 4,096, s", "Longest gap, s", "Ratio"]);
    for model in &arguments.models {
        for victim in [Victim::Coordinator, Victim::Follower] {
            let (client, paused, _rest) = start_cluster(3, victim).await?;
            client.load(model, &["--split", "pipeline", "--context", "4352", "--draft", "off"])?;
            let mut pausing = None;
            let pause = || {
                pausing = Some(paused.command(&["node", "pause"])?.spawn()?);
                Ok(())
            };
            let streamed = stream_with_fault(&client, prompt(DEPTH), pause).await?;
            ensure!(pausing.context("the stream was short")?.wait()?.success(), "it did not pause");
            let [first, gap] =
                [streamed.first, streamed.longest_gap].map(|time| time.as_secs_f64());
            println!(
                "| {} | {victim:?} | {first:.2} | {gap:.2} | {:.3} |",
                stem(model),
                gap / first
            );
        }
    }
    Ok(())
}

/// Starts a cluster, and returns the client's node, the victim, and the others.
async fn start_cluster(nodes: usize, victim: Victim) -> Result<(Node, Node, Vec<Node>)> {
    let mut cluster = Cluster::named(&["a", "b", "c"][..nodes]).await?;
    let coordinator = cluster.take_coordinator()?;
    let mut nodes = cluster.nodes;
    nodes.insert(if victim == Victim::Coordinator { nodes.len() } else { 0 }, coordinator);
    let (victim, client) = nodes.pop().zip(nodes.pop()).context("it takes two nodes")?;
    Ok((client, victim, nodes))
}

async fn lose(
    model: &str,
    nodes: usize,
    victim: Victim,
    signal: &str,
) -> Result<(&'static str, Duration)> {
    let (client, victim, _rest) = start_cluster(nodes, victim).await?;
    let layers = covey_model::Spec::from_header(
        covey_formats::GgufFile::open(model)?.shared_header().as_ref(),
    )?
    .layers
    .len();
    let flags = ["--context", "1024", "--draft", "off", "--split"];
    let home = format!("{}={layers}", client.name());
    let split = match client.load(model, &[&flags[..], &["experts", "--layers", &home]].concat()) {
        Ok(_) => "experts",
        // The model has no experts.
        Err(_) => client.load(model, &[&flags[..], &["pipeline"]].concat()).map(|_| "pipeline")?,
    };
    client.await_status(|status| status["models"][0]["protected"] == true).await?;
    let prompt = prompt(32);
    let undisturbed = stream_with_fault(&client, prompt.clone(), || Ok(())).await?;
    let streamed = stream_with_fault(&client, prompt, || victim.signal(signal)).await?;
    ensure!(streamed.text == undisturbed.text, "the text differs from the undisturbed run's");
    Ok((split, streamed.longest_gap))
}

#[derive(Default)]
struct Streamed {
    text: String,
    first: Duration,
    longest_gap: Duration,
}

async fn stream_with_fault(
    node: &Node,
    prompt: Vec<u32>,
    mut fault: impl FnMut() -> Result<()>,
) -> Result<Streamed> {
    let request = json!({
        "model": "m", "prompt": prompt, "max_tokens": TOKENS, "temperature": 1.0, "seed": 7,
        "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": true,
    });
    let mut streamed = Streamed::default();
    let mut last = Instant::now();
    let mut events = node.api().stream("/v1/completions", request).await?;
    for count in 0.. {
        let Some(event) = events.try_next().await? else { break };
        ensure!(event["error"].is_null(), "{event}");
        streamed.text += event["choices"][0]["text"].as_str().unwrap_or_default();
        let gap = std::mem::replace(&mut last, Instant::now()).elapsed();
        match count {
            0 => streamed.first = gap,
            FAULT_AT => fault()?,
            _ => streamed.longest_gap = streamed.longest_gap.max(gap),
        }
    }
    Ok(streamed)
}
