//! OLMoE: QK-norm over whole rows, and experts whose top-k weights are not renormalised.

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, EMBEDDING_AND_HEAD, EXPERTS, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "olmoe",
    aliases: &[],
    architecture: "olmoe",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, ATTENTION, EXPERTS],
    settings,
    spec,
    defaults: r#""rms_norm_eps": 1e-5"#,
    synthetic: r#""num_experts": 6, "num_experts_per_tok": 3"#,
};

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("clip_qkv", &[])?;
    keys::llama_like(settings)?;
    keys::experts(settings)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let mixer = blocks::grouped_query(layer, AttentionStyle::QK_NORM_PER_ROW)?;
        blocks::pre_norm_layer(layer, mixer, blocks::experts(layer, false)?)
    })
}
