//! Gathers the trunks and expert groups that are worth trying, and keeps the cheapest plan.

use std::collections::BTreeMap;

use super::{
    catalog::{Experts, with_expert_cache},
    rounding::{add_copies, assign_owners, copied_share},
    shares::{CacheSizes, ExpertGroup, solve},
    timing::{LoadedGroup, Member, MemberTimes},
};
use crate::{
    cost::{Cost, ExpertCost},
    memory::Shortfall,
    pipeline::{pack, pack_along, place, ring},
    plan::{ExpertGroupMember, ExpertShare},
    problem::{Problem, Stage, ring_of},
};

/// This many of the fastest nodes are tried as the only stage.
const LONE_TRUNKS: usize = 3;

/// The share of the experts that a ring has room for is found to within a thousandth.
const BISECTIONS: usize = 10;

/// One chunk of a prefill holds this many tokens when experts are held apart.
const CHUNK_TOKENS: u32 = 256;

/// Which nodes become expert workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerPolicy {
    /// None does, so each stage's node holds its own experts.
    None,
    /// Those do that have no stage and make the plan cheaper.
    WhereCheaper,
    /// All do that have the memory, other stages' nodes included.
    All,
}

/// What is fixed about a plan that holds experts apart.
#[derive(Clone, Copy, Debug)]
pub struct ExpertConstraints<'a> {
    pub workers: WorkerPolicy,
    /// The stages, unless the search chooses them.
    pub stages: Option<&'a [Stage]>,
}

/// A plan that holds experts apart, and fits.
#[derive(Clone, Debug)]
pub struct ExpertPlacement {
    /// The trunk's problem, with the times that the stages take with their expert groups.
    pub problem: Problem,
    pub stages: Vec<Stage>,
    /// The expert group of each stage. The stage's own device is its first member.
    pub groups: Vec<Vec<ExpertGroupMember<usize>>>,
    /// The experts of each device that is in any group.
    pub shares: Vec<ExpertShare<usize>>,
    /// It can be compared with the cost of a plan that keeps experts in their layers.
    pub cost: Cost,
}

impl ExpertPlacement {
    /// Says whether any stage calls another device.
    pub fn has_workers(&self) -> bool {
        self.groups.iter().any(|group| group.len() > 1)
    }

    /// Returns what the plan takes of each device's budget.
    pub fn used_bytes(&self) -> Vec<u64> {
        let mut problem = self.problem.clone();
        for share in &self.shares {
            problem.devices[share.device].expert_cache_bytes = Some(share.cache_bytes);
        }
        let work = with_workers(&self.stages, self.shares.iter().map(|share| share.device));
        problem.all_devices().map(|budget| problem.used_bytes(budget, &work)).collect()
    }
}

/// Returns the cheapest plan found. `resident` is the best pipeline that keeps all experts in their
/// layers, if any fits. A shortfall is that of the trunk.
pub fn place_experts(
    problem: &Problem,
    experts: &Experts,
    constraints: ExpertConstraints<'_>,
    resident: Option<&[Stage]>,
) -> Result<ExpertPlacement, Shortfall> {
    let search = Search {
        problem,
        experts,
        trunk: experts.trunk(problem),
        bare_trunk: with_expert_cache(problem, 0),
        workers: constraints.workers,
    };
    let fitting = match constraints.stages {
        Some(stages) => search.trunk.check_memory(stages.to_vec())?,
        None => pack(&search.trunk)?,
    };
    let mut trunks =
        if constraints.stages.is_some() { Vec::new() } else { search.trunks(resident) };
    if trunks.is_empty() {
        trunks.push(fitting.clone());
    }
    let placements = trunks.iter().filter_map(|stages| search.with_best_workers(stages));
    let best = placements.reduce(|best, next| if next.cost < best.cost { next } else { best });
    // The linear program has an answer unless a host device that runs no stage lacks the room to
    // hold experts, or the figures are beyond what floats can tell apart.
    best.ok_or_else(|| {
        let work = with_workers(&fitting, problem.hosts(ring_of(&fitting)));
        let bytes = search.trunk.check_memory(work).map_or_else(|short| short.bytes, |_| 0);
        Shortfall { bytes, closest: fitting }
    })
}

/// Adds to some stages one with no layers for each of `workers` that has none, so that the workers'
/// memory is counted.
fn with_workers(stages: &[Stage], workers: impl IntoIterator<Item = usize>) -> Vec<Stage> {
    let mut work = stages.to_vec();
    for device in workers {
        if work.iter().all(|stage| stage.device != device) {
            work.push(Stage { device, layers: 0..0 });
        }
    }
    work
}

struct Search<'a> {
    problem: &'a Problem,
    experts: &'a Experts,
    /// The trunk, with the least memory for experts on each device.
    trunk: Problem,
    /// The trunk, with no memory for experts.
    bare_trunk: Problem,
    workers: WorkerPolicy,
}

impl Search<'_> {
    /// Returns the cuts of the trunk that are worth trying. They all fit.
    fn trunks(&self, resident: Option<&[Stage]>) -> Vec<Vec<Stage>> {
        let trunk = &self.trunk;
        // The speed of a device with an expert store depends on the room that its stage leaves for
        // experts, so cuts between such devices go by memory. The others' cuts go by speed.
        let (roomiest, storeless): (Vec<_>, Vec<_>) = ring::roomiest_first(trunk)
            .into_iter()
            .partition(|&device| trunk.can_serve_experts(device));
        let by_speed = if storeless.is_empty() { None } else { place(trunk).ok() };
        if self.problem.must_spread {
            return self.roomiest_cut(&roomiest).into_iter().chain(by_speed).collect();
        }
        let fastest = ring::fastest_first(trunk).into_iter();
        let fastest = fastest.filter(|&device| trunk.can_serve_experts(device)).take(LONE_TRUNKS);
        let lone = fastest.chain(roomiest.first().copied());
        let mut trunks: Vec<_> = lone.filter_map(|device| self.roomiest_cut(&[device])).collect();
        let longer = (2..=roomiest.len()).filter_map(|count| self.roomiest_cut(&roomiest[..count]));
        match (self.workers, resident) {
            (WorkerPolicy::All, _) if trunks.is_empty() => trunks.extend(longer.take(1)),
            (WorkerPolicy::All, _) => {}
            (_, Some(stages)) => trunks.extend(trunk.check_memory(stages.to_vec())),
            (_, None) => trunks.extend(longer),
        }
        trunks.extend(storeless.iter().filter_map(|&device| self.roomiest_cut(&[device])));
        trunks.extend(by_speed);
        trunks.sort_by_key(|stages| ring_of(stages));
        trunks.dedup();
        trunks
    }

    /// Returns the cut along `order` that leaves each stage room for the largest share of its experts.
    fn roomiest_cut(&self, order: &[usize]) -> Option<Vec<Stage>> {
        if order.is_empty() {
            return None;
        }
        let mut best = pack_along(&self.trunk, order).ok()?;
        if order.len() == 1 {
            return Some(best);
        }
        let mut fitting_share = 0.0;
        let mut excessive_share = 1.0;
        for _ in 0..BISECTIONS {
            let share = f64::midpoint(fitting_share, excessive_share);
            match pack_along(&self.experts.trunk_with_share(self.problem, share), order) {
                Ok(stages) => {
                    best = stages;
                    fitting_share = share;
                }
                Err(_) => excessive_share = share,
            }
        }
        Some(best)
    }

    /// Adds the nearest nodes as workers, for as long as the policy and the cost allow.
    fn with_best_workers(&self, stages: &[Stage]) -> Option<ExpertPlacement> {
        let problem = self.problem;
        let ring = ring_of(stages);
        let mut idle = ring::outside(&ring, problem.devices.len());
        idle.retain(|&device| {
            problem.can_serve_experts(device)
                && self.trunk.room_beside(device, stages) >= 0.0
                && (self.workers == WorkerPolicy::All || !problem.shares_node(device, &ring))
        });
        let distance_us = |device: usize| {
            let each = stages.iter().map(|stage| self.member_times(stage, device));
            each.map(|times| times.call_us + times.lone_us).sum::<f64>()
        };
        idle.sort_by(|&a, &b| distance_us(a).total_cmp(&distance_us(b)));
        match self.workers {
            WorkerPolicy::None => self.place(stages, &[]),
            WorkerPolicy::All => self.place(stages, &[ring, idle].concat()),
            WorkerPolicy::WhereCheaper => {
                let mut best = self.place(stages, &[])?;
                for count in 1..=idle.len() {
                    match self.place(stages, &idle[..count]) {
                        Some(next) if next.cost < best.cost => best = next,
                        _ => break,
                    }
                }
                Some(best)
            }
        }
    }

    /// Shares the experts of these stages out between their own nodes and these workers.
    fn place(&self, stages: &[Stage], workers: &[usize]) -> Option<ExpertPlacement> {
        let groups: Vec<_> = stages.iter().map(|stage| self.group(stage, workers)).collect();
        let rounding_bytes =
            self.experts.largest_expert_bytes().saturating_mul(groups.len() as u64);
        let cache_sizes = self.cache_sizes(stages, &groups, rounding_bytes)?;
        let mut safe_sizes = cache_sizes.clone();
        for bytes in safe_sizes.values_mut() {
            *bytes = bytes.saturating_sub(rounding_bytes);
        }
        let bucket_shares = solve(&groups, &safe_sizes)?;
        let mut sets = assign_owners(&groups, &bucket_shares);
        add_copies(&mut sets, &groups, &cache_sizes, self.workers == WorkerPolicy::All);

        let mut timed = self.trunk.clone();
        let mut dispatch_times = Vec::new();
        for ((stage, group), shares) in stages.iter().zip(&groups).zip(&bucket_shares) {
            let member = |(index, &times)| Member { times, load: group.load(shares, index) };
            let members: Vec<_> = group.members.iter().enumerate().map(member).collect();
            dispatch_times.push(members.iter().map(|member| member.dispatch_times()).collect());
            let group = LoadedGroup { members, copied_share: copied_share(group, &sets) };
            self.retime(&mut timed, stage, &group);
        }
        let mut shares = Vec::new();
        for (device, set) in sets {
            let cache_bytes = set.bytes.min(cache_sizes[&device]);
            let experts = Vec::from_iter(set.numbers);
            shares.push(ExpertShare { device, experts, bytes: set.bytes, cache_bytes });
        }
        let cached_bytes = shares.iter().map(|share| share.cache_bytes as f64).sum();
        let ring = ring_of(stages);
        let workers = shares.iter().filter(|share| !ring.contains(&share.device)).count();
        let expert_cost = ExpertCost { workers, cached_bytes };
        let cost = timed.cost_with_experts(stages, expert_cost, self.problem.margin_us());
        let stages = stages.to_vec();
        Some(ExpertPlacement { problem: timed, stages, groups: dispatch_times, shares, cost })
    }

    /// Gives a stage's layers the times that they take with its expert group.
    fn retime(&self, timed: &mut Problem, stage: &Stage, group: &LoadedGroup) {
        let chunk_tokens = f64::from(self.problem.workload.prompt_tokens.clamp(1, CHUNK_TOKENS));
        let costs = &mut timed.devices[stage.device];
        for index in stage.layers.clone() {
            let layer = &self.experts.layers[index];
            if !layer.is_dense() {
                let time = &mut costs.layer_times[index];
                *time = group.layer_time(layer, *time, chunk_tokens);
                time.decode_us += costs.readback_us;
            }
        }
    }

    /// Returns each member's memory for experts, or `None` if the members do not all fit.
    fn cache_sizes(
        &self,
        stages: &[Stage],
        groups: &[ExpertGroup],
        rounding_bytes: u64,
    ) -> Option<CacheSizes> {
        let problem = &self.bare_trunk;
        let is_member = |device: usize| groups.iter().any(|group| group.has_member(device));
        let work = with_workers(stages, problem.all_devices().filter(|&device| is_member(device)));
        let mut left = BTreeMap::new();
        for budget in problem.budgets(&work) {
            let used_bytes = problem.used_bytes(budget, &work);
            left.insert(budget, problem.devices[budget].free_bytes.checked_sub(used_bytes)?);
        }
        // A member needs the least cache, whatever the other devices of its node take.
        let spare_in = |left: &BTreeMap<usize, u64>, budget: usize| {
            let needed_bytes = if is_member(budget) { self.experts.min_cache_bytes() } else { 0 };
            left[&budget].checked_sub(needed_bytes)
        };
        for stage in stages.iter().filter(|stage| !problem.is_host(stage.device)) {
            let device = stage.device;
            let pool = problem.devices[device].pool;
            spare_in(&left, problem.host(device))?;
            let can_run_experts = self.problem.can_run(device, stage.layers.clone());
            let mut own_bytes = if can_run_experts { left[&device] } else { 0 };
            if pool != device {
                // If the experts do not all fit, the pool's first device keeps half of the memory,
                // since it is the one that can use the disk.
                let spare_bytes = spare_in(&left, pool)?;
                let layers = self.experts.layers[stage.layers.clone()].iter();
                let all_bytes = layers
                    .map(|layer| layer.total_bytes())
                    .fold(rounding_bytes, u64::saturating_add);
                let offered_bytes =
                    if all_bytes <= spare_bytes { all_bytes } else { spare_bytes / 2 };
                own_bytes = own_bytes.min(offered_bytes);
                left.insert(pool, left[&pool] - own_bytes);
            }
            left.insert(device, own_bytes);
        }
        left.retain(|&device, _| is_member(device));
        Some(left)
    }

    fn group(&self, stage: &Stage, workers: &[usize]) -> ExpertGroup {
        let layers = &self.experts.layers[stage.layers.clone()];
        let expert_layers = layers.iter().filter(|layer| !layer.is_dense()).count();
        let mut devices = vec![stage.device];
        if expert_layers > 0 {
            for &device in [self.problem.host(stage.device)].iter().chain(workers) {
                if self.problem.can_serve_experts(device) && !devices.contains(&device) {
                    devices.push(device);
                }
            }
        }
        ExpertGroup {
            experts: self.experts.hottest_first(stage.layers.clone()),
            expert_layers,
            members: devices.into_iter().map(|device| self.member_times(stage, device)).collect(),
        }
    }

    fn member_times(&self, stage: &Stage, device: usize) -> MemberTimes {
        MemberTimes::new(self.problem, self.experts, stage, device)
    }
}
