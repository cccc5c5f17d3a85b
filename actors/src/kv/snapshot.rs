//! Exported blocks that have been copied out of a pool. There is no I/O here.
//!
//! When a tensor group loses a rank, the others' shares move. A survivor then needs a pool of another
//! shape, while its neighbours still need heads that only its old pool has.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use bytes::Bytes;
use covey_cache::{BlockKey, BlockRef};
use covey_device::ModelRunner;

use super::query::BlockQuery;
use crate::budget::{Budget, Revocable};

/// What some layers of a pool held of its exported blocks. No plan counts its memory, so it gives way to
/// any shard that needs that, and the imports then fail.
pub(super) struct Snapshot(Revocable<BTreeMap<usize, LayerSnapshot>>);

struct LayerSnapshot {
    heads: Range<usize>,
    /// Each block has those heads one after another, in equal parts.
    blocks: HashMap<BlockKey, Bytes>,
}

impl Snapshot {
    /// Copies what `layers` hold of the exported blocks, if `budget` has the memory free.
    pub fn take(
        runner: &dyn ModelRunner,
        layers: &[usize],
        exported: &HashMap<BlockKey, BlockRef>,
        budget: &Budget,
    ) -> Option<Self> {
        let block_bytes = |layer, block: BlockRef| {
            runner.state_heads(layer).len() * runner.head_bytes(layer, block.group)
        };
        let layer_bytes =
            |&layer| exported.values().map(|&block| block_bytes(layer, block) as u64).sum::<u64>();
        let total_bytes = layers.iter().map(layer_bytes).sum();
        let memory = budget.reserve_up_to(total_bytes);
        if memory.bytes() < total_bytes {
            tracing::warn!("there is no memory to carry the KV over, so it is computed again");
            return None;
        }
        let copy_layer = |&layer| {
            let heads = runner.state_heads(layer);
            let copy_block = |(&key, &block)| {
                let mut bytes = Vec::with_capacity(block_bytes(layer, block));
                // A layer has no state in some groups, and nobody asks it for their blocks.
                runner.read_heads(layer, block, heads.clone(), &mut bytes).ok()?;
                Some((key, bytes.into()))
            };
            let blocks = exported.iter().filter_map(copy_block).collect();
            (layer, LayerSnapshot { heads, blocks })
        };
        Some(Self(Revocable::new(layers.iter().map(copy_layer).collect(), memory)))
    }

    /// Answers a query for one of its keys.
    pub fn read(&self, query: &BlockQuery, key: BlockKey) -> Option<Bytes> {
        self.0.read(|layers| layers.get(&query.layer)?.read(query, key))
    }
}

impl LayerSnapshot {
    fn read(&self, query: &BlockQuery, key: BlockKey) -> Option<Bytes> {
        let Self { heads: held, blocks } = self;
        let heads = query.heads_among(held.clone())?;
        let block = blocks.get(&key)?;
        let offset = |head| (head - held.start) * (block.len() / held.len());
        Some(block.slice(offset(heads.start)..offset(heads.end)))
    }
}
