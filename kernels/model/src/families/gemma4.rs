//! Gemma 4: heads of two sizes. A model may also have experts beside the dense MLP, per-layer
//! embeddings, keys that serve as values, and late layers that share earlier layers' KV.

use covey_backend::Activation;

use super::blocks::{self, AttentionStyle, MAX_HEAD_SIZE};
use super::reader::LayerReader;
use super::rules::{self, ATTENTION, DENSE, EMBEDDING_AND_HEAD, Rule};
use super::{ConfigError, Family, Settings, gemma, keys};
use crate::spec::{
    DenseAndExperts, Embedding, FeedForward, GroupedQuery, KeyValues, Layer, Norm,
    PerLayerEmbedding, PostNorms, Residual, SpecError,
};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    aliases: &["gemma4"],
    architecture: "gemma4",
    tensors: &[&gemma::NORMS, EMBEDDING_AND_HEAD, ATTENTION, DENSE, TENSORS],
    settings,
    spec: |file| gemma::model(file, layer),
    defaults: r#""hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "global_head_dim": 512, "sliding_window": 512, "hidden_size_per_layer_input": 256"#,
    synthetic: r#""num_hidden_layers": 5, "num_kv_shared_layers": 3, "sliding_window": 25,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention",
        "sliding_attention", "full_attention"], "global_head_dim": 32, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 32, "enable_moe_block": true,
        "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32, "use_double_wide_mlp": true,
        "tie_word_embeddings": false, "rope_parameters": {"full_attention":
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}"#,
};

/// The models without encoders, such as the 12B, have no experts and no per-layer embeddings.
pub const UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    aliases: &["gemma4_unified"],
    defaults: r#""hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "global_head_dim": 512, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
        "rope_parameters": {"full_attention":
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}"#,
    synthetic: r#""sliding_window": 25, "layer_types": ["sliding_attention", "full_attention",
        "sliding_attention", "full_attention"], "num_hidden_layers": 4, "global_head_dim": 32,
        "attention_k_eq_v": true, "num_global_key_value_heads": 1, "tie_word_embeddings": false"#,
    ..FAMILY
};

const PATTERN: &str = "attention.sliding_window_pattern";

const TENSORS: &[Rule] = &[
    Rule::model("model.embed_tokens_per_layer", "per_layer_token_embd"),
    Rule::model("model.per_layer_model_projection", "per_layer_model_proj"),
    Rule::model("model.per_layer_projection_norm", "per_layer_proj_norm"),
    Rule::layer("per_layer_input_gate", "inp_gate"),
    Rule::layer("per_layer_projection", "proj"),
    Rule::layer("post_per_layer_input_norm", "post_norm"),
    Rule::layer("layer_scalar", "layer_output_scale.weight"),
    Rule::layer("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    Rule::layer("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    Rule::layer("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    Rule::layer("router.proj", "ffn_gate_inp"),
    Rule::layer("router.scale", "ffn_gate_inp.scale"),
    Rule::layer("router.per_expert_scale", "ffn_down_exps.scale"),
    Rule::layer("experts.gate_up_proj", "ffn_gate_exps.weight").rows(rules::first_half),
    Rule::layer("experts.gate_up_proj", "ffn_up_exps.weight").rows(rules::second_half),
    Rule::layer("experts.down_proj", "ffn_down_exps.weight"),
];

/// Returns the path of a setting of the full-attention layers. Newer checkpoints list it for each
/// such layer.
fn global_setting(settings: &Settings, name: &str, older: &str) -> String {
    let layers = settings.setting("per_layer_config").as_object().into_iter().flatten();
    let mut paths = layers.map(|(layer, _)| format!("per_layer_config.{layer}.{name}"));
    paths.find(|path| settings.has(path)).unwrap_or_else(|| older.to_owned())
}

fn settings(settings: &mut Settings) -> Result<(), ConfigError> {
    gemma::sizes(settings)?;
    gemma::local_rope(settings)?;
    let global_size = global_setting(settings, "head_dim", "global_head_dim");
    settings.copy_counts(&[
        ("head_dim", "attention.key_length_swa"),
        ("head_dim", "attention.value_length_swa"),
        ("head_dim", "rope.dimension_count_swa"),
        (&global_size, "attention.key_length"),
        (&global_size, "attention.value_length"),
        ("sliding_window", "attention.sliding_window"),
        ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ])?;
    keys::rope(settings, "full_attention")?;
    if settings.flag("enable_moe_block")? {
        keys::experts(settings)?;
    }
    let is_sliding = keys::layers_of_kind(settings, "sliding_attention")?;
    let is_sliding = is_sliding.ok_or_else(|| settings.impossible("layer_types", "a list"))?;
    let shared = settings.count_or("num_kv_shared_layers", 0)?;
    let inner = settings.count("intermediate_size")?;
    let kv_heads = settings.size("attention.head_count_kv") as u32;
    let keys_are_values = settings.flag("attention_k_eq_v")?;
    let global_heads = settings.count_or(
        &global_setting(settings, "num_key_value_heads", "num_global_key_value_heads"),
        kv_heads,
    )?;
    let widening = 1 + u32::from(settings.flag("use_double_wide_mlp")?);
    let mut all_heads = Vec::new();
    let mut inners = Vec::new();
    for (index, &slides) in is_sliding.iter().enumerate() {
        let shares_kv = index + shared as usize >= is_sliding.len();
        let has_values = slides || !keys_are_values;
        all_heads.push(if has_values { kv_heads } else { global_heads });
        inners.push(if shares_kv { inner.saturating_mul(widening) } else { inner });
        if shares_kv {
            for part in ["k_", "v_"] {
                settings.ignore(format!("model.layers.{index}.self_attn.{part}"));
            }
        } else if has_values {
            settings.include(&[&format!("blk.{index}.attn_v.weight")]);
        }
    }
    settings.set("attention.shared_kv_layers", shared);
    settings.set("attention.head_count_kv", all_heads);
    settings.set("feed_forward_length", inners);
    settings.set(PATTERN, is_sliding);
    Ok(())
}

fn layer(layer: LayerReader) -> Result<Layer, SpecError> {
    let scale = Some(layer.file.vector(&layer.name("layer_output_scale.weight"), 1)?);
    let post_norms = PostNorms {
        per_layer_embedding: per_layer_embedding(layer)?,
        scale,
        ..gemma::post_norms(layer)?
    };
    let plain = blocks::pre_norm_layer(layer, attention(layer)?, feed_forward(layer)?)?;
    Ok(Layer { residual: Residual::PostNorm(post_norms.into()), ..plain })
}

/// Finds the layer whose KV this one shares. A late layer reads the cache of the last layer of its
/// own kind that has one.
fn kv_source(layer: LayerReader) -> Result<Option<usize>, SpecError> {
    const KEY: &str = "attention.shared_kv_layers";
    let file = layer.file;
    let count = layer.file.layer_count()?;
    let shared = file.count_if_any(KEY, count)?.unwrap_or(0);
    let kind = |index| {
        let other = LayerReader { index, ..layer };
        Ok::<_, SpecError>((
            other.is_in_pattern(PATTERN, 6)?,
            other
                .optional::<usize>("attention.head_count_kv")?
                .or(other.optional("attention.head_count")?),
        ))
    };
    if layer.index + shared < count {
        return Ok(None);
    }
    let own = kind(layer.index)?;
    let found = (0..count - shared).rfind(|&index| kind(index).is_ok_and(|other| other == own));
    found
        .map(Some)
        .ok_or_else(|| file.impossible(KEY, shared, "few enough to leave a layer of each kind"))
}

fn attention(layer: LayerReader) -> Result<GroupedQuery, SpecError> {
    let style = AttentionStyle {
        window: blocks::window(layer, 6)?,
        uses_swa_keys: layer.is_in_pattern(PATTERN, 6)?,
        keys_are_values: !layer.has("attn_v") && !layer.has("attn_qkv"),
        kv_source: kv_source(layer)?,
        ..AttentionStyle::QK_NORM_PER_HEAD
    };
    let mut mixer = blocks::grouped_query(layer, style)?;
    mixer.attention.scale = 1.0;
    if let KeyValues::Own(own) = &mut mixer.keys {
        own.value_norm = Some(blocks::rms_norm(layer.file, None, mixer.head_size)?);
    }
    Ok(mixer)
}

fn feed_forward(layer: LayerReader) -> Result<FeedForward, SpecError> {
    let file = layer.file;
    let hidden = blocks::hidden_size(layer.file)?;
    if file.count_if_any("expert_count", usize::MAX)?.is_none() {
        return Ok(gemma::dense(layer)?.into());
    }
    let mut experts = blocks::experts(layer, true)?;
    experts.first.activation = Activation::Gelu;
    experts.rows.scales = Some(file.vector(&layer.name("ffn_down_exps.scale"), experts.count())?);
    let mut router_norm = blocks::rms_norm(file, Some(&layer.name("ffn_gate_inp.scale")), hidden)?;
    let Norm::Rms { factor, .. } = &mut router_norm;
    *factor = (hidden as f32).sqrt().recip();
    Ok(FeedForward::DenseAndExperts(Box::new(DenseAndExperts {
        dense: gemma::dense(layer)?,
        dense_norm: blocks::norm(layer, "post_ffw_norm_1")?,
        experts,
        router_norm,
        input_norm: blocks::norm(layer, "pre_ffw_norm_2")?,
        output_norm: blocks::norm(layer, "post_ffw_norm_2")?,
    })))
}

fn per_layer_embedding(layer: LayerReader) -> Result<Option<PerLayerEmbedding>, SpecError> {
    const KEY: &str = "embedding_length_per_layer_input";
    let file = layer.file;
    let hidden = blocks::hidden_size(layer.file)?;
    let layers = layer.file.layer_count()?;
    let Some(size) = file.count_if_any(KEY, MAX_HEAD_SIZE)? else { return Ok(None) };
    let table =
        file.table("per_layer_token_embd.weight", blocks::vocabulary_size(file)?, layers * size)?;
    if !size.is_multiple_of(table.shape.ty.block_len()) {
        return Err(file.impossible(KEY, size, format!("whole {} blocks", table.shape.ty)));
    }
    let before = layer.index * size;
    let [_, projection] =
        file.matrix("per_layer_model_proj", layers * size, hidden)?.split(1, [before, size]);
    // The reference divides the projection by the square root of the hidden size. The norm cancels
    // that everywhere but in its epsilon.
    let mut projection_norm = blocks::rms_norm(file, Some("per_layer_proj_norm.weight"), size)?;
    let Norm::Rms { epsilon, .. } = &mut projection_norm;
    *epsilon *= hidden as f32;
    Ok(Some(PerLayerEmbedding {
        embedding: Embedding {
            table: table.column_part(layer.index, layers),
            scale: (size as f32).sqrt(),
        },
        projection,
        projection_norm,
        gate: layer.matrix("inp_gate", size, hidden)?,
        activation: Activation::Gelu,
        output: layer.matrix("proj", hidden, size)?,
        norm: blocks::norm(layer, "post_norm")?,
    }))
}
