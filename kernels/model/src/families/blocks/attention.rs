//! The token mixers: grouped-query attention (GQA), multi-head latent attention (MLA) and Gated
//! DeltaNet.

use covey_backend::{Attention, DeltaShape, RopeStyle};

use super::{MAX_HEAD_SIZE, MAX_HEADS, hidden_size, rope, sized_norm};
use crate::families::reader::LayerReader;
use crate::spec::{
    DeltaNet, GroupedQuery, KeyValues, KvProjections, Latent, Mixer, QueryLora, RopeScaling,
    SpecError,
};

const MAX_TAPS: usize = 16;

/// The facts about an attention layer that no GGUF key gives, and that its family must therefore
/// state.
#[derive(Clone, Copy)]
pub struct AttentionStyle {
    pub rope_style: RopeStyle,
    pub norm: QkNorm,
    /// The layer's sliding window.
    pub window: Option<usize>,
    /// Whether the layer takes its head size and an unscaled RoPE from the GGUF keys that end in
    /// `_swa`.
    pub uses_swa_keys: bool,
    /// Whether the query projection also gives an output gate, which follows each head's query.
    pub is_gated: bool,
    /// Whether the key projection also gives the values (`attention_k_eq_v`).
    pub keys_are_values: bool,
    /// The earlier layer whose KV this layer shares.
    pub kv_source: Option<usize>,
}

/// The span of the norms of queries and keys (QK-norm).
#[derive(Clone, Copy)]
pub enum QkNorm {
    None,
    Head,
    Row,
}

impl AttentionStyle {
    pub const NEOX: Self = Self {
        rope_style: RopeStyle::Neox,
        norm: QkNorm::None,
        window: None,
        uses_swa_keys: false,
        is_gated: false,
        keys_are_values: false,
        kv_source: None,
    };
    pub const INTERLEAVED: Self = Self { rope_style: RopeStyle::Interleaved, ..Self::NEOX };
    pub const QK_NORM_PER_HEAD: Self = Self { norm: QkNorm::Head, ..Self::NEOX };
    pub const QK_NORM_PER_ROW: Self = Self { norm: QkNorm::Row, ..Self::NEOX };
}

/// Returns the file's sliding window, unless this layer has full attention, as the last of each
/// `period` layers does.
pub fn window(layer: LayerReader, period: usize) -> Result<Option<usize>, SpecError> {
    let window = layer.file.count_if_any("attention.sliding_window", u32::MAX as usize)?;
    let is_local = layer.is_in_pattern("attention.sliding_window_pattern", period)?;
    let context = layer.file.count("context_length", usize::MAX)?;
    Ok(window.filter(|&window| is_local && window < context))
}

/// Reads a grouped-query attention layer.
pub fn grouped_query(layer: LayerReader, style: AttentionStyle) -> Result<GroupedQuery, SpecError> {
    let file = layer.file;
    let hidden = hidden_size(layer.file)?;
    let heads = layer.count_or("attention.head_count", 0, MAX_HEADS)?;
    let kv_heads = layer.count_or("attention.head_count_kv", heads, MAX_HEADS)?;
    if !heads.is_multiple_of(kv_heads) {
        let allowed = format!("a divisor of its {heads} heads");
        return Err(file.impossible("attention.head_count_kv", kv_heads, allowed));
    }
    let suffix = if style.uses_swa_keys { "_swa" } else { "" };
    let size = file.count_or("attention.key_length", hidden / heads, MAX_HEAD_SIZE)?;
    let size = file.count_or(&format!("attention.key_length{suffix}"), size, MAX_HEAD_SIZE)?;
    let value_length = format!("attention.value_length{suffix}");
    if file.count_or(&value_length, size, MAX_HEAD_SIZE)? != size {
        return Err(file.unsupported(&value_length, "keys and values of unequal sizes"));
    }
    let norm = |part, heads: usize| match style.norm {
        QkNorm::None => Ok(None),
        QkNorm::Head => sized_norm(layer, part, size).map(Some),
        QkNorm::Row => sized_norm(layer, part, heads * size).map(Some),
    };
    let projections = |key, value| {
        let key_norm = norm("attn_k_norm", kv_heads)?;
        Ok::<_, SpecError>(KeyValues::Own(Box::new(KvProjections {
            key,
            key_norm,
            value,
            value_norm: None,
        })))
    };
    let query_rows = heads * size * (1 + usize::from(style.is_gated));
    let query = ("attn_q", query_rows);
    let kv_rows = kv_heads * size;
    let (mut query, keys) = if let Some(kv_source) = style.kv_source {
        for part in ["attn_k.", "attn_v.", "attn_k_norm."] {
            file.ignore(&layer.name(part));
        }
        (layer.matrix("attn_q", query_rows, hidden)?, KeyValues::Shared(kv_source))
    } else if style.keys_are_values {
        let [query, key] = layer.fusable("attn_qk", [query, ("attn_k", kv_rows)], 1, hidden)?;
        (query, projections(key, None)?)
    } else {
        let parts = [query, ("attn_k", kv_rows), ("attn_v", kv_rows)];
        let [query, key, value] = layer.fusable("attn_qkv", parts, 1, hidden)?;
        (query, projections(key, Some(value))?)
    };
    let gate = style.is_gated.then(|| {
        let [ungated, gate] = query.split(heads, [size, size]);
        query = ungated;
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
        rope: if style.uses_swa_keys {
            rope::plain(file, suffix, size, style.rope_style)?
        } else {
            rope::scaled(file, size, style.rope_style)?
        },
    })
}

/// Reads a multi-head latent attention (MLA) layer.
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
    let rope_size = file.count("rope.dimension_count", key_size - 1)?;
    let (q_lora_a, query) = match file.count_if_any("attention.q_lora_rank", MAX_HEAD_SIZE)? {
        Some(q_rank) => {
            let down = layer.matrix("attn_q_a", q_rank, hidden)?;
            let norm = sized_norm(layer, "attn_q_a_norm", q_rank)?;
            (Some(QueryLora { down, norm }), layer.matrix("attn_q_b", heads * key_size, q_rank)?)
        }
        None => (None, layer.matrix("attn_q", heads * key_size, hidden)?),
    };
    let [query, q_rope] = query.split(heads, [key_size - rope_size, rope_size]);
    let [latent, k_rope] =
        layer.matrix("attn_kv_a_mqa", rank + rope_size, hidden)?.split(1, [rank, rope_size]);
    let nope_size = key_size - rope_size;
    // Early files have only `kv_b_proj`, which holds each head's `W_UK` and then its `W_UV`.
    let [w_uk, w_uv] = if is_early || (layer.has("attn_kv_b") && !layer.has("attn_k_b")) {
        file.ignore(&layer.name("attn_k_b."));
        file.ignore(&layer.name("attn_v_b."));
        let both = layer.matrix("attn_kv_b", heads * (nope_size + value_size), rank)?;
        let [keys, values] = both.into_stack(heads).split(1, [nope_size, value_size]);
        [keys.transposed(), values]
    } else {
        file.ignore(&layer.name("attn_kv_b."));
        [
            layer.stack("attn_k_b", heads, rank, nope_size)?,
            layer.stack("attn_v_b", heads, value_size, rank)?,
        ]
    };
    let rope = rope::scaled(file, rope_size, RopeStyle::Interleaved)?;
    let mscale = match (rope.scaling, file.positive_if_any("rope.scaling.yarn_log_multiplier")?) {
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
        attention: Attention::plain(heads, mscale * mscale / (key_size as f32).sqrt()),
        rope,
    })))
}

/// Reads a Gated DeltaNet layer. llama.cpp stores its sizes under Mamba's keys.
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
    if !heads.is_multiple_of(shape.key_heads) {
        let allowed = format!("a divisor of its {heads} value heads");
        return Err(file.impossible("ssm.group_count", shape.key_heads, allowed));
    }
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
            .small_tensor(&layer.name("ssm_conv1d.weight"), &[shape.taps, shape.channels()])?,
        rates: file.vector(&layer.name("ssm_a"), heads)?,
        alpha_bias: file.vector(&layer.name("ssm_dt.bias"), heads)?,
        norm: sized_norm(layer, "ssm_norm", shape.value_size)?,
        output: layer.matrix("ssm_out", hidden, inner)?,
    })))
}
