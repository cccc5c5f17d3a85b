//! MiniMax-M2: QK-norm over whole rows, and experts with a sigmoid router in every layer.

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, EMBEDDING_AND_HEAD, EXPERTS, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "minimax_m2",
    aliases: &[],
    architecture: "minimax-m2",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, ATTENTION, EXPERTS],
    settings,
    spec,
    defaults: r#""head_dim": 128, "rope_theta": 5e6"#,
    synthetic: r#""rotary_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 2"#,
};

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("sliding_window", &[])?;
    keys::llama_like(settings)?;
    keys::sigmoid_experts(settings)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let mixer = blocks::grouped_query(layer, AttentionStyle::QK_NORM_PER_ROW)?;
        blocks::pre_norm_layer(layer, mixer, blocks::sigmoid_experts(layer, true)?)
    })
}
