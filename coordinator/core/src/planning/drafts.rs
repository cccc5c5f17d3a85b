//! What a plan makes of drafts: whether to hold an MTP head, and what a draft model gains.

use covey_placement::{Drafts, Problem, Stage};
use covey_proto::{Failure, MAX_DRAFT_DEPTH, peer::Drafting};

use super::{PlanInput, Planned, fitting::Fit, invalid, place};
use crate::scheduler::DraftConfig;

/// What a small model of the same family is taken to achieve.
const ASSUMED: Drafts = Drafts { acceptance: 0.65, rows: 3 };

/// An MTP head is held if the plan keeps this much of its speed, and of its KV pool.
const MIN_KEPT: f64 = 0.9;

const MAX_WINDOWS: u32 = 16;

fn flags(input: &PlanInput) -> Drafting {
    input.options.drafting.clone().unwrap_or_default()
}

/// What the cost function counts on. The gain of copying depends on the text alone, and that of an
/// MTP head has not been measured, so neither counts.
pub(super) fn counted(input: &PlanInput) -> Option<Drafts> {
    flags(input).model.map(|_| ASSUMED)
}

/// The plan with the model's MTP head where that costs little, and else without.
pub(super) fn place_with_head(input: &PlanInput) -> Result<Planned, Failure> {
    let Drafting { is_off, model, depth, windows, .. } = flags(input);
    if depth > Some(MAX_DRAFT_DEPTH) || windows.is_some_and(|it| !(1..=MAX_WINDOWS).contains(&it)) {
        return Err(invalid(format!(
            "--draft-depth may be at most {MAX_DRAFT_DEPTH}, and --draft-windows from 1 to {MAX_WINDOWS}"
        )));
    }
    let mut plain = place(input, false)?;
    if is_off
        || model.is_some()
        || depth == Some(0)
        || input.candidates.iter().any(|it| it.costs.mtp.is_none())
    {
        return Ok(plain);
    }
    let mut heavier = input.clone();
    for costs in heavier.candidates.iter_mut().map(|it| &mut it.costs) {
        if let Some((mtp, last)) = costs.mtp.as_ref().zip(costs.layers.last_mut()) {
            let packed = last.packed_states.values_mut().map(|sizes| &mut sizes.states);
            packed.chain([&mut last.states]).for_each(|states| states.extend(&mtp.states));
        }
        for device in &mut costs.devices {
            if let Some((mtp, head)) = device.mtp.as_ref().zip(device.head.as_mut()) {
                head.bytes = head.bytes.saturating_add(mtp.bytes);
                head.unsupported = head.unsupported.take().or(mtp.unsupported.clone());
            }
        }
    }
    let worth = |it: &Planned| [it.summary.predicted_tokens_per_second, it.plan.kv_pages().into()];
    let is_cheap = |it: &Planned| {
        worth(it).iter().zip(worth(&plain)).all(|(with, without)| *with >= MIN_KEPT * without)
    };
    Ok(place(&heavier, true).ok().filter(is_cheap).unwrap_or_else(|| {
        plain.summary.notes.push("the MTP head is left out, for lack of memory".into());
        plain
    }))
}

pub(super) fn config(
    input: &PlanInput,
    Fit { problem, stages, .. }: &Fit,
    mtp: bool,
) -> DraftConfig {
    let Drafting { is_off, model, depth, windows, model_token_us } = flags(input);
    DraftConfig {
        depth: if is_off { Some(0) } else { depth },
        windows,
        model_token_us: model.map(|_| model_token_us),
        mtp,
        step_us: (problem.token_us(stages), problem.row_us(stages)),
    }
}

pub(super) fn note(input: &PlanInput, problem: &Problem, stages: &[Stage]) -> Option<String> {
    let drafts = counted(input)?;
    let speed = 1e6 / problem.drafted_token_us(stages, drafts, flags(input).model_token_us);
    let percent = 100.0 * drafts.acceptance;
    Some(format!(
        "if {percent:.0}% of the draft model's tokens are right, it makes {speed:.1} a second"
    ))
}
