//! What a node does while it is the leader. All of it is dropped when the node steps down: the next
//! leader starts from the catalog, from what the stage workers report, and from a leadership transfer.
//!
//! A model of the catalog is a *deployment*. That has one or more *pipelines*, each with a role. A pipeline
//! runs one *instance* at a time, which is one plan under one epoch. An instance's scheduler belongs to the
//! model's [engine](crate::engine), so no token passes through here.
//!
//! What it keeps running:
//! - `deployment`: one model's pipelines, and the users who wait for it.
//! - `pipeline`: plans a pipeline, watches its instance, and plans again.
//! - `instance`: one plan, from loading to serving.
//! - `trial`: an instance that readies weights while the one that it would replace still serves.
//! - `scheduling`: the step limits and scheduler settings that follow from a plan.
//!
//! How it plans:
//! - `profiling`: asks each node what a model would cost it.
//! - `retry`: when a pipeline is planned again, and without which nodes.
//! - `replanning`: the plan that it then gets.
//! - `drafts`: plans a model together with its draft model.
//!
//! Whom it talks to:
//! - `assignments`: tells the stage workers what to hold.
//! - `prefetching`: tells the weight stores what to fetch ahead of need.
//! - `calls`, `pending_calls`, `caller`, `status`: answer the admin calls.
//! - `transfer`: which node should lead, and what this one gives it.
//!
//! What all of those are given:
//! - `cluster_state`: the cluster as the leader sees it at one moment.
//! - `context`: that, with a source of ids and the queue of actions.

mod assignments;
mod caller;
mod calls;
mod cluster_state;
mod context;
mod deployment;
mod drafts;
mod instance;
mod pending_calls;
mod pipeline;
mod prefetching;
mod profiling;
mod replanning;
mod retry;
mod scheduling;
mod status;
mod transfer;
mod trial;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use covey_proto::{
    Epoch, Failure, FailureKind, NodeId, PipelineId,
    admin::Done,
    peer::{ClusterView, PipelineRole, ProfileReply, StepResult, Submit, admin_reply::Reply},
};
use covey_text::did_you_mean;

use self::{
    assignments::AssignSender,
    caller::Caller,
    cluster_state::{MemoryUsage, Roster, add_usage},
    context::{Context, IdSource},
    deployment::Deployment,
    instance::Instance,
    pending_calls::PendingAdminCall,
    pipeline::{Availability, Neighbours, Pipeline, ShrinkablePools},
};
pub use self::{
    cluster_state::ClusterState, scheduling::scheduler_config, transfer::OutgoingTransfer,
};
use crate::{
    action::Outbox,
    catalog::{Catalog, Load},
    engine::{Event, refusal},
};

/// How often the view is sent even though it has not changed. A node ignores a view that comes before it
/// follows the sender.
const VIEW_PERIOD: Duration = Duration::from_secs(2);

/// The state of a leader, from its election until it steps down.
pub struct Leader {
    ids: IdSource,
    pending_calls: Vec<PendingAdminCall>,
    deployments: BTreeMap<String, Deployment>,
    /// What each name meant before a `load` that has yet to serve. A load that fails is undone.
    undo: BTreeMap<String, Option<Load>>,
    /// The `remove` calls that wait for every node to have the catalog, with their answers.
    removers: Vec<(Caller, Done)>,
    /// The lost nodes that a user has told the cluster to forget.
    forgotten: BTreeSet<NodeId>,
    assignments: AssignSender,
    view: ClusterView,
    /// The nodes that have been sent `view`, each with the serial of the link that it went on.
    informed: Roster,
    view_due: Duration,
}

impl Leader {
    /// A leader that was elected in `term`.
    pub fn new(term: u64) -> Self {
        Self {
            ids: IdSource::new(term),
            pending_calls: Vec::new(),
            deployments: BTreeMap::new(),
            undo: BTreeMap::new(),
            removers: Vec::new(),
            forgotten: BTreeSet::new(),
            assignments: AssignSender::default(),
            view: ClusterView { term, ..Default::default() },
            informed: Roster::new(),
            view_due: Duration::ZERO,
        }
    }

    /// Stops every scheduler. The gateways submit their requests to the next leader, and the nodes that
    /// relayed admin calls repeat those.
    pub fn step_down(self, out: &mut Outbox) {
        for instance in self.into_instances() {
            instance.stop(&changing_leader(), out);
        }
    }

    /// Refuses a request that no engine has taken, and says why.
    pub fn refuse(&self, gateway: NodeId, submit: &Submit, out: &mut Outbox) {
        let name = &submit.model;
        let not_ready = |kind, detail: &str| {
            Failure::new(kind, format!("model {name:?} is not ready: {detail}"))
        };
        let availability = self.deployments.get(name).map(|model| model.serving().availability());
        let failure = match availability {
            None => self.not_found(name),
            Some(Availability::Unavailable(cause)) => {
                not_ready(FailureKind::Unavailable, &cause.message)
            }
            Some(Availability::Loading(detail)) => not_ready(FailureKind::Moving, &detail),
            // The request came just before the scheduler started. Passing it on could put it behind its
            // own cancel, so the gateway is left to submit it again.
            Some(Availability::Ready) => not_ready(FailureKind::Moving, "it is starting"),
        };
        out.send(gateway, refusal(submit, failure));
    }

    /// Takes a step result that no engine has taken: that of a probe, or of an epoch that is over.
    pub fn handle_probe_result(&mut self, result: StepResult, out: &mut Outbox) {
        if let Some(instance) = result.epoch.and_then(|epoch| self.instance_mut(epoch)) {
            instance.handle_probe_result(result, out);
        }
    }

    /// Takes an engine's event, unless its epoch is over.
    pub fn handle_event(&mut self, event: Event) {
        if let Some(instance) = self.instance_mut(event.epoch) {
            instance.handle_event(event.kind);
        }
    }

    /// Takes a node's answer to a profile request.
    pub fn handle_profile_reply(&mut self, from: NodeId, reply: &ProfileReply) {
        let for_calls = self.pending_calls.iter_mut().flat_map(PendingAdminCall::profilings);
        let pipelines = self.deployments.values_mut().flat_map(Deployment::pipelines_mut);
        for profiling in for_calls.chain(pipelines.filter_map(|own| own.profiling.as_mut())) {
            profiling.handle_profile_reply(from, reply);
        }
    }

    /// Brings the cluster a step nearer to what the catalog wants.
    pub fn advance(&mut self, cluster: &ClusterState, catalog: &mut Catalog, out: &mut Outbox) {
        self.advance_pending_calls(cluster, catalog, out);
        self.follow_catalog(catalog, out);

        // A caller must hear that its model is ready only after its gateway has, so the view goes first.
        let mut after_view = Outbox::default();
        self.advance_pipelines(cluster, catalog, &mut after_view);
        for deployment in self.deployments.values_mut() {
            deployment.update_callers(cluster, &mut after_view);
        }
        self.undo_failed_loads(cluster, catalog);
        // A model that a failed load has given back its name must not be missing from a single view.
        self.follow_catalog(catalog, &mut after_view);

        let trials = self.pending_calls.iter().filter_map(PendingAdminCall::trial);
        let mut cx = Context { cluster, ids: &mut self.ids, out };
        self.assignments.advance(&self.deployments, trials, catalog, &mut cx);
        self.send_view(cluster, catalog, out);
        if !self.removers.is_empty() && cluster.all_have_catalog(catalog) {
            for (caller, done) in self.removers.drain(..) {
                caller.answer(Reply::Done(done), out);
            }
        }
        out.append(after_view);
    }

    /// Moves each pipeline along, in the order in which they get memory: all that serve, as they were
    /// loaded, and then those that only help.
    fn advance_pipelines(
        &mut self,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let deployments = catalog.wanted().filter_map(|(name, _)| self.deployments.get(name));
        let mut ids: Vec<_> = deployments
            .flat_map(Deployment::pipelines)
            .map(|pipeline| pipeline.id.clone())
            .collect();
        ids.sort_by_key(|id| id.role() != PipelineRole::Serve);

        let mut are_placed = true;
        for id in ids {
            let usage = self.usage(|other| *other != id);
            let wide_usage = self.wide_usage(|other| *other != id);
            let pools = ShrinkablePools::of(self.pipelines().filter(|other| other.id != id));
            let Some(deployment) = self.deployments.get_mut(&id.model) else { continue };
            let serves = id.role() == PipelineRole::Serve;
            // A helper takes no memory from other models, and neither does a model that never served.
            let may_shrink_others = serves && !deployment.is_first_load;
            let pools = if may_shrink_others { pools } else { ShrinkablePools::default() };
            let must_yield = !serves && deployment.serving().availability().is_unavailable();
            let Some(pipeline) = deployment.pipeline_mut(&id) else { continue };
            let mut cx = Context { cluster, ids: &mut self.ids, out };
            if must_yield {
                pipeline.yield_memory(&usage, &mut cx);
                continue;
            }

            // The catalog keeps the context that clients rely on. A helper's lasts only with this leader.
            if serves {
                pipeline.set_context(catalog.context(&id.model));
            }
            let shortage =
                pipeline.advance(&Neighbours { usage, wide_usage, pools, are_placed }, &mut cx);
            are_placed &= !pipeline.awaits_plan();
            match pipeline.settled_context(cluster) {
                Some(context) if serves => catalog.record_context(&id.model, context),
                Some(context) => pipeline.set_context(pipeline.context().or(Some(context))),
                None => {}
            }
            catalog.revise(&id.model, &deployment.wanted(), cluster.me);

            if let Some(shortage) = shortage {
                let pipelines = self.deployments.values_mut().flat_map(Deployment::pipelines_mut);
                for other in pipelines.filter(|other| other.id != id) {
                    other.shrink(&shortage, out);
                }
            }
        }
    }

    /// Gives each name whose new load has been given up on back to what it meant before.
    fn undo_failed_loads(&mut self, cluster: &ClusterState, catalog: &mut Catalog) {
        for (name, deployment) in &self.deployments {
            let availability = deployment.serving().availability();
            if !matches!(availability, Availability::Loading(_))
                && let Some(before) = self.undo.remove(name)
                && availability.is_unavailable()
            {
                catalog.restore(name, before, cluster.me);
            }
        }
    }

    /// Drops the deployments that the catalog no longer wants, and adds those that it lacks.
    fn follow_catalog(&mut self, catalog: &Catalog, out: &mut Outbox) {
        self.deployments.retain(|name, deployment| {
            let failure = match catalog.get(name) {
                Some(wanted) if deployment.runs(wanted) => return true,
                Some(_) => {
                    let message = format!("model {name:?} was loaded again with other settings");
                    Failure::new(FailureKind::Moving, message)
                }
                None => unloaded(name),
            };
            deployment.stop(&failure, out);
            false
        });
        for (name, wanted) in catalog.wanted() {
            if !self.deployments.contains_key(name) {
                let mut deployment = Deployment::new(name, wanted);
                if let Some(serving) = deployment.pipeline_mut(&PipelineId::serving(name)) {
                    serving.set_context(catalog.context(name));
                }
                self.deployments.insert(name.into(), deployment);
            }
        }
    }

    fn send_view(&mut self, cluster: &ClusterState, catalog: &Catalog, out: &mut Outbox) {
        self.forgotten.retain(|node| !cluster.roster.contains_key(node));
        let is_drained = |&node: &NodeId| {
            cluster.is_cordoned(node)
                && cluster.reports(node).is_empty()
                && !self.pipelines().any(|pipeline| pipeline.needs(node))
        };
        let default_name = catalog.default_name();
        let view = ClusterView {
            coordinator: Some(cluster.me),
            term: self.view.term,
            models: self
                .deployments
                .values()
                .map(|model| model.served(default_name, cluster))
                .collect(),
            drained: cluster.roster.keys().copied().filter(is_drained).collect(),
            forgotten: self.forgotten.iter().copied().collect(),
            detail: String::new(),
        };
        if self.view != view || cluster.now >= self.view_due {
            self.view = view;
            self.view_due = cluster.now + VIEW_PERIOD;
            self.informed.clear();
        }
        for (&node, serial) in &cluster.roster {
            if self.informed.get(&node) != Some(serial) {
                out.send(node, self.view.clone());
            }
        }
        self.informed.clone_from(&cluster.roster);
    }

    fn pipeline(&self, id: &PipelineId) -> Option<&Pipeline> {
        self.deployments.get(&id.model)?.pipeline(id)
    }

    fn pipelines(&self) -> impl Iterator<Item = &Pipeline> {
        self.deployments.values().flat_map(Deployment::pipelines)
    }

    fn into_instances(self) -> impl Iterator<Item = Instance> {
        let pipelines = self.deployments.into_values().flat_map(Deployment::into_pipelines);
        pipelines.filter_map(Pipeline::into_instance)
    }

    /// The instance that runs steps under an epoch: a pipeline's, or that of a load's trial.
    fn instance_mut(&mut self, epoch: Epoch) -> Option<&mut Instance> {
        let pipelines = self.deployments.values_mut().flat_map(Deployment::pipelines_mut);
        let trials = self.pending_calls.iter_mut().filter_map(PendingAdminCall::trial_instance);
        let mut instances = pipelines.filter_map(Pipeline::instance_mut).chain(trials);
        instances.find(|instance| instance.epoch == epoch)
    }

    /// The memory that the pipelines which `counts` picks take on each device, with that of all trials.
    fn usage(&self, counts: impl Fn(&PipelineId) -> bool) -> MemoryUsage {
        let mut usage = MemoryUsage::new();
        for pipeline in self.pipelines().filter(|pipeline| counts(&pipeline.id)) {
            add_usage(&mut usage, &pipeline.usage());
        }
        for trial in self.pending_calls.iter().filter_map(PendingAdminCall::trial) {
            add_usage(&mut usage, &trial.instance.planned.bytes);
        }
        usage
    }

    /// The further memory that those pipelines' wide layouts have borrowed.
    fn wide_usage(&self, counts: impl Fn(&PipelineId) -> bool) -> MemoryUsage {
        let mut usage = MemoryUsage::new();
        for pipeline in self.pipelines().filter(|pipeline| counts(&pipeline.id)) {
            add_usage(&mut usage, &pipeline.wide_usage());
        }
        usage
    }

    fn not_found(&self, name: &str) -> Failure {
        let loaded: Vec<_> = self.deployments.keys().map(String::as_str).collect();
        let hint = did_you_mean(name, &loaded);
        let loaded = if loaded.is_empty() { "none".to_owned() } else { loaded.join(", ") };
        let message = format!("no model is named {name:?}; loaded: {loaded}{hint}");
        Failure::new(FailureKind::NotFound, message)
    }
}

fn unloaded(name: &str) -> Failure {
    Failure::new(FailureKind::Unavailable, format!("model {name:?} was unloaded"))
}

fn changing_leader() -> Failure {
    Failure::new(FailureKind::Moving, "the cluster is changing coordinator; try again")
}
