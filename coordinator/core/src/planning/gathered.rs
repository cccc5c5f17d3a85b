//! The planner's request, with what it takes to find the node or device behind each of its ids.

use covey_placement as placement;
use covey_proto::{
    DeviceId, Failure, FailureKind, NodeId,
    admin::UnusedNode,
    peer::{DeviceProfile, ModelProfile},
};

use super::input::{PlanInput, ProfiledNode};

/// The planner's request, with what it takes to word the answer.
pub struct Gathered<'a> {
    pub input: &'a PlanInput,
    pub request: placement::Request,
    /// The profile from which the facts about the model itself were taken.
    pub profile: &'a ModelProfile,
    /// The nodes and devices that the planner was not offered, with the reasons.
    pub left_out: Vec<UnusedNode>,
    /// The names of the request's packed KV types, in the same order.
    pub packed_kv_types: Vec<&'a str>,
    /// Why `--layers` is not part of the request, if it names a node that is away.
    pub dropped_cut: Option<Failure>,
}

pub fn planner_node(node: NodeId) -> placement::NodeId {
    placement::NodeId(node.key())
}

pub fn wire_node(node: placement::NodeId) -> NodeId {
    NodeId::from_key(node.0)
}

pub fn wire_device(device: placement::DeviceId) -> DeviceId {
    DeviceId { node: wire_node(device.node), number: device.number }
}

pub fn invalid(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}

impl<'a> Gathered<'a> {
    /// Returns the node behind an id of the request.
    pub fn node(&self, id: placement::NodeId) -> Option<&'a ProfiledNode> {
        self.input.all_nodes().find(|node| node.id == wire_node(id))
    }

    /// Returns the profile behind an id of the request.
    pub fn device(&self, id: placement::DeviceId) -> Option<&'a DeviceProfile> {
        self.node(id.node)?.profile.devices.get(id.number as usize)
    }

    pub fn node_name(&self, id: placement::NodeId) -> String {
        self.node(id).map(|node| node.name.clone()).unwrap_or_default()
    }

    /// Returns the name by which users know a device.
    pub fn label(&self, id: placement::DeviceId) -> String {
        self.node(id.node).map(|node| node.label(id.number)).unwrap_or_default()
    }

    /// Lists the devices that the planner was offered.
    pub fn devices(&self) -> impl Iterator<Item = placement::DeviceId> {
        self.request.cluster.nodes.iter().flat_map(|node| {
            let numbers = node.devices.iter().map(|device| device.number);
            numbers.map(|number| placement::DeviceId { node: node.id, number })
        })
    }
}
