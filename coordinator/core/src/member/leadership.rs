//! Becomes the leader, steps down, and transfers leadership.
//!
//! Every token passes through the leader's node, so a leader that holds no stage transfers leadership to
//! a node that does, as soon as it is idle. So does one that is stopping, idle or not.
//!
//! 1. The leader steps down for good, and names the transferee in its election state. Its engines stop,
//!    and give it the idle pipelines' prefix caches.
//! 2. It sends those, with their plans, in a `LeadershipTransfer`.
//! 3. The transferee claims the next term once it has both that message and that election state.
//! 4. When the other nodes follow it, it gives the stages new epochs, under which they keep their KV.
//!
//! Gateways keep the old view meanwhile, so their requests wait. If the message is lost, an election
//! follows, and only the caches are gone.

use std::time::Duration;

use covey_proto::{
    Epoch, NodeId,
    peer::{ElectionState, LeadershipTransfer, PrefixCache, Presence},
};

use super::Member;
use crate::{
    election::TRANSFER_LIMIT,
    leader::{ClusterState, Leader, OutgoingTransfer},
};

/// How long a transferee waits for the last leader's followers before it goes on without them.
const FOLLOWERS_WAIT: Duration = Duration::from_secs(1);

/// How long a node keeps the view of a leader that is in reach and has stepped down.
const VIEW_GRACE: Duration = Duration::from_secs(3);

/// A node whose transfer failed does not try again for this long, since each failure costs the caches.
const RETRY_PAUSE: Duration = Duration::from_secs(60);

/// A node's part in leadership transfers.
#[derive(Default)]
pub struct Transfers {
    incoming: Option<Offer>,
    outgoing: Option<OutgoingTransfer>,
    /// When this node may next transfer leadership without being forced to.
    next_transfer_at: Duration,
    /// When this node last followed the leader whose view it has.
    view_current_at: Duration,
}

/// A transfer to this node that it has not carried out yet.
struct Offer {
    from: NodeId,
    transfer: LeadershipTransfer,
    deadline: Duration,
}

impl Transfers {
    /// Takes a transfer to this node.
    pub fn handle_offer(&mut self, from: NodeId, transfer: LeadershipTransfer, now: Duration) {
        self.incoming = Some(Offer { from, transfer, deadline: now + TRANSFER_LIMIT });
    }

    /// Takes the prefix cache of a scheduler that has stopped for a transfer from this node.
    pub fn handle_cache(&mut self, epoch: Epoch, cache: Option<PrefixCache>) {
        if let Some(outgoing) = &mut self.outgoing {
            outgoing.handle_cache(epoch, cache);
        }
    }
}

impl Member {
    /// Whether the last view came from the leader that this node follows now.
    pub(super) fn has_current_view(&self) -> bool {
        let coordinator = self.election.state().coordinator;
        coordinator.is_some() && self.view.coordinator == coordinator
    }

    /// Whether the last view's leader has just stepped down, and was not lost.
    pub(super) fn is_between_leaders(&self) -> bool {
        self.last_tick < self.transfers.view_current_at + VIEW_GRACE
            && self.view.coordinator.is_some_and(|node| self.members.is_ready(node, self.last_tick))
    }

    /// Moves the election along, and starts or stops leading if its outcome has changed.
    pub(super) fn elect(&mut self, now: Duration) {
        let me = self.members.me();
        let before = self.election.state().coordinator;
        if self.has_current_view() {
            self.transfers.view_current_at = now;
        }
        self.election.set_partition(self.partition.advance(&self.members, before, now));

        let mut peers: Vec<_> =
            self.members.election_states(now).filter(|&(node, _)| node != me).collect();
        // A node that is about to stop leaves leadership to others, who need not wait for its turn.
        let stays = |node: NodeId| self.members.presence(node) < Presence::Stopping;
        let is_stopping = self.heartbeat.presence() >= Presence::Stopping
            && peers.iter().any(|&(node, _)| stays(node));
        peers.retain(|(node, state)| {
            stays(*node) || state.coordinator.or(state.transferee).is_some()
        });
        let abstains = is_stopping || self.outnumbered.is_some();
        if is_stopping {
            self.transfer_leadership(now);
        }
        if abstains {
            self.election.step_down();
        } else {
            self.accept_offer(&peers, now);
        }
        self.election.handle_peers(&peers, abstains || self.members.any_arriving(now), now);
        if self.election.state().coordinator != before {
            self.change_leader(now);
        }
    }

    fn accept_offer(&mut self, peers: &[(NodeId, ElectionState)], now: Duration) {
        if self.election.is_leader() {
            return;
        }
        self.transfers.incoming.take_if(|offer| now >= offer.deadline);
        let Some(offer) = &mut self.transfers.incoming else { return };
        let names_this_node = |(node, state): &(NodeId, ElectionState)| {
            *node == offer.from
                && state.term == offer.transfer.term
                && state.transferee == Some(self.members.me())
        };
        if peers.iter().any(names_this_node) {
            offer.deadline = now + FOLLOWERS_WAIT;
            self.election.claim(peers);
        }
    }

    fn change_leader(&mut self, now: Duration) {
        if let Some(leader) = self.leader.take() {
            leader.step_down(&mut self.out);
            self.catalog_acks.release(&mut self.out);
        }
        let state = self.election.state();
        match state.coordinator {
            Some(_) if self.election.is_leader() => {
                self.leader = Some(Leader::new(state.term));
                tracing::info!("this node is the coordinator, in term {}", state.term);
            }
            Some(node) => {
                self.transfers.next_transfer_at = now;
                self.members.handle_new_coordinator(node, now);
                let name = self.members.info(node).map_or("", |info| &info.name);
                tracing::info!("{name:?} is the coordinator");
            }
            None if self.is_between_leaders() => {}
            None => tracing::warn!("the coordinator is gone"),
        }
    }

    /// Does the leader's work, and transfers leadership if another node would do that better.
    pub(super) fn lead(&mut self, now: Duration) {
        let Some(leader) = &mut self.leader else { return };
        let cluster = ClusterState::new(&self.members, self.election.state().term, now);
        let is_awaited = |node: &NodeId| {
            !cluster.roster.contains_key(node) && cluster.members.is_ready(*node, now)
        };
        if let Some(offer) = self.transfers.incoming.take() {
            if now < offer.deadline && offer.transfer.roster.iter().any(is_awaited) {
                self.transfers.incoming = Some(offer);
                return;
            }
            leader.inherit(offer.transfer.pipelines, &cluster, &self.catalog, &mut self.out);
        }
        leader.advance(&cluster, &mut self.catalog, &mut self.out);
        self.catalog_acks.advance(&cluster, &self.catalog, &mut self.out);
        if now >= self.transfers.next_transfer_at
            && self.catalog_acks.is_empty()
            && leader.is_misplaced(&cluster, &self.catalog)
        {
            self.transfer_leadership(now);
        }
    }

    /// Sends the message of a transfer from this node, once that has its prefix caches.
    pub(super) fn finish_transfer(&mut self, now: Duration) {
        if let Some(outgoing) = self.transfers.outgoing.take_if(|outgoing| outgoing.is_due(now)) {
            outgoing.send(&mut self.out);
        }
    }

    /// Steps down in favour of the best follower, if this node leads and has one.
    fn transfer_leadership(&mut self, now: Duration) {
        let Some(leader) = &self.leader else { return };
        let cluster = ClusterState::new(&self.members, self.election.state().term, now);
        let Some(transferee) = leader.transferee(&cluster) else { return };
        tracing::info!("making {:?} the coordinator", cluster.name(transferee));
        self.transfers.outgoing = self
            .leader
            .take()
            .map(|leader| leader.transfer_to(transferee, &cluster, &mut self.out));
        self.catalog_acks.release(&mut self.out);
        self.election.transfer_to(transferee, now);
        self.transfers.next_transfer_at = now + RETRY_PAUSE;
    }
}
