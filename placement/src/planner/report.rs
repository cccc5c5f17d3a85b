//! Turns the chosen candidate into a [`Plan`], with its forecast and the reasons behind it.

use std::collections::BTreeMap;

use super::{
    candidate::{Candidate, Origin},
    protection,
    reasons::unused,
    scope::Scope,
    sizing::Layout,
};
use crate::{
    cluster::{DeviceId, StageRank},
    cost::ASSUMED_DRAFTS,
    groups,
    plan::{
        ExpertGroupMember, ExpertPlan, ExpertShare, ExpertTotals, Forecast, KvNote, MemoryUse,
        Note, Plan, PlannedRank, PlannedStage, PoolLimit,
    },
    problem::{RankMemory, Stage},
    request::Drafter,
};

/// The forecast of the prefill speed is for a prompt of this length.
const FORECAST_PROMPT_TOKENS: u32 = 512;

pub fn plan(candidate: &Candidate) -> Plan {
    let Candidate { scope, range, layout, .. } = candidate;
    let mut notes = notes(candidate);
    let weights = protection::weight_plan(candidate, &mut notes);
    notes.extend(candidate.notes.iter().cloned());
    let can_migrate_kv = |stage: &Stage| scope.members[stage.device].device().can_migrate_kv;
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
    let with_experts = layout.experts.as_ref().map(|experts| experts.used_bytes());
    let cache = scope.cache_layout(*kv_pages);
    let no_page = scope.problem_with(|_| 0);
    let one_page = scope.problem_with(|state| cache.bytes_per_kv_page(state));
    let mut memory = BTreeMap::new();
    for node in scope.ungrouped().nodes() {
        let reserved = MemoryUse { bytes: node.reserved_bytes, bytes_per_kv_page: 0 };
        memory.extend(node.host_device().map(|host| (host, reserved)));
    }
    for (budget, member) in scope.members.iter().enumerate() {
        let used_bytes = match &with_experts {
            Some(used_bytes) => vec![used_bytes[budget]],
            None => scope.used_bytes(problem, budget, stages),
        };
        let with_page = scope.used_bytes(&one_page, budget, stages);
        let without_page = scope.used_bytes(&no_page, budget, stages);
        for (index, rank) in member.ranks().iter().enumerate() {
            let bytes = used_bytes[index];
            let bytes_per_kv_page = with_page[index] - without_page[index];
            if bytes > 0 || problem.is_host(budget) {
                memory.insert(rank.device, MemoryUse { bytes, bytes_per_kv_page });
            }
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
    let member = &scope.members[stage.device];
    let layers = || stage.layers.clone();
    let rank = |(StageRank { device, share }, memory): (StageRank, &RankMemory)| PlannedRank {
        device,
        share,
        weight_bytes: problem.rank_weight_bytes(memory, layers()),
        kv_bytes: problem.rank_kv_bytes(memory, layers()),
    };
    let ranks = match &member.group {
        Some(group) => group.ranks().into_iter().zip(group.memory.iter()).map(rank).collect(),
        None => {
            let kv_bytes = problem.kv_bytes(layers());
            vec![PlannedRank { device: member.id, share: 1, weight_bytes, kv_bytes }]
        }
    };
    PlannedStage {
        ranks,
        layers: layers(),
        decode_us: problem.decode_us(stage),
        gather_us: member.group.as_ref().map_or(0.0, |group| group.gather_us(layers())),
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
            let member = &scope.members[share.device];
            notes.push(Note::ExpertsOnDisk {
                device: member.id,
                experts: share.totals(),
                bytes_per_second: member.node.disk.read_bytes_per_second,
            });
        }
    }
    for stage in &layout.stages {
        let ranks = scope.members[stage.device].participants();
        let slow_rank = |(index, rank): (usize, &groups::Participant)| {
            let reason = groups::obstacle(&request.cluster, rank, &ranks[..index])?;
            Some(Note::SlowRank { device: rank.id, reason })
        };
        if ranks.len() > 1 {
            notes.extend(ranks.iter().enumerate().find_map(slow_rank));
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
