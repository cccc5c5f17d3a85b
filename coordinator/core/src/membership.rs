//! Membership and failure detection: which nodes are alive, and each one's last heartbeat.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use covey_proto::{
    NodeId,
    peer::{ElectionState, Heartbeat, NodeInfo, Presence},
};

/// A node gossips its heartbeat at the first tick after this long: twice a second.
pub const HEARTBEAT_PERIOD: Duration = Duration::from_millis(400);

/// A node that has been silent for this long is lost.
pub const SILENCE_LIMIT: Duration = Duration::from_millis(2500);

/// How long a new data connection may wait for its first heartbeat and still count as arriving.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(3);

/// A node that comes back follows the coordinator within this time of linking to it.
const RETURN_LIMIT: Duration = Duration::from_secs(5);

/// A large fetch waits for the first of these times for a node that was lost. After a start, any
/// fetch waits for the second for the nodes of the last run.
const WAIT_AFTER_LOSS: Duration = Duration::from_secs(30);
const WAIT_AFTER_START: Duration = Duration::from_secs(120);

/// A node is flapping if its link has dropped this often within the window. It stops counting as
/// such once it has kept a link for the time of probation.
const FLAPS: usize = 3;
const FLAP_WINDOW: Duration = Duration::from_secs(300);
const PROBATION: Duration = Duration::from_secs(60);

/// The nodes that are away and may soon be back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Awaited {
    pub nodes: usize,
    /// Whether one of them has sent no heartbeat since this node started.
    pub is_cold: bool,
    /// The total time for which they are awaited.
    pub longest: Duration,
}

/// The nodes that this one has heard of, itself included.
#[derive(Debug)]
pub struct Members {
    me: NodeId,
    heard: BTreeMap<NodeId, LastHeartbeat>,
    links: BTreeMap<NodeId, Link>,
    /// The nodes of the last run that have sent no heartbeat in this one.
    absent: BTreeSet<NodeId>,
    /// The times at which each node's link last dropped, newest first.
    losses: BTreeMap<NodeId, VecDeque<Duration>>,
}

#[derive(Debug)]
struct LastHeartbeat {
    heartbeat: Heartbeat,
    first_at: Duration,
    last_at: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    serial: u64,
    since: Duration,
}

impl Members {
    /// Starts with no members. A node handles its own heartbeat like any other.
    pub fn new(me: NodeId, last_run: &[NodeId]) -> Self {
        Self {
            me,
            heard: BTreeMap::new(),
            links: BTreeMap::new(),
            absent: last_run.iter().copied().collect(),
            losses: BTreeMap::new(),
        }
    }

    /// This node's id.
    pub fn me(&self) -> NodeId {
        self.me
    }

    /// Records a heartbeat, unless a later one from the same run of that node came first. Returns
    /// whether it changed anything other than measurements and the time.
    pub fn handle_heartbeat(&mut self, from: NodeId, heartbeat: Heartbeat, now: Duration) -> bool {
        let incarnation = |beat: &Heartbeat| beat.info.as_ref().map(|info| info.incarnation);
        let known = self.heard.get(&from);
        let is_stale = known.is_some_and(|known| {
            incarnation(&known.heartbeat) == incarnation(&heartbeat)
                && known.heartbeat.sequence >= heartbeat.sequence
        });
        let is_same = |LastHeartbeat { heartbeat: old, .. }: &LastHeartbeat| {
            (old.election, old.presence, &old.catalog_digest)
                == (heartbeat.election, heartbeat.presence, &heartbeat.catalog_digest)
                && (&old.info, &old.connections) == (&heartbeat.info, &heartbeat.connections)
                && (&old.stages, &old.prefetches) == (&heartbeat.stages, &heartbeat.prefetches)
                && old.store == heartbeat.store
        };
        let is_news = !(self.is_heard(from, now) && known.is_some_and(is_same));
        if !is_stale {
            self.absent.remove(&from);
            let first_at = known.map_or(now, |known| known.first_at);
            self.heard.insert(from, LastHeartbeat { heartbeat, first_at, last_at: now });
        }
        is_news && !is_stale
    }

    /// Discounts a `pause` in which this process was not running, and so could receive no
    /// heartbeat.
    pub fn handle_pause(&mut self, pause: Duration, now: Duration) {
        for heard in self.heard.values_mut() {
            heard.last_at = now.min(heard.last_at + pause);
        }
    }

    /// Records the mesh's data connections, each with its serial.
    pub fn handle_links(&mut self, serials: &BTreeMap<NodeId, u64>, now: Duration) {
        for peer in self.links.keys().filter(|peer| !serials.contains_key(peer)) {
            let losses = self.losses.entry(*peer).or_default();
            losses.push_front(now);
            losses.truncate(FLAPS);
        }
        self.links.retain(|peer, link| serials.get(peer) == Some(&link.serial));
        for (&peer, &serial) in serials {
            self.links.entry(peer).or_insert(Link { serial, since: now });
        }
    }

    /// Records that this node now follows `coordinator`. If it has only just reconnected to that
    /// node, then this node was the one that dropped out, and the links that dropped meanwhile
    /// count against no other.
    pub fn handle_new_coordinator(&mut self, coordinator: NodeId, now: Duration) {
        let is_return =
            self.links.get(&coordinator).is_some_and(|link| now < link.since + RETURN_LIMIT);
        let lost_at = self.losses.get(&coordinator).and_then(|losses| losses.front().copied());
        if is_return && let Some(lost_at) = lost_at {
            for losses in self.losses.values_mut() {
                losses.retain(|&at| at + SILENCE_LIMIT < lost_at);
            }
        }
    }

    /// Drops the nodes that have left, and those of `forgotten` that are not running.
    pub fn forget(&mut self, forgotten: &[NodeId], now: Duration) {
        let is_gone = |&node: &NodeId| {
            !self.is_ready(node, now)
                && (forgotten.contains(&node) || self.presence(node) == Presence::Leaving)
        };
        for node in
            self.heard.keys().chain(&self.absent).copied().filter(is_gone).collect::<Vec<_>>()
        {
            self.heard.remove(&node);
            self.absent.remove(&node);
            self.losses.remove(&node);
        }
    }

    /// The other nodes that the next start should wait for.
    pub fn known(&self, now: Duration) -> Vec<NodeId> {
        let mut known: BTreeSet<_> = self.heard.keys().copied().collect();
        if now < WAIT_AFTER_START {
            known.extend(&self.absent);
        }
        known.remove(&self.me);
        known.into_iter().collect()
    }

    /// The nodes that are away, and may soon be back.
    pub fn awaited(&self, now: Duration) -> Awaited {
        let cold = if now < WAIT_AFTER_START { self.absent.len() } else { 0 };
        let is_lost = |&(&node, heard): &(&NodeId, &LastHeartbeat)| {
            !self.is_ready(node, now) && now < heard.last_at + WAIT_AFTER_LOSS
        };
        let longest = if cold > 0 { WAIT_AFTER_START } else { WAIT_AFTER_LOSS };
        Awaited {
            nodes: cold + self.heard.iter().filter(is_lost).count(),
            is_cold: cold > 0,
            longest,
        }
    }

    /// Whether the node keeps dropping out, and has not been back for long.
    pub fn is_flapping(&self, node: NodeId, now: Duration) -> bool {
        let flaps = self
            .losses
            .get(&node)
            .is_some_and(|times| times.len() == FLAPS && times[0] < times[FLAPS - 1] + FLAP_WINDOW);
        flaps && self.links.get(&node).is_some_and(|link| now < link.since + PROBATION)
    }

    /// Whether the node takes work, according to its last heartbeat.
    pub fn presence(&self, node: NodeId) -> Presence {
        self.heartbeat(node).map_or(Presence::Active, Heartbeat::presence)
    }

    /// This node's data connections, each with its serial.
    pub fn links(&self) -> impl Iterator<Item = (NodeId, u64)> {
        self.links.iter().map(|(&peer, link)| (peer, link.serial))
    }

    /// The serial of the connection from one node to another, as far as this node knows. A node's
    /// connection to itself never breaks.
    pub fn serial(&self, from: NodeId, to: NodeId) -> Option<u64> {
        if from == to {
            Some(0)
        } else if from == self.me {
            self.links.get(&to).map(|link| link.serial)
        } else {
            let connections = &self.heartbeat(from)?.connections;
            connections.iter().find(|known| known.peer == Some(to)).map(|known| known.serial)
        }
    }

    /// Whether the node's heartbeats still arrive, perhaps by way of others.
    pub fn is_heard(&self, node: NodeId, now: Duration) -> bool {
        self.heard
            .get(&node)
            .is_some_and(|heard| node == self.me || now < heard.last_at + SILENCE_LIMIT)
    }

    /// Whether both the control plane and the data plane reach the node.
    pub fn is_ready(&self, node: NodeId, now: Duration) -> bool {
        self.is_heard(node, now) && self.serial(self.me, node).is_some()
    }

    /// Whether some node has just connected and has yet to send a heartbeat.
    pub fn any_arriving(&self, now: Duration) -> bool {
        let arriving = |(&peer, link): (&NodeId, &Link)| {
            now < link.since + ARRIVAL_LIMIT && !self.is_heard(peer, now)
        };
        self.links.iter().any(arriving)
    }

    /// Every node that has sent a heartbeat and is not forgotten, including lost ones.
    pub fn all(&self) -> impl Iterator<Item = (NodeId, &Heartbeat)> {
        self.heard.iter().map(|(&node, heard)| (node, &heard.heartbeat))
    }

    /// The ready nodes, with their states in the election.
    pub fn election_states(&self, now: Duration) -> impl Iterator<Item = (NodeId, ElectionState)> {
        self.all()
            .filter(move |&(node, _)| self.is_ready(node, now))
            .map(|(node, heartbeat)| (node, heartbeat.election.unwrap_or_default()))
    }

    /// The node's last heartbeat.
    pub fn heartbeat(&self, node: NodeId) -> Option<&Heartbeat> {
        self.heard.get(&node).map(|heard| &heard.heartbeat)
    }

    /// The [`NodeInfo`] in the node's last heartbeat.
    pub fn info(&self, node: NodeId) -> Option<&NodeInfo> {
        self.heartbeat(node)?.info.as_ref()
    }

    /// A distinct name for every node. Of nodes that share a name, the live one that was heard
    /// first keeps it, and the others get their id as a suffix.
    pub fn names(&self, now: Duration) -> BTreeMap<NodeId, String> {
        let mut order: Vec<_> = self.heard.iter().collect();
        order.sort_by_key(|&(&node, heard)| (!self.is_heard(node, now), heard.first_at));
        let mut taken = BTreeSet::new();
        let named = order.into_iter().map(|(&node, _)| {
            let name = self.info(node).map_or("", |info| &info.name);
            (node, if taken.insert(name) { name.to_owned() } else { format!("{name}-{node}") })
        });
        named.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(n: u8) -> NodeId {
        NodeId::from_key([n; 32])
    }

    fn beat(name: &str, incarnation: u64, sequence: u64) -> Heartbeat {
        let info = NodeInfo { name: name.into(), incarnation, ..Default::default() };
        Heartbeat { info: Some(info), sequence, ..Default::default() }
    }

    #[test]
    fn a_node_is_ready_only_while_both_planes_reach_it() {
        let mut members = Members::new(id(0), &[]);
        let start = Duration::ZERO;
        members.handle_links(&[(id(1), 7)].into(), start);
        assert!(!members.is_ready(id(1), start) && members.any_arriving(start));
        members.handle_heartbeat(id(1), beat("b", 1, 1), start);
        assert!(members.is_ready(id(1), start) && !members.any_arriving(start));
        assert!(!members.is_ready(id(1), SILENCE_LIMIT));
        members.handle_links(&BTreeMap::new(), start);
        assert!(!members.is_ready(id(1), start));
    }

    #[test]
    fn a_stale_heartbeat_is_dropped_but_a_restart_is_not() {
        let mut members = Members::new(id(0), &[]);
        members.handle_heartbeat(id(1), beat("new", 1, 9), Duration::ZERO);
        members.handle_heartbeat(id(1), beat("old", 1, 8), Duration::ZERO);
        assert_eq!(members.info(id(1)).unwrap().name, "new");
        members.handle_heartbeat(id(1), beat("restarted", 2, 1), Duration::ZERO);
        assert_eq!(members.info(id(1)).unwrap().name, "restarted");
    }

    #[test]
    fn a_node_that_comes_back_to_its_coordinator_counts_the_dropout_against_nobody_else() {
        for is_own_fault in [false, true] {
            let mut members = Members::new(id(0), &[]);
            let links = [(id(1), 1), (id(2), 2)].into();
            let mut now = Duration::ZERO;
            members.handle_links(&links, now);
            for _ in 0..FLAPS {
                now += Duration::from_secs(10);
                members.handle_links(&BTreeMap::new(), now);
                members.handle_links(&links, now);
                if is_own_fault {
                    members.handle_new_coordinator(id(1), now);
                }
            }
            assert_eq!([1, 2].map(|peer| members.is_flapping(id(peer), now)), [!is_own_fault; 2]);
        }
    }

    #[test]
    fn a_namesake_gets_a_suffix_until_the_first_holder_is_lost() {
        let mut members = Members::new(id(0), &[]);
        let second = Duration::from_secs(1);
        members.handle_heartbeat(id(2), beat("pc", 1, 1), Duration::ZERO);
        members.handle_heartbeat(id(1), beat("pc", 1, 1), second);
        assert_eq!(members.names(second)[&id(1)], "pc-01010101");
        assert_eq!(members.names(SILENCE_LIMIT)[&id(1)], "pc");
        assert_eq!(members.names(SILENCE_LIMIT)[&id(2)], "pc-02020202");
    }
}
