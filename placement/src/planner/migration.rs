//! Proposes plans that can take over the KV of a running one, some of whose nodes take no more work.
//!
//! Every other stage keeps its layers, and the cache groups keep their sizes. The layers that are
//! given up go to their neighbours, or to a node that has none.

use super::{
    candidate::{Candidate, Origin, supply},
    kv_pool::{PoolRange, tokens_in},
    report::forecast,
    scope::Scope,
    sizing::{self, Layout},
};
use crate::{
    cluster::{DeviceId, Stage},
    cost::MigrationTimes,
    experts::{ExpertConstraints, WorkerPolicy},
    refusal::Exclusions,
    request::{Request, RunningKv},
};

/// The shares of a gap between two stages that the earlier of them is offered.
const GAP_SHARES: [f64; 3] = [0.0, 0.5, 1.0];

/// Returns the candidates that take over the KV of the request's previous stages.
pub fn candidates<'a>(request: &'a Request, running: &RunningKv) -> Vec<Candidate<'a>> {
    let Ok(scope) = Scope::new(request, Exclusions::new()) else { return Vec::new() };
    let scope = scope.with_mtp_head(running.has_mtp_head);
    let range = PoolRange::new(request).fixed_at(running.kv_pages);
    let cuts = cuts(&scope).into_iter();
    cuts.filter_map(|stages| candidate(&scope, range, running, &stages)).collect()
}

fn cuts(scope: &Scope) -> Vec<Vec<Stage>> {
    let previous = &scope.request.previous;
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
        if !scope.members[device].device.can_migrate_kv {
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
    for donor in &scope.request.previous {
        if scope.index_of(donor.device).is_some() {
            continue;
        }
        let layers = layout.problem.kv_bytes.get(donor.layers.clone()).unwrap_or_default();
        let bytes = layers.iter().map(|&bytes| bytes as f64).sum::<f64>() * written_share;
        let targets = layout.stages.iter().map(|stage| scope.members[stage.device].id.node);
        let times = targets.map(|target| scope.link(donor.device.node, target).sending_us(bytes));
        copy_us += times.fold(0.0, f64::max);
    }
    // With nothing running, it is the prefix cache that would have to be computed again.
    let tokens = match running.running_tokens {
        0 => f64::from(tokens_in(running.written_pages)),
        running_tokens => running_tokens as f64,
    };
    let recompute_us = 1e6 * tokens / forecast(scope, layout).prefill_tokens_per_second;
    MigrationTimes { copy_us, recompute_us }
}
