//! What a node does while it is the coordinator. It is all dropped when the node steps down: the
//! next coordinator starts from the catalog, from what the stage workers report, and from a transfer.
//!
//! - `world`: the cluster as the coordinator sees it.
//! - `calls`, `caller`, `status`: the admin calls.
//! - `pending_calls`: those of them that need a profile request.
//! - `trial`: readies a plan's weights while the pipeline that it would replace still serves.
//! - `drafts`: a model's draft model.
//! - `profiling`: what a model would cost each node.
//! - `deployment`: keeps one wanted model served.
//! - `retry`: when a model is planned again, and without which nodes.
//! - `replanning`: the plan that it then gets.
//! - `pipeline`: one plan, from loading to serving.
//! - `assignments`: tells the stage workers what to hold.
//! - `prefetching`: tells the weight stores what to fetch ahead of need.
//! - `transfer`: which node should be the coordinator, and what this one gives it.

mod assignments;
mod caller;
mod calls;
mod deployment;
mod drafts;
mod pending_calls;
mod pipeline;
mod prefetching;
mod profiling;
mod replanning;
mod retry;
mod status;
mod step_limits;
mod transfer;
mod trial;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use covey_proto::{
    Epoch, Failure, FailureKind, NodeId,
    admin::Done,
    peer::{
        ClusterView, Generated, ModelState, ProfileReply, StepResult, Submit, admin_reply::Reply,
        generated::Event,
    },
};
use covey_text::{OutputConstraint, did_you_mean};

use self::{
    assignments::Assignments,
    caller::Caller,
    deployment::{Deployment, Pools},
    pending_calls::PendingAdminCall,
    pipeline::Pipeline,
    world::{Roster, Usage, add_usage},
};
pub use self::{drafts::draft, step_limits::step_limits, world::World};
use crate::{
    action::Outbox,
    catalog::{Catalog, Load},
    planning::{DRAFT_SUFFIX, draft_name},
};

/// How often the view is sent even though it has not changed, for a follower that was looking
/// away when it came.
const VIEW_PERIOD: Duration = Duration::from_secs(2);

/// One spell as coordinator.
pub struct Leader {
    counter: Counter,
    pending_calls: Vec<PendingAdminCall>,
    deployments: BTreeMap<String, Deployment>,
    /// What each name meant before a `load` that has yet to serve.
    undo: BTreeMap<String, Option<Load>>,
    /// `remove` calls that wait for every node to have the catalog.
    removers: Vec<(Caller, Done)>,
    forgotten: BTreeSet<NodeId>,
    assignments: Assignments,
    view: ClusterView,
    /// Who has `view`.
    informed: Roster,
    view_due: Duration,
}

/// Numbers a coordinator's profiles and epochs.
struct Counter(u64);

impl Counter {
    fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }

    fn epoch(&mut self, world: &World) -> Epoch {
        Epoch { term: world.term, coordinator: Some(world.me), counter: self.next() }
    }
}

impl Leader {
    /// A coordinator that takes office in `term`.
    pub fn new(term: u64) -> Self {
        Self {
            // An answer to a profile request from an earlier spell must not match one of this spell's.
            counter: Counter(term << 32),
            pending_calls: Vec::new(),
            deployments: BTreeMap::new(),
            undo: BTreeMap::new(),
            removers: Vec::new(),
            forgotten: BTreeSet::new(),
            assignments: Assignments::default(),
            view: ClusterView { term, ..Default::default() },
            informed: Roster::new(),
            view_due: Duration::ZERO,
        }
    }

    /// Ends every request with `failure`.
    pub fn resign(mut self, failure: &Failure, out: &mut Outbox) {
        self.deployments.values_mut().for_each(|it| it.stop_pipeline(failure, out));
    }

    /// Takes a gateway's request.
    pub fn handle_submit(
        &mut self,
        gateway: NodeId,
        submit: Submit,
        now: Duration,
        out: &mut Outbox,
    ) {
        let name = &submit.model;
        let Some(deployment) = self.deployments.get_mut(name) else {
            return refuse(gateway, &submit, self.not_found(name), out);
        };
        let (state, detail) = deployment.state();
        let not_ready = |kind| Failure::new(kind, format!("model {name:?} is not ready: {detail}"));
        let failure = match (state, &mut deployment.pipeline) {
            (ModelState::Unavailable, _) => not_ready(FailureKind::Unavailable),
            (ModelState::Loading, _) | (_, None) => not_ready(FailureKind::Moving),
            _ if submit.header_digest != deployment.wanted.header_digest => {
                let message =
                    format!("model {name:?} has just been replaced; send the request again");
                Failure::new(FailureKind::Replaced, message)
            }
            (ModelState::Ready, Some(pipeline)) => {
                return pipeline
                    .drive(now, out, |scheduler| scheduler.submit(gateway, submit, now));
            }
        };
        refuse(gateway, &submit, failure, out);
    }

    /// Takes the constraint that a request waits for.
    pub fn handle_constraint(
        &mut self,
        (gateway, request): (NodeId, u64),
        constraint: Result<OutputConstraint, Failure>,
        now: Duration,
        out: &mut Outbox,
    ) {
        let has_it = |it: &&mut Pipeline| it.scheduler().is_some_and(|it| it.has(gateway, request));
        if let Some(pipeline) = self.pipelines().find(has_it) {
            pipeline.drive(now, out, |scheduler| {
                scheduler.set_constraint(gateway, request, constraint, now)
            });
        }
    }

    /// Takes a gateway's word that it no longer wants a request.
    pub fn handle_cancel(
        &mut self,
        gateway: NodeId,
        request: u64,
        now: Duration,
        out: &mut Outbox,
    ) {
        for pipeline in self.pipelines() {
            pipeline.drive(now, out, |scheduler| scheduler.cancel(gateway, request, now));
        }
    }

    /// Takes a step's result, unless its epoch is over. Says whether [`advance`](Self::advance) is due.
    pub fn handle_result(&mut self, result: StepResult, now: Duration, out: &mut Outbox) -> bool {
        let pipeline = self.pipelines().find(|it| result.epoch == Some(it.epoch));
        pipeline.is_some_and(|pipeline| pipeline.handle_result(result, now, out))
    }

    /// Takes a node's answer to a profile request.
    pub fn handle_profile_reply(&mut self, from: NodeId, profiled: ProfileReply) {
        let asked = self.pending_calls.iter_mut().flat_map(PendingAdminCall::profilings);
        let own = self.deployments.values_mut().filter_map(|it| it.profiling.as_mut());
        asked.chain(own).for_each(|profiling| profiling.handle_profile_reply(from, &profiled));
    }

    /// Drops the requests of a gateway whose connection broke.
    pub fn forget_gateway(&mut self, gateway: NodeId) {
        self.pipelines().for_each(|pipeline| pipeline.forget_gateway(gateway));
    }

    /// Brings the cluster a step nearer to what the catalog wants.
    pub fn advance(&mut self, world: &World, catalog: &mut Catalog, out: &mut Outbox) {
        self.advance_pending_calls(world, catalog, out);
        drafts::reconcile(catalog, world);
        self.drop_unwanted(catalog, out);
        let mut wanted: Vec<_> =
            catalog.wanted().map(|(name, it)| (name.to_owned(), it.clone())).collect();
        wanted.sort_by_key(|(name, _)| name.ends_with(DRAFT_SUFFIX));
        // Callers hear that a model is ready only after their gateway has.
        let mut later = Outbox::default();
        // A default context takes what memory is left, so models are placed in the order of loading.
        let mut has_turn = true;
        for (name, model) in wanted {
            let others = self.usage(&[&name]);
            let neighbours = self.deployments.iter().filter(|(other, _)| **other != name);
            let pools = Pools::of(neighbours.map(|(_, other)| other));
            let drafted = name.strip_suffix(DRAFT_SUFFIX).and_then(|it| self.deployments.get(it));
            let must_yield = drafted.is_some_and(|it| it.state().0 == ModelState::Unavailable);
            let deployment = self
                .deployments
                .entry(name.clone())
                .or_insert_with(|| Deployment::new(&name, model));
            if must_yield {
                deployment.yield_memory(&others, world, &mut later);
                continue;
            }
            deployment.set_context(catalog.context(&name));
            let shortage =
                deployment.advance(&others, &pools, has_turn, world, &mut self.counter, &mut later);
            catalog.revise(&name, &deployment.wanted, world.me);
            // An entry of an earlier release has no context. It gets one once its nodes are all here.
            if let Some(planned) = deployment.held()
                && world.members.awaited(world.now).nodes == 0
            {
                catalog.record_context(&name, planned.plan.context);
            }
            has_turn &= !deployment.is_unplaced();
            let (state, _) = deployment.state();
            if state != ModelState::Loading
                && let Some(before) = self.undo.remove(&name)
                && state == ModelState::Unavailable
            {
                catalog.restore(&name, before, world.me);
                if catalog.get(&draft_name(&name)).is_some() {
                    catalog.put(&draft_name(&name), None, world.me);
                }
            }
            if let Some(shortage) = shortage {
                let neighbours = self.deployments.iter_mut().filter(|(other, _)| **other != name);
                neighbours.for_each(|(_, other)| other.shrink(&shortage, &mut later));
            }
        }
        self.drop_unwanted(catalog, &mut later);
        self.add_wanted(catalog);
        let prefetches = self.deployments.values().filter_map(Deployment::prefetch);
        let trials: Vec<_> = self
            .pending_calls
            .iter()
            .filter_map(PendingAdminCall::trial)
            .chain(prefetches)
            .collect();
        self.assignments.advance(
            &self.deployments,
            &trials,
            catalog,
            world,
            &mut self.counter,
            out,
        );
        self.send_view(world, catalog, out);
        let agrees = |&node: &NodeId| {
            world.members.heartbeat(node).is_some_and(|it| it.catalog_digest == catalog.digest())
        };
        if !self.removers.is_empty() && world.roster.keys().all(agrees) {
            self.removers
                .drain(..)
                .for_each(|(caller, done)| caller.answer(Reply::Done(done), out));
        }
        while let Some(action) = later.pop() {
            out.push(action);
        }
    }

    fn drop_unwanted(&mut self, catalog: &Catalog, out: &mut Outbox) {
        self.deployments.retain(|name, deployment| {
            let failure = match catalog.get(name) {
                Some(wanted) if *wanted == deployment.wanted => return true,
                Some(_) => {
                    let message = format!("model {name:?} was loaded again with other settings");
                    Failure::new(FailureKind::Moving, message)
                }
                None => unloaded(name),
            };
            deployment.stop(&failure, out);
            false
        });
    }

    /// A model that a failed load has given back its name must not be missing from a single view.
    fn add_wanted(&mut self, catalog: &Catalog) {
        for (name, wanted) in catalog.wanted() {
            if !self.deployments.contains_key(name) {
                let mut deployment = Deployment::new(name, wanted.clone());
                deployment.set_context(catalog.context(name));
                self.deployments.insert(name.into(), deployment);
            }
        }
    }

    fn send_view(&mut self, world: &World, catalog: &Catalog, out: &mut Outbox) {
        self.forgotten.retain(|node| !world.roster.contains_key(node));
        let is_drained = |&node: &NodeId| {
            world.is_resting(node)
                && world.reports(node).is_empty()
                && !self.deployments.values().any(|it| it.needs(node))
        };
        let view = ClusterView {
            coordinator: Some(world.me),
            term: self.view.term,
            models: self
                .deployments
                .iter()
                .filter(|(name, _)| !name.ends_with(DRAFT_SUFFIX))
                .map(|(_, it)| it.served(world, catalog.default_name()))
                .collect(),
            drained: world.roster.keys().copied().filter(is_drained).collect(),
            forgotten: self.forgotten.iter().copied().collect(),
            detail: String::new(),
        };
        if self.view != view || world.now >= self.view_due {
            self.view = view;
            self.view_due = world.now + VIEW_PERIOD;
            self.informed.clear();
        }
        for (&node, serial) in &world.roster {
            if self.informed.get(&node) != Some(serial) {
                out.send(node, self.view.clone());
            }
        }
        self.informed.clone_from(&world.roster);
    }

    fn pipelines(&mut self) -> impl Iterator<Item = &mut Pipeline> {
        let own =
            self.deployments.values_mut().filter_map(|deployment| deployment.pipeline.as_mut());
        own.chain(self.pending_calls.iter_mut().filter_map(PendingAdminCall::trial_pipeline))
    }

    /// What the plans of all models but these take on each node.
    fn usage(&self, except: &[&str]) -> Usage {
        let others = self.deployments.iter().filter(|(name, _)| !except.contains(&name.as_str()));
        let mut usage = Usage::new();
        others.for_each(|(_, other)| add_usage(&mut usage, &other.usage()));
        for trial in self.pending_calls.iter().filter_map(PendingAdminCall::trial) {
            add_usage(&mut usage, &trial.pipeline.planned.bytes);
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

/// Tells a gateway that its request will not be served.
pub fn refuse(gateway: NodeId, submit: &Submit, failure: Failure, out: &mut Outbox) {
    out.send(gateway, Generated { request: submit.request, event: Some(Event::Failed(failure)) });
}

fn unloaded(name: &str) -> Failure {
    Failure::new(FailureKind::Unavailable, format!("model {name:?} was unloaded"))
}
