//! Packed KV pages, which are read one code at a time.

use half::f16;

use crate::arithmetic::{Factors, Side, pack_block};
use crate::{PAGE_TOKENS, PackedShape};

/// One layer's pool of packed pages. A page is empty until it is written.
#[derive(Debug)]
pub struct PackedPages {
    pub(super) shape: PackedShape,
    pub(super) pages: Vec<Vec<u8>>,
}

/// One sequence's page table in a pool of packed pages.
#[derive(Clone, Copy)]
pub(super) struct PackedTable<'a> {
    pub pool: &'a PackedPages,
    pub pages: &'a [u32],
}

impl PackedPages {
    /// Packs a page. `element(is_key, token, column)` gives one of its keys' or values' elements.
    pub(super) fn pack(&mut self, page: u32, element: impl Fn(bool, usize, usize) -> f32) {
        let PackedShape { heads, keys, values } = self.shape;
        let bytes = &mut self.pages[page as usize];
        bytes.clear();
        for (head, side) in (0..heads).flat_map(|head| [(head, keys), (head, values)]) {
            for first in (head * side.size..(head + 1) * side.size).step_by(side.block_channels) {
                let rows = side.rows();
                let lanes = side.lanes();
                let at = |index: usize| match (side.is_keys, index / lanes, index % lanes) {
                    (true, channel, token) | (false, token, channel) => {
                        element(side.is_keys, token, first + channel)
                    }
                };
                let mut matrix: Vec<_> = (0..rows * lanes).map(at).collect();
                let mut block = vec![0; side.block_bytes()];
                pack_block(side, &mut matrix, &mut vec![0.0; rows * lanes], &mut block);
                bytes.extend(block);
            }
        }
    }

    /// Returns a query's product with each key of a page.
    pub(super) fn score(&self, page: u32, head: usize, query: &[f32]) -> Vec<f32> {
        let side = self.shape.keys;
        let mut scores = vec![0.0; PAGE_TOKENS];
        let blocks = self.head(page, head).chunks(side.block_bytes());
        for (query, block) in query.chunks(side.block_channels).zip(blocks) {
            multiply(side, block, query, &mut scores);
        }
        scores
    }

    /// Returns the sum of a page's values, given a weight for each token.
    pub(super) fn sum_values(&self, page: u32, head: usize, weights: &[f32]) -> Vec<f32> {
        let PackedShape { keys, values: side, .. } = self.shape;
        let bytes = &self.head(page, head)[keys.bytes()..];
        let mut totals = vec![0.0; side.size];
        for (totals, block) in
            totals.chunks_mut(side.block_channels).zip(bytes.chunks(side.block_bytes()))
        {
            multiply(side, block, weights, totals);
        }
        totals
    }

    fn head(&self, page: u32, head: usize) -> &[u8] {
        &self.pages[page as usize][head * self.shape.head_bytes()..]
    }
}

/// Adds a block's product with a vector to `results`.
fn multiply(side: Side, block: &[u8], vector: &[f32], results: &mut [f32]) {
    let mut factors = Factors::default();
    let mut folded = [0.0; PAGE_TOKENS];
    side.read_factors(block, &mut factors, |bytes, values| {
        for (value, &half) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = f16::from_le_bytes(half).into();
        }
    });
    let bias = factors.fold(vector, &mut folded);
    for (lane, result) in results.iter_mut().enumerate() {
        let add = |sum, row| side.code(block, row, lane).mul_add(folded[row], sum);
        let sum = (0..vector.len()).fold(0.0, add);
        *result = (sum + bias).mul_add(factors.scales[lane], *result);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arithmetic::hadamard;
    use crate::{Codec, KvFloat, KvShape};

    /// Returns noise in which some tokens and some channels are larger than the rest.
    fn element(_: bool, token: usize, channel: usize) -> f32 {
        let noise = libm::sinf((token * 193 + channel * channel * 7 + token * channel) as f32);
        f16::from_f32(noise * (1 + token % 5) as f32 * (1 + channel % 3) as f32).into()
    }

    /// Returns the root mean square error of the keys and values, relative to their magnitude.
    fn error(codec: Codec, size: usize) -> f32 {
        let key_size = size;
        let value_size = size;
        let exact =
            KvShape { ty: KvFloat::F16, heads: 1, key_size, value_size, values_in_keys: false };
        let shape = PackedShape::new(exact, [codec; 2]).unwrap();
        let mut pages = PackedPages { shape, pages: vec![Vec::new()] };
        pages.pack(0, element);
        assert_eq!(pages.pages[0].len() as u64, shape.page_bytes());
        let unit = |at, len| (0..len).map(|index| f32::from(index == at)).collect::<Vec<_>>();
        let keys = (0..size).step_by(9).flat_map(|channel| {
            let scores = pages.score(0, 0, &unit(channel, size));
            (0..).map(move |token| element(true, token, channel)).zip(scores)
        });
        let values = (0..PAGE_TOKENS).step_by(9).flat_map(|token| {
            let totals = pages.sum_values(0, 0, &unit(token, PAGE_TOKENS));
            (0..).map(move |channel| element(false, token, channel)).zip(totals)
        });
        let add = |(errors, all), (a, b): (f32, f32)| (errors + (a - b) * (a - b), all + a * a);
        let (errors, all) = keys.chain(values).fold((0.0f32, 0.0), add);
        (errors / all).sqrt()
    }

    #[test]
    fn each_bit_about_halves_the_error_and_balancing_beats_plain_blocks() {
        for size in [32, 96, 256] {
            assert_eq!(error(Codec::F16, size), 0.0);
            for bits in [2, 3, 4, 5, 6, 8] {
                let steps = error(Codec::Kvarn(bits), size) * ((1 << bits) - 1) as f32;
                assert!((0.5..1.1).contains(&steps), "{bits} bits at {size}: {steps}");
            }
            assert!(error(Codec::Q8_0, size) < 0.006 && error(Codec::Q4_0, size) < 0.1);
            assert!(error(Codec::Kvarn(4), size) < error(Codec::Q4_0, size));
        }
    }

    #[test]
    fn the_rotation_spreads_a_spike_and_undoes_itself() {
        for size in [32, 64, 128] {
            let mut values = vec![0.0; size];
            values[5] = 3.0;
            hadamard(size, &mut values);
            assert!(
                values.iter().all(|value| (value.abs() * (size as f32).sqrt() - 3.0).abs() < 1e-5)
            );
            hadamard(size, &mut values);
            let errors =
                values.iter().enumerate().map(|(at, value)| value - 3.0 * f32::from(at == 5));
            assert!(errors.map(f32::abs).all(|error| error < 1e-5));
        }
    }
}
