//! Divides predicted speeds by measured ones, for a node that has timed the model, and for
//! `plan --cluster` with a description of this machine.

use std::fs;

use anyhow::{Context, Result};
use covey_cpu::{Cpu, Roofline};
use covey_integration::{Api, Node};
use serde_json::Value;

use crate::{
    Arguments,
    ours::{OUTPUT_TOKENS, Reply, Work, prompt, serve_with},
    print_titles,
    race::{MEASURES, Speed, median},
    stem,
};

const FLAGS: [&str; 4] = ["--context", "8192", "--draft", "off"];

/// A prompt of `SUFFIX_TOKENS` follows this many cached tokens, and so ends near the depth of 8,000 for
/// which plans give a speed.
const CACHED_TOKENS: u32 = 7552;
const SUFFIX_TOKENS: u32 = 512;

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Threads",
        "Depth",
        "Prefill",
        "Node's prediction, times that",
        "Described",
        "Decode",
        "Node's prediction, times that",
        "Described",
    ]);
    for (model, threads) in arguments.models_and_threads() {
        let cluster = serve_with(model, 1, threads, arguments.isa, &FLAGS).await?;
        let node = &cluster.nodes[0];
        let roofline = Roofline::measure(&Cpu::new(threads, arguments.isa)?)?;
        let plans = [node.status()?["models"][0].take(), described_plan(node, model, roofline)?];
        let mut speeds = Vec::new();
        for _ in 0..arguments.rounds {
            speeds.push(Work::SINGLE.time(&node.api()).await?);
        }
        println!("| {} | {threads} | 0 | {} |", stem(model), cells(&speeds, &plans)?);
        if !arguments.shallow {
            let speeds = deep_speeds(&node.api(), arguments.rounds).await?;
            let plans = plans.map(|mut plan| plan["at_depth"].take());
            let depth = &plans[0]["tokens"];
            println!("| {} | {threads} | {depth} | {} |", stem(model), cells(&speeds, &plans)?);
        }
    }
    Ok(())
}

fn described_plan(node: &Node, model: &str, roofline: Roofline) -> Result<Value> {
    let path = node.data_dir().join("described.toml");
    let description = format!(
        "[[node]]\nmemory = '64GiB'\nmemory-gb-per-second = {:.3}\nint8-tops = {:.4}",
        roofline.read_bytes_per_second / 1e9,
        roofline.int8_operations_per_second / 1e12,
    );
    fs::write(&path, description)?;
    let path = path.to_string_lossy();
    let plan = node.run(&[&["plan", model, "--json", "--cluster", &path], &FLAGS[..]].concat())?;
    Ok(serde_json::from_str(&plan)?)
}

/// Computes one long prompt, and then times new prompts and their answers behind it.
async fn deep_speeds(api: &Api, rounds: u32) -> Result<Vec<Speed>> {
    let cached = prompt(CACHED_TOKENS);
    Reply::time(api, cached.clone(), 1).await?;
    let mut speeds = Vec::new();
    for _ in 0..rounds {
        let tokens = [cached.clone(), prompt(SUFFIX_TOKENS)].concat();
        let reply = Reply::time(api, tokens, OUTPUT_TOKENS + 1).await?;
        speeds.push(Speed {
            prefill: f64::from(SUFFIX_TOKENS) / reply.first_token_seconds(),
            decode: f64::from(OUTPUT_TOKENS) / reply.decode_seconds(),
        });
    }
    Ok(speeds)
}

/// Formats the measured prefill and each plan's ratio to it, and then the same for decode.
fn cells(speeds: &[Speed], plans: &[Value; 2]) -> Result<String> {
    let keys = ["predicted_prefill_tokens_per_second", "predicted_tokens_per_second"];
    let mut cells = Vec::new();
    for (measure, key) in MEASURES.into_iter().zip(keys) {
        let measured = median(speeds.iter().map(measure));
        cells.push(format!("{measured:.1}"));
        for plan in plans {
            let predicted = plan[key].as_f64().context("a plan lacks its prediction")?;
            cells.push(format!("{:.2}", predicted / measured));
        }
    }
    Ok(cells.join(" | "))
}
