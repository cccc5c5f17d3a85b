//! DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: multi-head latent attention (MLA), and experts
//! that are selected by groups.

use serde_json::json;

use super::reader::Reader;
use super::rules::{
    ATTENTION, DENSE, EMBEDDING_AND_HEAD, EXPERTS, MTP_EH_PROJ, MTP_NORMS, NORMS, Pick, Rule,
};
use super::{ConfigError, Family, Settings, blocks, keys};
use crate::spec::{FeedForward, Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "deepseek_v3",
    aliases: &["kimi_k2"],
    architecture: "deepseek2",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, ATTENTION, MLA, DENSE, EXPERTS, MTP_EH_PROJ, &MTP_NORMS],
    settings,
    spec,
    defaults: r#""norm_topk_prob": true, "routed_scaling_factor": 2.5"#,
    synthetic: r#""q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8,
        "v_head_dim": 16, "first_k_dense_replace": 1, "n_routed_experts": 8, "n_shared_experts": 1,
        "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2,
        "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
        "original_max_position_embeddings": 64}, "num_nextn_predict_layers": 1"#,
};

pub const GLM_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    aliases: &[],
    settings: |lite| settings(lite).and_then(|()| leading_dense_layers(lite)),
    defaults: r#""norm_topk_prob": true, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
        "q_lora_rank": 768"#,
    synthetic: r#""q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8,
        "v_head_dim": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32"#,
    ..FAMILY
};

/// For each head, `kv_b_proj` has the rows of its key and then of its value.
const MLA: &[Rule] = &[
    Rule::layer("self_attn.q_a_proj", "attn_q_a"),
    Rule::layer("self_attn.q_a_layernorm", "attn_q_a_norm"),
    Rule::layer("self_attn.q_b_proj", "attn_q_b"),
    Rule::layer("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    Rule::layer("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    Rule::layer("self_attn.kv_b_proj", "attn_k_b").transposed().columns(|settings, len| {
        Pick::new(len, len + settings.size("attention.value_length_mla"), |i| i)
    }),
    Rule::layer("self_attn.kv_b_proj", "attn_v_b").rows(|settings, len| {
        let key = settings.size("attention.key_length_mla") - settings.size("rope.dimension_count");
        Pick::new(len, key + len, |i| key + i)
    }),
];

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    settings.allow_only("rope_interleave", &[json!(true)])?;
    keys::llama_like(settings)?;
    keys::sigmoid_experts(settings)?;
    settings.copy_counts(&[
        ("kv_lora_rank", "attention.kv_lora_rank"),
        ("kv_lora_rank", "attention.value_length"),
        ("v_head_dim", "attention.value_length_mla"),
        ("qk_rope_head_dim", "rope.dimension_count"),
    ])?;
    let plus_rope_size = |path| {
        Ok::<_, ConfigError>(
            settings.count(path)?.saturating_add(settings.count("qk_rope_head_dim")?),
        )
    };
    let cached = plus_rope_size("kv_lora_rank")?;
    let key = plus_rope_size("qk_nope_head_dim")?;
    settings.set("attention.head_count_kv", 1u32);
    settings.set("attention.key_length", cached);
    settings.set("attention.key_length_mla", key);
    settings.set("attention.q_lora_rank", settings.count_or("q_lora_rank", 0)?);
    keys::mtp(settings)
}

/// Counts the leading dense layers of newer checkpoints, which list each layer's kind of MLP in
/// place of a count.
fn leading_dense_layers(settings: &mut Settings) -> Result<(), ConfigError> {
    let Some(kinds) = settings.setting("mlp_layer_types").as_array() else { return Ok(()) };
    let dense = kinds.iter().take_while(|&kind| kind == "dense").count();
    if kinds[dense..].iter().any(|kind| kind != "sparse") {
        return Err(settings.unsupported("mlp_layer_types"));
    }
    settings.set("leading_dense_block_count", dense as u32);
    Ok(())
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    // Early files of V3 and R1, which alone have these sizes, do not give their groups.
    let is_early =
        file.optional::<u32>("expert_group_count")?.is_none() && file.layer_count()? == 61;
    blocks::model_with_mtp(file, |layer| {
        let mut feed_forward = blocks::sigmoid_experts(layer, false)?;
        if let FeedForward::Experts(experts) = &mut feed_forward
            && is_early
            && (experts.count(), experts.router.top_k) == (256, 8)
        {
            experts.router.groups = 8;
            experts.router.kept_groups = 4;
        }
        blocks::pre_norm_layer(layer, blocks::latent(layer)?, feed_forward)
    })
}
