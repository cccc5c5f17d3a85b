//! Prints what the planner predicts that `--split tensor` gains over one PC, as a Markdown table.
//!
//! It runs `covey plan --cluster` on headers of published models' true sizes, in Q4_K_M. The PCs have
//! a description's default speeds, and enough memory for one of them to hold any of the models.

#![forbid(unsafe_code)]

use std::{fs, path::Path};

use anyhow::{Context, Result};
use covey_formats::{BlockType, Header};
use covey_integration::{covey, published_config, stdout_of};
use covey_model::families::Settings;
use serde_json::Value;

const MODELS: [&str; 3] = ["Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-235B-A22B"];
const NODES: [usize; 3] = [2, 4, 8];
const GIGABITS: [f64; 3] = [1.0, 2.5, 10.0];

/// Predicted tokens a second.
struct Speeds {
    decode: f64,
    prefill: f64,
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let links: String = GIGABITS.iter().map(|rate| format!(" {rate} gigabit |")).collect();
    println!("| Model: decode (prefill) on one PC | PCs |{links}");
    println!("|---|---|{}", "---|".repeat(GIGABITS.len()));
    for name in MODELS {
        let model = folder.path().join(format!("{name}.gguf"));
        let settings = Settings::read(published_config(name).context("no such model")?)?;
        let header = Header::new(settings.metadata().clone(), settings.tensors(BlockType::Q8_0)?)?;
        fs::write(&model, header.encode())?;
        let alone = predict(&model, 1, GIGABITS[0])?;
        let mut title =
            format!("{name}: {:.1} ({:.0}) tokens a second", alone.decode, alone.prefill);
        for nodes in NODES {
            print!("| {} | {nodes} |", std::mem::take(&mut title));
            for gigabits in GIGABITS {
                let Speeds { decode, prefill } = predict(&model, nodes, gigabits)?;
                print!(" {:.2} ({:.2}) |", decode / alone.decode, prefill / alone.prefill);
            }
            println!();
        }
    }
    Ok(())
}

fn predict(model: &Path, nodes: usize, gigabits: f64) -> Result<Speeds> {
    let cluster = model.with_extension("toml");
    let description =
        format!("gigabits-per-second = {gigabits}\n[[node]]\nmemory = '192GiB'\ncount = {nodes}\n");
    fs::write(&cluster, description)?;
    let mut plan = covey(&[])?;
    plan.arg("plan").arg(model).arg("--cluster").arg(&cluster);
    plan.args(["--quant", "q4_k_m", "--split", "tensor", "--context", "4096", "--json"]);
    plan.env("COVEY_DATA_DIR", model.with_extension("data"));
    let plan: Value = serde_json::from_str(&stdout_of(&mut plan)?)?;
    let figure = |key: &str| plan[key].as_f64().with_context(|| format!("the plan has no {key}"));
    Ok(Speeds {
        decode: figure("predicted_tokens_per_second")?,
        prefill: figure("predicted_prefill_tokens_per_second")?,
    })
}
