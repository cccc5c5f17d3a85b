//! Explains why the devices that the chosen candidate does not use have no work.

use super::{
    candidate::{Candidate, Origin},
    scope::Member,
};
use crate::{
    groups::{self, Participant},
    pipeline::why_unused,
    plan::{NoRank, NoStage, NoWorker, Unused, UnusedDevice},
    request::Split,
};

/// Explains each device that has no work. A host device whose node has work needs no explanation.
pub fn unused(candidate: &Candidate) -> Vec<UnusedDevice> {
    let Candidate { scope, layout, origin, .. } = candidate;
    let problem = &layout.problem;
    let mut unused = Vec::new();
    for (&device, &exclusion) in &scope.excluded {
        unused.push(UnusedDevice { device, reason: Unused::Excluded(exclusion) });
    }
    // A migration's stages were chosen for its KV, and the model is planned again once it is idle.
    if matches!(origin, Origin::Migration(_)) {
        return unused;
    }
    if scope.has_groups() {
        unused.extend(beside_groups(candidate));
        return unused;
    }
    let working = candidate.devices();
    let working_hosts = problem.hosts(working.iter().copied());
    let forced = working.iter().find(|&&device| problem.devices[device].is_forced);
    for (device, as_stage) in why_unused(problem, &layout.stages) {
        if working.contains(&device) || working_hosts.contains(&device) {
            continue;
        }
        let is_named = working_hosts.contains(&problem.host(device));
        let is_faster = matches!(as_stage, NoStage::NoGain { time_ratio: ..1.0, .. });
        let reason = match forced {
            _ if matches!(origin, Origin::UsersCut) && !is_named => Unused::NotInCut,
            Some(&forced) if is_faster => Unused::Outranked(scope.members[forced].id),
            _ => no_help(candidate, device, as_stage),
        };
        unused.push(UnusedDevice { device: scope.members[device].id, reason });
    }
    unused
}

fn no_help(candidate: &Candidate, device: usize, as_stage: NoStage) -> Unused {
    let is_too_small = matches!(as_stage, NoStage::TooSmall { .. });
    let as_worker = if is_too_small { None } else { no_worker(candidate, device) };
    // The times of stages with expert groups say nothing about another device as a stage.
    let is_comparable = as_worker.is_none() || candidate.layout.experts.is_none();
    let as_rank = if is_too_small { None } else { as_rank(candidate, device) };
    Unused::NoHelp { as_stage: is_comparable.then_some(as_stage), as_worker, as_rank }
}

/// Returns the figures that keep a device from being an expert worker, if it was free to be one.
fn no_worker(Candidate { scope, layout, .. }: &Candidate, device: usize) -> Option<NoWorker> {
    let experts = scope.experts.as_ref()?;
    if scope.request.constraints.split != Split::Auto || !layout.problem.can_serve_experts(device) {
        return None;
    }
    let mut layers = 0;
    let mut round_trips_us = 0.0;
    let mut experts_us = 0.0;
    let resident = scope.problem(layout.kv_pages);
    for stage in &layout.stages {
        for index in stage.layers.clone().filter(|&index| !experts.layers[index].is_dense()) {
            let layer_us = resident.devices[stage.device].layer_times[index].decode_us;
            layers += 1;
            round_trips_us += resident.links[stage.device][device].round_trip_us;
            experts_us += layer_us * experts.layers[index].time_share;
        }
    }
    Some(NoWorker {
        layers,
        round_trip_us: round_trips_us / layers as f64,
        experts_us: experts_us / layers as f64,
    })
}

/// Explains the devices that a plan with tensor groups does not use.
fn beside_groups(candidate: &Candidate) -> Vec<UnusedDevice> {
    let Candidate { scope, origin, .. } = candidate;
    let devices = candidate.device_ids();
    let nodes = candidate.nodes();
    let group = largest_stage(candidate);
    let is_asked_for = scope.request.constraints.split == Split::Tensor;
    let limit = groups::rank_limit(&group).filter(|limit| limit.ranks <= group.len());
    let reason = |other: Participant| match limit {
        _ if matches!(origin, Origin::UsersCut) => Unused::NotInCut,
        _ if !other.can_be_rank() => Unused::NoRank(NoRank::Unsupported),
        Some(limit) => Unused::NoRank(NoRank::Shapes(limit)),
        None if is_asked_for => {
            Unused::NoRank(NoRank::NoFit { free_bytes: other.device.free_bytes })
        }
        None => {
            let obstacle = groups::obstacle(&scope.request.cluster, &other, &group);
            Unused::NoRank(obstacle.unwrap_or(NoRank::NoGain))
        }
    };
    let is_idle = |other: &Participant| {
        let is_host = other.node.host_device() == Some(other.id);
        if is_host { !nodes.contains(&other.id.node) } else { !devices.contains(&other.id) }
    };
    let all = scope.ungrouped();
    let idle = all.members.iter().flat_map(Member::participants).filter(is_idle);
    idle.map(|other| UnusedDevice { device: other.id, reason: reason(other) }).collect()
}

/// Returns the devices of a stage that has the most.
fn largest_stage<'a>(Candidate { scope, layout, .. }: &Candidate<'a>) -> Vec<Participant<'a>> {
    let stages = layout.stages.iter().map(|stage| scope.members[stage.device].participants());
    stages.max_by_key(Vec::len).unwrap_or_default()
}

/// Returns what kept the planner from trying a device in a group with a node of the plan.
fn as_rank(candidate: &Candidate, device: usize) -> Option<NoRank> {
    let request = candidate.scope.request;
    let other = candidate.scope.members[device].participants()[0];
    let group = largest_stage(candidate);
    let is_possible = request.constraints.split == Split::Auto
        && group.iter().chain([&other]).all(Participant::can_be_rank);
    groups::obstacle(&request.cluster, &other, &group).filter(|_| is_possible)
}
