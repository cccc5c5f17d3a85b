//! Paged attention, a query and a tile at a time.

use half::f16;

use super::packed::PackedTable;
use crate::arithmetic::{LANES, OnlineSoftmax, dot_float, exp, soft_cap, sum_lanes};
use crate::{Attention, KvFloat, KvShape, PAGE_TOKENS, packed_from};

/// One token's keys and values for all heads, rounded to the cache's type but held as f32.
#[derive(Clone, Debug, Default)]
struct Token {
    keys: Vec<f32>,
    values: Vec<f32>,
}

/// One layer's pool of KV pages. A page is empty until it is written.
#[derive(Debug)]
pub struct Pages {
    shape: KvShape,
    pages: Vec<Vec<Token>>,
}

impl Pages {
    pub(super) fn new(shape: KvShape, pages: usize) -> Self {
        Self { shape, pages: vec![Vec::new(); pages] }
    }

    pub(super) fn copy(&mut self, from: u32, to: u32) {
        self.pages[to as usize] = self.pages[from as usize].clone();
    }

    pub(super) fn store(&mut self, pages: &[u32], position: usize, keys: &[f32], values: &[f32]) {
        let KvShape { ty, heads, key_size, value_size, values_in_keys } = self.shape;
        let in_keys =
            || keys.chunks(key_size).flat_map(|head| &head[..value_size]).copied().collect();
        let values: Vec<f32> = if values_in_keys { in_keys() } else { values.to_vec() };
        assert_eq!((keys.len(), values.len()), (heads * key_size, heads * value_size));
        let round = |&value: &f32| match ty {
            KvFloat::F16 => f16::from_f32(value).to_f32(),
            KvFloat::F32 => value,
        };
        let page = &mut self.pages[pages[position / PAGE_TOKENS] as usize];
        page.resize_with(PAGE_TOKENS, Token::default);
        page[position % PAGE_TOKENS] = Token {
            keys: keys.iter().map(round).collect(),
            values: values.iter().map(round).collect(),
        };
    }

    pub(super) fn read(&self, page: u32, bytes: &mut Vec<u8>) {
        let shape = self.shape;
        let start = bytes.len();
        let token_len = shape.heads * shape.head_elements();
        for Token { keys, values } in &self.pages[page as usize] {
            let padded = keys.iter().chain(values).chain(std::iter::repeat(&0.0));
            for &value in padded.take(token_len) {
                match shape.ty {
                    KvFloat::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
                    KvFloat::F32 => bytes.extend(value.to_le_bytes()),
                }
            }
        }
        bytes.resize(start + shape.page_bytes() as usize, 0);
    }

    pub(super) fn write(&mut self, page: u32, bytes: &[u8]) {
        let all: Vec<_> = match self.shape.ty {
            KvFloat::F16 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&element| f16::from_le_bytes(element).into())
                .collect(),
            KvFloat::F32 => {
                bytes.as_chunks().0.iter().map(|&element| f32::from_le_bytes(element)).collect()
            }
        };
        for (position, token) in all.chunks(all.len() / PAGE_TOKENS).enumerate() {
            let (keys, values) = token.split_at(self.shape.heads * self.shape.key_size);
            self.store(&[page], position, keys, values);
        }
    }

    pub(super) fn element(&self, page: u32, is_key: bool, token: usize, place: usize) -> f32 {
        let Token { keys, values } = &self.pages[page as usize][token];
        if is_key { keys[place] } else { values[place] }
    }

    /// Computes the output of every head for the token at `position`.
    pub(super) fn attend(
        &self,
        attention: Attention,
        pages: &[u32],
        packed: Option<PackedTable<'_>>,
        position: usize,
        queries: &[f32],
        sinks: Option<&[f32]>,
    ) -> Vec<f32> {
        assert_eq!(queries.len(), attention.heads * self.shape.key_size);
        let mut output = Vec::new();
        for (head, query) in queries.chunks(self.shape.key_size).enumerate() {
            let kv_head = head / (attention.heads / self.shape.heads);
            let visible = attention.visible(position);
            let tile = |index: usize| {
                let start = index * PAGE_TOKENS;
                let seen =
                    visible.start.saturating_sub(start)..PAGE_TOKENS.min(visible.end - start);
                if let Some(PackedTable { pool: kv, pages }) = packed
                    && position >= packed_from(index)
                {
                    let products = kv.score(pages[index], kv_head, query);
                    let (softmax, weights) =
                        weights(attention, seen.start, &products[seen.clone()]);
                    let weights = [vec![0.0; seen.start], weights].concat();
                    return (softmax, kv.sum_values(pages[index], kv_head, &weights));
                }
                let tokens = &self.pages[pages[index] as usize][seen.clone()];
                self.attend_tile(seen.start, tokens, kv_head, query, attention)
            };
            let first = visible.start / PAGE_TOKENS;
            let (mut softmax, mut totals) = tile(first);
            for (tile_softmax, values) in (first + 1..=position / PAGE_TOKENS).map(tile) {
                let rescale = softmax.merge(tile_softmax);
                for (total, value) in totals.iter_mut().zip(values) {
                    *total = rescale.apply(*total, value);
                }
            }
            softmax.normalise(sinks.map(|sinks| sinks[head]), &mut totals);
            output.extend(totals);
        }
        output
    }

    /// Attends to the tokens of one tile. A score sums over the head's elements in order, and a
    /// weighted value sums over the tokens in order, so a SIMD kernel can put tokens in its lanes
    /// for the first sum and elements for the second.
    fn attend_tile(
        &self,
        first: usize,
        tokens: &[Token],
        head: usize,
        query: &[f32],
        attention: Attention,
    ) -> (OnlineSoftmax, Vec<f32>) {
        let KvShape { key_size, value_size, .. } = self.shape;
        let product = |token: &Token| dot_float(&token.keys[head * key_size..], query);
        let products: Vec<f32> = tokens.iter().map(product).collect();
        let (softmax, weights) = weights(attention, first, &products);
        let mut totals = vec![0.0; value_size];
        for (token, weight) in tokens.iter().zip(weights) {
            for (total, value) in totals.iter_mut().zip(&token.values[head * value_size..]) {
                *total = value.mul_add(weight, *total);
            }
        }
        (softmax, totals)
    }
}

/// Computes the unnormalised softmax weights of a tile's tokens from `first` on, given the products
/// of their keys with a query.
fn weights(attention: Attention, first: usize, products: &[f32]) -> (OnlineSoftmax, Vec<f32>) {
    let scores = products.iter().map(|product| product * attention.scale);
    let scores = scores.map(|score| attention.soft_cap.map_or(score, |cap| soft_cap(cap, score)));
    let max = scores.clone().fold(f32::NEG_INFINITY, f32::max);
    let weights: Vec<_> = scores.map(|score| exp(score - max)).collect();
    let mut sums = [0.0; LANES];
    for (token, weight) in (first..).zip(&weights) {
        sums[token % LANES] += weight;
    }
    (OnlineSoftmax { max, sum: sum_lanes(sums) }, weights)
}
