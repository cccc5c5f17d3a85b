//! Gathers the trunks and crews worth trying, and keeps the best.

use std::collections::BTreeMap;

use super::{
    ExpertPlacement, Experts, Holding, Wish, Workers,
    dealing::{copied_share, deal},
    shares::{Team, solve},
    times::{Rates, layer_time},
};
use crate::{Problem, Shortfall, Stage, cost::Tariff, pack, pack_along, problem::ring_of, ring};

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
    let placements = trunks.iter().filter_map(|stages| search.with_best_crews(stages));
    let best = placements.min_by(|a, b| a.cost_us.total_cmp(&b.cost_us));
    // The program always has an answer, unless its figures are beyond what floats can tell apart.
    best.ok_or(Shortfall { bytes: 0, closest: fitting })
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
        let roomiest = ring::roomiest_first(&self.trunk);
        if self.problem.spread {
            return self.roomiest_cut(&roomiest).into_iter().collect();
        }
        let fastest = ring::fastest_first(&self.trunk).into_iter().take(LONE_TRUNKS);
        let mut trunks: Vec<_> =
            fastest.chain([roomiest[0]]).filter_map(|node| self.roomiest_cut(&[node])).collect();
        let longer = (2..=roomiest.len()).filter_map(|count| self.roomiest_cut(&roomiest[..count]));
        match (self.workers, resident) {
            (Workers::All, _) => trunks.extend(longer.take(usize::from(trunks.is_empty()))),
            (_, Some(stages)) => trunks.extend(self.trunk.check_memory(stages.to_vec())),
            (_, None) => trunks.extend(longer),
        }
        trunks.sort_by_key(|stages| ring_of(stages));
        trunks.dedup();
        trunks
    }

    /// The cut along `order` that leaves each stage room for the largest share of its experts.
    fn roomiest_cut(&self, order: &[usize]) -> Option<Vec<Stage>> {
        let (mut best, mut shares) = (pack_along(&self.trunk, order).ok()?, 0.0..1.0);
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
    fn with_best_crews(&self, stages: &[Stage]) -> Option<ExpertPlacement> {
        let (ring, count) = (ring_of(stages), self.problem.nodes.len());
        let mut idle = ring::outside(&ring, count);
        idle.retain(|&node| self.trunk.room(node) >= 0.0);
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
        let room = |node: usize| (node, self.trunk.nodes[node].free_bytes - base_bytes(node));
        let rooms: BTreeMap<_, _> =
            teams.iter().flat_map(|team| &team.crew).map(|member| room(member.node)).collect();
        let rounding_bytes = self.experts.largest_bytes().saturating_mul(teams.len() as u64);
        let safe = rooms.iter().map(|(&node, room)| (node, room.saturating_sub(rounding_bytes)));
        let shares = solve(&teams, &safe.collect())?;
        let hands = deal(&teams, &shares, &rooms);

        let (mut timed, mut crews) = (self.trunk.clone(), Vec::new());
        let chunk_tokens = self.problem.workload.prompt_tokens.clamp(1, CHUNK_TOKENS);
        for ((stage, team), shares) in stages.iter().zip(&teams).zip(&shares) {
            let members = team.crew.iter().enumerate();
            let crew: Vec<_> = members.map(|(at, &rates)| (rates, team.duty(shares, at))).collect();
            let copied = copied_share(team, &hands);
            for index in stage.layers.clone() {
                let (time, layer) =
                    (&mut timed.nodes[stage.node].layers[index], &self.experts.layers[index]);
                *time = layer_time(*time, layer, &crew, copied, chunk_tokens.into());
            }
            crews.push(crew.iter().map(|&(rates, duty)| rates.member(duty)).collect());
        }
        let holdings: Vec<_> = (hands.into_iter())
            .map(|(node, hand)| {
                let (bytes, cache_bytes) = (hand.bytes, hand.bytes.min(rooms[&node]));
                let (experts, total_bytes) =
                    (Vec::from_iter(hand.experts), base_bytes(node) + cache_bytes);
                Holding { node, experts, bytes, cache_bytes, total_bytes }
            })
            .collect();
        let cost_us = self.cost_us(&timed, stages, &holdings);
        Some(ExpertPlacement { problem: timed, stages: stages.to_vec(), crews, holdings, cost_us })
    }

    fn team(&self, stage: &Stage, workers: &[usize]) -> Team {
        let layers = &self.experts.layers[stage.layers.clone()];
        let layers = layers.iter().filter(|layer| !layer.popularity.is_empty()).count();
        let others = workers.iter().copied().filter(|&node| node != stage.node && layers > 0);
        let rates = |node| Rates::new(self.problem, self.experts, stage, node);
        let crew = [stage.node].into_iter().chain(others).map(rates).collect();
        Team { experts: self.experts.hottest_first(stage.layers.clone()), layers, crew }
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
