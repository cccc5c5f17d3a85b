//! Keeps one pipeline of a model running: plans it, watches its instance, and plans again.
//!
//! - `lifecycle`: the states that a pipeline goes through.
//! - `improvement`: a change of plan that nothing forces.
//! - `moving`: a change of plan that a node's pause or stop forces.
//! - `sharing`: how pipelines share the memory that a loss leaves.
//! - `wide`: the memory that a wide layout borrows, and gives back.
//! - `reports`: what gateways and status are told.

mod improvement;
mod lifecycle;
mod moving;
mod reports;
mod sharing;
mod wide;

use covey_proto::{
    Failure, FailureKind, NodeId, PipelineId,
    peer::{Plan, WantedModel},
};

use self::lifecycle::{Change, Lifecycle};
pub use self::{
    reports::Availability,
    sharing::{Shortage, ShrinkablePools},
};
use super::{
    cluster_state::{ClusterState, MemoryUsage},
    context::Context,
    instance::{Breakdown, Instance, blame},
    prefetching::{Prefetching, spare_stages},
    profiling::{Profiling, plan_input},
    replanning::{Verdict, decide},
    retry::Retry,
    trial::Trial,
};
use crate::{
    action::Outbox,
    planning::{PlanInput, Planned},
};

/// One pipeline of a model, through all of its plans.
pub struct Pipeline {
    pub id: PipelineId,
    /// The weights that it runs, and their load flags.
    pub wanted: WantedModel,
    /// The context that was chosen when it was loaded. Later plans keep it.
    context: Option<u32>,
    lifecycle: Lifecycle,
    /// The profile request for its next plan, while that is under way.
    pub profiling: Option<Profiling>,
    /// The nodes that had the model's header at its last plan.
    header_holders: Vec<NodeId>,
    pub retry: Retry,
    prefetching: Prefetching,
    /// Why its last instance broke, until another serves.
    last_breakdown: Option<Failure>,
    /// How many of its instances have broken.
    pub failovers: u64,
}

/// What the other pipelines mean for one pipeline's next plan.
pub struct Neighbours {
    /// The memory that they take.
    pub usage: MemoryUsage,
    /// What their wide layouts take beyond that.
    pub wide_usage: MemoryUsage,
    /// Their KV pools that this pipeline may have lowered, if it has no room otherwise.
    pub pools: ShrinkablePools,
    /// Whether all that were loaded earlier have their plans. A default context takes what memory is
    /// left, so pipelines are placed in the order of loading.
    pub are_placed: bool,
}

impl Pipeline {
    /// A pipeline that has no plan yet.
    pub fn new(id: PipelineId, wanted: WantedModel) -> Self {
        Self {
            id,
            wanted,
            context: None,
            lifecycle: Lifecycle::Unplaced,
            profiling: None,
            header_holders: Vec::new(),
            retry: Retry::default(),
            prefetching: Prefetching::default(),
            last_breakdown: None,
            failovers: 0,
        }
    }

    /// The instance that is loading or serving.
    pub fn instance(&self) -> Option<&Instance> {
        self.lifecycle.instance()
    }

    pub fn instance_mut(&mut self) -> Option<&mut Instance> {
        self.lifecycle.instance_mut()
    }

    /// Gives up the instance without stopping it, for a leader that steps down.
    pub fn into_instance(self) -> Option<Instance> {
        match self.lifecycle {
            Lifecycle::Running { instance, .. } => Some(instance),
            _ => None,
        }
    }

    /// The download for a better plan, while it lasts.
    pub fn trial(&self) -> Option<&Trial> {
        match &self.lifecycle {
            Lifecycle::Running { change: Change::Prefetching(trial), .. } => Some(trial),
            _ => None,
        }
    }

    /// The context that was chosen for it, if one has been.
    pub fn context(&self) -> Option<u32> {
        self.context
    }

    /// Takes the context that was chosen for it. A plan with another context is made again.
    pub fn set_context(&mut self, context: Option<u32>) {
        let planned = self.lifecycle.held().map(|planned| planned.plan.context);
        if self.context != context && planned.is_some() && planned != context {
            self.retry.request_replan();
        }
        self.context = context;
    }

    /// The context of its plan, if that plan was made with all of the cluster's nodes present.
    pub fn settled_context(&self, cluster: &ClusterState) -> Option<u32> {
        let planned = self.lifecycle.held()?;
        (cluster.members.awaited(cluster.now).nodes == 0).then_some(planned.plan.context)
    }

    /// Whether it has been given up on, and the nodes should drop whatever they hold of it.
    pub fn is_abandoned(&self) -> bool {
        self.retry.outage().is_some() && self.lifecycle.held().is_none()
    }

    /// Whether it has yet to get a plan, to be postponed, or to be given up on.
    pub fn awaits_plan(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Unplaced) && self.retry.outage().is_none()
    }

    /// Whether a node that takes no more work must stay for this pipeline's sake.
    pub fn needs(&self, node: NodeId) -> bool {
        match &self.lifecycle {
            Lifecycle::Running { instance, .. } => {
                // Any node may be the source of a download.
                let is_fetching = !instance.is_running() && instance.planned.download_bytes > 0;
                instance.needs(node) || is_fetching
            }
            Lifecycle::Postponed { .. } => false,
            Lifecycle::Unplaced | Lifecycle::Suspended(_) => self.retry.outage().is_none(),
        }
    }

    /// Whether it is idle or waits for nodes, and nothing is about to change that.
    pub fn is_at_rest(&self) -> bool {
        let is_quiet = match &self.lifecycle {
            Lifecycle::Running { change: Change::Moving(_), .. } => false,
            Lifecycle::Running { instance, .. } => {
                instance.is_idle()
                    && instance.report().is_some_and(|report| report.waiting_since.is_none())
            }
            Lifecycle::Postponed { .. } => true,
            Lifecycle::Unplaced | Lifecycle::Suspended(_) => self.retry.outage().is_some(),
        };
        is_quiet && self.profiling.is_none()
    }

    /// The plan that the nodes hold weights for: this leader's, or else the newest of an earlier one.
    pub fn previous_plan(&self, cluster: &ClusterState) -> Option<Plan> {
        if let Some(planned) = self.lifecycle.held() {
            return Some(planned.plan.clone());
        }
        let reports = cluster.roster.keys().filter_map(|&node| cluster.report(node, &self.id));
        reports.max_by_key(|report| report.epoch)?.plan.clone()
    }

    /// Carries out the plan of a user's load, and forgets past failures and any profile request.
    pub fn load(&mut self, planned: Planned, cx: &mut Context) {
        self.set_context(Some(planned.plan.context));
        self.profiling = None;
        self.retry = Retry::default();
        self.adopt(planned, cx);
    }

    /// Carries out a plan. An instance that already does the same work goes on undisturbed.
    pub fn adopt(&mut self, planned: Planned, cx: &mut Context) {
        self.record_plan(&planned, cx.cluster);
        if let Some(instance) = self.instance_mut()
            && is_same_work(&instance.planned.plan, &planned.plan)
        {
            instance.planned = planned;
            return;
        }
        let message = "the model is moving to other nodes; try again";
        self.stop(&Failure::new(FailureKind::Moving, message), cx.out);
        let has_prefix_cache =
            !self.wanted.options.as_ref().is_some_and(|options| options.no_prefix_cache);
        let instance = Instance::new(self.id.clone(), planned, has_prefix_cache, cx);
        self.lifecycle = Lifecycle::Running { instance, change: Change::None };
    }

    /// Stops its instance, if it has one, and ends the requests with `failure`.
    pub fn stop(&mut self, failure: &Failure, out: &mut Outbox) {
        if self.instance().is_some() {
            self.prefetching.renew();
            self.lifecycle.suspend(failure, out);
        }
    }

    /// Has the nodes drop this pipeline, since the one that it helps may need the memory.
    pub fn yield_memory(&mut self, others: &MemoryUsage, cx: &mut Context) {
        self.give_up(unavailable("it waits until its model has a place"), others, cx);
        self.lifecycle = Lifecycle::Unplaced;
        self.profiling = None;
        self.retry.record_attempt(cx.cluster);
    }

    /// Moves the pipeline along. If it gets a plan that counts on part of its neighbours' KV pools,
    /// this returns what they must give up.
    pub fn advance(&mut self, neighbours: &Neighbours, cx: &mut Context) -> Option<Shortage> {
        let cluster = cx.cluster;
        if let Some(instance) = self.instance_mut()
            && let Err(breakdown) = instance.advance(cx)
        {
            self.handle_breakdown(breakdown, &neighbours.usage, cx);
        }
        self.return_wide_memory(neighbours, cx);
        self.advance_prefetch(cx);
        if self.profiling.is_none() && self.needs_plan(&neighbours.usage, cluster) {
            let mut profiling =
                Profiling::new(cx.ids.next(), self.wanted.clone(), cluster.me, cluster.now);
            profiling.is_urgent = self.lifecycle.held().is_some()
                && (self.must_move(cluster) || !self.instance().is_some_and(Instance::is_idle));
            for (&node, failure) in self.retry.exclusions(cluster) {
                profiling.exclude(node, failure.clone());
            }
            self.profiling = Some(profiling);
        }
        let finished = self
            .profiling
            .take_if(|profiling| profiling.advance(cluster, cx.out) && neighbours.are_placed);
        let shortage = finished.and_then(|profiling| self.replan(&profiling, neighbours, cx));
        self.prefetch_weights(cx);
        self.advance_move(cx);
        if self.instance().is_some_and(Instance::is_running) {
            self.last_breakdown = None;
            self.retry.record_success();
        }
        shortage
    }

    /// Records that a plan has been taken, which ends any change that was under way.
    fn record_plan(&mut self, planned: &Planned, cluster: &ClusterState) {
        let model_revision = planned.plan.model_revision();
        self.header_holders = [&model_revision.readers[..], &model_revision.holders].concat();
        self.set_change(Change::None);
        self.retry.record_attempt(cluster);
    }

    fn set_change(&mut self, new: Change) {
        if let Lifecycle::Running { change, .. } = &mut self.lifecycle {
            *change = new;
        }
    }

    /// Has the nodes fetch the weights of the plan that is about to take over, or else spare copies.
    fn prefetch_weights(&mut self, cx: &mut Context) {
        let cluster = cx.cluster;
        if let Some(successor) = self.lifecycle.successor() {
            let model_revision = successor.planned.plan.model_revision();
            self.prefetching.want(&self.id, model_revision, &successor.wants, cx.ids);
        } else if let Some(instance) = self.lifecycle.instance()
            && instance.is_running()
            // Nodes that are away may come back with the copies.
            && cluster.members.awaited(cluster.now).nodes == 0
        {
            let spares = spare_stages(&instance.planned);
            self.prefetching.want(
                &self.id,
                instance.planned.plan.model_revision(),
                &spares,
                cx.ids,
            );
        }
        self.prefetching.advance(cluster, cx.out);
    }

    /// Whether its instance uses a node that takes no more work.
    fn must_move(&self, cluster: &ClusterState) -> bool {
        self.instance().is_some_and(|instance| instance.uses_unavailable_node(cluster))
    }

    fn needs_plan(&self, others: &MemoryUsage, cluster: &ClusterState) -> bool {
        match &self.lifecycle {
            Lifecycle::Running { change: Change::Moving(_) | Change::Prefetching(_), .. } => false,
            Lifecycle::Running { change, .. } if self.must_move(cluster) => {
                !matches!(change, Change::Postponed) || self.retry.is_outdated(cluster)
            }
            // Requests may be waiting for a larger KV pool, so this does not wait for an idle moment.
            Lifecycle::Running { instance, .. } if instance.planned.plan.is_short() => {
                self.retry.is_outdated(cluster) || self.retry.has_more_room(others)
            }
            Lifecycle::Running { instance, .. } => {
                instance.is_idle() && self.retry.is_outdated(cluster)
            }
            Lifecycle::Postponed { .. } => self.retry.is_outdated(cluster),
            Lifecycle::Unplaced | Lifecycle::Suspended(_) => self.retry.is_due(others, cluster),
        }
    }

    /// Plans from a finished profile request, and acts on the outcome.
    fn replan(
        &mut self,
        profiling: &Profiling,
        neighbours: &Neighbours,
        cx: &mut Context,
    ) -> Option<Shortage> {
        let cluster = cx.cluster;
        let others = &neighbours.usage;
        let may_stay = self.instance().is_some() && !self.must_move(cluster);
        let is_busy =
            |instance: &Instance| !instance.is_idle() && !instance.planned.plan.is_short();
        if may_stay && self.instance().is_some_and(is_busy) {
            return None;
        }
        self.retry.record_others(others);
        let mut shortage = None;
        let outcome = profiling.profiles(&self.id.to_string(), cluster).and_then(|profiles| {
            self.wanted = profiles.wanted.clone();
            let input_beside = |others: &MemoryUsage| PlanInput {
                stored_context: self.context,
                others_wide_bytes: neighbours.wide_usage.clone(),
                ..plan_input(profiles.clone(), others, self.previous_plan(cluster))
            };
            let outgoing = if may_stay { None } else { self.instance() };
            let decide = |input: &PlanInput| decide(input, outgoing, cluster);
            let verdict = decide(&input_beside(others));
            if self.may_take_a_share(cluster)
                && let Some(share) = neighbours.pools.share(&verdict, others, input_beside, decide)
            {
                shortage = Some(share.shortage);
                return Ok(Verdict::Plan(share.planned));
            }
            verdict
        });
        match outcome {
            Ok(Verdict::Plan(planned)) if may_stay => self.consider(*planned, cx),
            Ok(Verdict::Plan(planned)) => self.begin_move(*planned, cx),
            Ok(Verdict::Wait(_)) | Err(_) if may_stay => self.retry.record_attempt(cluster),
            Ok(Verdict::Wait(reason)) => {
                self.set_change(Change::Postponed);
                self.lifecycle.postpone(reason);
                self.retry.record_attempt(cluster);
            }
            Err(failure) => {
                // The first cause says more than "the other nodes are too small" does.
                let cause =
                    self.retry.first_exclusion().map(|(node, why)| blame(node, why, cluster));
                self.give_up(cause.unwrap_or(failure), others, cx);
                // A paused node gets its memory back, even though the pipeline has nowhere to go.
                let nodes = self.lifecycle.held().map(|planned| planned.plan.nodes());
                if nodes.into_iter().flatten().any(|node| cluster.is_cordoned(node)) {
                    self.lifecycle = Lifecycle::Unplaced;
                }
            }
        }
        shortage
    }

    fn handle_breakdown(&mut self, breakdown: Breakdown, others: &MemoryUsage, cx: &mut Context) {
        let cause = match &breakdown {
            Breakdown::Interrupted(failure) | Breakdown::Unusable(failure) => failure.clone(),
            Breakdown::Unloadable(node, failure) => blame(*node, failure.clone(), cx.cluster),
            Breakdown::Stalled(node, failure) => {
                unavailable(format!("node {} stalled: {failure}", cx.cluster.name(*node)))
            }
        };
        tracing::warn!("model {:?} stopped: {:?}", self.id.to_string(), cause.message);
        self.stop(&unavailable(format!("{cause}; try again")), cx.out);
        self.last_breakdown = Some(cause);
        self.failovers += 1;
        match breakdown {
            Breakdown::Interrupted(failure) => {
                if !self.retry.allows_another_start() {
                    self.give_up(failure, others, cx);
                }
            }
            Breakdown::Stalled(node, failure) => self.retry.exclude(node, failure),
            Breakdown::Unloadable(node, failure) => {
                self.lifecycle = Lifecycle::Unplaced;
                self.retry.exclude(node, failure);
            }
            Breakdown::Unusable(failure) => {
                self.lifecycle = Lifecycle::Unplaced;
                self.give_up(failure, others, cx);
            }
        }
    }

    /// Makes the pipeline unavailable until its next attempt at a plan.
    fn give_up(&mut self, failure: Failure, others: &MemoryUsage, cx: &mut Context) {
        if self.retry.outage() != Some(&failure) {
            tracing::warn!("model {:?} is unavailable: {:?}", self.id.to_string(), failure.message);
        }
        self.stop(&failure, cx.out);
        self.lifecycle.stop_waiting();
        self.retry.give_up(failure, others, cx.cluster);
    }
}

/// Whether two plans differ in nothing but where their weights come from.
fn is_same_work(first: &Plan, second: &Plan) -> bool {
    let work = |plan: &Plan| Plan { model_revision: None, ..plan.clone() };
    first.model_revision().id == second.model_revision().id && work(first) == work(second)
}

fn unavailable(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Unavailable, message)
}
