//! Which blocks of one pool are known to hold which content keys. There is no I/O here.
//!
//! A block is exported by reference: the table names it, and forgets it as soon as a step writes over
//! it. A drained node can therefore offer its whole pool without a byte of extra memory.

use std::{collections::HashMap, ops::Range};

use covey_cache::{BlockKey, BlockRef, CacheLayout};
use covey_device::ModelRunner;
use covey_model::Rank;

use super::snapshot::Snapshot;
use crate::budget::Budget;

/// The content keys of one stage's blocks. The table goes with the stage's KV from plan to plan.
pub struct ExportTable {
    layout: CacheLayout,
    /// The rank whose heads the pool holds.
    rank: Rank,
    /// What the last plan's pool had exported, and this one could not keep in place.
    pub(super) snapshot: Option<Snapshot>,
    /// The layers that started empty under the present plan.
    new_layers: Vec<usize>,
    blocks: HashMap<BlockRef, Entry>,
    /// A block for each key that some block holds in every layer.
    by_key: HashMap<BlockKey, BlockRef>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    key: BlockKey,
    /// Whether the block holds the key in `new_layers` too.
    is_complete: bool,
}

/// The layers in which a block does not hold a key.
#[derive(Debug, PartialEq)]
pub(super) enum Missing<'a> {
    Layers(&'a [usize]),
    AllLayers,
}

impl ExportTable {
    /// The table of a pool that has just been opened. `new_layers` started empty, and the others were
    /// kept from the pool whose table was `previous`.
    pub fn new(
        layout: CacheLayout,
        rank: Rank,
        new_layers: Vec<usize>,
        previous: Option<Self>,
    ) -> Self {
        let (mut blocks, snapshot) =
            previous.map(|table| (table.blocks, table.snapshot)).unwrap_or_default();
        blocks.retain(|&block, entry| entry.is_complete && layout.contains(block));
        let mut by_key = HashMap::new();
        for (&block, entry) in &mut blocks {
            entry.is_complete = new_layers.is_empty();
            if entry.is_complete {
                by_key.insert(entry.key, block);
            }
        }
        Self { layout, rank, snapshot, new_layers, blocks, by_key }
    }

    /// Copies out of the runner's pool the exported blocks that its next pool will not keep in place,
    /// since other ranks and this one are about to import them. That pool is for `next_rank` of
    /// `kept_layers`. If `budget` cannot pay for the copy, those imports fail and the
    /// KV is computed again.
    pub(crate) fn take_snapshot(
        &mut self,
        runner: &dyn ModelRunner,
        next_rank: &Rank,
        kept_layers: Range<usize>,
        budget: &Budget,
    ) {
        let mut layers = runner.cache_layers();
        layers.retain(|layer| *next_rank != self.rank || !kept_layers.contains(layer));
        self.snapshot = Snapshot::take(runner, &layers, &self.by_key, budget);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub(super) fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    /// A block that holds `key` in every layer.
    pub(super) fn find(&self, key: BlockKey) -> Option<BlockRef> {
        self.by_key.get(&key).copied()
    }

    pub(super) fn missing(&self, block: BlockRef, key: BlockKey) -> Missing<'_> {
        match self.blocks.get(&block) {
            Some(entry) if entry.key == key && entry.is_complete => Missing::Layers(&[]),
            Some(entry) if entry.key == key => Missing::Layers(&self.new_layers),
            _ => Missing::AllLayers,
        }
    }

    /// Records that a block of the layout holds `key` in every layer.
    pub(super) fn insert(&mut self, block: BlockRef, key: BlockKey) {
        self.remove(block);
        self.blocks.insert(block, Entry { key, is_complete: true });
        self.by_key.insert(key, block);
    }

    /// Forgets a block that is about to be written.
    pub(super) fn remove(&mut self, block: BlockRef) {
        if let Some(Entry { key, .. }) = self.blocks.remove(&block)
            && self.find(key) == Some(block)
        {
            self.by_key.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_lasts_until_its_block_is_written_and_only_in_the_layers_that_were_kept() {
        let layout = CacheLayout::simple(4);
        let [first, second] = [0, 1].map(|block| BlockRef { group: 0, block });
        let [one, two] = [1, 2].map(|byte| BlockKey([byte; 32]));
        let mut table = ExportTable::new(layout.clone(), Rank::default(), vec![0], None);
        table.insert(first, one);
        table.insert(second, two);
        table.remove(second);
        assert_eq!([one, two].map(|key| table.find(key)), [Some(first), None]);

        let table = ExportTable::new(layout.clone(), Rank::default(), Vec::new(), Some(table));
        assert_eq!(table.missing(first, one), Missing::Layers(&[]));
        let table = ExportTable::new(layout.clone(), Rank::default(), vec![1], Some(table));
        assert_eq!(table.find(one), None);
        assert_eq!(table.missing(first, one), Missing::Layers(&[1]));
        assert_eq!(table.missing(first, two), Missing::AllLayers);
        // Layer 1 was never filled, so under the next plan nothing is known of the block.
        let table = ExportTable::new(layout, Rank::default(), vec![2], Some(table));
        assert_eq!(table.missing(first, one), Missing::AllLayers);
    }
}
