//! RoPE and its scalings, as GGUF keys describe them.

use covey_backend::RopeStyle;

use crate::families::reader::Reader;
use crate::spec::{LongDivisors, RopeScaling, RopeSpec, SpecError, Yarn};

const ORIGINAL: &str = "rope.scaling.original_context_length";

/// Reads a RoPE with no scaling. `suffix` selects the keys of one kind of layer.
pub fn plain(
    file: &Reader,
    suffix: &str,
    head_size: usize,
    style: RopeStyle,
) -> Result<RopeSpec, SpecError> {
    let key = format!("rope.dimension_count{suffix}");
    let rotated_size = file.count_or(&key, head_size, head_size)?;
    if !rotated_size.is_multiple_of(2) {
        return Err(file.impossible(&key, rotated_size, "even"));
    }
    let base = file.positive_or(&format!("rope.freq_base{suffix}"), 10_000.0)?;
    let scaling = RopeScaling::None;
    let divisors = None;
    let long_divisors = None;
    Ok(RopeSpec { rotated_size, style, base, scaling, divisors, long_divisors, magnitude: 1.0 })
}

/// Reads a RoPE with whatever scaling the file has.
pub fn scaled(file: &Reader, head_size: usize, style: RopeStyle) -> Result<RopeSpec, SpecError> {
    let mut rope = plain(file, "", head_size, style)?;
    let pairs = rope.rotated_size / 2;
    // Older files give no scaling type, and have another key for a linear factor.
    let factor =
        file.positive_or("rope.scaling.factor", file.positive_or("rope.scale_linear", 1.0)?)?;
    rope.magnitude = file.positive_or("rope.scaling.attn_factor", 1.0)?;
    rope.divisors = file.vector_if_any("rope_freqs.weight", pairs)?;
    if let Some(long) = file.vector_if_any("rope_factors_long.weight", pairs)? {
        rope.divisors = Some(file.vector("rope_factors_short.weight", pairs)?);
        let original_context = file.count(ORIGINAL, u32::MAX as usize)? as u32;
        rope.long_divisors = Some(LongDivisors { original_context, divisors: long });
        return Ok(rope);
    }
    match file.optional("rope.scaling.type")?.unwrap_or("linear") {
        "linear" if factor != 1.0 => rope.scaling = RopeScaling::Linear(factor),
        "none" | "linear" => {}
        "yarn" => {
            rope.magnitude *= magnitude_in_yarn(file, factor)?;
            rope.scaling = RopeScaling::Yarn(Yarn {
                factor,
                original_context: file.positive_or(ORIGINAL, file.positive("context_length")?)?,
                beta_fast: file.positive_or("rope.scaling.yarn_beta_fast", 32.0)?,
                beta_slow: file.positive_or("rope.scaling.yarn_beta_slow", 1.0)?,
                truncate: file.optional("rope.scaling.yarn_truncate")?.unwrap_or(true),
            });
        }
        kind => return Err(file.unsupported("rope.scaling.type", format!("{kind:?} rope scaling"))),
    }
    Ok(rope)
}

/// Returns YaRN's factor on the cosines and sines.
///
/// llama.cpp's converter writes two settings under one key. transformers' `attention_factor` takes
/// the usual magnitude's place, and so exceeds 1. vLLM's `attn_factor` scales that magnitude down,
/// and transformers ignores it.
fn magnitude_in_yarn(file: &Reader, factor: f32) -> Result<f32, SpecError> {
    /// Up to this version, our converter wrote `attention_factor` under that key, and nothing else.
    const LAST_CONVERTER_WITH_KEY: u32 = 2;
    let stated = file.positive_if_any("rope.scaling.yarn_attn_factor")?;
    // A family with a multiplier of its own applies it to the scores instead.
    if file.positive_if_any("rope.scaling.yarn_log_multiplier")?.is_some() {
        return Ok(stated.unwrap_or(1.0));
    }
    let converter = file.metadata.optional::<u32>("covey.converter_version")?;
    let is_ours = converter.is_some_and(|version| version <= LAST_CONVERTER_WITH_KEY);
    Ok(stated.filter(|&stated| is_ours || stated > 1.0).unwrap_or(yarn_magnitude(0.1, factor)))
}

/// Computes YaRN's `mscale` for a scaling factor.
pub fn yarn_magnitude(multiplier: f32, factor: f32) -> f32 {
    1.0 + multiplier * libm::logf(factor.max(1.0))
}
