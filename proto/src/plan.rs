//! What follows from a plan, for those who make it and those who carry it out.

use std::ops::Range;

use crate::{
    MAX_STEP_ROWS, NodeId,
    peer::{Edition, ExpertShare, Plan, PlannedStage},
};

impl PlannedStage {
    /// Its layers.
    pub fn layers(&self) -> Range<usize> {
        self.first_layer as usize..self.end_layer as usize
    }
}

impl Plan {
    /// Its weights.
    pub fn edition(&self) -> &Edition {
        static NONE: std::sync::LazyLock<Edition> = std::sync::LazyLock::new(Edition::default);
        self.edition.as_ref().unwrap_or(&NONE)
    }

    /// The nodes of its stages in order, and then its other nodes.
    pub fn nodes(&self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.stages.iter().filter_map(|stage| stage.node).collect();
        for node in self.shares().filter_map(|share| share.node) {
            if !nodes.contains(&node) {
                nodes.push(node);
            }
        }
        nodes
    }

    /// The experts that are held apart from their layers, by node.
    pub fn shares(&self) -> impl Iterator<Item = &ExpertShare> {
        self.experts.iter().flat_map(|experts| &experts.shares)
    }

    /// Each stage's node with each expert worker that it calls.
    pub fn calls(&self) -> impl Iterator<Item = [NodeId; 2]> {
        self.experts.iter().flat_map(|experts| &experts.crews).flat_map(|crew| {
            let mut nodes = crew.members.iter().filter_map(|member| member.node);
            let stage = nodes.next().unwrap_or_default();
            nodes.map(move |worker| [stage, worker])
        })
    }

    /// The steps that a stage works on at once. It runs one while the other waits for workers.
    pub fn open_steps(&self) -> usize {
        1 + usize::from(self.calls().next().is_some())
    }

    /// The most tokens in one step. With experts held apart, a stage has room for two steps, or
    /// for one that spreads its disk reads over twice the tokens.
    pub fn step_rows(&self) -> usize {
        let room = if self.experts.is_some() { 2 } else { 1 };
        MAX_STEP_ROWS as usize * room / self.open_steps()
    }
}
