//! What every measurement shares: its sizes, how it is repeated, and the times that come of it.

use std::time::{Duration, Instant};

/// This many bytes of weights or KV are timed at once, unless the model has fewer. They then come
/// from memory, as a whole model's do, and not from the processor's caches.
pub const WORKING_SET_BYTES: u64 = 128 << 20;

/// A long prompt passes in chunks of this many tokens.
pub const CHUNK_ROWS: usize = 256;

/// Prefill is timed on this many tokens.
pub const PREFILL_ROWS: usize = 64;

/// A time is the median of this many runs, or of as many as start within `TIME_LIMIT`.
const RUNS: usize = 15;
const TIME_LIMIT: Duration = Duration::from_millis(100);

/// One layer's times.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerTime {
    /// The time of one token alone, near the start of a sequence.
    pub decode_us: f64,
    /// One token's share of the time of a large batch, near the start of a sequence.
    pub prefill_us: f64,
    /// What each earlier token that the layer attends to adds to those times.
    pub per_cached_token: DepthTime,
}

/// The time in which one token attends to one earlier token. It is zero for a recurrence.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DepthTime {
    /// The time for a token alone.
    pub decode_us: f64,
    /// The time for a token of a large batch.
    pub prefill_us: f64,
}

pub fn median_us(mut run: impl FnMut() -> Duration) -> f64 {
    // The first run grows the buffers, and so does not count.
    run();
    let start = Instant::now();
    let runs = (0..RUNS).take_while(|&run| run == 0 || start.elapsed() < TIME_LIMIT);
    let mut times: Vec<_> = runs.map(|_| run()).collect();
    times.sort_unstable();
    // A disturbance only ever adds time, so of two middle runs the shorter counts.
    times[(times.len() - 1) / 2].as_secs_f64() * 1e6
}
