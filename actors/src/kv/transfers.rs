//! Carries out the exports and imports of one stage's steps. There is no I/O and no clock here.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use bytes::Bytes;
use covey_cache::{BlockKey, BlockRef};
use covey_device::ModelRunner;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{CacheOps, KeyedBlock, Step},
};

use super::{
    exports::{ExportTable, Missing},
    query::BlockQuery,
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
    /// The blocks and heads that are wanted.
    pub query: BlockQuery,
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

/// The blocks of one layer that one fetch is for. There is at least one.
struct Run {
    layer: usize,
    /// The heads that the blocks still lack.
    heads: Range<usize>,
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
        if step.cache_ops.as_ref().is_some_and(|ops| ops.ends_migration) {
            self.table.snapshot = None;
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
        let keys = run.targets.iter().map(|target| target.key).collect();
        let fetch = BlockFetch {
            id: self.last_fetch_id,
            query: BlockQuery { layer: run.layer, heads: run.heads.clone(), keys },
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
        match outcome.and_then(|blocks| run.write(&blocks, runner)) {
            Ok(rest) => import.unsent.extend(rest),
            Err(failure) => *import = Import::failed(failure),
        }
    }

    /// Answers a query, if the stage has exported the first head of all its blocks and they are no
    /// more than one fetch may ask for.
    pub fn read(&self, query: &BlockQuery, runner: &dyn ModelRunner) -> Option<Vec<Bytes>> {
        let from_snapshot = |key| self.table.snapshot.as_ref()?.read(query, key);
        let from_pool = |key| {
            let heads = query.heads_among(runner.state_heads(query.layer))?;
            let mut bytes = Vec::new();
            runner.read_heads(query.layer, self.table.find(key)?, heads, &mut bytes).ok()?;
            Some(bytes.into())
        };
        // The two may hold different heads, so one of them must give every block.
        read_all(&query.keys, from_snapshot).or_else(|| read_all(&query.keys, from_pool))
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
            let heads = runner.state_heads(layer);
            for &target in &targets {
                let bytes = heads.len() * runner.head_bytes(layer, target.block.group);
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
                    _ => unsent.push_back(Run {
                        layer,
                        heads: heads.clone(),
                        targets: vec![target],
                        bytes,
                    }),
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
    /// Writes the heads that a source has sent, and returns the run of those that it did not hold.
    fn write(
        mut self,
        blocks: &[Bytes],
        runner: &mut dyn ModelRunner,
    ) -> Result<Option<Self>, Failure> {
        let wrong_size =
            || Failure::new(FailureKind::Internal, "a node sent KV blocks of the wrong size");
        if blocks.len() != self.targets.len() {
            return Err(wrong_size());
        }
        let head_bytes = runner.head_bytes(self.layer, self.targets[0].block.group);
        let sent_heads = blocks[0].len().checked_div(head_bytes).unwrap_or(0);
        if !(1..=self.heads.len()).contains(&sent_heads) {
            return Err(wrong_size());
        }
        let written = self.heads.start..self.heads.start + sent_heads;
        for (target, bytes) in self.targets.iter().zip(blocks) {
            let outcome = runner.write_heads(self.layer, target.block, written.clone(), bytes);
            outcome.map_err(|_| wrong_size())?;
        }
        self.heads.start = written.end;
        Ok((!self.heads.is_empty()).then_some(self))
    }
}

/// Reads the block of each key, unless one is missing or they are more than one fetch may ask for.
fn read_all(keys: &[BlockKey], read: impl Fn(BlockKey) -> Option<Bytes>) -> Option<Vec<Bytes>> {
    let mut total_bytes = 0;
    let read_within_limit = |&key| {
        let bytes = read(key)?;
        total_bytes += bytes.len();
        (total_bytes <= MAX_FETCH_BYTES || keys.len() == 1).then_some(bytes)
    };
    keys.iter().map(read_within_limit).collect()
}
