//! Translates the settings that families share from `config.json` to GGUF keys.

use std::f32::consts::TAU;

use serde_json::json;

use super::blocks::yarn_magnitude;
use super::{ConfigError, Settings};

/// This limit is far beyond any model's. It bounds the lists that are made before the spec has
/// checked the sizes.
const MAX_ROTATED_SIZE: u32 = 1 << 12;

pub const QKV_BIASES: &[&str] = &["attn_q.bias", "attn_k.bias", "attn_v.bias"];

/// Translates everything that a Llama has: its sizes, a dense MLP and one RoPE.
pub fn llama_like(settings: &mut Settings) -> Result<(), ConfigError> {
    sizes(settings)?;
    settings.copy_counts(&[("intermediate_size", "feed_forward_length")])?;
    rope(settings, "")
}

/// Translates the numbers of layers, tokens and heads, and their sizes.
pub fn sizes(settings: &mut Settings) -> Result<(), ConfigError> {
    // A family with another activation has another name for the setting, and checks that.
    if !settings.has("hidden_activation") {
        settings.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
    }
    settings.allow_only("quantization_config.quant_method", &[json!("fp8"), json!("mxfp4")])?;
    settings.copy_counts(&[
        ("num_hidden_layers", "block_count"),
        ("max_position_embeddings", "context_length"),
        ("hidden_size", "embedding_length"),
        ("vocab_size", "vocab_size"),
        ("num_attention_heads", "attention.head_count"),
    ])?;
    let heads = settings.count("num_attention_heads")?;
    settings.set("attention.head_count_kv", settings.count_or("num_key_value_heads", heads)?);
    let head_size = settings.count_or("head_dim", settings.count("hidden_size")? / heads.max(1))?;
    settings.set("attention.key_length", head_size);
    settings.set("attention.value_length", head_size);
    settings.set("attention.layer_norm_rms_epsilon", settings.float_or("rms_norm_eps", 1e-6)?);
    if settings.flag("tie_word_embeddings")? {
        settings.ignore("lm_head.");
    } else {
        settings.include(&["output.weight"]);
    }
    Ok(())
}

/// Returns the path of a RoPE setting. transformers 5 gathers these in `rope_parameters`, by kind
/// of layer if need be, and earlier versions have `rope_scaling` beside top-level settings.
pub fn rope_setting(settings: &Settings, layer_kind: &str, name: &str) -> String {
    let places = [
        format!("rope_scaling.{name}"),
        format!("rope_parameters.{layer_kind}.{name}"),
        format!("rope_parameters.{name}"),
    ];
    places.into_iter().find(|path| settings.has(path)).unwrap_or_else(|| name.to_owned())
}

/// Translates the RoPE of all layers, or of those of one kind.
pub fn rope(settings: &mut Settings, layer_kind: &str) -> Result<(), ConfigError> {
    let at = |settings: &Settings, name| rope_setting(settings, layer_kind, name);
    let base = settings.float_or(&at(settings, "rope_theta"), 10_000.0)?;
    let share = settings.float_or(&at(settings, "partial_rotary_factor"), 1.0)?;
    let size = (settings.size("attention.key_length") as f32 * share) as u32;
    let size = settings.count_or("rotary_dim", size)?.min(MAX_ROTATED_SIZE);
    settings.set("rope.freq_base", base);
    settings.set("rope.dimension_count", size);

    let kind = [at(settings, "rope_type"), at(settings, "type")];
    let Some(kind) = kind.into_iter().find(|path| settings.has(path)) else { return Ok(()) };
    let float = |settings: &Settings, name| settings.float(&at(settings, name));
    match settings.setting(&kind).as_str() {
        Some("default") => {}
        Some("linear") => {
            settings.set("rope.scaling.type", "linear");
            settings.set("rope.scaling.factor", float(settings, "factor")?);
        }
        Some("llama3") => {
            let low = float(settings, "low_freq_factor")?;
            let high = float(settings, "high_freq_factor")?;
            let factor = float(settings, "factor")?;
            let original = float(settings, "original_max_position_embeddings")?;
            let divisor = |pair: u32| {
                let rotations = original / TAU / libm::powf(base, (2 * pair) as f32 / size as f32);
                let kept = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
                ((1.0 - kept) / factor + kept).recip()
            };
            settings.compute("rope_freqs.weight", (0..size / 2).map(divisor).collect());
        }
        Some("yarn") => yarn(settings, layer_kind)?,
        Some("longrope" | "su") => long_rope(settings, size)?,
        Some("proportional") => {
            // The pairs span the whole head, and those beyond the rotated share get a frequency of
            // almost zero.
            settings.allow_only(&at(settings, "factor"), &[json!(1), json!(1.0)])?;
            let head = (settings.size("attention.key_length") as u32).min(MAX_ROTATED_SIZE);
            let divisor = |pair| if pair < size / 2 { 1.0 } else { 1e30 };
            settings.set("rope.dimension_count", head);
            settings.compute("rope_freqs.weight", (0..head / 2).map(divisor).collect());
        }
        _ => return Err(settings.unsupported(&kind)),
    }
    Ok(())
}

fn yarn(settings: &mut Settings, layer_kind: &str) -> Result<(), ConfigError> {
    let at = |name| rope_setting(settings, layer_kind, name);
    let factor = at("factor");
    let original = at("original_max_position_embeddings");
    let fast = at("beta_fast");
    let slow = at("beta_slow");
    let attention_factor = at("attention_factor");
    let truncate = at("truncate");
    let mscale = at("mscale");
    let mscale_all_dim = at("mscale_all_dim");
    let factor = settings.float(&factor)?;
    let original = settings.count_or(&original, settings.count("max_position_embeddings")?)?;
    settings.set("rope.scaling.type", "yarn");
    settings.set("rope.scaling.factor", factor);
    settings.set("rope.scaling.original_context_length", original);
    settings
        .set("rope.scaling.yarn_truncate", !settings.has(&truncate) || settings.flag(&truncate)?);
    let mscale = 0.1 * settings.float_or(&mscale, 0.0)?;
    let mscale_all_dim = 0.1 * settings.float_or(&mscale_all_dim, 0.0)?;
    if mscale_all_dim > 0.0 {
        settings.set("rope.scaling.yarn_log_multiplier", mscale_all_dim);
        let magnitude = if mscale > 0.0 {
            yarn_magnitude(mscale, factor) / yarn_magnitude(mscale_all_dim, factor)
        } else {
            yarn_magnitude(0.1, factor)
        };
        let magnitude = settings.float_or(&attention_factor, magnitude)?;
        if magnitude != 1.0 {
            settings.set("rope.scaling.yarn_attn_factor", magnitude);
        }
    } else if settings.has(&attention_factor) {
        // This key multiplies the usual magnitude, in llama.cpp too.
        let ratio = settings.float(&attention_factor)? / yarn_magnitude(0.1, factor);
        settings.set("rope.scaling.attn_factor", ratio);
    }
    settings.copy_floats(&[
        (&fast, "rope.scaling.yarn_beta_fast"),
        (&slow, "rope.scaling.yarn_beta_slow"),
    ])
}

fn long_rope(settings: &mut Settings, size: u32) -> Result<(), ConfigError> {
    let at = |name| rope_setting(settings, "", name);
    let original = at("original_max_position_embeddings");
    let factor = at("factor");
    let attention_factor = at("attention_factor");
    let long = at("long_factor");
    let short = at("short_factor");
    let original = settings.count(&original)?;
    let factor =
        settings.float_or(&factor, settings.float("max_position_embeddings")? / original as f32)?;
    let usual = (1.0 + libm::logf(factor.max(1.0)) / libm::logf(original as f32)).sqrt();
    settings.set("rope.scaling.original_context_length", original);
    settings.set("rope.scaling.attn_factor", settings.float_or(&attention_factor, usual)?);
    for (path, name) in [(long, "rope_factors_long.weight"), (short, "rope_factors_short.weight")] {
        let factors = serde_json::from_value::<Vec<f32>>(settings.setting(&path).clone()).ok();
        let factors = factors.filter(|factors| factors.len() == size as usize / 2);
        settings.compute(
            name,
            factors.ok_or_else(|| settings.impossible(&path, "a number for each pair"))?,
        );
    }
    Ok(())
}

/// Returns whether each layer is of this kind, if `layer_types` is present.
pub fn layers_of_kind(settings: &Settings, kind: &str) -> Result<Option<Vec<bool>>, ConfigError> {
    let Some(kinds) = settings.setting("layer_types").as_array() else { return Ok(None) };
    let is_known = |found: &serde_json::Value| found == kind || found == "full_attention";
    if kinds.len() != settings.size("block_count") || !kinds.iter().all(is_known) {
        return Err(settings.unsupported("layer_types"));
    }
    Ok(Some(kinds.iter().map(|found| found == kind).collect()))
}

/// Translates the sliding window. The layer pattern is written only if it differs from the usual
/// one, in which all but the last of each `period` layers slide.
pub fn window(settings: &mut Settings, period: usize) -> Result<(), ConfigError> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    if settings.has("sliding_window") {
        settings.copy_counts(&[("sliding_window", "attention.sliding_window")])?;
    }
    let usual = (1..=settings.size("block_count")).map(|count| !count.is_multiple_of(period));
    match layers_of_kind(settings, "sliding_attention")? {
        Some(flags) if !usual.eq(flags.iter().copied()) => settings.set(PATTERN, flags),
        None if settings.has("sliding_window_pattern") => {
            settings.copy_counts(&[("sliding_window_pattern", PATTERN)])?
        }
        _ => {}
    }
    Ok(())
}

/// Translates the number of experts, their size, and the number that a token selects.
pub fn experts(settings: &mut Settings) -> Result<(), ConfigError> {
    let first =
        |names: &[&'static str]| *names.iter().find(|name| settings.has(name)).unwrap_or(&names[0]);
    let count = first(&["num_experts", "num_local_experts", "n_routed_experts"]);
    let top_k = first(&["num_experts_per_tok", "top_k_experts"]);
    let size = first(&["moe_intermediate_size", "intermediate_size"]);
    settings.copy_counts(&[
        (count, "expert_count"),
        (top_k, "expert_used_count"),
        (size, "expert_feed_forward_length"),
    ])?;
    if settings.has("norm_topk_prob") {
        settings.set("expert_weights_norm", settings.flag("norm_topk_prob")?);
    }
    Ok(())
}

/// Translates experts with a sigmoid router, their groups, and the dense layers and shared experts
/// beside them.
pub fn sigmoid_experts(settings: &mut Settings) -> Result<(), ConfigError> {
    experts(settings)?;
    settings.allow_only("scoring_func", &[json!("sigmoid")])?;
    settings.allow_only("topk_method", &[json!("noaux_tc")])?;
    settings.allow_only("moe_layer_freq", &[json!(1)])?;
    settings.set("expert_gating_func", 2u32);
    let optional = [
        ("first_k_dense_replace", "leading_dense_block_count"),
        ("n_shared_experts", "expert_shared_count"),
        ("n_group", "expert_group_count"),
        ("topk_group", "expert_group_used_count"),
    ];
    let present: Vec<_> = optional.into_iter().filter(|(path, _)| settings.has(path)).collect();
    settings.copy_counts(&present)?;
    settings.copy_floats(&[("routed_scaling_factor", "expert_weights_scale")])
}

/// Keeps the first MTP layer, if there is one, as one more block. This changes `block_count`, so it
/// must come after everything that counts the layers.
pub fn mtp(settings: &mut Settings) -> Result<(), ConfigError> {
    let [first, second] = super::settings::MTP_SETTINGS.map(|path| settings.count_or(path, 0));
    if first?.max(second?) > 0 {
        settings.set("block_count", settings.count("num_hidden_layers")?.saturating_add(1));
        settings.set("nextn_predict_layers", 1u32);
        settings.include(&["nextn.eh_proj.weight"]);
    }
    Ok(())
}
