//! Measures decode speed and resident memory at depth, for some KV types.

use anyhow::Result;
use covey_integration::Cluster;

use crate::{
    Arguments,
    ours::{OUTPUT_TOKENS, Reply, prompt, serve_with},
    print_titles,
    race::median,
    stem,
};

const TYPES: [&str; 4] = ["f16", "q8_0", "q4_0", "kvarn4"];
const DEFAULT_DEPTH: u32 = 8000;

/// The measurements of one KV type.
struct Run {
    cluster: Cluster,
    prefill: f64,
    grown_mib: u64,
    speeds: Vec<f64>,
}

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Threads",
        "KV type",
        "Prefill",
        "Decode",
        "Times f16",
        "MiB more after the prompt",
    ]);
    let depth = arguments.depth.unwrap_or(DEFAULT_DEPTH);
    let context = (depth + 192).to_string();
    let prompt = prompt(depth);
    for (model, threads) in arguments.models_and_threads() {
        let mut runs = Vec::new();
        for kv_type in TYPES {
            let flags = ["--context", &context, "--draft", "off", "--kv-type", kv_type];
            let cluster = serve_with(model, 1, threads, arguments.isa, &flags).await?;
            let node = &cluster.nodes[0];
            let before = node.resident_bytes()?;
            let seconds = Reply::time(&node.api(), prompt.clone(), 1).await?.first_token_seconds();
            let grown = node.resident_bytes()?.saturating_sub(before) >> 20;
            runs.push(Run {
                cluster,
                prefill: f64::from(depth) / seconds,
                grown_mib: grown,
                speeds: Vec::new(),
            });
        }
        for _ in 0..arguments.close_rounds {
            for Run { cluster, speeds, .. } in &mut runs {
                let reply =
                    Reply::time(&cluster.nodes[0].api(), prompt.clone(), OUTPUT_TOKENS + 1).await?;
                speeds.push(f64::from(OUTPUT_TOKENS) / reply.decode_seconds());
            }
        }
        for (kv_type, Run { prefill, grown_mib, speeds, .. }) in TYPES.iter().zip(&runs) {
            let decode = median(speeds.iter().copied());
            let ratio = median(speeds.iter().zip(&runs[0].speeds).map(|(a, b)| a / b));
            println!(
                "| {} | {threads} | {kv_type} | {prefill:.0} | {decode:.1} | {ratio:.2} | {grown_mib} |",
                stem(model)
            );
        }
    }
    Ok(())
}
