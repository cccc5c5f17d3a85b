//! Gemma 2 and 3: norms on both sides of each part, mostly sliding-window layers, and soft-capped
//! scores.

use covey_backend::Activation;
use serde_json::json;

use super::blocks::{self, AttentionStyle};
use super::reader::{LayerReader, Reader};
use super::rules::{self, ATTENTION, DENSE, EMBEDDING_AND_HEAD, Rule};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Embedding, Head, Layer, Mlp, PostNorms, Residual, Spec, SpecError};

pub const GEMMA2: Family = Family {
    model_type: "gemma2",
    aliases: &[],
    architecture: "gemma2",
    tensors: &[&rules::plus_one(NORMS), EMBEDDING_AND_HEAD, ATTENTION, DENSE],
    settings: |settings| common(settings, 2),
    spec: |file| spec(file, AttentionStyle::NEOX, 2, 46),
    defaults: r#""hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30"#,
    synthetic: r#""sliding_window": 30, "query_pre_attn_scalar": 12, "attn_logit_softcapping": 3,
        "final_logit_softcapping": 9, "tie_word_embeddings": false"#,
};

pub const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    aliases: &["gemma3"],
    architecture: "gemma3",
    settings: |settings| {
        common(settings, 6)?;
        local_rope(settings)
    },
    spec: |file| spec(file, AttentionStyle::QK_NORM_PER_HEAD, 6, 62),
    defaults: r#""hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "vocab_size": 262208, "rope_theta": 1e6,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072"#,
    synthetic: r#""sliding_window": 130, "sliding_window_pattern": 3, "query_pre_attn_scalar": 16,
        "rope_scaling": {"rope_type": "linear", "factor": 8}, "tie_word_embeddings": false"#,
    ..GEMMA2
};

pub(super) const NORMS: [Rule; 7] = [
    rules::FINAL_NORM,
    rules::INPUT_NORM,
    rules::POST_ATTENTION_NORM,
    rules::QUERY_NORM,
    rules::KEY_NORM,
    Rule::layer("pre_feedforward_layernorm", "ffn_norm"),
    Rule::layer("post_feedforward_layernorm", "post_ffw_norm"),
];

/// Translates the settings that all Gemmas have, except their RoPEs and windows.
pub(super) fn sizes(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("hidden_activation", &[json!("gelu_pytorch_tanh")])?;
    settings.allow_only("use_bidirectional_attention", &[json!(false), json!("vision")])?;
    keys::sizes(settings)?;
    settings.copy_counts(&[("intermediate_size", "feed_forward_length")])?;
    settings.copy_floats(&[
        ("attn_logit_softcapping", "attn_logit_softcapping"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ])
}

pub(super) fn local_rope(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("rope_parameters.sliding_attention.rope_type", &[json!("default")])?;
    let older = settings.float_or("rope_local_base_freq", 10_000.0)?;
    let base = settings.float_or("rope_parameters.sliding_attention.rope_theta", older)?;
    settings.set("rope.freq_base_swa", base);
    Ok(())
}

fn common(settings: &mut Settings, period: usize) -> Result<(), ConfigError> {
    sizes(settings)?;
    keys::rope(settings, "full_attention")?;
    keys::window(settings, period)?;
    settings.set("attention.scale", settings.float("query_pre_attn_scalar")?.sqrt().recip());
    Ok(())
}

pub(super) fn model(
    file: &Reader,
    layer: impl Fn(LayerReader) -> Result<Layer, SpecError>,
) -> Result<Spec, SpecError> {
    let scale = (blocks::hidden_size(file)? as f32).sqrt();
    let soft_cap = file.positive_if_any("final_logit_softcapping")?;
    file.spec(
        Embedding { scale, ..blocks::embedding(file)? },
        layer,
        Head { soft_cap, ..blocks::head(file)? },
    )
}

pub(super) fn dense(layer: LayerReader) -> Result<Mlp, SpecError> {
    Ok(Mlp { activation: Activation::Gelu, ..blocks::dense(layer)? })
}

pub(super) fn post_norms(layer: LayerReader) -> Result<PostNorms, SpecError> {
    let mixer = blocks::norm(layer, "post_attention_norm")?;
    let feed_forward = blocks::norm(layer, "post_ffw_norm")?;
    Ok(PostNorms { mixer, feed_forward, per_layer_embedding: None, scale: None })
}

/// Builds the spec. llama.cpp's files do not give the attention scale, which is the usual one
/// except in the 27B models. Those are recognised by having `layers_of_27b` layers.
fn spec(
    file: &Reader,
    style: AttentionStyle,
    period: usize,
    layers_of_27b: usize,
) -> Result<Spec, SpecError> {
    let has_local_rope = file.positive_if_any("rope.freq_base_swa")?.is_some() || period > 2;
    model(file, |layer| {
        let uses_swa_keys =
            has_local_rope && layer.is_in_pattern("attention.sliding_window_pattern", period)?;
        let style =
            AttentionStyle { window: blocks::window(layer, period)?, uses_swa_keys, ..style };
        let mut mixer = blocks::grouped_query(layer, style)?;
        let attention = &mut mixer.attention;
        if file.layer_count()? == layers_of_27b {
            attention.scale =
                ((blocks::hidden_size(file)? / attention.heads) as f32).sqrt().recip();
        }
        attention.scale = file.positive_or("attention.scale", attention.scale)?;
        attention.soft_cap = file.positive_if_any("attn_logit_softcapping")?;
        let residual = Residual::PostNorm(post_norms(layer)?.into());
        Ok(Layer { residual, ..blocks::pre_norm_layer(layer, mixer, dense(layer)?)? })
    })
}
