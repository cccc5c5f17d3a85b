//! The step limits and the scheduler's settings that follow from a plan.

use covey_cache::{Arithmetic, PrefixKey};
use covey_proto::{
    Epoch, MAX_STEP_ROWS,
    peer::{Plan, PlannedStage, StepLimits},
};
use prost::Message;

use crate::{
    planning::Planned,
    scheduler::{DraftConfig, SchedulerConfig},
};

/// The settings of the scheduler for a plan that runs under `epoch`.
pub fn scheduler_config(epoch: Epoch, planned: &Planned, prefix_cache: bool) -> SchedulerConfig {
    let Planned { plan, cache, parallel, vocabulary_size, .. } = planned;
    let limits = step_limits(plan);
    let groups = plan.stages.iter().filter(|stage| stage.is_group()).count();
    SchedulerConfig {
        epoch,
        stages: plan.stages.len(),
        groups,
        // A group's second step is for prefill alone, since streams in two steps read each weight twice.
        concurrent_steps: if groups > 0 { 1 } else { limits.concurrent_steps as usize },
        full_rows: plan.experts.is_some().then_some(limits.max_rows as usize),
        context: plan.context,
        cache: cache.clone(),
        parallel: *parallel,
        vocabulary_size: *vocabulary_size,
        prefix_cache,
        drafts: draft_config(planned),
        settings_digest: planned.settings_digest(),
        key_root: key_root(plan, &planned.settings_digest()),
    }
}

/// The key that a plan's content keys start from.
fn key_root(plan: &Plan, settings_digest: &[u8]) -> PrefixKey {
    if !plan.is_approximate {
        return PrefixKey::root(settings_digest, Arithmetic::Exact);
    }
    let placement: Vec<_> =
        plan.stages.iter().flat_map(Message::encode_length_delimited_to_vec).collect();
    PrefixKey::root(settings_digest, Arithmetic::Approximate(&placement))
}

fn draft_config(Planned { plan, drafting, forecast, .. }: &Planned) -> DraftConfig {
    DraftConfig {
        depth: if drafting.is_off { Some(0) } else { drafting.depth },
        spans_in_flight: drafting.windows,
        model_token_us: drafting.model.is_some().then_some(drafting.model_token_us),
        has_mtp_head: plan.mtp,
        token_us: forecast.token_us,
        row_us: forecast.row_us,
    }
}

/// The limits that a plan's scheduler keeps to, and that its stages are told.
///
/// With experts held apart, a stage has buffers for twice [`MAX_STEP_ROWS`]. If it calls expert
/// workers, it spends them on two steps, and runs one while the other waits. If it only reads experts
/// from its disk, it spends them on one step, which spreads each read over twice the tokens. A tensor
/// group runs two steps too, so that one's gathers travel while the other computes.
pub fn step_limits(plan: &Plan) -> StepLimits {
    if plan.calls().next().is_some() || plan.stages.iter().any(PlannedStage::is_group) {
        StepLimits { max_rows: MAX_STEP_ROWS, concurrent_steps: 2 }
    } else if plan.experts.is_some() {
        StepLimits { max_rows: 2 * MAX_STEP_ROWS, concurrent_steps: 1 }
    } else {
        StepLimits { max_rows: MAX_STEP_ROWS, concurrent_steps: 1 }
    }
}
