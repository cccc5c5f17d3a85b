//! Tracks what this node's partition of the cluster serves, which decides who stays coordinator
//! when a network partition heals.
//!
//! When a link fails, each end sees the other drop out. What tells the two apart is that one of
//! them has lost stages, and that one of them has clients.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{
    NodeId,
    peer::{Heartbeat, PartitionStatus},
};

use crate::membership::{Members, SILENCE_LIMIT};

/// The nodes that have shared a coordinator with this one, and what losing the last of them cost.
#[derive(Debug, Default)]
pub struct PartitionTracker {
    peers: BTreeMap<NodeId, Peer>,
    last_loss: Option<Loss>,
    is_in_use: bool,
}

#[derive(Debug)]
struct Peer {
    /// The serial of the connection to the peer.
    serial: u64,
    /// Whether the peer held a stage for the coordinator that the two shared.
    holds_stages: bool,
}

/// The loss of one node, or of several at about the same time.
#[derive(Clone, Copy, Debug)]
struct Loss {
    at: Duration,
    had_stages: bool,
}

impl PartitionTracker {
    /// Records that this node, as coordinator, has answered a request.
    pub fn record_answer(&mut self) {
        self.is_in_use = true;
    }

    /// Updates the nodes that have come and gone, and returns what this node and its followers
    /// serve.
    pub fn advance(
        &mut self,
        members: &Members,
        coordinator: Option<NodeId>,
        now: Duration,
    ) -> PartitionStatus {
        let me = members.me();
        let is_lost = |node: &NodeId, peer: &mut Peer| {
            !members.is_heard(*node, now) || members.serial(me, *node) != Some(peer.serial)
        };
        for (_, peer) in self.peers.extract_if(.., is_lost) {
            let recent = self.last_loss.filter(|loss| now < loss.at + SILENCE_LIMIT);
            let had_stages = peer.holds_stages || recent.is_some_and(|loss| loss.had_stages);
            self.last_loss = Some(Loss { at: now, had_stages });
            self.is_in_use = false;
        }

        let mut holds_stages = members.heartbeat(me).is_some_and(|beat| !beat.stages.is_empty());
        for (node, state) in members.election_states(now) {
            if node != me
                && coordinator.is_some()
                && state.coordinator == coordinator
                && let Some(serial) = members.serial(me, node)
                && let Some(heartbeat) = members.heartbeat(node)
            {
                let held = self.peers.get(&node).is_some_and(|peer| peer.holds_stages);
                let peer = Peer { serial, holds_stages: serves(heartbeat, coordinator, held) };
                holds_stages |= peer.holds_stages && coordinator == Some(me);
                self.peers.insert(node, peer);
            }
        }
        let is_intact = self.last_loss.is_some_and(|loss| !loss.had_stages);
        PartitionStatus { holds_stages, is_intact, is_in_use: self.is_in_use }
    }
}

/// Whether a node holds a stage for this partition. A stage from another coordinator counts if the
/// node `held` one in this partition before, as after an election. Otherwise the node has brought
/// it from the other partition, and is about to drop it.
fn serves(heartbeat: &Heartbeat, coordinator: Option<NodeId>, held: bool) -> bool {
    let mut epochs = heartbeat.stages.iter().filter_map(|report| report.epoch);
    epochs.any(|epoch| held || epoch.coordinator == coordinator)
}
