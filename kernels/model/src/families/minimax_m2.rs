//! MiniMax-M2: norms over whole rows of queries and keys, and sigmoid experts in every layer.

use super::blocks::{self, Style};
use super::rules::{ATTENTION, ENDS, EXPERTS, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Reader, Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "minimax_m2",
    aliases: &[],
    architecture: "minimax-m2",
    tensors: &[ENDS, NORMS, ATTENTION, EXPERTS],
    settings,
    spec,
    defaults: r#""head_dim": 128, "rope_theta": 5e6"#,
    example: r#""rotary_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 2"#,
};

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.expect("sliding_window", &[])?;
    keys::llama_like(settings)?;
    keys::sigmoid_experts(settings)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let mixer = blocks::grouped_query(layer, Style::NORMED_ROWS)?;
        blocks::pre_norm_layer(layer, mixer, blocks::sigmoid_experts(layer, true)?)
    })
}
