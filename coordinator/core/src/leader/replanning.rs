//! The plan that a model gets when no user has asked for one: after a loss, a pause or a restart.

use bytesize::ByteSize;
use covey_proto::{Failure, PAGE_TOKENS};

use super::{instance::Instance, prefetching::Wants, world::World};
use crate::planning::{self, PlanInput, Planned, StoredContext};

/// While nodes that were lost may still come back, a plan downloads no more than this.
const SMALL_FETCH_BYTES: u64 = 512 << 20;

/// Streams wait this much longer than a recomputation would take, to keep the prefix cache.
const CACHE_WORTH_S: f64 = 0.5;

/// What the planner makes of a profile request.
pub enum Verdict {
    Plan(Box<Planned>),
    /// Only a download would serve it, and the nodes that would spare that may yet come.
    Wait(String),
}

/// A plan that waits to take over from a running one.
pub struct Successor {
    pub planned: Planned,
    /// Whether it takes over the KV.
    pub keeps_state: bool,
    /// What its nodes fetch first, while the running one serves.
    pub wants: Wants,
}

/// Plans for the whole of the stored context if any nodes can hold that, and else for what they can.
pub fn decide(input: &PlanInput, world: &World) -> Result<Verdict, Failure> {
    let StoredContext::Whole(tokens) = input.context else { return plan_steadily(input, world) };
    let partial = || PlanInput { context: StoredContext::Partial(tokens), ..input.clone() };
    plan_steadily(input, world).or_else(|_| plan_steadily(&partial(), world))
}

/// Plans without the nodes that keep dropping out, unless they are needed.
fn plan_steadily(input: &PlanInput, world: &World) -> Result<Verdict, Failure> {
    let mut steady = input.clone();
    for &node in world.roster.keys().filter(|&&node| world.members.is_flapping(node, world.now)) {
        steady.set_aside(node, "it has dropped out several times, and is held back for now");
    }
    let is_narrower = steady.candidates.len() < input.candidates.len();
    let narrow = is_narrower.then(|| around_hand_cut(&steady).ok()).flatten();
    let planned = narrow.map_or_else(|| around_hand_cut(input), Ok)?;

    let awaited = world.members.awaited(world.now);
    let bytes = planned.download_bytes();
    if awaited.nodes == 0 || bytes <= if awaited.is_cold { 0 } else { SMALL_FETCH_BYTES } {
        return Ok(Verdict::Plan(Box::new(planned)));
    }
    let mut prefetched = input.clone();
    for node in input.candidates.iter().filter(|node| !node.has_all_weights()) {
        prefetched.set_aside(node.id, "it would fetch weights that a node which is away may have");
    }
    Ok(match around_hand_cut(&prefetched).ok().filter(|it| it.download_bytes() == 0) {
        Some(planned) => Verdict::Plan(Box::new(planned)),
        None => Verdict::Wait(format!(
            "it waits up to {} s for {} more of its nodes, before it fetches {}",
            awaited.longest.as_secs(),
            awaited.nodes,
            ByteSize(bytes),
        )),
    })
}

/// Plans as asked; but a cut by hand gives way while its nodes are missing, rather than leave the
/// model unserved.
fn around_hand_cut(input: &PlanInput) -> Result<Planned, Failure> {
    match planning::plan(input) {
        Err(failure) if !input.options.layers.is_empty() => {
            let mut free = input.clone();
            free.options.layers.clear();
            let mut planned = planning::plan(&free)?;
            planned.summary.notes.push(format!("--layers is set aside for now: {failure}"));
            Ok(planned)
        }
        outcome => outcome,
    }
}

impl Successor {
    /// Keeps the KV where that is possible, and copying it is quicker than computing it again.
    pub fn new(running: &Instance, best: Planned, input: &PlanInput) -> Self {
        let target = planning::handover(input, &running.planned, &best);
        let target = target.filter(|target| is_worth_copying(running, target, input));
        let keeps_state = target.is_some();
        tracing::info!(keeps_state, "model {:?} is changing nodes", input.name);
        let planned = target.unwrap_or(best);
        let readers = &planned.plan.model_revision().readers;
        let fetches = planned.download_bytes() > 0 && planned.plan.experts.is_none();
        let mut wants = Wants::new();
        for stage in planned.plan.stages.iter().filter(|_| fetches) {
            if let Some(node) = stage.node.filter(|node| !readers.contains(node)) {
                wants.entry(node).or_default().push(stage.layers());
            }
        }
        Self { planned, keeps_state, wants }
    }
}

fn is_worth_copying(running: &Instance, target: &Planned, input: &PlanInput) -> bool {
    let Some(report) = running.report() else { return false };
    let old = &running.planned;
    let nodes = target.plan.nodes();
    let written = f64::from(report.written_pages);
    let stages = old.plan.stages.iter().zip(&old.summary.stages);
    let copy_s = stages.filter_map(|(stage, shown)| {
        let donor = stage.node.filter(|node| !nodes.contains(node))?;
        let links = nodes.iter().filter_map(|&to| input.links.get(&(donor, to)));
        let rate = links.map(|link| link.bytes_per_second).reduce(f64::min).unwrap_or(0.0);
        Some(shown.kv_bytes as f64 * written / f64::from(old.plan.kv_pages()) / rate.max(1.0))
    });
    // With nothing running, it is the prefix cache that would be lost.
    let tokens = match report.running_tokens {
        0 => written * f64::from(PAGE_TOKENS),
        running => running as f64,
    };
    copy_s.sum::<f64>()
        <= CACHE_WORTH_S + tokens / target.summary.predicted_prefill_tokens_per_second
}
