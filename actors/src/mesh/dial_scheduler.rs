//! Decides which address to dial and when. It has no I/O and no clock: times are durations since
//! any fixed start.
//!
//! Each address is dialled independently, so a dead one never delays a live one, and the first of a
//! node's addresses to answer makes the link.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use covey_proto::NodeId;

const MAX_ENTRIES: usize = 2048;
const MAX_DIALS: usize = 32;

/// The backoff after a dial starts at the first of these, and doubles up to the second.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// The backoff for an address that refused the handshake, or that has been dead for long.
const LONG_BACKOFF: Duration = Duration::from_secs(30);

/// A link that ends sooner than this is not redialled at once, so that a fault cannot cause a busy
/// loop.
const STABLE_LINK: Duration = Duration::from_secs(2);

/// An address to dial, and how this node learned of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    /// A `host:port` from the user. It is never forgotten.
    Configured(String),
    /// An address at which a member was, or at which another member says that it is.
    Member(NodeId, SocketAddr),
    /// An address from mDNS, which any program on the network can announce.
    Mdns(NodeId, SocketAddr),
}

impl Target {
    pub fn address(&self) -> String {
        match self {
            Self::Configured(text) => text.clone(),
            Self::Member(_, address) | Self::Mdns(_, address) => address.to_string(),
        }
    }

    fn expected(&self) -> Option<NodeId> {
        match self {
            Self::Configured(_) => None,
            Self::Member(node, _) | Self::Mdns(node, _) => Some(*node),
        }
    }

    /// How many dials in a row may fail before the backoff is long.
    fn max_quick_retries(&self) -> u32 {
        if matches!(self, Self::Mdns(..)) { 3 } else { 100 }
    }
}

/// How a dial ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum DialOutcome {
    Connected(NodeId),
    Refused,
    /// The node is a member of another version, whose upgrade or departure should be noticed soon.
    Incompatible,
    Failed,
}

#[derive(Debug, Default)]
struct Entry {
    /// The node that last answered a dial.
    answered_by: Option<NodeId>,
    /// The number of dials since the last stable link.
    dials: u32,
    due: Duration,
    is_dialling: bool,
}

/// Every address that might lead to a member, with its backoff.
#[derive(Debug)]
pub(super) struct DialScheduler {
    me: NodeId,
    entries: BTreeMap<Target, Entry>,
    linked_since: BTreeMap<NodeId, Duration>,
}

impl DialScheduler {
    pub fn new(me: NodeId) -> Self {
        Self { me, entries: BTreeMap::new(), linked_since: BTreeMap::new() }
    }

    /// Adds a target, which is due at once. A full table evicts the target that has failed most
    /// often, or ignores the new one if none has failed.
    pub fn add(&mut self, target: Target) {
        if self.entries.contains_key(&target) || target.expected() == Some(self.me) {
            return;
        }
        if self.entries.len() >= MAX_ENTRIES {
            let evictable = self.entries.iter().filter(|(target, entry)| {
                target.expected().is_some() && entry.dials > 0 && !entry.is_dialling
            });
            let Some((worst, _)) = evictable.max_by_key(|(_, entry)| entry.dials) else { return };
            self.entries.remove(&worst.clone());
        }
        self.entries.insert(target, Entry::default());
    }

    /// Replaces the targets that came from mDNS.
    pub fn handle_mdns_peers(&mut self, discovered: Vec<Target>) {
        self.entries.retain(|target, entry| {
            !matches!(target, Target::Mdns(..)) || entry.is_dialling || discovered.contains(target)
        });
        for target in discovered {
            self.add(target);
        }
    }

    pub fn handle_link_up(&mut self, node: NodeId, now: Duration) {
        self.linked_since.insert(node, now);
    }

    pub fn handle_link_down(&mut self, node: NodeId, now: Duration) {
        if self.linked_since.remove(&node).is_some_and(|since| now >= since + STABLE_LINK) {
            for (target, entry) in &mut self.entries {
                if entry.answered_by.or(target.expected()) == Some(node) {
                    entry.dials = 0;
                    entry.due = now;
                }
            }
        }
    }

    pub fn handle_outcome(&mut self, target: &Target, outcome: DialOutcome, now: Duration) {
        let Some(entry) = self.entries.get_mut(target) else { return };
        let backoff = match outcome {
            DialOutcome::Refused => LONG_BACKOFF,
            DialOutcome::Incompatible => MAX_BACKOFF,
            DialOutcome::Failed if entry.dials >= target.max_quick_retries() => LONG_BACKOFF,
            _ => MAX_BACKOFF.min(MIN_BACKOFF * (1 << entry.dials.min(16))),
        };
        if let DialOutcome::Connected(node) = outcome {
            entry.answered_by = Some(node);
        }
        entry.is_dialling = false;
        entry.dials = entry.dials.saturating_add(1);
        entry.due = now + backoff;
    }

    /// Returns the next target to dial now, the least tried first. The caller must report its
    /// outcome.
    pub fn poll_dial(&mut self, now: Duration) -> Option<Target> {
        let due = self.waiting().filter(|(_, entry)| entry.due <= now);
        let target = due.min_by_key(|(_, entry)| entry.dials)?.0.clone();
        self.entries.get_mut(&target)?.is_dialling = true;
        Some(target)
    }

    /// When [`poll_dial`](Self::poll_dial) next has something, if nothing else happens first.
    pub fn next_due(&self) -> Option<Duration> {
        self.waiting().map(|(_, entry)| entry.due).min()
    }

    fn waiting(&self) -> impl Iterator<Item = (&Target, &Entry)> {
        let has_room = self.entries.values().filter(|entry| entry.is_dialling).count() < MAX_DIALS;
        let is_reached = |node: NodeId| node == self.me || self.linked_since.contains_key(&node);
        self.entries.iter().filter(move |(target, entry)| {
            let mut nodes = entry.answered_by.into_iter().chain(target.expected());
            has_room && !entry.is_dialling && !nodes.any(is_reached)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;

    fn node(n: u8) -> NodeId {
        NodeId::from_key([n; 32])
    }

    fn address(port: u16) -> SocketAddr {
        ([192, 0, 2, 1], port).into()
    }

    fn scheduler_with(target: &Target) -> DialScheduler {
        let mut scheduler = DialScheduler::new(node(0));
        scheduler.add(target.clone());
        scheduler
    }

    /// Dials whenever the scheduler says so, with this outcome each time, and returns the backoffs.
    fn backoffs(target: Target, outcome: DialOutcome, dials: usize) -> Vec<Duration> {
        let mut scheduler = scheduler_with(&target);
        let mut now = START;
        let backoff = |_| {
            assert_eq!(scheduler.poll_dial(now).as_ref(), Some(&target));
            assert_eq!(scheduler.poll_dial(now), None);
            scheduler.handle_outcome(&target, outcome, now);
            let before = std::mem::replace(&mut now, scheduler.next_due().unwrap());
            now - before
        };
        (0..dials).map(backoff).collect()
    }

    #[test]
    fn a_dead_address_is_dialled_for_ever_but_less_and_less() {
        let backoffs = backoffs(Target::Configured("den:7470".into()), DialOutcome::Failed, 200);
        assert!(backoffs.is_sorted());
        assert_eq!(
            [backoffs[0], backoffs[50], backoffs[199]],
            [MIN_BACKOFF, MAX_BACKOFF, LONG_BACKOFF]
        );
    }

    #[test]
    fn an_mdns_result_that_refuses_or_fails_soon_gets_a_long_backoff() {
        let discovered = Target::Mdns(node(1), address(1));
        assert_eq!(backoffs(discovered.clone(), DialOutcome::Refused, 1), [LONG_BACKOFF]);
        assert_eq!(backoffs(discovered, DialOutcome::Failed, 4)[3], LONG_BACKOFF);
    }

    #[test]
    fn only_a_stable_link_is_dialled_again_at_once() {
        for (lasted, is_prompt) in [(Duration::from_millis(1), false), (STABLE_LINK, true)] {
            let target = Target::Configured("den:7470".into());
            let mut scheduler = scheduler_with(&target);
            scheduler.poll_dial(START);
            scheduler.handle_link_up(node(1), START);
            scheduler.handle_outcome(&target, DialOutcome::Connected(node(1)), START);
            assert_eq!(scheduler.next_due(), None);
            scheduler.handle_link_down(node(1), lasted);
            assert_eq!(scheduler.poll_dial(lasted).is_some(), is_prompt);
        }
    }

    #[test]
    fn this_nodes_own_address_is_dialled_once() {
        let target = Target::Configured("me:7470".into());
        let mut scheduler = scheduler_with(&target);
        scheduler.add(Target::Member(node(0), address(1)));
        assert_eq!(scheduler.poll_dial(START), Some(target.clone()));
        scheduler.handle_outcome(&target, DialOutcome::Connected(node(0)), START);
        assert_eq!(scheduler.next_due(), None);
    }

    #[test]
    fn a_target_goes_when_mdns_no_longer_shows_it() {
        let mut scheduler = scheduler_with(&Target::Mdns(node(1), address(1)));
        scheduler.handle_mdns_peers(Vec::new());
        assert_eq!(scheduler.next_due(), None);
    }

    #[test]
    fn entries_and_dials_are_bounded_and_a_failed_address_makes_room() {
        let mut scheduler = DialScheduler::new(node(0));
        (1..3000).for_each(|port| scheduler.add(Target::Member(node(1), address(port))));
        assert_eq!(scheduler.entries.len(), MAX_ENTRIES);
        let dials: Vec<_> = std::iter::from_fn(|| scheduler.poll_dial(START)).collect();
        assert_eq!(dials.len(), MAX_DIALS);

        scheduler.handle_outcome(&dials[0], DialOutcome::Failed, START);
        let fresh = Target::Member(node(2), address(1));
        scheduler.add(fresh.clone());
        assert!(
            scheduler.entries.contains_key(&fresh) && !scheduler.entries.contains_key(&dials[0])
        );
    }
}
