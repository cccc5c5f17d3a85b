//! The one function that scores every candidate: the microseconds that a plan spends on a request.
//!
//! Each stage and each hop has a [`Charge`] in two parts. A request waits for every serial part in
//! turn. The busy parts overlap, so only the largest counts:
//!
//! ```text
//! cost = sum of serial parts + largest busy part
//! ```

use std::ops::Range;

use crate::{Drafts, Goal, Problem, Stage, problem::ring_of};

/// Each stage must win this share of the best conceivable time. A smaller gain is within the error
/// of the measurements, and not worth one more machine that can fail.
const STAGE_MARGIN: f64 = 0.05;

/// Weights that a node lacks are taken to load at this rate, once in so many requests a stream.
const LOAD_BYTES_PER_US: f64 = 200.0;
const REQUESTS_PER_LOAD: f64 = 20.0;

/// Fetching a byte takes this many times as long as loading it.
const FETCH_FACTOR: f64 = 4.0;

/// Microseconds of one request.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Charge {
    pub serial: f64,
    pub busy: f64,
}

impl Charge {
    /// This part of a pipeline, followed by another.
    pub fn then(self, next: Self) -> Self {
        Self { serial: self.serial + next.serial, busy: self.busy.max(next.busy) }
    }

    pub fn total(self) -> f64 {
        self.serial + self.busy
    }
}

/// The prices in a pipeline of a given length, which decides how streams share micro-batches.
pub(crate) struct Tariff<'a> {
    problem: &'a Problem,
    stages: f64,
    streams: f64,
    prompt: f64,
    chunk: f64,
    output: f64,
    /// A lone stream's decoding steps that are waited for, those that overlap, and the rows of each.
    steps: (f64, f64, f64),
}

impl<'a> Tariff<'a> {
    pub fn new(problem: &'a Problem, stages: usize) -> Self {
        let workload = problem.workload;
        let streams = match workload.goal {
            Goal::Latency => 1,
            Goal::Throughput { streams } => streams.max(1),
        };
        let output = f64::from(workload.output_tokens);
        let drafts = workload.drafts.filter(|_| streams == 1);
        let (waited, overlapped) = drafts.map_or((1.0, 0.0), Drafts::windows);
        Self {
            steps: (output * waited, output * overlapped, drafts.map_or(1, |it| it.rows).into()),
            problem,
            stages: stages as f64,
            streams: streams.into(),
            prompt: workload.prompt_tokens.into(),
            chunk: workload.chunk_tokens.min(workload.prompt_tokens).into(),
            output,
        }
    }

    /// Running some layers, without the head.
    pub fn layers(&self, node: usize, layers: Range<usize>) -> Charge {
        let time = self.problem.nodes[node].time(layers);
        self.compute(time.decode_us, time.prefill_us, time.prefill_us)
    }

    /// Running the head, which a batch is taken to help as much as it helps the layers.
    pub fn head(&self, node: usize) -> Charge {
        let node = &self.problem.nodes[node];
        let all = node.time(0..node.layers.len());
        let batched_share = (all.prefill_us / all.decode_us).min(1.0);
        self.compute(node.head_us, node.head_us * batched_share, 0.0)
    }

    /// Running some layers, with the head if they are the last.
    pub fn work(&self, node: usize, layers: Range<usize>) -> Charge {
        let is_last = layers.end == self.problem.model.layers.len();
        let head = if is_last { self.head(node) } else { Charge::default() };
        let own = self.layers(node, layers);
        Charge { serial: own.serial + head.serial, busy: own.busy + head.busy }
    }

    /// Handing activations from one stage to the next.
    pub fn hop(&self, from: usize, to: usize) -> Charge {
        let link = self.problem.links[from][to];
        let row = self.problem.model.cut_bytes_per_token as f64;
        if self.streams == 1.0 {
            return Charge {
                serial: self.steps.0 * link.crossing_us(self.steps.2 * row)
                    + link.crossing_us(self.chunk * row),
                busy: link.sending_us((self.prompt - self.chunk) * row),
            };
        }
        Charge {
            serial: self.output * link.crossing_us(self.batch() * row) / self.streams,
            busy: link.sending_us((self.prompt + self.output) * row),
        }
    }

    /// The way from the scheduler to the first stage, or back from the last.
    pub fn leg_us(&self, node: usize) -> f64 {
        self.steps.0 * self.problem.nodes[node].scheduler_round_trip_us / 2.0 / self.streams
    }

    /// All the messages around a ring, wherever its cuts are.
    pub fn travel(&self, ring: &[usize]) -> Charge {
        let legs = self.leg_us(ring[0]) + self.leg_us(ring[ring.len() - 1]);
        let hops = ring.windows(2).map(|pair| self.hop(pair[0], pair[1]));
        hops.fold(Charge { serial: legs, busy: 0.0 }, Charge::then)
    }

    /// A request's share of loading weights.
    pub fn loading_us(&self, bytes: f64) -> f64 {
        bytes / LOAD_BYTES_PER_US / (REQUESTS_PER_LOAD * self.streams)
    }

    /// A request's share of fetching and loading those of `layers` that the node does not hold yet;
    /// and the charge for keeping them from a forced GPU.
    pub fn moving_us(&self, node: usize, layers: Range<usize>) -> f64 {
        let held = self.problem.previous.iter().find(|stage| stage.node == node);
        let kept = held
            .map(|held| held.layers.start.max(layers.start)..held.layers.end.min(layers.end))
            .filter(|kept| !kept.is_empty())
            .map_or(0, |kept| self.problem.weight_bytes(kept));
        let missing =
            self.problem.nodes[node].missing_bytes.get(layers.clone()).unwrap_or_default();
        let fetched: f64 = missing.iter().map(|&bytes| bytes as f64).sum();
        let defiance_us = self.problem.defiance_us(node) * layers.len() as f64;
        self.loading_us((self.problem.weight_bytes(layers) - kept) as f64 + FETCH_FACTOR * fetched)
            + defiance_us
    }

    /// What each stage is charged for being there.
    pub fn margin_us(&self) -> f64 {
        let alone = Tariff::new(self.problem, 1);
        let nodes = self.problem.nodes.len();
        let layers = self.problem.model.layers.len();
        let times = (0..nodes).map(|node| alone.work(node, 0..layers).total());
        STAGE_MARGIN * times.fold(f64::INFINITY, f64::min) / self.streams.min(nodes as f64)
    }

    /// The streams in one micro-batch.
    fn batch(&self) -> f64 {
        (self.streams / self.stages).max(1.0)
    }

    /// From the times of a lone token, of each further one in its batch, and of a prompt's token.
    fn compute(&self, lone_us: f64, batched_us: f64, prompt_us: f64) -> Charge {
        if self.streams == 1.0 {
            // The first chunk passes every stage, and the rest follow at the slowest one's pace.
            let (waited, overlapped, rows) = self.steps;
            let step_us = lone_us + (rows - 1.0) * batched_us;
            return Charge {
                serial: waited * step_us + self.chunk * prompt_us,
                busy: overlapped * step_us + (self.prompt - self.chunk) * prompt_us,
            };
        }
        let token_us = (lone_us + (self.batch() - 1.0) * batched_us) / self.batch();
        let load = self.output * token_us + self.prompt * prompt_us;
        if self.stages <= self.streams {
            return Charge { serial: 0.0, busy: load };
        }
        // Too few streams to fill the stages. Even stages then cost their sum over the streams.
        let overlap = (self.streams - 1.0) / (self.stages - 1.0);
        Charge { serial: load * (1.0 / self.streams - overlap / self.stages), busy: load * overlap }
    }
}

impl Problem {
    /// The time that a plan spends on one request of the workload, once it is loaded.
    pub fn request_us(&self, stages: &[Stage]) -> f64 {
        let tariff = Tariff::new(self, stages.len());
        let work = stages.iter().map(|stage| tariff.work(stage.node, stage.layers.clone()));
        work.fold(tariff.travel(&ring_of(stages)), Charge::then).total()
    }

    /// What plans are ranked by: [`Problem::request_us`], the weights moved and a margin a stage.
    pub fn cost_us(&self, stages: &[Stage]) -> f64 {
        self.cost_with_margin_us(stages, Tariff::new(self, 1).margin_us())
    }

    pub(crate) fn cost_with_margin_us(&self, stages: &[Stage], margin_us: f64) -> f64 {
        let tariff = Tariff::new(self, stages.len());
        let moving = stages.iter().map(|stage| tariff.moving_us(stage.node, stage.layers.clone()));
        self.request_us(stages) + moving.sum::<f64>() + margin_us * stages.len() as f64
    }
}
