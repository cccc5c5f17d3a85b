//! Carries out the exports and imports of one stage's steps. There is no I/O and no clock here.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use covey_cache::{BlockKey, BlockRef};
use covey_device::ModelRunner;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{CacheOps, KeyedBlock, Step},
};

use super::{
    exports::{ExportTable, Missing},
    wire,
};

/// A fetch is for at most this many bytes, unless one block is larger. With the next constant, this
/// bounds the memory of the blocks that are on their way to a stage.
const MAX_FETCH_BYTES: usize = 2 << 20;
const MAX_OPEN_FETCHES: usize = 4;

/// A step with more imports than this fails them, since each takes memory for every layer.
const MAX_IMPORTS: usize = 1024;

/// A stage's request to its node's KV-cache owner, for what one layer holds of some blocks.
#[derive(Debug)]
pub struct BlockFetch {
    /// The outcome must be given back with this id.
    pub id: u64,
    /// The layer's index in the model.
    pub layer: usize,
    /// The blocks' content keys.
    pub keys: Vec<BlockKey>,
    /// The nodes to ask, in order.
    pub sources: Vec<NodeId>,
}

/// One stage's exported blocks, and the imports that its next step waits for.
pub(crate) struct KvTransfers {
    table: ExportTable,
    import: Option<Import>,
    last_fetch_id: u64,
}

/// The imports of one step.
#[derive(Default)]
struct Import {
    targets: Vec<Target>,
    sources: Vec<NodeId>,
    unsent: VecDeque<Run>,
    /// The runs that have been asked for, by the id of their fetch.
    awaited: BTreeMap<u64, Run>,
    failure: Option<Failure>,
}

#[derive(Clone, Copy)]
struct Target {
    block: BlockRef,
    key: BlockKey,
}

/// The blocks of one layer that one fetch is for.
struct Run {
    layer: usize,
    targets: Vec<Target>,
    bytes: usize,
}

impl KvTransfers {
    pub fn new(table: ExportTable) -> Self {
        Self { table, import: None, last_fetch_id: 0 }
    }

    pub fn into_table(self) -> ExportTable {
        self.table
    }

    /// Does what must come before a step's copies and spans, and says whether the step may begin.
    /// Until it may, the caller must ask again about the same step, and begin no other.
    ///
    /// Exports and imports concern every layer at once, so they wait until the stage `is_idle`.
    pub fn prepare(&mut self, step: &mut Step, runner: &dyn ModelRunner, is_idle: bool) -> bool {
        if let Some(ops) = &mut step.cache_ops
            && !(ops.exports.is_empty() && ops.imports.is_empty())
            && !(is_idle && self.transfer(ops, runner))
        {
            return false;
        }
        if !self.table.is_empty() {
            self.forget_written_blocks(step);
        }
        true
    }

    /// The next fetch that the node's KV-cache owner must make.
    pub fn poll_fetch(&mut self) -> Option<BlockFetch> {
        let import = self.import.as_mut()?;
        if import.awaited.len() >= MAX_OPEN_FETCHES {
            return None;
        }
        let run = import.unsent.pop_front()?;
        self.last_fetch_id += 1;
        let fetch = BlockFetch {
            id: self.last_fetch_id,
            layer: run.layer,
            keys: run.targets.iter().map(|target| target.key).collect(),
            sources: import.sources.clone(),
        };
        import.awaited.insert(fetch.id, run);
        Some(fetch)
    }

    /// Takes the outcome of a fetch. One that no import waits for is dropped.
    pub fn handle_fetched(
        &mut self,
        id: u64,
        outcome: Result<Vec<Bytes>, Failure>,
        runner: &mut dyn ModelRunner,
    ) {
        let Some(import) = &mut self.import else { return };
        let Some(run) = import.awaited.remove(&id) else { return };
        if let Err(failure) = outcome.and_then(|blocks| run.write(&blocks, runner)) {
            *import = Import::failed(failure);
        }
    }

    /// What one layer holds of the blocks with these keys, if the stage has exported them all and
    /// they are no more than one fetch may ask for.
    pub fn read(
        &self,
        layer: usize,
        keys: &[BlockKey],
        runner: &dyn ModelRunner,
    ) -> Option<Vec<Bytes>> {
        let mut blocks = Vec::new();
        let mut total_bytes = 0;
        for &key in keys {
            let mut bytes = Vec::new();
            runner.read_block(layer, self.table.find(key)?, &mut bytes).ok()?;
            total_bytes += bytes.len();
            if total_bytes > MAX_FETCH_BYTES && keys.len() > 1 {
                return None;
            }
            blocks.push(bytes.into());
        }
        Some(blocks)
    }

    /// Starts or goes on with a step's exports and imports, and says whether they have ended.
    fn transfer(&mut self, ops: &mut CacheOps, runner: &dyn ModelRunner) -> bool {
        if self.import.is_none() {
            // An export that names no block is dropped. Whoever imports its key then fails.
            for export in &ops.exports {
                if let Some(Target { block, key }) = self.target(export) {
                    self.table.insert(block, key);
                }
            }
            self.import = Some(self.plan_import(ops, runner).unwrap_or_else(Import::failed));
        }
        let has_ended = |import: &mut Import| import.unsent.is_empty() && import.awaited.is_empty();
        let Some(import) = self.import.take_if(has_ended) else { return false };
        for Target { block, key } in import.targets {
            self.table.insert(block, key);
        }
        ops.import_failure = import.failure;
        true
    }

    /// Lists what must be fetched, which is nothing once an earlier stage has failed.
    fn plan_import(&mut self, ops: &CacheOps, runner: &dyn ModelRunner) -> Result<Import, Failure> {
        if let Some(failure) = &ops.import_failure {
            return Err(failure.clone());
        }
        let targets: Option<Vec<_>> =
            ops.imports.iter().map(|import| self.target(import)).collect();
        let Some(targets) = targets.filter(|targets| targets.len() <= MAX_IMPORTS) else {
            return Err(Failure::new(FailureKind::Invalid, "a step's imports are malformed"));
        };
        for &Target { block, key } in &targets {
            // A failure part of the way must not leave the block under its old key.
            if self.table.missing(block, key) == Missing::AllLayers {
                self.table.remove(block);
            }
        }
        let mut unsent = VecDeque::<Run>::new();
        for layer in runner.cache_layers() {
            for &target in &targets {
                let bytes = runner.block_bytes(layer, target.block.group);
                let is_missing = match self.table.missing(target.block, target.key) {
                    Missing::Layers(layers) => layers.contains(&layer),
                    Missing::AllLayers => true,
                };
                if !is_missing || bytes == 0 {
                    continue;
                }
                match unsent.back_mut() {
                    Some(run) if run.layer == layer && run.bytes + bytes <= MAX_FETCH_BYTES => {
                        run.targets.push(target);
                        run.bytes += bytes;
                    }
                    _ => unsent.push_back(Run { layer, targets: vec![target], bytes }),
                }
            }
        }
        Ok(Import { targets, sources: ops.sources.clone(), unsent, ..Import::default() })
    }

    fn target(&self, wire: &KeyedBlock) -> Option<Target> {
        let block = BlockRef { group: wire.group, block: wire.block };
        let key = wire::key(&wire.key)?;
        self.table.layout().contains(block).then_some(Target { block, key })
    }

    fn forget_written_blocks(&mut self, step: &Step) {
        for copy in wire::copies(step) {
            self.table.remove(BlockRef { group: copy.group, block: copy.to });
        }
        for span in &step.spans {
            for (group, table) in (0..).zip(&span.tables) {
                for &block in wire::table(table).written(span.position) {
                    self.table.remove(BlockRef { group, block });
                }
            }
        }
    }
}

impl Import {
    /// An import that has ended, and has completed no block.
    fn failed(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

impl Run {
    fn write(&self, blocks: &[Bytes], runner: &mut dyn ModelRunner) -> Result<(), Failure> {
        let mut pairs = self.targets.iter().zip(blocks);
        let is_written = blocks.len() == self.targets.len()
            && pairs
                .all(|(target, bytes)| runner.write_block(self.layer, target.block, bytes).is_ok());
        if is_written {
            return Ok(());
        }
        Err(Failure::new(FailureKind::Internal, "a node sent KV blocks of the wrong size"))
    }
}
