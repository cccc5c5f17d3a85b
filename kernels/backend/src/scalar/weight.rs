//! Weights as the file stores them, unpacked at each use.

use crate::arithmetic::{BLOCK, Encoding, InputBlock, dot_float, dot_quantized};
use crate::{BackendError, RowReader, WeightShape};

/// A weight as the file stores it.
#[derive(Debug)]
pub struct Weight {
    shape: WeightShape,
    encoding: Encoding,
    bytes: Vec<u8>,
    /// One bias for each row, or nothing if the weight has no bias.
    pub(super) bias: Vec<f32>,
}

impl Weight {
    pub(super) fn load(shape: WeightShape, read: &mut RowReader<'_>) -> Result<Self, BackendError> {
        let encoding = Encoding::of(shape)?;
        let len = shape.rows * shape.row_bytes();
        let mut bytes = bytemuck::try_zeroed_vec(len)
            .map_err(|()| BackendError::OutOfMemory { bytes: len as u64 })?;
        read(0..shape.rows, &mut bytes).map_err(BackendError::Read)?;
        Ok(Self { shape, encoding, bytes, bias: Vec::new() })
    }

    pub(super) fn rows(&self) -> usize {
        self.shape.rows
    }

    pub(super) fn multiply(&self, inputs: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let columns = self.shape.columns;
        assert!(inputs.iter().all(|input| input.len() == columns), "the input fits the weight");
        let rows = self.bytes.chunks(self.shape.row_bytes());
        let mut outputs = vec![Vec::new(); inputs.len()];
        match self.encoding {
            Encoding::Float(ty) => {
                for row in rows {
                    let weights: Vec<_> = (0..columns).map(|i| ty.value(row, i)).collect();
                    for (output, input) in outputs.iter_mut().zip(inputs) {
                        output.push(dot_float(&weights, input));
                    }
                }
            }
            Encoding::Quantized(ty) => {
                let inputs: Vec<Vec<_>> = inputs
                    .iter()
                    .map(|input| input.as_chunks().0.iter().map(InputBlock::quantize).collect())
                    .collect();
                for row in rows {
                    let weights: Vec<_> = (0..columns / BLOCK).map(|i| ty.unpack(row, i)).collect();
                    for (output, input) in outputs.iter_mut().zip(&inputs) {
                        output.push(dot_quantized(ty.scheme(), &weights, input));
                    }
                }
            }
        }
        for output in &mut outputs {
            for (product, bias) in output.iter_mut().zip(&self.bias) {
                *product += bias;
            }
        }
        outputs
    }
}
