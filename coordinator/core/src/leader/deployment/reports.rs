//! What gateways and status are told of a deployment.

use covey_proto::{
    admin,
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
        ServedModel {
            name: self.name.clone(),
            state: state.into(),
            detail,
            header_digest: self.wanted.header_digest.clone(),
            holders: self.holders.clone(),
            context: self.held().map_or(0, |planned| planned.plan.context),
            manners: manners
                .map(|it| Manners { is_default: default_name == Some(&self.name), ..it }),
        }
    }

    /// What status shows of it.
    pub fn summary(&self, world: &World) -> admin::Model {
        let (state, detail) = self.state();
        let pipeline = self.pipeline.as_ref();
        let mut planned = pipeline.map(|it| it.summary(world)).unwrap_or_default();
        planned
            .progress
            .extend(pipeline.into_iter().flat_map(|it| it.progress(&self.name, world).nodes));
        planned.progress.extend(self.stocking.progress(world));
        planned.notes.extend(self.stocking.failures(world));
        let is_stocked = pipeline
            .is_some_and(|it| it.is_running() && self.stocking.has(&it.planned.spares, world));
        admin::Model {
            name: self.name.clone(),
            state: state.into(),
            detail,
            source: self.wanted.source.clone(),
            failovers: self.failovers,
            protected: planned.protected && is_stocked && self.retry.none_lost(world),
            ..planned
        }
    }
}
