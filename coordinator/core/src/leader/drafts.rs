//! Plans a model together with its draft model, which runs as a second pipeline of its deployment.

use covey_proto::{
    Failure, FailureKind,
    peer::{Drafting, LoadOptions, Plan, WantedModel},
};

use super::{
    profiling::{ModelProfiles, plan_input},
    world::{Usage, add_usage},
};
use crate::planning::{self, PlanInput, Planned};

/// A draft model's KV pool takes memory from its model, so it has no more tokens than this.
const MAX_KV_TOKENS: u32 = 8192;

/// It leaves the first stage's node for one that is at least this fast, to draft while that works.
const MIN_SPEED_AWAY: f64 = 0.85;

/// What is wanted of the draft model of this one, if it has one.
pub fn wanted_for(model: &WantedModel) -> Option<WantedModel> {
    let own = model.options.as_ref()?;
    let tokens = own.kv_tokens.or(own.context.map(|it| it.saturating_mul(2)));
    let options = LoadOptions {
        kv_tokens: Some(tokens.unwrap_or(u32::MAX).clamp(1, MAX_KV_TOKENS)),
        parallel: own.parallel,
        drafting: Some(Drafting { is_off: true, ..Drafting::default() }),
        no_protect: true,
        ..LoadOptions::default()
    };
    let source = Some(own.drafting.as_ref()?.model.clone()?);
    Some(WantedModel { source, options: Some(options), ..WantedModel::default() })
}

/// Plans a draft model and then its model, in the memory that `others` leave.
pub fn plan_both(
    (draft, draft_previous): (ModelProfiles, Option<Plan>),
    (mut model, previous): (ModelProfiles, Option<Plan>),
    others: &Usage,
) -> Result<[(Planned, WantedModel); 2], Failure> {
    let [small, large] = [&draft, &model].map(|it| it.input.candidates.first().map(|it| &it.costs));
    if small.zip(large).is_some_and(|(a, b)| a.vocabulary_digest != b.vocabulary_digest) {
        let source = draft.wanted.source.unwrap_or_default();
        let message = format!(
            "{source} has another vocabulary than {}, so it cannot draft for it; choose a small model of the same family",
            model.input.name
        );
        return Err(Failure::new(FailureKind::Invalid, message));
    }
    let input = |profiles: &ModelProfiles, beside: Option<&Planned>, previous| {
        let mut usage = others.clone();
        beside.into_iter().for_each(|planned| add_usage(&mut usage, &planned.bytes));
        plan_input(profiles.clone(), &usage, previous)
    };
    let blame = |failure: Failure| match failure.kind() {
        FailureKind::Unavailable => {
            Failure { message: format!("{failure}; or load it without --draft"), ..failure }
        }
        _ => failure,
    };
    let near = planning::plan(&input(&draft, None, draft_previous)).map_err(blame)?;
    model.input.options.drafting.get_or_insert_default().model_token_us =
        (1e6 / speed(&near)).round();
    model.wanted.options = Some(model.input.options.clone());
    let planned = planning::plan(&input(&model, Some(&near), previous)).map_err(blame)?;
    let away = away_from_first_stage(input(&draft, Some(&planned), None), &planned);
    let placed = away.filter(|it| speed(it) >= MIN_SPEED_AWAY * speed(&near)).unwrap_or(near);
    Ok([(placed, draft.wanted), (planned, model.wanted)])
}

fn away_from_first_stage(mut input: PlanInput, model: &Planned) -> Option<Planned> {
    let [first, _, ..] = model.plan.stages[..] else { return None };
    input.set_aside(first.node?, "it runs the first stage, beside which the drafts are made");
    planning::plan(&input).ok()
}

fn speed(planned: &Planned) -> f64 {
    planned.summary.predicted_tokens_per_second
}
