//! Tells each weight store which of a model's stages to fetch ahead of need, until its heartbeat says
//! that it has heard.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use covey_proto::{
    NodeId, PipelineId,
    admin::NodeProgress,
    peer::{LayerRange, ModelRevision, Prefetch, Progress, prefetch_report::State},
};

use super::{context::IdSource, world::World};
use crate::action::Outbox;

/// How long an order has to show in a heartbeat before it is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// The stages that each node should have on its disk.
pub type Wants = BTreeMap<NodeId, Vec<Range<usize>>>;

/// One model's orders, each with when it is next sent.
#[derive(Default)]
pub struct Prefetching(BTreeMap<NodeId, (Prefetch, Duration)>);

impl Prefetching {
    /// Replaces the orders that differ. A node that has had one, and has none now, gets an empty one.
    pub fn want(
        &mut self,
        pipeline: &PipelineId,
        model_revision: &ModelRevision,
        wants: &Wants,
        ids: &mut IdSource,
    ) {
        for node in wants.keys() {
            self.0.entry(*node).or_default();
        }
        for (node, order) in &mut self.0 {
            let range =
                |it: &Range<usize>| LayerRange { first: it.start as u32, end: it.end as u32 };
            let stages: Vec<_> = wants.get(node).into_iter().flatten().map(range).collect();
            if order.0.stages != stages || order.0.model_revision.as_ref() != Some(model_revision) {
                let id = ids.next();
                let model_revision = Some(model_revision.clone());
                let model = pipeline.to_string();
                *order = (Prefetch { id, model_revision, stages, model }, Duration::ZERO);
            }
        }
    }

    /// Has the next [`want`](Self::want) give every order anew, so that each node checks its copies.
    pub fn renew(&mut self) {
        self.0.clear();
    }

    pub fn advance(&mut self, world: &World, out: &mut Outbox) {
        self.0.retain(|node, _| world.roster.contains_key(node));
        for (&node, (prefetch, due)) in &mut self.0 {
            if state(world, node, prefetch).is_none() && world.now >= *due {
                *due = world.now + REPEAT_AFTER;
                out.send(node, prefetch.clone());
            }
        }
    }

    /// Whether each of these nodes has what it was told to fetch.
    pub fn has(&self, wants: &Wants, world: &World) -> bool {
        wants.keys().all(|&node| {
            let order = self.0.get(&node).filter(|(prefetch, _)| !prefetch.stages.is_empty());
            matches!(
                order.and_then(|(prefetch, _)| state(world, node, prefetch)),
                Some(State::Done(_))
            )
        })
    }

    /// The nodes that are still fetching.
    pub fn progress(&self, world: &World) -> Vec<NodeProgress> {
        let each = self.states(world).filter_map(|(node, state)| match state {
            State::Fetching(progress) => {
                let progress =
                    Some(Progress { activity: "fetching spare copies".into(), ..*progress });
                Some(NodeProgress { node: world.name(node), progress })
            }
            _ => None,
        });
        each.collect()
    }

    /// A note for each node that cannot fetch.
    pub fn failures(&self, world: &World) -> Vec<String> {
        let each = self.states(world).filter_map(|(node, state)| match state {
            State::Failed(why) => {
                Some(format!("{} cannot fetch spare copies: {why}", world.name(node)))
            }
            _ => None,
        });
        each.collect()
    }

    fn states<'a>(&self, world: &World<'a>) -> impl Iterator<Item = (NodeId, &'a State)> {
        self.0
            .iter()
            .filter_map(|(&node, (prefetch, _))| Some((node, state(world, node, prefetch)?)))
    }
}

fn state<'a>(world: &World<'a>, node: NodeId, prefetch: &Prefetch) -> Option<&'a State> {
    let reports = &world.members.heartbeat(node)?.prefetches;
    reports.iter().find(|report| report.id == prefetch.id)?.state.as_ref()
}
