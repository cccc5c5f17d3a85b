//! Tells each stage worker what to hold, until its heartbeat says that it does.
//!
//! Comparing with heartbeats, rather than trusting that a message arrived, also covers restarts
//! and what an earlier coordinator left behind.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{Epoch, NodeId, PipelineId, peer::Assign};

use super::{Counter, World, deployment::Deployment, step_limits, trial::Trial};
use crate::{action::Outbox, catalog::Catalog};

/// How long an `Assign` has to show in a heartbeat before it is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// The orders that have not shown yet.
#[derive(Default)]
pub struct Assignments {
    /// When each was sent, by node, model and epoch; an order to hold nothing has no epoch here.
    sent: BTreeMap<(NodeId, String, Option<Epoch>), Duration>,
}

impl Assignments {
    pub fn advance(
        &mut self,
        deployments: &BTreeMap<String, Deployment>,
        trials: &[&Trial],
        catalog: &Catalog,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        self.sent.retain(|_, sent_at| world.now < *sent_at + REPEAT_AFTER);
        let digest = catalog.digest();
        let own = deployments
            .iter()
            .filter_map(|(name, deployment)| Some((name, deployment.pipeline.as_ref()?)));
        let pipelines: BTreeMap<_, _> =
            own.chain(trials.iter().map(|trial| (&trial.name, &trial.pipeline))).collect();
        for &node in world.roster.keys() {
            // A node with another catalog may know of models that we have yet to hear of.
            let agrees =
                world.members.heartbeat(node).is_some_and(|it| it.catalog_digest == digest);
            // Releases go first, to make room.
            for report in world.reports(node) {
                let Some(id) = &report.pipeline else { continue };
                let release = match (pipelines.get(&id.model), deployments.get(&id.model)) {
                    (Some(pipeline), _) if pipeline.needs(node) => None,
                    // A stage that a rival coordinator assigned since would ignore the plan's epoch.
                    (Some(pipeline), _) if report.epoch >= Some(pipeline.epoch) => {
                        Some(counter.epoch(world))
                    }
                    (Some(pipeline), _) => Some(pipeline.epoch),
                    (None, Some(deployment)) => {
                        deployment.is_abandoned().then(|| counter.epoch(world))
                    }
                    (None, None) => (agrees
                        || report.epoch.is_some_and(|it| it.coordinator == Some(world.me)))
                    .then(|| counter.epoch(world)),
                };
                if release.is_some() && self.is_due(node, &id.model, None, world) {
                    out.send(
                        node,
                        Assign { pipeline: Some(id.clone()), epoch: release, ..Assign::default() },
                    );
                }
            }
            for (&model, pipeline) in &pipelines {
                let epoch = Some(pipeline.epoch);
                let has_it = world.report(node, model).is_some_and(|report| report.epoch == epoch);
                if pipeline.uses(node) && !has_it && self.is_due(node, model, epoch, world) {
                    let plan = Some(pipeline.planned.plan.clone());
                    out.send(
                        node,
                        Assign {
                            pipeline: Some(PipelineId::serving(model)),
                            step_limits: Some(step_limits(&pipeline.planned.plan)),
                            epoch,
                            plan,
                            kv_migration: pipeline.kv_migration.clone(),
                        },
                    );
                }
            }
        }
    }

    fn is_due(&mut self, node: NodeId, model: &str, epoch: Option<Epoch>, world: &World) -> bool {
        let key = (node, model.to_owned(), epoch);
        !self.sent.contains_key(&key) && self.sent.insert(key, world.now).is_none()
    }
}
