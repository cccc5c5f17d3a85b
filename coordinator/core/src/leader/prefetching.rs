//! Tells each weight store which of a pipeline's stages to fetch ahead of need, until its heartbeat says
//! that it has heard.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use covey_proto::{
    NodeId, PipelineId,
    admin::NodeProgress,
    peer::{LayerRange, ModelRevision, Prefetch, Progress, prefetch_report::State},
};

use super::{cluster_state::ClusterState, context::IdSource};
use crate::{action::Outbox, planning::Planned};

/// How long a request has to show in a heartbeat before it is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// The stages, or its ranks' shares of them, that each node should have on its disk.
pub type WantedStages = BTreeMap<NodeId, Vec<LayerRange>>;

/// One pipeline's latest request to each node.
#[derive(Default)]
pub struct Prefetching(BTreeMap<NodeId, Request>);

#[derive(Default)]
struct Request {
    message: Prefetch,
    /// When the message is next sent, unless the node's heartbeat shows it.
    due: Duration,
}

impl Prefetching {
    /// Replaces the requests that differ from `wants`. A node that is no longer among those gets an empty
    /// request, which cancels its last.
    pub fn want(
        &mut self,
        pipeline: &PipelineId,
        model_revision: &ModelRevision,
        wants: &WantedStages,
        ids: &mut IdSource,
    ) {
        for node in wants.keys() {
            self.0.entry(*node).or_default();
        }
        for (node, request) in &mut self.0 {
            let stages = wants.get(node).cloned().unwrap_or_default();
            let sent = &request.message;
            if sent.stages != stages || sent.model_revision.as_ref() != Some(model_revision) {
                let message = Prefetch {
                    id: ids.next(),
                    model_revision: Some(model_revision.clone()),
                    stages,
                    model: pipeline.to_string(),
                };
                *request = Request { message, due: Duration::ZERO };
            }
        }
    }

    /// Has the next [`want`](Self::want) make every request anew, so that each node checks its copies.
    pub fn renew(&mut self) {
        self.0.clear();
    }

    /// Sends the requests that have not shown in a heartbeat.
    pub fn advance(&mut self, cluster: &ClusterState, out: &mut Outbox) {
        self.0.retain(|node, _| cluster.roster.contains_key(node));
        for (&node, request) in &mut self.0 {
            if request.state(node, cluster).is_none() && cluster.now >= request.due {
                request.due = cluster.now + REPEAT_AFTER;
                out.send(node, request.message.clone());
            }
        }
    }

    /// Whether each node of `wants` has what it was told to fetch.
    pub fn has(&self, wants: &WantedStages, cluster: &ClusterState) -> bool {
        wants.keys().all(|&node| {
            self.0.get(&node).is_some_and(|request| {
                !request.message.stages.is_empty()
                    && matches!(request.state(node, cluster), Some(State::Done(_)))
            })
        })
    }

    /// How far each node that is still fetching has come.
    pub fn progress(&self, cluster: &ClusterState) -> Vec<NodeProgress> {
        let fetching = |(node, state): (NodeId, &State)| {
            let State::Fetching(progress) = state else { return None };
            let progress = Progress { activity: "fetching spare copies".into(), ..*progress };
            Some(NodeProgress { node: cluster.name(node), progress: Some(progress) })
        };
        self.states(cluster).filter_map(fetching).collect()
    }

    /// A note for users about each node that cannot fetch.
    pub fn failures(&self, cluster: &ClusterState) -> Vec<String> {
        let note = |(node, state): (NodeId, &State)| {
            let State::Failed(why) = state else { return None };
            Some(format!("{} cannot fetch spare copies: {why}", cluster.name(node)))
        };
        self.states(cluster).filter_map(note).collect()
    }

    fn states<'a>(&self, cluster: &ClusterState<'a>) -> impl Iterator<Item = (NodeId, &'a State)> {
        self.0.iter().filter_map(|(&node, request)| Some((node, request.state(node, cluster)?)))
    }
}

impl Request {
    /// What the node's last heartbeat said of this request.
    fn state<'a>(&self, node: NodeId, cluster: &ClusterState<'a>) -> Option<&'a State> {
        let reports = &cluster.members.heartbeat(node)?.prefetches;
        reports.iter().find(|report| report.id == self.message.id)?.state.as_ref()
    }
}

/// What nodes fetch as a plan's spare copies, which are whole layers.
pub fn spare_stages(planned: &Planned) -> WantedStages {
    let spares = planned.spares.iter();
    spares.map(|(&node, stages)| (node, stages.iter().map(layer_range).collect())).collect()
}

/// A stage's layers as messages carry them.
pub fn layer_range(layers: &Range<usize>) -> LayerRange {
    LayerRange { first: layers.start as u32, end: layers.end as u32, ..LayerRange::default() }
}
