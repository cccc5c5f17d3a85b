//! Writes a few layers of random weights at a published model's true sizes, for `compare`.

#![forbid(unsafe_code)]

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, builder::PossibleValuesParser};
use covey_formats::BlockType;
use covey_integration::{PUBLISHED, published_config};
use covey_model::synthetic::{WeightTypes, write_random};
use serde_json::Value;

#[derive(Parser)]
struct Arguments {
    #[arg(value_parser = PossibleValuesParser::new(PUBLISHED))]
    model: String,
    output: PathBuf,
    #[arg(long, default_value_t = 4)]
    layers: u32,
    /// The head shrinks with the layers, so that they are what is timed
    #[arg(long, default_value_t = 32_000)]
    vocabulary: u32,
    /// The type of all matrices but MXFP4 experts
    #[arg(long, default_value = "q4_k")]
    quant: BlockType,
    /// Another type for the routed experts
    #[arg(long, value_name = "QUANT")]
    experts: Option<BlockType>,
    /// Replaces a setting of config.json, as in n_routed_experts=64
    #[arg(long, value_name = "KEY=JSON", value_parser = setting)]
    set: Vec<(String, Value)>,
}

fn setting(text: &str) -> Result<(String, Value)> {
    let (key, value) = text.split_once('=').context("it has no =")?;
    Ok((key.into(), value.parse()?))
}

fn main() -> Result<()> {
    let Arguments { model, output, layers, vocabulary, quant, experts, set } = Arguments::parse();
    let mut config = published_config(&model).context("no such model")?;
    config["num_hidden_layers"] = layers.into();
    config["vocab_size"] = vocabulary.into();
    for (key, value) in set {
        config[key] = value;
    }
    Ok(write_random(config, WeightTypes { matrices: quant, experts }, &output)?)
}
