//! The resident size of weights on a backend, for code that must load them within a budget.

use covey_backend::Backend;

use super::error::LoadError;
use crate::spec::{self, Layer, Matrix};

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

/// Returns the size of one routed expert.
pub(super) fn expert_bytes<B: Backend>(
    backend: &B,
    experts: &spec::Experts,
) -> Result<u64, LoadError> {
    experts.first.matrices().into_iter().map(|matrix| matrix_bytes(backend, matrix)).sum()
}
