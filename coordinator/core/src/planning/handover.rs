//! A plan that can take over the KV of a running one, some of whose nodes take no more work.
//!
//! Every other stage keeps its layers, and the pools keep their sizes. The layers that are given up
//! go to their neighbours, or to a node that has none. No GPU takes part: its pools take their
//! memory at once, so it has no room for an old and a new one.

use std::ops::Range;

use covey_proto::{
    NodeId, PAGE_TOKENS,
    peer::{LayerCount, LoadOptions, Split},
};

use super::{PlanInput, Planned, StoredContext, plan};

/// Its decode may be this much slower than that of the best plan, which would recompute the KV.
const MAX_SLOWDOWN: f64 = 1.5;

type Cut = Vec<(NodeId, Range<usize>)>;

/// The fastest such plan, if one fits and is nearly as fast as `best`.
pub fn handover(input: &PlanInput, old: &Planned, best: &Planned) -> Option<Planned> {
    if old.plan.uses_gpu() || best.plan.capacity() > old.plan.capacity() {
        return None;
    }
    let stages = old.plan.stages.iter().filter_map(|stage| Some((stage.node?, stage.layers())));
    let (stages, stays): (Cut, _) =
        (stages.collect(), |node| input.candidates.iter().any(|it| it.id == node));
    let idle = input
        .candidates
        .iter()
        .map(|it| it.id)
        .filter(|&it| stages.iter().all(|(own, _)| *own != it));
    let to_idle = idle.filter_map(|node| {
        let mut cut = stages.clone();
        cut.iter_mut().find(|(own, _)| !stays(*own))?.0 = node;
        Some(closed(&cut, &stays, 0.5))
    });
    let mut cuts: Vec<_> = [0.0, 0.5, 1.0].map(|share| closed(&stages, &stays, share)).into();
    cuts.extend(to_idle);
    cuts.retain(|cut| !cut.is_empty());
    cuts.dedup();

    let speed = |planned: &Planned| planned.summary.predicted_tokens_per_second;
    let plans = cuts.iter().filter_map(|cut| along(input, old, cut));
    let mut planned = plans.max_by(|a, b| speed(a).total_cmp(&speed(b)))?;
    planned.summary.unused.clone_from(&input.left_out);
    planned.pool.min_pages = best.pool.min_pages;
    (speed(&planned) * MAX_SLOWDOWN >= speed(best)).then_some(planned)
}

/// The stages that stay, grown over the gaps between them. The earlier gets `share` of each.
fn closed(stages: &Cut, stays: &impl Fn(NodeId) -> bool, share: f64) -> Cut {
    let end = stages.last().map_or(0, |(_, layers)| layers.end);
    let mut cut: Cut = stages.iter().filter(|(node, _)| stays(*node)).cloned().collect();
    let mut start = 0;
    for index in 0..cut.len() {
        let own_end = cut[index].1.end;
        let gap = cut.get(index + 1).map(|(_, next)| next.start - own_end);
        cut[index].1 = start..gap.map_or(end, |gap| own_end + (gap as f64 * share) as usize);
        start = cut[index].1.end;
    }
    cut
}

fn along(input: &PlanInput, old: &Planned, cut: &Cut) -> Option<Planned> {
    let count = |(node, layers): &(NodeId, Range<usize>)| {
        let node = input.candidates.iter().find(|it| it.id == *node)?.name.clone();
        Some(LayerCount { node, count: layers.len() as u32 })
    };
    let split = if old.plan.calls().next().is_some() { Split::Experts } else { Split::Auto };
    let options = LoadOptions {
        layers: cut.iter().map(count).collect::<Option<_>>()?,
        context: None,
        kv_tokens: Some(old.plan.kv_pages().saturating_mul(PAGE_TOKENS)),
        split: split.into(),
        ..input.options.clone()
    };
    let context = StoredContext::Partial(old.plan.context);
    let mut input = PlanInput { options, context, ..input.clone() };
    input.candidates.iter_mut().for_each(|candidate| candidate.costs.devices.truncate(1));
    plan(&input)
        .ok()
        .filter(|it| it.plan.cache_groups == old.plan.cache_groups && it.plan.mtp == old.plan.mtp)
}
