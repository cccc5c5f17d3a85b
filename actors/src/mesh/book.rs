//! Whom to dial and when. It has no I/O and no clock: times are durations since any fixed start.
//!
//! Each address is dialled on its own, so a dead one never delays a live one, and of a node's
//! several addresses the quickest to answer makes the link.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use covey_proto::NodeId;

const MAX_ENTRIES: usize = 2048;
const MAX_DIALS: usize = 32;

/// The pause after a dial starts here and doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const USUAL_PAUSE: Duration = Duration::from_secs(2);

/// The pause for an address that refused, or that has been dead for long.
const LONG_PAUSE: Duration = Duration::from_secs(30);

/// A link that ends sooner than this does not earn a prompt dial, so that a fault cannot spin.
const STEADY_LINK: Duration = Duration::from_secs(2);

/// Something to dial.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    /// `host:port` from the user. It is never forgotten.
    Given(String),
    /// Where a member was, or is said by a member to be.
    Member(NodeId, SocketAddr),
    /// Seen by multicast, which any program on the network can send.
    Sighted(NodeId, SocketAddr),
}

impl Target {
    pub fn address(&self) -> String {
        match self {
            Self::Given(text) => text.clone(),
            Self::Member(_, address) | Self::Sighted(_, address) => address.to_string(),
        }
    }

    fn expected(&self) -> Option<NodeId> {
        match self {
            Self::Given(_) => None,
            Self::Member(node, _) | Self::Sighted(node, _) => Some(*node),
        }
    }

    /// How many dials in a row may fail before the pause is long.
    fn patience(&self) -> u32 {
        if matches!(self, Self::Sighted(..)) { 3 } else { 100 }
    }
}

/// How a dial ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum Outcome {
    Met(NodeId),
    Refused,
    /// It is a member of another version, whose upgrade or departure should be noticed soon.
    Incompatible,
    Failed,
}

#[derive(Debug, Default)]
struct Entry {
    /// Who answered the last dial.
    met: Option<NodeId>,
    /// Dials since the last steady link.
    dials: u32,
    due: Duration,
    is_dialling: bool,
}

/// Every address that might lead to a member.
#[derive(Debug)]
pub(super) struct Book {
    me: NodeId,
    entries: BTreeMap<Target, Entry>,
    linked_since: BTreeMap<NodeId, Duration>,
}

impl Book {
    pub fn new(me: NodeId) -> Self {
        Self { me, entries: BTreeMap::new(), linked_since: BTreeMap::new() }
    }

    /// Adds a target, due at once. A full book gives up its most often failed one, if it has one.
    pub fn add(&mut self, target: Target) {
        if self.entries.contains_key(&target) || target.expected() == Some(self.me) {
            return;
        }
        if self.entries.len() >= MAX_ENTRIES {
            let spare = self.entries.iter().filter(|(target, entry)| {
                target.expected().is_some() && entry.dials > 0 && !entry.is_dialling
            });
            let Some((worst, _)) = spare.max_by_key(|(_, entry)| entry.dials) else { return };
            self.entries.remove(&worst.clone());
        }
        self.entries.insert(target, Entry::default());
    }

    /// Takes all that multicast shows now, in place of what it showed before.
    pub fn handle_sightings(&mut self, sighted: Vec<Target>) {
        self.entries.retain(|target, entry| {
            !matches!(target, Target::Sighted(..)) || entry.is_dialling || sighted.contains(target)
        });
        sighted.into_iter().for_each(|target| self.add(target));
    }

    pub fn handle_link_up(&mut self, node: NodeId, now: Duration) {
        self.linked_since.insert(node, now);
    }

    pub fn handle_link_down(&mut self, node: NodeId, now: Duration) {
        if self.linked_since.remove(&node).is_some_and(|since| now >= since + STEADY_LINK) {
            for (target, entry) in &mut self.entries {
                if entry.met.or(target.expected()) == Some(node) {
                    entry.dials = 0;
                    entry.due = now;
                }
            }
        }
    }

    pub fn handle_outcome(&mut self, target: &Target, outcome: Outcome, now: Duration) {
        let Some(entry) = self.entries.get_mut(target) else { return };
        let pause = match outcome {
            Outcome::Refused => LONG_PAUSE,
            Outcome::Incompatible => USUAL_PAUSE,
            Outcome::Failed if entry.dials >= target.patience() => LONG_PAUSE,
            _ => USUAL_PAUSE.min(FIRST_PAUSE * (1 << entry.dials.min(16))),
        };
        if let Outcome::Met(node) = outcome {
            entry.met = Some(node);
        }
        entry.is_dialling = false;
        entry.dials = entry.dials.saturating_add(1);
        entry.due = now + pause;
    }

    /// The next target to dial now, the least tried first. Its outcome must be reported.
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
            let mut nodes = entry.met.into_iter().chain(target.expected());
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

    fn book_with(target: &Target) -> Book {
        let mut book = Book::new(node(0));
        book.add(target.clone());
        book
    }

    /// Dials whenever the book says so, with this outcome each time, and gives the pauses.
    fn pauses(target: Target, outcome: Outcome, dials: usize) -> Vec<Duration> {
        let mut book = book_with(&target);
        let mut now = START;
        let pause = |_| {
            assert_eq!(book.poll_dial(now).as_ref(), Some(&target));
            assert_eq!(book.poll_dial(now), None);
            book.handle_outcome(&target, outcome, now);
            let before = std::mem::replace(&mut now, book.next_due().unwrap());
            now - before
        };
        (0..dials).map(pause).collect()
    }

    #[test]
    fn a_dead_address_is_dialled_for_ever_but_less_and_less() {
        let pauses = pauses(Target::Given("den:7470".into()), Outcome::Failed, 200);
        assert!(pauses.is_sorted());
        assert_eq!([pauses[0], pauses[50], pauses[199]], [FIRST_PAUSE, USUAL_PAUSE, LONG_PAUSE]);
    }

    #[test]
    fn incompatible_peers_are_soon_left_in_peace() {
        let sighted = Target::Sighted(node(1), address(1));
        assert_eq!(pauses(sighted.clone(), Outcome::Refused, 1), [LONG_PAUSE]);
        assert_eq!(pauses(sighted, Outcome::Failed, 4)[3], LONG_PAUSE);
    }

    #[test]
    fn only_a_steady_link_is_dialled_again_at_once() {
        for (lasted, is_prompt) in [(Duration::from_millis(1), false), (STEADY_LINK, true)] {
            let target = Target::Given("den:7470".into());
            let mut book = book_with(&target);
            book.poll_dial(START);
            book.handle_link_up(node(1), START);
            book.handle_outcome(&target, Outcome::Met(node(1)), START);
            assert_eq!(book.next_due(), None);
            book.handle_link_down(node(1), lasted);
            assert_eq!(book.poll_dial(lasted).is_some(), is_prompt);
        }
    }

    #[test]
    fn this_nodes_own_address_is_dialled_once() {
        let target = Target::Given("me:7470".into());
        let mut book = book_with(&target);
        book.add(Target::Member(node(0), address(1)));
        assert_eq!(book.poll_dial(START), Some(target.clone()));
        book.handle_outcome(&target, Outcome::Met(node(0)), START);
        assert_eq!(book.next_due(), None);
    }

    #[test]
    fn a_sighting_goes_when_multicast_no_longer_shows_it() {
        let mut book = book_with(&Target::Sighted(node(1), address(1)));
        book.handle_sightings(Vec::new());
        assert_eq!(book.next_due(), None);
    }

    #[test]
    fn entries_and_dials_are_bounded_and_a_failed_address_makes_room() {
        let mut book = Book::new(node(0));
        (1..3000).for_each(|port| book.add(Target::Member(node(1), address(port))));
        assert_eq!(book.entries.len(), MAX_ENTRIES);
        let dials: Vec<_> = std::iter::from_fn(|| book.poll_dial(START)).collect();
        assert_eq!(dials.len(), MAX_DIALS);

        book.handle_outcome(&dials[0], Outcome::Failed, START);
        let fresh = Target::Member(node(2), address(1));
        book.add(fresh.clone());
        assert!(book.entries.contains_key(&fresh) && !book.entries.contains_key(&dials[0]));
    }
}
