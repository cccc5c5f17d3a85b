//! Plans that hold routed experts apart from their layers.
//!
//! What is left of the model, its *trunk*, is cut into stages as usual. Each stage has a *expert group*: its
//! own node, and the expert workers that it calls in every layer. Each expert has an owner in its
//! stage's expert group, which keeps it in memory or reads it from disk. Memory that is left holds copies.
//!
//! A GPU computes experts only for its own stage, and only from memory, so its host is always in its
//! expert group.
//!
//! Such a plan changes how long its stages take for a layer and nothing else, so it is scored as a
//! [`Problem`] with those times, by the function that scores all other plans.
//!
//! - `search`: gathers the trunks and expert groups worth trying, and keeps the best.
//! - `shares`: a linear program gives each member of an expert group its share of each popularity bucket.
//! - `dealing`: from shares to single experts, and copies.
//! - `times`: what an expert group takes for a layer.

mod dealing;
mod search;
mod shares;
mod times;

use std::ops::Range;

pub use search::place_experts;

use crate::{Kernels, Problem, Stage};

/// A node's memory for experts holds at least this many, so that some load while others compute.
const MIN_CACHED: u64 = 4;

/// What a [`Problem`] does not say about a model with routed experts.
#[derive(Clone, Debug)]
pub struct Experts {
    /// One for each layer of the model. At least one has experts.
    pub layers: Vec<ExpertLayer>,
    /// One for each node.
    pub nodes: Vec<ExpertNode>,
    /// One expert's result for one token.
    pub row_bytes: u64,
}

/// The routed experts of one layer. They are numbered through one layer, and then the next.
#[derive(Clone, Debug, Default)]
pub struct ExpertLayer {
    /// Each one's positive share of the layer's selections. A dense layer has none.
    pub popularity: Vec<f64>,
    /// For each token.
    pub chosen: u32,
    /// The size of one.
    pub bytes: u64,
    /// Their part of the layer's times.
    pub time_share: f64,
}

/// What holding experts apart means for one node.
#[derive(Clone, Copy, Debug)]
pub struct ExpertNode {
    /// What it then needs beside its overhead.
    pub scratch_bytes: u64,
    /// Positive.
    pub disk_bytes_per_second: f64,
    /// What a stage on it takes to learn a layer's choices.
    pub wait_us: f64,
}

/// Which nodes become expert workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workers {
    /// Each stage's machine has its own experts.
    None,
    /// Those without a stage that make the plan faster.
    Helpful,
    /// All that have the memory, other stages' nodes included.
    All,
}

/// What a user has fixed.
#[derive(Clone, Copy, Debug)]
pub struct Wish<'a> {
    /// The expert groups.
    pub workers: Workers,
    /// The stages.
    pub stages: Option<&'a [Stage]>,
}

/// A plan that fits.
#[derive(Clone, Debug)]
pub struct ExpertPlacement {
    /// The trunk, with the times that the stages take with their expert groups.
    pub problem: Problem,
    /// In pipeline order.
    pub stages: Vec<Stage>,
    /// One for each stage, whose own node is first.
    pub expert_groups: Vec<Vec<ExpertGroupMember>>,
    /// One for each node of any expert group.
    pub holdings: Vec<Holding>,
    /// Comparable with [`Problem::cost_us`].
    pub cost_us: f64,
}

/// What it takes to have a node compute a stage's experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroupMember {
    /// An index into [`Problem::nodes`].
    pub node: usize,
    /// For a call of any size.
    pub call_us: f64,
    /// For an expert's first row.
    pub expert_us: f64,
    /// For each further row.
    pub row_us: f64,
}

/// The experts that one node may be asked for.
#[derive(Clone, Debug)]
pub struct Holding {
    /// An index into [`Problem::nodes`].
    pub node: usize,
    /// Their numbers, in order.
    pub experts: Vec<u32>,
    /// Their size.
    pub bytes: u64,
    /// Its memory for them.
    pub cache_bytes: u64,
    /// All that the plan takes on it.
    pub total_bytes: u64,
}

/// One expert.
#[derive(Clone, Copy)]
struct Expert {
    number: u32,
    bytes: u64,
    /// For each token.
    selections: f64,
}

impl ExpertLayer {
    /// The size of them all.
    pub fn total_bytes(&self) -> u64 {
        self.bytes.saturating_mul(self.popularity.len() as u64)
    }
}

impl Experts {
    /// The least that the model takes: its trunk, and on each node room for a few experts.
    pub fn trunk(&self, problem: &Problem) -> Problem {
        self.keeping(problem, 0.0)
    }

    /// The trunk, and this share of each layer's experts.
    fn keeping(&self, problem: &Problem, share: f64) -> Problem {
        let mut trunk = problem.clone();
        for (layer, experts) in trunk.model.layers.iter_mut().zip(&self.layers) {
            let left_out = (experts.total_bytes() as f64 * (1.0 - share)) as u64;
            layer.weight_bytes = layer.weight_bytes.saturating_sub(left_out);
        }
        for (node, own) in trunk.nodes.iter_mut().zip(&self.nodes) {
            let more = own.scratch_bytes.saturating_add(self.least_cache_bytes());
            node.overhead_bytes = node.overhead_bytes.saturating_add(more);
            let kernels = node.gpu.iter_mut().flat_map(|gpu| &mut gpu.kernels);
            kernels.filter(|it| **it == Kernels::Trunk).for_each(|it| *it = Kernels::All);
        }
        trunk
    }

    fn largest_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.bytes).max().unwrap_or(0)
    }

    fn least_cache_bytes(&self) -> u64 {
        self.largest_bytes().saturating_mul(MIN_CACHED)
    }

    /// The experts of some layers, those with the most selections for each byte first.
    fn hottest_first(&self, layers: Range<usize>) -> Vec<Expert> {
        let first: usize = self.layers[..layers.start].iter().map(|it| it.popularity.len()).sum();
        let each = self.layers[layers].iter().flat_map(|layer| {
            layer.popularity.iter().map(|share| (layer.bytes, share * f64::from(layer.chosen)))
        });
        let mut experts: Vec<_> = (first as u32..)
            .zip(each)
            .map(|(number, (bytes, selections))| Expert { number, bytes, selections })
            .collect();
        // Ties are scattered, so that with no history each bucket has some of every layer.
        let scatter = |expert: &Expert| expert.number.reverse_bits();
        let heat = |expert: &Expert| expert.selections / expert.bytes as f64;
        experts.sort_by(|a, b| heat(b).total_cmp(&heat(a)).then(scatter(a).cmp(&scatter(b))));
        experts
    }
}
