//! Finds the rank that holds up its tensor group. There is no I/O and no clock here.
//!
//! A rank that waits cannot tell a peer that hangs from one that itself waits, for a third rank or for
//! KV imports. So after a long wait it calls the roll. A peer's compute thread answers between any two
//! pieces of work, and only a peer that does not answer is blamed.

use std::time::Duration;

use covey_proto::NodeId;

/// A rank calls the roll once it has waited for this long with no gather completed.
const CALL_AFTER: Duration = Duration::from_secs(5);

/// A peer has this long to answer. Its compute thread may be in the middle of another model's step.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(40);

/// How far one rank's wait for its peers has come.
#[derive(Default)]
pub(super) enum RollCall {
    #[default]
    NotWaiting,
    Waiting {
        since: Duration,
    },
    Called {
        at: Duration,
        /// The peers that have yet to answer. There is at least one.
        silent: Vec<NodeId>,
    },
}

/// What follows from a deadline.
pub(super) enum Timeout {
    /// Every peer must be sent a roll call.
    Call,
    /// This peer has not answered.
    Stalled(NodeId),
}

impl RollCall {
    /// Notes that this rank counts on a peer at `now`. A wait that has begun earlier goes on.
    pub fn note_waiting(&mut self, now: Duration) {
        if matches!(self, Self::NotWaiting) {
            *self = Self::Waiting { since: now };
        }
    }

    /// Notes that a wait has ended.
    pub fn note_progress(&mut self) {
        *self = Self::NotWaiting;
    }

    /// Takes a peer's answer. Once all have answered, a wait that goes on counts anew.
    pub fn handle_present(&mut self, peer: NodeId) {
        let Self::Called { silent, .. } = self else { return };
        silent.retain(|&node| node != peer);
        if silent.is_empty() {
            *self = Self::NotWaiting;
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        match self {
            Self::NotWaiting => None,
            Self::Waiting { since } => Some(*since + CALL_AFTER),
            Self::Called { at, .. } => Some(*at + ANSWER_LIMIT),
        }
    }

    /// Says what must be done, if the deadline has passed.
    pub fn handle_timeout(
        &mut self,
        peers: impl Iterator<Item = NodeId>,
        now: Duration,
    ) -> Option<Timeout> {
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        match std::mem::take(self) {
            Self::Called { silent, .. } => silent.first().copied().map(Timeout::Stalled),
            _ => {
                *self = Self::Called { at: now, silent: peers.collect() };
                Some(Timeout::Call)
            }
        }
    }
}
