//! Keeps one wanted model served: plans it, watches its pipeline, and plans again.

use covey_proto::{
    Failure, FailureKind, NodeId, admin,
    peer::{ModelState, Plan, ServedModel, WantedModel, admin_reply::Reply},
};

use super::{
    Counter, World,
    caller::Caller,
    pipeline::{Breakdown, Pipeline},
    retry::Retry,
    survey::{Findings, Survey},
    world::Usage,
};
use crate::{
    action::Outbox,
    planning::{self, PlanInput, Planned},
};

/// One catalog entry's state on the coordinator.
pub struct Deployment {
    name: String,
    pub wanted: WantedModel,
    pub pipeline: Option<Pipeline>,
    pub survey: Option<Survey>,
    /// The plan of a pipeline that broke. Its nodes keep their weights for the next one.
    suspended: Option<Planned>,
    /// The nodes that have the model's header.
    holders: Vec<NodeId>,
    retry: Retry,
    /// Why the model is being placed again.
    interruption: Option<Failure>,
    /// `load` calls that wait for it to be ready.
    callers: Vec<Caller>,
}

impl Deployment {
    /// A model that has no plan yet.
    pub fn new(name: &str, wanted: WantedModel) -> Self {
        Self {
            name: name.to_owned(),
            wanted,
            pipeline: None,
            survey: None,
            suspended: None,
            holders: Vec::new(),
            retry: Retry::default(),
            interruption: None,
            callers: Vec::new(),
        }
    }

    /// The plan whose weights its nodes should be holding.
    pub fn held(&self) -> Option<&Planned> {
        self.pipeline.as_ref().map(|pipeline| &pipeline.planned).or(self.suspended.as_ref())
    }

    /// Whether the nodes should drop whatever they hold of it.
    pub fn is_abandoned(&self) -> bool {
        self.retry.outage().is_some() && self.held().is_none()
    }

    /// Whether it has yet to get a plan, or to be given up on.
    pub fn is_unplaced(&self) -> bool {
        self.retry.outage().is_none() && self.held().is_none()
    }

    /// Forgets past failures and any survey under way, for a user who loads the model again.
    pub fn start_afresh(&mut self) {
        (self.survey, self.retry) = (None, Retry::default());
    }

    /// Answers `caller` once the model is ready, or has been given up on.
    pub fn add_caller(&mut self, caller: Caller) {
        self.callers.push(caller);
    }

    /// Carries out a plan, leaving the pipeline alone if it already does.
    pub fn adopt(
        &mut self,
        planned: Planned,
        input: &PlanInput,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        self.holders = input.candidates.iter().map(|candidate| candidate.id).collect();
        self.retry.note_attempt(world);
        match &mut self.pipeline {
            Some(pipeline) if pipeline.planned.plan == planned.plan => pipeline.planned = planned,
            _ => {
                self.stop_pipeline(
                    &unavailable("the model is moving to other nodes; try again"),
                    out,
                );
                let prefix_cache = !input.options.no_prefix_cache;
                let epoch = counter.epoch(world);
                self.pipeline = Some(Pipeline::new(epoch, planned, prefix_cache, world.now));
            }
        }
        self.suspended = None;
    }

    /// Moves the model along. `others` is what the other models' plans take. A finished survey
    /// waits until the model `has_turn`.
    pub fn advance(
        &mut self,
        others: &Usage,
        has_turn: bool,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        if let Some(pipeline) = self.pipeline.as_mut().filter(|it| it.needs_newer_epoch(world.term))
        {
            pipeline.epoch = counter.epoch(world);
        }
        let outcome =
            self.pipeline.as_mut().map(|pipeline| pipeline.advance(&self.name, world, out));
        if let Some(Err(breakdown)) = outcome {
            self.handle_breakdown(breakdown, others, world, out);
        }
        if self.survey.is_none() && self.needs_plan(others, world) {
            let mut survey = Survey::new(counter.next(), self.wanted.clone(), world.me, world.now);
            for (&node, failure) in self.retry.exclusions(world) {
                survey.exclude(node, failure.clone());
            }
            self.survey = Some(survey);
        }
        if let Some(survey) = self.survey.take_if(|survey| survey.advance(world, out) && has_turn) {
            self.plan_again(&survey, others, world, counter, out);
        }
        self.update_callers(world, out);
    }

    /// Ends its requests and `load` calls with `failure`.
    pub fn stop(&mut self, failure: &Failure, out: &mut Outbox) {
        self.stop_pipeline(failure, out);
        self.callers.drain(..).for_each(|caller| caller.fail(failure.clone(), out));
    }

    /// Ends its requests with `failure`. `load` calls are left to repeat themselves elsewhere.
    pub fn stop_pipeline(&mut self, failure: &Failure, out: &mut Outbox) {
        if let Some(pipeline) = self.pipeline.take() {
            self.suspended = Some(pipeline.stop(failure, out));
        }
    }

    /// Its state, and why it is not ready.
    pub fn state(&self) -> (ModelState, String) {
        match (&self.pipeline, self.retry.outage(), &self.interruption) {
            (Some(pipeline), ..) if pipeline.scheduler().is_some() => {
                (ModelState::Ready, String::new())
            }
            (None, Some(failure), _) => (ModelState::Unavailable, failure.message.clone()),
            (.., Some(cause)) => {
                (ModelState::Loading, format!("{cause}; it is being placed again"))
            }
            (Some(_), ..) => (ModelState::Loading, "its nodes are loading their weights".into()),
            (None, ..) => (ModelState::Loading, "it is being placed".into()),
        }
    }

    /// What gateways need to know of it.
    pub fn served(&self) -> ServedModel {
        let (state, detail) = self.state();
        ServedModel {
            name: self.name.clone(),
            state: state.into(),
            detail,
            header_digest: self.wanted.header_digest.clone(),
            holders: self.holders.clone(),
            context: self.held().map_or(0, |planned| planned.plan.context),
        }
    }

    /// What status shows of it.
    pub fn summary(&self, world: &World) -> admin::Model {
        let (state, detail) = self.state();
        let planned = self.pipeline.as_ref().map(|it| it.summary(world)).unwrap_or_default();
        admin::Model {
            name: self.name.clone(),
            state: state.into(),
            detail,
            source: self.wanted.source.clone(),
            protected: planned.protected && self.retry.none_lost(world),
            ..planned
        }
    }

    /// The plan that the nodes hold weights for: ours, or else the newest of an earlier coordinator.
    pub fn previous_plan(&self, world: &World) -> Option<Plan> {
        let reports = world.roster.keys().filter_map(|&node| world.report(node, &self.name));
        let reported = || reports.max_by_key(|report| report.epoch)?.plan.clone();
        self.held().map(|planned| planned.plan.clone()).or_else(reported)
    }

    fn needs_plan(&self, others: &Usage, world: &World) -> bool {
        match self.pipeline {
            Some(_) => self.is_idle() && self.retry.has_news(world),
            None => self.retry.is_due(others, world),
        }
    }

    /// Whether it serves, and a change of plan would end no request.
    fn is_idle(&self) -> bool {
        let scheduler = self.pipeline.as_ref().and_then(Pipeline::scheduler);
        scheduler.map(|it| it.activity()).is_some_and(|work| work.running + work.queued == 0)
    }

    fn plan_again(
        &mut self,
        survey: &Survey,
        others: &Usage,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        if self.pipeline.is_some() && !self.is_idle() {
            return;
        }
        let outcome = survey.findings(&self.name, world).and_then(|findings| {
            let mut input = plan_input(findings, others, self.previous_plan(world));
            Ok((plan_around_hand_cut(&mut input)?, input))
        });
        match outcome {
            Ok((planned, input)) => self.adopt(planned, &input, world, counter, out),
            Err(_) if self.pipeline.is_some() => self.retry.note_attempt(world),
            Err(failure) => {
                // The first cause says more than "the other nodes are too small" does.
                let cause = self.retry.first_exclusion().map(|(node, why)| blame(node, why, world));
                self.give_up(cause.unwrap_or(failure), others, world, out);
            }
        }
    }

    fn handle_breakdown(
        &mut self,
        breakdown: Breakdown,
        others: &Usage,
        world: &World,
        out: &mut Outbox,
    ) {
        let cause = match &breakdown {
            Breakdown::Interrupted(failure) | Breakdown::Unusable(failure) => failure.clone(),
            Breakdown::Unloadable(node, failure) => blame(*node, failure.clone(), world),
        };
        tracing::warn!("model {:?} stopped: {:?}", self.name, cause.message);
        self.stop_pipeline(&unavailable(format!("{cause}; try again")), out);
        self.interruption = Some(cause);
        match breakdown {
            Breakdown::Interrupted(failure) => {
                if !self.retry.allows_another_start() {
                    self.give_up(failure, others, world, out);
                }
            }
            Breakdown::Unloadable(node, failure) => {
                self.suspended = None;
                self.retry.exclude(node, failure);
            }
            Breakdown::Unusable(failure) => {
                self.suspended = None;
                self.give_up(failure, others, world, out);
            }
        }
    }

    fn give_up(&mut self, failure: Failure, others: &Usage, world: &World, out: &mut Outbox) {
        if self.retry.outage() != Some(&failure) {
            tracing::warn!("model {:?} is unavailable: {:?}", self.name, failure.message);
        }
        self.stop(&failure, out);
        self.retry.give_up(failure, others, world);
    }

    fn update_callers(&mut self, world: &World, out: &mut Outbox) {
        let Some(pipeline) = &self.pipeline else { return };
        if pipeline.scheduler().is_none() {
            let progress = pipeline.progress(&self.name, world);
            return self.callers.iter_mut().for_each(|caller| caller.tell(&progress, out));
        }
        self.interruption = None;
        self.retry.note_success();
        for caller in std::mem::take(&mut self.callers) {
            caller.answer(Reply::Model(self.summary(world)), out);
        }
    }
}

/// The planner's input, given what other models take and what the nodes already hold.
pub fn plan_input(findings: Findings, others: &Usage, previous: Option<Plan>) -> PlanInput {
    let Findings { wanted, mut input } = findings;
    for candidate in &mut input.candidates {
        let taken = others.get(&candidate.id).copied().unwrap_or(0);
        candidate.free_bytes = candidate.free_bytes.saturating_sub(taken);
    }
    input.previous = previous.filter(|plan| plan.header_digest == wanted.header_digest);
    input
}

/// Plans as asked; but a cut by hand gives way while its nodes are missing, rather than leave the
/// model unserved.
fn plan_around_hand_cut(input: &mut PlanInput) -> Result<Planned, Failure> {
    match planning::plan(input) {
        Err(failure) if !input.options.layers.is_empty() => {
            input.options.layers.clear();
            let mut planned = planning::plan(input)?;
            planned.summary.notes.push(format!("--layers is set aside for now: {failure}"));
            Ok(planned)
        }
        outcome => outcome,
    }
}

fn blame(node: NodeId, failure: Failure, world: &World) -> Failure {
    let message = format!("node {} could not load it: {failure}", world.name(node));
    Failure { message, ..failure }
}

fn unavailable(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Unavailable, message)
}
