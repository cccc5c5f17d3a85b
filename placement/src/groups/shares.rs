//! Chooses a group's shares: they follow the ranks' speeds, as far as each rank's memory allows.

use std::ops::Range;

use covey_model::Shares;

use super::{device::rank_memory, participant::Participant, timing::GroupTimes};
use crate::{
    cluster::Cluster,
    cost::NOTABLE_SPEED_RATIO,
    problem::{Problem, RankMemory},
};

/// The mean rank's share is this many units, so that shares are exact to about a hundredth.
const UNITS_PER_RANK: f64 = 100.0;

/// The shares of overfilled ranks are lowered at most this many times.
const MAX_FITTING_ROUNDS: usize = 16;

/// Each round takes at least this part off an overfilled rank's share. Cuts are rounded to whole
/// heads, so a smaller step would often change nothing.
const MIN_STEP: f64 = 0.015;

/// What a group must have the memory for.
pub struct Demand<'a> {
    /// The problem that has the sizes of the cache, and says whether the MTP head is held.
    pub problem: &'a Problem,
    pub layers: Range<usize>,
    /// The part of those layers that the group must hold, from 0 to 1.
    pub part: f64,
}

impl Demand<'_> {
    /// Returns the least that the ranks take together, which is what one of them would take alone.
    pub fn min_bytes(&self, participant: &Participant) -> f64 {
        let footprint = &participant.device.footprint;
        let bytes = |layers| footprint.stage_bytes(layers, self.problem.has_mtp_head, None) as f64;
        let kv_bytes = self.problem.kv_bytes(self.layers.clone()) as f64;
        self.part * (bytes(self.layers.clone()) - bytes(0..0) + kv_bytes)
    }

    /// Returns the part of its room that a rank would fill.
    fn fullness(&self, rank: &RankMemory) -> f64 {
        let held_bytes = self.problem.rank_held_bytes(rank, self.layers.clone()) as f64;
        self.part * held_bytes / self.problem.rank_room(rank).max(1.0)
    }
}

/// Returns the shares under which the ranks take equally long. Ranks of about the same speed get the
/// same share, and so do all if the rounded cuts then make the group no slower.
pub fn shares_by_speed(cluster: &Cluster, participants: &[Participant]) -> Vec<u32> {
    let speeds: Vec<_> = participants.iter().map(|own| own.chat_us().recip()).collect();
    let mut order: Vec<_> = (0..speeds.len()).collect();
    order.sort_by(|&a, &b| speeds[b].total_cmp(&speeds[a]));
    let mut weights = speeds.clone();
    let mut rest = &order[..];
    while let Some(&fastest) = rest.first() {
        let is_alike = |&rank: &usize| speeds[rank] * NOTABLE_SPEED_RATIO >= speeds[fastest];
        let (alike, slower) = rest.split_at(rest.partition_point(is_alike).max(1));
        let mean = alike.iter().map(|&rank| speeds[rank]).sum::<f64>() / alike.len() as f64;
        for &rank in alike {
            weights[rank] = mean;
        }
        rest = slower;
    }

    let token_us = |shares: &[u32]| {
        let times = GroupTimes::new(cluster, participants, &Shares::new(shares.to_vec()).ok()?);
        times.map(|times| times.token_us())
    };
    let by_speed = whole_numbers(&weights);
    let equal = vec![1; participants.len()];
    if by_speed != equal && token_us(&by_speed) < token_us(&equal) { by_speed } else { equal }
}

/// Returns the shares under which the ranks hold the most.
pub fn shares_by_memory(participants: &[Participant]) -> Vec<u32> {
    whole_numbers(&participants.iter().map(|own| own.room_bytes().max(1.0)).collect::<Vec<_>>())
}

/// Returns the shares closest to [`shares_by_speed`] under which no rank is overfilled, if it finds any.
pub fn fitting_shares(
    cluster: &Cluster,
    participants: &[Participant],
    demand: &Demand,
) -> Option<Vec<u32>> {
    let room_bytes: f64 = participants.iter().map(Participant::room_bytes).sum();
    if room_bytes < demand.min_bytes(participants.first()?) {
        return None;
    }
    let fullness_under = |shares: &[u32]| {
        let ranks = rank_memory(participants, &Shares::new(shares.to_vec()).ok()?)?;
        Some(ranks.iter().map(|rank| demand.fullness(rank)).collect::<Vec<_>>())
    };
    let fits = |fullness: &[f64]| fullness.iter().all(|&fullness| fullness <= 1.0);

    let mut shares = shares_by_speed(cluster, participants);
    let mut weights: Vec<_> = shares.iter().copied().map(f64::from).collect();
    let mut is_full = vec![false; weights.len()];
    for _ in 0..MAX_FITTING_ROUNDS {
        let fullness = fullness_under(&shares)?;
        if fits(&fullness) {
            return Some(shares);
        }
        let mut freed = 0.0;
        for (rank, fullness) in fullness.into_iter().enumerate().filter(|&(_, own)| own > 1.0) {
            let kept = weights[rank] * fullness.recip().min(1.0 - MIN_STEP);
            freed += weights[rank] - kept;
            weights[rank] = kept;
            is_full[rank] = true;
        }
        // The ranks that have never been full take what is freed, in the ratio of their speeds.
        let open = (0..weights.len()).filter(|&rank| !is_full[rank]);
        let open_weight: f64 = open.clone().map(|rank| weights[rank]).sum();
        for rank in open {
            weights[rank] *= 1.0 + freed / open_weight;
        }
        shares = whole_numbers(&weights);
    }
    let by_memory = shares_by_memory(participants);
    fits(&fullness_under(&by_memory)?).then_some(by_memory)
}

/// Returns small positive integers in about the ratio of some positive weights.
fn whole_numbers(weights: &[f64]) -> Vec<u32> {
    let unit = weights.iter().sum::<f64>() / (UNITS_PER_RANK * weights.len() as f64);
    let rounded: Vec<_> =
        weights.iter().map(|weight| ((weight / unit).round() as u32).max(1)).collect();
    let divisor = rounded.iter().copied().fold(0, greatest_common_divisor);
    rounded.iter().map(|share| share / divisor).collect()
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
