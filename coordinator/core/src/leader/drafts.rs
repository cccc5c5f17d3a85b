//! A model's draft model: one more entry of the catalog, which only that model's scheduler calls.

use std::time::Duration;

use covey_proto::{
    Body, Failure, FailureKind,
    peer::{Draft, Drafting, LoadOptions, Plan, WantedModel, draft},
};

use super::{
    Leader, World,
    deployment::plan_input,
    profiling::ModelProfiles,
    world::{Usage, add_usage},
};
use crate::{
    action::{DRAFTS, Outbox},
    catalog::Catalog,
    planning::{self, DRAFT_SUFFIX, PlanInput, Planned},
};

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

/// Unloads the draft models that no model has any more, and loads those that are missing.
pub fn reconcile(catalog: &mut Catalog, world: &World) {
    let is_orphan = |name: &&str| {
        name.strip_suffix(DRAFT_SUFFIX)
            .is_some_and(|it| catalog.get(it).and_then(wanted_for).is_none())
    };
    let orphans: Vec<_> =
        catalog.wanted().map(|(name, _)| name).filter(is_orphan).map(String::from).collect();
    orphans.iter().for_each(|name| catalog.put(name, None, world.me));
    let wanted = catalog.wanted().filter_map(|(name, it)| Some((name, wanted_for(it)?)));
    let wanted: Vec<_> = wanted.map(|(name, it)| (planning::draft_name(name), it)).collect();
    for (name, draft) in wanted {
        if catalog.get(&name).is_none() {
            catalog.put(&name, Some(draft), world.me);
        }
    }
}

/// A draft model is unloaded only with its model.
pub fn check_not_in_use(names: &[String], catalog: &Catalog) -> Result<(), Failure> {
    let drafts = names.iter().filter(|name| catalog.get(name).is_some());
    let mut models = drafts.filter_map(|name| name.strip_suffix(DRAFT_SUFFIX));
    let Some(model) = models.find(|model| !names.iter().any(|name| name == model)) else {
        return Ok(());
    };
    let message = format!("it drafts for {model:?}; unload that, or load it again without --draft");
    Err(Failure::new(FailureKind::Invalid, message))
}

/// A message between two schedulers, as it travels.
pub fn draft(body: Body) -> Draft {
    let body = match body {
        Body::Submit(it) => Some(draft::Body::Submit(it)),
        Body::Cancel(it) => Some(draft::Body::Cancel(it)),
        Body::Generated(it) => Some(draft::Body::Generated(it)),
        _ => None,
    };
    Draft { body }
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

impl Leader {
    /// Takes a message from one of its schedulers to another.
    pub fn handle_draft(&mut self, Draft { body }: Draft, now: Duration, out: &mut Outbox) {
        match body {
            Some(draft::Body::Submit(mut submit)) => {
                let wanted = self.deployments.get(&submit.model).map(|it| &it.wanted);
                submit.header_digest =
                    wanted.map(|it| it.header_digest.clone()).unwrap_or_default();
                self.handle_submit(DRAFTS, submit, now, out);
            }
            Some(draft::Body::Cancel(cancel)) => {
                self.handle_cancel(DRAFTS, cancel.request, now, out)
            }
            Some(draft::Body::Generated(generated)) => {
                for pipeline in self.pipelines() {
                    pipeline
                        .drive(now, out, |scheduler| scheduler.on_drafted(generated.clone(), now));
                }
            }
            None => {}
        }
    }
}
