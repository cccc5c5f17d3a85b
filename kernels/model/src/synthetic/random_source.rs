//! A source of random weights that takes almost no memory, however large its model is.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use covey_formats::{BlockType, FormatError, Header, TensorInfo, TensorSource};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use super::noise;

/// The values in one repeating run. This is a prime number of the longest blocks, so that the rows of
/// a matrix differ, and a router does not choose the same experts for every token.
const RUN_VALUES: usize = 1021 * 256;

/// Gives any tensor as a repeating run of random blocks.
#[derive(Default)]
pub(crate) struct RandomSource {
    header: Header,
    runs: Mutex<HashMap<RunKind, Vec<u8>>>,
}

/// Tensors of one kind share their run.
#[derive(PartialEq, Eq, Hash)]
struct RunKind {
    ty: BlockType,
    /// A vector is usually a norm's gains, so its values are near 1.
    is_vector: bool,
}

impl RandomSource {
    pub fn with_header(header: Header) -> Self {
        Self { header, ..Self::default() }
    }
}

impl TensorSource for RandomSource {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        let ty = tensor.ty;
        let is_vector = tensor.dims.len() == 1;
        let mut runs = self.runs.lock().unwrap_or_else(PoisonError::into_inner);
        let run = runs.entry(RunKind { ty, is_vector }).or_default();
        if run.is_empty() {
            let rng = &mut Xoshiro256PlusPlus::seed_from_u64(0);
            let made = if is_vector {
                noise::near_one(ty, RUN_VALUES, rng)
            } else {
                noise::blocks(ty, RUN_VALUES, 0.02, rng)
            };
            *run = made.map_err(std::io::Error::other)?;
        }
        let mut rest = out;
        let mut at = (offset % run.len() as u64) as usize;
        while !rest.is_empty() {
            let (piece, after) = rest.split_at_mut(rest.len().min(run.len() - at));
            piece.copy_from_slice(&run[at..at + piece.len()]);
            rest = after;
            at = 0;
        }
        Ok(())
    }
}
