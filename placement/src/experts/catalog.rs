//! The sizes and popularity of a model's routed experts, and the problem of placing its trunk.

use std::{cmp::Ordering, ops::Range};

use crate::{model::Model, problem::Problem};

/// A device's memory for experts holds at least this many, so that some load while others compute.
const MIN_CACHED_EXPERTS: u64 = 4;

/// Each expert is taken to have this many selections more than its history has, so that a short
/// history counts for little.
const PRIOR_SELECTIONS: f64 = 8.0;

/// A model's routed experts. They are numbered through the first layer, then the second, and so on.
#[derive(Clone, Debug)]
pub struct Experts {
    /// An entry for each layer of the model. At least one has experts.
    pub layers: Vec<ExpertLayer>,
    /// The size of one expert's result for one token.
    pub row_bytes: u64,
}

/// The routed experts of one layer.
#[derive(Clone, Debug, Default)]
pub struct ExpertLayer {
    /// Each expert's positive share of the layer's selections. It is empty for a dense layer.
    pub popularity: Vec<f64>,
    /// How many experts each token selects.
    pub top_k: u32,
    /// The size of one expert. It may go to any device, so this is the largest of their layouts.
    pub expert_bytes: u64,
    /// The share of the layer's time that its experts take.
    pub time_share: f64,
}

/// One routed expert.
#[derive(Clone, Copy)]
pub struct Expert {
    pub number: u32,
    pub bytes: u64,
    /// The chance that a token selects it.
    pub selections: f64,
}

impl Expert {
    /// Sorts the experts with the most selections for each byte first.
    pub fn hotter_first(&self, other: &Self) -> Ordering {
        let heat = |expert: &Self| expert.selections / expert.bytes as f64;
        heat(other).total_cmp(&heat(self))
    }
}

/// Returns how many of these experts a token selects, on average.
pub fn selections(experts: &[Expert]) -> f64 {
    experts.iter().map(|expert| expert.selections).sum()
}

impl ExpertLayer {
    pub fn is_dense(&self) -> bool {
        self.popularity.is_empty()
    }

    pub fn total_bytes(&self) -> u64 {
        self.expert_bytes.saturating_mul(self.popularity.len() as u64)
    }
}

impl Experts {
    /// Gathers a model's experts, if it has any. `expert_bytes` gives the size of one in each layer.
    pub fn new(model: &Model, expert_bytes: impl Fn(usize) -> u64) -> Option<Self> {
        let mut history = model.expert_selections.iter().copied().chain(std::iter::repeat(0));
        let mut layers = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            let Some(experts) = layer.experts else {
                layers.push(ExpertLayer::default());
                continue;
            };
            let own = history.by_ref().take(experts.count as usize);
            let counts: Vec<_> = own.map(|count| count as f64 + PRIOR_SELECTIONS).collect();
            let sum: f64 = counts.iter().sum();
            layers.push(ExpertLayer {
                popularity: counts.iter().map(|count| count / sum).collect(),
                top_k: experts.top_k,
                expert_bytes: expert_bytes(index),
                time_share: experts.time_share,
            });
        }
        model.has_experts().then_some(Self { layers, row_bytes: model.expert_row_bytes })
    }

    /// Returns how often each expert would have been selected if every layer had seen all the tokens
    /// of `history`. A layer's own history may be short because the node that ran it is away.
    pub fn heat(&self, history: &[u64]) -> Vec<f32> {
        let count: usize = self.layers.iter().map(|layer| layer.popularity.len()).sum();
        let selections: f64 = history.iter().map(|&count| count as f64).sum();
        let per_token: f64 = self.layers.iter().map(|layer| f64::from(layer.top_k)).sum();
        let tokens = (selections + PRIOR_SELECTIONS * count as f64) / per_token;
        let mut heat = Vec::with_capacity(count);
        for ExpertLayer { popularity, top_k, .. } in &self.layers {
            heat.extend(popularity.iter().map(|share| (share * f64::from(*top_k) * tokens) as f32));
        }
        heat
    }

    /// Returns the problem of the least that must be in memory: the trunk, and on each device the
    /// room for a few experts.
    pub fn trunk(&self, problem: &Problem) -> Problem {
        with_expert_cache(problem, self.min_cache_bytes())
    }

    /// Returns the problem of holding the trunk and this share of each layer's experts.
    pub fn trunk_with_share(&self, problem: &Problem, share: f64) -> Problem {
        let mut trunk = self.trunk(problem);
        for device in &mut trunk.devices {
            for (footprint, layer) in device.footprint.layers.iter_mut().zip(&self.layers) {
                let kept_bytes = (layer.total_bytes() as f64 * share) as u64;
                footprint.trunk_bytes = footprint.trunk_bytes.saturating_add(kept_bytes);
            }
        }
        trunk
    }

    pub fn largest_expert_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.expert_bytes).max().unwrap_or(0)
    }

    pub fn min_cache_bytes(&self) -> u64 {
        self.largest_expert_bytes().saturating_mul(MIN_CACHED_EXPERTS)
    }

    /// Returns the experts of some layers, those with the most selections for each byte first.
    pub fn hottest_first(&self, layers: Range<usize>) -> Vec<Expert> {
        let earlier = &self.layers[..layers.start];
        let mut number = earlier.iter().map(|layer| layer.popularity.len() as u32).sum();
        let mut experts = Vec::new();
        for layer in &self.layers[layers] {
            for share in &layer.popularity {
                let selections = share * f64::from(layer.top_k);
                experts.push(Expert { number, bytes: layer.expert_bytes, selections });
                number += 1;
            }
        }
        // Ties are scattered, so that with no history each bucket has some of every layer.
        let scatter = |expert: &Expert| expert.number.reverse_bits();
        experts.sort_by(|a, b| a.hotter_first(b).then(scatter(a).cmp(&scatter(b))));
        experts
    }
}

/// Returns the problem in which every device holds experts apart, in this much memory.
pub fn with_expert_cache(problem: &Problem, cache_bytes: u64) -> Problem {
    let mut apart = problem.clone();
    for device in &mut apart.devices {
        device.expert_cache_bytes = Some(cache_bytes);
    }
    apart
}
