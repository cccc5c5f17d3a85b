//! Names what one node asks of another's exported blocks.

use std::ops::Range;

use covey_cache::BlockKey;

/// Some KV heads of some blocks, in one layer.
#[derive(Clone, Debug)]
pub struct BlockQuery {
    /// The layer's index in the model.
    pub layer: usize,
    /// The heads, numbered in the whole layer. An answer begins with the first, and may stop short.
    pub heads: Range<usize>,
    /// The blocks' content keys.
    pub keys: Vec<BlockKey>,
}

impl BlockQuery {
    /// The heads with which a holder of `held` answers, if it can answer.
    pub(super) fn heads_among(&self, held: Range<usize>) -> Option<Range<usize>> {
        let heads = self.heads.start..self.heads.end.min(held.end);
        (held.contains(&heads.start) && !heads.is_empty()).then_some(heads)
    }
}
