//! From a [`Request`] to a [`Plan`]: proposes candidates, and lets the cost function choose.
//!
//! There are too many combinations to search them all. So a candidate that the cost function would
//! rank behind one that has been found already, whatever its speed, is never searched for.
//!
//! - `kv_pool`: the contexts and sizes of KV pool that the constraints allow.
//! - `scope`: the devices that one search considers, and the problems that they pose.
//! - `fixed_cut`: the stages of a user's cut.
//! - `sizing`: the KV pool, the stages and the place of the experts.
//! - `grouping`: the tensor groups that are worth a search.
//! - `arrangement`: chooses between those and single devices, with or without the MTP head.
//! - `candidate`: adds the sources of the weights.
//! - `protection`: the spare copies of the chosen candidate.
//! - `reasons`: why the other devices have no work.
//! - `report`: the chosen candidate's forecast and memory.
//! - `migration`: the candidates that take over the KV of a running plan.
//! - `faster_links`: what a tensor group would make of a better network.

mod arrangement;
mod candidate;
mod faster_links;
mod fixed_cut;
mod grouping;
mod kv_pool;
mod migration;
mod protection;
mod reasons;
mod report;
mod scope;
mod sizing;

pub use self::faster_links::{ETHERNETS, Ethernet, FasterLink, faster_links};
use self::{
    candidate::{Candidate, cheapest, exclude},
    kv_pool::PoolRange,
};
use crate::{
    cluster::{DeviceId, NodeId},
    cost::{self, Facts, is_premature},
    plan::{Note, Plan},
    refusal::{Exclusion, Exclusions, Refusal},
    request::{Drafter, Request},
};

/// Places a model. The same request always gives the same answer.
///
/// # Errors
///
/// If the constraints contradict the model, or these nodes cannot hold it or get its weights.
///
/// # Panics
///
/// If a device, or a packed KV type, does not have an entry for each layer of the model.
pub fn plan(request: &Request) -> Result<Plan, Refusal> {
    best(request, &Exclusions::new()).map(|candidate| report::plan(&candidate))
}

/// The plans of a model and of its draft model, which fit in memory together.
#[derive(Clone, Debug)]
pub struct DraftedPlans {
    /// The plan of the model.
    pub model: Plan,
    /// The plan of its draft model.
    pub draft: Plan,
    /// The time for one drafted token that the model's plan counts on.
    pub draft_token_us: f64,
}

/// Which of a model and its draft model cannot be placed, and why.
#[derive(Clone, Debug)]
pub enum DraftedRefusal {
    /// The model cannot be placed beside its draft model.
    Model(Refusal),
    /// The draft model cannot be placed.
    Draft(Refusal),
}

/// Places a model together with its draft model. Both requests offer the same memory.
///
/// The draft model is small, and the model's plan depends on its speed, so it is placed first. Once
/// the model's first stage is known, the draft model may be better off on another node.
///
/// # Errors
///
/// If either of them cannot be placed.
pub fn plan_with_draft(model: &Request, draft: &Request) -> Result<DraftedPlans, DraftedRefusal> {
    let first_draft = best(draft, &Exclusions::new()).map_err(DraftedRefusal::Draft)?;
    let mut draft_plan = report::plan(&first_draft);
    let draft_token_us = draft_plan.forecast.token_us.round();
    let mut model = beside(model, &draft_plan);
    model.constraints.drafter = Drafter::Model { token_us: draft_token_us };
    let model_plan = plan(&model).map_err(DraftedRefusal::Model)?;

    // With one stage, the model has nothing to do while the next drafts are made.
    if let [first_stage, _, ..] = &model_plan.stages[..] {
        let busy_node = first_stage.first_device().node;
        let elsewhere = Request { previous: Vec::new(), ..beside(draft, &model_plan) };
        let excluded = exclude(&elsewhere, Exclusion::RunsTargetModel, |node| node.id == busy_node);
        if let Ok(second_draft) = best(&elsewhere, &excluded) {
            let facts = [&first_draft, &second_draft].map(|draft| draft_facts(draft, busy_node));
            if cost::cheapest(&facts) == 1 {
                draft_plan = report::plan(&second_draft);
            }
        }
    }
    Ok(DraftedPlans { model: model_plan, draft: draft_plan, draft_token_us })
}

fn draft_facts(draft: &Candidate, busy_node: NodeId) -> Facts {
    Facts { drafts_beside_model: draft.nodes().contains(&busy_node), ..draft.facts() }
}

/// Returns the same request in the memory that another model's plan leaves.
fn beside(request: &Request, other: &Plan) -> Request {
    let mut request = request.clone();
    for node in &mut request.cluster.nodes {
        for device in &mut node.devices {
            if let Some(used) = other.memory.get(&DeviceId { node: node.id, number: device.number })
            {
                device.free_bytes = device.free_bytes.saturating_sub(used.bytes);
            }
        }
    }
    request
}

/// Returns the cheapest candidate that uses no `excluded` device.
fn best<'a>(request: &'a Request, excluded: &Exclusions) -> Result<Candidate<'a>, Refusal> {
    let range = PoolRange::new(request);
    let mut best = match (with_pool(request, range, excluded), range.short_of_context()) {
        (Err(_), Some(short_range)) => with_pool(request, short_range, excluded)?,
        (outcome, _) => outcome?,
    };
    if let Some(running) = &request.running {
        best = cheapest(best, migration::candidates(request, running));
    }
    let download_bytes = best.download_bytes();
    if is_premature(download_bytes, request.cluster.awaited) {
        return Err(Refusal::Premature { download_bytes });
    }
    Ok(best)
}

/// Returns the cheapest candidate whose KV pool is in `range`.
fn with_pool<'a>(
    request: &'a Request,
    range: PoolRange,
    excluded: &Exclusions,
) -> Result<Candidate<'a>, Refusal> {
    let without = |more: Exclusions| {
        let excluded = more.into_iter().chain(excluded.clone()).collect();
        on_devices(request, range, excluded)
    };
    let flaky = exclude(request, Exclusion::Flaky, |node| node.is_flaky);
    let best = if flaky.is_empty() {
        without(flaky)?
    } else {
        without(flaky).or_else(|_| without(Exclusions::new()))?
    };
    if !is_premature(best.download_bytes(), request.cluster.awaited) {
        return Ok(best);
    }
    let unstocked = exclude(request, Exclusion::WouldDownload, |node| !node.disk.has_all_weights());
    Ok(cheapest(best, without(unstocked)))
}

/// Returns the cheapest candidate on the devices that are not `excluded`. It follows the user's cut,
/// unless that is optional and cannot be followed.
fn on_devices(
    request: &Request,
    range: PoolRange,
    excluded: Exclusions,
) -> Result<Candidate<'_>, Refusal> {
    let Some(cut) = &request.constraints.cut else {
        return Candidate::search(request, range, excluded, None);
    };
    match Candidate::search(request, range, excluded.clone(), Some(&cut.entries)) {
        Err(refusal) if cut.is_optional => {
            let mut candidate = Candidate::search(request, range, excluded, None)?;
            candidate.notes.push(Note::CutIgnored(refusal));
            Ok(candidate)
        }
        outcome => outcome,
    }
}
