//! Takes the coordinator's office, and hands it on.
//!
//! Every token passes through the coordinator, so one that holds no stage hands its office to a node
//! that does, as soon as it is idle. So does one that is stopping, idle or not.
//!
//! 1. It sends a `LeadershipTransfer` with its idle models' plans and prefix caches, steps down for good,
//!    and names the transferee in its stance.
//! 2. The transferee claims the next term once it has both the message and that stance.
//! 3. When the other nodes follow it, it gives the stages new epochs, under which they keep their KV.
//!
//! Gateways keep the old view meanwhile, so their requests wait. If the transfer is lost, an election
//! follows, and only the caches are gone.

use std::time::Duration;

use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{ElectionState, LeadershipTransfer, Presence},
};

use super::Member;
use crate::{
    election::TRANSFER_LIMIT,
    leader::{Leader, World},
};

/// How long a transferee waits for its predecessor's followers before it goes on without them.
const ROSTER_LIMIT: Duration = Duration::from_secs(1);

/// How long a node keeps the view of a coordinator that is in reach and has stepped down.
const VIEW_GRACE: Duration = Duration::from_secs(3);

/// A node whose transfer failed does not try again for this long, since each failure costs the caches.
const RETRY_PAUSE: Duration = Duration::from_secs(60);

/// A node's part in transfers of the office.
#[derive(Default)]
pub struct Office {
    offer: Option<Offer>,
    /// When this node may next hand the office on without need.
    next_transfer_at: Duration,
    /// When this node last followed the coordinator whose view it has.
    view_current_at: Duration,
}

/// A transfer to this node that it has not carried out yet.
struct Offer {
    from: NodeId,
    transfer: LeadershipTransfer,
    deadline: Duration,
}

impl Office {
    /// Takes a transfer to this node.
    pub fn handle_transfer(&mut self, from: NodeId, transfer: LeadershipTransfer, now: Duration) {
        self.offer = Some(Offer { from, transfer, deadline: now + TRANSFER_LIMIT });
    }
}

impl Member {
    pub(super) fn has_current_view(&self) -> bool {
        let coordinator = self.election.state().coordinator;
        coordinator.is_some() && self.view.coordinator == coordinator
    }

    /// Whether the last view's coordinator has just stepped down, and was not lost.
    pub(super) fn is_between_coordinators(&self) -> bool {
        self.last_tick < self.office.view_current_at + VIEW_GRACE
            && self.view.coordinator.is_some_and(|node| self.members.is_ready(node, self.last_tick))
    }

    pub(super) fn elect(&mut self, now: Duration) {
        let me = self.members.me();
        let before = self.election.state().coordinator;
        if self.has_current_view() {
            self.office.view_current_at = now;
        }
        self.election.set_partition(self.partition.advance(&self.members, before, now));

        let is_going = |presence| presence >= Presence::Stopping;
        let mut peers: Vec<_> =
            self.members.election_states(now).filter(|&(node, _)| node != me).collect();
        // A node that is about to stop leaves the office to others, who need not wait for its turn.
        let stays = |(node, _): &(NodeId, _)| !is_going(self.members.presence(*node));
        let is_stopping = is_going(self.heartbeat.presence()) && peers.iter().any(stays);
        peers.retain(|peer| stays(peer) || peer.1.coordinator.or(peer.1.transferee).is_some());
        let abstains = is_stopping || self.outnumbered.is_some();
        if is_stopping {
            self.transfer(now);
        }
        if abstains {
            self.election.step_down();
        } else {
            self.accept_offer(&peers, now);
        }
        self.election.handle_peers(&peers, abstains || self.members.any_arriving(now), now);
        if self.election.state().coordinator != before {
            self.change_coordinator(now);
        }
    }

    fn accept_offer(&mut self, peers: &[(NodeId, ElectionState)], now: Duration) {
        if self.election.is_leader() {
            return;
        }
        self.office.offer.take_if(|offer| now >= offer.deadline);
        let Some(offer) = &mut self.office.offer else { return };
        let names_this_node = |(node, state): &(NodeId, ElectionState)| {
            *node == offer.from
                && state.term == offer.transfer.term
                && state.transferee == Some(self.members.me())
        };
        if peers.iter().any(names_this_node) {
            offer.deadline = now + ROSTER_LIMIT;
            self.election.claim(peers);
        }
    }

    fn change_coordinator(&mut self, now: Duration) {
        self.resign();
        let state = self.election.state();
        match state.coordinator {
            Some(_) if self.election.is_leader() => {
                self.leader = Some(Leader::new(state.term));
                tracing::info!("this node is the coordinator, in term {}", state.term);
            }
            Some(node) => {
                self.office.next_transfer_at = now;
                self.members.handle_new_coordinator(node, now);
                let name = self.members.info(node).map_or("", |info| &info.name);
                tracing::info!("{name:?} is the coordinator");
            }
            None if self.is_between_coordinators() => {}
            None => tracing::warn!("the coordinator is gone"),
        }
    }

    fn resign(&mut self) {
        if let Some(leader) = self.leader.take() {
            let message = "the cluster is changing coordinator; try again";
            leader.resign(&Failure::new(FailureKind::Moving, message), &mut self.out);
            self.catalog_acks.release(&mut self.out);
        }
    }

    /// Does the coordinator's work, and hands the office on if another node would do it better.
    pub(super) fn lead(&mut self, now: Duration) {
        let Some(leader) = &mut self.leader else { return };
        let world = World::new(&self.members, self.election.state().term, now);
        let is_awaited =
            |node: &NodeId| !world.roster.contains_key(node) && world.members.is_ready(*node, now);
        if let Some(offer) = self.office.offer.take() {
            if now < offer.deadline && offer.transfer.roster.iter().any(is_awaited) {
                self.office.offer = Some(offer);
                return;
            }
            leader.inherit(offer.transfer.models, &world, &self.catalog, &mut self.out);
        }
        leader.advance(&world, &mut self.catalog, &mut self.out);
        self.catalog_acks.advance(&world, &self.catalog, &mut self.out);
        if now >= self.office.next_transfer_at
            && self.catalog_acks.is_empty()
            && leader.is_misplaced(&world, &self.catalog)
        {
            self.transfer(now);
        }
    }

    /// Hands the office to the best follower, if this node leads and has one.
    fn transfer(&mut self, now: Duration) {
        let Some(leader) = &self.leader else { return };
        let world = World::new(&self.members, self.election.state().term, now);
        let Some(transferee) = leader.transferee(&world) else { return };
        tracing::info!("handing the coordinator's office to {:?}", world.name(transferee));
        self.out.send(transferee, leader.to_transfer(&world));
        self.resign();
        self.election.transfer_to(transferee, now);
        self.office.next_transfer_at = now + RETRY_PAUSE;
    }
}
