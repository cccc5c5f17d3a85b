//! A GPU is a node that belongs to another: its *host*, the CPU of the same machine.
//!
//! A stage on it also takes some of the host's memory, or all that it needs if the two share theirs.
//! The host's `free_bytes` is thus a *pool*, from which several stages may draw.

use std::{collections::BTreeSet, ops::Range};

use crate::{Problem, Stage};

/// What each layer costs that is not on a forced GPU. No gain in time makes up for it.
const DEFIANCE_US: f64 = 1e10;

/// What a [`Node`](crate::Node) that is a GPU has beyond a CPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// An index into [`Problem::nodes`], of a CPU.
    pub host: usize,
    /// What a stage here takes of the host's memory for itself.
    pub host_bytes: u64,
    /// Whether the stage's own memory is the host's too.
    pub is_shared: bool,
    /// It gets every layer that it can run and hold, even where that is slower.
    pub is_forced: bool,
    /// One for each layer. The last one's include the head's.
    pub kernels: Vec<Kernels>,
}

/// What a GPU can run of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    /// The whole of it.
    All,
    /// All but its routed experts.
    Trunk,
    /// Too little.
    None,
}

impl Problem {
    /// The CPU of a node's machine, which may be the node itself.
    pub fn host(&self, node: usize) -> usize {
        self.nodes[node].gpu.as_ref().map_or(node, |gpu| gpu.host)
    }

    /// Whether a node has kernels for some layers.
    pub fn can_run(&self, node: usize, layers: Range<usize>) -> bool {
        let kernels = self.nodes[node].gpu.as_ref().map(|gpu| &gpu.kernels[layers]);
        kernels.unwrap_or_default().iter().all(|&it| it == Kernels::All)
    }

    /// What some stages take of a host's memory, its GPUs' included.
    pub fn drawn_bytes(&self, host: usize, stages: &[Stage]) -> u64 {
        let drawn = |stage: &Stage| match &self.nodes[stage.node].gpu {
            Some(gpu) if gpu.is_shared => self.stage_bytes(stage).saturating_add(gpu.host_bytes),
            Some(gpu) => gpu.host_bytes,
            None => self.stage_bytes(stage),
        };
        let own = stages.iter().filter(|stage| self.host(stage.node) == host);
        own.map(drawn).fold(0, u64::saturating_add)
    }

    /// The memory that a host lacks for some stages, beyond what it lacks for its own.
    pub fn overdrawn_bytes(&self, host: usize, stages: &[Stage]) -> u64 {
        let own = stages.iter().find(|stage| stage.node == host);
        let own_bytes = own.map_or(0, |stage| self.stage_bytes(stage));
        self.drawn_bytes(host, stages).saturating_sub(self.nodes[host].free_bytes.max(own_bytes))
    }

    pub(crate) fn is_gpu(&self, node: usize) -> bool {
        self.nodes[node].gpu.is_some()
    }

    /// Whether a node's memory is another's.
    pub(crate) fn is_shared(&self, node: usize) -> bool {
        self.nodes[node].gpu.as_ref().is_some_and(|gpu| gpu.is_shared)
    }

    pub(crate) fn is_forced(&self, node: usize) -> bool {
        self.nodes[node].gpu.as_ref().is_some_and(|gpu| gpu.is_forced)
    }

    /// The hosts of some nodes.
    pub(crate) fn machines(&self, nodes: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        nodes.into_iter().map(|node| self.host(node)).collect()
    }

    /// Whether a node draws on the pool of one of `others`.
    pub(crate) fn is_beside(&self, node: usize, others: &[usize]) -> bool {
        others.iter().any(|&other| self.host(other) == self.host(node))
    }

    /// What a node has for weights and KV once `earlier` stages have drawn on its pool.
    pub(crate) fn room_after(&self, node: usize, earlier: &[Stage]) -> f64 {
        let own = &self.nodes[node];
        let host = self.host(node);
        let left = self.nodes[host].free_bytes as f64
            - self.drawn_bytes(host, earlier) as f64
            - own.gpu.as_ref().map_or(0.0, |gpu| gpu.host_bytes as f64);
        match &own.gpu {
            Some(gpu) if !gpu.is_shared && left >= 0.0 => self.room(node),
            _ => self.room(node).min(left - own.overhead_bytes as f64),
        }
    }

    /// For each cut, the furthest that a node has the kernels to reach from it.
    pub(crate) fn reaches(&self, node: usize, cuts: &[usize]) -> Vec<usize> {
        let mut reaches = vec![cuts.len() - 1; cuts.len()];
        for start in (0..cuts.len() - 1).rev() {
            let is_able = self.can_run(node, cuts[start]..cuts[start + 1]);
            reaches[start] = if is_able { reaches[start + 1] } else { start };
        }
        reaches
    }

    /// What a plan is charged for each layer on a node, where a user wants it on another.
    pub(crate) fn defiance_us(&self, node: usize) -> f64 {
        let is_wanted = (0..self.nodes.len()).any(|other| self.is_forced(other));
        if is_wanted && !self.is_forced(node) { DEFIANCE_US } else { 0.0 }
    }
}
