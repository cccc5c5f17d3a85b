//! Predicts how long a pipeline takes. Nothing here is a preference; those are in `cost`.
//!
//! Each stage and each hop adds a [`RequestTime`] in two parts. A request waits for every serial
//! part in turn. The busy parts of different devices and links overlap, so only the largest counts:
//!
//! ```text
//! time = sum of the serial parts + the busy time of the busiest device or link
//! ```

use std::ops::Range;

use crate::problem::{Drafts, Problem, Stage, Workload, ring_of};

/// A chunk of a prefill that is smaller than this no longer pays for reading the weights.
const MIN_CHUNK_ROWS: usize = 64;

/// Filling and draining a pipeline of `s` stages idles it for `s - 1` chunks. With this many chunks
/// for each of those, a prefill loses a seventeenth of the pipeline's speed.
const CHUNKS_PER_IDLE_CHUNK: usize = 16;

/// Returns the size of the chunks in which a prefill of `prefill_rows` tokens should pass through a
/// pipeline that it has to itself. Forecasts assume it, and the scheduler follows it.
pub fn prefill_chunk_rows(prefill_rows: usize, stages: usize, max_step_rows: usize) -> usize {
    if stages <= 1 {
        return max_step_rows;
    }
    let even = prefill_rows / (CHUNKS_PER_IDLE_CHUNK * (stages - 1));
    // Powers of two divide a page, and fill the kernels' tiles.
    1 << even.max(MIN_CHUNK_ROWS).min(max_step_rows).max(1).ilog2()
}

/// The time that one request spends in part of a pipeline.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestTime {
    /// The time that the request waits for, whatever else happens.
    pub serial_us: f64,
    /// The time that overlaps with the work of other devices and links.
    pub busy_us: f64,
}

impl RequestTime {
    /// Adds a part that runs on another device or link.
    pub fn beside(self, other: Self) -> Self {
        Self {
            serial_us: self.serial_us + other.serial_us,
            busy_us: self.busy_us.max(other.busy_us),
        }
    }

    /// Adds a part that runs on the same device.
    pub fn plus(self, other: Self) -> Self {
        Self { serial_us: self.serial_us + other.serial_us, busy_us: self.busy_us + other.busy_us }
    }

    pub fn total_us(self) -> f64 {
        self.serial_us + self.busy_us
    }
}

/// The steps in which a lone stream decodes.
#[derive(Clone, Copy)]
struct DecodeSteps {
    /// How many are waited for all the way round the ring: those after a rejected draft.
    waited: f64,
    /// How many follow a run that was all accepted, at the pace of the slowest device.
    overlapped: f64,
    /// The tokens of each step.
    rows: f64,
}

impl DecodeSteps {
    fn new(tokens: f64, drafts: Option<Drafts>) -> Self {
        let Some(Drafts { acceptance, rows }) = drafts else {
            return Self { waited: tokens, overlapped: 0.0, rows: 1.0 };
        };
        let rejections = 1.0 - acceptance;
        let all_accepted = acceptance.powi(rows as i32);
        Self {
            waited: tokens * rejections,
            overlapped: tokens * (rejections * all_accepted / (1.0 - all_accepted)),
            rows: rows.into(),
        }
    }
}

/// The times of a workload in a pipeline of a given number of devices, which decides how the
/// streams share micro-batches.
pub struct TimeModel<'a> {
    problem: &'a Problem,
    devices: f64,
    streams: f64,
    prompt_tokens: f64,
    chunk_tokens: f64,
    output_tokens: f64,
    steps: DecodeSteps,
}

/// The time of one token through some layers, in each of the ways that it can pass.
#[derive(Clone, Copy)]
struct TokenTimes {
    lone_us: f64,
    /// The time of each further token in a batch of decoded tokens.
    batched_us: f64,
    prompt_us: f64,
}

impl<'a> TimeModel<'a> {
    /// Models the problem's own workload.
    pub fn new(problem: &'a Problem, devices: usize) -> Self {
        Self::with_workload(problem, problem.workload, devices)
    }

    fn with_workload(problem: &'a Problem, workload: Workload, devices: usize) -> Self {
        let output_tokens = f64::from(workload.output_tokens);
        let drafts = if workload.streams == 1 { workload.drafts } else { None };
        Self {
            problem,
            devices: devices as f64,
            streams: workload.streams.into(),
            prompt_tokens: workload.prompt_tokens.into(),
            chunk_tokens: workload.chunk_tokens.min(workload.prompt_tokens).into(),
            output_tokens,
            steps: DecodeSteps::new(output_tokens, drafts),
        }
    }

    /// Returns the time to run some layers, without the head.
    pub fn layers(&self, device: usize, layers: Range<usize>) -> RequestTime {
        let time = self.problem.devices[device].time(layers);
        self.compute(TokenTimes {
            lone_us: time.decode_us,
            batched_us: time.prefill_us,
            prompt_us: time.prefill_us,
        })
    }

    /// Returns the time to run the head. A batch is taken to help it as much as it helps the layers.
    pub fn head(&self, device: usize) -> RequestTime {
        let costs = &self.problem.devices[device];
        let all = costs.time(self.problem.all_layers());
        let batched_share = (all.prefill_us / all.decode_us).min(1.0);
        self.compute(TokenTimes {
            lone_us: costs.head_us,
            batched_us: costs.head_us * batched_share,
            prompt_us: 0.0,
        })
    }

    /// Returns the time to run some layers, with the head if they are the last.
    pub fn stage(&self, device: usize, layers: Range<usize>) -> RequestTime {
        let is_last = layers.end == self.problem.layer_count();
        let time = self.layers(device, layers);
        if is_last { time.plus(self.head(device)) } else { time }
    }

    /// Returns the time to hand activations from one stage to the next.
    pub fn hop(&self, from: usize, to: usize) -> RequestTime {
        let link = self.problem.links[from][to];
        let row_bytes = self.problem.activation_bytes as f64;
        if self.streams == 1.0 {
            return RequestTime {
                serial_us: self.steps.waited * link.crossing_us(self.steps.rows * row_bytes)
                    + link.crossing_us(self.chunk_tokens * row_bytes),
                busy_us: link.sending_us((self.prompt_tokens - self.chunk_tokens) * row_bytes),
            };
        }
        let batch_us = link.crossing_us(self.batch_rows() * row_bytes);
        RequestTime {
            serial_us: self.output_tokens * batch_us / self.streams,
            busy_us: link.sending_us((self.prompt_tokens + self.output_tokens) * row_bytes),
        }
    }

    /// Returns the time spent between the scheduler and a device at one end of the pipeline.
    pub fn scheduler_hop_us(&self, device: usize) -> f64 {
        let one_way_us = self.problem.devices[device].scheduler_round_trip_us / 2.0;
        self.steps.waited * one_way_us / self.streams
    }

    /// Returns the time of all the messages around a ring, wherever its cuts are.
    pub fn travel(&self, ring: &[usize]) -> RequestTime {
        let ends_us = self.scheduler_hop_us(ring[0]) + self.scheduler_hop_us(ring[ring.len() - 1]);
        let hops = ring.windows(2).map(|pair| self.hop(pair[0], pair[1]));
        hops.fold(RequestTime { serial_us: ends_us, busy_us: 0.0 }, RequestTime::beside)
    }

    /// Returns how many streams share one micro-batch.
    fn batch_rows(&self) -> f64 {
        (self.streams / self.devices).max(1.0)
    }

    fn compute(&self, TokenTimes { lone_us, batched_us, prompt_us }: TokenTimes) -> RequestTime {
        if self.streams == 1.0 {
            // The first chunk passes every stage, and the rest follow at the slowest device's pace.
            let step_us = lone_us + (self.steps.rows - 1.0) * batched_us;
            let later_tokens = self.prompt_tokens - self.chunk_tokens;
            return RequestTime {
                serial_us: self.steps.waited * step_us + self.chunk_tokens * prompt_us,
                busy_us: self.steps.overlapped * step_us + later_tokens * prompt_us,
            };
        }
        let token_us = (lone_us + (self.batch_rows() - 1.0) * batched_us) / self.batch_rows();
        let work_us = self.output_tokens * token_us + self.prompt_tokens * prompt_us;
        if self.devices <= self.streams {
            return RequestTime { serial_us: 0.0, busy_us: work_us };
        }
        // The streams are too few to fill the devices. Even stages then cost their sum divided by
        // the streams.
        let overlap = (self.streams - 1.0) / (self.devices - 1.0);
        RequestTime {
            serial_us: work_us * (1.0 / self.streams - overlap / self.devices),
            busy_us: work_us * overlap,
        }
    }
}

impl Problem {
    /// Returns the time that a loaded pipeline spends on one request of the workload.
    pub fn request_us(&self, stages: &[Stage]) -> f64 {
        self.workload_us(stages, self.workload)
    }

    /// Returns one stage's share of the time of a decoded token.
    pub fn decode_us(&self, stage: &Stage) -> f64 {
        let costs = &self.devices[stage.device];
        let head_us = if stage.layers.end == self.layer_count() { costs.head_us } else { 0.0 };
        costs.time(stage.layers.clone()).decode_us + head_us
    }

    /// Returns the time that a decoded token spends between nodes, on its way round the ring.
    pub fn travel_us(&self, stages: &[Stage]) -> f64 {
        let row_bytes = self.activation_bytes as f64;
        let links = stages.windows(2).map(|pair| self.links[pair[0].device][pair[1].device]);
        self.scheduler_hops_us(stages) + links.map(|link| link.crossing_us(row_bytes)).sum::<f64>()
    }

    /// Returns the time from one decoded token to the next.
    pub fn token_us(&self, stages: &[Stage]) -> f64 {
        stages.iter().map(|stage| self.decode_us(stage)).sum::<f64>() + self.travel_us(stages)
    }

    /// Returns the time that one more row adds to a step.
    pub fn row_us(&self, stages: &[Stage]) -> f64 {
        let times =
            stages.iter().map(|stage| self.devices[stage.device].time(stage.layers.clone()));
        times.map(|time| time.prefill_us).sum()
    }

    /// Returns the mean time of a token with drafts, each of which takes `draft_us` to make.
    pub fn drafted_token_us(&self, stages: &[Stage], drafts: Drafts, draft_us: f64) -> f64 {
        let workload = Workload {
            streams: 1,
            prompt_tokens: 0,
            chunk_tokens: 0,
            output_tokens: 1,
            drafts: Some(drafts),
        };
        let DecodeSteps { waited, overlapped, rows } = DecodeSteps::new(1.0, Some(drafts));
        self.workload_us(stages, workload) + draft_us * (waited * (rows - 1.0) + overlapped * rows)
    }

    /// Returns the time from submitting a prompt, which passes in chunks, to its first token.
    pub fn first_token_us(&self, stages: &[Stage], prompt_tokens: u32, chunk_tokens: u32) -> f64 {
        let workload =
            Workload { streams: 1, prompt_tokens, chunk_tokens, output_tokens: 0, drafts: None };
        let head_us = stages.last().map_or(0.0, |stage| self.devices[stage.device].head_us);
        self.workload_us(stages, workload) + self.scheduler_hops_us(stages) + head_us
    }

    fn workload_us(&self, stages: &[Stage], workload: Workload) -> f64 {
        let ring = ring_of(stages);
        let devices = distinct(&ring);
        let model = TimeModel::with_workload(self, workload, devices.len());
        let mut total = model.travel(&ring);
        // A device runs one step at a time, so the busy times of its stages add up.
        for device in devices {
            let own = stages.iter().filter(|stage| stage.device == device);
            let times = own.map(|stage| model.stage(device, stage.layers.clone()));
            total = total.beside(times.fold(RequestTime::default(), RequestTime::plus));
        }
        total.total_us()
    }

    /// Returns the time from the scheduler to the first stage, and back from the last.
    fn scheduler_hops_us(&self, stages: &[Stage]) -> f64 {
        let ends = stages.first().into_iter().chain(stages.last());
        ends.map(|stage| self.devices[stage.device].scheduler_round_trip_us / 2.0).sum()
    }
}

/// Returns the devices of a ring in order, each once.
fn distinct(ring: &[usize]) -> Vec<usize> {
    let mut devices = Vec::with_capacity(ring.len());
    for &device in ring {
        if !devices.contains(&device) {
            devices.push(device);
        }
    }
    devices
}
