//! Reads weights from a tensor source onto a backend.

use std::ops::{ControlFlow, Range};

use covey_backend::{Backend, BackendError, FeedForward, ReadError, Rope};
use covey_formats::{TensorInfo, TensorSource, dequantize};

use super::error::LoadError;
use crate::spec::{self, Matrix, Mlp, RopeSpec};

/// Where an executor's routed experts are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertLocation {
    /// The executor holds them with their layers, and runs them.
    WithLayer,
    /// They are held apart from their layers. A pass yields for them, and the caller has them run.
    Apart,
}

/// A norm on a backend.
pub(super) struct Norm<B: Backend> {
    gain: B::Buffer,
    epsilon: f32,
}

impl<B: Backend> Norm<B> {
    pub fn apply(&self, backend: &B, input: &B::Buffer, output: &mut B::Buffer) {
        backend.rms_norm(input, &self.gain, self.epsilon, output);
    }

    /// Norms `values`, and overwrites `temporary`.
    pub fn apply_in_place(&self, backend: &B, values: &mut B::Buffer, temporary: &mut B::Buffer) {
        self.apply(backend, values, temporary);
        std::mem::swap(values, temporary);
    }
}

/// Loads a part that a layer may lack.
pub(super) fn optional<S, T>(
    spec: &Option<S>,
    load: impl FnOnce(&S) -> Result<T, LoadError>,
) -> Result<Option<T>, LoadError> {
    spec.as_ref().map(load).transpose()
}

pub(crate) struct Loader<'a, B> {
    pub backend: &'a B,
    pub source: &'a dyn TensorSource,
    /// The plan's context length, which picks among a model's rope factors.
    pub context: u32,
    pub experts: ExpertLocation,
    /// This is told the size of each read of a matrix's rows, and may abandon the load.
    pub on_read: &'a mut (dyn FnMut(u64) -> ControlFlow<()> + Send),
}

impl<B: Backend> Loader<'_, B> {
    pub fn values(&self, tensor: &TensorInfo) -> Result<Vec<f32>, LoadError> {
        let mut bytes = vec![0; tensor.bytes() as usize];
        self.source.read(tensor, 0, &mut bytes)?;
        let mut values = vec![0.0; tensor.elements() as usize];
        dequantize(tensor.ty, &bytes, &mut values)?;
        Ok(values)
    }

    pub fn buffer(&self, values: &[f32], columns: usize) -> B::Buffer {
        let mut buffer = self.backend.new_buffer();
        self.backend.upload(values, columns, &mut buffer);
        buffer
    }

    pub fn vector(&self, tensor: &TensorInfo) -> Result<B::Buffer, LoadError> {
        self.values(tensor).map(|values| self.buffer(&values, values.len()))
    }

    pub(super) fn norm(&self, spec: &spec::Norm) -> Result<Norm<B>, LoadError> {
        let spec::Norm::Rms { size, ref gain, offset, factor, epsilon } = *spec;
        let mut gain = optional(gain, |gain| self.values(gain))?.unwrap_or_else(|| vec![1.0; size]);
        for gain in &mut gain {
            *gain = (*gain + offset) * factor;
        }
        Ok(Norm { gain: self.buffer(&gain, size), epsilon })
    }

    pub fn rope(&self, spec: &RopeSpec, head_size: usize) -> Result<Rope, LoadError> {
        let divisors = spec.divisors_for(self.context).map(|tensor| self.values(tensor));
        let rope = spec.resolve(head_size, divisors.transpose()?.as_deref());
        let is_finite = rope.frequencies.iter().all(|frequency| frequency.is_finite());
        if is_finite { Ok(rope) } else { Err(LoadError::Rope) }
    }

    /// Reads the part of a bias tensor that belongs to a matrix's rows.
    fn bias(&self, matrix: &Matrix, tensor: &TensorInfo) -> Result<Vec<f32>, LoadError> {
        let mut bytes = Vec::new();
        let size = tensor.ty.block_bytes();
        for run in matrix.runs(0..matrix.shape.rows) {
            let start = bytes.len();
            bytes.resize(start + run.len() * size, 0);
            self.source.read(tensor, (run.start * size) as u64, &mut bytes[start..])?;
        }
        let mut values = vec![0.0; matrix.shape.rows];
        dequantize(tensor.ty, &bytes, &mut values)?;
        Ok(values)
    }

    pub fn matrix(&mut self, matrix: &Matrix) -> Result<B::Weight, LoadError> {
        self.matrix_over(None, matrix)
    }

    fn matrix_over(
        &mut self,
        old: Option<B::Weight>,
        matrix: &Matrix,
    ) -> Result<B::Weight, LoadError> {
        let mut weight = self.rows(old, matrix)?;
        if let Some(tensor) = &matrix.bias {
            self.backend.set_bias(&mut weight, self.bias(matrix, tensor)?);
        }
        Ok(weight)
    }

    /// Loads the first `count` matrices of a stack.
    pub fn stack(&mut self, first: &Matrix, count: usize) -> Result<Vec<B::Weight>, LoadError> {
        (0..count).map(|index| self.matrix(&first.nth(index))).collect()
    }

    fn rows(&mut self, old: Option<B::Weight>, matrix: &Matrix) -> Result<B::Weight, LoadError> {
        let Self { backend, source, on_read, .. } = self;
        let mut read = |rows: Range<usize>, out: &mut [u8]| -> Result<(), ReadError> {
            matrix.read(*source, rows, out).map_err(LoadError::Read)?;
            match on_read(out.len() as u64) {
                ControlFlow::Continue(()) => Ok(()),
                ControlFlow::Break(()) => Err(LoadError::Abandoned.into()),
            }
        };
        let in_tensor = |error| LoadError::Weight { name: matrix.tensor.name.clone(), error };
        let loaded = match old {
            Some(old) => backend.load_weight_over(old, matrix.shape, &mut read),
            None => backend.load_weight(matrix.shape, &mut read),
        };
        loaded.map_err(|error| match error {
            BackendError::Read(error) => match error.downcast() {
                Ok(ours) => *ours,
                Err(other) => in_tensor(BackendError::Read(other)),
            },
            error => in_tensor(error),
        })
    }

    pub fn mlp(&mut self, mlp: &Mlp) -> Result<FeedForward<B::Weight>, LoadError> {
        self.mlp_over(None, mlp)
    }

    /// Loads an MLP into the memory of `old`, where the backend can reuse that.
    pub fn mlp_over(
        &mut self,
        old: Option<FeedForward<B::Weight>>,
        mlp: &Mlp,
    ) -> Result<FeedForward<B::Weight>, LoadError> {
        let [gate, up, down] =
            old.map_or([None, None, None], |old| [old.gate, old.up, old.down].map(Some));
        Ok(FeedForward {
            gate: self.matrix_over(gate, &mlp.gate)?,
            up: self.matrix_over(up, &mlp.up)?,
            down: self.matrix_over(down, &mlp.down)?,
            activation: mlp.activation,
        })
    }
}
