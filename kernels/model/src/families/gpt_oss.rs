//! gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a
//! clamped SwiGLU.

use covey_backend::Activation;

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, EMBEDDING_AND_HEAD, NORMS, Pick, Rule};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{RopeScaling, Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    aliases: &[],
    architecture: "gpt-oss",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, ATTENTION, TENSORS],
    settings,
    spec,
    defaults: r#""head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000"#,
    synthetic: r#""num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9,
        "rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false,
        "original_max_position_embeddings": 64}"#,
};

/// A checkpoint interleaves the gate and up projections in one tensor.
const TENSORS: &[Rule] = &[
    Rule::layer("self_attn.sinks", "attn_sinks.weight"),
    Rule::layer("mlp.router", "ffn_gate_inp"),
    Rule::layer("mlp.experts.gate_up_proj", "ffn_gate_exps.weight").transposed().rows(even),
    Rule::layer("mlp.experts.gate_up_proj", "ffn_up_exps.weight").transposed().rows(odd),
    Rule::layer("mlp.experts.down_proj", "ffn_down_exps.weight").transposed(),
    Rule::layer("mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias").rows(even),
    Rule::layer("mlp.experts.gate_up_proj_bias", "ffn_up_exps.bias").rows(odd),
    Rule::layer("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
];

fn even(_: &Settings, len: usize) -> Pick {
    Pick::new(len, 2 * len, |i| 2 * i)
}

fn odd(_: &Settings, len: usize) -> Pick {
    Pick::new(len, 2 * len, |i| 2 * i + 1)
}

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("swiglu_limit", &[7.into(), 7.0.into()])?;
    settings.include(keys::QKV_BIASES);
    settings.include(&["attn_output.bias", "ffn_gate_inp.bias"]);
    settings.include(&["ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"]);
    keys::llama_like(settings)?;
    keys::window(settings, 2)?;
    keys::experts(settings)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let style = AttentionStyle { window: blocks::window(layer, 2)?, ..AttentionStyle::NEOX };
        let mut mixer = blocks::grouped_query(layer, style)?;
        mixer.sinks = Some(file.vector(&layer.name("attn_sinks.weight"), mixer.attention.heads)?);
        if let RopeScaling::Yarn(yarn) = &mut mixer.rope.scaling {
            yarn.truncate = file.optional("rope.scaling.yarn_truncate")?.unwrap_or(false);
        }
        let mut experts = blocks::experts(layer, true)?;
        experts.first.activation = Activation::ClampedSwish { limit: 7.0, alpha: 1.702 };
        blocks::pre_norm_layer_with("post_attention_norm", layer, mixer, experts)
    })
}
