//! A linear program that shares a stage's experts out so that its group's members finish together.
//!
//! With an unknown for each expert, no solver finishes in a second. So the experts are sorted into a
//! few buckets by popularity, and each member gets a share of each bucket in memory and on disk.

use std::collections::BTreeMap;

use good_lp::{
    Expression, ProblemVariables, Solution, SolverModel, Variable, constraint, microlp, variable,
};

use super::{
    catalog::{Expert, selections},
    timing::{MemberLoad, MemberTimes},
};

const BUCKETS: usize = 8;

/// Misses come in bursts that no balance of means hides, so their time also counts by itself.
const MISS_WEIGHT: f64 = 0.3;

/// This small price on a worker's memory breaks ties: of equally fast answers, the one wins in which
/// workers own the fewest experts, and so the hottest.
const WORKER_MEMORY_MS: f64 = 1e-3;

/// The experts of one stage, and the devices that may compute them.
pub struct ExpertGroup {
    /// The stage's experts, the hottest first.
    pub experts: Vec<Expert>,
    /// How many of the stage's layers have experts.
    pub expert_layers: usize,
    /// The stage's own device is the first.
    pub members: Vec<MemberTimes>,
}

/// The fractions of one bucket that one member owns.
#[derive(Clone, Copy)]
pub struct Share<T = f64> {
    pub in_memory: T,
    pub on_disk: T,
}

/// The shares of one group, by bucket and then by member.
pub type GroupShares<T = f64> = Vec<Vec<Share<T>>>;

/// The memory that each member of any group has for experts, by device.
pub type CacheSizes = BTreeMap<usize, u64>;

impl ExpertGroup {
    pub fn buckets(&self) -> impl Iterator<Item = &[Expert]> {
        self.experts.chunks(self.experts.len().div_ceil(BUCKETS).max(1))
    }

    pub fn has_member(&self, device: usize) -> bool {
        self.members.iter().any(|member| member.device == device)
    }

    /// Returns the work that the group's shares give one of its members.
    pub fn load(&self, shares: &GroupShares, member: usize) -> MemberLoad {
        let mut load = MemberLoad::default();
        let all_selections = selections(&self.experts);
        for (bucket, shares) in self.buckets().zip(shares) {
            let Share { in_memory, on_disk } = shares[member];
            let bucket_share = selections(bucket) / all_selections;
            load.computed += (in_memory + on_disk) * bucket_share;
            load.missed += on_disk * bucket_share;
            load.on_disk += on_disk * bucket.len() as f64 / self.experts.len() as f64;
        }
        load
    }
}

/// Returns each group's shares. The groups are solved together, since they may share members.
pub fn solve(groups: &[ExpertGroup], cache_sizes: &CacheSizes) -> Option<Vec<GroupShares>> {
    let mut unknowns = ProblemVariables::new();
    let mut constraints = Vec::new();
    let mut objective = Expression::default();
    let mut cache_fill = BTreeMap::<usize, Expression>::new();
    let mut all_shares = Vec::new();
    for group in groups {
        let mut unknown = || unknowns.add(variable().min(0));
        let slowest_ms = unknown();
        let mut share = |_| Share { in_memory: unknown(), on_disk: unknown() };
        let shares: GroupShares<Variable> =
            group.buckets().map(|_| group.members.iter().map(&mut share).collect()).collect();
        for shares in &shares {
            let whole: Expression = shares.iter().map(|own| own.in_memory + own.on_disk).sum();
            constraints.push(constraint!(whole == 1));
        }
        for (member, times) in group.members.iter().enumerate() {
            let mut time_ms = Expression::from(group.expert_layers as f64 * times.call_us / 1e3);
            for (bucket, shares) in group.buckets().zip(&shares) {
                let Share { in_memory, on_disk } = shares[member];
                let count = selections(bucket);
                let hit_ms = count * times.when_sharing(times.lone_us) / 1e3;
                time_ms += (in_memory + on_disk) * hit_ms;
                match times.miss_us {
                    Some(miss_us) => {
                        let miss_ms = on_disk * (count * miss_us / 1e3);
                        time_ms += miss_ms.clone();
                        objective += miss_ms * MISS_WEIGHT;
                    }
                    None => constraints.push(constraint!(on_disk <= 0)),
                }
                let bytes: f64 = bucket.iter().map(|expert| expert.bytes as f64).sum();
                let fill = in_memory * (bytes / cache_sizes[&times.device].max(1) as f64);
                if member > 0 {
                    objective += fill.clone() * WORKER_MEMORY_MS;
                }
                *cache_fill.entry(times.device).or_default() += fill;
            }
            constraints.push(constraint!(time_ms <= slowest_ms));
        }
        objective += slowest_ms;
        all_shares.push(shares);
    }
    constraints.extend(cache_fill.into_values().map(|fill| constraint!(fill <= 1)));

    let solution =
        unknowns.minimise(objective).using(microlp).with_all(constraints).solve().ok()?;
    let value = |unknown| solution.value(unknown).clamp(0.0, 1.0);
    let solved_share = |share: &Share<Variable>| Share {
        in_memory: value(share.in_memory),
        on_disk: value(share.on_disk),
    };
    let solved_bucket = |shares: &Vec<_>| shares.iter().map(solved_share).collect();
    Some(all_shares.iter().map(|group| group.iter().map(solved_bucket).collect()).collect())
}
