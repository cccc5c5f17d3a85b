//! Where each node of a plan gets its weights, and whether its disk has room for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use bytesize::ByteSize;
use covey_proto::{
    NodeId,
    admin::Transfer,
    peer::{ModelRevision, PieceBytes, Plan, SourceAccess, WeightInventory},
};

use super::{Candidate, PlanInput};

/// A share of the file that a node has either whole or not: a layer, or the rest of an end stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Block {
    First,
    Layer(usize),
    Last,
}

/// How much of each block, from 0 to 1.
pub(super) type Portion = BTreeMap<Block, f64>;

/// Why a plan's nodes cannot get their weights.
pub(super) enum Lack {
    /// This node's part is too large for its disk. A plan without it may work.
    Room(NodeId, String),
    /// No node can give some of them.
    Source(String),
}

/// The weights of one plan.
pub(super) struct Supply<'a> {
    input: &'a PlanInput,
    layers: usize,
    /// Those that open the source itself.
    readers: Vec<&'a Candidate>,
    /// What each other node of the plan holds in pieces.
    parts: BTreeMap<NodeId, Portion>,
}

impl Candidate {
    fn inventory(&self) -> &WeightInventory {
        static WHOLE: std::sync::LazyLock<WeightInventory> = std::sync::LazyLock::new(|| {
            WeightInventory { access: SourceAccess::Local.into(), ..WeightInventory::default() }
        });
        self.costs.inventory.as_ref().unwrap_or(&WHOLE)
    }

    fn extent(&self, block: Block) -> PieceBytes {
        let inventory = self.inventory();
        let extent = match block {
            Block::First => inventory.first,
            Block::Layer(layer) => inventory.layers.get(layer).copied(),
            Block::Last => inventory.last,
        };
        extent.unwrap_or_default()
    }

    fn can_read(&self, access: SourceAccess) -> bool {
        let inventory = self.inventory();
        inventory.access() == access && inventory.prepare_bytes <= inventory.room_bytes
    }

    /// Whether it could run any part with no download.
    pub fn has_all_weights(&self) -> bool {
        let WeightInventory { layers, both, .. } = self.inventory();
        layers.iter().chain(both).all(|extent| extent.missing_bytes == 0)
    }

    /// The bytes that a portion takes on its disk, and those of them that it has yet to fetch.
    pub(super) fn weigh(&self, portion: &Portion) -> [u64; 2] {
        // The two ends may share a table.
        let both = self
            .inventory()
            .both
            .filter(|_| [Block::First, Block::Last].iter().all(|it| portion.contains_key(it)));
        let own =
            portion.iter().filter(|(block, _)| both.is_none() || matches!(block, Block::Layer(_)));
        let each =
            own.map(|(&block, &share)| (self.extent(block), share)).chain(both.map(|it| (it, 1.0)));
        each.fold(
            [0, 0],
            |[disk, download]: [u64; 2], (PieceBytes { bytes, missing_bytes }, share)| {
                let needed = (bytes as f64 * share) as u64;
                let held = bytes.saturating_sub(missing_bytes);
                [disk.saturating_add(needed), download.saturating_add(needed.saturating_sub(held))]
            },
        )
    }

    pub(super) fn room_bytes(&self) -> u64 {
        self.inventory().room_bytes
    }
}

impl<'a> Supply<'a> {
    pub fn new(input: &'a PlanInput, plan: &Plan) -> Result<Self, Lack> {
        let layers = plan.stages.last().map_or(0, |it| it.layers().end);
        let nodes = plan.nodes();
        let mut supply = Self { input, layers, readers: Vec::new(), parts: BTreeMap::new() };
        // A node of the plan goes first, since it needs some of the weights itself.
        let mut all: Vec<_> = input.everyone().collect();
        all.sort_by_key(|it| (!nodes.contains(&it.id), it.inventory().prepare_bytes));
        for &node in all.iter().filter(|node| node.can_read(SourceAccess::Local)) {
            let is_of_use = nodes.contains(&node.id) || supply.readers.is_empty();
            supply
                .readers
                .extend((is_of_use || node.inventory().prepare_bytes == 0).then_some(node));
        }
        let own = all.iter().filter(|node| nodes.contains(&node.id) && !supply.reads(node.id));
        supply.parts = own.map(|node| (node.id, portion(plan, node, layers))).collect();

        let lacking = supply.lacking(&all);
        let has_ranges = all.iter().any(|node| node.inventory().access() == SourceAccess::HubFile);
        // A file that one node needs whole goes to the hub's own cache, where other programs find it.
        let access = if has_ranges { SourceAccess::HubFile } else { SourceAccess::HubCheckpoint };
        let able = all
            .iter()
            .filter(|node| !has_ranges || nodes == [node.id])
            .find(|it| it.can_read(access));
        match able {
            _ if lacking.is_empty() => {}
            Some(node) => {
                supply.parts.remove(&node.id);
                supply.readers.push(node);
            }
            None if has_ranges => {}
            None => return Err(Lack::Source(supply.explain(&all, &lacking))),
        }
        for node in all {
            let [disk_bytes, _] =
                supply.parts.get(&node.id).map_or([0, 0], |part| node.weigh(part));
            if disk_bytes > node.room_bytes() {
                return Err(Lack::Room(node.id, no_room("its part takes", disk_bytes, node)));
            }
        }
        Ok(supply)
    }

    pub fn reads(&self, node: NodeId) -> bool {
        self.readers.iter().any(|reader| reader.id == node)
    }

    /// What a node holds in pieces for the plan.
    pub fn part(&self, node: NodeId) -> Portion {
        self.parts.get(&node).cloned().unwrap_or_default()
    }

    /// Whether the others will have every weight between them once the plan is loaded.
    pub fn outlives(&self, lost: NodeId) -> bool {
        let others = || self.input.everyone().filter(|node| node.id != lost);
        let will_have = |node: &Candidate, block| {
            node.extent(block).missing_bytes == 0
                && node.inventory().access() != SourceAccess::Local
                || self.parts.get(&node.id).and_then(|part| part.get(&block)) == Some(&1.0)
        };
        others().any(|node| self.reads(node.id) || node.can_read(SourceAccess::Local))
            || whole(0..self.layers, self.layers)
                .keys()
                .all(|&it| others().any(|node| will_have(node, it)))
    }

    pub fn model_revision(&self) -> ModelRevision {
        let holders = self.input.everyone().map(|node| node.id).filter(|&node| !self.reads(node));
        let readers = self.readers.iter().map(|reader| reader.id).collect();
        ModelRevision { readers, holders: holders.collect(), ..self.input.model_revision.clone() }
    }

    /// One for each node that writes to its disk, or holds pieces there.
    pub fn transfers(&self, spare_bytes: &BTreeMap<NodeId, u64>) -> Vec<Transfer> {
        let transfer = |node: &Candidate| {
            let WeightInventory { prepare_bytes, download_bytes, .. } = *node.inventory();
            let [disk_bytes, download_bytes] = if self.reads(node.id) {
                [prepare_bytes, download_bytes]
            } else {
                node.weigh(&self.part(node.id))
            };
            let spare_bytes = spare_bytes.get(&node.id).copied().unwrap_or(0);
            Transfer { node: node.name.clone(), download_bytes, disk_bytes, spare_bytes }
        };
        self.input
            .everyone()
            .map(transfer)
            .filter(|it| it.disk_bytes > 0 || it.spare_bytes > 0)
            .collect()
    }

    /// The blocks that some node must fetch and no node can give.
    fn lacking(&self, all: &[&Candidate]) -> BTreeSet<Block> {
        // What a local source would give is not there if it cannot be converted.
        let has = |node: &Candidate, block| {
            node.inventory().access() != SourceAccess::Local
                && node.extent(block).missing_bytes == 0
        };
        let fetches = |node: &Candidate, block, share| {
            node.inventory().access() == SourceAccess::Local
                || node.weigh(&[(block, share)].into())[1] > 0
        };
        let own = all.iter().flat_map(|&node| {
            self.part(node.id)
                .into_iter()
                .filter(move |&(block, share)| fetches(node, block, share))
        });
        let unheld =
            own.map(|(block, _)| block).filter(|&block| !all.iter().any(|node| has(node, block)));
        unheld.filter(|_| self.readers.is_empty()).collect()
    }

    fn explain(&self, all: &[&Candidate], lacking: &BTreeSet<Block>) -> String {
        let name = &self.input.name;
        if let Some(node) = all.iter().find(|node| node.inventory().access() != SourceAccess::Peers)
        {
            let cause =
                no_room("its download and conversion take", node.inventory().prepare_bytes, node);
            return format!("{} cannot read {name}: {cause}", node.name);
        }
        let layers: Vec<_> =
            (0..self.layers).filter(|&it| lacking.contains(&Block::Layer(it))).collect();
        let runs = layers
            .chunk_by(|a, b| a + 1 == *b)
            .map(|run| format!("layers {}-{}", run[0], run[run.len() - 1]));
        let ends = [(Block::First, "the embedding"), (Block::Last, "the head")];
        let ends = ends
            .into_iter()
            .filter(|(block, _)| lacking.contains(block))
            .map(|(_, it)| it.to_owned());
        // That a file has changed says more than that another node never had it.
        let nearest = all.iter().min_by_key(|node| !node.inventory().has_other_copy);
        let refusal =
            nearest.map(|node| format!("; on {}, {}", node.name, node.inventory().source_error));
        let remedy = match nearest.is_some_and(|node| node.inventory().has_other_copy) {
            true => "",
            false => "; start the node that has its file",
        };
        format!(
            "no running node has {} of {name}{remedy}{}",
            runs.chain(ends).collect::<Vec<_>>().join(" or "),
            refusal.unwrap_or_default(),
        )
    }
}

/// All of a stage of these layers, of a model of `count`.
pub(super) fn whole(layers: Range<usize>, count: usize) -> Portion {
    let ends = [(layers.start == 0, Block::First), (layers.end == count, Block::Last)];
    let ends = ends.into_iter().filter(|(is_held, _)| *is_held).map(|(_, block)| block);
    layers.clone().map(Block::Layer).chain(ends).map(|block| (block, 1.0)).collect()
}

/// What a plan gives a node.
fn portion(plan: &Plan, node: &Candidate, count: usize) -> Portion {
    let stages = plan.stages.iter().filter(|stage| stage.node == Some(node.id));
    let mut portion: Portion = stages.flat_map(|stage| whole(stage.layers(), count)).collect();
    let mut shares = plan.shares().filter(|share| share.node == Some(node.id)).peekable();
    if shares.peek().is_none() {
        return portion;
    }
    let held: BTreeSet<_> = shares.flat_map(|share| &share.experts).collect();
    let mut numbers = 0..0;
    for (index, layer) in node.costs.layers.iter().enumerate() {
        let Some(experts) = layer.experts else { continue };
        numbers = numbers.end..numbers.end + experts.count;
        let own = portion.entry(Block::Layer(index)).or_default();
        let more =
            held.range::<u32, _>(numbers.clone()).count() as f64 - *own * f64::from(experts.count);
        let on_cpu = node.costs.devices.first().and_then(|cpu| cpu.layers.get(index));
        let trunk_bytes = on_cpu.map_or(0, |cost| cost.trunk_bytes) as f64;
        let layer_bytes = trunk_bytes + experts.bytes as f64 * f64::from(experts.count);
        *own += more * experts.bytes as f64 / layer_bytes.max(1.0);
    }
    portion
}

fn no_room(what: &str, bytes: u64, node: &Candidate) -> String {
    format!(
        "{what} {} of disk, and it has room for {}; raise its --disk, free some space, or drop a \
         model with `covey model remove`",
        ByteSize(bytes),
        ByteSize(node.room_bytes()),
    )
}
