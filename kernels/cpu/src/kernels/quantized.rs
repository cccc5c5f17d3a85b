//! Multiplies a quantized panel by a few rows. This is the SIMD version of
//! `arithmetic::dot_quantized`.

use super::unpacked::Unpacked;
use super::{PREFETCH_BYTES, Q8Block, Sums};
use crate::matrix::LINE_BYTES;
use crate::simd::Simd;
use crate::weight::layout::{Codes, ConstLayout, Layout, QUADS, Scales};

/// How far ahead each of several streams is prefetched. Zen 3 is fastest from 512 bytes to 1 KiB.
const STREAM_PREFETCH_BYTES: usize = 768;

/// One record of a panel, with the header that it shares with its neighbours.
#[derive(Clone, Copy)]
struct Record<'a, S> {
    simd: S,
    layout: Layout,
    header: &'a [u8],
    bytes: &'a [u8],
}

impl<'a, S: Simd> Record<'a, S> {
    #[inline(always)]
    fn new(simd: S, layout: Layout, panel: &'a [u8], index: usize) -> Self {
        let lanes = 2 * S::WIDTH;
        let header = &panel[lanes * layout.header_at(index)..][..lanes * layout.header_bytes()];
        let bytes = &panel[lanes * layout.record_at(index)..][..lanes * layout.record_bytes()];
        Self { simd, layout, header, bytes }
    }

    /// Returns the offset of one vector of a field. The field is at `at` in a row's record, and
    /// takes `size` bytes of it.
    #[inline(always)]
    fn offset_of(at: usize, size: usize, half: usize) -> usize {
        (2 * at + half * size) * S::WIDTH
    }

    #[inline(always)]
    fn plane(self, index: usize, half: usize) -> S::I {
        self.simd.load_bytes(&self.bytes[Self::offset_of(4 * index, 4, half)..])
    }

    /// Shifts a plane, and keeps the bits of each byte that are set in `mask`.
    #[inline(always)]
    fn field(self, plane: S::I, shift: i32, mask: u8) -> S::I {
        let simd = self.simd;
        simd.and(simd.shift(plane, shift), simd.splat_int(i32::from_ne_bytes([mask; 4])))
    }

    /// Unpacks the codes of one quad of columns, as unsigned bytes.
    #[inline(always)]
    fn codes(self, quad: usize, half: usize) -> S::I {
        if let Codes::Bytes = self.layout.codes {
            return self.plane(quad, half);
        }
        let bits = self.layout.low_bits();
        let shift = (quad / bits * bits) as i32;
        let low = self.field(self.plane(quad % bits, half), -shift, (1 << bits) - 1);
        match self.layout.codes {
            Codes::Split { high: high @ 1.., .. } => {
                let at = quad * high;
                let mask = ((1 << high) - 1) << bits;
                let shift = bits as i32 - at as i32 % 8;
                self.simd.or(low, self.field(self.plane(bits + at / 8, half), shift, mask))
            }
            Codes::Levels(levels) => {
                let unsigned = bytemuck::cast::<_, u128>(*levels) ^ u128::from_ne_bytes([0x80; 16]);
                self.simd.look_up(&unsigned.to_ne_bytes(), low)
            }
            _ => low,
        }
    }

    /// Loads a group's scale (term 0) or offset (term 1).
    #[inline(always)]
    fn term(self, group: usize, term: usize, half: usize) -> S::F {
        let simd = self.simd;
        let at = self.layout.term_at(group, term);
        match self.layout.scales {
            Scales::F16 => simd.load_f16(&self.bytes[Self::offset_of(at, 2, half)..]),
            Scales::BF16 => simd.load_bf16(&self.bytes[Self::offset_of(at, 2, half)..]),
            Scales::Factors | Scales::NibbleFactors => {
                let mut factors = simd.load_i8(&self.bytes[Self::offset_of(at, 1, half)..]);
                if let Scales::NibbleFactors = self.layout.scales {
                    factors = simd.and(simd.shift(factors, -4 * term as i32), simd.splat_int(15));
                }
                let header = simd.load_f16(&self.header[Self::offset_of(2 * term, 2, half)..]);
                simd.mul(header, simd.to_float(factors))
            }
        }
    }

    /// Computes a group's exact integer dot products.
    #[inline(always)]
    fn dots<const T: usize>(self, group: usize, inputs: &[&Q8Block; T]) -> [[S::I; 2]; T] {
        let Self { simd, layout, .. } = self;
        let bits = layout.bits();
        let zero_point = layout.scheme.zero_point;
        let mut totals = [[simd.splat_int(0); 2]; T];
        if zero_point != 0 && !(bits == 8 && S::CENTRES_BYTES) {
            for (totals, input) in totals.iter_mut().zip(inputs) {
                let minus_sum = simd.splat_int(input.group_minus_sum(layout.scheme.groups, group));
                *totals = [simd.shift(minus_sum, zero_point.ilog2().cast_signed()); 2];
            }
        }
        let quads = QUADS / layout.scheme.groups;
        let run = S::dot_run(bits).min(quads);
        let mut partials = totals;
        unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            if quad / quads == group {
                let codes = [self.codes(quad, 0), self.codes(quad, 1)];
                for row in 0..T {
                    let input = simd.splat_int(inputs[row].quads[quad]);
                    unrolled!(half in [0, 1] {
                        let total = &mut totals[row][half];
                        let partial = &mut partials[row][half];
                        if quad.is_multiple_of(run) {
                            *partial = simd.open_dot(*total);
                        }
                        *partial = simd.dot(bits, *partial, codes[half], input);
                        if (quad + 1).is_multiple_of(run) {
                            *total = simd.close_dot(*total, *partial);
                        }
                    });
                }
            }
        });
        totals
    }

    /// Prefetches as many bytes as the record has, from `distance` bytes after its start.
    #[inline(always)]
    fn prefetch(self, distance: usize) {
        for line in 0..(self.header.len() + self.bytes.len()).div_ceil(LINE_BYTES) {
            self.simd.prefetch(self.bytes.as_ptr().wrapping_add(distance + line * LINE_BYTES));
        }
    }

    /// Adds the record's products with a block of each row.
    #[inline(always)]
    fn add<const T: usize>(self, inputs: &[&Q8Block; T], sums: &mut Sums<S, T>) {
        unrolled!(group in [0, 1] {
            if group < self.layout.scheme.groups {
                self.add_group(group, inputs, sums);
            }
        });
    }

    #[inline(always)]
    fn add_group<const T: usize>(
        self,
        group: usize,
        inputs: &[&Q8Block; T],
        sums: &mut Sums<S, T>,
    ) {
        let Self { simd, layout, .. } = self;
        let dots = self.dots(group, inputs);
        let scales = [self.term(group, 0, 0), self.term(group, 0, 1)];
        for row in 0..T {
            let input_scale = simd.splat(inputs[row].scale);
            unrolled!(half in [0, 1] {
                let scale = simd.mul(scales[half], input_scale);
                sums[row][half] = simd.mul_add(simd.to_float(dots[row][half]), scale, sums[row][half]);
            });
        }
        if layout.scheme.has_offset {
            let offsets = [self.term(group, 1, 0), self.term(group, 1, 1)];
            for (sums, input) in sums.iter_mut().zip(inputs) {
                let scaled_sum = simd.splat(input.group_scaled_sum(layout.scheme.groups, group));
                unrolled!(half in [0, 1] {
                    sums[half] = simd.mul_add(offsets[half], scaled_sum, sums[half]);
                });
            }
        }
    }
}

/// Multiplies a panel by each row. The rows have the same length.
#[inline(always)]
pub fn multiply<S: Simd, L: ConstLayout, const T: usize>(
    simd: S,
    panel: &[u8],
    mut rows: [&[Q8Block]; T],
) -> Sums<S, T> {
    let layout = L::LAYOUT;
    let records = rows[0].len();
    for row in &mut rows {
        *row = &row[..records];
    }
    let mut sums = [[simd.splat(0.0); 2]; T];
    for (index, first) in rows[0].iter().enumerate() {
        let record = Record::new(simd, layout, panel, index);
        record.prefetch(T * PREFETCH_BYTES);
        let mut inputs = [first; T];
        for row in 1..T {
            inputs[row] = &rows[row][index];
        }
        record.add(&inputs, &mut sums);
    }
    sums
}

/// Adds each panel's product with one row to its sums, and takes a record of each panel in turn.
#[inline(always)]
pub fn multiply_together<S: Simd, L: ConstLayout>(
    simd: S,
    panels: &[&[u8]],
    row: &[Q8Block],
    sums: &mut [Sums<S, 1>],
) {
    for (index, input) in row.iter().enumerate() {
        for (panel, sums) in panels.iter().zip(&mut *sums) {
            let record = Record::new(simd, L::LAYOUT, panel, index);
            record.prefetch(STREAM_PREFETCH_BYTES);
            record.add(&[input], sums);
        }
    }
}

/// Unpacks a panel's records, from `first` on.
#[inline(always)]
pub fn unpack<S: Simd, L: ConstLayout>(
    simd: S,
    panel: &[u8],
    first: usize,
    records: &mut [Unpacked<S>],
) {
    let layout = L::LAYOUT;
    let minus_zero_point = simd.splat_int(i32::from_ne_bytes([-layout.scheme.zero_point as u8; 4]));
    for (index, unpacked) in (first..).zip(records) {
        let record = Record::new(simd, layout, panel, index);
        unrolled!(half in [0, 1] {
            unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                unpacked.codes[quad][half] = simd.add_bytes(record.codes(quad, half), minus_zero_point);
            });
            for group in 0..layout.scheme.groups {
                unpacked.scales[group][half] = record.term(group, 0, half);
                if layout.scheme.has_offset {
                    unpacked.offsets[group][half] = record.term(group, 1, half);
                }
            }
        });
    }
}
