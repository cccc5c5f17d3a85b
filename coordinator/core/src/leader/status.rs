//! The answer to `covey status`.

use covey_proto::{
    DeviceId, NodeId,
    admin::{Gpu, Link, Model, Node, NodeState, StatusResponse},
    peer::Heartbeat,
};

use super::world::{Usage, World};

/// The whole answer, given the memory that all plans take and each pipeline's entry.
pub fn status(world: &World, usage: &Usage, models: Vec<Model>) -> StatusResponse {
    StatusResponse {
        coordinator: world.name(world.me),
        term: world.term,
        nodes: nodes(world, usage),
        links: links(world),
        models,
    }
}

/// The members, and the peers of another version that they have met, by name.
fn nodes(world: &World, usage: &Usage) -> Vec<Node> {
    let members = world.members.all();
    let mut nodes: Vec<_> =
        members.map(|(node, heartbeat)| member(node, heartbeat, world, usage)).collect();
    let heartbeats = world.roster.keys().filter_map(|&node| world.members.heartbeat(node));
    for incompatible_peer in heartbeats.flat_map(|heartbeat| &heartbeat.incompatible_peers) {
        let Some(node) = incompatible_peer.node.filter(|node| !world.roster.contains_key(node))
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

fn member(node: NodeId, heartbeat: &Heartbeat, world: &World, usage: &Usage) -> Node {
    let info = heartbeat.info.clone().unwrap_or_default();
    let follows = heartbeat.election.is_some_and(|election| election.coordinator == Some(world.me));
    let state = if world.is_resting(node) {
        NodeState::Paused
    } else if world.roster.contains_key(&node) {
        NodeState::Ready
    } else if !follows && world.members.is_heard(node, world.now) {
        NodeState::Joining
    } else {
        NodeState::Lost
    };
    let planned_bytes = |number| usage.get(&DeviceId { node, number }).copied().unwrap_or(0);
    let gpu = |(number, card)| Gpu { card: Some(card), planned_bytes: planned_bytes(number) };
    Node {
        name: world.name(node),
        id: format!("{node:#}"),
        state: state.into(),
        version: info.version,
        memory_bytes: info.memory_bytes,
        planned_bytes: planned_bytes(0),
        threads: info.threads,
        cpu: info.cpu,
        gpus: (1..).zip(info.gpus).map(gpu).collect(),
        detail: detail(world, node, state),
    }
}

fn links(world: &World) -> Vec<Link> {
    let mut links: Vec<_> = world
        .links()
        .into_iter()
        .map(|((from, to), link)| Link {
            from: world.name(from),
            to: world.name(to),
            round_trip_ms: link.round_trip_us / 1000.0,
            bytes_per_second: link.bytes_per_second,
            address: link.address,
        })
        .collect();
    links.sort_by(|a, b| (&a.from, &a.to).cmp(&(&b.from, &b.to)));
    links
}

/// What a user should know of a node beside its state. It is usually empty.
fn detail(world: &World, node: NodeId, state: NodeState) -> String {
    match state {
        NodeState::Ready if world.members.is_flapping(node, world.now) => {
            "it has dropped out several times, and is used only where it is needed".into()
        }
        NodeState::Joining if world.members.serial(world.me, node).is_none() => {
            format!("it has no link to {}; let UDP through between the two", world.name(world.me))
        }
        NodeState::Ready | NodeState::Paused => {
            let report =
                world.members.heartbeat(node).and_then(|heartbeat| heartbeat.store.as_ref());
            let failure =
                report.map(|report| &report.failure).filter(|failure| !failure.is_empty());
            failure.map(|failure| format!("it {failure}")).unwrap_or_default()
        }
        _ => String::new(),
    }
}
