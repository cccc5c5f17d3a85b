//! A toy model, with hashing in place of arithmetic.
//!
//! A row's hidden state is one word. Its KV in each head of a layer is a hash of that word and of the KV
//! before it, and some layers also hash it through the experts that it chooses. Each layer, and the LM
//! head, adds up a term for each query head, which is what ranks divide and gather. One stale, missing
//! or misplaced value therefore changes the rest of an answer.

use std::ops::Range;

use covey_formats::{FormatError, Header, TensorInfo, TensorSource};
use covey_model::Units;

pub const LAYERS: usize = 8;
pub const VOCABULARY: u32 = 1000;

/// The layers that have routed experts, how many each has, and how many of them a row chooses.
pub const EXPERT_LAYERS: [usize; 2] = [2, 7];
pub const LAYER_EXPERTS: u32 = 8;
pub const TOP_K: usize = 2;
pub const EXPERTS: usize = EXPERT_LAYERS.len() * LAYER_EXPERTS as usize;

/// Answers use few tokens, so that they repeat themselves and are drafted.
const ANSWER_TOKENS: u32 = 4;

pub const KV_HEADS: usize = 2;

/// The query heads, of which each few share a KV head.
pub const QUERY_HEADS: Units = Units { count: 6, group: 3 };

/// One token's KV in each head of one layer.
pub type Kv = [u32; KV_HEADS];

/// What one node in peace would answer.
pub fn answer(prompt: &[u32], length: u32) -> Vec<u32> {
    let all_heads = 0..QUERY_HEADS.count as usize;
    let mut kv: [Kv; LAYERS] = std::array::from_fn(first_kv);
    let mut next_token = |token: u32| {
        let mut hidden = token;
        for (layer, kv) in kv.iter_mut().enumerate() {
            *kv = kv.map(|kv| hash(kv, hidden));
            hidden = hash(hidden, sum_heads(kv, all_heads.clone()));
            if let Some(experts) = route(layer, hidden) {
                hidden = combine(hidden, experts.map(|expert| hash(hidden, expert)));
            }
        }
        sample(hash(hidden, sum_heads(&[hidden; KV_HEADS], all_heads.clone())))
    };
    let first = prompt.iter().fold(0, |_, &token| next_token(token));
    std::iter::successors(Some(first), |&token| Some(next_token(token)))
        .take(length as usize)
        .collect()
}

/// What a layer has before a sequence's first token.
pub fn first_kv(layer: usize) -> Kv {
    std::array::from_fn(|head| (layer * KV_HEADS + head) as u32)
}

/// Adds up the terms of some query heads, each of which reads only its own KV head.
pub fn sum_heads(kv: &Kv, heads: Range<usize>) -> u32 {
    let term = |head: usize| {
        hash(kv[head / QUERY_HEADS.group as usize], head as u32).rotate_left(head as u32)
    };
    heads.map(term).fold(0, u32::wrapping_add)
}

pub fn hash(state: u32, value: u32) -> u32 {
    (state.rotate_left(13) ^ value).wrapping_add(1).wrapping_mul(0x9E37_79B1)
}

/// The distinct experts that a row chooses, if the layer has any.
pub fn route(layer: usize, hidden: u32) -> Option<[u32; TOP_K]> {
    let first = EXPERT_LAYERS.iter().position(|&other| other == layer)? as u32 * LAYER_EXPERTS;
    Some(std::array::from_fn(|rank| first + ((hidden >> 16) + 3 * rank as u32) % LAYER_EXPERTS))
}

pub fn combine(hidden: u32, results: impl IntoIterator<Item = u32>) -> u32 {
    results.into_iter().fold(hidden, hash)
}

pub fn sample(hidden: u32) -> u32 {
    (hidden >> 16) % ANSWER_TOKENS
}

/// The toy model's file, which has no tensors.
#[derive(Default)]
pub struct NoWeights(Header);

impl TensorSource for NoWeights {
    fn header(&self) -> &Header {
        &self.0
    }

    fn read(&self, _: &TensorInfo, _: u64, _: &mut [u8]) -> Result<(), FormatError> {
        Err(std::io::Error::from(std::io::ErrorKind::NotFound).into())
    }
}
