//! Where the blocks of IQ1, IQ2 and IQ3 keep their indices, signs, factors and scales.

use half::f16;

/// The fields of 32 weights of a grid type, which are four runs of eight.
#[derive(Clone, Copy, Debug)]
pub struct GridBlock {
    /// The points, in the order of the columns. A grid in eight dimensions uses the first four.
    pub indices: [u16; 8],
    /// In IQ2 and IQ3, a run has a bit set for each weight that is negated. In IQ1, it is 1
    /// if all of the run's coordinates are moved down by one, and 0 if they are moved up.
    pub signs: [u16; 4],
    /// Each group's factor on the scale, below 16. A stored `n` stands for `2n + 1`.
    pub factors: [u16; 2],
    /// The super-block's scale (ggml's `d`), before the type's unit.
    pub scale: f16,
}

/// A block in the file's format, as a function from a position to the little-endian word there.
pub struct Stored<W>(pub W);

impl<W: Fn(usize) -> u16> Stored<W> {
    /// Reads the word that holds byte `at`.
    #[inline(always)]
    fn word(&self, at: usize) -> u16 {
        self.0(at / 2)
    }

    #[inline(always)]
    fn byte(&self, at: usize) -> u16 {
        self.word(at) >> (at % 2 * 8) & 255
    }

    /// Reads nibble `index` from byte `at` on, where the low nibble of each byte comes first.
    #[inline(always)]
    fn nibble(&self, at: usize, index: usize) -> u16 {
        self.byte(at + index / 2) >> (index % 2 * 4) & 15
    }
}

impl GridBlock {
    /// Starts a block that has its scale in its first two bytes.
    #[inline(always)]
    fn new(block: &Stored<impl Fn(usize) -> u16>, factors: [u16; 2]) -> Self {
        Self { indices: [0; 8], signs: [0; 4], factors, scale: f16::from_bits(block.word(0)) }
    }

    /// Starts a block from the 32 bits at `at`, which are four sets of seven signs and the factor.
    #[inline(always)]
    fn with_signs_and_factor(block: &Stored<impl Fn(usize) -> u16>, at: usize) -> Self {
        let low = block.word(at);
        let high = block.word(at + 2);
        let signs = [
            even_signs(low),
            even_signs(low >> 7),
            even_signs(low >> 14 | high << 2),
            even_signs(high >> 5),
        ];
        Self { signs, ..Self::new(block, [high >> 12; 2]) }
    }
}

/// Returns seven stored signs, and an eighth that makes the number of negatives even.
#[inline(always)]
fn even_signs(bits: u16) -> u16 {
    let stored = bits & 127;
    let mut parity = stored ^ stored << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    stored | parity & 128
}

/// Each part of an IQ2_XXS block has four indices, and a word with four sets of signs and the
/// factor.
#[inline(always)]
pub fn iq2_xxs(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let mut fields = GridBlock::with_signs_and_factor(&block, 6 + 8 * part);
    for run in 0..4 {
        fields.indices[run] = block.byte(2 + 8 * part + run);
    }
    fields
}

/// Each run of an IQ2_XS block has a nine-bit index below its signs. A factor for each 16 weights
/// follows the runs.
#[inline(always)]
pub fn iq2_xs(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let mut fields =
        GridBlock::new(&block, [block.byte(66 + part) & 15, block.byte(66 + part) >> 4]);
    for run in 0..4 {
        let both = block.word(2 + 8 * part + 2 * run);
        fields.indices[run] = both & 511;
        fields.signs[run] = even_signs(both >> 9);
    }
    fields
}

/// An IQ2_S block has 32 low bytes of indices, 32 bytes of signs, 8 of the indices' top bit pairs,
/// and 8 of factors.
#[inline(always)]
pub fn iq2_s(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let mut fields =
        GridBlock::new(&block, [block.byte(74 + part) & 15, block.byte(74 + part) >> 4]);
    for run in 0..4 {
        let top = block.byte(66 + part) >> (2 * run) & 3;
        fields.indices[run] = block.byte(2 + 4 * part + run) | top << 8;
        fields.signs[run] = block.byte(34 + 4 * part + run);
    }
    fields
}

/// An IQ3_XXS block has 64 indices, and then for each part a word with four sets of signs and the
/// factor.
#[inline(always)]
pub fn iq3_xxs(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let mut fields = GridBlock::with_signs_and_factor(&block, 66 + 4 * part);
    for quad in 0..8 {
        fields.indices[quad] = block.byte(2 + 8 * part + quad);
    }
    fields
}

/// An IQ3_S block has 64 low bytes of indices, 8 bytes of their top bits, 32 of signs, and 4 of
/// factors.
#[inline(always)]
pub fn iq3_s(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let mut fields = GridBlock::new(&block, [block.nibble(106, part); 2]);
    for quad in 0..8 {
        let top = block.byte(66 + part) >> quad & 1;
        fields.indices[quad] = block.byte(2 + 8 * part + quad) | top << 8;
    }
    for run in 0..4 {
        fields.signs[run] = block.byte(74 + 4 * part + run);
    }
    fields
}

/// An IQ1_S block has 32 low bytes of indices, and then for each part a word with their top bits,
/// the factor and the shift.
#[inline(always)]
pub fn iq1_s(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let rest = block.word(34 + 2 * part);
    let mut fields = GridBlock::new(&block, [rest >> 12 & 7; 2]);
    for run in 0..4 {
        fields.indices[run] = block.byte(2 + 4 * part + run) | (rest >> (3 * run) & 7) << 8;
        fields.signs[run] = rest >> 15;
    }
    fields
}

/// An IQ1_M block has 32 low bytes of indices, a nibble with the top bits and shift of each, and
/// four words that each hold four factors and a quarter of the scale.
#[inline(always)]
pub fn iq1_m(block: Stored<impl Fn(usize) -> u16>, part: usize) -> GridBlock {
    let scale = (0..4).fold(0, |bits, at| bits | block.word(48 + 2 * at) >> 12 << (4 * at));
    let factors = block.word(48 + part / 2 * 2) >> (part % 2 * 6);
    let factors = [factors & 7, factors >> 3 & 7];
    let scale = f16::from_bits(scale);
    let mut fields = GridBlock { indices: [0; 8], signs: [0; 4], factors, scale };
    for run in 0..4 {
        let rest = block.nibble(32, 4 * part + run);
        fields.indices[run] = block.byte(4 * part + run) | (rest & 7) << 8;
        fields.signs[run] = rest >> 3;
    }
    fields
}
