//! Decides whether an engine's thread polls the links for a step's result. It has no I/O and no clock.
//!
//! Polling saves two wake-ups, which count only beside a short step. It is left to the compute thread
//! where this node runs a stage, since the two threads may share a core.

use std::time::Duration;

#[derive(Debug, Default)]
pub(super) struct ResultWait {
    /// The steps that have been sent since the last result, if any have.
    sent: Option<Sent>,
    /// How long the last result took, if only peers worked on it.
    last_wait: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    first_at: Duration,
    are_all_remote: bool,
}

impl ResultWait {
    pub fn handle_step(&mut self, is_to_peer: bool, now: Duration) {
        let sent = self.sent.get_or_insert(Sent { first_at: now, are_all_remote: true });
        sent.are_all_remote &= is_to_peer;
    }

    pub fn handle_result(&mut self, is_from_peer: bool, now: Duration) {
        let sent = self.sent.take().filter(|sent| sent.are_all_remote && is_from_peer);
        self.last_wait = sent.map(|sent| now.saturating_sub(sent.first_at));
    }

    /// Whether a peer's result should come within `limit` of its step, and that time has not passed.
    pub fn is_result_near(&self, now: Duration, limit: Duration) -> bool {
        self.last_wait.is_some_and(|wait| wait < limit)
            && self.sent.is_some_and(|sent| sent.are_all_remote && now < sent.first_at + limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_short_step_that_runs_wholly_on_peers_is_polled_for() {
        let ms = Duration::from_millis;
        for (steps_to_peers, is_from_peer, took, expected) in [
            (&[true][..], true, 1, true),
            (&[true], true, 3, false),
            (&[true], false, 1, false),
            (&[false, true], true, 1, false),
        ] {
            let mut wait = ResultWait::default();
            let send = |wait: &mut ResultWait, now| {
                for &is_to_peer in steps_to_peers {
                    wait.handle_step(is_to_peer, now);
                }
            };
            send(&mut wait, ms(0));
            wait.handle_result(is_from_peer, ms(took));
            assert!(!wait.is_result_near(ms(took), ms(2)), "no step is in flight");
            send(&mut wait, ms(10));
            assert_eq!(wait.is_result_near(ms(10), ms(2)), expected);
            assert!(!wait.is_result_near(ms(12), ms(2)), "the result is late");
        }
    }
}
