//! Predicts how long a tensor group takes for a layer. Nothing here is a preference.
//!
//! ```text
//! time = the slowest rank's part of its own measured time × waiting + the layer's gathers
//! ```
//!
//! A rank's part follows the rows and heads that it really holds, and includes what every rank repeats.

use covey_device::{GatherSize, LayerSplit};
use covey_model::{Rank, Shares};

use super::participant::{Crowd, Participant};
use crate::{
    cluster::{Cluster, LayerTime},
    cost::UNMEASURED_LINK,
};

/// Every rank repeats a layer's norms, sums and conversions. They read no weights, and take about
/// these shares of the time of one token, and of a token in a large batch.
const REPEATED_IN_DECODE: f64 = 0.01;
const REPEATED_IN_PREFILL: f64 = 0.04;

/// The time that a rank takes from one gather to the next varies by about this share.
const COMPUTE_DEVIATION: f64 = 0.04;

/// A rank takes this long to send a part to one peer and to take in that peer's part. The time of a
/// round trip has one such exchange in it, and packing the parts takes about as long again.
const EXCHANGE_US: f64 = 10.0;

/// Each further thread on a memory bus slows the others' reads down by this share, so that two read
/// 1.74 times as fast as one. The true figure is nearer 1.65, but nodes on one computer are measured
/// at about the same time, and so their times have some of this in them already.
const BUS_CONTENTION: f64 = 0.15;

/// This many threads read as much as a memory bus gives.
const THREADS_THAT_FILL_A_BUS: f64 = 4.0;

/// The worst figures of the links within a group, since a gather waits for all of them.
#[derive(Clone, Copy)]
pub struct GatherLink {
    one_way_us: f64,
    jitter_us: f64,
    bytes_per_second: f64,
}

impl GatherLink {
    pub fn worst(cluster: &Cluster, participants: &[Participant]) -> Self {
        let mut worst = Self { one_way_us: 0.0, jitter_us: 0.0, bytes_per_second: f64::INFINITY };
        for from in participants {
            for to in participants.iter().filter(|to| to.id != from.id) {
                let link = cluster.measurement(from.id.node, to.id.node);
                let round_trip_us = link.polled_round_trip_us.or(link.round_trip_us);
                let round_trip_us = round_trip_us.unwrap_or(UNMEASURED_LINK.round_trip_us);
                let rate = link.bytes_per_second.unwrap_or(UNMEASURED_LINK.bytes_per_second);
                worst.one_way_us = worst.one_way_us.max(round_trip_us / 2.0);
                worst.jitter_us = worst.jitter_us.max(link.jitter_us / 2.0);
                worst.bytes_per_second = worst.bytes_per_second.min(rate);
            }
        }
        worst
    }

    /// Returns the time from sending a message to its arrival.
    pub fn message_us(&self, bytes: f64) -> f64 {
        EXCHANGE_US + self.one_way_us + self.sending_us(bytes)
    }

    fn sending_us(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_second * 1e6
    }
}

/// A group's times for the whole model.
pub struct GroupTimes {
    pub layers: Vec<LayerTime>,
    pub head_us: f64,
    /// The part of each layer's time for one token that goes to gathers. The head's comes last.
    pub gather_us: Vec<f64>,
}

/// What is the same for all layers of one shape.
struct LayerShape<'a> {
    split: &'a LayerSplit,
    /// Each rank's part of the time that it would take alone.
    time_shares: Vec<f64>,
    /// The time of the gathers that does not depend on how many tokens they carry.
    latency_us: f64,
    /// The time that each token adds to the gathers.
    sending_us: f64,
}

impl GroupTimes {
    /// Returns the times of a group, if its first device can be a rank. There is a share for each.
    pub fn new(cluster: &Cluster, participants: &[Participant], shares: &Shares) -> Option<Self> {
        let split = participants.first()?.device.footprint.split.as_ref()?;
        let ranks: Vec<_> = shares.ranks().collect();
        let link = GatherLink::worst(cluster, participants);
        let slowdowns: Vec<_> =
            participants.iter().map(|own| Slowdown::new(&own.crowd(participants))).collect();
        // The group computes only while none of its ranks is interrupted.
        let running = participants.iter().map(|own| 1.0 - own.device.interrupted_share);
        let waiting = (1.0 + COMPUTE_DEVIATION * deviations_of_slowest(ranks.len()))
            / running.product::<f64>().max(1e-3);

        let mut shapes: Vec<LayerShape> = Vec::new();
        let mut layers = Vec::new();
        let mut gather_us = Vec::new();
        for (index, layer) in split.layers.iter().chain([&split.head]).enumerate() {
            let known = shapes.iter().position(|shape| shape.split == layer);
            let shape = known.unwrap_or_else(|| {
                shapes.push(LayerShape::new(layer, &ranks, link));
                shapes.len() - 1
            });
            let LayerShape { time_shares, latency_us, sending_us, .. } = &shapes[shape];
            let mut slowest = LayerTime::default();
            for ((own, share), slowdown) in participants.iter().zip(time_shares).zip(&slowdowns) {
                let head = LayerTime { decode_us: own.device.head_us, prefill_us: 0.0 };
                let alone = own.device.layer_times.get(index).unwrap_or(&head);
                let part = |repeated: f64| repeated + (1.0 - repeated) * share;
                let decode_us = alone.decode_us * part(REPEATED_IN_DECODE) * slowdown.decode;
                let prefill_us = alone.prefill_us * part(REPEATED_IN_PREFILL) * slowdown.prefill;
                slowest.decode_us = slowest.decode_us.max(decode_us);
                slowest.prefill_us = slowest.prefill_us.max(prefill_us);
            }
            gather_us.push(latency_us + sending_us);
            layers.push(LayerTime {
                decode_us: slowest.decode_us * waiting + latency_us + sending_us,
                prefill_us: slowest.prefill_us * waiting + sending_us,
            });
        }
        let head_us = layers.pop()?.decode_us;
        Some(Self { layers, head_us, gather_us })
    }

    /// Returns the time of one token through the whole model.
    pub fn token_us(&self) -> f64 {
        self.layers.iter().map(|time| time.decode_us).sum::<f64>() + self.head_us
    }
}

impl<'a> LayerShape<'a> {
    fn new(split: &'a LayerSplit, ranks: &[Rank], link: GatherLink) -> Self {
        let peers = ranks.len() - 1;
        let latency_us = link.one_way_us
            + link.jitter_us * deviations_of_slowest(ranks.len()) / 2.0
            + EXCHANGE_US * peers as f64;
        // A node's interface carries all that it sends, and at the same time all that it receives.
        let busiest_bytes = |gather: &GatherSize| {
            let each =
                ranks.iter().map(|rank| gather.sent_bytes(rank).max(gather.received_bytes(rank)));
            each.max().unwrap_or(0) as f64
        };
        Self {
            split,
            time_shares: ranks.iter().map(|rank| split.time_share(rank)).collect(),
            latency_us: latency_us * split.gathers.len() as f64,
            sending_us: link.sending_us(split.gathers.iter().map(busiest_bytes).sum()),
        }
    }
}

/// How much longer a rank takes beside the other ranks on its computer than it does alone.
struct Slowdown {
    decode: f64,
    prefill: f64,
}

impl Slowdown {
    fn new(&Crowd { own_threads, threads, cores }: &Crowd) -> Self {
        let rate_per_thread = |threads: f64| {
            let reading = threads.min(THREADS_THAT_FILL_A_BUS);
            reading / (1.0 + BUS_CONTENTION * (reading - 1.0)) / threads
        };
        let turns = (threads / cores).max(1.0);
        let bus = rate_per_thread(own_threads) / rate_per_thread(threads);
        Self { decode: bus.max(turns), prefill: turns }
    }
}

/// Returns about how many standard deviations the slowest of `count` times lies above their mean.
fn deviations_of_slowest(count: usize) -> f64 {
    (count as f64).ln().sqrt()
}
