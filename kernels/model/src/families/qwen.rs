//! Qwen2, whose attention has biases, and Qwen3, dense or MoE, which has QK-norm on each head.

use serde_json::json;

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, DENSE, EMBEDDING_AND_HEAD, EXPERTS, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Spec, SpecError};

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    aliases: &[],
    architecture: "qwen2",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, ATTENTION, DENSE, EXPERTS],
    settings: |settings| {
        settings.include(keys::QKV_BIASES);
        common(settings)
    },
    spec: |file| dense(file, AttentionStyle::NEOX),
    defaults: "",
    synthetic: r#""rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}"#,
};

pub const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "qwen3",
    settings: common,
    spec: |file| dense(file, AttentionStyle::QK_NORM_PER_HEAD),
    defaults: r#""head_dim": 128"#,
    synthetic: r#""head_dim": 32, "tie_word_embeddings": true"#,
    ..QWEN2
};

pub const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architecture: "qwen3moe",
    settings: |settings| {
        settings.allow_only("decoder_sparse_step", &[json!(1)])?;
        settings.allow_only("mlp_only_layers", &[json!([])])?;
        common(settings)?;
        keys::experts(settings)
    },
    spec: with_experts,
    defaults: r#""norm_topk_prob": false"#,
    synthetic: r#""num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "norm_topk_prob": true"#,
    ..QWEN2
};

fn common(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("use_sliding_window", &[json!(false)])?;
    keys::llama_like(settings)
}

fn dense(file: &Reader, style: AttentionStyle) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        blocks::pre_norm_layer(layer, blocks::grouped_query(layer, style)?, blocks::dense(layer)?)
    })
}

fn with_experts(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model(file, |layer| {
        let mixer = blocks::grouped_query(layer, AttentionStyle::QK_NORM_PER_HEAD)?;
        blocks::pre_norm_layer(layer, mixer, blocks::experts(layer, true)?)
    })
}
