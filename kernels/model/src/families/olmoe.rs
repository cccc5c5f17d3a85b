//! OLMoE: norms over whole rows of queries and keys, and experts whose weights are not normalised.

use super::blocks::{self, Style};
use super::rules::{ATTENTION, ENDS, EXPERTS, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Reader, Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "olmoe",
    aliases: &[],
    architecture: "olmoe",
    tensors: &[ENDS, NORMS, ATTENTION, EXPERTS],
    settings,
    spec,
    defaults: r#""rms_norm_eps": 1e-5"#,
    example: r#""num_experts": 6, "num_experts_per_tok": 3"#,
};

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.expect("clip_qkv", &[])?;
    keys::llama_like(settings)?;
    keys::experts(settings)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let mixer = blocks::grouped_query(layer, Style::NORMED_ROWS)?;
        blocks::pre_norm_layer(layer, mixer, blocks::experts(layer, false)?)
    })
}
