//! IBM's Granite 3 mixtures of experts: the usual layer with experts, and four fixed scales.

use super::blocks::AttentionStyle;
use super::reader::{LayerReader, Reader};
use super::rules::{self, Rule};
use super::{ConfigError, Family, Settings, blocks, keys};
use crate::spec::{Embedding, Head, Layer, Residual, Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "granitemoe",
    aliases: &[],
    architecture: "granitemoe",
    tensors: &[
        rules::EMBEDDING_AND_HEAD,
        rules::NORMS,
        rules::INTERLEAVED_ROPE,
        rules::ATTENTION,
        EXPERTS,
    ],
    settings,
    spec,
    defaults: r#""attention_multiplier": 1, "logits_scaling": 1"#,
    synthetic: r#""num_local_experts": 8, "num_experts_per_tok": 3, "attention_multiplier": 0.2,
        "embedding_multiplier": 3, "residual_multiplier": 0.7, "logits_scaling": 0.8"#,
};

const EXPERTS: &[Rule] = &[
    Rule::layer("block_sparse_moe.router.layer", "ffn_gate_inp"),
    Rule::layer("block_sparse_moe.input_linear", "ffn_gate_exps").rows(rules::first_half),
    Rule::layer("block_sparse_moe.input_linear", "ffn_up_exps").rows(rules::second_half),
    Rule::layer("block_sparse_moe.output_linear", "ffn_down_exps"),
];

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    keys::llama_like(settings)?;
    settings.copy_counts(&[
        ("num_local_experts", "expert_count"),
        ("num_experts_per_tok", "expert_used_count"),
    ])?;
    settings.copy_floats(&[
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ])
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    let scale = file.positive_or("residual_scale", 1.0)?;
    let layer = |layer: LayerReader| {
        let mut mixer = blocks::grouped_query(layer, AttentionStyle::INTERLEAVED)?;
        mixer.attention.scale = file.positive_or("attention.scale", mixer.attention.scale)?;
        let plain = blocks::pre_norm_layer(layer, mixer, blocks::experts(layer, true)?)?;
        Ok(Layer { residual: Residual::Add { scale }, ..plain })
    };
    file.spec(
        Embedding { scale: file.positive_or("embedding_scale", 1.0)?, ..blocks::embedding(file)? },
        layer,
        Head { divisor: file.positive("logit_scale")?, ..blocks::head(file)? },
    )
}
