//! The allocator of every cache group.
//!
//! A block is in one of four states. It is *untouched* until it is first allocated, and takes no
//! memory on the stages until then. It is *held* while its reference count is above zero. After that
//! it is *idle* if the prefix cache still has a use for its contents, and *free* if not.

use std::collections::BTreeMap;

/// A block's id within its cache group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockId(pub u32);

/// How much a cached block is worth keeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Low,
    High,
}

/// Which idle block gives way when no block is free.
#[derive(Clone, Copy)]
pub struct EvictionPolicy {
    /// While more blocks of low priority than this are idle, the oldest is evicted before an
    /// untouched block is taken. That keeps the stages' memory flat under a run of short requests.
    pub evict_before_grow: usize,
    /// The order of eviction once every block has been touched.
    pub when_full: EvictionOrder,
}

#[derive(Clone, Copy)]
pub enum EvictionOrder {
    LeastRecentlyUsed,
    /// The least recently used block of low priority, and only then those of high priority.
    LowPriorityFirst,
}

/// A block that its caller now holds.
pub struct Allocation {
    pub block: BlockId,
    /// Whether the block was evicted for this, so that the caller must drop it from its index.
    pub was_cached: bool,
}

#[derive(Default)]
struct Block {
    ref_count: u32,
    /// It is present while the prefix cache has the block.
    cached: Option<Priority>,
    /// The block's key in its idle queue, while it is idle.
    idle_since: u64,
}

/// Reference-counted blocks, with the cached ones evicted by age.
pub struct BlockPool {
    capacity: usize,
    policy: EvictionPolicy,
    /// The blocks that have been touched. Ids are given out in order.
    blocks: Vec<Block>,
    free: Vec<BlockId>,
    /// The idle blocks of each priority, least recently used first.
    idle_low: BTreeMap<u64, BlockId>,
    idle_high: BTreeMap<u64, BlockId>,
    /// Counts the times that a block has become idle.
    clock: u64,
}

impl BlockPool {
    pub fn new(capacity: u32, policy: EvictionPolicy) -> Self {
        Self {
            capacity: capacity as usize,
            policy,
            blocks: Vec::new(),
            free: Vec::new(),
            idle_low: BTreeMap::new(),
            idle_high: BTreeMap::new(),
            clock: 0,
        }
    }

    /// How many blocks have ever been allocated.
    pub fn touched(&self) -> u32 {
        self.blocks.len() as u32
    }

    /// How many blocks nobody holds.
    pub fn available(&self) -> usize {
        let untouched = self.capacity - self.blocks.len();
        untouched + self.free.len() + self.idle_low.len() + self.idle_high.len()
    }

    pub fn ref_count(&self, id: BlockId) -> u32 {
        self.blocks[id.0 as usize].ref_count
    }

    /// The block's priority, if the prefix cache has it.
    pub fn priority(&self, id: BlockId) -> Option<Priority> {
        self.blocks.get(id.0 as usize)?.cached
    }

    /// Takes a block that nobody holds, unless there is none.
    pub fn allocate(&mut self) -> Option<Allocation> {
        let was_cached = self.free.is_empty() && !self.should_grow();
        if was_cached {
            self.uncache(self.next_victim()?);
        }
        let block = self.free.pop().unwrap_or_else(|| {
            self.blocks.push(Block::default());
            BlockId(self.touched() - 1)
        });
        self.retain(block);
        Some(Allocation { block, was_cached })
    }

    /// Adds a reference to a block that is held or idle.
    pub fn retain(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.0 as usize];
        block.ref_count += 1;
        if let (1, Some(priority)) = (block.ref_count, block.cached) {
            let since = block.idle_since;
            self.idle_queue(priority).remove(&since);
        }
    }

    /// Drops a reference. After the last one, the block is idle if it is cached and free if not.
    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.0 as usize];
        block.ref_count -= 1;
        match (block.ref_count, block.cached) {
            (0, Some(priority)) => {
                self.clock += 1;
                let now = self.clock;
                block.idle_since = now;
                self.idle_queue(priority).insert(now, id);
            }
            (0, None) => self.free.push(id),
            _ => {}
        }
    }

    /// Marks a held or idle block as cached, with at least this priority, and as just used.
    pub fn cache(&mut self, id: BlockId, priority: Priority) {
        self.retain(id);
        let cached = &mut self.blocks[id.0 as usize].cached;
        *cached = Some(priority).max(*cached);
        self.release(id);
    }

    /// Takes a cached block out of the cache. It is free as soon as nobody holds it.
    pub fn uncache(&mut self, id: BlockId) {
        self.retain(id);
        self.blocks[id.0 as usize].cached = None;
        self.release(id);
    }

    /// The idle blocks, least recently used first.
    pub fn idle(&self) -> Vec<BlockId> {
        let by_age: BTreeMap<_, _> = self.idle_low.iter().chain(&self.idle_high).collect();
        by_age.into_values().copied().collect()
    }

    /// Gives a new pool the state that [`touched`](Self::touched) and [`idle`](Self::idle) gave for
    /// one in which no block was held. Returns `None` if no pool of this size has such a state.
    pub fn restore(
        &mut self,
        touched: u32,
        idle: impl Iterator<Item = (BlockId, Priority)>,
    ) -> Option<()> {
        if touched as usize > self.capacity {
            return None;
        }
        self.blocks.resize_with(touched as usize, Block::default);
        for (id, priority) in idle {
            if id.0 >= touched || self.priority(id).is_some() {
                return None;
            }
            self.cache(id, priority);
        }
        self.free = (0..touched).map(BlockId).filter(|&id| self.priority(id).is_none()).collect();
        Some(())
    }

    fn should_grow(&self) -> bool {
        self.blocks.len() < self.capacity && self.idle_low.len() <= self.policy.evict_before_grow
    }

    fn next_victim(&self) -> Option<BlockId> {
        let low = self.idle_low.first_key_value();
        let high = self.idle_high.first_key_value();
        let victim = match self.policy.when_full {
            EvictionOrder::LeastRecentlyUsed
                if self.idle_low.len() <= self.policy.evict_before_grow =>
            {
                low.into_iter().chain(high).min()
            }
            _ => low.or(high),
        };
        victim.map(|(_, &id)| id)
    }

    fn idle_queue(&mut self, priority: Priority) -> &mut BTreeMap<u64, BlockId> {
        match priority {
            Priority::Low => &mut self.idle_low,
            Priority::High => &mut self.idle_high,
        }
    }

    /// Asserts that each block is held exactly as often as it occurs in `held`, and that each other
    /// block is either idle or free.
    #[cfg(test)]
    pub fn assert_conserved(&self, held: impl Iterator<Item = BlockId>) {
        let mut ref_counts = vec![0; self.blocks.len()];
        for id in held {
            ref_counts[id.0 as usize] += 1;
        }
        assert_eq!(ref_counts, self.blocks.iter().map(|block| block.ref_count).collect::<Vec<_>>());
        let idle = self.idle_low.values().chain(self.idle_high.values());
        let mut listed: Vec<_> = self.free.iter().chain(idle).map(|id| id.0).collect();
        listed.sort_unstable();
        let unheld = (0..self.touched()).filter(|&id| ref_counts[id as usize] == 0);
        assert_eq!(listed, unheld.collect::<Vec<_>>());
        assert!(self.blocks.len() <= self.capacity);
    }
}
