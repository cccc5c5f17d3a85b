//! Gives each member of an expert group its share of each popularity bucket, in memory and on disk, so that
//! the members finish together. With an unknown for each expert, no solver finishes in a second.

use std::collections::BTreeMap;

use good_lp::{Expression, ProblemVariables, Solution, SolverModel, constraint, microlp, variable};

use super::{
    Expert,
    times::{Duty, Rates},
};

const BUCKETS: usize = 8;

/// Misses come in bursts that no balance of means hides, so their time also counts by itself.
const MISS_WEIGHT: f64 = 0.3;

/// Of equally fast answers, the one in which workers own the fewest experts, and so the hottest.
const WORKER_ROOM_MS: f64 = 1e-3;

/// One stage's part of the program.
pub(super) struct Team {
    /// Hottest first.
    pub experts: Vec<Expert>,
    /// Those that have experts.
    pub layers: usize,
    pub expert_group: Vec<Rates>,
}

/// One member's part of one bucket.
#[derive(Clone, Copy)]
pub(super) struct Share<T = f64> {
    pub in_memory: T,
    pub on_disk: T,
}

impl Team {
    pub fn buckets(&self) -> impl Iterator<Item = &[Expert]> {
        self.experts.chunks(self.experts.len().div_ceil(BUCKETS).max(1))
    }

    /// What a member does, given the team's shares by bucket and member.
    pub fn duty(&self, shares: &[Vec<Share>], member: usize) -> Duty {
        let mut duty = Duty::default();
        let all = selections(&self.experts);
        for (bucket, shares) in self.buckets().zip(shares) {
            let Share { in_memory, on_disk } = shares[member];
            let part = selections(bucket) / all;
            duty.computed += (in_memory + on_disk) * part;
            duty.missed += on_disk * part;
            duty.on_disk += on_disk * bucket.len() as f64 / self.experts.len() as f64;
        }
        duty
    }
}

pub(super) fn selections(experts: &[Expert]) -> f64 {
    experts.iter().map(|expert| expert.selections).sum()
}

/// The shares by team, bucket and member. `rooms` has each node's bytes for experts.
pub(super) fn solve(teams: &[Team], rooms: &BTreeMap<usize, u64>) -> Option<Vec<Vec<Vec<Share>>>> {
    let mut unknowns = ProblemVariables::new();
    let mut constraints = Vec::new();
    let (mut objective, mut held) = (Expression::default(), BTreeMap::<_, Expression>::new());
    let mut all_shares = Vec::new();
    for team in teams {
        let mut unknown = || unknowns.add(variable().min(0));
        let slowest_ms = unknown();
        let mut share = |_| Share { in_memory: unknown(), on_disk: unknown() };
        let shares: Vec<Vec<_>> =
            team.buckets().map(|_| team.expert_group.iter().map(&mut share).collect()).collect();
        for shares in &shares {
            let whole: Expression = shares.iter().map(|it| it.in_memory + it.on_disk).sum();
            constraints.push(constraint!(whole == 1));
        }
        for (member, rates) in team.expert_group.iter().enumerate() {
            let mut time_ms = Expression::from(team.layers as f64 * rates.call_us / 1e3);
            for (bucket, shares) in team.buckets().zip(&shares) {
                let Share { in_memory, on_disk } = shares[member];
                let count = selections(bucket);
                let miss_ms = on_disk * (count * rates.miss_us / 1e3);
                let hit_ms = count * rates.counted(rates.lone_us) / 1e3;
                time_ms += (in_memory + on_disk) * hit_ms + miss_ms.clone();
                constraints.extend(rates.is_gpu.then(|| constraint!(on_disk <= 0)));
                objective += miss_ms * MISS_WEIGHT;
                let bytes: f64 = bucket.iter().map(|expert| expert.bytes as f64).sum();
                let share_of_room = in_memory * (bytes / rooms[&rates.node].max(1) as f64);
                objective += share_of_room.clone() * if member > 0 { WORKER_ROOM_MS } else { 0.0 };
                *held.entry(rates.node).or_default() += share_of_room;
            }
            constraints.push(constraint!(time_ms <= slowest_ms));
        }
        objective += slowest_ms;
        all_shares.push(shares);
    }
    constraints.extend(held.into_values().map(|share_of_room| constraint!(share_of_room <= 1)));

    let solution =
        unknowns.minimise(objective).using(microlp).with_all(constraints).solve().ok()?;
    let value = |unknown| solution.value(unknown).clamp(0.0, 1.0);
    let solved =
        |it: &Share<_>| Share { in_memory: value(it.in_memory), on_disk: value(it.on_disk) };
    let bucket = |shares: &Vec<_>| shares.iter().map(solved).collect();
    Some(all_shares.iter().map(|team| team.iter().map(bucket).collect()).collect())
}
