//! The settings that families share, carried from `config.json` to GGUF keys.

use std::f32::consts::TAU;

use serde_json::json;

use super::{ConfigError, Settings};

/// Far beyond any model's. Lists of this length are made before the spec has checked the sizes.
const MAX_ROTATED_SIZE: u32 = 1 << 12;

/// All that a Llama has: its sizes, a dense network and one rope.
pub fn llama_like(settings: &mut Settings) -> Result<(), ConfigError> {
    sizes(settings)?;
    settings.counts(&[("intermediate_size", "feed_forward_length")])?;
    rope(settings, "")
}

/// The stack, the vocabulary and the heads.
pub fn sizes(settings: &mut Settings) -> Result<(), ConfigError> {
    // A family with another activation has another name for the setting, and checks that.
    if !settings.has("hidden_activation") {
        settings.expect("hidden_act", &[json!("silu"), json!("swish")])?;
    }
    settings.expect("quantization_config.quant_method", &[json!("fp8"), json!("mxfp4")])?;
    settings.counts(&[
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
    settings.set("attention.layer_norm_rms_epsilon", settings.real_or("rms_norm_eps", 1e-6)?);
    if settings.flag("tie_word_embeddings")? {
        settings.ignore("lm_head.");
    } else {
        settings.include(&["output.weight"]);
    }
    Ok(())
}

/// Where the rope's settings are: transformers 5 gathers them in `rope_parameters`, by kind of layer
/// if need be, and earlier versions have `rope_scaling` beside top-level settings.
pub fn rope_setting(settings: &Settings, layer_kind: &str, name: &str) -> String {
    let places = [
        format!("rope_scaling.{name}"),
        format!("rope_parameters.{layer_kind}.{name}"),
        format!("rope_parameters.{name}"),
    ];
    places.into_iter().find(|path| settings.has(path)).unwrap_or_else(|| name.to_owned())
}

/// The rope of all layers, or of those of one kind.
pub fn rope(settings: &mut Settings, layer_kind: &str) -> Result<(), ConfigError> {
    let at = |settings: &Settings, name| rope_setting(settings, layer_kind, name);
    let base = settings.real_or(&at(settings, "rope_theta"), 10_000.0)?;
    let share = settings.real_or(&at(settings, "partial_rotary_factor"), 1.0)?;
    let size = (settings.size("attention.key_length") as f32 * share) as u32;
    let size = settings.count_or("rotary_dim", size)?.min(MAX_ROTATED_SIZE);
    settings.set("rope.freq_base", base);
    settings.set("rope.dimension_count", size);

    let kind = [at(settings, "rope_type"), at(settings, "type")];
    let Some(kind) = kind.into_iter().find(|path| settings.has(path)) else { return Ok(()) };
    let real = |settings: &Settings, name| settings.real(&at(settings, name));
    match settings.setting(&kind).as_str() {
        Some("default") => {}
        Some("linear") => {
            settings.set("rope.scaling.type", "linear");
            settings.set("rope.scaling.factor", real(settings, "factor")?);
        }
        Some("llama3") => {
            let (low, high) =
                (real(settings, "low_freq_factor")?, real(settings, "high_freq_factor")?);
            let factor = real(settings, "factor")?;
            let original = real(settings, "original_max_position_embeddings")?;
            let divisor = |pair: u32| {
                let turns = original / TAU / libm::powf(base, (2 * pair) as f32 / size as f32);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                ((1.0 - kept) / factor + kept).recip()
            };
            settings.compute("rope_freqs.weight", (0..size / 2).map(divisor).collect());
        }
        _ => return Err(settings.unsupported(&kind)),
    }
    Ok(())
}
