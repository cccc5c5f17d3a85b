//! The admin calls that need a profile request: `plan`, `load` and the experts' usage.
//!
//! A `load` changes nothing until it has a plan and, if it replaces a working model's weights, until
//! the new ones have passed a trial. It is undone if that plan never serves.

use covey_proto::{
    Failure, FailureKind, admin,
    peer::{ModelState, WantedModel, admin_reply::Reply},
};

use super::{
    Counter, Leader, World,
    caller::Caller,
    deployment::{Deployment, blame, plan_input},
    drafts,
    pipeline::{Breakdown, Pipeline},
    profiling::Profiling,
    trial::Trial,
};
use crate::{
    action::Outbox,
    catalog::Catalog,
    planning::{self, Planned},
};

/// More calls than this at once are refused.
const MAX_INQUIRIES: usize = 64;

/// A load fails once this many of its trials have.
const MAX_TRIALS: usize = 4;

/// A call whose profiles are under way.
pub struct PendingAdminCall {
    name: String,
    purpose: Purpose,
    caller: Caller,
    profiling: Profiling,
    draft_profiling: Option<Profiling>,
    trial: Option<Trial>,
    has_passed_trial: bool,
    /// Why its trials so far have failed.
    faults: Vec<Failure>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Plan,
    Load,
    ExpertUsage,
}

type Placed = (Planned, WantedModel);

impl PendingAdminCall {
    pub fn profilings(&mut self) -> impl Iterator<Item = &mut Profiling> {
        [&mut self.profiling].into_iter().chain(&mut self.draft_profiling)
    }

    pub fn trial(&self) -> Option<&Trial> {
        self.trial.as_ref()
    }

    pub fn trial_pipeline(&mut self) -> Option<&mut Pipeline> {
        self.trial.as_mut().map(|trial| &mut trial.pipeline)
    }

    /// Moves its trial along, and drops it once it is over. An error ends the load.
    fn advance_trial(
        &mut self,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) -> Result<(), Failure> {
        let Some(trial) = &mut self.trial else { return Ok(()) };
        match trial.advance(world, counter, out) {
            Ok(false) => {
                self.caller.tell(&trial.pipeline.progress(&trial.name, world), out);
                return Ok(());
            }
            Ok(true) => self.has_passed_trial = true,
            Err(Breakdown::Unusable(failure)) => return Err(failure),
            Err(Breakdown::Interrupted(failure)) => self.faults.push(failure),
            Err(Breakdown::Unloadable(node, failure)) => {
                self.faults.push(blame(node, failure.clone(), world));
                self.profiling.exclude(node, failure);
            }
        }
        self.trial = None;
        match self.faults.get(MAX_TRIALS - 1) {
            Some(_) => Err(self.faults.swap_remove(0)),
            None => Ok(()),
        }
    }
}

impl Leader {
    pub(super) fn inquire(
        &mut self,
        name: String,
        purpose: Purpose,
        wanted: Result<WantedModel, Failure>,
        caller: Caller,
        world: &World,
        out: &mut Outbox,
    ) {
        match wanted {
            Ok(_) if self.pending_calls.len() >= MAX_INQUIRIES => {
                let message =
                    format!("{MAX_INQUIRIES} models are being planned already; try again");
                caller.fail(Failure::new(FailureKind::Overloaded, message), out);
            }
            Ok(wanted) => {
                let mut profiling =
                    |wanted| Profiling::new(self.counter.next(), wanted, caller.node, world.now);
                let draft = drafts::wanted_for(&wanted).filter(|_| purpose != Purpose::ExpertUsage);
                let draft_profiling = draft.map(&mut profiling);
                let profiling = profiling(wanted);
                self.pending_calls.push(PendingAdminCall {
                    name,
                    purpose,
                    caller,
                    profiling,
                    draft_profiling,
                    trial: None,
                    has_passed_trial: false,
                    faults: Vec::new(),
                });
            }
            Err(failure) => caller.fail(failure, out),
        }
    }

    /// Moves each pending call's profiles along, and acts on those that are over.
    pub(super) fn advance_pending_calls(
        &mut self,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        for mut pending_call in std::mem::take(&mut self.pending_calls) {
            pending_call.trial.take_if(|_| self.working(&pending_call.name).is_none());
            if let Err(failure) = pending_call.advance_trial(world, &mut self.counter, out) {
                pending_call.caller.fail(failure, out);
                continue;
            }
            if pending_call.trial.is_some() {
                self.pending_calls.push(pending_call);
                continue;
            }
            // Until the models loaded before have plans, the memory that they leave is unknown.
            let mut others =
                self.deployments.iter().filter(|(name, _)| **name != pending_call.name);
            let has_turn = others.all(|(_, other)| !other.is_unplaced());
            if pending_call
                .profilings()
                .fold(has_turn, |all, profiling| profiling.advance(world, out) & all)
            {
                self.conclude(pending_call, world, catalog, out);
            } else {
                pending_call.caller.tell(&pending_call.profiling.progress(world), out);
                self.pending_calls.push(pending_call);
            }
        }
    }

    /// The model of this name, unless it has been given up on.
    fn working(&self, name: &str) -> Option<&Deployment> {
        let deployment =
            self.deployments.get(name).filter(|deployment| !deployment.is_first_load)?;
        (deployment.state().0 != ModelState::Unavailable).then_some(deployment)
    }

    /// Ends the `load` calls for a name, and says whether there were any.
    pub(super) fn abandon_loads(&mut self, name: &str, out: &mut Outbox) -> bool {
        self.undo.remove(name);
        let is_its_load =
            |it: &mut PendingAdminCall| it.purpose == Purpose::Load && it.name == name;
        let loads = self.pending_calls.extract_if(.., is_its_load);
        loads.map(|load| load.caller.fail(super::unloaded(name), out)).count() > 0
    }

    fn conclude(
        &mut self,
        mut pending_call: PendingAdminCall,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        if pending_call.purpose == Purpose::ExpertUsage {
            let usage = pending_call
                .profiling
                .profiles(&pending_call.name, world)
                .and_then(|it| planning::usage(&it.input));
            return pending_call
                .caller
                .answer(usage.map_or_else(Reply::Failure, Reply::ExpertUsage), out);
        }
        let outcome = self.plan(&pending_call, world);
        if pending_call.purpose == Purpose::Load
            && let Ok(((planned, wanted), _)) = &outcome
        {
            let must_wait = self.supersede_trials(&pending_call.name, planned, out);
            let has_other_weights = |old: &Deployment| {
                old.wanted.header_digest != wanted.header_digest
                    || old.wanted.model_revision != wanted.model_revision
                    || old.wanted.source != wanted.source
            };
            if !must_wait
                && !pending_call.has_passed_trial
                && self.working(&pending_call.name).is_some_and(has_other_weights)
                && let Ok(profiles) = pending_call.profiling.profiles(&pending_call.name, world)
            {
                let beside = plan_input(profiles, &self.usage(&[]), None);
                pending_call.trial =
                    Some(Trial::new(planned.clone(), beside, world, &mut self.counter));
            }
            if must_wait || pending_call.trial.is_some() {
                return self.pending_calls.push(pending_call);
            }
        }
        let PendingAdminCall { name, purpose, caller, faults, .. } = pending_call;
        match outcome {
            // The first fault says more than "the other nodes are too small" does.
            Err(failure) => caller.fail(faults.into_iter().next().unwrap_or(failure), out),
            Ok(((planned, wanted), draft)) if purpose == Purpose::Plan => {
                let mut model = admin::Model { name, source: wanted.source, ..planned.summary };
                let stages = draft.iter().flat_map(|(planned, _)| &planned.summary.stages);
                model
                    .notes
                    .extend(stages.map(|it| format!("the draft model would be on {}", it.node)));
                caller.answer(Reply::Model(model), out);
            }
            Ok((placed, draft)) => {
                if let Some(draft) = draft {
                    self.deploy(&planning::draft_name(&name), draft, world, catalog, out);
                }
                self.deploy(&name, placed, world, catalog, out).add_caller(caller);
            }
        }
    }

    /// Ends the earlier loads of a name that are on trial, since the latest load wins. Says whether
    /// one of them tries these very weights, and so is left to finish first.
    fn supersede_trials(&mut self, name: &str, planned: &Planned, out: &mut Outbox) -> bool {
        let is_on_trial = |pending_call: &PendingAdminCall| {
            pending_call.name == name && pending_call.trial.is_some()
        };
        let is_outdated = |pending_call: &mut PendingAdminCall| {
            let tried = pending_call
                .trial()
                .map(|trial| &trial.pipeline.planned.plan.model_revision().source);
            is_on_trial(pending_call) && tried != Some(&planned.plan.model_revision().source)
        };
        for earlier in self.pending_calls.extract_if(.., is_outdated) {
            let message = format!("model {name:?} was loaded again from another source");
            earlier.caller.fail(Failure::new(FailureKind::Replaced, message), out);
        }
        self.pending_calls.iter().any(is_on_trial)
    }

    /// The model, and its draft model.
    fn plan(
        &self,
        pending_call: &PendingAdminCall,
        world: &World,
    ) -> Result<(Placed, Option<Placed>), Failure> {
        let name = &pending_call.name;
        let draft_name = &planning::draft_name(&pending_call.name);
        let previous =
            |name: &str| self.deployments.get(name).and_then(|it| it.previous_plan(world));
        let profiles = pending_call.profiling.profiles(name, world)?;
        let others = self.usage(&[name, draft_name]);
        let Some(profiling) = &pending_call.draft_profiling else {
            let wanted = profiles.wanted.clone();
            return Ok((
                (planning::plan(&plan_input(profiles, &others, previous(name)))?, wanted),
                None,
            ));
        };
        let draft = (profiling.profiles(draft_name, world)?, previous(draft_name));
        let [draft, model] = drafts::plan_both(draft, (profiles, previous(name)), &others)?;
        Ok((model, Some(draft)))
    }

    fn deploy(
        &mut self,
        name: &str,
        (planned, wanted): Placed,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) -> &mut Deployment {
        let is_first_load = self.working(name).is_none();
        let context = planned.plan.context;
        if catalog.get(name) != Some(&wanted) || catalog.context(name) != Some(context) {
            self.undo.entry(name.into()).or_insert_with(|| catalog.load(name));
        }
        // A repeated load is written too, so that it outlives an unload which has not seen it.
        catalog.put(name, Some(wanted.clone()), world.me);
        catalog.record_context(name, context);
        self.drop_unwanted(catalog, out);
        let deployment =
            self.deployments.entry(name.into()).or_insert_with(|| Deployment::new(name, wanted));
        deployment.is_first_load = is_first_load;
        deployment.set_context(Some(context));
        deployment.start_afresh();
        deployment.adopt(planned, world, &mut self.counter, out);
        deployment
    }
}
