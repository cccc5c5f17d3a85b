//! Gathers the trunks and expert groups worth trying, and keeps the best.

use std::collections::BTreeMap;

use super::{
    ExpertPlacement, Experts, Holding, Wish, Workers,
    dealing::{copied_share, deal},
    shares::{Team, solve},
    times::{Rates, layer_time},
};
use crate::{
    Problem, Shortfall, Stage, cost::Tariff, pack, pack_along, place, problem::ring_of, ring,
};

/// How many of the fastest nodes are tried as the only stage.
const LONE_TRUNKS: usize = 3;

/// The share of experts that a ring has room for is found to within a thousandth.
const BISECTIONS: usize = 10;

/// The prompt that one chunk holds when experts are held apart.
const CHUNK_TOKENS: u32 = 256;

/// The cheapest plan found. `resident` is the best plan that keeps all experts in their layers, if
/// any fits. A shortfall is that of the trunk.
pub fn place_experts(
    problem: &Problem,
    experts: &Experts,
    wish: Wish<'_>,
    resident: Option<&[Stage]>,
) -> Result<ExpertPlacement, Shortfall> {
    let search = Search { problem, experts, trunk: experts.trunk(problem), workers: wish.workers };
    let fitting = match wish.stages {
        Some(stages) => search.trunk.check_memory(stages.to_vec())?,
        None => pack(&search.trunk)?,
    };
    let mut trunks = if wish.stages.is_some() { Vec::new() } else { search.trunks(resident) };
    if trunks.is_empty() {
        trunks.push(fitting.clone());
    }
    let placements = trunks.iter().filter_map(|stages| search.with_best_expert_groups(stages));
    let best = placements.min_by(|a, b| a.cost_us.total_cmp(&b.cost_us));
    // The program always has an answer, unless a GPU's host has no room for experts, or the figures
    // are beyond what floats can tell apart.
    best.ok_or_else(|| {
        let hosts = problem.machines(ring_of(&fitting)).into_iter();
        let lacking = hosts.filter(|host| fitting.iter().all(|it| it.node != *host)).map(|host| {
            let node = &search.trunk.nodes[host];
            let drawn = search.trunk.drawn_bytes(host, &fitting);
            drawn.saturating_add(node.overhead_bytes).saturating_sub(node.free_bytes)
        });
        Shortfall { bytes: lacking.fold(0, u64::saturating_add), closest: fitting }
    })
}

struct Search<'a> {
    problem: &'a Problem,
    experts: &'a Experts,
    trunk: Problem,
    workers: Workers,
}

impl Search<'_> {
    /// Cuts of the trunk that fit.
    fn trunks(&self, resident: Option<&[Stage]>) -> Vec<Vec<Stage>> {
        let is_cpu = |node: &usize| !self.problem.is_gpu(*node);
        let gpus: Vec<_> = (0..self.trunk.nodes.len()).filter(|node| !is_cpu(node)).collect();
        let with_gpus = (!gpus.is_empty()).then(|| place(&self.trunk).ok()).flatten();
        let with_gpus = with_gpus.map(|placed| placed.stages);
        let roomiest: Vec<_> =
            ring::roomiest_first(&self.trunk).into_iter().filter(is_cpu).collect();
        if self.problem.spread {
            return self.roomiest_cut(&roomiest).into_iter().chain(with_gpus).collect();
        }
        let fastest = ring::fastest_first(&self.trunk).into_iter().filter(is_cpu).take(LONE_TRUNKS);
        let lone = fastest.chain([roomiest[0]]);
        let mut trunks: Vec<_> = lone.filter_map(|node| self.roomiest_cut(&[node])).collect();
        let longer = (2..=roomiest.len()).filter_map(|count| self.roomiest_cut(&roomiest[..count]));
        match (self.workers, resident) {
            (Workers::All, _) => trunks.extend(longer.take(usize::from(trunks.is_empty()))),
            (_, Some(stages)) => trunks.extend(self.trunk.check_memory(stages.to_vec())),
            (_, None) => trunks.extend(longer),
        }
        trunks.extend(gpus.iter().filter_map(|&gpu| self.roomiest_cut(&[gpu])).chain(with_gpus));
        trunks.sort_by_key(|stages| ring_of(stages));
        trunks.dedup();
        trunks
    }

    /// The cut along `order` that leaves each stage room for the largest share of its experts.
    fn roomiest_cut(&self, order: &[usize]) -> Option<Vec<Stage>> {
        let mut best = pack_along(&self.trunk, order).ok()?;
        let mut shares = 0.0..1.0;
        for _ in 0..if order.len() > 1 { BISECTIONS } else { 0 } {
            let share = f64::midpoint(shares.start, shares.end);
            match pack_along(&self.experts.keeping(self.problem, share), order) {
                Ok(stages) => (best, shares.start) = (stages, share),
                Err(_) => shares.end = share,
            }
        }
        Some(best)
    }

    /// Adds the nearest nodes as workers, for as long as each makes the plan cheaper.
    fn with_best_expert_groups(&self, stages: &[Stage]) -> Option<ExpertPlacement> {
        let ring = ring_of(stages);
        let count = self.problem.nodes.len();
        let mut idle = ring::outside(&ring, count);
        let own_room = |node: usize| self.trunk.room_after(node, stages);
        idle.retain(|&node| !self.problem.is_gpu(node) && own_room(node) >= 0.0);
        let hosts = self.problem.machines(ring.iter().copied());
        idle.retain(|node| self.workers == Workers::All || !hosts.contains(node));
        let distance_us = |node: usize| {
            let rates = stages.iter().map(|it| Rates::new(self.problem, self.experts, it, node));
            rates.map(|rates| rates.call_us + rates.lone_us).sum::<f64>()
        };
        idle.sort_by(|&a, &b| distance_us(a).total_cmp(&distance_us(b)));
        match self.workers {
            Workers::None => self.with_workers(stages, &[]),
            Workers::All => self.with_workers(stages, &[ring, idle].concat()),
            Workers::Helpful => {
                let mut best = self.with_workers(stages, &[])?;
                for count in 1..=idle.len() {
                    match self.with_workers(stages, &idle[..count]) {
                        Some(next) if next.cost_us < best.cost_us => best = next,
                        _ => break,
                    }
                }
                Some(best)
            }
        }
    }

    fn with_workers(&self, stages: &[Stage], workers: &[usize]) -> Option<ExpertPlacement> {
        let teams: Vec<_> = stages.iter().map(|stage| self.team(stage, workers)).collect();
        // What a node takes without its memory for experts.
        let base_bytes = |node: usize| {
            let own = stages.iter().find(|stage| stage.node == node);
            let overhead_bytes = self.trunk.nodes[node].overhead_bytes;
            own.map_or(overhead_bytes, |stage| self.trunk.stage_bytes(stage))
                - self.experts.least_cache_bytes()
        };
        let room = |node: usize| {
            Some((node, self.trunk.nodes[node].free_bytes.checked_sub(base_bytes(node))?))
        };
        let members = teams.iter().flat_map(|team| &team.expert_group);
        let mut rooms = members.map(|member| room(member.node)).collect::<Option<_>>()?;
        let rounding_bytes = self.experts.largest_bytes().saturating_mul(teams.len() as u64);
        for stage in stages {
            self.share_pool(stage, base_bytes(stage.node), rounding_bytes, &mut rooms)?;
        }
        let safe = rooms.iter().map(|(&node, room)| (node, room.saturating_sub(rounding_bytes)));
        let shares = solve(&teams, &safe.collect())?;
        let hands = deal(&teams, &shares, &rooms, self.workers == Workers::All);

        let mut timed = self.trunk.clone();
        let mut expert_groups = Vec::new();
        let chunk_tokens = self.problem.workload.prompt_tokens.clamp(1, CHUNK_TOKENS);
        for ((stage, team), shares) in stages.iter().zip(&teams).zip(&shares) {
            let members = team.expert_group.iter().enumerate();
            let expert_group: Vec<_> =
                members.map(|(at, &rates)| (rates, team.duty(shares, at))).collect();
            let copied = copied_share(team, &hands);
            for index in stage.layers.clone() {
                let time = &mut timed.nodes[stage.node].layers[index];
                let layer = &self.experts.layers[index];
                *time = layer_time(*time, layer, &expert_group, copied, chunk_tokens.into());
                if !layer.popularity.is_empty() {
                    time.decode_us += self.experts.nodes[stage.node].wait_us;
                }
            }
            expert_groups
                .push(expert_group.iter().map(|&(rates, duty)| rates.member(duty)).collect());
        }
        let holdings: Vec<_> = (hands.into_iter())
            .map(|(node, hand)| {
                let bytes = hand.bytes;
                let cache_bytes = hand.bytes.min(rooms[&node]);
                let experts = Vec::from_iter(hand.experts);
                let total_bytes = base_bytes(node) + cache_bytes;
                Holding { node, experts, bytes, cache_bytes, total_bytes }
            })
            .collect();
        let cost_us = self.cost_us(&timed, stages, &holdings);
        Some(ExpertPlacement {
            problem: timed,
            stages: stages.to_vec(),
            expert_groups,
            holdings,
            cost_us,
        })
    }

    /// If a stage is on a GPU, takes what it draws from its host's room. One that shares that gets
    /// what its experts need if all fit, and else half, since only the host can use the disk.
    fn share_pool(
        &self,
        stage: &Stage,
        base_bytes: u64,
        rounding_bytes: u64,
        rooms: &mut BTreeMap<usize, u64>,
    ) -> Option<()> {
        let Some(gpu) = &self.problem.nodes[stage.node].gpu else { return Some(()) };
        let has_kernels = self.problem.can_run(stage.node, stage.layers.clone());
        let mut own = if has_kernels { rooms[&stage.node] } else { 0 };
        if let Some(pool) = rooms.get_mut(&gpu.host) {
            let drawn = gpu.host_bytes.saturating_add(if gpu.is_shared { base_bytes } else { 0 });
            *pool = pool.checked_sub(drawn)?;
            let spare = pool.checked_sub(self.experts.least_cache_bytes())?;
            if gpu.is_shared {
                let layers = self.experts.layers[stage.layers.clone()].iter();
                let all =
                    layers.map(|it| it.total_bytes()).fold(rounding_bytes, u64::saturating_add);
                own = own.min(if all <= spare { all } else { spare / 2 });
                *pool -= own;
            }
        }
        rooms.insert(stage.node, own);
        Some(())
    }

    fn team(&self, stage: &Stage, workers: &[usize]) -> Team {
        let layers = &self.experts.layers[stage.layers.clone()];
        let layers = layers.iter().filter(|layer| !layer.popularity.is_empty()).count();
        let host = self.problem.host(stage.node);
        let far = workers.iter().copied().filter(|&it| it != host && !self.problem.is_gpu(it));
        let others = [host].into_iter().chain(far).filter(|&node| node != stage.node && layers > 0);
        let rates = |node| Rates::new(self.problem, self.experts, stage, node);
        let expert_group = [stage.node].into_iter().chain(others).map(rates).collect();
        Team { experts: self.experts.hottest_first(stage.layers.clone()), layers, expert_group }
    }

    /// As for any plan, with the experts that are loaded, and a margin for each worker too.
    fn cost_us(&self, timed: &Problem, stages: &[Stage], holdings: &[Holding]) -> f64 {
        let tariff = Tariff::new(timed, stages.len());
        let cached_bytes: f64 = holdings.iter().map(|holding| holding.cache_bytes as f64).sum();
        let margin_us = Tariff::new(self.problem, 1).margin_us();
        timed.cost_with_margin_us(stages, margin_us)
            + tariff.loading_us(cached_bytes)
            + margin_us * (holdings.len() - stages.len()) as f64
    }
}
