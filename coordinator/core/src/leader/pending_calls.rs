//! The admin calls that need the nodes' profiles: `plan`, `load` and the experts' usage.
//!
//! A `load` changes nothing until it has a plan and, if it replaces a working model's weights, until the
//! new ones have passed a trial. It is undone if that plan never serves.

use covey_proto::{
    Failure, FailureKind, PipelineId, admin,
    peer::{WantedModel, admin_reply::Reply},
};

use super::{
    Leader,
    caller::Caller,
    cluster_state::{ClusterState, add_usage},
    context::Context,
    drafts,
    instance::{Breakdown, Instance, blame},
    pipeline::Pipeline,
    profiling::{Profiling, plan_input},
    trial::Trial,
    unloaded,
};
use crate::{
    action::Outbox,
    catalog::Catalog,
    planning::{self, Planned, PlannedWithDraft},
};

/// More calls than this at once are refused.
const MAX_PENDING_CALLS: usize = 64;

/// A load fails once this many of its trials have.
const MAX_TRIALS: usize = 4;

/// What a call asks about a model.
pub struct ModelQuery {
    pub purpose: Purpose,
    pub name: String,
    pub wanted: WantedModel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Plan,
    Load,
    ExpertUsage,
}

/// A call that waits for the nodes' profiles, or for a trial of new weights.
pub struct PendingAdminCall {
    name: String,
    purpose: Purpose,
    caller: Caller,
    profiling: Profiling,
    draft_profiling: Option<Profiling>,
    trial: Option<Trial>,
    has_passed_trial: bool,
    /// Why each of its trials so far has failed.
    trial_failures: Vec<Failure>,
}

/// The plans for all pipelines of a model.
struct DeploymentPlan {
    /// The catalog's entry for the model, with the weights pinned as they were profiled.
    wanted: WantedModel,
    serving: Planned,
    draft: Option<Planned>,
}

impl PendingAdminCall {
    pub fn profilings(&mut self) -> impl Iterator<Item = &mut Profiling> {
        [&mut self.profiling].into_iter().chain(&mut self.draft_profiling)
    }

    pub fn trial(&self) -> Option<&Trial> {
        self.trial.as_ref()
    }

    pub fn trial_instance(&mut self) -> Option<&mut Instance> {
        self.trial.as_mut().map(|trial| &mut trial.instance)
    }

    /// Moves the call's trial along, and drops the trial once it is over. An error ends the load.
    fn advance_trial(&mut self, cx: &mut Context) -> Result<(), Failure> {
        let Some(trial) = &mut self.trial else { return Ok(()) };
        match trial.advance(cx) {
            Ok(false) => {
                self.caller.tell(&trial.instance.progress(cx.cluster), cx.out);
                return Ok(());
            }
            Ok(true) => self.has_passed_trial = true,
            Err(Breakdown::Unusable(failure)) => return Err(failure),
            Err(Breakdown::Interrupted(failure)) => self.trial_failures.push(failure),
            Err(Breakdown::Unloadable(node, failure) | Breakdown::Stalled(node, failure)) => {
                self.trial_failures.push(blame(node, failure.clone(), cx.cluster));
                self.profiling.exclude(node, failure);
            }
        }
        self.trial = None;
        if self.trial_failures.len() >= MAX_TRIALS {
            return Err(self.trial_failures.swap_remove(0));
        }
        Ok(())
    }
}

impl Leader {
    pub(super) fn begin_pending_call(
        &mut self,
        query: ModelQuery,
        caller: Caller,
        cluster: &ClusterState,
        out: &mut Outbox,
    ) {
        if self.pending_calls.len() >= MAX_PENDING_CALLS {
            let message =
                format!("{MAX_PENDING_CALLS} models are being planned already; try again");
            return caller.fail(Failure::new(FailureKind::Overloaded, message), out);
        }
        let ModelQuery { purpose, name, wanted } = query;
        let draft =
            if purpose == Purpose::ExpertUsage { None } else { drafts::wanted_for(&wanted) };
        let mut profile =
            |wanted| Profiling::new(self.ids.next(), wanted, caller.node, cluster.now);
        let draft_profiling = draft.map(&mut profile);
        let profiling = profile(wanted);
        self.pending_calls.push(PendingAdminCall {
            name,
            purpose,
            caller,
            profiling,
            draft_profiling,
            trial: None,
            has_passed_trial: false,
            trial_failures: Vec::new(),
        });
    }

    /// Moves each pending call along, and acts on those whose profiles are complete.
    pub(super) fn advance_pending_calls(
        &mut self,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        for mut call in std::mem::take(&mut self.pending_calls) {
            if self.working(&call.name).is_none() {
                // There is no longer a model for the trial to spare.
                call.trial = None;
            }
            if let Err(failure) =
                call.advance_trial(&mut Context { cluster, ids: &mut self.ids, out })
            {
                call.caller.fail(failure, out);
                continue;
            }
            if call.trial.is_some() {
                self.pending_calls.push(call);
                continue;
            }
            // Until the models loaded before have plans, the memory that they leave is unknown.
            let mut is_ready = !self
                .pipelines()
                .any(|pipeline| pipeline.id.model != call.name && pipeline.awaits_plan());
            for profiling in call.profilings() {
                is_ready &= profiling.advance(cluster, out);
            }
            if is_ready {
                self.conclude(call, cluster, catalog, out);
            } else {
                call.caller.tell(&call.profiling.progress(cluster), out);
                self.pending_calls.push(call);
            }
        }
    }

    /// Ends the pending `load` calls for a name, and says whether there were any.
    pub(super) fn abandon_loads(&mut self, name: &str, out: &mut Outbox) -> bool {
        self.undo.remove(name);
        let is_its_load =
            |call: &mut PendingAdminCall| call.purpose == Purpose::Load && call.name == name;
        let mut had_loads = false;
        for load in self.pending_calls.extract_if(.., is_its_load) {
            load.caller.fail(unloaded(name), out);
            had_loads = true;
        }
        had_loads
    }

    /// The serving pipeline of the model with this name, if it has served and has not been given up on.
    fn working(&self, name: &str) -> Option<&Pipeline> {
        let deployment = self.deployments.get(name)?;
        let serving = deployment.serving();
        (!deployment.is_first_load && !serving.availability().is_unavailable()).then_some(serving)
    }

    /// Answers a call whose profiles are complete, or begins its trial or its load.
    fn conclude(
        &mut self,
        mut call: PendingAdminCall,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        if call.purpose == Purpose::ExpertUsage {
            let profiles = call.profiling.profiles(&call.name, cluster);
            let usage = profiles.and_then(|profiles| planning::usage(&profiles.input));
            return call.caller.answer(usage.map_or_else(Reply::Failure, Reply::ExpertUsage), out);
        }
        let plan = match self.plan(&call, cluster) {
            Ok(plan) => plan,
            // A trial's failure says more than "the other nodes are too small" does.
            Err(failure) => {
                let cause = call.trial_failures.into_iter().next().unwrap_or(failure);
                return call.caller.fail(cause, out);
            }
        };
        if call.purpose == Purpose::Plan {
            return call.caller.answer(Reply::Model(plan.into_summary(call.name)), out);
        }

        if self.supersede_trials(&call.name, &plan.serving, out) {
            return self.pending_calls.push(call);
        }
        let has_other_weights = |old: &Pipeline| {
            old.wanted.header_digest != plan.wanted.header_digest
                || old.wanted.model_revision != plan.wanted.model_revision
                || old.wanted.source != plan.wanted.source
        };
        if !call.has_passed_trial
            && self.working(&call.name).is_some_and(has_other_weights)
            && let Ok(profiles) = call.profiling.profiles(&call.name, cluster)
        {
            // A trial must not disturb the models that serve, so it leaves them their wide layouts.
            let mut usage = self.usage(|_| true);
            add_usage(&mut usage, &self.wide_usage(|_| true));
            let beside = plan_input(profiles, &usage, None);
            let mut cx = Context { cluster, ids: &mut self.ids, out };
            call.trial = Some(Trial::new(&call.name, plan.serving, beside, &mut cx));
            return self.pending_calls.push(call);
        }
        self.deploy(call, plan, cluster, catalog, out);
    }

    /// Ends the earlier loads of a name that are on trial, since the latest load wins. Says whether one of
    /// them tries these very weights, and so is left to finish first.
    fn supersede_trials(&mut self, name: &str, planned: &Planned, out: &mut Outbox) -> bool {
        let source = &planned.plan.model_revision().source;
        let is_outdated = |call: &mut PendingAdminCall| {
            let tries_another_source =
                |trial: &Trial| trial.instance.planned.plan.model_revision().source != *source;
            call.name == name && call.trial().is_some_and(tries_another_source)
        };
        for earlier in self.pending_calls.extract_if(.., is_outdated) {
            let message = format!("model {name:?} was loaded again from another source");
            earlier.caller.fail(Failure::new(FailureKind::Replaced, message), out);
        }
        self.pending_calls.iter().any(|call| call.name == name && call.trial.is_some())
    }

    /// Plans a call's model, in the memory that the other models leave.
    fn plan(
        &self,
        call: &PendingAdminCall,
        cluster: &ClusterState,
    ) -> Result<DeploymentPlan, Failure> {
        let name = &call.name;
        let previous_plan = |id: &PipelineId| {
            self.pipeline(id).and_then(|pipeline| pipeline.previous_plan(cluster))
        };
        let others = self.usage(|id| id.model != *name);
        let profiles = call.profiling.profiles(name, cluster)?;
        let previous = previous_plan(&PipelineId::serving(name));
        let Some(draft_profiling) = &call.draft_profiling else {
            let wanted = profiles.wanted.clone();
            let mut input = plan_input(profiles, &others, previous);
            input.others_wide_bytes = self.wide_usage(|id| id.model != *name);
            let serving = planning::plan(&input)?;
            return Ok(DeploymentPlan { wanted, serving, draft: None });
        };
        let draft_id = PipelineId::drafting(name);
        let draft_profiles = draft_profiling.profiles(&draft_id.to_string(), cluster)?;
        let mut wanted = profiles.wanted.clone();
        wanted.draft = Some(Box::new(draft_profiles.wanted.clone()));
        let PlannedWithDraft { model: serving, draft } = planning::plan_with_draft(
            &plan_input(profiles, &others, previous),
            &plan_input(draft_profiles, &others, previous_plan(&draft_id)),
        )?;
        // Later plans of the model count on the draft model's speed, so the catalog keeps it.
        wanted.options.get_or_insert_default().drafting = Some(serving.drafting.clone());
        Ok(DeploymentPlan { wanted, serving, draft: Some(draft) })
    }

    /// Writes a load to the catalog, and starts its pipelines.
    fn deploy(
        &mut self,
        call: PendingAdminCall,
        plan: DeploymentPlan,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let name = &call.name;
        let DeploymentPlan { wanted, serving, draft } = plan;
        let is_first_load = self.working(name).is_none();
        let context = serving.plan.context;
        if catalog.get(name) != Some(&wanted) || catalog.context(name) != Some(context) {
            self.undo.entry(name.clone()).or_insert_with(|| catalog.load(name));
        }
        // A repeated load is written too, so that it outlives an unload which has not seen it.
        catalog.put(name, Some(wanted), cluster.me);
        catalog.record_context(name, context);
        self.follow_catalog(catalog, out);

        let Some(deployment) = self.deployments.get_mut(name) else {
            return call.caller.fail(unloaded(name), out);
        };
        let mut cx = Context { cluster, ids: &mut self.ids, out };
        let plans =
            [(PipelineId::drafting(name), draft), (PipelineId::serving(name), Some(serving))];
        for (id, planned) in plans {
            if let Some((pipeline, planned)) = deployment.pipeline_mut(&id).zip(planned) {
                pipeline.load(planned, &mut cx);
            }
        }
        deployment.is_first_load = is_first_load;
        deployment.add_caller(call.caller);
    }
}

impl DeploymentPlan {
    /// The answer to `covey plan`.
    fn into_summary(self, name: String) -> admin::Model {
        let mut model = admin::Model { name, source: self.wanted.source, ..self.serving.summary };
        for stage in self.draft.iter().flat_map(|draft| &draft.summary.stages) {
            model.notes.push(format!("the draft model would be on {}", stage.node));
        }
        model
    }
}
