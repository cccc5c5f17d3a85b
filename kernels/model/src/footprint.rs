//! The memory that a model keeps resident on a backend, from its spec alone.

use covey_backend::Backend;

use crate::executor::head::LOGIT_ROWS;
use crate::spec::{Experts, Layer, Matrix, Spec};
use crate::{LoadError, Sampler};

/// The rows that a backend reads at once while loading, partial results, and the rest of a huge page.
const FIXED_SCRATCH: u64 = 8 << 20;

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// Resident bytes, other than state: see [`Spec::states`] for that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Each layer's weights.
    pub layer_bytes: Vec<u64>,
    /// One of each layer's routed experts, which those include.
    pub expert_bytes: Vec<u64>,
    /// What the first stage holds beside its layers. The table itself is read in place.
    pub embedding_bytes: u64,
    /// What the last stage holds beside its layers: the head, rows of logits and the sampler.
    pub head_bytes: u64,
    /// What that stage holds too if it drafts with the model's MTP head.
    pub mtp_bytes: u64,
    /// What any stage needs for its largest step, and for loading.
    pub scratch_bytes: u64,
    /// What each token of that step adds to it.
    pub row_bytes: u64,
}

impl Footprint {
    /// For steps of up to `max_rows` tokens. This fails if the backend cannot hold some weight.
    pub fn new<B: Backend>(backend: &B, spec: &Spec, max_rows: usize) -> Result<Self, LoadError> {
        let layer_bytes = spec.layers.iter().map(|layer| layer_bytes(backend, layer));
        let vocabulary = spec.vocabulary_size();
        let expert_bytes =
            spec.layers.iter().map(|layer| expert_bytes(backend, layer.feed_forward.experts()));
        // Logits exist in the backend's buffer and in their copy for the sampler.
        let logit_bytes = 2 * (LOGIT_ROWS.min(max_rows) * vocabulary) as u64 * F32_BYTES;
        let widest = spec.layers.iter().map(scratch_columns).max().unwrap_or(0);
        // The residual stream, its normed, gathered and spare forms, and what crosses the cuts.
        let row_bytes = (6 * spec.hidden_size() + 2 * spec.cut_width() + widest) as u64 * F32_BYTES;
        let mtp_bytes = spec.mtp.as_deref().map(|mtp| {
            let buffers = (4 * max_rows + 3) * spec.hidden_size();
            Ok::<_, LoadError>(
                self::layer_bytes(backend, &mtp.layer)?
                    + matrix_bytes(backend, &mtp.eh_proj)?
                    + buffers as u64 * F32_BYTES,
            )
        });
        Ok(Self {
            layer_bytes: layer_bytes.collect::<Result<_, _>>()?,
            expert_bytes: expert_bytes.collect::<Result<_, _>>()?,
            embedding_bytes: spec.embedding.table.shape.row_bytes() as u64,
            head_bytes: matrix_bytes(backend, &spec.head.output)?
                + spec.head.norm.resident_bytes()
                + logit_bytes
                + Sampler::resident_bytes(vocabulary),
            mtp_bytes: mtp_bytes.transpose()?.unwrap_or(0),
            scratch_bytes: FIXED_SCRATCH + max_rows as u64 * row_bytes,
            row_bytes,
        })
    }
}

pub(crate) fn matrix_bytes<B: Backend>(backend: &B, matrix: &Matrix) -> Result<u64, LoadError> {
    let in_tensor = |error| LoadError::Weight { name: matrix.tensor.name.clone(), error };
    backend.weight_bytes(matrix.shape).map_err(in_tensor)
}

pub(crate) fn layer_bytes<B: Backend>(backend: &B, layer: &Layer) -> Result<u64, LoadError> {
    let mut bytes = layer.vector_bytes;
    for usage in layer.matrices() {
        bytes += matrix_bytes(backend, usage.matrix)? * usage.held as u64;
    }
    Ok(bytes)
}

/// One routed expert; 0 in a layer that has none.
pub(crate) fn expert_bytes<B: Backend>(
    backend: &B,
    experts: Option<&Experts>,
) -> Result<u64, LoadError> {
    let matrices = experts.into_iter().flat_map(|it| it.first.matrices());
    matrices.map(|matrix| matrix_bytes(backend, matrix)).sum()
}

/// An upper bound on one token's values inside a layer: every product, the mixer's again after
/// a norm or a turn, and a packed copy of the widest input.
fn scratch_columns(layer: &Layer) -> usize {
    let matrices = [layer.matrices(), layer.mixer.matrices()].concat();
    let products = matrices.iter().map(|usage| usage.matrix.shape.rows * usage.read);
    let inputs = matrices.iter().map(|usage| usage.matrix.shape.columns * usage.read);
    products.sum::<usize>() + inputs.max().unwrap_or(0)
}
