//! Weights from a source onto a backend.

use std::ops::{ControlFlow, Range};

use covey_backend::{Backend, BackendError, FeedForward, ReadError};
use covey_formats::{TensorInfo, TensorSource, dequantize};

use super::LoadError;
use crate::spec::{Matrix, Network};

pub(crate) struct Loader<'a, B> {
    pub backend: &'a B,
    pub source: &'a dyn TensorSource,
    #[expect(dead_code)]
    pub context: u32,
    /// Told the size of each read of a matrix's rows.
    pub on_read: &'a mut dyn FnMut(u64) -> ControlFlow<()>,
}

impl<B: Backend> Loader<'_, B> {
    pub fn values(&self, tensor: &TensorInfo) -> Result<Vec<f32>, LoadError> {
        let mut bytes = vec![0; tensor.bytes() as usize];
        self.source.read(tensor, 0, &mut bytes)?;
        let mut values = vec![0.0; tensor.elements() as usize];
        dequantize(tensor.ty, &bytes, &mut values)?;
        Ok(values)
    }

    pub fn vector(&self, tensor: &TensorInfo) -> Result<B::Buffer, LoadError> {
        let (values, mut buffer) = (self.values(tensor)?, self.backend.new_buffer());
        self.backend.upload(&values, values.len(), &mut buffer);
        Ok(buffer)
    }

    pub fn matrix(&mut self, matrix: &Matrix) -> Result<B::Weight, LoadError> {
        let Self { backend, source, on_read, .. } = self;
        let mut read = |rows: Range<usize>, out: &mut [u8]| -> Result<(), ReadError> {
            let offset = matrix.row_offset(rows.start);
            source.read(&matrix.tensor, offset, out).map_err(LoadError::Read)?;
            match on_read(out.len() as u64) {
                ControlFlow::Continue(()) => Ok(()),
                ControlFlow::Break(()) => Err(LoadError::Abandoned.into()),
            }
        };
        let in_tensor = |error| LoadError::Weight { name: matrix.tensor.name.clone(), error };
        backend.load_weight(matrix.shape, &mut read).map_err(|error| match error {
            BackendError::Read(error) => match error.downcast() {
                Ok(ours) => *ours,
                Err(other) => in_tensor(BackendError::Read(other)),
            },
            error => in_tensor(error),
        })
    }

    pub fn network(&mut self, network: &Network) -> Result<FeedForward<B::Weight>, LoadError> {
        Ok(FeedForward {
            gate: self.matrix(&network.gate)?,
            up: self.matrix(&network.up)?,
            down: self.matrix(&network.down)?,
            activation: network.activation,
        })
    }
}
