//! Moves a scheduler's KV to another plan's stages, when a node is paused.
//!
//! 1. The scheduler drains: it issues no more spans, and waits for the steps in flight.
//! 2. It exports every block that is worth keeping under its content key. The stages copy nothing for
//!    this; each only notes which block has which key.
//! 3. The new plan's stages load. They keep the pools of the layers that they already had, and copy
//!    out the exported blocks of layers or heads that they give up.
//! 4. The scheduler imports the same blocks. Each stage fetches, from the donors, the layers in which
//!    a block does not hold its key.
//! 5. A last step has the stages free those copies.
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

use super::queues::Queues;

/// An export costs a stage almost nothing, so only the size of the message bounds a step's.
const EXPORTS_PER_STEP: usize = 4096;

/// A stage fetches all of a step's imports before it passes the step on. Small steps let the stages
/// fetch side by side, and show the coordinator that a long migration has not stalled.
const IMPORTS_PER_STEP: usize = 16;

/// This many steps keep a few stages busy, and fill no queue on the way.
const MAX_STEPS_IN_FLIGHT: usize = 4;

/// Where a scheduler stands in a migration.
#[derive(Default)]
pub(super) struct Migration {
    /// Whether the KV is to be exported. Imports that are under way end first.
    pub wants_export: bool,
    phase: Phase,
}

#[derive(Default)]
enum Phase {
    /// There is no migration, and the scheduler issues spans.
    #[default]
    Serving,
    /// The steps in flight have yet to end.
    Draining,
    Exporting(Transfer),
    Importing {
        transfer: Transfer,
        donors: Vec<NodeId>,
    },
    /// Every import has ended, and the step that says so has yet to be issued.
    Ending,
}

/// The blocks of a migration, and how many of them have been put into steps.
struct Transfer {
    blocks: Vec<KeyedBlock>,
    issued: usize,
}

impl Transfer {
    fn new(keys: BTreeMap<BlockRef, BlockKey>) -> Self {
        let keyed = |(BlockRef { group, block }, BlockKey(key))| KeyedBlock {
            group,
            block,
            key: Bytes::copy_from_slice(&key),
        };
        Self { blocks: keys.into_iter().map(keyed).collect(), issued: 0 }
    }

    fn is_issued(&self) -> bool {
        self.issued == self.blocks.len()
    }

    fn next_blocks(&mut self, count: usize) -> Option<Vec<KeyedBlock>> {
        let blocks = self.blocks[self.issued..].chunks(count).next()?.to_vec();
        self.issued += blocks.len();
        Some(blocks)
    }
}

impl Migration {
    /// A migration that has nothing to import, and only has the stages free their copies.
    pub fn without_imports() -> Self {
        Self { wants_export: false, phase: Phase::Ending }
    }

    /// Whether the scheduler must issue no spans.
    pub fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Serving)
    }

    /// Whether every export has been put into a step.
    pub fn has_issued_exports(&self) -> bool {
        matches!(&self.phase, Phase::Exporting(transfer) if transfer.is_issued())
    }

    /// The nodes that blocks are imported from, while they are.
    pub fn donors(&self) -> Option<&[NodeId]> {
        match &self.phase {
            Phase::Importing { donors, .. } => Some(donors),
            _ => None,
        }
    }

    /// Enters the phase that is due. Call it whenever a step ends or `wants_export` changes.
    pub fn advance(&mut self, queues: &Queues, steps_in_flight: usize) {
        self.phase = match &self.phase {
            Phase::Importing { transfer, .. } if !transfer.is_issued() || steps_in_flight > 0 => {
                return;
            }
            Phase::Importing { .. } | Phase::Ending => Phase::Ending,
            _ if !self.wants_export => Phase::Serving,
            Phase::Exporting(_) => return,
            _ if steps_in_flight > 0 => Phase::Draining,
            _ => {
                let running = queues.running.values();
                let running = running.map(|sequence| (&sequence.kv, &sequence.tokens[..]));
                Phase::Exporting(Transfer::new(queues.cache.content_keys(running)))
            }
        };
    }

    /// The cache operations of the next step, if one is due.
    pub fn poll_ops(&mut self, steps_in_flight: usize) -> Option<CacheOps> {
        if steps_in_flight >= MAX_STEPS_IN_FLIGHT {
            return None;
        }
        match &mut self.phase {
            Phase::Serving | Phase::Draining => None,
            Phase::Ending => {
                self.phase = if self.wants_export { Phase::Draining } else { Phase::Serving };
                Some(CacheOps { ends_migration: true, ..CacheOps::default() })
            }
            Phase::Exporting(transfer) => {
                let exports = transfer.next_blocks(EXPORTS_PER_STEP)?;
                Some(CacheOps { exports, ..CacheOps::default() })
            }
            Phase::Importing { transfer, donors } => {
                let imports = transfer.next_blocks(IMPORTS_PER_STEP)?;
                Some(CacheOps { imports, sources: donors.clone(), ..CacheOps::default() })
            }
        }
    }

    /// The migration that imports what this one has exported, unless its exports were not complete.
    pub fn into_imports(self, donors: Vec<NodeId>) -> Option<Self> {
        let Phase::Exporting(exported) = self.phase else { return None };
        exported.is_issued().then(|| Self {
            wants_export: false,
            phase: Phase::Importing { transfer: Transfer { issued: 0, ..exported }, donors },
        })
    }

    /// Issues no more imports. Those in flight must still end before a span may follow.
    pub fn abandon_imports(&mut self) {
        if let Phase::Importing { transfer, .. } = &mut self.phase {
            transfer.blocks.truncate(transfer.issued);
        }
    }
}
