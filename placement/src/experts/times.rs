//! What an expert group takes for a layer. Its members work side by side, so the slowest sets the time.

use super::{ExpertGroupMember, ExpertLayer, Experts};
use crate::{LayerTime, Problem, Stage};

/// What a stage's own core spends on sending a call and receiving its reply, and what waking the
/// threads on both sides adds to the link's round trip.
const CALL_US: f64 = 100.0;
const WAKE_US: f64 = 60.0;

/// The rate at which what a disk has read takes the kernels' layout.
const REPACK_BYTES_PER_US: f64 = 2000.0;

/// The mean of the larger of two like sums lies about this many deviations above theirs.
const IMBALANCE: f64 = 0.8;

/// One member's prices for one stage, as means over the stage's layers.
#[derive(Clone, Copy)]
pub(super) struct Rates {
    pub node: usize,
    /// For a call.
    pub call_us: f64,
    /// For a lone selection, and for one of a large batch. Both include the result's way back.
    pub lone_us: f64,
    pub batched_us: f64,
    /// For that way alone.
    pub reply_us: f64,
    /// For an expert that is not in memory.
    pub miss_us: f64,
    pub is_gpu: bool,
    /// It computes every expert that it holds, whatever that takes.
    pub is_forced: bool,
}

/// What one member of an expert group does, as shares of the stage's.
#[derive(Clone, Copy, Default)]
pub(super) struct Duty {
    /// Of the selections: all that it computes, and those whose experts it reads first.
    pub computed: f64,
    pub missed: f64,
    /// Of the experts: those that it leaves on its disk.
    pub on_disk: f64,
}

impl Rates {
    pub fn new(problem: &Problem, experts: &Experts, stage: &Stage, node: usize) -> Self {
        let layers = || stage.layers.clone().map(|index| (index, &experts.layers[index]));
        let chosen = layers().map(|(_, it)| f64::from(it.chosen)).sum::<f64>().max(1.0);
        let mean = |of: &dyn Fn(LayerTime, &ExpertLayer) -> f64| {
            layers().map(|(index, it)| of(problem.nodes[node].layers[index], it)).sum::<f64>()
                / chosen
        };
        let link = problem.links[node][stage.node];
        let (call_us, reply_us) = match node == stage.node {
            true => (0.0, 0.0),
            false => (link.round_trip_us + WAKE_US, link.sending_us(experts.row_bytes as f64)),
        };
        let byte_us = 1e6 / experts.nodes[node].disk_bytes_per_second + 1.0 / REPACK_BYTES_PER_US;
        Self {
            node,
            call_us,
            reply_us,
            is_gpu: problem.is_gpu(node),
            is_forced: problem.is_forced(node),
            lone_us: mean(&|time, it| time.decode_us * it.time_share) + reply_us,
            batched_us: mean(&|time, it| time.prefill_us * it.time_share) + reply_us,
            miss_us: mean(&|_, it| it.bytes as f64 * f64::from(it.chosen)) * byte_us,
        }
    }

    pub fn member(self, duty: Duty) -> ExpertGroupMember {
        let miss_rate = if duty.computed > 0.0 { duty.missed / duty.computed } else { 0.0 };
        let Self { node, call_us, lone_us, batched_us, miss_us, .. } = self;
        let expert_us = self.counted(lone_us + miss_rate * miss_us);
        ExpertGroupMember { node, call_us, expert_us, row_us: self.counted(batched_us) }
    }

    /// A time, as it counts when work is shared out.
    pub fn counted(self, us: f64) -> f64 {
        if self.is_forced { 0.0 } else { us }
    }
}

/// The time of a layer that takes `alone` on the stage's node with all of its experts in memory.
/// `copied` is the share of the selections that any member could compute, which evens out the rest.
pub(super) fn layer_time(
    alone: LayerTime,
    layer: &ExpertLayer,
    expert_group: &[(Rates, Duty)],
    copied: f64,
    chunk_tokens: f64,
) -> LayerTime {
    if layer.popularity.is_empty() {
        return alone;
    }
    let chosen = f64::from(layer.chosen);
    let count = layer.popularity.len() as f64;
    let luck = if expert_group.len() > 1 { IMBALANCE * (1.0 - copied) } else { 0.0 };
    let decode_us = |&(rates, duty): &(Rates, Duty)| {
        let hit_us = rates.lone_us;
        let miss_us = rates.lone_us + rates.miss_us;
        let hits = duty.computed - duty.missed;
        let mean = hits * hit_us + duty.missed * miss_us;
        let variance = hits * hit_us.powi(2) + duty.missed * miss_us.powi(2) - mean.powi(2);
        rates.call_us + chosen * mean + luck * (chosen * variance.max(0.0)).sqrt()
    };
    // A chunk reads an expert once, however many of its rows chose it.
    let prefill_us = |&(rates, duty): &(Rates, Duty)| {
        let reads = (count * duty.on_disk).min(chunk_tokens * chosen * duty.missed);
        let once_us = rates.call_us + reads * rates.miss_us;
        chosen * duty.computed * rates.batched_us + once_us / chunk_tokens
    };
    // All results come in through the stage's one interface.
    let inflow_us: f64 =
        expert_group.iter().map(|(rates, duty)| chosen * duty.computed * rates.reply_us).sum();
    let calls_us = expert_group.iter().map(|(rates, _)| rates.call_us).fold(0.0, f64::max);
    let trunk = 1.0 - layer.time_share;
    LayerTime {
        decode_us: trunk * alone.decode_us
            + CALL_US * (expert_group.len() - 1) as f64
            + expert_group.iter().map(decode_us).fold(calls_us + inflow_us, f64::max),
        prefill_us: trunk * alone.prefill_us
            + expert_group.iter().map(prefill_us).fold(inflow_us, f64::max),
    }
}
