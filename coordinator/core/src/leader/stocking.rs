//! Tells each weight store which of a model's stages to fetch ahead of need, until its heartbeat says
//! that it has heard.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use covey_proto::{
    NodeId,
    admin::NodeProgress,
    peer::{Edition, LayerRange, Progress, Stock, stock_report::State},
};

use super::{Counter, World};
use crate::action::Outbox;

/// How long an order has to show in a heartbeat before it is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// The stages that each node should have on its disk.
pub type Wants = BTreeMap<NodeId, Vec<Range<usize>>>;

/// One model's orders, each with when it is next sent.
#[derive(Default)]
pub struct Stocking(BTreeMap<NodeId, (Stock, Duration)>);

impl Stocking {
    /// Replaces the orders that differ. A node that has had one, and has none now, gets an empty one.
    pub fn want(&mut self, model: &str, edition: &Edition, wants: &Wants, counter: &mut Counter) {
        for node in wants.keys() {
            self.0.entry(*node).or_default();
        }
        for (node, order) in &mut self.0 {
            let range =
                |it: &Range<usize>| LayerRange { first: it.start as u32, end: it.end as u32 };
            let stages: Vec<_> = wants.get(node).into_iter().flatten().map(range).collect();
            if order.0.stages != stages || order.0.edition.as_ref() != Some(edition) {
                let id = counter.next();
                let edition = Some(edition.clone());
                let model = model.into();
                *order = (Stock { id, edition, stages, model }, Duration::ZERO);
            }
        }
    }

    /// Has the next [`want`](Self::want) give every order anew, so that each node checks its copies.
    pub fn renew(&mut self) {
        self.0.clear();
    }

    pub fn advance(&mut self, world: &World, out: &mut Outbox) {
        self.0.retain(|node, _| world.roster.contains_key(node));
        for (&node, (stock, due)) in &mut self.0 {
            if state(world, node, stock).is_none() && world.now >= *due {
                *due = world.now + REPEAT_AFTER;
                out.send(node, stock.clone());
            }
        }
    }

    /// Whether each of these nodes has what it was told to fetch.
    pub fn has(&self, wants: &Wants, world: &World) -> bool {
        wants.keys().all(|&node| {
            let order = self.0.get(&node).filter(|(stock, _)| !stock.stages.is_empty());
            matches!(order.and_then(|(stock, _)| state(world, node, stock)), Some(State::Done(_)))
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
        self.0.iter().filter_map(|(&node, (stock, _))| Some((node, state(world, node, stock)?)))
    }
}

fn state<'a>(world: &World<'a>, node: NodeId, stock: &Stock) -> Option<&'a State> {
    let reports = &world.members.heartbeat(node)?.stocks;
    reports.iter().find(|report| report.id == stock.id)?.state.as_ref()
}
