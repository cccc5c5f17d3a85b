//! The cluster as the leader sees it at one moment.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{
    DeviceId, NodeId, PipelineId,
    peer::{LinkReport, Presence, StageReport},
};

use crate::{catalog::Catalog, membership::Members};

/// The nodes that follow a leader, each with the serial of the connection to it.
pub type Roster = BTreeMap<NodeId, u64>;

/// The bytes that plans take on each device.
pub type MemoryUsage = BTreeMap<DeviceId, u64>;

/// Adds `more` to `usage`, device by device.
pub fn add_usage(usage: &mut MemoryUsage, more: &MemoryUsage) {
    for (&device, &bytes) in more {
        let total = usage.entry(device).or_default();
        *total = total.saturating_add(bytes);
    }
}

/// Takes `less` from `usage`, device by device, down to 0.
pub fn subtract_usage(usage: &mut MemoryUsage, less: &MemoryUsage) {
    for (&device, &bytes) in less {
        usage.entry(device).and_modify(|total| *total = total.saturating_sub(bytes));
    }
}

/// The leader's reading of its [`Members`], at the time `now`.
pub struct ClusterState<'a> {
    pub members: &'a Members,
    pub me: NodeId,
    pub term: u64,
    pub now: Duration,
    /// The ready nodes that follow this leader, itself included.
    pub roster: Roster,
    names: BTreeMap<NodeId, String>,
}

/// What limits a plan, beside the roster and its links.
#[derive(Default, PartialEq)]
pub struct Restrictions {
    /// The nodes on the roster that plans avoid for now, because they are paused, stopping or flapping.
    pub avoided: Vec<NodeId>,
    /// How many absent nodes may soon be back.
    pub awaited: usize,
}

impl<'a> ClusterState<'a> {
    pub fn new(members: &'a Members, term: u64, now: Duration) -> Self {
        let me = members.me();
        let roster = members
            .election_states(now)
            .filter(|(_, state)| state.coordinator == Some(me))
            .filter_map(|(node, _)| Some((node, members.serial(me, node)?)))
            .collect();
        Self { members, me, term, now, roster, names: members.names(now) }
    }

    /// The name that status shows for a node.
    pub fn name(&self, node: NodeId) -> String {
        self.names.get(&node).cloned().unwrap_or_else(|| node.to_string())
    }

    /// Whether a node is on the roster, but takes no work because it is paused or stopping.
    pub fn is_cordoned(&self, node: NodeId) -> bool {
        self.roster.contains_key(&node) && self.members.presence(node) != Presence::Active
    }

    /// Whether a node is on the roster, and is neither paused nor stopping.
    pub fn takes_work(&self, node: NodeId) -> bool {
        self.roster.contains_key(&node) && !self.is_cordoned(node)
    }

    pub fn restrictions(&self) -> Restrictions {
        let is_avoided =
            |&node: &NodeId| self.is_cordoned(node) || self.members.is_flapping(node, self.now);
        Restrictions {
            avoided: self.roster.keys().copied().filter(is_avoided).collect(),
            awaited: self.members.awaited(self.now).nodes,
        }
    }

    /// Whether a node's last heartbeat showed the catalog that has this digest.
    pub fn has_catalog(&self, node: NodeId, digest: &[u8]) -> bool {
        self.members.heartbeat(node).is_some_and(|heartbeat| heartbeat.catalog_digest == digest)
    }

    /// Whether every node on the roster has the same catalog as this one.
    pub fn all_have_catalog(&self, catalog: &Catalog) -> bool {
        let digest = catalog.digest();
        self.roster.keys().all(|&node| self.has_catalog(node, &digest))
    }

    /// What a node on the roster last reported of its part of a pipeline.
    pub fn report(&self, node: NodeId, pipeline: &PipelineId) -> Option<&'a StageReport> {
        self.reports(node).iter().find(|report| report.pipeline.as_ref() == Some(pipeline))
    }

    /// The reports of all that a node holds. One that is not on the roster has none.
    pub fn reports(&self, node: NodeId) -> &'a [StageReport] {
        match self.members.heartbeat(node) {
            Some(heartbeat) if self.roster.contains_key(&node) => &heartbeat.stages,
            _ => &[],
        }
    }

    /// The measured links among the nodes on the roster, by (near end, far end).
    pub fn links(&self) -> BTreeMap<(NodeId, NodeId), LinkReport> {
        let mut links = BTreeMap::new();
        for &from in self.roster.keys() {
            for link in self.members.heartbeat(from).into_iter().flat_map(|beat| &beat.links) {
                if let Some(to) = link.peer.filter(|to| self.roster.contains_key(to)) {
                    links.insert((from, to), link.clone());
                }
            }
        }
        links
    }

    /// Whether a plan made now would see everything: each node in reach is on the roster, and each
    /// link between them is measured.
    pub fn is_settled(&self) -> bool {
        let nodes = self.roster.len();
        let measured = self.links().values().filter(|link| link.bytes_per_second > 0.0).count();
        !self.members.any_arriving(self.now)
            && self.members.election_states(self.now).count() == nodes
            && measured >= nodes * nodes.saturating_sub(1)
    }
}
