//! The coordinator's side of planning. Every decision is made by `covey_placement`; this module
//! converts to and from the planner's types. There is no I/O and no clock here.
//!
//! - `input`: what the leader has gathered from the nodes and from the user.
//! - `gathered`: the planner's request, and the nodes behind its ids.
//! - `links`, `cut`: check the links' reports, and read `--layers`.
//! - `request`: checks the rest of the input, and turns it into the planner's request.
//! - `twins`: averages the measurements of nodes that have the same processor.
//! - `planned`: turns the planner's plan into the wire's, and keeps the figures that the leader needs.
//! - `depth`: predicts a plan's speeds late in a sequence.
//! - `wide`: gives a plan the wide weight layout, where memory is to spare.
//! - `refusals`: words the planner's refusals.
//! - `summary`: words a plan for `covey plan` and for status.

mod cut;
mod depth;
mod gathered;
mod input;
mod links;
mod planned;
mod refusals;
mod request;
mod summary;
#[cfg(test)]
mod tests;
mod twins;
mod wide;

use covey_placement::{DraftedRefusal, Refusal};
use covey_proto::{Failure, FailureKind, admin::ExpertUsageResponse};

use self::{gathered::Gathered, wide::Reload};
pub use self::{
    input::{PlanInput, ProfiledNode, Recovery},
    links::seems_wireless,
    planned::{Planned, PoolCost},
};

/// What comes of planning a model again.
pub enum Replanned {
    /// This is the best plan for now.
    Plan(Box<Planned>),
    /// Every plan needs a download that the awaited nodes may make needless.
    Premature {
        /// What the best plan would download.
        download_bytes: u64,
    },
}

/// The plans of a model and of its draft model.
pub struct PlannedWithDraft {
    /// The model's plan. Its `drafting` has the draft model's time for a token.
    pub model: Planned,
    /// The draft model's plan.
    pub draft: Planned,
}

/// Places a model as its user asks.
///
/// # Errors
///
/// `Invalid` when the flags contradict each other or the model, and `Unavailable` when these nodes
/// cannot hold the model or get its weights.
pub fn plan(input: &PlanInput) -> Result<Planned, Failure> {
    let gathered = Gathered::new(input, None)?;
    match covey_placement::plan(&gathered.request) {
        Ok(plan) => Ok(widen(input, finish_for_user(&gathered, &plan), Reload::Allowed)),
        Err(refusal) => Err(refusals::failure(&gathered, &refusal)),
    }
}

/// Places a model when no user has asked: after a loss, a pause, a join or a restart. A cut that was
/// given with `--layers` then gives way, rather than leave the model unserved.
///
/// # Errors
///
/// The same as for [`plan`].
pub fn replan(input: &PlanInput, recovery: &Recovery) -> Result<Replanned, Failure> {
    let gathered = Gathered::new(input, Some(recovery))?;
    match covey_placement::plan(&gathered.request) {
        Ok(plan) => {
            let planned = widen(input, finish(&gathered, &plan), Reload::Avoided);
            Ok(Replanned::Plan(Box::new(planned)))
        }
        Err(Refusal::Premature { download_bytes }) => Ok(Replanned::Premature { download_bytes }),
        Err(refusal) => Err(refusals::failure(&gathered, &refusal)),
    }
}

/// Places a model together with its draft model. Both inputs offer the same memory.
///
/// # Errors
///
/// The same as for [`plan`], and `Invalid` if the two have different vocabularies.
pub fn plan_with_draft(model: &PlanInput, draft: &PlanInput) -> Result<PlannedWithDraft, Failure> {
    let model = Gathered::new(model, None)?;
    let draft = Gathered::new(draft, None).map_err(refusals::blame_draft)?;
    if model.profile.vocabulary_digest != draft.profile.vocabulary_digest {
        return Err(refusals::other_vocabulary(&model, &draft));
    }
    let plans =
        covey_placement::plan_with_draft(&model.request, &draft.request).map_err(|why| {
            refusals::blame_draft(match &why {
                DraftedRefusal::Model(refusal) => refusals::failure(&model, refusal),
                DraftedRefusal::Draft(refusal) => refusals::failure(&draft, refusal),
            })
        })?;
    let mut planned = finish_for_user(&model, &plans.model);
    planned.drafting.model_token_us = plans.draft_token_us;
    Ok(PlannedWithDraft { model: planned, draft: finish(&draft, &plans.draft) })
}

/// Returns what the profiled nodes know of the use of a model's experts.
///
/// # Errors
///
/// `Invalid` for a model without experts, and `Unavailable` if no node's profile is usable.
pub fn usage(input: &PlanInput) -> Result<ExpertUsageResponse, Failure> {
    let profile = request::reference_profile(input)?;
    let layers = profile.layers.iter().map(|layer| layer.experts.unwrap_or_default()).collect();
    let Some(usage) = request::expert_usage(input, profile) else {
        let message = format!("{} has no experts; name a mixture-of-experts model", input.name);
        return Err(Failure::new(FailureKind::Invalid, message));
    };
    Ok(ExpertUsageResponse { layers, usage: Some(usage) })
}

/// A user who asks for a plan also hears what faster links would gain. That takes further searches,
/// which streams should not wait for after a loss.
fn finish_for_user(gathered: &Gathered, plan: &covey_placement::Plan) -> Planned {
    let mut planned = finish(gathered, plan);
    // A group that was asked for may be far slower than the planner's own choice on today's links.
    let mut request = gathered.request.clone();
    let is_forced = matches!(request.constraints.split, covey_placement::Split::Tensor);
    if is_forced {
        request.constraints.split = covey_placement::Split::Auto;
    }
    let own_choice = is_forced.then(|| covey_placement::plan(&request).ok()).flatten();
    let fastest = own_choice.as_ref().filter(|own| own.forecast.token_us < plan.forecast.token_us);
    let faster_links = covey_placement::faster_links(&request, fastest.unwrap_or(plan));
    planned.summary.faster_links = faster_links.iter().map(summary::faster_link).collect();
    planned
}

fn widen(input: &PlanInput, planned: Planned, reload: Reload) -> Planned {
    wide::widen(input, planned, reload, |pinned| {
        let gathered = Gathered::new(pinned, None).ok()?;
        Some(finish(&gathered, &covey_placement::plan(&gathered.request).ok()?))
    })
}

fn finish(gathered: &Gathered, plan: &covey_placement::Plan) -> Planned {
    Planned::new(gathered, plan, summary::of(gathered, plan))
}
