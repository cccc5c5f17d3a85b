//! The group in which a sequence holds one slot of recurrent state.
//!
//! A state cannot be rewound, so a sequence can resume only where a snapshot of it was kept. A
//! snapshot costs no step of its own: the slot is attached to a page and never written again, and the
//! sequence's next span reads it and writes another slot.

use std::collections::BTreeMap;

use covey_cache::{MAX_UNDOABLE, PAGE_TOKENS};
use covey_proto::peer::{BlockTable, SlotTable, block_table::Table};

use super::{
    block_pool::{BlockId, Priority},
    group::{AttachedPool, GroupManager, HeldBlock, HolderId, Progress},
};

/// Manages the group of recurrent slots.
pub struct SlotManager {
    pool: AttachedPool,
    slots: BTreeMap<HolderId, SequenceSlot>,
}

/// Where one sequence's recurrent state is.
struct SequenceSlot {
    slot: BlockId,
    /// How many tokens the state has absorbed. The slot only logs the inputs of later ones, since
    /// they may yet be undone.
    absorbed: usize,
    /// The snapshot that the step being built reads. It stays held until that step is complete.
    source: Option<BlockId>,
}

impl SlotManager {
    pub fn new(slots: u32) -> Self {
        Self { pool: AttachedPool::new(slots, usize::MAX), slots: BTreeMap::new() }
    }

    fn snapshot_after(&self, prefix: &[BlockId]) -> Option<BlockId> {
        self.pool.attached_to(*prefix.last()?)
    }
}

impl GroupManager for SlotManager {
    fn pool(&self) -> &AttachedPool {
        &self.pool
    }

    fn pool_mut(&mut self) -> &mut AttachedPool {
        &mut self.pool
    }

    fn can_resume(&self, prefix: &[BlockId]) -> bool {
        self.snapshot_after(prefix).is_some()
    }

    fn resume(&mut self, holder: HolderId, prefix: &[BlockId]) {
        let Some(slot) = self.snapshot_after(prefix) else { return };
        self.pool.blocks.retain(slot);
        self.release(holder);
        let absorbed = prefix.len() * PAGE_TOKENS;
        self.slots.insert(holder, SequenceSlot { slot, absorbed, source: None });
    }

    /// A span ends at the next checkpoint, so that the state there can become a snapshot.
    fn span_limit(&self, Progress { len, checkpoints, .. }: Progress) -> usize {
        let ahead = checkpoints.lengths().into_iter().filter(|&checkpoint| checkpoint > len);
        ahead.min().map_or(usize::MAX, |checkpoint| checkpoint - len)
    }

    fn table(&mut self, holder: HolderId, start: usize, progress: Progress) -> BlockTable {
        let Progress { len: end, committed, .. } = progress;
        let own = self.slots.entry(holder).or_insert_with(|| SequenceSlot {
            slot: self.pool.allocate(),
            absorbed: 0,
            source: None,
        });
        let from = own.slot;
        if self.pool.is_attached(from) {
            own.source = Some(from);
            own.slot = self.pool.allocate();
        }
        let replayed = start - own.absorbed;
        // A state that lags anyway stops at a page's edge, where it can become a snapshot.
        let edge = (own.absorbed / PAGE_TOKENS + 1) * PAGE_TOKENS;
        let can_stop = committed < end && edge < committed && end - edge <= MAX_UNDOABLE;
        own.absorbed = if can_stop { edge } else { committed };
        let slots = SlotTable {
            from: from.0,
            to: own.slot.0,
            replayed: replayed as u32,
            undoable: (end - own.absorbed) as u32,
        };
        BlockTable { table: Some(Table::Slots(slots)) }
    }

    fn commit(&mut self, holder: HolderId, cached: &[BlockId], progress: Progress) {
        let Some(own) = self.slots.get_mut(&holder) else { return };
        if let Some(source) = own.source.take() {
            self.pool.blocks.release(source);
        }
        if let Some(&page) = cached.last()
            && own.absorbed == cached.len() * PAGE_TOKENS
        {
            let is_wanted = progress.checkpoints.lengths().contains(&own.absorbed);
            let priority = if is_wanted { Priority::High } else { Priority::Low };
            self.pool.attach(own.slot, page, priority);
        }
    }

    fn release(&mut self, holder: HolderId) {
        if let Some(own) = self.slots.remove(&holder) {
            self.pool.blocks.release(own.slot);
        }
    }

    fn held(&self, holder: HolderId, len: usize) -> Vec<HeldBlock> {
        let held = |own: &SequenceSlot| HeldBlock {
            block: own.slot,
            prefix_len: len,
            lag: (len - own.absorbed) as u32,
        };
        self.slots.get(&holder).map(held).into_iter().collect()
    }
}
