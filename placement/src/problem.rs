//! The model, the nodes, the links and the work to plan for.

use std::ops::Range;

use crate::Gpu;

/// Everything that a plan depends on.
///
/// It must have a layer and a node, a time for each layer on each node, and a link for each pair of
/// nodes. Times are finite and not negative, and bandwidths are positive.
#[derive(Clone, Debug)]
pub struct Problem {
    /// What is placed.
    pub model: Model,
    /// Where it may go. A node is named by its index here.
    pub nodes: Vec<Node>,
    /// `links[from][to]`.
    pub links: Vec<Vec<Link>>,
    /// The tokens in the KV pool. Every stage holds that many for each of its layers.
    pub kv_tokens: u64,
    /// What the plan should be fast at.
    pub workload: Workload,
    /// Use as many machines as the cuts and their memory allow, even where fewer would be faster.
    pub spread: bool,
    /// The stages whose weights the nodes already hold, in order. They need not cover the model.
    pub previous: Vec<Stage>,
}

/// A model's sizes.
#[derive(Clone, Debug)]
pub struct Model {
    /// In order.
    pub layers: Vec<Layer>,
    /// What the first stage holds beside its layers.
    pub embedding_bytes: u64,
    /// What the last stage holds beside its layers.
    pub head_bytes: u64,
    /// The activations of one token at a cut.
    pub cut_bytes_per_token: u64,
}

/// One layer's sizes.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// Resident weights.
    pub weight_bytes: u64,
    /// KV for each token of the pool.
    pub kv_bytes_per_token: u64,
    /// State that does not grow with the pool: windows and recurrent slots.
    pub state_bytes: u64,
    /// Whether a stage may begin here. One always may at the first layer.
    pub may_cut_before: bool,
}

/// A device that can run a stage: a machine's CPU, or one of its GPUs.
#[derive(Clone, Debug)]
pub struct Node {
    /// The memory that this model may take.
    pub free_bytes: u64,
    /// What a stage needs here beside weights and KV.
    pub overhead_bytes: u64,
    /// One for each layer of the model.
    pub layers: Vec<LayerTime>,
    /// One row of logits and a draw.
    pub head_us: f64,
    /// To the scheduler and back; 0 on the scheduler's own node.
    pub scheduler_round_trip_us: f64,
    /// What it would first have to fetch of each layer. Empty if it has them all.
    pub missing_bytes: Vec<u64>,
    /// Absent for a CPU.
    pub gpu: Option<Gpu>,
}

/// One layer's measured times on one node.
#[derive(Clone, Copy, Debug)]
pub struct LayerTime {
    /// One token alone.
    pub decode_us: f64,
    /// One token's share of a large batch.
    pub prefill_us: f64,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// A small message there and back.
    pub round_trip_us: f64,
    /// The rate of a large one.
    pub bytes_per_second: f64,
}

/// The request that plans are compared on.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// What is minimised.
    pub goal: Goal,
    /// The length of its prompt.
    pub prompt_tokens: u32,
    /// The size of the chunks in which the prompt passes through a pipeline.
    pub chunk_tokens: u32,
    /// The length of its answer.
    pub output_tokens: u32,
    /// How a lone stream's answer is drafted.
    pub drafts: Option<Drafts>,
}

/// Drafts that are checked in windows, enough of which are in flight to fill the stages.
#[derive(Clone, Copy, Debug)]
pub struct Drafts {
    /// The chance that one is right, below 1.
    pub acceptance: f64,
    /// The tokens of a window.
    pub rows: u32,
}

impl Drafts {
    /// For each token: the windows that follow a miss, and so are waited for all the way; and those
    /// that follow a right one, at the pace of the slowest stage.
    pub(crate) fn windows(self) -> (f64, f64) {
        let misses = 1.0 - self.acceptance;
        let whole = self.acceptance.powi(self.rows as i32);
        (misses, misses * whole / (1.0 - whole))
    }
}

/// What a plan minimises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// The time of one request that runs alone.
    Latency,
    /// The time from one answer to the next while requests run side by side.
    Throughput {
        /// How many run at once.
        streams: u32,
    },
}

/// Consecutive layers on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    /// An index into [`Problem::nodes`].
    pub node: usize,
    /// Never empty.
    pub layers: Range<usize>,
}

impl Model {
    /// Where stages may begin and end: 0, each legal cut, and the number of layers. The layers
    /// between two neighbours are a block, which is never split.
    pub fn cuts(&self) -> Vec<usize> {
        let inner = (1..self.layers.len()).filter(|&layer| self.layers[layer].may_cut_before);
        [0].into_iter().chain(inner).chain([self.layers.len()]).collect()
    }
}

impl Node {
    /// The summed times of some layers.
    pub(crate) fn time(&self, layers: Range<usize>) -> LayerTime {
        let layers = &self.layers[layers];
        LayerTime {
            decode_us: layers.iter().map(|layer| layer.decode_us).sum(),
            prefill_us: layers.iter().map(|layer| layer.prefill_us).sum(),
        }
    }
}

impl Link {
    /// How long `bytes` occupy the link.
    pub(crate) fn sending_us(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_second * 1e6
    }

    /// From the first of `bytes` leaving to the last arriving.
    pub(crate) fn crossing_us(&self, bytes: f64) -> f64 {
        self.round_trip_us / 2.0 + self.sending_us(bytes)
    }
}

/// The nodes of some stages, in order.
pub(crate) fn ring_of(stages: &[Stage]) -> Vec<usize> {
    stages.iter().map(|stage| stage.node).collect()
}
