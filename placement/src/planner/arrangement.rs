//! Chooses between single devices and tensor groups, and whether the last stage holds the MTP head.

use super::{
    fixed_cut,
    grouping::Grouping,
    kv_pool::{PoolRange, tokens_in},
    scope::{Member, Scope},
    sizing::{self, Layout, fit_only, most_pages},
};
use crate::{
    cost,
    experts::{ExpertConstraints, WorkerPolicy},
    groups,
    memory::Shortfall,
    pipeline::pack,
    plan::{Note, PoolLimit},
    problem::Stage,
    refusal::{MemoryShortfall, Overfilled, Refusal},
    request::{CutEntry, Drafter, Split},
};

/// A layout, with the scope whose members its stages are on.
pub struct Arrangement<'a> {
    pub scope: Scope<'a>,
    pub layout: Layout,
    pub notes: Vec<Note>,
}

/// Returns the cheapest arrangement of a scope's devices that follows `cut`, or else the request's split.
pub fn best<'a>(
    scope: &Scope<'a>,
    range: &PoolRange,
    cut: Option<&[CutEntry]>,
) -> Result<Arrangement<'a>, Refusal> {
    if let Some(entries) = cut {
        let scopes = fixed_cut::scopes(scope, entries, range).map_err(Refusal::Cut)?;
        let first = arrange(&scopes[0], range, cut);
        let others = scopes[1..].iter().filter_map(|scope| arrange(scope, range, cut).ok());
        return with_rivals(range, first, others.collect());
    }
    let split = scope.request.constraints.split;
    let may_group = matches!(split, Split::Auto | Split::Tensor);
    match may_group.then(|| Grouping::new(scope, range)).flatten() {
        Some(grouping) if split == Split::Tensor => largest_group(scope, range, &grouping),
        Some(grouping) => any(scope, range, &grouping),
        None => {
            let mut ungrouped = arrange(scope, range, None)?;
            ungrouped.notes.extend((split == Split::Tensor).then_some(Note::NoSecondRank));
            Ok(ungrouped)
        }
    }
}

/// Returns the cheapest arrangement in any of some scopes that gives work to a tensor group.
pub fn best_with_groups<'a>(range: &PoolRange, scopes: &[Scope<'a>]) -> Option<Arrangement<'a>> {
    cheapest(range, with_groups(range, scopes))
}

/// Returns the cheapest arrangement, with or without groups.
fn any<'a>(
    scope: &Scope<'a>,
    range: &PoolRange,
    grouping: &Grouping<'a, '_>,
) -> Result<Arrangement<'a>, Refusal> {
    let ungrouped = arrange(scope, range, None);
    // A group has no forced device, and its scope does not know that it passes one over.
    if scope.members.iter().any(|member| member.device().is_forced) && ungrouped.is_ok() {
        return ungrouped;
    }
    let mut scopes: Vec<_> = grouping.previous().filter(has_no_obstacle).into_iter().collect();
    scopes.extend(grouping.lone_groups());
    // Where one device is best alone, one group is better than several.
    if !ungrouped.as_ref().is_ok_and(is_on_one_device) {
        scopes.extend(grouping.pipelines());
    }
    with_rivals(range, ungrouped, with_groups(range, &scopes))
}

/// Returns the cheapest lone group among those that have the most ranks and fit.
fn largest_group<'a>(
    scope: &Scope<'a>,
    range: &PoolRange,
    grouping: &Grouping<'a, '_>,
) -> Result<Arrangement<'a>, Refusal> {
    let mut sizes = (2..=grouping.max_ranks()).rev();
    let fitting = sizes.find_map(|count| best_with_groups(range, &grouping.of_size(count)));
    let roomiest = || grouping.roomiest().filter(|_| grouping.max_ranks() > 1);
    let outcome = fitting.map(Ok).or_else(|| Some(arrange(&roomiest()?, range, None)));
    let mut best = match outcome {
        Some(Ok(best)) => best,
        None => arrange(scope, range, None)?,
        Some(Err(refusal)) => {
            // One device is the group of one, so it needs no leave to ignore the split.
            let is_optional = scope.request.constraints.is_split_optional;
            match any(scope, range, grouping) {
                Ok(mut other) if is_optional || is_on_one_device(&other) => {
                    other.notes.push(Note::SplitIgnored(refusal));
                    other
                }
                _ => return Err(refusal),
            }
        }
    };
    best.notes.extend(grouping.binding_limit().map(Note::FewerRanks));
    Ok(best)
}

fn is_on_one_device(Arrangement { scope, layout, .. }: &Arrangement) -> bool {
    layout.stages.len() == 1 && layout.experts.is_none() && !scope.has_groups()
}

fn has_no_obstacle(scope: &Scope) -> bool {
    scope.members.iter().filter_map(|member| member.group.as_ref()).all(|group| {
        let ranks = &group.participants;
        let cluster = &scope.request.cluster;
        (0..ranks.len()).all(|at| groups::obstacle(cluster, &ranks[at], &ranks[..at]).is_none())
    })
}

/// Returns the arrangement of each scope in which one fits that gives work to a group.
fn with_groups<'a>(range: &PoolRange, scopes: &[Scope<'a>]) -> Vec<Arrangement<'a>> {
    let uses_group = |Arrangement { scope, layout, .. }: &Arrangement| {
        layout.stages.iter().any(|stage| scope.members[stage.device].group.is_some())
    };
    // Explaining a shortfall takes far longer than finding it.
    let fitting = scopes.iter().filter(|scope| pack(&scope.problem(range.min)).is_ok());
    fitting.filter_map(|scope| arrange(scope, range, None).ok()).filter(uses_group).collect()
}

/// Returns the cheapest of `first` and its rivals. If there is none, the refusal is that of `first`.
fn with_rivals<'a>(
    range: &PoolRange,
    first: Result<Arrangement<'a>, Refusal>,
    mut rivals: Vec<Arrangement<'a>>,
) -> Result<Arrangement<'a>, Refusal> {
    match first {
        Ok(first) => {
            rivals.insert(0, first);
            Ok(take_cheapest(range, rivals))
        }
        Err(refusal) => cheapest(range, rivals).ok_or(refusal),
    }
}

fn cheapest<'a>(range: &PoolRange, all: Vec<Arrangement<'a>>) -> Option<Arrangement<'a>> {
    (!all.is_empty()).then(|| take_cheapest(range, all))
}

fn take_cheapest<'a>(range: &PoolRange, mut all: Vec<Arrangement<'a>>) -> Arrangement<'a> {
    let facts: Vec<_> = all.iter().map(|own| own.layout.facts(range)).collect();
    let mut best = all.swap_remove(cost::cheapest(&facts));
    let is_roomier = |other: &Arrangement| {
        other.layout.kv_pages > best.layout.kv_pages
            && other.scope.has_mtp_head == best.scope.has_mtp_head
    };
    if all.iter().any(is_roomier) {
        best.layout.pool_limit = PoolLimit::Speed;
    }
    best
}

/// Returns the cheapest layout on the members of one scope, with the MTP head if that pays.
fn arrange<'a>(
    scope: &Scope<'a>,
    range: &PoolRange,
    cut: Option<&[CutEntry]>,
) -> Result<Arrangement<'a>, Refusal> {
    let request = scope.request;
    let mut notes = Vec::new();
    let mut layout = best_layout(scope, range, cut)?;
    if request.constraints.drafter == Drafter::MtpHead && request.model.mtp_states.is_some() {
        if let Ok(with_head) = best_layout(&scope.with_mtp_head(true), range, cut) {
            layout = sizing::cheapest(range, with_head, layout);
        }
        if !layout.problem.has_mtp_head {
            notes.push(Note::MtpHeadLeftOut);
        }
    }
    Ok(Arrangement { scope: scope.with_mtp_head(layout.problem.has_mtp_head), layout, notes })
}

fn best_layout(
    scope: &Scope,
    range: &PoolRange,
    cut: Option<&[CutEntry]>,
) -> Result<Layout, Refusal> {
    let split = scope.request.constraints.split;
    if split == Split::Experts && scope.experts.is_none() {
        return Err(Refusal::NoExperts);
    }
    let stages = cut.map(|entries| fixed_cut::stages(scope, entries, range.needed));
    let stages = stages.transpose().map_err(Refusal::Cut)?;
    let workers = match split {
        Split::Experts if scope.nodes().count() > 1 => WorkerPolicy::All,
        Split::Auto | Split::Tensor if cut.is_none() => WorkerPolicy::WhereCheaper,
        _ => WorkerPolicy::None,
    };
    let stages = stages.as_deref();
    sizing::best_layout(scope, range, ExpertConstraints { workers, stages })
        .map_err(|shortfall| Refusal::Memory(Box::new(explain(scope, range, stages, &shortfall))))
}

/// Works out where the memory is short, and what would fit.
fn explain(
    scope: &Scope,
    range: &PoolRange,
    fixed_stages: Option<&[Stage]>,
    shortfall: &Shortfall,
) -> MemoryShortfall {
    let problem = scope.min_problem(range.min);
    let closest = &shortfall.closest;
    let mut overfilled = Vec::new();
    for budget in problem.budgets(closest) {
        let participants = scope.members[budget].participants();
        for (own, needed_bytes) in
            participants.iter().zip(scope.used_bytes(&problem, budget, closest))
        {
            let free_bytes = own.device.free_bytes;
            if needed_bytes > free_bytes {
                overfilled.push(Overfilled { device: own.id, needed_bytes, free_bytes });
            }
        }
    }
    // The search counts a group as if all of its ranks were as full as the fullest.
    let lacking = overfilled.iter().map(|own| own.needed_bytes - own.free_bytes);
    let lacking_bytes = lacking.fold(0, u64::saturating_add);
    let is_inflated = scope.has_groups() && lacking_bytes > 0;
    let fits_ungrouped = || pack(&scope.ungrouped().min_problem(range.min)).is_ok();
    let smaller_pool = most_pages(1, range.min, |pages| match fixed_stages {
        Some(stages) => fit_only(stages)(&scope.min_problem(pages)),
        None => pack(&scope.min_problem(pages)),
    });
    let weights =
        closest.iter().map(|stage| problem.weight_bytes(stage.device, stage.layers.clone()));
    MemoryShortfall {
        bytes: if is_inflated { lacking_bytes } else { shortfall.bytes },
        weight_bytes: weights.fold(0, u64::saturating_add),
        kv_bytes: problem.kv_bytes(problem.all_layers()),
        leaves_experts_out: scope.experts.is_some(),
        kv_tokens: tokens_in(range.min),
        overfilled,
        devices: scope.members.iter().flat_map(Member::ranks).map(|rank| rank.device).collect(),
        excluded: scope.excluded.clone(),
        fits_without_cut: fixed_stages.is_some() && fits_ungrouped(),
        fits_without_split: fixed_stages.is_none() && scope.has_groups() && fits_ungrouped(),
        fitting_kv_tokens: smaller_pool.ok().map(|(pages, _)| tokens_in(pages)),
        fitting_kv_type: scope.fitting_kv_type(range.min),
    }
}
