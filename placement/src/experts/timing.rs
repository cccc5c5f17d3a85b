//! Predicts the time that an expert group takes for a layer. Its members work side by side, so the
//! slowest one sets the time.

use super::catalog::{ExpertLayer, Experts};
use crate::{
    cluster::LayerTime,
    plan::ExpertGroupMember,
    problem::{Problem, Stage},
};

/// The time that a stage's own core spends on sending a call and receiving its reply.
const CALL_US: f64 = 100.0;

/// What waking the threads on both sides adds to the link's round trip.
const WAKE_US: f64 = 60.0;

/// The rate at which an expert that was read from disk is put into the kernels' layout.
const REPACK_BYTES_PER_US: f64 = 2000.0;

/// The mean of the larger of two like sums lies about this many standard deviations above their own.
const IMBALANCE: f64 = 0.8;

/// The times of one member of a stage's expert group, as means over the stage's layers.
#[derive(Clone, Copy)]
pub struct MemberTimes {
    pub device: usize,
    /// The time of a call of any size.
    pub call_us: f64,
    /// The time of a lone selection, with its result's way back.
    pub lone_us: f64,
    /// The time of one selection of a large batch, with its result's way back.
    pub batched_us: f64,
    /// The time of a result's way back alone.
    pub reply_us: f64,
    /// The time to read an expert that is not in memory. Without an expert store it is `None`.
    pub miss_us: Option<f64>,
    /// Whether it must compute every expert that it holds, however long that takes.
    pub is_forced: bool,
}

/// The part of a stage's expert work that one member of its group does.
#[derive(Clone, Copy, Default)]
pub struct MemberLoad {
    /// The share of the selections that it computes.
    pub computed: f64,
    /// The share of the selections for which it must first read the expert.
    pub missed: f64,
    /// The share of the experts that it leaves on its disk.
    pub on_disk: f64,
}

/// One member of an expert group, with the work that it was given.
#[derive(Clone, Copy)]
pub struct Member {
    pub times: MemberTimes,
    pub load: MemberLoad,
}

impl MemberTimes {
    pub fn new(problem: &Problem, experts: &Experts, stage: &Stage, device: usize) -> Self {
        let costs = &problem.devices[device];
        let mut selections = 0.0;
        let mut decode_us = 0.0;
        let mut prefill_us = 0.0;
        let mut selected_bytes = 0.0;
        for index in stage.layers.clone() {
            let layer = &experts.layers[index];
            selections += f64::from(layer.top_k);
            decode_us += costs.layer_times[index].decode_us * layer.time_share;
            prefill_us += costs.layer_times[index].prefill_us * layer.time_share;
            selected_bytes += layer.expert_bytes as f64 * f64::from(layer.top_k);
        }
        let selections = f64::max(selections, 1.0);

        let mut call_us = 0.0;
        let mut reply_us = 0.0;
        if device != stage.device {
            let link = problem.links[device][stage.device];
            call_us = link.round_trip_us + WAKE_US;
            reply_us = link.sending_us(experts.row_bytes as f64);
        }
        let byte_us =
            costs.disk_bytes_per_second.map(|rate| 1e6 / rate + 1.0 / REPACK_BYTES_PER_US);
        Self {
            device,
            call_us,
            reply_us,
            lone_us: decode_us / selections + reply_us,
            batched_us: prefill_us / selections + reply_us,
            miss_us: byte_us.map(|byte_us| selected_bytes / selections * byte_us),
            is_forced: costs.is_forced,
        }
    }

    /// Returns a time of this member as it counts when work is shared out. A forced member's does
    /// not count, so it gets all the work that its memory allows.
    pub fn when_sharing(self, time_us: f64) -> f64 {
        if self.is_forced { 0.0 } else { time_us }
    }
}

impl Member {
    /// Returns the times by which the stage chooses between this member and others with a copy.
    pub fn dispatch_times(self) -> ExpertGroupMember<usize> {
        let Self { times, load } = self;
        let miss_rate = if load.computed > 0.0 { load.missed / load.computed } else { 0.0 };
        ExpertGroupMember {
            device: times.device,
            call_us: times.call_us,
            expert_us: times.when_sharing(times.lone_us + miss_rate * self.miss_us()),
            row_us: times.when_sharing(times.batched_us),
        }
    }

    fn miss_us(self) -> f64 {
        self.times.miss_us.unwrap_or(0.0)
    }
}

/// An expert group whose work has been shared out.
pub struct LoadedGroup {
    /// The stage's own device is the first.
    pub members: Vec<Member>,
    /// The share of the selections that any member could compute, which evens out the rest.
    pub copied_share: f64,
}

impl LoadedGroup {
    /// Returns the time of a layer that takes `alone` on the stage's device when all of its experts
    /// are in that device's memory.
    pub fn layer_time(
        &self,
        layer: &ExpertLayer,
        alone: LayerTime,
        chunk_tokens: f64,
    ) -> LayerTime {
        let members = &self.members;
        let top_k = f64::from(layer.top_k);
        let count = layer.popularity.len() as f64;
        let imbalance = if members.len() > 1 { IMBALANCE * (1.0 - self.copied_share) } else { 0.0 };
        let decode_us = |member: &Member| {
            let Member { times, load } = *member;
            let hit_us = times.lone_us;
            let miss_us = times.lone_us + member.miss_us();
            let hits = load.computed - load.missed;
            let mean = hits * hit_us + load.missed * miss_us;
            let variance = hits * hit_us.powi(2) + load.missed * miss_us.powi(2) - mean.powi(2);
            times.call_us + top_k * mean + imbalance * (top_k * variance.max(0.0)).sqrt()
        };
        // A chunk reads an expert once, however many of its rows select it.
        let prefill_us = |member: &Member| {
            let Member { times, load } = *member;
            let reads = (count * load.on_disk).min(chunk_tokens * top_k * load.missed);
            let once_us = times.call_us + reads * member.miss_us();
            top_k * load.computed * times.batched_us + once_us / chunk_tokens
        };
        // All results come in through the stage's one network interface.
        let replies_us = |member: &Member| top_k * member.load.computed * member.times.reply_us;
        let inflow_us: f64 = members.iter().map(replies_us).sum();
        let slowest_call_us = members.iter().map(|member| member.times.call_us).fold(0.0, f64::max);
        let trunk_share = 1.0 - layer.time_share;
        LayerTime {
            decode_us: trunk_share * alone.decode_us
                + CALL_US * (members.len() - 1) as f64
                + members.iter().map(decode_us).fold(slowest_call_us + inflow_us, f64::max),
            prefill_us: trunk_share * alone.prefill_us
                + members.iter().map(prefill_us).fold(inflow_us, f64::max),
        }
    }
}
