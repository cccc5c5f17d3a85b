//! The parts that families share, each as most GGUF files describe it. A family states how it
//! differs by overriding fields.

mod attention;
mod feed_forward;
mod rope;

pub use attention::{AttentionStyle, delta_net, grouped_query, latent, window};
use covey_formats::{MTP_GAIN_OFFSET, Strings};
pub use feed_forward::{dense, experts, fused_dense, shared_expert, sigmoid_experts};
pub use rope::yarn_magnitude;

use crate::families::reader::{LayerReader, Reader};
use crate::spec::{
    Embedding, FeedForward, Head, Layer, Mixer, Mtp, Norm, Residual, Spec, SpecError,
};

// Each limit is several times the largest size in any published model, and no product of them
// overflows.
const MAX_HIDDEN_SIZE: usize = 1 << 16;
const MAX_INNER_SIZE: usize = 1 << 19;
const MAX_VOCABULARY_SIZE: usize = 1 << 21;
const MAX_HEADS: usize = 1 << 10;
pub const MAX_HEAD_SIZE: usize = 1 << 12;
const MAX_EXPERTS: usize = 1 << 12;

pub fn hidden_size(file: &Reader) -> Result<usize, SpecError> {
    file.count("embedding_length", MAX_HIDDEN_SIZE)
}

pub fn vocabulary_size(file: &Reader) -> Result<usize, SpecError> {
    match file.metadata.optional::<&Strings>("tokenizer.ggml.tokens")? {
        Some(tokens) => file.bounded("vocab_size", tokens.len(), MAX_VOCABULARY_SIZE),
        None => file.count("vocab_size", MAX_VOCABULARY_SIZE),
    }
}

/// Builds a model from these layers, between the usual embedding and LM head.
pub fn model(
    file: &Reader,
    layer: impl Fn(LayerReader<'_>) -> Result<Layer, SpecError>,
) -> Result<Spec, SpecError> {
    file.spec(embedding(file)?, layer, head(file)?)
}

/// Builds a [`model`] with the MTP head in the block after the last layer, if the file has one. For
/// that block, `layer` must give an attention layer.
pub fn model_with_mtp(
    file: &Reader,
    layer: impl Fn(LayerReader<'_>) -> Result<Layer, SpecError>,
) -> Result<Spec, SpecError> {
    let spec = model(file, &layer)?;
    let block = LayerReader { file, index: spec.layers.len() };
    let size = spec.hidden_size();
    let read = || {
        Ok::<_, SpecError>(Box::new(Mtp {
            embedding_norm: norm(block, "nextn.enorm")?,
            hidden_norm: norm(block, "nextn.hnorm")?,
            eh_proj: block.matrix("nextn.eh_proj", size, 2 * size)?,
            layer: layer(block)?,
            norm: norm(block, "nextn.shared_head_norm")?,
        }))
    };
    // A file whose head is incomplete still runs, without drafts.
    let mtp = block.has("nextn.eh_proj").then(read).and_then(Result::ok);
    Ok(Spec { mtp, ..spec })
}

pub fn embedding(file: &Reader) -> Result<Embedding, SpecError> {
    let table = file.table("token_embd.weight", vocabulary_size(file)?, hidden_size(file)?)?;
    Ok(Embedding { table, scale: 1.0 })
}

/// Reads the final norm and the LM head, which is tied to the embedding unless the file has an
/// output matrix.
pub fn head(file: &Reader) -> Result<Head, SpecError> {
    let output = if file.has("output.weight") {
        file.matrix("output", vocabulary_size(file)?, hidden_size(file)?)?
    } else {
        embedding(file)?.table
    };
    let norm = rms_norm(file, Some("output_norm.weight"), hidden_size(file)?)?;
    Ok(Head { norm, output, divisor: 1.0, soft_cap: None })
}

pub fn rms_norm(file: &Reader, gain: Option<&str>, size: usize) -> Result<Norm, SpecError> {
    let epsilon = file.positive("attention.layer_norm_rms_epsilon")?;
    let gain = gain.map(|name| file.vector(name, size)).transpose()?;
    Ok(Norm::Rms { size, gain, offset: 0.0, factor: 1.0, epsilon })
}

/// Reads one of a layer's norms, which spans `size` values.
pub fn sized_norm(layer: LayerReader, part: &str, size: usize) -> Result<Norm, SpecError> {
    let mut norm = rms_norm(layer.file, Some(&(layer.name(part) + ".weight")), size)?;
    if layer.index >= layer.file.layer_count()? {
        let Norm::Rms { offset, .. } = &mut norm;
        *offset = layer.file.positive_or(MTP_GAIN_OFFSET, 0.0)?;
    }
    Ok(norm)
}

/// Reads one of a layer's norms of the residual stream.
pub fn norm(layer: LayerReader, part: &str) -> Result<Norm, SpecError> {
    sized_norm(layer, part, hidden_size(layer.file)?)
}

/// Builds the usual pre-norm layer, in which each part follows an RMSNorm and adds its output to
/// the residual stream.
pub fn pre_norm_layer(
    layer: LayerReader,
    mixer: impl Into<Mixer>,
    feed_forward: impl Into<FeedForward>,
) -> Result<Layer, SpecError> {
    pre_norm_layer_with("ffn_norm", layer, mixer, feed_forward)
}

/// Builds a [`pre_norm_layer`] for a family that has another name for the second norm.
pub fn pre_norm_layer_with(
    second_norm: &str,
    layer: LayerReader,
    mixer: impl Into<Mixer>,
    feed_forward: impl Into<FeedForward>,
) -> Result<Layer, SpecError> {
    Ok(Layer {
        mixer_norm: norm(layer, "attn_norm")?,
        mixer: mixer.into(),
        feed_forward_norm: norm(layer, second_norm)?,
        feed_forward: feed_forward.into(),
        residual: Residual::Add { scale: 1.0 },
        vector_bytes: 0,
    })
}
