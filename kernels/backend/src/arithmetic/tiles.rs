//! The layout of a packed tile, and the product that reads it.
//!
//! A head's keys or values are cut into blocks of some channels. A block is a matrix that attention
//! multiplies by a vector: its *rows* are what is summed over, and its *lanes* are the results. For
//! keys the rows are channels and the lanes tokens; for values it is the other way round. With any
//! codec, an element is `(code * step + offset) * scale`, where a row has a step and an offset and a
//! lane has a scale. So the steps fold into the vector, and the codes are multiplied as they are.
//!
//! A block's bytes are the factors that its codec stores, in f16, and then panels of 32 lanes. In a
//! panel each lane has a stream of bits, a code for each row, in little-endian words of 32 bits; the
//! lanes' first words come first. F16 has a column of halves for each row instead.

use half::f16;

use super::{LANES, sum_lanes};
use crate::{Codec, PAGE_TOKENS};

/// The lanes of a panel. Channels come in multiples of it.
pub const PANEL_LANES: usize = 32;

/// One head's keys, or its values, in one packed page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    /// How it is stored.
    pub codec: Codec,
    /// Whether it is the keys.
    pub is_keys: bool,
    /// The head's channels.
    pub size: usize,
    /// Those of one block.
    pub run: usize,
}

/// One block's factors, of which only those of its rows and lanes are used.
#[derive(Clone, Debug)]
#[repr(C, align(64))]
pub struct Factors {
    /// For each row.
    pub steps: [f32; PAGE_TOKENS],
    /// For each row.
    pub offsets: [f32; PAGE_TOKENS],
    /// For each lane.
    pub scales: [f32; PAGE_TOKENS],
}

impl Default for Factors {
    #[inline(always)]
    fn default() -> Self {
        Self { steps: [1.0; _], offsets: [0.0; _], scales: [1.0; _] }
    }
}

impl Side {
    pub(crate) fn keys(codec: Codec, size: usize) -> Option<Self> {
        let run = match codec {
            Codec::Q8_0 | Codec::Q4_0 => PANEL_LANES,
            Codec::F16 | Codec::Kvarn(_) => 1 << size.trailing_zeros().min(PAGE_TOKENS.ilog2()),
        };
        size.is_multiple_of(PANEL_LANES).then_some(Self { codec, is_keys: true, size, run })
    }

    pub(crate) fn values(codec: Codec, size: usize) -> Option<Self> {
        Some(Self { is_keys: false, ..Self::keys(codec, size)? })
    }

    /// The size of the Hadamard transform that its channels take before they are cached.
    pub fn rotation(self) -> Option<usize> {
        matches!(self.codec, Codec::Kvarn(_)).then_some(self.run)
    }

    /// The bits of a code.
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self.codec {
            Codec::F16 => 16,
            Codec::Q8_0 => 8,
            Codec::Q4_0 => 4,
            Codec::Kvarn(bits) => bits.into(),
        }
    }

    /// A block's rows and lanes.
    #[inline(always)]
    pub fn block(self) -> (usize, usize) {
        if self.is_keys { (self.run, PAGE_TOKENS) } else { (PAGE_TOKENS, self.run) }
    }

    /// The bytes of a block before its panels.
    #[inline(always)]
    pub fn factor_bytes(self) -> usize {
        let (rows, lanes) = self.block();
        let count = match self.codec {
            Codec::F16 => 0,
            Codec::Q8_0 | Codec::Q4_0 => PAGE_TOKENS,
            Codec::Kvarn(_) => 2 * rows + lanes,
        };
        count * size_of::<f16>()
    }

    /// The bytes of a block.
    #[inline(always)]
    pub fn block_bytes(self) -> usize {
        self.factor_bytes() + self.run * PAGE_TOKENS * self.bits() / 8
    }

    /// The bytes of all its blocks.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.size / self.run * self.block_bytes()
    }

    /// Reads a block's factors over the default ones, or over those of another of its blocks.
    /// `widen` turns the start of some halves into floats.
    #[inline(always)]
    pub fn read_factors(self, block: &[u8], to: &mut Factors, widen: impl Fn(&[u8], &mut [f32])) {
        let (rows, lanes) = self.block();
        match self.codec {
            Codec::F16 => {}
            Codec::Q8_0 | Codec::Q4_0 => {
                widen(block, if self.is_keys { &mut to.scales } else { &mut to.steps });
                self.centre(to);
            }
            Codec::Kvarn(_) => {
                widen(block, &mut to.steps[..rows]);
                widen(&block[2 * rows..], &mut to.offsets[..rows]);
                widen(&block[4 * rows..], &mut to.scales[..lanes]);
            }
        }
    }

    /// Makes the middle code mean zero.
    #[inline(always)]
    pub(super) fn centre(self, factors: &mut Factors) {
        let middle = -((1 << (self.bits() - 1)) as f32);
        for (offset, step) in factors.offsets.iter_mut().zip(&factors.steps) {
            *offset = step * middle;
        }
    }

    /// One code of a block, as a number.
    pub fn code(self, block: &[u8], row: usize, lane: usize) -> f32 {
        let bits = self.bits();
        let own = lane % PANEL_LANES;
        let panel = &block[self.factor_bytes() + (lane - own) * self.block().0 * bits / 8..];
        if self.codec == Codec::F16 {
            return f16::from_le_bytes(panel.as_chunks().0[row * PANEL_LANES + own]).into();
        }
        let word = |at: usize| u32::from_le_bytes(panel.as_chunks().0[at / 32 * PANEL_LANES + own]);
        let bit = |at: usize| word(at) >> (at % 32) & 1;
        (0..bits).map(|place| bit(row * bits + place) << place).sum::<u32>() as f32
    }
}

impl Factors {
    /// Folds the steps into a vector with an element for each row, and gives what the offsets add
    /// to every lane's sum.
    #[inline(always)]
    pub fn fold(&self, vector: &[f32], folded: &mut [f32; PAGE_TOKENS]) -> f32 {
        for ((folded, value), step) in folded.iter_mut().zip(vector).zip(&self.steps) {
            *folded = value * step;
        }
        let mut sums = [0.0; LANES];
        let runs = vector.as_chunks::<LANES>().0.iter().zip(self.offsets.as_chunks::<LANES>().0);
        for (values, offsets) in runs {
            for lane in 0..LANES {
                sums[lane] = values[lane].mul_add(offsets[lane], sums[lane]);
            }
        }
        sum_lanes(sums)
    }
}

/// The orthonormal Hadamard transform of each run of `size` values: 32, 64 or 128. It is its own
/// inverse.
#[inline(always)]
pub fn hadamard(size: usize, values: &mut [f32]) {
    #[inline(always)]
    fn each<const N: usize>(values: &mut [f32]) {
        for run in values.as_chunks_mut::<N>().0 {
            for _ in 0..N.ilog2() {
                let old = *run;
                for index in 0..N / 2 {
                    run[index] = old[2 * index] + old[2 * index + 1];
                    run[index + N / 2] = old[2 * index] - old[2 * index + 1];
                }
            }
            for value in run {
                *value *= 1.0 / (N as f32).sqrt();
            }
        }
    }
    match size {
        32 => each::<32>(values),
        64 => each::<64>(values),
        _ => each::<128>(values),
    }
}
