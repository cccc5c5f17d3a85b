//! Turns the chosen candidate into a [`Plan`], with its forecast and the reasons behind it.

use std::collections::BTreeMap;

use super::{
    candidate::{Candidate, Origin},
    protection,
    scope::Scope,
    sizing::Layout,
};
use crate::{
    cluster::DeviceId,
    cost::ASSUMED_DRAFTS,
    pipeline::why_unused,
    plan::{
        ExpertGroupMember, ExpertPlan, ExpertShare, ExpertTotals, Forecast, KvNote, MemoryUse,
        NoStage, NoWorker, Note, Plan, PlannedStage, PoolLimit, Unused, UnusedDevice,
    },
    problem::Stage,
    request::{Drafter, Split},
};

/// The forecast of the prefill speed is for a prompt of this length.
const FORECAST_PROMPT_TOKENS: u32 = 512;

pub fn plan(candidate: &Candidate) -> Plan {
    let Candidate { scope, range, layout, .. } = candidate;
    let mut notes = notes(candidate);
    let weights = protection::weight_plan(candidate, &mut notes);
    notes.extend(candidate.notes.iter().cloned());
    let can_migrate_kv = |stage: &Stage| scope.members[stage.device].device.can_migrate_kv;
    Plan {
        stages: layout.stages.iter().map(|stage| planned_stage(candidate, stage)).collect(),
        context: range.context(layout.kv_pages),
        cache: scope.cache_layout(layout.kv_pages),
        min_kv_pages: range.floor,
        has_mtp_head: scope.has_mtp_head,
        keeps_kv: matches!(candidate.origin, Origin::Migration(_)),
        can_migrate_kv: layout.stages.iter().all(can_migrate_kv),
        experts: expert_plan(candidate),
        memory: memory(scope, layout),
        weights,
        forecast: forecast(scope, layout),
        unused: unused(candidate),
        kv_notes: kv_notes(candidate),
        notes,
    }
}

pub fn forecast(scope: &Scope, Layout { problem, stages, .. }: &Layout) -> Forecast {
    let chunk_tokens = scope.chunk_tokens(FORECAST_PROMPT_TOKENS, stages.len());
    let first_token_us = problem.first_token_us(stages, FORECAST_PROMPT_TOKENS, chunk_tokens);
    Forecast {
        token_us: problem.token_us(stages),
        row_us: problem.row_us(stages),
        prefill_tokens_per_second: 1e6 * f64::from(FORECAST_PROMPT_TOKENS) / first_token_us,
    }
}

/// Returns what a layout takes of each device that it uses, and of every node's main memory.
fn memory(scope: &Scope, layout: &Layout) -> BTreeMap<DeviceId, MemoryUse> {
    let Layout { problem, stages, kv_pages, .. } = layout;
    let used_bytes = match &layout.experts {
        Some(experts) => experts.used_bytes(),
        None => problem.all_devices().map(|budget| problem.used_bytes(budget, stages)).collect(),
    };
    let cache = scope.cache_layout(*kv_pages);
    let no_page = scope.problem_with(|_| 0);
    let one_page = scope.problem_with(|state| cache.bytes_per_kv_page(state));
    let mut memory = BTreeMap::new();
    for (budget, bytes) in used_bytes.into_iter().enumerate() {
        let bytes_per_kv_page =
            one_page.used_bytes(budget, stages) - no_page.used_bytes(budget, stages);
        if bytes > 0 || problem.is_host(budget) {
            memory.insert(scope.members[budget].id, MemoryUse { bytes, bytes_per_kv_page });
        }
    }
    memory
}

fn planned_stage(Candidate { scope, layout, .. }: &Candidate, stage: &Stage) -> PlannedStage {
    let problem = &layout.problem;
    let mut weight_bytes = problem.weight_bytes(stage.device, stage.layers.clone());
    let experts = if let Some(apart) = &layout.experts {
        let share = apart.shares.iter().find(|share| share.device == stage.device);
        weight_bytes = weight_bytes.saturating_add(share.map_or(0, |share| share.cache_bytes));
        share.map(ExpertShare::totals)
    } else if scope.experts.is_some() {
        let layers = &problem.devices[stage.device].footprint.layers[stage.layers.clone()];
        let sizes = layers.iter().map(|layer| layer.expert_bytes.saturating_mul(layer.experts));
        let bytes = sizes.fold(0, u64::saturating_add);
        let count = layers.iter().map(|layer| layer.experts as u32).sum();
        Some(ExpertTotals { count, bytes, cache_bytes: bytes })
    } else {
        None
    };
    PlannedStage {
        device: scope.members[stage.device].id,
        layers: stage.layers.clone(),
        weight_bytes,
        kv_bytes: problem.kv_bytes(stage.layers.clone()),
        decode_us: problem.decode_us(stage),
        experts,
    }
}

fn expert_plan(candidate: &Candidate) -> Option<ExpertPlan> {
    let Candidate { scope, layout, forces_experts, .. } = candidate;
    let placed = layout.experts.as_ref()?;
    let member = |member: &ExpertGroupMember<usize>| ExpertGroupMember {
        device: scope.members[member.device].id,
        call_us: member.call_us,
        expert_us: member.expert_us,
        row_us: member.row_us,
    };
    let share = |share: &ExpertShare<usize>| ExpertShare {
        device: scope.members[share.device].id,
        experts: share.experts.clone(),
        bytes: share.bytes,
        cache_bytes: share.cache_bytes,
    };
    Some(ExpertPlan {
        groups: placed.groups.iter().map(|group| group.iter().map(member).collect()).collect(),
        shares: placed.shares.iter().map(share).collect(),
        heat: scope.experts.as_ref()?.heat(&scope.request.model.expert_selections),
        is_forced: *forces_experts,
    })
}

fn kv_notes(Candidate { scope, range, layout, .. }: &Candidate) -> Vec<KvNote> {
    let mut notes = range.notes(layout.kv_pages, layout.pool_limit);
    let whole_pages = range.whole_context_pages();
    if layout.kv_pages < whole_pages
        && layout.pool_limit == PoolLimit::Memory
        && let Some(kv_type) = scope.fitting_kv_type(whole_pages)
    {
        notes.push(KvNote::WouldFitPacked { kv_type });
    }
    notes
}

fn notes(Candidate { scope, layout, .. }: &Candidate) -> Vec<Note> {
    let request = scope.request;
    let mut notes = Vec::new();
    if let Drafter::Model { token_us: draft_us } = request.constraints.drafter {
        let token_us = layout.problem.drafted_token_us(&layout.stages, ASSUMED_DRAFTS, draft_us);
        notes.push(Note::DraftedSpeed { acceptance: ASSUMED_DRAFTS.acceptance, token_us });
    }
    for share in layout.experts.iter().flat_map(|experts| &experts.shares) {
        if share.cache_bytes < share.bytes {
            let member = scope.members[share.device];
            notes.push(Note::ExpertsOnDisk {
                device: member.id,
                experts: share.totals(),
                bytes_per_second: member.node.disk.read_bytes_per_second,
            });
        }
    }
    for hop in layout.stages.windows(2) {
        let from = scope.members[hop[0].device].id.node;
        let to = scope.members[hop[1].device].id.node;
        if from != to && request.cluster.measurement(from, to).bytes_per_second.is_none() {
            notes.push(Note::UnmeasuredLink { from, to });
        }
    }
    notes
}

/// Explains each device that has no work. A host device whose node has work needs no explanation.
fn unused(candidate: &Candidate) -> Vec<UnusedDevice> {
    let Candidate { scope, layout, origin, .. } = candidate;
    let problem = &layout.problem;
    let mut unused = Vec::new();
    for (&device, &exclusion) in &scope.excluded {
        unused.push(UnusedDevice { device, reason: Unused::Excluded(exclusion) });
    }
    // A migration's stages were not searched for, and the model is planned again once it is idle.
    if matches!(origin, Origin::Migration(_)) {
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
    Unused::NoHelp { as_stage: is_comparable.then_some(as_stage), as_worker }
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
