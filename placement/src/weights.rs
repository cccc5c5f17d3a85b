//! Decides where each node of a plan gets its weights, and checks that its disk has room for them.
//!
//! A *reader* opens the model's source itself. Every other node fetches the pieces of its own part
//! from a reader, from a peer that has them, or from a hub that serves ranges.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{
    cluster::{Disk, Node, NodeId, Pieces, SourceAccess},
    plan::Transfer,
    refusal::WeightsError,
};

/// A section of the model's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Embedding,
    Layer(usize),
    Head,
}

/// The fraction of each section that a node needs, from 0 to 1.
pub type Part = BTreeMap<Section, f64>;

/// What a part takes on one node.
#[derive(Clone, Copy, Default)]
pub struct PartSize {
    pub disk_bytes: u64,
    /// What the node has yet to fetch of that.
    pub download_bytes: u64,
}

/// Why the nodes of a plan cannot get their weights.
pub enum SupplyError {
    /// This node's part is too large for its disk. A plan without the node may work.
    NoRoom { node: NodeId, needed_bytes: u64, room_bytes: u64 },
    /// No node can supply some of the weights.
    NoSource(WeightsError),
}

/// Returns all the sections of a stage of these layers, in a model of `layer_count`.
pub fn whole_stage(layers: Range<usize>, layer_count: usize) -> Part {
    let mut part: Part = layers.clone().map(|layer| (Section::Layer(layer), 1.0)).collect();
    if layers.start == 0 {
        part.insert(Section::Embedding, 1.0);
    }
    if layers.end == layer_count {
        part.insert(Section::Head, 1.0);
    }
    part
}

impl Disk {
    /// Says whether the node could run any part with no download.
    pub(crate) fn has_all_weights(&self) -> bool {
        self.layers.iter().chain(&self.both_ends).all(|pieces| pieces.missing_bytes == 0)
    }

    pub(crate) fn size_of(&self, part: &Part) -> PartSize {
        let has_both_ends =
            part.contains_key(&Section::Embedding) && part.contains_key(&Section::Head);
        let both_ends = if has_both_ends { self.both_ends } else { None };
        let mut size = PartSize::default();
        let mut add = |pieces: Pieces, fraction: f64| {
            let needed_bytes = (pieces.bytes as f64 * fraction) as u64;
            let held_bytes = pieces.bytes.saturating_sub(pieces.missing_bytes);
            size.disk_bytes = size.disk_bytes.saturating_add(needed_bytes);
            size.download_bytes =
                size.download_bytes.saturating_add(needed_bytes.saturating_sub(held_bytes));
        };
        for (&section, &fraction) in part {
            if both_ends.is_none() || matches!(section, Section::Layer(_)) {
                add(self.pieces(section), fraction);
            }
        }
        if let Some(pieces) = both_ends {
            // A rank has the whole embedding, and its share of what the head adds to that.
            let embedding_share =
                (self.embedding.bytes as f64 / pieces.bytes.max(1) as f64).min(1.0);
            add(pieces, 1.0 - (1.0 - part[&Section::Head]) * (1.0 - embedding_share));
        }
        size
    }

    fn pieces(&self, section: Section) -> Pieces {
        match section {
            Section::Embedding => self.embedding,
            Section::Layer(layer) => self.layers.get(layer).copied().unwrap_or_default(),
            Section::Head => self.head,
        }
    }

    /// Says whether the node reaches the source in this way, and has the room to prepare it.
    fn can_read(&self, access: SourceAccess) -> bool {
        self.access == access && self.prepare_bytes <= self.room_bytes
    }

    /// Says whether the node has a section as pieces. A node with a local source reports nothing as
    /// missing, but can supply it only as a reader.
    fn has_pieces(&self, section: Section) -> bool {
        self.access != SourceAccess::Local && self.pieces(section).missing_bytes == 0
    }
}

/// The sources of one plan's weights.
pub struct Supply<'a> {
    nodes: &'a [Node],
    layer_count: usize,
    pub readers: Vec<NodeId>,
    /// What each node of the plan that is no reader keeps as pieces.
    parts: BTreeMap<NodeId, Part>,
}

impl<'a> Supply<'a> {
    /// Chooses the readers among `nodes`, for a plan that gives some of them these `parts`.
    pub fn new(
        nodes: &'a [Node],
        layer_count: usize,
        mut parts: BTreeMap<NodeId, Part>,
    ) -> Result<Self, SupplyError> {
        let working: Vec<_> = parts.keys().copied().collect();
        // A node of the plan is preferred as a reader, since it needs some of the weights itself.
        let mut preferred: Vec<_> = nodes.iter().collect();
        preferred.sort_by_key(|node| (!working.contains(&node.id), node.disk.prepare_bytes));
        let mut readers = Vec::new();
        for node in preferred.iter().filter(|node| node.disk.can_read(SourceAccess::Local)) {
            if working.contains(&node.id) || readers.is_empty() || node.disk.prepare_bytes == 0 {
                readers.push(node.id);
                parts.remove(&node.id);
            }
        }
        let mut supply = Self { nodes, layer_count, readers, parts };

        let missing = supply.missing_sections();
        if !missing.is_empty() {
            supply.read_from_hub(&preferred, &working, &missing)?;
        }
        for node in preferred {
            let needed_bytes = node.disk.size_of(&supply.part(node.id)).disk_bytes;
            let room_bytes = node.disk.room_bytes;
            if needed_bytes > room_bytes {
                return Err(SupplyError::NoRoom { node: node.id, needed_bytes, room_bytes });
            }
        }
        Ok(supply)
    }

    pub fn is_reader(&self, node: NodeId) -> bool {
        self.readers.contains(&node)
    }

    /// Returns what a node keeps as pieces for the plan.
    pub fn part(&self, node: NodeId) -> Part {
        self.parts.get(&node).cloned().unwrap_or_default()
    }

    /// Says whether the other nodes will have every weight between them once the plan is loaded.
    pub fn outlives(&self, lost: NodeId) -> bool {
        let others = || self.nodes.iter().filter(|node| node.id != lost);
        let will_have = |node: &Node, section: Section| {
            let fraction = self.parts.get(&node.id).and_then(|part| part.get(&section));
            node.disk.has_pieces(section) || fraction == Some(&1.0)
        };
        let model = whole_stage(0..self.layer_count, self.layer_count);
        others().any(|node| self.is_reader(node.id) || node.disk.can_read(SourceAccess::Local))
            || model.keys().all(|&section| others().any(|node| will_have(node, section)))
    }

    /// Returns what the plan writes to each node's disk, without any spare copies.
    pub fn transfers(&self) -> Vec<Transfer> {
        let transfer = |node: &Node| {
            let disk = &node.disk;
            let PartSize { disk_bytes, download_bytes } = if self.is_reader(node.id) {
                PartSize { disk_bytes: disk.prepare_bytes, download_bytes: disk.download_bytes }
            } else {
                disk.size_of(&self.part(node.id))
            };
            Transfer { node: node.id, download_bytes, disk_bytes, spare_bytes: 0 }
        };
        self.nodes.iter().map(transfer).collect()
    }

    /// Returns the sections that some node must fetch and that no node can supply.
    fn missing_sections(&self) -> BTreeSet<Section> {
        let mut missing = BTreeSet::new();
        if !self.readers.is_empty() {
            return missing;
        }
        for node in self.nodes {
            for (section, fraction) in self.part(node.id) {
                // With no reader, a local source is one that its node has no room to convert.
                let must_fetch = node.disk.access == SourceAccess::Local
                    || node.disk.size_of(&[(section, fraction)].into()).download_bytes > 0;
                if must_fetch && !self.nodes.iter().any(|other| other.disk.has_pieces(section)) {
                    missing.insert(section);
                }
            }
        }
        missing
    }

    /// Gets the `missing` sections from a hub, through a reader where one is needed.
    fn read_from_hub(
        &mut self,
        preferred: &[&Node],
        working: &[NodeId],
        missing: &BTreeSet<Section>,
    ) -> Result<(), SupplyError> {
        let serves_ranges = preferred.iter().any(|node| node.disk.access == SourceAccess::HubFile);
        let can_be_reader = |node: &Node| {
            if serves_ranges {
                // Each node can fetch its own ranges. But a file that one node needs whole goes to
                // the hub's own cache, where other programs find it.
                working == [node.id] && node.disk.can_read(SourceAccess::HubFile)
            } else {
                node.disk.can_read(SourceAccess::HubCheckpoint)
            }
        };
        if let Some(reader) = preferred.iter().find(|node| can_be_reader(node)) {
            self.parts.remove(&reader.id);
            self.readers.push(reader.id);
        } else if !serves_ranges {
            return Err(SupplyError::NoSource(no_source(preferred, missing)));
        }
        Ok(())
    }
}

fn no_source(preferred: &[&Node], missing: &BTreeSet<Section>) -> WeightsError {
    if let Some(node) = preferred.iter().find(|node| node.disk.access != SourceAccess::Peers) {
        return WeightsError::NoRoomToPrepare {
            node: node.id,
            needed_bytes: node.disk.prepare_bytes,
            room_bytes: node.disk.room_bytes,
        };
    }
    let layer_of = |section: &Section| match *section {
        Section::Layer(layer) => Some(layer),
        Section::Embedding | Section::Head => None,
    };
    // That a node's file has changed says more than that another node never had the file.
    let witness = preferred.iter().min_by_key(|node| !node.disk.has_other_copy);
    WeightsError::Missing {
        layers: missing.iter().filter_map(layer_of).collect(),
        embedding: missing.contains(&Section::Embedding),
        head: missing.contains(&Section::Head),
        witness: witness.map(|node| node.id),
    }
}
