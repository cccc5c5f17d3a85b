//! Proposes plans that can take over the KV of a running one, some of whose nodes take no more work.
//!
//! The cache groups keep their sizes. In a pipeline of single devices every other stage keeps its
//! layers, and the layers that are given up go to their neighbours, or to a node that has none. The
//! KV of tensor groups moves head by head, so any plan may follow one that has groups.

use std::ops::Range;

use super::{
    candidate::{Candidate, Origin, exclude, supply},
    kv_pool::{PoolRange, tokens_in},
    report::forecast,
    scope::Scope,
    sizing::{self, Layout},
};
use crate::{
    cluster::{DeviceId, Node, Stage, StageRank},
    cost::MigrationTimes,
    experts::{ExpertConstraints, WorkerPolicy},
    refusal::{Exclusion, Exclusions},
    request::{Request, RunningKv},
};

/// The shares of a gap between two stages that the earlier of them is offered.
const GAP_SHARES: [f64; 3] = [0.0, 0.5, 1.0];

/// Returns the candidates that take over the KV of the request's previous stages.
pub fn candidates<'a>(request: &'a Request, running: &RunningKv) -> Vec<Candidate<'a>> {
    if request.previous.iter().any(|stage| stage.ranks.len() > 1) {
        return after_groups(request, running).into_iter().collect();
    }
    let Ok(scope) = Scope::new(request, Exclusions::new()) else { return Vec::new() };
    let scope = scope.with_mtp_head(running.has_mtp_head);
    let range = PoolRange::new(request).fixed_at(running.kv_pages);
    let cuts = cuts(&scope).into_iter();
    cuts.filter_map(|stages| candidate(&scope, range, running, &stages)).collect()
}

/// Returns the best plan that has the running pool, if its devices can take the KV over.
fn after_groups<'a>(request: &'a Request, running: &RunningKv) -> Option<Candidate<'a>> {
    let range = PoolRange::new(request).fixed_at(running.kv_pages);
    let mut exact = range;
    exact.needed = running.kv_pages;
    let is_new = |node: &Node| !request.previous.iter().any(|stage| stage.uses(node.id));
    let flaky = exclude(request, Exclusion::Flaky, |node| node.is_flaky && is_new(node));
    let found = Candidate::search(request, exact, flaky, None).ok()?;
    let Candidate { scope, layout, .. } = &found;
    let mut devices = layout.stages.iter().map(|stage| scope.members[stage.device].device());
    let keeps_kv =
        scope.has_mtp_head == running.has_mtp_head && devices.all(|device| device.can_migrate_kv);
    let origin = Origin::Migration(times(scope, layout, running));
    keeps_kv.then_some(Candidate { origin, range, ..found })
}

fn cuts(scope: &Scope) -> Vec<Vec<Stage>> {
    let held = scope.request.previous.iter();
    let previous = held.filter_map(|stage| {
        Some(Stage { device: stage.ranks.first()?.device, layers: stage.layers.clone() })
    });
    let previous = &previous.collect::<Vec<_>>();
    let stays = |device: DeviceId| scope.index_of(device).is_some();
    let mut cuts: Vec<_> = GAP_SHARES.map(|share| close_gaps(previous, stays, share)).into();
    if let Some(leaving) = previous.iter().position(|stage| !stays(stage.device)) {
        for node in scope.nodes() {
            if let Some(host) = node.host_device()
                && previous.iter().all(|stage| stage.device.node != node.id)
            {
                let mut stages = previous.clone();
                stages[leaving].device = host;
                cuts.push(close_gaps(&stages, stays, 0.5));
            }
        }
    }
    cuts.dedup();
    cuts
}

/// Returns the stages that stay, grown over the gaps between them. The earlier of two neighbours
/// gets `share` of their gap.
fn close_gaps(stages: &[Stage], stays: impl Fn(DeviceId) -> bool, share: f64) -> Vec<Stage> {
    let model_end = stages.last().map_or(0, |stage| stage.layers.end);
    let staying: Vec<_> = stages.iter().filter(|stage| stays(stage.device)).collect();
    let mut closed = Vec::new();
    let mut start = 0;
    for (index, stage) in staying.iter().enumerate() {
        let end = match staying.get(index + 1) {
            Some(next) => {
                let gap = next.layers.start.saturating_sub(stage.layers.end);
                stage.layers.end + (gap as f64 * share) as usize
            }
            None => model_end,
        };
        closed.push(Stage { device: stage.device, layers: start..end });
        start = end;
    }
    closed
}

fn candidate<'a>(
    scope: &Scope<'a>,
    range: PoolRange,
    running: &RunningKv,
    cut: &[Stage],
) -> Option<Candidate<'a>> {
    let mut stages = Vec::new();
    for stage in cut {
        let device = scope.index_of(stage.device)?;
        if !scope.members[device].device().can_migrate_kv {
            return None;
        }
        stages.push(Stage { device, layers: stage.layers.clone() });
    }
    if !scope.min_problem(running.kv_pages).is_pipeline(&stages) {
        return None;
    }
    let keeps_workers = running.has_expert_workers && scope.nodes().count() > 1;
    let workers = if keeps_workers { WorkerPolicy::All } else { WorkerPolicy::None };
    let constraints = ExpertConstraints { workers, stages: Some(&stages) };
    let layout = sizing::best_layout(scope, &range, constraints).ok()?;
    Some(Candidate {
        supply: supply(scope, &layout).ok()?,
        origin: Origin::Migration(times(scope, &layout, running)),
        scope: scope.clone(),
        range,
        layout,
        forces_experts: running.has_expert_workers,
        notes: Vec::new(),
    })
}

/// Predicts how long the streams would stall if the KV were copied, and if it were computed again.
fn times(scope: &Scope, layout: &Layout, running: &RunningKv) -> MigrationTimes {
    let written_share = f64::from(running.written_pages) / f64::from(running.kv_pages.max(1));
    let mut copy_us = 0.0;
    for old in &scope.request.previous {
        for new in &layout.stages {
            let layers = old.layers.start.max(new.layers.start)..old.layers.end.min(new.layers.end);
            let layers = layout.problem.kv_bytes.get(layers).unwrap_or_default();
            let bytes = layers.iter().map(|&bytes| bytes as f64).sum::<f64>() * written_share;
            let targets = heads(&scope.members[new.device].ranks());
            for (donor, held) in heads(&old.ranks) {
                for (target, wanted) in &targets {
                    let common = (held.end.min(wanted.end) - held.start.max(wanted.start)).max(0.0);
                    copy_us += scope.link(donor.node, target.node).sending_us(bytes * common);
                }
            }
        }
    }
    // With nothing running, it is the prefix cache that would have to be computed again.
    let tokens = match running.running_tokens {
        0 => f64::from(tokens_in(running.written_pages)),
        running_tokens => running_tokens as f64,
    };
    let recompute_us = 1e6 * tokens / forecast(scope, layout).prefill_tokens_per_second;
    MigrationTimes { copy_us, recompute_us }
}

/// Returns the part of a layer's heads that each rank holds, on a scale from 0 to 1.
fn heads(ranks: &[StageRank]) -> Vec<(DeviceId, Range<f64>)> {
    let total = ranks.iter().map(|rank| f64::from(rank.share)).sum::<f64>().max(1.0);
    let mut end = 0.0;
    let held = |rank: &StageRank| {
        let start = end;
        end += f64::from(rank.share) / total;
        (rank.device, start..end)
    };
    ranks.iter().map(held).collect()
}
