//! What the leader's parts need in order to act.

use covey_proto::Epoch;

use super::cluster_state::ClusterState;
use crate::action::Outbox;

/// The cluster as it is now, a source of ids, and the queue for the actions that follow.
pub struct Context<'a> {
    pub cluster: &'a ClusterState<'a>,
    pub ids: &'a mut IdSource,
    pub out: &'a mut Outbox,
}

impl Context<'_> {
    /// An epoch that is later than all that this leader has made.
    pub fn next_epoch(&mut self) -> Epoch {
        Epoch {
            term: self.cluster.term,
            coordinator: Some(self.cluster.me),
            counter: self.ids.next(),
        }
    }
}

/// Numbers a leader's epochs, profile requests and prefetches.
pub struct IdSource(u64);

impl IdSource {
    /// The ids begin at a place that depends on the term, so that a late reply to an earlier leader on
    /// this node matches no request of this one.
    pub fn new(term: u64) -> Self {
        Self(term << 32)
    }

    pub fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}
