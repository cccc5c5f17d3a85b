//! Top-k, top-p and weighted draws over one row of logits, without sorting it.
//!
//! One pass notes the largest logit of each block; later passes skip the blocks that cannot matter.
//! Sums run over a fixed number of lanes with no fused multiply-add, so the compiler turns them
//! into any platform's baseline SIMD without changing a bit.

use super::SampleError;

const BLOCK: usize = 128;
const LANES: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub id: u32,
    pub logit: f32,
}

#[derive(Default)]
pub(super) struct RowScratch {
    /// The largest logit of each block.
    block_maxima: Vec<f32>,
    /// The total weight of each block, as `Row::mass` last computed it.
    masses: Vec<f32>,
    candidates: Vec<Candidate>,
}

/// A row of at least one logit, all of which are finite. A token's weight is
/// `exp((logit - max) / temperature)`, or 0 if its logit is below a floor. No floor is above the
/// largest logit.
pub(super) struct Row<'a> {
    logits: &'a [f32],
    max: f32,
    scratch: &'a mut RowScratch,
}

impl<'a> Row<'a> {
    pub fn new(logits: &'a [f32], scratch: &'a mut RowScratch) -> Result<Self, SampleError> {
        scratch.block_maxima.clear();
        for block in logits.chunks(BLOCK) {
            scratch.block_maxima.push(block_max(block).ok_or(SampleError::NotFinite)?);
        }
        let max =
            scratch.block_maxima.iter().copied().reduce(larger).ok_or(SampleError::NotFinite)?;
        Ok(Self { logits, max, scratch })
    }

    pub fn max(&self) -> f32 {
        self.max
    }

    /// Returns the first token with the largest logit.
    pub fn best(&mut self) -> u32 {
        self.gather(self.max)[0].id
    }

    /// Returns the `count` best tokens, best first.
    pub fn top(&mut self, count: usize) -> &[Candidate] {
        let count = count.min(self.logits.len());
        if count == 0 {
            return &[];
        }
        let floor = self.kth_block_max(count);
        let candidates = self.gather(floor);
        candidates.select_nth_unstable_by(count - 1, best_first);
        candidates[..count].sort_unstable_by(best_first);
        &candidates[..count]
    }

    /// Returns the top-k floor, which keeps the `k` best of the tokens that reach `floor`. `k` is
    /// at least 1.
    pub fn kth_largest(&mut self, k: usize, floor: f32) -> f32 {
        if k >= self.logits.len() {
            return floor;
        }
        let bound = self.kth_block_max(k).max(floor);
        match self.gather(bound) {
            few if few.len() < k => floor,
            enough => enough.select_nth_unstable_by(k - 1, best_first).1.logit,
        }
    }

    /// Returns the top-p floor: the highest that keeps `share` of the weight of the tokens that
    /// reach `floor`.
    pub fn nucleus_floor(&mut self, floor: f32, temperature: f32, share: f32) -> f32 {
        let max = self.max;
        let scale = temperature.recip();
        let total = self.mass(floor, temperature);
        // Tokens lighter than this cannot be in the nucleus, even if the whole vocabulary is like
        // them.
        let negligible = (1.0 - f64::from(share)) * total / self.logits.len() as f64;
        let bound = max + temperature * libm::log(negligible) as f32;
        let mut rest = self.gather(floor.max(bound).min(max));

        // The sums are integers, because a selection leaves its halves in an unspecified order.
        let fixed = |weight: f64| (weight * f64::from(u32::MAX)) as u64;
        let mut needed = fixed(f64::from(share) * total);
        while rest.len() > 1 {
            let middle = rest.len() / 2;
            rest.select_nth_unstable_by(middle, best_first);
            let (better, worse) = rest.split_at_mut(middle);
            let weights = better.iter().map(|token| exp((token.logit - max) * scale));
            let mass: u64 = weights.map(|weight| fixed(weight.into())).sum();
            if mass >= needed {
                rest = better;
            } else {
                needed -= mass;
                rest = worse;
            }
        }
        rest[0].logit
    }

    /// Returns the total weight of all tokens.
    pub fn mass(&mut self, floor: f32, temperature: f32) -> f64 {
        let max = self.max;
        let scale = temperature.recip();
        let RowScratch { block_maxima, masses, .. } = &mut *self.scratch;
        masses.clear();
        masses.extend(self.logits.chunks(BLOCK).zip(&*block_maxima).map(|(block, &block_max)| {
            if block_max < floor { 0.0 } else { sum(&weights(block, floor, max, scale)) }
        }));
        masses.iter().copied().map(f64::from).sum()
    }

    /// Returns the token at `fraction` of the way along all the weights, laid end to end in the
    /// order of their ids.
    pub fn pick(&mut self, floor: f32, temperature: f32, fraction: f64) -> u32 {
        let target = fraction * self.mass(floor, temperature);
        let (block, target) = locate(&self.scratch.masses, target);
        let logits = &self.logits[block * BLOCK..self.logits.len().min((block + 1) * BLOCK)];
        let (within, _) = locate(&weights(logits, floor, self.max, temperature.recip()), target);
        (block * BLOCK + within) as u32
    }

    /// Returns a floor that at least `k` tokens reach, and usually only a few more.
    fn kth_block_max(&mut self, k: usize) -> f32 {
        let RowScratch { block_maxima, candidates, .. } = &mut *self.scratch;
        if k > block_maxima.len() {
            return f32::MIN;
        }
        candidates.clear();
        candidates.extend((0..).zip(&*block_maxima).map(|(id, &logit)| Candidate { id, logit }));
        candidates.select_nth_unstable_by(k - 1, best_first).1.logit
    }

    /// Collects the tokens that reach `floor`, in the order of their ids.
    fn gather(&mut self, floor: f32) -> &mut [Candidate] {
        let RowScratch { block_maxima, candidates, .. } = &mut *self.scratch;
        candidates.clear();
        for (index, (block, &block_max)) in
            self.logits.chunks(BLOCK).zip(&*block_maxima).enumerate()
        {
            if block_max >= floor {
                // Adding 0 turns -0 into +0, so that the two tie.
                let tokens = ((index * BLOCK) as u32..).zip(block);
                let tokens = tokens.map(|(id, &logit)| Candidate { id, logit: logit + 0.0 });
                candidates.extend(tokens.filter(|token| token.logit >= floor));
            }
        }
        candidates
    }
}

fn best_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id))
}

/// Returns the larger value. Unlike `f32::max`, this is one instruction.
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Returns the largest value, if all are finite.
fn block_max(block: &[f32]) -> Option<f32> {
    let (groups, tail) = block.as_chunks::<LANES>();
    let mut lanes = [f32::MIN; LANES];
    for group in groups {
        lanes = std::array::from_fn(|lane| larger(lanes[lane], group[lane]));
    }
    let finite = block.iter().fold(true, |finite, logit| finite & logit.is_finite());
    finite.then(|| lanes.iter().chain(tail).copied().fold(f32::MIN, larger))
}

fn weights(block: &[f32], floor: f32, max: f32, scale: f32) -> [f32; BLOCK] {
    let mut weights = [0.0; BLOCK];
    for (weight, &logit) in weights.iter_mut().zip(block) {
        let unfiltered = exp((logit - max) * scale);
        *weight = if logit >= floor { unfiltered } else { 0.0 };
    }
    weights
}

fn sum(weights: &[f32; BLOCK]) -> f32 {
    let mut lanes = [0.0; LANES];
    for group in weights.as_chunks::<LANES>().0 {
        lanes = std::array::from_fn(|lane| lanes[lane] + group[lane]);
    }
    lanes.iter().sum()
}

/// Returns the index of the weight that `target` falls in, and how far into it the target is. If
/// rounding carries a target past the end, it falls in the last weight that is not 0.
fn locate(weights: &[f32], mut target: f64) -> (usize, f64) {
    let mut found = (0, target);
    for (index, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
        found = (index, target);
        target -= f64::from(weight);
        if target < 0.0 {
            break;
        }
    }
    found
}

/// Computes `e^x` for `x <= 0`, to within three parts in ten million. The result is 0 where it
/// could not move any sum.
#[inline]
pub(super) fn exp(x: f32) -> f32 {
    const LOWEST: f32 = -80.0;
    // Adding this rounds to an integer and leaves that integer in the low bits.
    const ROUND: f32 = 1.5 * (1 << 23) as f32;
    // These two add up to ln 2. The first has so few bits that its product is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const TAYLOR: [f32; 6] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let clamped = larger(x, LOWEST);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUND;
    let twos = shifted - ROUND;
    let rest = (clamped - twos * LN_2_HIGH) - twos * LN_2_LOW;
    let series = TAYLOR.iter().fold(1.0 / 720.0, |sum, term| sum * rest + term);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x > LOWEST { series * power } else { 0.0 }
}
