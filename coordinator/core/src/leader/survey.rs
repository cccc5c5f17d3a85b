//! Asks every node what a model would cost it, and plans from the answers.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use covey_proto::{
    Failure, FailureKind, NodeId,
    admin::{LoadProgress, NodeProgress, UnusedNode},
    peer::{self, ModelCosts, Progress, WantedModel, surveyed::Outcome},
};

use super::World;
use crate::{
    action::Outbox,
    planning::{Candidate, PlanInput},
};

/// How long a survey waits for joining nodes and unmeasured links.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

/// How long a node may take to answer, which can include a header from the hub. It is then left out.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

/// One round of questions about one model.
pub struct Survey {
    id: u64,
    /// Its digest is empty when any model at the source will do.
    wanted: WantedModel,
    /// The node whose reading of the source counts first: the one where the user named it.
    origin: NodeId,
    started: Duration,
    /// The serial of the connection that each question went on.
    asked: BTreeMap<NodeId, u64>,
    answers: BTreeMap<NodeId, Result<ModelCosts, Failure>>,
}

/// What a finished survey found.
pub struct Findings {
    /// The model as surveyed: its source pinned, and its digest known.
    pub wanted: WantedModel,
    /// The planner's input, with each node's whole memory free and no previous plan.
    pub input: PlanInput,
}

impl Survey {
    pub fn new(id: u64, wanted: WantedModel, origin: NodeId, now: Duration) -> Self {
        Self { id, wanted, origin, started: now, asked: BTreeMap::new(), answers: BTreeMap::new() }
    }

    /// Takes a node's answer if it is to this survey.
    pub fn handle_surveyed(&mut self, from: NodeId, surveyed: &peer::Surveyed) {
        match &surveyed.outcome {
            Some(Outcome::Costs(costs)) if surveyed.id == self.id => {
                self.answers.insert(from, Ok(costs.clone()));
            }
            Some(Outcome::Failure(failure)) if surveyed.id == self.id => {
                self.exclude(from, failure.clone());
            }
            _ => {}
        }
    }

    /// Leaves a node out without asking it.
    pub fn exclude(&mut self, node: NodeId, failure: Failure) {
        self.answers.insert(node, Err(failure));
    }

    /// Asks the nodes that have not had the question, and says whether the survey is over.
    pub fn advance(&mut self, world: &World, out: &mut Outbox) -> bool {
        let silent: Vec<_> = self.silent(world).collect();
        for &(node, serial) in &silent {
            if self.asked.insert(node, serial) != Some(serial) {
                let kv_type = self.wanted.options.as_ref().map_or(0, |options| options.kv_type);
                let source = self.wanted.source.clone();
                out.send(node, peer::Survey { id: self.id, source, kv_type });
            }
        }
        let age = world.now.saturating_sub(self.started);
        (silent.is_empty() && (age >= SETTLE_LIMIT || world.is_settled())) || age >= ANSWER_LIMIT
    }

    /// The nodes that are still at work.
    pub fn progress(&self, world: &World) -> LoadProgress {
        let measuring = |(node, _)| NodeProgress {
            node: world.name(node),
            progress: Some(Progress { activity: "measuring".into(), ..Default::default() }),
        };
        LoadProgress { nodes: self.silent(world).map(measuring).collect() }
    }

    /// Sorts the nodes into candidates and those left out. With no candidate, gives the reason of
    /// the node nearest to the user.
    pub fn findings(&self, name: &str, world: &World) -> Result<Findings, Failure> {
        let mut nodes: Vec<_> = world.roster.keys().copied().collect();
        nodes.sort_by_key(|&node| (node != self.origin, node != world.me));

        let mut wanted = self.wanted.clone();
        let (mut candidates, mut refusals) = (Vec::new(), Vec::new());
        for id in nodes {
            match self.costs(id, &wanted.header_digest) {
                Ok(costs) => {
                    if wanted.header_digest.is_empty() {
                        wanted.header_digest = costs.header_digest.clone();
                        wanted.source = costs.source.clone();
                    }
                    let free_bytes = world.members.card(id).map_or(0, |card| card.memory_bytes);
                    let (name, costs) = (world.name(id), costs.clone());
                    candidates.push(Candidate { id, name, free_bytes, costs });
                }
                Err(failure) => refusals.push((id, failure)),
            }
        }
        if let ([], [(_, failure), ..]) = (&candidates[..], &refusals[..]) {
            return Err(failure.clone());
        }
        candidates.sort_by_key(|candidate| candidate.id);
        let unused = |(node, failure): (NodeId, Failure)| UnusedNode {
            node: world.name(node),
            reason: failure.message,
        };
        let input = PlanInput {
            name: name.to_owned(),
            options: wanted.options.clone().unwrap_or_default(),
            candidates,
            left_out: refusals.into_iter().map(unused).collect(),
            links: world.links(),
            coordinator: world.me,
            previous: None,
        };
        Ok(Findings { wanted, input })
    }

    fn silent(&self, world: &World) -> impl Iterator<Item = (NodeId, u64)> {
        let roster = world.roster.iter().map(|(&node, &serial)| (node, serial));
        roster.filter(|(node, _)| !self.answers.contains_key(node))
    }

    fn costs(&self, node: NodeId, digest: &Bytes) -> Result<&ModelCosts, Failure> {
        let source = self.wanted.source.clone().unwrap_or_default();
        match self.answers.get(&node) {
            Some(Ok(costs)) if digest.is_empty() || costs.header_digest == digest => Ok(costs),
            Some(Ok(_)) => Err(Failure::new(
                FailureKind::Invalid,
                format!(
                    "the model at {source} is not the one that was loaded; put the same file on \
                     every node, and load it again"
                ),
            )),
            Some(Err(failure)) => Err(failure.clone()),
            None => Err(Failure::new(
                FailureKind::Unavailable,
                format!("reading {source} took more than {ANSWER_LIMIT:?}; try again"),
            )),
        }
    }
}
