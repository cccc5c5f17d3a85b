//! What the leader gathers for a plan, as the nodes and the user have reported it.

use std::collections::{BTreeMap, BTreeSet};

use covey_placement::{Awaited, RunningKv};
use covey_proto::{
    DeviceId, NodeId,
    admin::UnusedNode,
    peer::{DeviceProfile, LinkReport, LoadOptions, ModelProfile, ModelRevision, Plan},
};

/// A node that has the model's header.
#[derive(Clone, Debug)]
pub struct ProfiledNode {
    /// The node's identity.
    pub id: NodeId,
    /// The node's name, as status shows it.
    pub name: String,
    /// The main memory that other models leave on the node.
    pub free_bytes: u64,
    /// What the model would cost the node.
    pub profile: ModelProfile,
}

/// All that a plan depends on. Nothing in it has been checked yet.
#[derive(Clone, Debug)]
pub struct PlanInput {
    /// The name that clients use for the model.
    pub name: String,
    /// The load flags.
    pub options: LoadOptions,
    /// The nodes that may get work. They all have the same model.
    pub candidates: Vec<ProfiledNode>,
    /// The nodes that take no work, but may supply the weights.
    pub bystanders: Vec<ProfiledNode>,
    /// The identity of the weights, without their readers and holders.
    pub model_revision: ModelRevision,
    /// The nodes that are not candidates, with the reasons.
    pub left_out: Vec<UnusedNode>,
    /// The measured links, by (near end, far end).
    pub links: BTreeMap<(NodeId, NodeId), LinkReport>,
    /// The node that runs the scheduler. It need not be a candidate.
    pub coordinator: NodeId,
    /// The plan whose weights the nodes hold.
    pub previous: Option<Plan>,
    /// The context that the model got when it was loaded. Without it, the plan chooses one.
    pub stored_context: Option<u32>,
    /// What other models' wide layouts have borrowed of the candidates' free memory.
    pub others_wide_bytes: BTreeMap<DeviceId, u64>,
}

/// What else a plan depends on when no user has asked for it.
#[derive(Clone, Debug, Default)]
pub struct Recovery {
    /// The nodes that have dropped out several times lately.
    pub flaky_nodes: BTreeSet<NodeId>,
    /// Whether other nodes are expected.
    pub awaited: Awaited,
    /// The KV of the previous plan, if that still serves and a new plan could take the KV over.
    pub running: Option<RunningKv>,
}

impl ProfiledNode {
    /// Returns the memory that one of the node's devices has for this model.
    pub(super) fn free_bytes_on(&self, device: &DeviceProfile) -> u64 {
        match device.limit_bytes {
            Some(limit_bytes) if device.memory_pool != 0 => limit_bytes,
            Some(limit_bytes) => limit_bytes.min(self.free_bytes),
            None => self.free_bytes,
        }
    }

    /// Returns the name by which users know one of the node's devices.
    pub(super) fn label(&self, number: u32) -> String {
        match self.profile.devices.get(number as usize) {
            Some(device) if number > 0 => format!("{}/{}", self.name, device.label),
            _ => self.name.clone(),
        }
    }
}

impl PlanInput {
    /// Makes a candidate a bystander.
    pub fn set_aside(&mut self, node: NodeId, reason: &str) {
        for candidate in self.candidates.extract_if(.., |candidate| candidate.id == node) {
            self.left_out.push(UnusedNode { node: candidate.name.clone(), reason: reason.into() });
            self.bystanders.push(candidate);
        }
    }

    /// Returns the memory that a candidate's device has for this model.
    pub fn free_bytes(&self, device: DeviceId) -> Option<u64> {
        let candidate = self.candidates.iter().find(|candidate| candidate.id == device.node)?;
        Some(candidate.free_bytes_on(candidate.profile.devices.get(device.number as usize)?))
    }

    /// Lists the candidates, and then the bystanders.
    pub(super) fn all_nodes(&self) -> impl Iterator<Item = &ProfiledNode> {
        self.candidates.iter().chain(&self.bystanders)
    }
}
