//! Estimates a link's round trip as polling threads see it, from bursts of pings that follow one
//! another at once. It has no I/O and no clock.

use std::{collections::VecDeque, time::Duration};

/// A burst has this many pings. On a slow link it ends sooner, after [`LONG_ENOUGH`].
const PINGS: std::ops::RangeInclusive<usize> = 5..=32;
const LONG_ENOUGH: Duration = Duration::from_millis(50);

/// Each figure is the best of this many of the latest bursts, since other work only raises it.
const BURSTS: usize = 5;

/// The pause after a burst doubles within this range, because the first run on nodes that are busy
/// starting.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
pub(super) struct Bursts {
    /// The round trips of the burst in progress.
    round_trips: Vec<Duration>,
    latest: VecDeque<Summary>,
    pause: Duration,
    due: Duration,
}

#[derive(Debug)]
struct Summary {
    median: Duration,
    jitter: Duration,
}

impl Bursts {
    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.due
    }

    pub fn is_in_progress(&self) -> bool {
        !self.round_trips.is_empty()
    }

    pub fn record(&mut self, round_trip: Duration, now: Duration) {
        self.round_trips.push(round_trip);
        let count = self.round_trips.len();
        let is_long_enough = self.round_trips.iter().sum::<Duration>() >= LONG_ENOUGH;
        if count < if is_long_enough { *PINGS.start() } else { *PINGS.end() } {
            return;
        }
        self.round_trips.sort();
        let median = self.round_trips[count / 2];
        let jitter = self.round_trips[count * 9 / 10] - median;
        self.latest.push_front(Summary { median, jitter });
        self.latest.truncate(BURSTS);
        self.end(now);
    }

    /// Ends the burst in progress, if there is one, and puts off the next.
    pub fn end(&mut self, now: Duration) {
        self.round_trips.clear();
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.due = now + self.pause;
    }

    /// The median round trip, which is zero until the first burst has ended.
    pub fn round_trip(&self) -> Duration {
        self.latest.iter().map(|burst| burst.median).min().unwrap_or_default()
    }

    /// How far the 90th percentile lies above the median.
    pub fn jitter(&self) -> Duration {
        self.latest.iter().map(|burst| burst.jitter).min().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the next burst, whose round trips cycle through `pattern_us`, and counts its pings.
    fn run(bursts: &mut Bursts, pattern_us: &[u64]) -> usize {
        let now = bursts.due;
        let mut pings = 0;
        while bursts.is_due(now) {
            bursts.record(Duration::from_micros(pattern_us[pings % pattern_us.len()]), now);
            pings += 1;
        }
        pings
    }

    #[test]
    fn a_burst_on_busy_nodes_does_not_spoil_a_steady_link() {
        let mut bursts = Bursts::default();
        for pattern_us in [[3000, 40, 6000], [30, 30, 32], [900, 900, 4000]] {
            run(&mut bursts, &pattern_us);
        }
        assert_eq!(bursts.round_trip(), Duration::from_micros(30));
        assert_eq!(bursts.jitter(), Duration::from_micros(2));
    }

    #[test]
    fn a_link_that_turns_slow_and_jittery_shows_it_after_a_few_short_bursts() {
        let mut bursts = Bursts::default();
        assert_eq!(run(&mut bursts, &[30]), 32);
        for _ in 0..BURSTS {
            assert_eq!(run(&mut bursts, &[9000, 9000, 9000, 30_000]), 5);
        }
        assert_eq!(bursts.round_trip(), Duration::from_millis(9));
        assert_eq!(bursts.jitter(), Duration::from_millis(21));
    }
}
