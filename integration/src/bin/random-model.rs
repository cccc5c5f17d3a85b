//! Writes a few layers of random weights at a published model's true sizes, for `compare`.

#![forbid(unsafe_code)]

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, builder::PossibleValuesParser};
use covey_formats::BlockType;
use covey_integration::{PUBLISHED, published_config};
use covey_model::synthetic::write_random;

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
}

fn main() -> Result<()> {
    let Arguments { model, output, layers, vocabulary, quant } = Arguments::parse();
    let mut config = published_config(&model).context("no such model")?;
    config["num_hidden_layers"] = layers.into();
    config["vocab_size"] = vocabulary.into();
    Ok(write_random(config, quant, &output)?)
}
