use std::collections::BTreeSet;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;

fn warm() -> Sampling {
    Sampling { temperature: 1.0, ..Sampling::default() }
}

fn draw_id(logits: &[f32], sampling: &Sampling, counts: &[TokenCount], position: u32) -> u32 {
    Sampler::default().sample(logits, sampling, counts, position).unwrap().id
}

fn random_logits(rng: &mut Xoshiro256PlusPlus, count: usize) -> Vec<f32> {
    let spread = rng.random_range(0.5..12.0);
    (0..count).map(|_| rng.random_range(-spread..spread)).collect()
}

fn ranked(logits: &[f32]) -> Vec<usize> {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ids
}

/// Samples in the obvious way: it sorts, applies the three filters, and walks through the tokens
/// that are left.
fn draw_by_sorting(logits: &[f32], sampling: &Sampling, position: u32) -> u32 {
    let mut kept = ranked(logits);
    let max = logits[kept[0]];
    let weight = |id: usize| (f64::from(logits[id] - max) / f64::from(sampling.temperature)).exp();
    if sampling.top_k > 0 {
        kept.truncate(sampling.top_k as usize);
    }
    let mut needed = f64::from(sampling.top_p) * kept.iter().map(|&id| weight(id)).sum::<f64>();
    kept.retain(|&id| {
        let keep = needed > 0.0;
        needed -= weight(id);
        keep && weight(id) >= f64::from(sampling.min_p)
    });
    kept.sort_unstable();
    let total: f64 = kept.iter().map(|&id| weight(id)).sum();
    let mut target = total * uniform(sampling.seed, sampling.choice, position);
    let chosen = kept.iter().find(|&&id| {
        target -= weight(id);
        target < 0.0
    });
    *chosen.unwrap() as u32
}

#[test]
fn every_mix_of_filters_draws_what_sorting_would() {
    for seed in 0..600 {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let logits = random_logits(&mut rng, [1, 2, 127, 128, 129, 1000, 3001][seed as usize % 7]);
        let sampling = Sampling {
            temperature: rng.random_range(0.2..2.0),
            top_k: [0, 0, 2, 7, 40, 5000][rng.random_range(0..6)],
            top_p: [1.0, 0.01, 0.5, 0.9][rng.random_range(0..4)],
            min_p: [0.0, 0.0, 0.05, 1.0][rng.random_range(0..4)],
            seed,
            ..Sampling::default()
        };
        let expected = draw_by_sorting(&logits, &sampling, 9);
        assert_eq!(draw_id(&logits, &sampling, &[], 9), expected, "seed {seed}");
    }
}

#[test]
fn draws_follow_the_distribution() {
    let shares = [0.5f32, 0.3, 0.15, 0.05];
    let mut seen = [0.0; 4];
    for position in 0..20_000 {
        seen[draw_id(&shares.map(f32::ln), &warm(), &[], position) as usize] += 1.0 / 20_000.0;
    }
    assert!(seen.iter().zip(shares).all(|(seen, share)| (seen - share).abs() < 0.01), "{seen:?}");
}

#[test]
fn seed_choice_and_position_each_change_the_random_number() {
    // This is the first output of SplitMix64 from state 0, as its authors' program gives it.
    assert_eq!(split_mix(0), 0xe220_a839_7b1d_cdaf);
    let numbers = (0..1000).map(|n| uniform(u64::from(n / 100), n / 10 % 10, n % 10).to_bits());
    assert_eq!(numbers.collect::<BTreeSet<_>>().len(), 1000);
}

#[test]
fn greedy_takes_the_first_of_equal_tokens() {
    let mut logits = vec![-1.0; 700];
    logits[300] = -0.0;
    logits[650] = 0.0;
    assert_eq!(draw_id(&logits, &Sampling::default(), &[], 0), 300);
    assert_eq!(draw_id(&logits, &Sampling { top_k: 1, ..warm() }, &[], 0), 300);
    assert_eq!(Sampler::default().score(&logits, 0, 1).unwrap().top[0].id, 300);
}

#[test]
fn penalties_tell_the_prompt_from_the_output() {
    let logits = [4.0, 3.0, -1.0, -1.5];
    let seen = |in_output| [TokenCount { token: 0, in_output }];
    let greedy = Sampling::default();
    let repeat = Sampling { repeat_penalty: 2.0, ..greedy.clone() };
    assert_eq!(draw_id(&logits, &repeat, &seen(0), 0), 1);
    assert_eq!(draw_id(&logits[2..], &repeat, &seen(0), 0), 1);
    let presence = Sampling { presence_penalty: 1.5, ..greedy.clone() };
    assert_eq!([0, 1].map(|count| draw_id(&logits, &presence, &seen(count), 0)), [0, 1]);
    let frequency = Sampling { frequency_penalty: 0.4, ..greedy };
    assert_eq!([2, 3].map(|count| draw_id(&logits, &frequency, &seen(count), 0)), [0, 1]);
}

#[test]
fn a_penalty_window_forgets_its_oldest_tokens_as_drafts_enter() {
    let window = PenaltyWindow { size: 4, tokens: &[7, 8, 8], prompt_len: 2 };
    let count = |token, in_output| TokenCount { token, in_output };
    assert_eq!(window.counts(&[]), [count(7, 0), count(8, 1)]);
    assert_eq!(window.counts(&[9]), [count(7, 0), count(8, 1), count(9, 1)]);
    assert_eq!(window.counts(&[9, 9]), [count(8, 1), count(9, 2)]);
    assert_eq!(window.counts(&[1, 9, 9, 9, 9]), [count(9, 4)]);
}

#[test]
fn log_probabilities_are_the_models_own() {
    let logits = random_logits(&mut Xoshiro256PlusPlus::seed_from_u64(1), 3000);
    let order = ranked(&logits);
    let logit_bias = vec![
        LogitBias { token: order[0] as u32, bias: f32::NEG_INFINITY },
        LogitBias { token: 17, bias: 100.0 },
    ];
    let sampling = Sampling { temperature: 0.5, logit_bias, top_logprobs: Some(20), ..warm() };
    let token = Sampler::default().sample(&logits, &sampling, &[], 0).unwrap();

    let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
    assert_eq!((token.id, token.top.len()), (17, 20));
    assert!((token.logprob - (logits[17] - log_total)).abs() < 1e-5);
    for (got, &id) in token.top.iter().zip(&order) {
        assert_eq!(got.id as usize, id);
        assert!((got.logprob - (logits[id] - log_total)).abs() < 1e-5);
    }
}

#[test]
fn extreme_settings_still_draw_an_allowed_token() {
    let logits = [f32::MAX, 0.0, f32::MIN, 1.0];
    for temperature in [1e-40, 1e-6, 1.0, f32::MAX] {
        for top_p in [0.0, 0.5, 1.0] {
            let logit_bias = vec![LogitBias { token: 0, bias: f32::INFINITY }];
            let sampling = Sampling { temperature, top_p, min_p: 0.9, logit_bias, ..warm() };
            assert_eq!(draw_id(&logits, &sampling, &[], 3), 0, "{sampling:?}");
        }
    }
}

#[test]
fn bad_logits_settings_and_tokens_are_errors() {
    let mut sampler = Sampler::default();
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for place in [0, 200, 258] {
            let mut logits = vec![0.5; 259];
            logits[place] = bad;
            assert_eq!(sampler.sample(&logits, &warm(), &[], 0), Err(SampleError::NotFinite));
            assert_eq!(sampler.score(&logits, 1, 0), Err(SampleError::NotFinite));
        }
    }
    let error =
        sampler.sample(&[0.0], &Sampling { top_p: f32::NAN, ..warm() }, &[], 0).unwrap_err();
    assert_eq!(error.to_string(), "top_p is NaN, but must be from 0 to 1");
    let unknown = Err(SampleError::UnknownToken { token: 1, vocabulary_size: 1 });
    assert_eq!(
        sampler.sample(&[0.0], &warm(), &[TokenCount { token: 1, in_output: 0 }], 0),
        unknown
    );
    assert_eq!(sampler.score(&[0.0], 1, 0), unknown);
}

#[test]
fn exp_is_accurate() {
    assert_eq!([0.0, -81.0, f32::NEG_INFINITY].map(row::exp), [1.0, 0.0, 0.0]);
    for x in (0..79_000).map(|step| step as f32 / -1000.0) {
        assert!((f64::from(row::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
    }
}

#[test]
fn only_an_allowed_token_is_drawn_however_unlikely_or_banned() {
    let logits: Vec<f32> = (0..300).map(|id| if id % 100 == 9 { -200.0 } else { 30.0 }).collect();
    let mut bits = vec![0; 14];
    bits[1] = 1 << 1;
    bits[13] = 1 << 5;
    let masks = [
        TokenMask { allowed: vec![9, 109, 5000], ..TokenMask::default() },
        TokenMask { allowed_bits: bits, ..TokenMask::default() },
    ];
    let ban = |token| LogitBias { token, bias: f32::NEG_INFINITY };
    for token_mask in masks {
        let filtered = Sampling { top_k: 40, top_p: 0.9, min_p: 0.1, ..warm() };
        for sampling in
            [warm(), filtered, Sampling { logit_bias: vec![ban(9), ban(109)], ..warm() }]
        {
            let sampling = Sampling { token_mask: token_mask.clone(), ..sampling };
            let draw = |at| Sampler::default().sample(&logits, &sampling, &[], at).unwrap().id;
            assert_eq!(
                (0..40).map(draw).collect::<std::collections::BTreeSet<_>>(),
                [9, 109].into()
            );
        }
    }
}

#[test]
fn a_replaced_token_is_reported_with_its_replacements_log_probability() {
    let token_mask = TokenMask { replaced: vec![0], replacement: 1, ..TokenMask::default() };
    let sampling = Sampling { token_mask, top_logprobs: Some(0), ..Sampling::default() };
    let drawn = Sampler::default().sample(&[2.0, 0.0], &sampling, &[], 0);
    assert_eq!(drawn, Sampler::default().score(&[2.0, 0.0], 1, 0));
}
