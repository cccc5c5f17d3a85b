//! Keeps one wanted model served: plans it, watches its pipeline, and plans again.

mod improvement;
mod reports;
mod sharing;

use covey_proto::{
    DeviceId, Failure, FailureKind, NodeId,
    peer::{Plan, WantedModel, admin_reply::Reply},
};

pub use self::sharing::Pools;
use self::{
    improvement::Prefetch,
    sharing::{Allowance, Shortage},
};
use super::{
    Counter, World,
    caller::Caller,
    pipeline::{Breakdown, Pipeline},
    prefetching::Prefetching,
    profiling::{ModelProfiles, Profiling},
    replanning::{Successor, Verdict, decide},
    retry::Retry,
    world::Usage,
};
use crate::{
    action::Outbox,
    planning::{PlanInput, Planned, StoredContext},
};

/// One catalog entry's state on the coordinator.
pub struct Deployment {
    name: String,
    pub wanted: WantedModel,
    /// The context that the catalog has for it.
    context: Option<u32>,
    /// Whether its name is new and it has yet to serve. Requests do not wait for such a load.
    pub is_first_load: bool,
    pub pipeline: Option<Pipeline>,
    pub profiling: Option<Profiling>,
    /// The plan of a pipeline that broke. Its nodes keep their weights for the next one.
    suspended: Option<Planned>,
    /// The memory that is left to it, from when it has made room for another model until its next plan.
    allowance: Option<Allowance>,
    /// The nodes that have the model's header.
    holders: Vec<NodeId>,
    pub retry: Retry,
    prefetching: Prefetching,
    /// The next plan, while the running one uses a node that takes no more work.
    successor: Option<Successor>,
    prefetch: Prefetch,
    /// Why it has no plan although it could have one.
    postponed: Option<String>,
    /// Why the model is being placed again.
    interruption: Option<Failure>,
    pub failovers: u64,
    /// `load` calls that wait for it to be ready.
    callers: Vec<Caller>,
}

impl Deployment {
    /// A model that has no plan yet.
    pub fn new(name: &str, wanted: WantedModel) -> Self {
        Self {
            name: name.to_owned(),
            wanted,
            context: None,
            is_first_load: false,
            pipeline: None,
            profiling: None,
            suspended: None,
            allowance: None,
            holders: Vec::new(),
            retry: Retry::default(),
            prefetching: Prefetching::default(),
            successor: None,
            prefetch: Prefetch::None,
            postponed: None,
            interruption: None,
            failovers: 0,
            callers: Vec::new(),
        }
    }

    /// The plan whose weights its nodes should be holding.
    pub fn held(&self) -> Option<&Planned> {
        self.pipeline.as_ref().map(|pipeline| &pipeline.planned).or(self.suspended.as_ref())
    }

    /// Takes the context that the catalog has for it. A plan with another is made again.
    pub fn set_context(&mut self, context: Option<u32>) {
        let planned = self.held().map(|planned| planned.plan.context);
        if self.context != context && planned.is_some_and(|planned| Some(planned) != context) {
            self.retry.note_news();
        }
        self.context = context;
    }

    /// Whether the nodes should drop whatever they hold of it.
    pub fn is_abandoned(&self) -> bool {
        self.retry.outage().is_some() && self.held().is_none()
    }

    /// Whether it has yet to get a plan, or to be given up on.
    pub fn is_unplaced(&self) -> bool {
        self.retry.outage().is_none() && self.held().is_none() && self.postponed.is_none()
    }

    /// Forgets past failures and any profile request under way, for a user who loads the model again.
    pub fn start_afresh(&mut self) {
        self.profiling = None;
        self.successor = None;
        self.retry = Retry::default();
    }

    /// Answers `caller` once the model is ready, or has been given up on.
    pub fn add_caller(&mut self, caller: Caller) {
        self.callers.push(caller);
    }

    /// Whether a node that takes no more work must stay for this model's sake.
    pub fn needs(&self, node: NodeId) -> bool {
        let is_fetching = |it: &Pipeline| !it.is_running() && it.planned.download_bytes() > 0;
        match &self.pipeline {
            Some(pipeline) => pipeline.needs(node) || is_fetching(pipeline),
            None => self.retry.outage().is_none() && self.postponed.is_none(),
        }
    }

    /// Carries out a plan, leaving the pipeline alone if it already does.
    pub fn adopt(
        &mut self,
        planned: Planned,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        self.note_plan(&planned, world);
        match &mut self.pipeline {
            Some(pipeline) if is_same_work(&pipeline.planned.plan, &planned.plan) => {
                pipeline.planned = planned
            }
            _ => {
                let message = "the model is moving to other nodes; try again";
                self.stop_pipeline(&Failure::new(FailureKind::Moving, message), out);
                let prefix_cache =
                    !self.wanted.options.as_ref().is_some_and(|it| it.no_prefix_cache);
                let epoch = counter.epoch(world);
                self.pipeline = Some(Pipeline::new(epoch, planned, prefix_cache, world.now));
            }
        }
        self.suspended = None;
    }

    fn note_plan(&mut self, planned: &Planned, world: &World) {
        let model_revision = planned.plan.model_revision();
        self.holders = [&model_revision.readers[..], &model_revision.holders].concat();
        self.postponed = None;
        self.prefetch = Prefetch::None;
        self.allowance = None;
        self.retry.note_attempt(world);
    }

    /// Moves the model along. `others` is what the other models' plans take. A finished profile request
    /// waits until the model `has_turn`. If its new plan counts on part of their `pools`, it says so.
    pub fn advance(
        &mut self,
        others: &Usage,
        pools: &Pools,
        has_turn: bool,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) -> Option<Shortage> {
        if let Some(pipeline) = self.pipeline.as_mut().filter(|it| it.needs_newer_epoch(world.term))
        {
            pipeline.epoch = counter.epoch(world);
        }
        let outcome =
            self.pipeline.as_mut().map(|pipeline| pipeline.advance(&self.name, world, out));
        if let Some(Err(breakdown)) = outcome {
            self.handle_breakdown(breakdown, others, world, out);
        }
        self.advance_prefetch(world, counter, out);
        if self.profiling.is_none() && self.needs_plan(others, world) {
            let mut profiling =
                Profiling::new(counter.next(), self.wanted.clone(), world.me, world.now);
            for (&node, failure) in self.retry.exclusions(world) {
                profiling.exclude(node, failure.clone());
            }
            self.profiling = Some(profiling);
        }
        let profiling =
            self.profiling.take_if(|profiling| profiling.advance(world, out) && has_turn);
        let shortage = profiling
            .and_then(|profiling| self.plan_again(&profiling, others, pools, world, counter, out));
        self.prefetch_spares(world, counter, out);
        self.hand_over(world, counter, out);
        self.update_callers(world, out);
        shortage
    }

    fn prefetch_spares(&mut self, world: &World, counter: &mut Counter, out: &mut Outbox) {
        let running = self.pipeline.as_ref().filter(|pipeline| pipeline.is_running());
        // Nodes that are away may come back with the copies.
        let spares = running.filter(|_| world.members.awaited(world.now).nodes == 0);
        let next = self.successor.as_ref().map(|next| (&next.planned, &next.wants));
        if let Some((planned, wants)) = next.or(spares.map(|it| (&it.planned, &it.planned.spares)))
        {
            self.prefetching.want(&self.name, planned.plan.model_revision(), wants, counter);
        }
        self.prefetching.advance(world, out);
    }

    /// Has the successor take over once it has its weights, and once no step is in flight.
    fn hand_over(&mut self, world: &World, counter: &mut Counter, out: &mut Outbox) {
        let is_wanted = self.uses_resting_node(world);
        let is_able =
            |it: &Successor| it.planned.plan.nodes().iter().all(|&node| world.takes_work(node));
        self.successor.take_if(|next| !is_wanted || !is_able(next));
        let Some(pipeline) = &mut self.pipeline else { return };
        let has_failed = !self.prefetching.failures(world).is_empty();
        let next = self
            .successor
            .as_ref()
            .filter(|it| has_failed || self.prefetching.has(&it.wants, world));
        let is_drained = pipeline.drain(next.is_some_and(|it| it.keeps_state));
        let is_due = next.is_some_and(|it| is_drained || !it.keeps_state);
        let Some(Successor { planned, .. }) = self.successor.take_if(|_| is_due) else { return };
        match self.pipeline.take_if(|_| is_drained) {
            Some(old) => {
                self.note_plan(&planned, world);
                self.pipeline = Some(old.succeed(counter.epoch(world), planned, world.now));
            }
            None => self.adopt(planned, world, counter, out),
        }
    }

    fn uses_resting_node(&self, world: &World) -> bool {
        let nodes = self.pipeline.iter().flat_map(|pipeline| pipeline.planned.plan.nodes());
        nodes.into_iter().any(|node| !world.takes_work(node))
    }

    /// Has its nodes drop a draft model, whose own model may need the memory.
    pub fn yield_memory(&mut self, others: &Usage, world: &World, out: &mut Outbox) {
        self.give_up(unavailable("it waits until its model has a place"), others, world, out);
        self.suspended = None;
        self.profiling = None;
        self.successor = None;
        self.retry.note_attempt(world);
    }

    /// Ends its requests and `load` calls with `failure`.
    pub fn stop(&mut self, failure: &Failure, out: &mut Outbox) {
        self.stop_pipeline(failure, out);
        self.callers.drain(..).for_each(|caller| caller.fail(failure.clone(), out));
    }

    /// Ends its requests with `failure`. `load` calls are left to repeat themselves elsewhere.
    pub fn stop_pipeline(&mut self, failure: &Failure, out: &mut Outbox) {
        if let Some(pipeline) = self.pipeline.take() {
            self.prefetching.renew();
            self.suspended = Some(pipeline.stop(failure, out));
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
            _ if self.successor.is_some() || self.prefetch().is_some() => false,
            Some(_) if self.uses_resting_node(world) => {
                self.postponed.is_none() || self.retry.has_news(world)
            }
            None if self.postponed.is_some() => self.retry.has_news(world),
            Some(_) if self.is_short() => {
                self.retry.has_news(world) || self.retry.has_more_room(others)
            }
            Some(_) => self.is_idle() && self.retry.has_news(world),
            None => self.retry.is_due(others, world),
        }
    }

    /// Whether its KV pool holds less than its context, so that requests may be waiting for more.
    fn is_short(&self) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.planned.plan.is_short())
    }

    /// Whether it serves, and a change of plan would end no request.
    fn is_idle(&self) -> bool {
        let scheduler =
            self.pipeline.as_ref().filter(|it| it.is_running()).and_then(Pipeline::scheduler);
        scheduler.map(|it| it.activity()).is_some_and(|work| work.running + work.queued == 0)
    }

    /// Whether it is idle or waits for nodes, and nothing is about to change that.
    pub fn is_at_rest(&self) -> bool {
        let is_quiet = match self.pipeline.as_ref().and_then(Pipeline::scheduler) {
            Some(scheduler) => self.is_idle() && scheduler.waiting_since().is_none(),
            None => {
                let is_waiting = self.retry.outage().is_some() || self.postponed.is_some();
                self.pipeline.is_none() && is_waiting
            }
        };
        is_quiet && self.profiling.is_none() && self.successor.is_none()
    }

    fn plan_again(
        &mut self,
        profiling: &Profiling,
        others: &Usage,
        pools: &Pools,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) -> Option<Shortage> {
        let must_move = self.uses_resting_node(world);
        if self.pipeline.is_some() && !self.is_idle() && !must_move && !self.is_short() {
            return None;
        }
        self.retry.note_others(others);
        let mut shortage = None;
        let outcome = profiling.profiles(&self.name, world).and_then(|profiles| {
            self.wanted = profiles.wanted.clone();
            let input_beside = |others: &Usage| PlanInput {
                context: self.context.map_or(StoredContext::None, StoredContext::Whole),
                ..plan_input(profiles.clone(), others, self.previous_plan(world))
            };
            let input = input_beside(others);
            let verdict = decide(&input, world);
            if self.may_take_a_share(world)
                && let Some(share) = pools.share(&verdict, others, input_beside, world)
            {
                shortage = Some(share.shortage);
                return Ok((Verdict::Plan(share.planned), share.input));
            }
            Ok((verdict?, input))
        });
        match outcome {
            Ok((Verdict::Plan(planned), input)) => match &self.pipeline {
                Some(running) if must_move && running.is_running() => {
                    self.successor = Some(Successor::new(running, *planned, &input));
                }
                Some(_) if !must_move => self.consider(*planned, world, counter, out),
                _ => self.adopt(*planned, world, counter, out),
            },
            Ok((Verdict::Wait(why), _)) => {
                self.postponed = Some(why).filter(|_| must_move || self.pipeline.is_none());
                self.retry.note_attempt(world);
            }
            Err(_) if self.pipeline.is_some() && !must_move => self.retry.note_attempt(world),
            Err(failure) => {
                // The first cause says more than "the other nodes are too small" does.
                let cause = self.retry.first_exclusion().map(|(node, why)| blame(node, why, world));
                self.give_up(cause.unwrap_or(failure), others, world, out);
                self.suspended
                    .take_if(|it| it.plan.nodes().iter().any(|&node| world.is_resting(node)));
            }
        }
        shortage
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
        self.failovers += 1;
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
        self.postponed = None;
        self.allowance = None;
        self.retry.give_up(failure, others, world);
    }

    fn update_callers(&mut self, world: &World, out: &mut Outbox) {
        let Some(pipeline) = &self.pipeline else { return };
        if !pipeline.is_running() {
            let progress = pipeline.progress(&self.name, world);
            return self.callers.iter_mut().for_each(|caller| caller.tell(&progress, out));
        }
        self.interruption = None;
        self.is_first_load = false;
        self.retry.note_success();
        for caller in std::mem::take(&mut self.callers) {
            caller.answer(Reply::Model(self.summary(world)), out);
        }
    }
}

/// The planner's input, given what other models take and what the nodes already hold.
pub fn plan_input(profiles: ModelProfiles, others: &Usage, previous: Option<Plan>) -> PlanInput {
    let ModelProfiles { wanted, mut input } = profiles;
    for candidate in &mut input.candidates {
        let node = candidate.id;
        let taken = |number| others.get(&DeviceId { node, number }).copied().unwrap_or(0);
        candidate.free_bytes = candidate.free_bytes.saturating_sub(taken(0));
        for (number, device) in (0..).zip(&mut candidate.costs.devices) {
            if let Some(limit_bytes) = &mut device.limit_bytes {
                *limit_bytes = limit_bytes.saturating_sub(taken(number));
            }
        }
    }
    input.previous =
        previous.filter(|plan| plan.model_revision().header_digest == wanted.header_digest);
    input
}

/// Whether two plans differ in nothing but where their weights come from.
fn is_same_work(first: &Plan, second: &Plan) -> bool {
    let work = |plan: &Plan| Plan { model_revision: None, ..plan.clone() };
    first.model_revision().id == second.model_revision().id && work(first) == work(second)
}

pub fn blame(node: NodeId, failure: Failure, world: &World) -> Failure {
    let message = format!("node {} could not load it: {failure}", world.name(node));
    Failure { message, ..failure }
}

fn unavailable(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Unavailable, message)
}
