//! GLM-4.5 and its successors of that architecture: RoPE on half of each head, and experts with a
//! sigmoid router.

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, DENSE, EMBEDDING_AND_HEAD, EXPERTS, MTP_EH_PROJ, MTP_NORMS, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "glm4_moe",
    aliases: &[],
    architecture: "glm4moe",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, ATTENTION, DENSE, EXPERTS, MTP_EH_PROJ, &MTP_NORMS],
    settings,
    spec,
    defaults: r#""partial_rotary_factor": 0.5, "norm_topk_prob": true, "rms_norm_eps": 1e-5"#,
    synthetic: r#""attention_bias": true, "use_qk_norm": true, "first_k_dense_replace": 1,
        "n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "routed_scaling_factor": 1.5, "num_nextn_predict_layers": 1"#,
};

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    if settings.flag("attention_bias")? {
        settings.include(keys::QKV_BIASES);
    }
    if settings.flag("use_qk_norm")? {
        settings.include(&["attn_q_norm.weight"]);
    }
    keys::llama_like(settings)?;
    keys::sigmoid_experts(settings)?;
    keys::mtp(settings)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    blocks::model_with_mtp(file, |layer| {
        let style = if layer.has("attn_q_norm") {
            AttentionStyle::QK_NORM_PER_HEAD
        } else {
            AttentionStyle::NEOX
        };
        let mixer = blocks::grouped_query(layer, style)?;
        blocks::pre_norm_layer_with(
            "post_attention_norm",
            layer,
            mixer,
            blocks::sigmoid_experts(layer, false)?,
        )
    })
}
