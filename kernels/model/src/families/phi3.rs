//! Phi-3 and Phi-4: fused weights, and LongRoPE's factors for short and for long contexts.

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, DENSE, EMBEDDING_AND_HEAD, NORMS, Rule};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "phi3",
    aliases: &[],
    architecture: "phi3",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, FUSED, ATTENTION, DENSE],
    settings,
    spec,
    defaults: r#""rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096"#,
    synthetic: r#""partial_rotary_factor": 0.25, "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]}"#,
};

const FUSED: &[Rule] =
    &[Rule::layer("self_attn.qkv_proj", "attn_qkv"), Rule::layer("mlp.gate_up_proj", "ffn_up")];

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.include(&["attn_qkv.weight"]);
    keys::llama_like(settings)?;
    keys::window(settings, usize::MAX)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let style =
            AttentionStyle { window: blocks::window(layer, usize::MAX)?, ..AttentionStyle::NEOX };
        let mlp =
            if layer.has("ffn_gate") { blocks::dense(layer) } else { blocks::fused_dense(layer) };
        blocks::pre_norm_layer(layer, blocks::grouped_query(layer, style)?, mlp?)
    })
}
