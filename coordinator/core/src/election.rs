//! Leader election. As in Raft, a leader (the coordinator) claims a term, and a higher term fences
//! off a lower one. Unlike Raft there is no majority rule, so that two machines survive the loss of
//! either.
//!
//! - A node follows only a coordinator that it reaches itself, and stays with it while that leads.
//! - Nobody claims a term while a reachable peer follows someone. Otherwise the best-ranked node
//!   claims the next term, and each other waits one [`CLAIM_DELAY`] longer. Nodes that hold stages rank
//!   first.
//! - Of two coordinators that meet, the one with the lower [`Precedence`] steps down.
//! - A coordinator may transfer leadership to a node that it names. No other claims meanwhile.
//! - A node that changes coordinators raises its term above any that it has served in, and a
//!   coordinator adopts its followers' highest. Its epochs then outrank all that its followers have
//!   seen.

use std::time::Duration;

use covey_proto::{
    NodeId,
    peer::{ElectionState, PartitionStatus},
};

/// How long a node waits for each better-ranked peer to claim, before it claims itself.
const CLAIM_DELAY: Duration = Duration::from_secs(1);

/// How long a coordinator that has stepped down waits for its transferee to claim.
pub const TRANSFER_LIMIT: Duration = Duration::from_secs(2);

/// One node's election state machine.
#[derive(Debug)]
pub struct Election {
    me: NodeId,
    state: ElectionState,
    /// The last coordinator that this node followed, whose epochs its stages may still remember.
    last_followed: Option<NodeId>,
    /// The time since which no reachable node has led or followed. It is in the future while a new
    /// node listens for peers.
    leaderless_since: Duration,
    /// When this node stops naming its transferee.
    transfer_deadline: Duration,
}

/// Decides which of two coordinators stays when they meet, by its fields in this order. The winner
/// keeps its plans and caches.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    holds_stages: bool,
    /// One point is for having lost no stage, and one for having clients. A partition that only
    /// stood in for the other thus wins only if it has the clients and more nodes too.
    points: u8,
    followers: u32,
    is_intact: bool,
    term: u64,
    node: NodeId,
}

impl Election {
    /// Starts a node that has stored `term`, and that claims nothing before `listen_until`.
    pub fn new(me: NodeId, term: u64, listen_until: Duration) -> Self {
        let state = ElectionState { term, ..ElectionState::default() };
        Self {
            me,
            state,
            last_followed: None,
            leaderless_since: listen_until,
            transfer_deadline: Duration::ZERO,
        }
    }

    /// The state that this node gossips.
    pub fn state(&self) -> ElectionState {
        self.state
    }

    /// Whether this node is a coordinator.
    pub fn is_leader(&self) -> bool {
        self.state.coordinator == Some(self.me)
    }

    /// Stops leading, if this node leads.
    pub fn step_down(&mut self) {
        if self.is_leader() {
            self.state = ElectionState { coordinator: None, followers: 0, ..self.state };
        }
    }

    /// Records what this node and its followers serve.
    pub fn set_partition(&mut self, partition: PartitionStatus) {
        self.state.partition = Some(partition);
    }

    /// Steps down in favour of `transferee`. If that node does not claim in time, an election
    /// follows.
    pub fn transfer_to(&mut self, transferee: NodeId, now: Duration) {
        self.step_down();
        self.state.transferee = Some(transferee);
        self.transfer_deadline = now + TRANSFER_LIMIT;
    }

    /// Becomes the coordinator, in a term later than any that this node knows of.
    pub fn claim(&mut self, peers: &[(NodeId, ElectionState)]) {
        let known = peers.iter().map(|(_, state)| state.term).fold(self.state.term, u64::max);
        self.state.term = known.saturating_add(1);
        self.state.coordinator = Some(self.me);
        self.state.transferee = None;
        self.last_followed = Some(self.me);
    }

    /// Advances the election, given the states of the other ready nodes. `arriving` holds a claim
    /// back while a connected peer has yet to send a heartbeat.
    pub fn handle_peers(
        &mut self,
        peers: &[(NodeId, ElectionState)],
        arriving: bool,
        now: Duration,
    ) {
        let claimants = || peers.iter().filter(|(peer, state)| state.coordinator == Some(*peer));
        let strongest = claimants().max_by_key(|(peer, state)| precedence(*peer, state));
        if self.is_leader() {
            self.count_followers(peers);
            let mine = precedence(self.me, &self.state);
            if let Some(rival) = strongest.filter(|(peer, state)| precedence(*peer, state) > mine) {
                self.follow(rival);
            }
        } else if let Some(leader) =
            claimants().find(|(peer, _)| self.state.coordinator == Some(*peer)).or(strongest)
        {
            self.follow(leader);
        } else {
            self.consider_claiming(peers, arriving, now);
            return;
        }
        self.leaderless_since = now;
    }

    fn count_followers(&mut self, peers: &[(NodeId, ElectionState)]) {
        self.state.followers = 0;
        for (_, state) in peers.iter().filter(|(_, state)| state.coordinator == Some(self.me)) {
            self.state.followers += 1;
            self.state.term = self.state.term.max(state.term);
        }
    }

    fn follow(&mut self, &(leader, theirs): &(NodeId, ElectionState)) {
        let changes_coordinator =
            self.last_followed.replace(leader).is_some_and(|last_followed| last_followed != leader);
        let term = self.state.term.saturating_add(changes_coordinator.into()).max(theirs.term);
        let partition = self.state.partition;
        self.state = ElectionState {
            term,
            coordinator: Some(leader),
            partition,
            ..ElectionState::default()
        };
    }

    fn consider_claiming(
        &mut self,
        peers: &[(NodeId, ElectionState)],
        arriving: bool,
        now: Duration,
    ) {
        self.state.coordinator = None;
        let is_ready = |node: &mut NodeId| peers.iter().any(|(peer, _)| peer == node);
        self.state.transferee.take_if(|node| now >= self.transfer_deadline || !is_ready(node));
        let has_leader = |state: &ElectionState| {
            state.transferee.is_some() || state.coordinator.is_some_and(|leader| leader != self.me)
        };
        if arriving || has_leader(&self.state) || peers.iter().any(|(_, state)| has_leader(state)) {
            self.leaderless_since = self.leaderless_since.max(now);
            return;
        }
        let rank =
            |node, state: &ElectionState| (state.partition.unwrap_or_default().holds_stages, node);
        let mine = rank(self.me, &self.state);
        let better = peers.iter().filter(|(peer, state)| rank(*peer, state) > mine).count();
        if now >= self.leaderless_since + CLAIM_DELAY * better as u32 {
            self.claim(peers);
        }
    }
}

fn precedence(node: NodeId, state: &ElectionState) -> Precedence {
    let PartitionStatus { holds_stages, is_intact, is_in_use } =
        state.partition.unwrap_or_default();
    let points = u8::from(is_intact) + u8::from(is_in_use);
    Precedence {
        holds_stages,
        points,
        followers: state.followers,
        is_intact,
        term: state.term,
        node,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;

    fn id(n: u8) -> NodeId {
        NodeId::from_key([n; 32])
    }

    fn peer(n: u8, term: u64, coordinator: Option<u8>, followers: u32) -> (NodeId, ElectionState) {
        (
            id(n),
            ElectionState {
                term,
                coordinator: coordinator.map(id),
                followers,
                ..ElectionState::default()
            },
        )
    }

    fn leader(n: u8, term: u64) -> Election {
        let mut election = Election::new(id(n), term - 1, NOW);
        election.handle_peers(&[], false, NOW);
        election
    }

    #[test]
    fn a_new_node_listens_and_then_claims_the_next_term() {
        let mut election = Election::new(id(1), 4, CLAIM_DELAY);
        election.handle_peers(&[], false, NOW);
        assert!(!election.is_leader());
        election.handle_peers(&[], true, CLAIM_DELAY);
        assert!(!election.is_leader());
        election.handle_peers(&[], false, CLAIM_DELAY);
        assert_eq!(election.state(), peer(1, 5, Some(1), 0).1);
    }

    #[test]
    fn a_lesser_node_claims_only_when_the_better_one_does_not() {
        let mut election = Election::new(id(1), 0, NOW);
        election.handle_peers(&[peer(2, 6, None, 0)], false, NOW);
        assert!(!election.is_leader());
        election.handle_peers(&[peer(2, 6, None, 0)], false, CLAIM_DELAY);
        assert_eq!(election.state(), peer(1, 7, Some(1), 0).1);
    }

    #[test]
    fn nobody_claims_or_follows_while_only_a_peer_reaches_the_coordinator() {
        let mut election = Election::new(id(9), 0, NOW);
        election.handle_peers(&[peer(2, 3, Some(5), 0)], false, CLAIM_DELAY * 100);
        assert_eq!(election.state().coordinator, None);
    }

    #[test]
    fn more_followers_win_and_the_winner_takes_a_higher_term() {
        let mut lone = leader(9, 8);
        let mut followed = leader(1, 2);
        let follower = peer(2, 2, Some(1), 0);
        followed.handle_peers(&[follower, (id(9), lone.state())], false, NOW);
        lone.handle_peers(&[follower, (id(1), followed.state())], false, NOW);
        followed.handle_peers(&[follower, (id(9), lone.state())], false, NOW);
        assert_eq!(lone.state().coordinator, Some(id(1)));
        assert_eq!(followed.state(), peer(1, 9, Some(1), 2).1);
    }

    #[test]
    fn the_partition_that_lost_no_stage_yields_only_to_more_nodes_that_have_the_clients() {
        let holding = PartitionStatus { holds_stages: true, ..PartitionStatus::default() };
        let in_use = PartitionStatus { is_in_use: true, ..holding };
        for (partition, followers, yields) in [
            (PartitionStatus::default(), 3, false),
            (holding, 3, false),
            (in_use, 0, false),
            (in_use, 1, true),
        ] {
            let mut desk = leader(1, 2);
            desk.set_partition(PartitionStatus { is_intact: true, ..holding });
            let (rival, state) = peer(9, 8, Some(9), followers);
            desk.handle_peers(
                &[(rival, ElectionState { partition: Some(partition), ..state })],
                false,
                NOW,
            );
            assert_eq!(desk.is_leader(), !yields, "{partition:?} with {followers} followers");
        }
    }

    #[test]
    fn nobody_else_claims_during_a_transfer_until_it_has_failed() {
        let mut old = leader(9, 2);
        let mut bystander = Election::new(id(10), 2, NOW);
        let transferee = peer(1, 2, Some(9), 0);
        old.transfer_to(id(1), NOW);
        old.handle_peers(&[transferee], false, CLAIM_DELAY);
        bystander.handle_peers(&[(id(9), old.state())], false, CLAIM_DELAY);
        assert!(!old.is_leader() && !bystander.is_leader());
        old.handle_peers(&[transferee], false, TRANSFER_LIMIT);
        assert_eq!(old.state(), peer(9, 3, Some(9), 0).1);
    }

    #[test]
    fn a_restarted_follower_leaves_the_term_alone() {
        let mut election = Election::new(id(9), 3, CLAIM_DELAY);
        election.handle_peers(&[peer(1, 3, Some(1), 0)], false, NOW);
        assert_eq!(election.state(), peer(9, 3, Some(1), 0).1);
    }
}
