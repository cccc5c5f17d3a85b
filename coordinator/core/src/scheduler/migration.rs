//! Moves a scheduler's KV to another plan's stages, when a node is paused.
//!
//! 1. The scheduler drains: it issues no more spans, and waits for the steps in flight.
//! 2. It exports every block that is worth keeping under its content key. The stages copy nothing for
//!    this; each only notes which block has which key.
//! 3. The new plan's stages load. They keep the pools of the layers that they already had.
//! 4. The scheduler imports the same blocks. Each stage fetches, from the donors, the layers in which
//!    a block does not hold its key.
//!
//! No span is issued until every import has succeeded. If one fails, the scheduler forgets all KV and
//! its sequences recompute theirs.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_cache::{BlockKey, BlockRef};
use covey_proto::{
    NodeId,
    peer::{CacheOps, KeyedBlock},
};

/// An export costs a stage almost nothing, so only the size of the message bounds a step's.
const EXPORTS_PER_STEP: usize = 4096;

/// A stage fetches all of a step's imports before it passes the step on. Small steps let the stages
/// fetch side by side, and show the coordinator that a long migration has not stalled.
const IMPORTS_PER_STEP: usize = 16;

const MAX_STEPS_IN_FLIGHT: usize = 4;

/// The blocks of a migration, and how many of them have been put into steps.
pub(super) struct Transfer {
    blocks: Vec<KeyedBlock>,
    issued: usize,
}

/// Where a scheduler stands in a migration.
#[derive(Default)]
pub(super) enum Migration {
    /// There is none, and the scheduler issues spans.
    #[default]
    None,
    /// The steps in flight have yet to end.
    Draining,
    Exporting(Transfer),
    Importing {
        transfer: Transfer,
        donors: Vec<NodeId>,
    },
}

impl Transfer {
    pub fn new(keys: BTreeMap<BlockRef, BlockKey>) -> Self {
        let keyed = |(BlockRef { group, block }, BlockKey(key))| KeyedBlock {
            group,
            block,
            key: Bytes::copy_from_slice(&key),
        };
        Self { blocks: keys.into_iter().map(keyed).collect(), issued: 0 }
    }

    pub fn is_issued(&self) -> bool {
        self.issued == self.blocks.len()
    }

    fn next_blocks(&mut self, count: usize) -> Option<Vec<KeyedBlock>> {
        let blocks = self.blocks[self.issued..].chunks(count).next()?.to_vec();
        self.issued += blocks.len();
        Some(blocks)
    }
}

impl Migration {
    /// The cache operations of the next step, if one is due.
    pub fn poll_ops(&mut self, steps_in_flight: usize) -> Option<CacheOps> {
        if steps_in_flight >= MAX_STEPS_IN_FLIGHT {
            return None;
        }
        match self {
            Self::None | Self::Draining => None,
            Self::Exporting(transfer) => {
                let exports = transfer.next_blocks(EXPORTS_PER_STEP)?;
                Some(CacheOps { exports, ..CacheOps::default() })
            }
            Self::Importing { transfer, donors } => {
                let imports = transfer.next_blocks(IMPORTS_PER_STEP)?;
                Some(CacheOps { imports, sources: donors.clone(), ..CacheOps::default() })
            }
        }
    }

    /// Goes on to import what has been exported. Returns `false`, and ends the migration, if the
    /// exports were not complete.
    pub fn start_imports(&mut self, donors: Vec<NodeId>) -> bool {
        match std::mem::take(self) {
            Self::Exporting(exported) if exported.is_issued() => {
                *self = Self::Importing { transfer: Transfer { issued: 0, ..exported }, donors };
                true
            }
            _ => false,
        }
    }

    /// Issues no more imports. Those in flight must still end before a span may follow.
    pub fn abandon_imports(&mut self) {
        if let Self::Importing { transfer, .. } = self {
            transfer.blocks.truncate(transfer.issued);
        }
    }
}
