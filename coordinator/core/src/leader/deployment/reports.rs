//! What gateways and status are told of a deployment.

use covey_proto::{
    NodeId, admin,
    peer::{Manners, ModelState, Progress, ServedModel},
};

use super::{Deployment, World};

impl Deployment {
    /// Its state, and why it is not ready.
    pub fn state(&self) -> (ModelState, String) {
        if let Some(why) = self.postponed.clone().filter(|_| self.pipeline.is_none()) {
            return (ModelState::Loading, why);
        }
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
    pub fn served(&self, world: &World, default_name: Option<&str>) -> ServedModel {
        let manners = self.wanted.options.as_ref().and_then(|options| options.manners.clone());
        let (state, mut detail) = self.state();
        for it in self
            .pipeline
            .iter()
            .filter(|_| state != ModelState::Ready)
            .flat_map(|it| it.progress(&self.name, world).nodes)
        {
            let Progress { activity, done_bytes, total_bytes } = it.progress.unwrap_or_default();
            let percent = done_bytes.saturating_mul(100).checked_div(total_bytes).unwrap_or(0);
            detail += &format!("; {} is {activity}, {percent}%", it.node);
        }
        let context = self.held().map(|planned| planned.plan.context).or(self.context);
        ServedModel {
            name: self.name.clone(),
            state: state.into(),
            detail,
            header_digest: self.wanted.header_digest.clone(),
            holders: self.holders(world),
            context: context.unwrap_or(0),
            is_moving: state == ModelState::Loading
                && context.is_some()
                && !self.is_first_load
                && self.postponed.is_none(),
            manners: manners
                .map(|it| Manners { is_default: default_name == Some(&self.name), ..it }),
        }
    }

    /// The nodes that have its header. Before a new coordinator's first plan, those that hold a part.
    fn holders(&self, world: &World) -> Vec<NodeId> {
        if !self.holders.is_empty() {
            return self.holders.clone();
        }
        let nodes = world.roster.keys().copied();
        nodes.filter(|&node| world.report(node, &self.name).is_some()).collect()
    }

    /// What status shows of it.
    pub fn summary(&self, world: &World) -> admin::Model {
        let (state, detail) = self.state();
        let pipeline = self.pipeline.as_ref();
        let mut planned = pipeline.map(|it| it.summary(world)).unwrap_or_default();
        planned
            .progress
            .extend(pipeline.into_iter().flat_map(|it| it.progress(&self.name, world).nodes));
        if let Some(trial) = self.prefetch() {
            planned.progress.extend(trial.pipeline.progress(&trial.name, world).nodes);
        }
        planned.progress.extend(self.prefetching.progress(world));
        planned.notes.extend(self.prefetching.failures(world));
        let is_prefetched = pipeline
            .is_some_and(|it| it.is_running() && self.prefetching.has(&it.planned.spares, world));
        admin::Model {
            name: self.name.clone(),
            state: state.into(),
            detail,
            source: self.wanted.source.clone(),
            failovers: self.failovers,
            protected: planned.protected && is_prefetched && self.retry.none_lost(world),
            ..planned
        }
    }
}
