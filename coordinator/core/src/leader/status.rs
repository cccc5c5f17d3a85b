//! The answer to `covey status`.

use covey_proto::admin::{Link, Model, Node, NodeState, StatusResponse};

use super::{World, world::Usage};

pub fn status(world: &World, usage: &Usage, models: Vec<Model>) -> StatusResponse {
    let mut nodes: Vec<_> = world
        .members
        .all()
        .map(|(node, heartbeat)| {
            let card = heartbeat.card.clone().unwrap_or_default();
            let follows_nobody = heartbeat.stance.is_none_or(|it| it.coordinator != Some(world.me));
            let state = if world.roster.contains_key(&node) {
                NodeState::Ready
            } else if follows_nobody && world.members.is_heard(node, world.now) {
                NodeState::Joining
            } else {
                NodeState::Lost
            };
            Node {
                name: world.name(node),
                id: format!("{node:#}"),
                state: state.into(),
                version: card.version,
                memory_bytes: card.memory_bytes,
                planned_bytes: usage.get(&node).copied().unwrap_or(0),
                threads: card.threads,
                cpu: card.cpu,
            }
        })
        .collect();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));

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

    StatusResponse { coordinator: world.name(world.me), term: world.term, nodes, links, models }
}
