//! The softmax of one query's scores in one tile.

use std::ops::Range;

use covey_backend::arithmetic::exp_constants::{LIMIT, MINUS_LN_2, ROUNDER, SERIES};
use covey_backend::arithmetic::{LANES, soft_cap};
use covey_backend::{Attention, PAGE_TOKENS};

use crate::simd::Simd;

/// This many vectors go through each step together, to hide the latency of the steps.
const CHAINS: usize = 4;

/// Turns the products of a query with a tile's keys into scores, of which those that the query does
/// not see are minus infinity. Returns the largest.
#[inline(always)]
pub fn score<S: Simd>(
    simd: S,
    attention: &Attention,
    visible: Range<usize>,
    products: &mut [f32; PAGE_TOKENS],
) -> f32 {
    let mut scale = attention.scale;
    if visible.len() < PAGE_TOKENS || attention.soft_cap.is_some() {
        for product in &mut *products {
            *product *= scale;
        }
        scale = 1.0;
        if let Some(cap) = attention.soft_cap {
            for score in &mut *products {
                *score = soft_cap(cap, *score);
            }
        }
        products[..visible.start].fill(f32::NEG_INFINITY);
        products[visible.end..].fill(f32::NEG_INFINITY);
    }
    let mut largest = [simd.splat(f32::NEG_INFINITY); CHAINS];
    for run in products.chunks_exact_mut(CHAINS * S::WIDTH) {
        for (largest, run) in largest.iter_mut().zip(run.chunks_exact_mut(S::WIDTH)) {
            let scores = simd.mul(simd.load(run), simd.splat(scale));
            simd.store(scores, run);
            *largest = simd.max(*largest, scores);
        }
    }
    let largest = simd.max(simd.max(largest[0], largest[1]), simd.max(largest[2], largest[3]));
    simd.reduce(
        largest,
        #[inline(always)]
        |a, b| simd.max(a, b),
    )
}

/// Replaces scores with their unnormalised softmax weights, and returns the weights' sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, max: f32, scores: &mut [f32; PAGE_TOKENS]) -> f32 {
    // The sum's virtual lanes take this many vectors.
    let parts = LANES / S::WIDTH;
    let mut sums = [simd.splat(0.0); CHAINS];
    for run in scores.chunks_exact_mut(CHAINS * S::WIDTH) {
        let mut values = [simd.splat(-max); CHAINS];
        for (chain, value) in values.iter_mut().enumerate() {
            *value = simd.add(simd.load(&run[chain * S::WIDTH..]), *value);
        }
        for (chain, weights) in exp_of_negative(simd, values).into_iter().enumerate() {
            simd.store(weights, &mut run[chain * S::WIDTH..]);
            sums[chain % parts] = simd.add(sums[chain % parts], weights);
        }
    }
    sum_lanes(simd, sums)
}

/// The SIMD version of `arithmetic::sum_lanes`. The lanes are those of the first vectors.
#[inline(always)]
pub fn sum_lanes<S: Simd>(simd: S, sums: [S::F; 4]) -> f32 {
    let sum = match LANES / S::WIDTH {
        1 => sums[0],
        2 => simd.add(sums[0], sums[1]),
        _ => simd.add(simd.add(sums[0], sums[2]), simd.add(sums[1], sums[3])),
    };
    simd.reduce(
        sum,
        #[inline(always)]
        |a, b| simd.add(a, b),
    )
}

/// The SIMD version of `arithmetic::exp`, for arguments that are at most 0.
#[inline(always)]
fn exp_of_negative<S: Simd>(simd: S, mut values: [S::F; CHAINS]) -> [S::F; CHAINS] {
    let mut rounded = values;
    for (x, rounded) in values.iter_mut().zip(&mut rounded) {
        *x = simd.max(simd.splat(-LIMIT), *x);
        *rounded = simd.mul_add(*x, simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER));
    }
    for part in MINUS_LN_2 {
        for (rest, &rounded) in values.iter_mut().zip(&rounded) {
            let power = simd.add(rounded, simd.splat(-ROUNDER));
            *rest = simd.mul_add(power, simd.splat(part), *rest);
        }
    }
    let mut series = [simd.splat(SERIES[0]); CHAINS];
    for &coefficient in &SERIES[1..] {
        for (series, &rest) in series.iter_mut().zip(&values) {
            *series = simd.mul_add(*series, rest, simd.splat(coefficient));
        }
    }
    for (series, rounded) in series.iter_mut().zip(rounded) {
        *series = simd.mul(*series, simd.as_float(simd.shift(simd.as_int(rounded), 23)));
    }
    series
}
