//! Repacks rows of a grid type from the file's format into a panel. Nothing is rounded.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use covey_backend::WeightLayout;

use super::grid_layout::{ConstGrid, EACH_NIBBLE, Family, PerGrid, RECORDS, RUNS, table};
use super::repack::Repack;

/// This many rows are packed side by side, which the compiler does with vectors. Every panel's
/// lanes are a multiple of it.
const BUNDLE: usize = 8;
/// The largest number of points in a super-block.
const MAX_POINTS: usize = 64;
/// The number of 16-bit words in the longest of the file's blocks, which is IQ3_S's.
const MAX_WORDS: usize = 55;

/// A bundle's part of a plane.
type Plane = [u32; BUNDLE];

impl PerGrid for Repack<'_> {
    fn with<G: ConstGrid>(self) {
        let Self { rows, row_bytes, lanes, panel } = self;
        let stored_bytes = const { G::LAYOUT.ty.stored().block_bytes() };
        let mut words = [[0; BUNDLE]; MAX_WORDS];
        let mut bundle = Bundle::<G>::new();
        for (first_lane, rows) in (0..).step_by(BUNDLE).zip(rows.chunks(BUNDLE * row_bytes)) {
            let super_blocks = panel.chunks_exact_mut(lanes * const { G::LAYOUT.bytes() });
            let rows = rows.chunks_exact(row_bytes);
            for (index, bytes) in super_blocks.enumerate() {
                for (row, stored) in (0..BUNDLE).zip(rows.clone()) {
                    let stored = stored[index * stored_bytes..][..stored_bytes].as_chunks().0;
                    for (words, &word) in words.iter_mut().zip(stored) {
                        words[row] = u16::from_le_bytes(word);
                    }
                }
                bundle.read(&words);
                bundle.write(bytes, lanes, first_lane);
            }
        }
    }
}

/// The place of a bundle's rows in a super-block of the panel.
struct Output<'a> {
    bytes: &'a mut [u8],
    lanes: usize,
    first_lane: usize,
}

impl Output<'_> {
    /// Writes the field that is at offset `at` for each row.
    #[inline(always)]
    fn put<T: Pod>(&mut self, at: usize, of_row: impl Fn(usize) -> T) {
        let values = each_row(of_row);
        let start = at * self.lanes + self.first_lane * size_of::<T>();
        self.bytes[start..start + size_of_val(&values)]
            .copy_from_slice(bytemuck::bytes_of(&values));
    }

    #[inline(always)]
    fn put_plane(&mut self, plane: usize, words: Plane) {
        self.put(2 + 4 * plane, |row| words[row]);
    }
}

/// The fields of one super-block in each of [`BUNDLE`] rows. The last index is the row.
struct Bundle<G> {
    scales: [u16; BUNDLE],
    /// The factors of each group, by record.
    factors: [[[u16; BUNDLE]; RECORDS]; 2],
    /// The signs of each record, by run.
    signs: [[[u16; BUNDLE]; RUNS]; RECORDS],
    indices: [[u16; BUNDLE]; MAX_POINTS],
    grid: PhantomData<G>,
}

impl<G: ConstGrid> Bundle<G> {
    fn new() -> Self {
        Self {
            scales: [0; _],
            factors: Zeroable::zeroed(),
            signs: Zeroable::zeroed(),
            indices: [[0; _]; _],
            grid: PhantomData,
        }
    }

    #[inline(never)]
    #[expect(clippy::needless_range_loop, reason = "the row is the last index of every field")]
    fn read(&mut self, words: &[[u16; BUNDLE]; MAX_WORDS]) {
        let points = const { G::LAYOUT.points() };
        for row in 0..BUNDLE {
            unrolled!(record in [0, 1, 2, 3, 4, 5, 6, 7] {
                let block = G::LAYOUT.ty.read(#[inline(always)] |at| words[at][row], record);
                self.scales[row] = block.scale.to_bits();
                for group in 0..const { G::LAYOUT.groups() } {
                    self.factors[group][record][row] = block.factors[group];
                }
                for run in 0..RUNS {
                    self.signs[record][run][row] = block.signs[run];
                }
                for point in 0..points {
                    self.indices[record * points + point][row] = match (G::LAYOUT.width, G::FAMILY) {
                        (WeightLayout::Compact, Family::Iq1) => block.indices[point] | block.signs[point] << 11,
                        _ => block.indices[point],
                    };
                }
            });
        }
    }

    #[inline(never)]
    fn write(&self, bytes: &mut [u8], lanes: usize, first_lane: usize) {
        let output = &mut Output { bytes, lanes, first_lane };
        output.put(0, |row| self.scales[row]);
        for (group, factors) in self.factors[..const { G::LAYOUT.groups() }].iter().enumerate() {
            output.put_plane(group, joined(factors));
        }
        match (G::LAYOUT.width, G::FAMILY) {
            (WeightLayout::Compact, Family::Iq1) => self.write_indices(output),
            (WeightLayout::Compact, Family::Iq2 | Family::Iq3) => {
                for (record, signs) in self.signs.iter().enumerate() {
                    output
                        .put_plane(const { G::LAYOUT.signs_at() } + record, plane_of_signs(signs));
                }
                self.write_indices(output);
            }
            (WeightLayout::Wide, Family::Iq1) => self.write_digits_and_moves(output),
            (WeightLayout::Wide, Family::Iq2 | Family::Iq3) => self.write_symbols(output),
        }
    }

    #[inline(always)]
    fn write_indices(&self, output: &mut Output<'_>) {
        let first = const { G::LAYOUT.indices_at() };
        let bits = const { G::LAYOUT.high_bits() };
        let lines = RECORDS * const { G::LAYOUT.points() };
        for (line, indices) in self.indices[..lines].iter().enumerate() {
            output.put(first + line, |row| indices[row] as u8);
        }
        for line in 0..lines * bits / 8 {
            let mut high = [0; BUNDLE];
            unrolled!(part in [0, 1, 2, 3, 4, 5, 6, 7] {
                if part * bits < 8 {
                    let pair = line / 2 * 8 / bits + part;
                    for (high, index) in high.iter_mut().zip(&self.indices[2 * pair + line % 2]) {
                        *high |= index >> 8 << (part * bits);
                    }
                }
            });
            output.put(first + lines + line, |row| high[row] as u8);
        }
    }

    /// Looks up the symbols of one of the super-block's points, without their signs.
    #[inline(always)]
    fn point(&self, point: usize) -> Plane {
        each_row(|row| table::<G>()[usize::from(self.indices[point][row])])
    }

    #[inline(always)]
    fn write_digits_and_moves(&self, output: &mut Output<'_>) {
        const DIGITS: u32 = 12 * EACH_NIBBLE;
        for plane in 0..2 * RECORDS {
            let first = self.point(2 * plane);
            let second = self.point(2 * plane + 1);
            let digits = each_row(|row| first[row] & DIGITS | (second[row] & DIGITS) >> 2);
            output.put_plane(const { G::LAYOUT.codes_at() } + plane, digits);
        }
        let mut moves = [[0; BUNDLE]; RECORDS];
        for (moves, [first, second, third, fourth]) in moves.iter_mut().zip(&self.signs) {
            *moves = each_row(|row| {
                15 ^ (first[row] | second[row] << 1 | third[row] << 2 | fourth[row] << 3)
            });
        }
        output.put_plane(const { G::LAYOUT.signs_at() }, joined(&moves));
    }

    #[inline(always)]
    fn write_symbols(&self, output: &mut Output<'_>) {
        for (record, signs) in self.signs.iter().enumerate() {
            let signs = plane_of_signs(signs);
            let mut runs = [[0; BUNDLE]; RUNS];
            unrolled!(run in [0, 1, 2, 3] {
                let at = RUNS * record + run;
                let digits = if G::FAMILY == Family::Iq3 {
                    let [first, second] = [self.point(2 * at), self.point(2 * at + 1)];
                    each_row(|row| first[row] | second[row] << 4)
                } else {
                    self.point(at)
                };
                runs[run] = each_row(|row| digits[row] | (signs[row] >> run & EACH_NIBBLE) << const { G::LAYOUT.sign_bit() });
            });
            unrolled!(run in [0, 1, 2, 3] {
                if G::FAMILY == Family::Iq3 {
                    output.put_plane(const { G::LAYOUT.codes_at() } + RUNS * record + run, runs[run]);
                } else if run < 3 {
                    let plane = each_row(|row| runs[run][row] | runs[3][row] << (3 - run) & (8 * EACH_NIBBLE));
                    output.put_plane(const { G::LAYOUT.codes_at() } + 3 * record + run, plane);
                }
            });
        }
    }
}

/// Does what `array::from_fn` does, but is sure to be inlined and so vectorised.
#[inline(always)]
fn each_row<T: Pod>(of_row: impl Fn(usize) -> T) -> [T; BUNDLE] {
    let mut values = [T::zeroed(); BUNDLE];
    for (row, value) in values.iter_mut().enumerate() {
        *value = of_row(row);
    }
    values
}

/// Makes a plane from a nibble for each record.
#[inline(always)]
fn joined(nibbles: &[[u16; BUNDLE]; RECORDS]) -> Plane {
    let mut plane = [0; BUNDLE];
    unrolled!(record in [0, 1, 2, 3, 4, 5, 6, 7] {
        plane = each_row(|row| plane[row] | u32::from(nibbles[record][row]) << (4 * record));
    });
    plane
}

/// Makes a plane from a record's signs: the sign of a run's column `4 * quad + j` goes to bit
/// `8 * j + 4 * quad + run`. Each step swaps two bits of every sign's position.
#[inline(always)]
fn plane_of_signs(runs: &[[u16; BUNDLE]; RUNS]) -> Plane {
    let mut plane = each_row(|row| {
        let low = runs[0][row] | runs[1][row] << 8;
        let high = runs[2][row] | runs[3][row] << 8;
        u32::from(low) | u32::from(high) << 16
    });
    for (mask, distance) in [(0x00aa_00aa, 7), (0x0000_cccc, 14)] {
        for signs in &mut plane {
            let differing = (*signs >> distance ^ *signs) & mask;
            *signs ^= differing | differing << distance;
        }
    }
    plane
}
