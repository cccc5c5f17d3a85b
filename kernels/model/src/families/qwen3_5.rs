//! Qwen3.5 and 3.6, dense or MoE: Gated DeltaNet layers, with gated attention in every few layers.

use serde_json::json;

use super::blocks::{self, AttentionStyle};
use super::reader::{LayerReader, Reader};
use super::rules::{self, ATTENTION, DENSE, EMBEDDING_AND_HEAD, EXPERTS, Pick, Rule};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Experts, FeedForward, Spec, SpecError};

pub const DENSE_FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    aliases: &["qwen3_5"],
    architecture: "qwen35",
    tensors: &[
        NORMS,
        EMBEDDING_AND_HEAD,
        ATTENTION,
        DELTA_NET,
        DENSE,
        EXPERTS,
        SHARED,
        MTP_NORMS,
        rules::MTP_EH_PROJ,
    ],
    settings: |settings| {
        mixers(settings)?;
        settings.copy_counts(&[("intermediate_size", "feed_forward_length")])
    },
    spec: |file| spec(file, |layer| Ok(blocks::dense(layer)?.into())),
    defaults: r#""head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4"#,
    synthetic: r#""linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 3,
        "mtp_num_hidden_layers": 1"#,
};

pub const MOE_FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    aliases: &["qwen3_5_moe"],
    architecture: "qwen35moe",
    settings: |settings| {
        mixers(settings)?;
        keys::experts(settings)?;
        settings.copy_counts(&[(
            "shared_expert_intermediate_size",
            "expert_shared_feed_forward_length",
        )])
    },
    spec: |file| spec(file, experts),
    synthetic: r#""linear_conv_kernel_dim": 3, "linear_key_head_dim": 8, "linear_value_head_dim": 16,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 5,
        "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64"#,
    ..DENSE_FAMILY
};

const NORMS: &[Rule] = &rules::plus_one([
    rules::FINAL_NORM,
    rules::INPUT_NORM,
    rules::POST_ATTENTION_NORM,
    rules::QUERY_NORM,
    rules::KEY_NORM,
]);

const MTP_NORMS: &[Rule] = &rules::plus_one(rules::MTP_NORMS);

const DELTA_NET: &[Rule] = &[
    Rule::layer("linear_attn.in_proj_qkv", "attn_qkv").rows(channels),
    Rule::layer("linear_attn.conv1d", "ssm_conv1d").rows(channels),
    Rule::layer("linear_attn.in_proj_z", "attn_gate").rows(value_heads),
    Rule::layer("linear_attn.in_proj_a", "ssm_alpha").rows(value_heads),
    Rule::layer("linear_attn.in_proj_b", "ssm_beta").rows(value_heads),
    Rule::layer("linear_attn.dt_bias", "ssm_dt.bias").rows(value_heads),
    Rule::layer("linear_attn.A_log", "ssm_a").columns(value_heads).map(|log| -libm::expf(log)),
    Rule::layer("linear_attn.norm", "ssm_norm"),
    Rule::layer("linear_attn.out_proj", "ssm_out").columns(value_heads),
];

const SHARED: &[Rule] = &[
    Rule::layer("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    Rule::layer("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    Rule::layer("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    Rule::layer("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

/// Reorders the value heads. A checkpoint groups the value heads of each key head together, whereas
/// GGUF cycles through the key heads.
fn value_heads(settings: &Settings, len: usize) -> Pick {
    let heads = settings.size("ssm.time_step_rank");
    let key_heads = settings.size("ssm.group_count");
    let size = len / heads;
    let ratio = heads / key_heads;
    Pick::new(len, len, |i| (i / size % key_heads * ratio + i / size / key_heads) * size + i % size)
}

/// Reorders the value heads within the QKV channels. Queries and keys stay where they are.
fn channels(settings: &Settings, len: usize) -> Pick {
    let values = value_heads(settings, settings.size("ssm.inner_size"));
    let start = len - values.source_len;
    Pick::new(len, len, |i| i.checked_sub(start).map_or(i, |i| start + values.indices[i]))
}

fn mixers(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("attn_output_gate", &[json!(true)])?;
    keys::sizes(settings)?;
    keys::rope(settings, "")?;
    settings.copy_counts(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
        ("full_attention_interval", "full_attention_interval"),
    ])?;
    let heads = settings.count("linear_num_value_heads")?;
    if !heads.is_multiple_of(settings.count("linear_num_key_heads")?) {
        return Err(settings.impossible("linear_num_value_heads", "a multiple of the key heads"));
    }
    settings.set("ssm.inner_size", heads.saturating_mul(settings.count("linear_value_head_dim")?));
    let flags = keys::layers_of_kind(settings, "linear_attention")?;
    keys::mtp(settings)?;
    if let Some(mut flags) = flags {
        flags.resize(settings.size("block_count"), false);
        settings.set("attention.recurrent_layers", flags);
    }
    // The M-RoPE sections matter only for images, but llama.cpp needs them.
    let sections = settings.setting(&keys::rope_setting(settings, "", "mrope_section")).clone();
    let mut sections = serde_json::from_value::<Vec<i32>>(sections).unwrap_or(vec![11, 11, 10]);
    sections.resize(4, 0);
    settings.set("rope.dimension_sections", sections);
    Ok(())
}

fn experts(layer: LayerReader) -> Result<FeedForward, SpecError> {
    let shared_gate =
        Some(layer.matrix("ffn_gate_inp_shexp", 1, blocks::hidden_size(layer.file)?)?);
    Ok(Experts {
        shared: blocks::shared_expert(layer)?,
        shared_gate,
        ..blocks::experts(layer, true)?
    }
    .into())
}

fn spec(
    file: &Reader,
    feed_forward: fn(LayerReader) -> Result<FeedForward, SpecError>,
) -> Result<Spec, SpecError> {
    let period = file.count_or("full_attention_interval", 4, usize::MAX)?;
    blocks::model_with_mtp(file, |layer| {
        let is_recurrent = layer.index < file.layer_count()?
            && layer.is_in_pattern("attention.recurrent_layers", period)?;
        let mixer = if is_recurrent {
            blocks::delta_net(layer)?
        } else {
            blocks::grouped_query(
                layer,
                AttentionStyle { is_gated: true, ..AttentionStyle::QK_NORM_PER_HEAD },
            )?
            .into()
        };
        blocks::pre_norm_layer_with("post_attention_norm", layer, mixer, feed_forward(layer)?)
    })
}
