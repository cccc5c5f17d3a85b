//! A model of the catalog as the leader runs it: its pipelines, and the users who wait for it to load.

use std::collections::BTreeMap;

use covey_proto::{
    Failure, PipelineId,
    peer::{PipelineRole, ServedModel, WantedModel, admin_reply::Reply},
};

use super::{
    caller::Caller,
    cluster_state::ClusterState,
    drafts,
    pipeline::{Availability, Pipeline},
};
use crate::action::Outbox;

/// One catalog entry's state on the leader.
pub struct Deployment {
    /// The id of the pipeline that answers requests, which every deployment has.
    serving_id: PipelineId,
    pipelines: BTreeMap<PipelineId, Pipeline>,
    /// Whether the name is new and the model has yet to serve. Requests do not wait for such a load.
    pub is_first_load: bool,
    /// The `load` calls that wait for the model to be ready.
    callers: Vec<Caller>,
}

impl Deployment {
    /// A deployment whose pipelines have no plans yet.
    pub fn new(name: &str, wanted: &WantedModel) -> Self {
        let pipelines = wanted_pipelines(name, wanted).into_iter();
        Self {
            serving_id: PipelineId::serving(name),
            pipelines: pipelines.map(|(id, own)| (id.clone(), Pipeline::new(id, own))).collect(),
            is_first_load: false,
            callers: Vec::new(),
        }
    }

    /// The pipeline that answers requests.
    pub fn serving(&self) -> &Pipeline {
        &self.pipelines[&self.serving_id]
    }

    pub fn pipeline(&self, id: &PipelineId) -> Option<&Pipeline> {
        self.pipelines.get(id)
    }

    pub fn pipeline_mut(&mut self, id: &PipelineId) -> Option<&mut Pipeline> {
        self.pipelines.get_mut(id)
    }

    pub fn pipelines(&self) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.values()
    }

    pub fn pipelines_mut(&mut self) -> impl Iterator<Item = &mut Pipeline> {
        self.pipelines.values_mut()
    }

    pub fn into_pipelines(self) -> impl Iterator<Item = Pipeline> {
        self.pipelines.into_values()
    }

    /// The catalog's entry for what the pipelines run. Profiling may have pinned or renamed their weights
    /// since the deployment was made.
    pub fn wanted(&self) -> WantedModel {
        let draft = self.pipelines().find(|pipeline| pipeline.id.role() == PipelineRole::Draft);
        WantedModel {
            draft: draft.map(|pipeline| Box::new(pipeline.wanted.clone())),
            ..self.serving().wanted.clone()
        }
    }

    /// Whether its pipelines are those that a catalog entry asks for.
    pub fn runs(&self, wanted: &WantedModel) -> bool {
        let wanted = wanted_pipelines(&self.serving_id.model, wanted);
        wanted.iter().eq(self.pipelines().map(|pipeline| (&pipeline.id, &pipeline.wanted)))
    }

    /// What gateways need to know of the model.
    pub fn served(&self, default_name: Option<&str>, cluster: &ClusterState) -> ServedModel {
        self.serving().served(self.is_first_load, default_name, cluster)
    }

    /// Answers `caller` once the model is ready, or has been given up on.
    pub fn add_caller(&mut self, caller: Caller) {
        self.callers.push(caller);
    }

    /// Tells the waiting `load` calls how far the model has come, and answers them once that is decided.
    /// They do not wait for a draft pipeline, which the model can do without.
    pub fn update_callers(&mut self, cluster: &ClusterState, out: &mut Outbox) {
        let serving = &self.pipelines[&self.serving_id];
        match (serving.instance(), serving.availability()) {
            (Some(instance), _) if instance.is_running() => {
                self.is_first_load = false;
                for caller in self.callers.drain(..) {
                    caller.answer(Reply::Model(serving.summary(cluster)), out);
                }
            }
            (Some(instance), _) => {
                let progress = instance.progress(cluster);
                for caller in &mut self.callers {
                    caller.tell(&progress, out);
                }
            }
            (None, Availability::Unavailable(failure)) => self.fail_callers(&failure, out),
            (None, _) => {}
        }
    }

    /// Ends the model's requests and `load` calls with `failure`.
    pub fn stop(&mut self, failure: &Failure, out: &mut Outbox) {
        for pipeline in self.pipelines.values_mut() {
            pipeline.stop(failure, out);
        }
        self.fail_callers(failure, out);
    }

    fn fail_callers(&mut self, failure: &Failure, out: &mut Outbox) {
        for caller in self.callers.drain(..) {
            caller.fail(failure.clone(), out);
        }
    }
}

/// The pipelines that a catalog entry asks for, each with the weights that it runs.
fn wanted_pipelines(name: &str, wanted: &WantedModel) -> BTreeMap<PipelineId, WantedModel> {
    let mut own = wanted.clone();
    let pinned_draft = own.draft.take();
    let mut pipelines = BTreeMap::new();
    if let Some(unpinned) = drafts::wanted_for(&own) {
        pipelines.insert(PipelineId::drafting(name), pinned_draft.map_or(unpinned, |draft| *draft));
    }
    pipelines.insert(PipelineId::serving(name), own);
    pipelines
}
