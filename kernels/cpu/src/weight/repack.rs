//! Repacks rows from the file's format into a panel. Nothing is rounded. Codes move four at a time, as
//! bit fields of the file's words, so they are never unpacked.

use std::array;

use covey_formats::unpack::{BLOCK, QuantType, WeightBlock};
use half::f16;

use super::layout::{ConstLayout, Layout, PerLayout, QUADS, Scales};

/// This many rows are repacked side by side, which the compiler does with vectors. Every panel's
/// lanes are a multiple of it.
const BUNDLE: usize = 8;

/// The number of whole words in the longest block, which is Q6_K's.
const MAX_BLOCK_WORDS: usize = 52;

const EACH_BYTE: u32 = 0x0101_0101;

/// A float panel is transposed this many columns at a time.
const STRIP_COLUMNS: usize = 64;

/// Some rows as the file stores them, and the panel that they go to.
pub struct Repack<'a> {
    pub rows: &'a [u8],
    pub row_bytes: usize,
    /// The number of rows that the panel has room for. Lanes beyond the last row may get copies of
    /// it.
    pub lanes: usize,
    pub panel: &'a mut [u8],
}

impl Repack<'_> {
    pub fn quantized(self, ty: QuantType) {
        Layout::specialise(ty, self);
    }

    /// Writes a float panel, which is the transpose of the rows.
    pub fn transposed<const BYTES: usize>(self) {
        let Self { rows, row_bytes, lanes, panel } = self;
        let panel = panel.as_chunks_mut::<BYTES>().0;
        // A strip of the panel stays in the cache while every row is written to it.
        let strips = panel[..lanes * row_bytes / BYTES].chunks_mut(STRIP_COLUMNS * lanes);
        for (index, strip) in strips.enumerate() {
            for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                let values = &row.as_chunks().0[index * STRIP_COLUMNS..];
                for (column, value) in strip.chunks_exact_mut(lanes).zip(values) {
                    column[lane] = *value;
                }
            }
        }
    }
}

impl PerLayout for Repack<'_> {
    fn with<L: ConstLayout>(self) {
        let Self { rows, row_bytes, lanes, panel } = self;
        let layout = L::LAYOUT;
        let parts = const { L::STORED.block_len() / BLOCK };
        let stored_bytes = const { L::STORED.block_bytes() };
        let mut words = [[0; BUNDLE]; MAX_BLOCK_WORDS];
        for (index, rows) in rows.chunks(BUNDLE * row_bytes).enumerate() {
            let last = rows.len() / row_bytes - 1;
            let rows: [_; BUNDLE] =
                array::from_fn(|row| &rows[row.min(last) * row_bytes..][..row_bytes]);
            let outputs = panel.chunks_exact_mut(lanes * layout.bytes(parts));
            for (block, records) in outputs.take(row_bytes / stored_bytes).enumerate() {
                let mut blocks = [&[][..]; BUNDLE];
                for (stored, row) in blocks.iter_mut().zip(rows) {
                    *stored = &row[block * stored_bytes..][..stored_bytes];
                }
                if const { L::STORED.block_len() > BLOCK } {
                    for (at, words) in words[..stored_bytes / 4].iter_mut().enumerate() {
                        *words = gather(blocks, 4 * at);
                    }
                }
                let mut bundle =
                    Bundle { blocks, words: &words, records, lanes, first_lane: index * BUNDLE };
                bundle.put_header::<L>();
                // The parts are spelled out, so that every offset and shift is a constant.
                bundle.put_record::<L>(0);
                if const { L::STORED.block_len() > BLOCK } {
                    bundle.put_record::<L>(1);
                    bundle.put_record::<L>(2);
                    bundle.put_record::<L>(3);
                    bundle.put_record::<L>(4);
                    bundle.put_record::<L>(5);
                    bundle.put_record::<L>(6);
                    bundle.put_record::<L>(7);
                }
            }
        }
    }
}

/// Where the file has some bits of each of a quad's four codes: in the four bytes from `at` on, from
/// bit `shift` of each.
#[derive(Clone, Copy)]
struct Field {
    at: usize,
    shift: usize,
}

impl Field {
    /// Finds a quad's low bits in a block of `bytes` bytes. `part` counts the block's records.
    #[inline(always)]
    fn low(ty: QuantType, bytes: usize, part: usize, quad: usize) -> Self {
        let (start, shift) = match ty {
            QuantType::Q2K => (16 + part / 4 * 32, part % 4 * 2),
            QuantType::Q3K => (32 + part / 4 * 32, part % 4 * 2),
            QuantType::Q4K | QuantType::Q5K => (bytes - 128 + part / 2 * 32, part % 2 * 4),
            QuantType::Q6K => (part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4),
            // The other blocks end with 16 bytes for each part, in the order of the planes.
            _ => {
                let start = if ty == QuantType::Iq4Xs { 8 + 16 * part } else { bytes - 16 };
                return Self { at: start + quad % 4 * 4, shift: quad / 4 * 4 };
            }
        };
        Self { at: start + 4 * quad, shift }
    }

    /// Finds a quad's high bits in a K-quant's block.
    #[inline(always)]
    fn high(ty: QuantType, part: usize, quad: usize) -> Self {
        let (start, shift) = match ty {
            QuantType::Q3K => (0, part),
            QuantType::Q5K => (16, part),
            _ => (128 + part / 4 * 32, part % 4 * 2),
        };
        Self { at: start + 4 * quad, shift }
    }
}

/// One of the file's blocks in each of [`BUNDLE`] rows, and the records that they go to.
struct Bundle<'a> {
    blocks: [&'a [u8]; BUNDLE],
    /// The blocks' whole words, if they are super-blocks, in which several records share a word.
    words: &'a [[u32; BUNDLE]; MAX_BLOCK_WORDS],
    records: &'a mut [u8],
    lanes: usize,
    first_lane: usize,
}

impl Bundle<'_> {
    /// Writes `BYTES` bytes for each row, which `of_block` makes from the row's block.
    #[inline(always)]
    fn put<const BYTES: usize>(&mut self, at: usize, of_block: impl Fn(&[u8]) -> [u8; BYTES]) {
        let start = at * self.lanes + self.first_lane * BYTES;
        let outputs = self.records[start..start + BUNDLE * BYTES].as_chunks_mut().0;
        for (output, block) in outputs.iter_mut().zip(self.blocks) {
            *output = of_block(block);
        }
    }

    /// Writes a plane, whose bytes are filled from bit 0 with `bits` bits of each field.
    #[inline(always)]
    fn put_plane<L: ConstLayout>(
        &mut self,
        at: usize,
        bits: usize,
        field: impl Fn(usize) -> Field,
    ) {
        let mut plane = [0; BUNDLE];
        for index in 0..8 / bits {
            let Field { at, shift } = field(index);
            let mask = ((1 << bits) - 1) * EACH_BYTE;
            let is_super_block = const { L::STORED.block_len() > BLOCK };
            let words = if is_super_block { self.words[at / 4] } else { gather(self.blocks, at) };
            for (plane, word) in plane.iter_mut().zip(words) {
                *plane |= (word >> shift & mask) << (index * bits);
            }
        }
        let start = at * self.lanes + self.first_lane * 4;
        let plane = plane.map(u32::to_le);
        self.records[start..start + BUNDLE * 4].copy_from_slice(bytemuck::cast_slice(&plane));
    }

    #[inline(always)]
    fn put_record<L: ConstLayout>(&mut self, part: usize) {
        self.put_codes::<L>(part);
        self.put_scales::<L>(part);
    }

    #[inline(always)]
    fn put_codes<L: ConstLayout>(&mut self, part: usize) {
        let layout = L::LAYOUT;
        let bytes = const { L::STORED.block_bytes() };
        let start = layout.record_at(part);
        let low = layout.low_bits();
        let high = layout.high_bits();
        for plane in 0..low {
            let at = start + 4 * plane;
            if L::TYPE == QuantType::Q8_0 {
                self.put(
                    at,
                    #[inline(always)]
                    |block| (word(block, 2 + 4 * plane) ^ (0x80 * EACH_BYTE)).to_le_bytes(),
                );
            } else {
                self.put_plane::<L>(
                    at,
                    low,
                    #[inline(always)]
                    |index| Field::low(L::TYPE, bytes, part, plane + index * low),
                );
            }
        }
        for plane in 0..high {
            let at = start + 4 * (low + plane);
            if matches!(L::TYPE, QuantType::Q5_0 | QuantType::Q5_1) {
                self.put(
                    at,
                    #[inline(always)]
                    |block| fifth_bits(word(block, bytes - 20)).to_le_bytes(),
                );
            } else {
                let first = plane * QUADS / high;
                self.put_plane::<L>(
                    at,
                    high,
                    #[inline(always)]
                    |index| Field::high(L::TYPE, part, first + index),
                );
            }
        }
    }

    #[inline(always)]
    fn put_header<L: ConstLayout>(&mut self) {
        for term in 0..const { L::LAYOUT.header_bytes() / 2 } {
            self.put(
                2 * term,
                #[inline(always)]
                |block| {
                    let WeightBlock { scale, offset, .. } = L::unpack(block, 0);
                    f16::from_f32_const([scale, offset][term]).to_ne_bytes()
                },
            );
        }
    }

    #[inline(always)]
    fn put_scales<L: ConstLayout>(&mut self, part: usize) {
        let layout = L::LAYOUT;
        for group in 0..layout.scheme.groups {
            for term in 0..layout.terms() {
                let at = layout.record_at(part) + layout.term_at(group, term);
                match layout.scales {
                    // The file's block starts with these terms.
                    Scales::F16 => self.put(
                        at,
                        #[inline(always)]
                        |block| u16::from_le_bytes(block.as_chunks().0[term]).to_ne_bytes(),
                    ),
                    // The scale is a power of two, so its low half is zero.
                    Scales::BF16 => self.put(
                        at,
                        #[inline(always)]
                        |block| {
                            ((L::unpack(block, part).scale.to_bits() >> 16) as u16).to_ne_bytes()
                        },
                    ),
                    Scales::Factors => self.put(
                        at,
                        #[inline(always)]
                        |block| {
                            let block = L::unpack(block, part);
                            [block.scale_factors, block.offset_factors][term][group].to_ne_bytes()
                        },
                    ),
                    // The file's block starts with the same bytes.
                    Scales::NibbleFactors => self.put(
                        at,
                        #[inline(always)]
                        |block| [block[2 * part + group]],
                    ),
                }
            }
        }
    }
}

#[inline(always)]
fn word(block: &[u8], at: usize) -> u32 {
    u32::from_le(bytemuck::pod_read_unaligned(&block[at..at + 4]))
}

#[inline(always)]
fn gather(blocks: [&[u8]; BUNDLE], at: usize) -> [u32; BUNDLE] {
    let mut words = [0; BUNDLE];
    for (output, block) in words.iter_mut().zip(blocks) {
        *output = word(block, at);
    }
    words
}

/// Turns a word with a bit for each of 32 codes into a plane: bit `4 * quad + column` goes to bit
/// `quad` of byte `column`. Each step swaps two bits of every bit's position.
#[inline(always)]
fn fifth_bits(mut bits: u32) -> u32 {
    for (mask, distance) in
        [(0x2222_2222, 1), (0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12)]
    {
        let differing = (bits >> distance ^ bits) & mask;
        bits ^= differing | differing << distance;
    }
    bits
}
