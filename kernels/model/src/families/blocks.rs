//! The parts that families share, each as most GGUF files describe it. A family states how it
//! differs by overriding fields.

use covey_backend::{Activation, Attention, Gating, Pairing, Router};
use covey_formats::Strings;

use crate::spec::{
    Embedding, Experts, FeedForward, GroupedQuery, Head, Layer, LayerReader, Mixer, Network, Norm,
    Reader, Residual, RopeScaling, RopeSpec, SpecError,
};

// Each is several times the largest in any published model, and no product of them overflows.
const MAX_HIDDEN_SIZE: usize = 1 << 16;
const MAX_INNER_SIZE: usize = 1 << 19;
const MAX_VOCABULARY_SIZE: usize = 1 << 21;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_SIZE: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 12;

fn hidden_size(file: &Reader) -> Result<usize, SpecError> {
    file.count("embedding_length", MAX_HIDDEN_SIZE)
}

fn vocabulary_size(file: &Reader) -> Result<usize, SpecError> {
    match file.metadata.optional::<&Strings>("tokenizer.ggml.tokens")? {
        Some(tokens) => file.bounded("vocab_size", tokens.len(), MAX_VOCABULARY_SIZE),
        None => file.count("vocab_size", MAX_VOCABULARY_SIZE),
    }
}

pub fn embedding(file: &Reader) -> Result<Embedding, SpecError> {
    let table = file.matrix("token_embd.weight", vocabulary_size(file)?, hidden_size(file)?)?;
    Ok(Embedding { table, scale: 1.0 })
}

/// Tied to the embedding, unless the file has an output matrix.
pub fn head(file: &Reader) -> Result<Head, SpecError> {
    let name = if file.has("output.weight") { "output.weight" } else { "token_embd.weight" };
    let output = file.matrix(name, vocabulary_size(file)?, hidden_size(file)?)?;
    Ok(Head { norm: rms_norm(file, "output_norm.weight")?, output, divisor: 1.0 })
}

pub fn rms_norm(file: &Reader, name: &str) -> Result<Norm, SpecError> {
    let epsilon = file.positive("attention.layer_norm_rms_epsilon")?;
    Ok(Norm::Rms { gain: file.vector(name, hidden_size(file)?)?, epsilon })
}

/// An RMS norm before each part, whose result is added to the residual stream.
pub fn pre_norm_layer(
    layer: LayerReader,
    mixer: Mixer,
    feed_forward: FeedForward,
) -> Result<Layer, SpecError> {
    Ok(Layer {
        mixer_norm: rms_norm(layer.file, &layer.name("attn_norm"))?,
        mixer,
        feed_forward_norm: rms_norm(layer.file, &layer.name("ffn_norm"))?,
        feed_forward,
        residual: Residual::Add { scale: 1.0 },
    })
}

/// No key says how rope pairs elements, so the family does.
pub fn grouped_query(layer: LayerReader, pairing: Pairing) -> Result<GroupedQuery, SpecError> {
    let file = layer.file;
    file.refuse("attention.sliding_window", "a sliding window")?;
    let hidden = hidden_size(file)?;
    let heads = file.count("attention.head_count", MAX_HEADS)?;
    let kv_heads = file.count_or("attention.head_count_kv", heads, MAX_HEADS)?;
    if !heads.is_multiple_of(kv_heads) {
        let allowed = format!("a divisor of its {heads} heads");
        return Err(file.impossible("attention.head_count_kv", kv_heads, allowed));
    }
    let head_size = file.count_or("attention.key_length", hidden / heads, MAX_HEAD_SIZE)?;
    if file.count_or("attention.value_length", head_size, MAX_HEAD_SIZE)? != head_size {
        return Err(file.unsupported("attention.value_length", "keys and values of unequal sizes"));
    }
    Ok(GroupedQuery {
        query: layer.matrix("attn_q", heads * head_size, hidden)?,
        key: layer.matrix("attn_k", kv_heads * head_size, hidden)?,
        value: layer.matrix("attn_v", kv_heads * head_size, hidden)?,
        output: layer.matrix("attn_output", hidden, heads * head_size)?,
        attention: Attention { heads, scale: (head_size as f32).sqrt().recip() },
        kv_heads,
        head_size,
        rope: rope(file, head_size, pairing)?,
    })
}

fn rope(file: &Reader, head_size: usize, pairing: Pairing) -> Result<RopeSpec, SpecError> {
    let rotated_size = file.count_or("rope.dimension_count", head_size, head_size)?;
    if !rotated_size.is_multiple_of(2) {
        return Err(file.impossible("rope.dimension_count", rotated_size, "even"));
    }
    // Older files have no kind, and their own name for a linear factor.
    let scaling = match file.optional("rope.scaling.type")?.unwrap_or("linear") {
        "none" => RopeScaling::None,
        "linear" => {
            let older = file.positive_or("rope.scale_linear", 1.0)?;
            let factor = file.positive_or("rope.scaling.factor", older)?;
            if factor == 1.0 { RopeScaling::None } else { RopeScaling::Linear(factor) }
        }
        kind => return Err(file.unsupported("rope.scaling.type", format!("{kind:?} rope scaling"))),
    };
    let name = "rope_freqs.weight";
    let divisors = file.has(name).then(|| file.vector(name, rotated_size / 2)).transpose()?;
    let base = file.positive_or("rope.freq_base", 10_000.0)?;
    Ok(RopeSpec { rotated_size, pairing, base, scaling, divisors })
}

pub fn dense(layer: LayerReader) -> Result<Network, SpecError> {
    network(layer, ["ffn_gate", "ffn_up", "ffn_down"], 1)
}

pub fn experts(layer: LayerReader) -> Result<Experts, SpecError> {
    let count = layer.file.count("expert_count", MAX_EXPERTS)?;
    let chosen = layer.file.count("expert_used_count", count)?;
    Ok(Experts {
        logits: layer.matrix("ffn_gate_inp", count, hidden_size(layer.file)?)?,
        router: Router { chosen, gating: Gating::SoftmaxOfChosen },
        first: network(layer, ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"], count)?,
    })
}

fn network(layer: LayerReader, parts: [&str; 3], count: usize) -> Result<Network, SpecError> {
    let hidden = hidden_size(layer.file)?;
    let inner = layer.file.count("feed_forward_length", MAX_INNER_SIZE)?;
    let [gate, up, down] = parts;
    Ok(Network {
        gate: layer.stack(gate, count, inner, hidden)?,
        up: layer.stack(up, count, inner, hidden)?,
        down: layer.stack(down, count, hidden, inner)?,
        activation: Activation::Silu,
    })
}
