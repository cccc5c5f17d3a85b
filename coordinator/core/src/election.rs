//! Who leads. There is no majority rule, so that two machines survive the loss of either.
//!
//! - A node vouches only for a coordinator that it reaches itself, and stays with it while it leads.
//! - Nobody claims while a reachable peer vouches for someone. Otherwise the greatest id claims the
//!   next term, and each lesser id waits one [`TURN`] longer.
//! - Of two coordinators that meet, the one with fewer followers yields; ties go by term, then id.
//! - A node that changes sides raises its term above any that it has served in, and a coordinator
//!   takes its followers' highest. Its epochs then outrank all that its followers have seen.

use std::time::Duration;

use covey_proto::{NodeId, peer::Stance};

/// How long a node leaves the claim to each better-ranked peer.
const TURN: Duration = Duration::from_secs(1);

/// One node's part in the election.
#[derive(Debug)]
pub struct Election {
    me: NodeId,
    stance: Stance,
    /// The last coordinator served, whose epochs this node's stages may still remember.
    served: Option<NodeId>,
    /// Since when nobody in reach has led or vouched; in the future while a new node listens.
    vacant_since: Duration,
}

impl Election {
    /// A node that has stored `term`, and claims nothing before `listen_until`.
    pub fn new(me: NodeId, term: u64, listen_until: Duration) -> Self {
        let stance = Stance { term, coordinator: None, followers: 0 };
        Self { me, stance, served: None, vacant_since: listen_until }
    }

    /// What this node tells the others.
    pub fn stance(&self) -> Stance {
        self.stance
    }

    /// Whether this node is a coordinator.
    pub fn leads(&self) -> bool {
        self.stance.coordinator == Some(self.me)
    }

    /// Stops leading, if it does.
    pub fn stand_down(&mut self) {
        if self.leads() {
            self.stance = Stance { term: self.stance.term, coordinator: None, followers: 0 };
        }
    }

    /// Reconsiders, given the stances of the other ready nodes. `arriving` holds a claim back while
    /// a connected peer has yet to be heard.
    pub fn handle_peers(&mut self, peers: &[(NodeId, Stance)], arriving: bool, now: Duration) {
        let claimants = || peers.iter().filter(|(peer, stance)| stance.coordinator == Some(*peer));
        let strongest = claimants().max_by_key(|(peer, stance)| strength(*peer, stance));
        if self.leads() {
            self.count_followers(peers);
            let mine = strength(self.me, &self.stance);
            if let Some(rival) = strongest.filter(|(peer, stance)| strength(*peer, stance) > mine) {
                self.follow(rival);
            }
        } else if let Some(leader) =
            claimants().find(|(peer, _)| self.stance.coordinator == Some(*peer)).or(strongest)
        {
            self.follow(leader);
        } else {
            self.consider_claiming(peers, arriving, now);
            return;
        }
        self.vacant_since = now;
    }

    fn count_followers(&mut self, peers: &[(NodeId, Stance)]) {
        self.stance.followers = 0;
        for (_, stance) in peers.iter().filter(|(_, stance)| stance.coordinator == Some(self.me)) {
            self.stance.followers += 1;
            self.stance.term = self.stance.term.max(stance.term);
        }
    }

    fn follow(&mut self, &(leader, theirs): &(NodeId, Stance)) {
        let changes_sides = self.served.replace(leader).is_some_and(|served| served != leader);
        let term = self.stance.term.saturating_add(changes_sides.into()).max(theirs.term);
        self.stance = Stance { term, coordinator: Some(leader), followers: 0 };
    }

    fn consider_claiming(&mut self, peers: &[(NodeId, Stance)], arriving: bool, now: Duration) {
        self.stance.coordinator = None;
        let vouches = |stance: &Stance| stance.coordinator.is_some_and(|leader| leader != self.me);
        if arriving || peers.iter().any(|(_, stance)| vouches(stance)) {
            self.vacant_since = self.vacant_since.max(now);
            return;
        }
        let better = peers.iter().filter(|(peer, _)| *peer > self.me).count();
        if now >= self.vacant_since + TURN * better as u32 {
            let known =
                peers.iter().map(|(_, stance)| stance.term).fold(self.stance.term, u64::max);
            self.stance.term = known.saturating_add(1);
            self.stance.coordinator = Some(self.me);
            self.served = Some(self.me);
        }
    }
}

fn strength(node: NodeId, stance: &Stance) -> (u32, u64, NodeId) {
    (stance.followers, stance.term, node)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;

    fn id(n: u8) -> NodeId {
        NodeId::from_key([n; 32])
    }

    fn peer(n: u8, term: u64, coordinator: Option<u8>, followers: u32) -> (NodeId, Stance) {
        (id(n), Stance { term, coordinator: coordinator.map(id), followers })
    }

    fn leader(n: u8, term: u64) -> Election {
        let mut election = Election::new(id(n), term - 1, NOW);
        election.handle_peers(&[], false, NOW);
        election
    }

    #[test]
    fn a_new_node_listens_and_then_claims_the_next_term() {
        let mut election = Election::new(id(1), 4, TURN);
        election.handle_peers(&[], false, NOW);
        assert!(!election.leads());
        election.handle_peers(&[], true, TURN);
        assert!(!election.leads());
        election.handle_peers(&[], false, TURN);
        assert_eq!(election.stance(), peer(1, 5, Some(1), 0).1);
    }

    #[test]
    fn a_lesser_node_claims_only_when_the_better_one_does_not() {
        let mut election = Election::new(id(1), 0, NOW);
        election.handle_peers(&[peer(2, 6, None, 0)], false, NOW);
        assert!(!election.leads());
        election.handle_peers(&[peer(2, 6, None, 0)], false, TURN);
        assert_eq!(election.stance(), peer(1, 7, Some(1), 0).1);
    }

    #[test]
    fn nobody_claims_or_vouches_for_a_coordinator_that_only_a_peer_reaches() {
        let mut election = Election::new(id(9), 0, NOW);
        election.handle_peers(&[peer(2, 3, Some(5), 0)], false, TURN * 100);
        assert_eq!(election.stance().coordinator, None);
    }

    #[test]
    fn more_followers_win_and_the_winner_takes_a_higher_term() {
        let (mut lone, mut followed) = (leader(9, 8), leader(1, 2));
        let follower = peer(2, 2, Some(1), 0);
        followed.handle_peers(&[follower, (id(9), lone.stance())], false, NOW);
        lone.handle_peers(&[follower, (id(1), followed.stance())], false, NOW);
        followed.handle_peers(&[follower, (id(9), lone.stance())], false, NOW);
        assert_eq!(lone.stance().coordinator, Some(id(1)));
        assert_eq!(followed.stance(), peer(1, 9, Some(1), 2).1);
    }

    #[test]
    fn a_restarted_follower_leaves_the_term_alone() {
        let mut election = Election::new(id(9), 3, TURN);
        election.handle_peers(&[peer(1, 3, Some(1), 0)], false, NOW);
        assert_eq!(election.stance(), peer(9, 3, Some(1), 0).1);
    }
}
