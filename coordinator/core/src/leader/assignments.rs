//! Tells each stage worker what to hold, until its heartbeat says that it does.
//!
//! Comparing with heartbeats, rather than trusting that a message arrived, also covers restarts and what
//! an earlier leader left behind.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{Epoch, NodeId, PipelineId, peer::Assign};

use super::{
    context::Context, deployment::Deployment, instance::Instance, pipeline::Pipeline, trial::Trial,
};
use crate::catalog::Catalog;

/// How long an `Assign` has to show in a heartbeat before it is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// The `Assign` messages that were sent lately, and when.
#[derive(Default)]
pub struct AssignSender {
    sent: BTreeMap<SentAssign, Duration>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SentAssign {
    node: NodeId,
    pipeline: PipelineId,
    /// The epoch to hold. A release has none here, since each repeat of it takes a new one.
    epoch: Option<Epoch>,
}

impl AssignSender {
    /// Sends what each node needs in order to hold the deployments' instances and the `load_trials`, and
    /// nothing else.
    pub fn advance<'a>(
        &mut self,
        deployments: &'a BTreeMap<String, Deployment>,
        load_trials: impl Iterator<Item = &'a Trial>,
        catalog: &Catalog,
        cx: &mut Context,
    ) {
        let cluster = cx.cluster;
        self.sent.retain(|_, sent_at| cluster.now < *sent_at + REPEAT_AFTER);
        let pipelines = || deployments.values().flat_map(Deployment::pipelines);
        let trials = load_trials.chain(pipelines().filter_map(Pipeline::trial));
        let instances: BTreeMap<&PipelineId, &Instance> = pipelines()
            .filter_map(Pipeline::instance)
            .chain(trials.map(|trial| &trial.instance))
            .map(|instance| (&instance.pipeline, instance))
            .collect();
        let digest = catalog.digest();

        for &node in cluster.roster.keys() {
            // Releases go first, to make room.
            for report in cluster.reports(node) {
                let Some(id) = &report.pipeline else { continue };
                let pipeline = deployments.get(&id.model).and_then(|model| model.pipeline(id));
                let release = match (instances.get(id), pipeline) {
                    (Some(instance), _) if instance.needs(node) => None,
                    // A stage that a rival leader has assigned since would ignore the instance's epoch.
                    (Some(instance), _) if report.epoch >= Some(instance.epoch) => {
                        Some(cx.next_epoch())
                    }
                    (Some(instance), _) => Some(instance.epoch),
                    (None, Some(pipeline)) => pipeline.is_abandoned().then(|| cx.next_epoch()),
                    (None, None) => {
                        // A node with another catalog may know of models that this one has yet to hear of.
                        let is_ours =
                            report.epoch.is_some_and(|epoch| epoch.coordinator == Some(cluster.me));
                        (is_ours || cluster.has_catalog(node, &digest)).then(|| cx.next_epoch())
                    }
                };
                let pipeline = id.clone();
                if release.is_some()
                    && self.is_due(SentAssign { node, pipeline, epoch: None }, cluster.now)
                {
                    let pipeline = Some(id.clone());
                    cx.out.send(node, Assign { pipeline, epoch: release, ..Assign::default() });
                }
            }
            for (&id, instance) in instances.iter().filter(|(_, instance)| instance.uses(node)) {
                let epoch = Some(instance.epoch);
                let holds_it = cluster.report(node, id).is_some_and(|report| report.epoch == epoch);
                if !holds_it
                    && self.is_due(SentAssign { node, pipeline: id.clone(), epoch }, cluster.now)
                {
                    cx.out.send(node, instance.assign());
                }
            }
        }
    }

    /// Says whether a message should be sent now, and if so records that it was.
    fn is_due(&mut self, assign: SentAssign, now: Duration) -> bool {
        let is_due = !self.sent.contains_key(&assign);
        if is_due {
            self.sent.insert(assign, now);
        }
        is_due
    }
}
