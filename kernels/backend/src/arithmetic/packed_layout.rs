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

/// The number of lanes in a panel. A packed head's size is a multiple of it.
pub const PANEL_LANES: usize = 32;

/// The layout of one side of a packed page: one head's keys, or one head's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    /// The codec that stores this side.
    pub codec: Codec,
    /// Whether this side is the keys, rather than the values.
    pub is_keys: bool,
    /// The number of channels in a head.
    pub size: usize,
    /// The number of channels in one block.
    pub block_channels: usize,
}

/// One block's dequantization factors. Entries beyond the block's rows and lanes are unused.
#[derive(Clone, Debug)]
#[repr(C, align(64))]
pub struct Factors {
    /// Each row's step between codes.
    pub steps: [f32; PAGE_TOKENS],
    /// Each row's value at code 0.
    pub offsets: [f32; PAGE_TOKENS],
    /// Each lane's scale.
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
        let block_channels = match codec {
            Codec::Q8_0 | Codec::Q4_0 => PANEL_LANES,
            Codec::F16 | Codec::Kvarn(_) => 1 << size.trailing_zeros().min(PAGE_TOKENS.ilog2()),
        };
        size.is_multiple_of(PANEL_LANES).then_some(Self {
            codec,
            is_keys: true,
            size,
            block_channels,
        })
    }

    pub(crate) fn values(codec: Codec, size: usize) -> Option<Self> {
        Some(Self { is_keys: false, ..Self::keys(codec, size)? })
    }

    /// The size of the Hadamard transform that is applied to the channels before they are cached,
    /// if the codec has one.
    pub fn rotation(self) -> Option<usize> {
        matches!(self.codec, Codec::Kvarn(_)).then_some(self.block_channels)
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

    /// The number of rows in a block: channels for keys, and tokens for values.
    #[inline(always)]
    pub fn rows(self) -> usize {
        if self.is_keys { self.block_channels } else { PAGE_TOKENS }
    }

    /// The number of lanes in a block: tokens for keys, and channels for values.
    #[inline(always)]
    pub fn lanes(self) -> usize {
        if self.is_keys { PAGE_TOKENS } else { self.block_channels }
    }

    /// The bytes of a block before its panels.
    #[inline(always)]
    pub fn factor_bytes(self) -> usize {
        let rows = self.rows();
        let lanes = self.lanes();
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
        self.factor_bytes() + self.block_channels * PAGE_TOKENS * self.bits() / 8
    }

    /// The bytes of all the blocks of this side.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.size / self.block_channels * self.block_bytes()
    }

    /// Reads a block's factors into `to`, which holds the default factors or those of another block
    /// of this side. `widen` converts f16 values from the start of a byte slice to f32.
    #[inline(always)]
    pub fn read_factors(self, block: &[u8], to: &mut Factors, widen: impl Fn(&[u8], &mut [f32])) {
        let rows = self.rows();
        let lanes = self.lanes();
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

    /// Sets the offsets so that the middle code stands for zero.
    #[inline(always)]
    pub(super) fn centre(self, factors: &mut Factors) {
        let middle = -((1 << (self.bits() - 1)) as f32);
        for (offset, step) in factors.offsets.iter_mut().zip(&factors.steps) {
            *offset = step * middle;
        }
    }

    /// Reads one code of a block, as a float.
    pub fn code(self, block: &[u8], row: usize, lane: usize) -> f32 {
        let bits = self.bits();
        let panel_lane = lane % PANEL_LANES;
        let panel = &block[self.factor_bytes() + (lane - panel_lane) * self.rows() * bits / 8..];
        if self.codec == Codec::F16 {
            return f16::from_le_bytes(panel.as_chunks().0[row * PANEL_LANES + panel_lane]).into();
        }
        let word =
            |at: usize| u32::from_le_bytes(panel.as_chunks().0[at / 32 * PANEL_LANES + panel_lane]);
        let bit = |at: usize| word(at) >> (at % 32) & 1;
        (0..bits).map(|place| bit(row * bits + place) << place).sum::<u32>() as f32
    }
}

impl Factors {
    /// Multiplies a vector, which has an element for each row, by the rows' steps. Returns the
    /// amount that the rows' offsets add to every lane's sum.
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

/// Applies the orthonormal Hadamard transform to each run of `size` values, where `size` is 32, 64
/// or 128. The transform is its own inverse.
#[inline(always)]
pub fn hadamard(size: usize, values: &mut [f32]) {
    #[inline(always)]
    fn transform<const N: usize>(values: &mut [f32]) {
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
        32 => transform::<32>(values),
        64 => transform::<64>(values),
        _ => transform::<128>(values),
    }
}
