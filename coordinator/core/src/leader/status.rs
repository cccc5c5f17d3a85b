//! The answer to `covey status`.

use covey_proto::{
    DeviceId, NodeId,
    admin::{Gpu, Link, Model, Node, NodeState, StatusResponse},
    peer::GpuCard,
    peer::Heartbeat,
};

use super::cluster_state::{ClusterState, MemoryUsage};
use crate::planning::seems_wireless;

/// The whole answer, given the memory that all plans take and each pipeline's entry.
pub fn status(cluster: &ClusterState, usage: &MemoryUsage, models: Vec<Model>) -> StatusResponse {
    StatusResponse {
        coordinator: cluster.name(cluster.me),
        term: cluster.term,
        nodes: nodes(cluster, usage),
        links: links(cluster),
        models,
    }
}

/// The members, and the peers of another version that they have met, by name.
fn nodes(cluster: &ClusterState, usage: &MemoryUsage) -> Vec<Node> {
    let members = cluster.members.all();
    let mut nodes: Vec<_> =
        members.map(|(node, heartbeat)| member(node, heartbeat, cluster, usage)).collect();
    let heartbeats = cluster.roster.keys().filter_map(|&node| cluster.members.heartbeat(node));
    for incompatible_peer in heartbeats.flat_map(|heartbeat| &heartbeat.incompatible_peers) {
        let Some(node) = incompatible_peer.node.filter(|node| !cluster.roster.contains_key(node))
        else {
            continue;
        };
        let id = format!("{node:#}");
        nodes.retain(|node| node.id != id);
        nodes.push(Node {
            name: incompatible_peer.name.clone(),
            id,
            state: NodeState::Incompatible.into(),
            version: incompatible_peer.version.clone(),
            detail: "its protocol is not the cluster's; run the same release on every node".into(),
            ..Node::default()
        });
    }
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes
}

fn member(
    node: NodeId,
    heartbeat: &Heartbeat,
    cluster: &ClusterState,
    usage: &MemoryUsage,
) -> Node {
    let info = heartbeat.info.clone().unwrap_or_default();
    let follows =
        heartbeat.election.is_some_and(|election| election.coordinator == Some(cluster.me));
    let state = if cluster.is_cordoned(node) {
        NodeState::Paused
    } else if cluster.roster.contains_key(&node) {
        NodeState::Ready
    } else if !follows && cluster.members.is_heard(node, cluster.now) {
        NodeState::Joining
    } else {
        NodeState::Lost
    };
    let planned_bytes = |number| usage.get(&DeviceId { node, number }).copied().unwrap_or(0);
    let gpu = |card: GpuCard| Gpu {
        planned_bytes: card.device.map_or(0, planned_bytes),
        card: Some(card),
    };
    Node {
        name: cluster.name(node),
        id: format!("{node:#}"),
        state: state.into(),
        version: info.version,
        memory_bytes: info.memory_bytes,
        planned_bytes: planned_bytes(0),
        threads: info.threads,
        cpu: info.cpu,
        gpus: info.gpus.into_iter().map(gpu).collect(),
        detail: detail(cluster, node, state),
    }
}

fn links(cluster: &ClusterState) -> Vec<Link> {
    let reports = cluster.links();
    let mut links: Vec<_> = reports
        .iter()
        .map(|(&(from, to), link)| Link {
            from: cluster.name(from),
            to: cluster.name(to),
            round_trip_ms: link.round_trip_us / 1000.0,
            bytes_per_second: link.bytes_per_second,
            address: link.address.clone(),
            is_wireless: seems_wireless(link)
                || reports.get(&(to, from)).is_some_and(seems_wireless),
        })
        .collect();
    links.sort_by(|a, b| (&a.from, &a.to).cmp(&(&b.from, &b.to)));
    links
}

/// What a user should know of a node beside its state. It is usually empty.
fn detail(cluster: &ClusterState, node: NodeId, state: NodeState) -> String {
    match state {
        NodeState::Ready if cluster.members.is_flapping(node, cluster.now) => {
            "it has dropped out several times, and is used only where it is needed".into()
        }
        NodeState::Joining if cluster.members.serial(cluster.me, node).is_none() => {
            format!(
                "it has no link to {}; let UDP through between the two",
                cluster.name(cluster.me)
            )
        }
        NodeState::Ready | NodeState::Paused => {
            let report =
                cluster.members.heartbeat(node).and_then(|heartbeat| heartbeat.store.as_ref());
            let failure =
                report.map(|report| &report.failure).filter(|failure| !failure.is_empty());
            failure.map(|failure| format!("it {failure}")).unwrap_or_default()
        }
        _ => String::new(),
    }
}
