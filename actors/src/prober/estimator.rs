//! Decides which pings to send on one link and when, and estimates its round trip and bandwidth
//! from the answers. It has no I/O and no clock.
//!
//! A new link gets a quick run of empty pings, a burst of polled ones, and then a bandwidth test:
//! padded pings that grow until one takes long enough to time. One ping is in flight at a time.

use std::{collections::VecDeque, time::Duration};

use super::bursts::Bursts;

/// The round trip is the median of this many of the latest pings.
const PINGS: usize = 9;
const PING_PERIOD: Duration = Duration::from_millis(1500);

const MIN_PADDING_BYTES: usize = 64 << 10;
const MAX_PADDING_BYTES: usize = 4 << 20;

/// A padded ping that takes this long, beyond the round trip, is large enough.
const LONG_ENOUGH: Duration = Duration::from_millis(40);

/// A test ends after this many pings that were large enough, since one may have been unlucky.
const FULL_SIZE_PINGS: u32 = 2;

/// The bandwidth is the best of this many of the latest tests, since other work only lowers it.
const TESTS: usize = 3;

/// The second test comes soon, because the first ran while both nodes were busy starting.
const SECOND_TEST: Duration = Duration::from_secs(15);
const TEST_PERIOD: Duration = Duration::from_secs(300);

/// A probe that is unanswered for this long is given up, so that other links get their turn.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// What a ping measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PingKind {
    /// The round trip between threads that sleep.
    Plain,
    /// The round trip between threads that poll.
    Polled,
    /// The bandwidth, with this many bytes of padding.
    Padded(usize),
}

/// One link's measurements.
#[derive(Debug, Default)]
pub(super) struct LinkEstimator {
    round_trips: VecDeque<Duration>,
    rates: VecDeque<f64>,
    bursts: Bursts,
    in_flight: Option<Probe>,
    test: Option<BandwidthTest>,
    ping_due: Duration,
    test_due: Duration,
}

#[derive(Debug)]
struct Probe {
    id: u64,
    kind: PingKind,
    sent: Duration,
}

#[derive(Debug)]
struct BandwidthTest {
    bytes: usize,
    full_size_pings: u32,
    best_rate: f64,
}

impl LinkEstimator {
    /// If a ping is due, records it as sent under this id, and returns its kind.
    pub fn poll_probe(&mut self, id: u64, may_start_test: bool, now: Duration) -> Option<PingKind> {
        if let Some(in_flight) = &self.in_flight {
            if now < in_flight.sent + ANSWER_LIMIT {
                return None;
            }
            self.in_flight = None;
            self.test = None;
            self.bursts.end(now);
            self.test_due = self.test_due.max(now + SECOND_TEST);
        }
        let has_round_trip = self.round_trips.len() == PINGS;
        let may_start = has_round_trip && may_start_test && self.test.is_none();
        let is_polled = self.bursts.is_in_progress() || (may_start && self.bursts.is_due(now));
        if may_start && !is_polled && now >= self.test_due {
            self.test = Some(BandwidthTest {
                bytes: MIN_PADDING_BYTES,
                full_size_pings: 0,
                best_rate: 0.0,
            });
        }
        let kind = match &self.test {
            Some(test) => PingKind::Padded(test.bytes),
            None if is_polled => PingKind::Polled,
            None if !has_round_trip || now >= self.ping_due => PingKind::Plain,
            None => return None,
        };
        self.in_flight = Some(Probe { id, kind, sent: now });
        Some(kind)
    }

    pub fn handle_answer(&mut self, id: u64, now: Duration) {
        let Some(probe) = self.in_flight.take_if(|probe| probe.id == id) else { return };
        let took = now.saturating_sub(probe.sent);
        if probe.kind == PingKind::Polled {
            return self.bursts.record(took, now);
        }
        let round_trip = self.round_trip().unwrap_or_default();
        self.ping_due = now + PING_PERIOD;
        let Some(test) = &mut self.test else {
            return keep_latest(&mut self.round_trips, took, PINGS);
        };

        // On a jittery link the round trip can be most of the time, and the rest mere noise.
        let transfer = took.saturating_sub(round_trip).max(took / 2).max(Duration::from_micros(1));
        test.best_rate = test.best_rate.max(test.bytes as f64 / transfer.as_secs_f64());
        if took < round_trip + LONG_ENOUGH && test.bytes < MAX_PADDING_BYTES {
            test.bytes *= 4;
            return;
        }
        test.full_size_pings += 1;
        if test.full_size_pings == FULL_SIZE_PINGS {
            self.test_due = now + if self.rates.is_empty() { SECOND_TEST } else { TEST_PERIOD };
            keep_latest(&mut self.rates, test.best_rate, TESTS);
            self.test = None;
        }
    }

    /// Whether a burst or a bandwidth test is in progress.
    pub fn is_testing(&self) -> bool {
        self.bursts.is_in_progress()
            || self.test.is_some()
            || self.in_flight.as_ref().is_some_and(|probe| probe.kind == PingKind::Polled)
    }

    pub fn bursts(&self) -> &Bursts {
        &self.bursts
    }

    pub fn round_trip(&self) -> Option<Duration> {
        let mut sorted = Vec::from(self.round_trips.clone());
        sorted.sort();
        (sorted.len() == PINGS).then(|| sorted[PINGS / 2])
    }

    /// The bandwidth, which is 0 until the first test has ended.
    pub fn bytes_per_second(&self) -> f64 {
        self.rates.iter().copied().fold(0.0, f64::max)
    }
}

fn keep_latest<T>(values: &mut VecDeque<T>, value: T, count: usize) {
    values.push_front(value);
    values.truncate(count);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers pings as an ideal link would, until none is due. Only the ping with id `late` is
    /// delayed.
    fn settle(round_trip: Duration, rate: f64, late: u64) -> (LinkEstimator, Duration) {
        let mut estimator = LinkEstimator::default();
        let mut now = Duration::ZERO;
        let mut id = 0;
        while let Some(kind) = estimator.poll_probe(id, true, now) {
            let bytes = if let PingKind::Padded(bytes) = kind { bytes } else { 0 };
            now += round_trip + Duration::from_secs_f64(bytes as f64 / rate);
            now += Duration::from_millis(if id == late { 100 } else { 0 });
            estimator.handle_answer(id, now);
            id += 1;
        }
        (estimator, now)
    }

    #[test]
    fn links_from_weak_wifi_to_fast_ethernet_are_measured_within_a_second_despite_a_hiccup() {
        for (round_trip_us, rate) in [(20_000, 1e6), (6000, 25e6), (300, 117e6), (100, 1.2e9)] {
            for late in 0..48 {
                let round_trip = Duration::from_micros(round_trip_us);
                let (estimator, took) = settle(round_trip, rate, late);
                assert_eq!(estimator.round_trip(), Some(round_trip));
                assert_eq!(estimator.bursts().round_trip(), round_trip);
                let error = estimator.bytes_per_second() / rate - 1.0;
                assert!(error.abs() < 0.01, "{rate} B/s, probe {late} late: off by {error}");
                assert!(took < Duration::from_secs(1), "{rate} B/s took {took:?}");
            }
        }
    }

    #[test]
    fn a_test_waits_for_its_turn_and_gives_it_up_if_unanswered() {
        let (mut estimator, now) = settle(Duration::from_millis(1), 1e8, u64::MAX);
        let now = now + SECOND_TEST;
        assert_eq!(estimator.poll_probe(100, false, now), Some(PingKind::Plain));
        estimator.handle_answer(100, now);
        for id in 200..232 {
            assert_eq!(estimator.poll_probe(id, id == 200, now), Some(PingKind::Polled));
            assert!(estimator.is_testing());
            estimator.handle_answer(id, now);
        }
        assert_eq!(estimator.poll_probe(101, true, now), Some(PingKind::Padded(MIN_PADDING_BYTES)));
        estimator.handle_answer(100, now);
        assert_eq!(estimator.poll_probe(102, true, now), None);
        assert_eq!(estimator.poll_probe(102, true, now + ANSWER_LIMIT), Some(PingKind::Plain));
        assert!(!estimator.is_testing());
    }
}
