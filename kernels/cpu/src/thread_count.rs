//! Chooses the number of compute threads by measurement. Every operation waits for its slowest thread,
//! so efficiency cores, shared cores and a full memory bus can make fewer threads faster.

use std::time::{Duration, Instant};

use covey_backend::{Backend, Projection, WeightShape};
use covey_formats::BlockType;

use crate::Isa;
use crate::cpu::Cpu;
use crate::weight::Weight;

/// One of the matrices that are timed. It is as large as a small model's, so that waits count.
const SHAPE: WeightShape = WeightShape { ty: BlockType::Q4_0, rows: 4096, columns: 2048 };

/// Decode reads this many bytes, which no desktop processor's caches hold.
const WEIGHT_BYTES: u64 = 160 << 20;

/// Prefill is timed on this many rows, through one matrix.
const PREFILL_ROWS: usize = 64;

/// The counts are compared on a chat turn with a prompt and an answer of these lengths.
const PROMPT_TOKENS: f64 = 256.0;
const ANSWER_TOKENS: f64 = 512.0;

/// The counts take turns for this many rounds. A machine that is too slow or too busy to finish them
/// within `TIME_LIMIT` gives no answer.
const ROUNDS: usize = 7;
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// Fewer threads must take at most this share of the time of all cores.
const MAX_TIME_RATIO: f64 = 0.92;

/// Returns the number of physical cores that this process may use, given its affinity and its
/// cgroup's quota.
pub fn usable_cores() -> usize {
    num_cpus::get_physical().min(num_cpus::get())
}

/// Measures how many threads, of at most `cores`, serve a chat turn soonest. This takes a fraction of
/// a second. There is no answer if it would take longer, or more memory than `budget_bytes`.
pub fn fastest_threads(cores: usize, isa: Isa, budget_bytes: u64) -> Option<usize> {
    let counts = candidates(cores);
    if counts.len() == 1 {
        return Some(counts[0]);
    }
    if isa == Isa::Scalar || budget_bytes < WEIGHT_BYTES {
        return None;
    }
    let cpus: Vec<_> =
        counts.iter().map(|&count| Cpu::new(count, isa).ok()).collect::<Option<_>>()?;
    let load = |_| {
        cpus[0].load_weight(SHAPE, &mut |_, bytes| {
            bytes.fill(0x3c);
            Ok(())
        })
    };
    let matrices = WEIGHT_BYTES / cpus[0].weight_bytes(SHAPE).ok()?;
    let weights: Vec<_> = (0..matrices).map(load).collect::<Result<_, _>>().ok()?;

    let start = Instant::now();
    let mut times = vec![[0.0; ROUNDS]; cpus.len()];
    for round in 0..ROUNDS {
        for (cpu, times) in cpus.iter().zip(&mut times) {
            // Prefill goes first, and wakes the threads.
            let prefill = seconds_for_a_row(cpu, &weights[..1], PREFILL_ROWS);
            let decode = seconds_for_a_row(cpu, &weights, 1);
            times[round] = PROMPT_TOKENS * prefill + ANSWER_TOKENS * decode;
            if start.elapsed() > TIME_LIMIT {
                return None;
            }
        }
    }
    Some(counts[choose(&times)])
}

/// Lists the counts that are worth trying, largest first. The shares are those that performance cores
/// usually have among all cores.
fn candidates(cores: usize) -> Vec<usize> {
    let mut counts =
        [cores, cores * 3 / 4, cores / 2, cores / 3].map(|count| count.max(1)).to_vec();
    counts.dedup();
    counts
}

/// Returns the time of one row through one of the weights.
fn seconds_for_a_row(cpu: &Cpu, weights: &[Weight], rows: usize) -> f64 {
    let mut input = cpu.new_buffer();
    let mut output = cpu.new_buffer();
    cpu.upload(&vec![0.5; rows * SHAPE.columns], SHAPE.columns, &mut input);
    cpu.upload(&vec![0.5; rows * SHAPE.rows], SHAPE.rows, &mut output);
    let start = Instant::now();
    for weight in weights {
        cpu.matmul(&input, &mut [Projection::new(weight, &mut output)]);
    }
    start.elapsed().as_secs_f64() / (weights.len() * rows) as f64
}

/// Returns the index of the best candidate, given each one's time in each round. Other programs slow
/// many threads more than few, so a later candidate wins only if it is clearly faster in all rounds but
/// one, and also when each is at its best.
fn choose(times: &[[f64; ROUNDS]]) -> usize {
    let best = |index: usize| times[index].into_iter().fold(f64::INFINITY, f64::min);
    let beats_all_cores = |&index: &usize| {
        let rounds = times[index].iter().zip(times[0]);
        let wins = rounds.filter(|&(&own, all)| own <= MAX_TIME_RATIO * all).count();
        wins >= ROUNDS - 1 && best(index) <= MAX_TIME_RATIO * best(0)
    };
    let winners = (1..times.len()).filter(beats_all_cores);
    winners.min_by(|&a, &b| best(a).total_cmp(&best(b))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_threads_win_only_by_a_clear_and_steady_margin() {
        let all = [100.0; ROUNDS];
        assert_eq!(choose(&[all, [95.0; ROUNDS], [150.0; ROUNDS]]), 0);
        assert_eq!(choose(&[all, [90.0; ROUNDS], [80.0; ROUNDS], [85.0; ROUNDS]]), 2);
        // One disturbed round changes nothing, whichever candidate it hits.
        assert_eq!(choose(&[all, [80.0, 80.0, 300.0, 80.0, 80.0, 80.0, 80.0]]), 1);
        assert_eq!(choose(&[all, [120.0, 120.0, 50.0, 120.0, 120.0, 120.0, 120.0]]), 0);
        // All cores are the fastest in the one round that no other program disturbs.
        assert_eq!(
            choose(&[[200.0, 200.0, 100.0, 200.0, 200.0, 200.0, 200.0], [130.0; ROUNDS]]),
            0
        );
    }

    #[test]
    fn the_candidates_are_distinct_and_start_with_all_cores() {
        assert_eq!(candidates(24), [24, 18, 12, 8]);
        assert_eq!(candidates(2), [2, 1]);
        assert_eq!(fastest_threads(1, Isa::best(), 0), Some(1));
        assert_eq!(fastest_threads(2, Isa::best(), WEIGHT_BYTES - 1), None);
    }
}
