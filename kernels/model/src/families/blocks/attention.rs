//! Mixers.

use covey_backend::{Attention, DeltaShape, RopeStyle};

use super::{MAX_HEAD_SIZE, MAX_HEADS, hidden_size, rope, sized_norm};
use crate::spec::{
    DeltaNet, GroupedQuery, KeyValues, KvProjections, Latent, LayerReader, Mixer, RopeScaling,
    SpecError,
};

const MAX_TAPS: usize = 16;

/// What no key says about an attention layer, so that its family must.
#[derive(Clone, Copy)]
pub struct Style {
    pub rope_style: RopeStyle,
    pub norm: QueryKeyNorm,
    pub window: Option<usize>,
    /// Whether it has the sizes and unscaled rope of the keys that end in `_swa`.
    pub has_local_keys: bool,
    /// Whether each head of queries is followed by its gate.
    pub is_gated: bool,
    /// Whether its keys serve as its values.
    pub lacks_values: bool,
    /// The layer whose keys and values it reads.
    pub kv_source: Option<usize>,
}

/// What the norms of queries and keys span.
#[derive(Clone, Copy)]
pub enum QueryKeyNorm {
    None,
    Head,
    Row,
}

impl Style {
    pub const HALVES: Self = Self {
        rope_style: RopeStyle::Neox,
        norm: QueryKeyNorm::None,
        window: None,
        has_local_keys: false,
        is_gated: false,
        lacks_values: false,
        kv_source: None,
    };
    pub const ADJACENT: Self = Self { rope_style: RopeStyle::Interleaved, ..Self::HALVES };
    pub const NORMED_HEADS: Self = Self { norm: QueryKeyNorm::Head, ..Self::HALVES };
    pub const NORMED_ROWS: Self = Self { norm: QueryKeyNorm::Row, ..Self::HALVES };
}

/// The file's window, unless this layer sees everything, as the last of each `period` does.
pub fn window(layer: LayerReader, period: usize) -> Result<Option<usize>, SpecError> {
    let window = layer.file.count_if_any("attention.sliding_window", u32::MAX as usize)?;
    let is_local = layer.is_common("attention.sliding_window_pattern", period)?;
    let context = layer.file.count("context_length", usize::MAX)?;
    Ok(window.filter(|&window| is_local && window < context))
}

pub fn grouped_query(layer: LayerReader, style: Style) -> Result<GroupedQuery, SpecError> {
    let file = layer.file;
    let hidden = hidden_size(layer.file)?;
    let heads = layer.count_or("attention.head_count", 0, MAX_HEADS)?;
    let kv_heads = layer.count_or("attention.head_count_kv", heads, MAX_HEADS)?;
    if !heads.is_multiple_of(kv_heads) {
        let allowed = format!("a divisor of its {heads} heads");
        return Err(file.impossible("attention.head_count_kv", kv_heads, allowed));
    }
    let suffix = if style.has_local_keys { "_swa" } else { "" };
    let size = file.count_or("attention.key_length", hidden / heads, MAX_HEAD_SIZE)?;
    let size = file.count_or(&format!("attention.key_length{suffix}"), size, MAX_HEAD_SIZE)?;
    let value_length = format!("attention.value_length{suffix}");
    if file.count_or(&value_length, size, MAX_HEAD_SIZE)? != size {
        return Err(file.unsupported(&value_length, "keys and values of unequal sizes"));
    }
    let norm = |part, heads: usize| match style.norm {
        QueryKeyNorm::None => Ok(None),
        QueryKeyNorm::Head => sized_norm(layer, part, size).map(Some),
        QueryKeyNorm::Row => sized_norm(layer, part, heads * size).map(Some),
    };
    let own = |key, value| {
        let key_norm = norm("attn_k_norm", kv_heads)?;
        Ok::<_, SpecError>(KeyValues::Own(Box::new(KvProjections {
            key,
            key_norm,
            value,
            value_norm: None,
        })))
    };
    let query = ("attn_q", heads * size * (1 + usize::from(style.is_gated)));
    let kv_rows = kv_heads * size;
    let (mut query, keys) = if let Some(kv_source) = style.kv_source {
        ["attn_k.", "attn_v.", "attn_k_norm."]
            .iter()
            .for_each(|part| file.ignore(&layer.name(part)));
        (layer.matrix(query.0, query.1, hidden)?, KeyValues::Shared(kv_source))
    } else if style.lacks_values {
        let [query, key] = layer.fusable("attn_qk", [query, ("attn_k", kv_rows)], 1, hidden)?;
        (query, own(key, None)?)
    } else {
        let parts = [query, ("attn_k", kv_rows), ("attn_v", kv_rows)];
        let [query, key, value] = layer.fusable("attn_qkv", parts, 1, hidden)?;
        (query, own(key, Some(value))?)
    };
    let gate = style.is_gated.then(|| {
        let [own, gate] = query.split(heads, [size, size]);
        query = own;
        gate
    });
    Ok(GroupedQuery {
        query,
        query_norm: norm("attn_q_norm", heads)?,
        keys,
        gate,
        sinks: None,
        output: layer.matrix("attn_output", hidden, heads * size)?,
        attention: Attention {
            window: style.window,
            ..Attention::plain(heads, (size as f32).sqrt().recip())
        },
        kv_heads,
        head_size: size,
        rope: match style.has_local_keys {
            true => rope::plain(file, suffix, size, style.rope_style)?,
            false => rope::scaled(file, size, style.rope_style)?,
        },
    })
}

pub fn latent(layer: LayerReader) -> Result<Mixer, SpecError> {
    let file = layer.file;
    let hidden = hidden_size(layer.file)?;
    let heads = file.count("attention.head_count", MAX_HEADS)?;
    let rank = file.count("attention.kv_lora_rank", MAX_HEAD_SIZE)?;
    // Early files give a head's sizes under the plain keys, which later ones use for the latent's.
    let is_early = file.optional::<usize>("attention.key_length_mla")?.is_none();
    let suffix = if is_early { "" } else { "_mla" };
    let key_size = file.count(&format!("attention.key_length{suffix}"), MAX_HEAD_SIZE)?;
    let value_size = file.count(&format!("attention.value_length{suffix}"), MAX_HEAD_SIZE)?;
    let turned = file.count("rope.dimension_count", key_size - 1)?;
    let (q_lora_a, query) = match file.count_if_any("attention.q_lora_rank", MAX_HEAD_SIZE)? {
        Some(narrow) => (
            Some((
                layer.matrix("attn_q_a", narrow, hidden)?,
                sized_norm(layer, "attn_q_a_norm", narrow)?,
            )),
            layer.matrix("attn_q_b", heads * key_size, narrow)?,
        ),
        None => (None, layer.matrix("attn_q", heads * key_size, hidden)?),
    };
    let [query, q_rope] = query.split(heads, [key_size - turned, turned]);
    let [latent, k_rope] =
        layer.matrix("attn_kv_a_mqa", rank + turned, hidden)?.split(1, [rank, turned]);
    let plain = key_size - turned;
    let [w_uk, w_uv] = if is_early || (layer.has("attn_kv_b") && !layer.has("attn_k_b")) {
        file.ignore(&layer.name("attn_k_b."));
        file.ignore(&layer.name("attn_v_b."));
        let both = layer.matrix("attn_kv_b", heads * (plain + value_size), rank)?;
        let [keys, values] = both.into_stack(heads).split(1, [plain, value_size]);
        [keys.transposed(), values]
    } else {
        file.ignore(&layer.name("attn_kv_b."));
        [
            layer.stack("attn_k_b", heads, rank, plain)?,
            layer.stack("attn_v_b", heads, value_size, rank)?,
        ]
    };
    let rope = rope::scaled(file, turned, RopeStyle::Interleaved)?;
    let sharpness = match (rope.scaling, file.positive_if_any("rope.scaling.yarn_log_multiplier")?)
    {
        (RopeScaling::Yarn(yarn), Some(multiplier)) => {
            rope::yarn_magnitude(multiplier, yarn.factor)
        }
        _ => 1.0,
    };
    Ok(Mixer::Latent(Box::new(Latent {
        q_lora_a,
        query,
        q_rope,
        latent,
        latent_norm: sized_norm(layer, "attn_kv_a_norm", rank)?,
        k_rope,
        w_uk,
        w_uv,
        output: layer.matrix("attn_output", hidden, heads * value_size)?,
        attention: Attention::plain(heads, sharpness * sharpness / (key_size as f32).sqrt()),
        rope,
    })))
}

pub fn delta_net(layer: LayerReader) -> Result<Mixer, SpecError> {
    let file = layer.file;
    let hidden = hidden_size(layer.file)?;
    let heads = file.count("ssm.time_step_rank", MAX_HEADS)?;
    let inner = file.count("ssm.inner_size", heads * MAX_HEAD_SIZE)?;
    if !inner.is_multiple_of(heads) {
        return Err(file.impossible("ssm.inner_size", inner, format!("a multiple of {heads}")));
    }
    let shape = DeltaShape {
        key_heads: file.count("ssm.group_count", heads)?,
        value_heads: heads,
        key_size: file.count("ssm.state_size", MAX_HEAD_SIZE)?,
        value_size: inner / heads,
        taps: file.count("ssm.conv_kernel", MAX_TAPS)?,
    };
    let parts = [("attn_qkv", shape.channels()), ("attn_gate", inner)];
    let [qkv, gate] = layer.fusable("attn_qkv_gate", parts, 1, hidden)?;
    let [beta, alpha] =
        layer.fusable("ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], 1, hidden)?;
    Ok(Mixer::DeltaNet(Box::new(DeltaNet {
        shape,
        qkv,
        gate,
        beta,
        alpha,
        convolution: file
            .small(&layer.name("ssm_conv1d.weight"), &[shape.taps, shape.channels()])?,
        rates: file.vector(&layer.name("ssm_a"), heads)?,
        alpha_bias: file.vector(&layer.name("ssm_dt.bias"), heads)?,
        norm: sized_norm(layer, "ssm_norm", shape.value_size)?,
        output: layer.matrix("ssm_out", hidden, inner)?,
    })))
}
