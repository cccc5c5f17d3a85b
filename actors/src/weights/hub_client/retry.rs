//! Decides when a request to the hub is made again. There is no I/O and no clock here.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

/// How long the first, second and later attempts wait for their first byte. A mirror may fetch all
/// of a file before it sends any.
const FIRST_BYTE_TIMEOUTS: [Duration; 3] =
    [Duration::from_secs(10), Duration::from_secs(30), Duration::from_secs(300)];

/// A request is given up once its attempts have brought nothing for this long.
const MAX_WASTED: Duration = Duration::from_secs(60);

/// A hub that has never answered is probably out of reach, and is tried only this often.
const MAX_UNANSWERED_TRIES: u32 = 3;

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// The hub's limits last five minutes, so waits that add up to this are not for one of those.
const MAX_LIMITED: Duration = Duration::from_secs(3600);
const MIN_LIMIT_WAIT: Duration = Duration::from_secs(1);
const MAX_GUESSED_LIMIT_WAIT: Duration = Duration::from_secs(60);

/// The attempts that have failed since the last progress.
#[derive(Default)]
pub(super) struct Retries {
    failures: u32,
    timeouts: usize,
    wasted: Duration,
    limited: Duration,
}

impl Retries {
    /// How long the next attempt waits for its first byte.
    pub fn time_limit(&self) -> Duration {
        FIRST_BYTE_TIMEOUTS[self.timeouts.min(FIRST_BYTE_TIMEOUTS.len() - 1)]
    }

    /// Counts an attempt that failed after `took`, and returns the backoff before the next, if
    /// there is one.
    pub fn after_failure(&mut self, took: Duration, has_hub_answered: bool) -> Option<Duration> {
        let backoff =
            MIN_BACKOFF.saturating_mul(2u32.saturating_pow(self.failures)).min(MAX_BACKOFF);
        self.failures += 1;
        self.timeouts += usize::from(took >= self.time_limit());
        self.wasted += took + backoff;
        let is_hopeful = has_hub_answered || self.failures < MAX_UNANSWERED_TRIES;
        (is_hopeful && self.wasted < MAX_WASTED).then_some(backoff)
    }

    /// Counts an attempt that met a rate limit, and returns the wait before the next, if there is
    /// one.
    pub fn after_limit(&mut self, asked: Option<Duration>) -> Option<Duration> {
        let guess = self.limited.min(MAX_GUESSED_LIMIT_WAIT);
        let wait = asked.unwrap_or(guess).max(MIN_LIMIT_WAIT);
        self.limited = self.limited.saturating_add(wait);
        (self.limited <= MAX_LIMITED).then_some(wait)
    }
}

/// The longest wait that a refusal's `Retry-After` and `RateLimit` headers ask for.
pub(super) fn asked_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let texts = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let until = |date| httpdate::parse_http_date(date).ok()?.duration_since(now).ok();
    let retry_after = texts(RETRY_AFTER.as_str()).filter_map(|text| seconds(text).or(until(text)));
    let policies = texts("ratelimit").flat_map(|text| text.split(','));
    retry_after.chain(policies.filter_map(spent_policy_wait)).max()
}

/// A policy reads `"api";r=0;t=55`: the requests that remain, and the seconds until there are more.
fn spent_policy_wait(policy: &str) -> Option<Duration> {
    let parameter = |key| policy.split(';').find_map(|text| text.trim().strip_prefix(key));
    let is_spent = parameter("r=").is_none_or(|left| left == "0");
    if is_spent { seconds(parameter("t=")?) } else { None }
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    fn asked(headers: &[(&str, &str)]) -> Option<Duration> {
        let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        asked_wait(&headers.iter().map(parse).collect(), SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn the_wait_is_the_longest_that_a_spent_limit_asks_for() {
        for (headers, expected) in [
            (&[("retry-after", "7")][..], Some(7)),
            (&[("retry-after", "Thu, 01 Jan 1970 00:01:00 GMT")], Some(60)),
            (&[("ratelimit", r#""resolvers";r=0;t=55"#), ("retry-after", "2")], Some(55)),
            (&[("ratelimit", r#""day";r=90;t=8000, "api"; r=0; t=12"#)], Some(12)),
            (&[("retry-after", "-1"), ("ratelimit", "soon")], None),
        ] {
            assert_eq!(asked(headers), expected.map(Duration::from_secs), "{headers:?}");
        }
    }

    #[test]
    fn no_header_leads_to_an_unbounded_wait() {
        let words = ["t=", "r=", "0", "9e99", "1e19", "inf", "NaN", "-", ";", ",", " ", "\"", "77"];
        for seed in 0..2000 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let count = rng.random_range(0..6);
            let text: String =
                (0..count).map(|_| words[rng.random_range(0..words.len())]).collect();
            let asked = asked(&[("ratelimit", &text), ("retry-after", &text)]);
            let mut retries = Retries::default();
            let waited: Duration = std::iter::from_fn(|| retries.after_limit(asked)).sum();
            assert!(waited <= MAX_LIMITED, "seed {seed}");
        }
    }

    #[test]
    fn tries_that_bring_nothing_end_and_a_slow_mirror_gets_its_time() {
        let count = |has_answered| {
            let mut retries = Retries::default();
            1 + std::iter::from_fn(|| retries.after_failure(Duration::ZERO, has_answered)).count()
        };
        assert_eq!((count(false), count(true)), (3, 17));

        let mut retries = Retries::default();
        while retries.after_failure(retries.time_limit(), true).is_some() {}
        assert!(retries.wasted >= FIRST_BYTE_TIMEOUTS.iter().sum::<Duration>());
    }
}
