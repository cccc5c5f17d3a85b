//! What gateways and `covey status` are told of a pipeline. Its wire messages are made here, last.

use covey_proto::{
    Failure, NodeId, admin,
    peer::{Manners, ModelState, Progress, ServedModel},
};

use super::{Pipeline, lifecycle::Lifecycle};
use crate::leader::{cluster_state::ClusterState, prefetching::spare_stages};

/// Whether a pipeline takes requests.
#[derive(PartialEq)]
pub enum Availability {
    Ready,
    /// It is on its way to being ready. The text says what it waits for.
    Loading(String),
    /// It has been given up on for this reason, until the next attempt.
    Unavailable(Failure),
}

impl Availability {
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }

    fn state(&self) -> ModelState {
        match self {
            Self::Ready => ModelState::Ready,
            Self::Loading(_) => ModelState::Loading,
            Self::Unavailable(_) => ModelState::Unavailable,
        }
    }

    fn into_detail(self) -> String {
        match self {
            Self::Ready => String::new(),
            Self::Loading(detail) => detail,
            Self::Unavailable(failure) => failure.message,
        }
    }
}

impl Pipeline {
    pub fn availability(&self) -> Availability {
        let loading = |usual: &str| {
            Availability::Loading(match &self.last_breakdown {
                Some(cause) => format!("{cause}; it is being placed again"),
                None => usual.to_owned(),
            })
        };
        match &self.lifecycle {
            Lifecycle::Running { instance, .. } if instance.report().is_some() => {
                Availability::Ready
            }
            Lifecycle::Running { .. } => loading("its nodes are loading their weights"),
            Lifecycle::Postponed { reason, .. } => Availability::Loading(reason.clone()),
            Lifecycle::Unplaced | Lifecycle::Suspended(_) => match self.retry.outage() {
                Some(failure) => Availability::Unavailable(failure.clone()),
                None => loading("it is being placed"),
            },
        }
    }

    /// What gateways need to know of the model that this pipeline serves. They hold requests for a model
    /// that is being placed again, unless it `is_first_load`.
    pub fn served(
        &self,
        is_first_load: bool,
        default_name: Option<&str>,
        cluster: &ClusterState,
    ) -> ServedModel {
        let availability = self.availability();
        let state = availability.state();
        let mut detail = availability.into_detail();
        if state != ModelState::Ready
            && let Some(instance) = self.instance()
        {
            for loading in instance.progress(cluster).nodes {
                let Progress { activity, done_bytes, total_bytes } =
                    loading.progress.unwrap_or_default();
                let percent = done_bytes.saturating_mul(100).checked_div(total_bytes).unwrap_or(0);
                detail += &format!("; {} is {activity}, {percent}%", loading.node);
            }
        }
        let context = self.lifecycle.held().map(|planned| planned.plan.context).or(self.context);
        let is_postponed = matches!(self.lifecycle, Lifecycle::Postponed { .. });
        let is_default = default_name == Some(&self.id.model);
        let manners = self.wanted.options.as_ref().and_then(|options| options.manners.clone());
        ServedModel {
            name: self.id.model.clone(),
            state: state.into(),
            detail,
            header_digest: self.wanted.header_digest.clone(),
            holders: self.header_holders(cluster),
            context: context.unwrap_or(0),
            is_moving: state == ModelState::Loading
                && context.is_some()
                && !is_first_load
                && !is_postponed,
            manners: manners.map(|manners| Manners { is_default, ..manners }),
        }
    }

    /// The pipeline's entry in `covey status`.
    pub fn summary(&self, cluster: &ClusterState) -> admin::Model {
        let mut summary = admin::Model::default();
        let mut has_spares = false;
        if let Some(instance) = self.instance() {
            summary = instance.summary();
            summary.progress.extend(instance.progress(cluster).nodes);
            has_spares = instance.is_running()
                && self.prefetching.has(&spare_stages(&instance.planned), cluster);
        }
        if let Some(trial) = self.trial() {
            summary.progress.extend(trial.instance.progress(cluster).nodes);
        }
        summary.progress.extend(self.prefetching.progress(cluster));
        summary.notes.extend(self.prefetching.failures(cluster));
        let availability = self.availability();
        admin::Model {
            name: self.id.to_string(),
            state: availability.state().into(),
            detail: availability.into_detail(),
            source: self.wanted.source.clone(),
            failovers: self.failovers,
            protected: summary.protected && has_spares && self.retry.none_lost(cluster),
            ..summary
        }
    }

    /// The nodes that have the model's header. Before a new leader's first plan, these are the nodes that
    /// hold a part of the pipeline.
    fn header_holders(&self, cluster: &ClusterState) -> Vec<NodeId> {
        if !self.header_holders.is_empty() {
            return self.header_holders.clone();
        }
        let nodes = cluster.roster.keys().copied();
        nodes.filter(|&node| cluster.report(node, &self.id).is_some()).collect()
    }
}
