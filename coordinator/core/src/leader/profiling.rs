//! Asks every node what a model would cost it, and gathers the answers for the planner.
//!
//! The first node that can read the source names its model revision. Those that cannot, or that have other
//! weights there, are asked once more, with the nodes from which they can take the header.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use covey_proto::{
    DeviceId, Failure, FailureKind, NodeId,
    admin::{LoadProgress, NodeProgress, UnusedNode},
    peer::{
        self, ModelProfile, ModelRevision, Plan, Progress, WantedModel, profile_reply::Outcome,
    },
};

use super::world::{Usage, World};
use crate::{
    action::Outbox,
    planning::{Candidate, PlanInput},
};

/// How long a profile request waits for joining nodes and unmeasured links.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

/// A node that has not answered is left out once no node has reported progress for this long.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

/// One round of questions about one model.
pub struct Profiling {
    id: u64,
    /// Its digest is empty when any model at the source will do.
    wanted: WantedModel,
    /// The node whose reading of the source counts first: the one where the user named it.
    origin: NodeId,
    started: Duration,
    /// When the profile request began, or a node last reported progress. It is `None` just after a report.
    last_news: Option<Duration>,
    /// What nodes that have yet to answer are doing.
    working: BTreeMap<NodeId, Progress>,
    asked: BTreeMap<NodeId, Question>,
    answers: BTreeMap<NodeId, Result<ModelProfile, Failure>>,
    /// The nodes that are no candidates, whatever they answer.
    excluded: BTreeMap<NodeId, Failure>,
}

/// The last that a node was asked.
struct Question {
    /// Of the connection that it went on.
    serial: u64,
    model_revision: Bytes,
    is_second: bool,
}

/// What a finished profile request found.
#[derive(Clone)]
pub struct ModelProfiles {
    /// The model as profiled: its source pinned, and its digest known.
    pub wanted: WantedModel,
    /// The planner's input, with each node's whole memory free and no previous plan.
    pub input: PlanInput,
}

impl Profiling {
    pub fn new(id: u64, wanted: WantedModel, origin: NodeId, now: Duration) -> Self {
        let (working, asked, answers, excluded) = Default::default();
        Self {
            id,
            wanted,
            origin,
            started: now,
            last_news: Some(now),
            working,
            asked,
            answers,
            excluded,
        }
    }

    /// Takes a node's answer if it is to this profile request.
    pub fn handle_profile_reply(&mut self, from: NodeId, profiled: &peer::ProfileReply) {
        match &profiled.outcome {
            Some(Outcome::Profile(costs)) if profiled.id == self.id => {
                self.answers.insert(from, Ok(costs.clone()));
            }
            Some(Outcome::Failure(failure)) if profiled.id == self.id => {
                self.answers.insert(from, Err(failure.clone()));
            }
            Some(Outcome::Working(progress)) if profiled.id == self.id => {
                self.working.insert(from, progress.clone());
                self.last_news = None;
            }
            _ => {}
        }
    }

    /// Leaves a node out of the plan. It may still serve weights.
    pub fn exclude(&mut self, node: NodeId, failure: Failure) {
        self.excluded.insert(node, failure);
    }

    /// Asks the nodes that have not had the question, and says whether the profile request is over.
    pub fn advance(&mut self, world: &World, out: &mut Outbox) -> bool {
        let is_overdue = world.now >= *self.last_news.get_or_insert(world.now) + ANSWER_LIMIT;
        self.name_model_revision(world, is_overdue);
        let holders: Vec<_> =
            world.roster.keys().copied().filter(|&it| self.costs(it).is_ok()).collect();
        for (&node, &serial) in &world.roster {
            let is_second = !holders.is_empty() && self.deserves_second_question(node);
            if is_second {
                self.answers.remove(&node);
                self.working.remove(&node);
            }
            let is_new = self.asked.get(&node).is_none_or(|asked| asked.serial != serial);
            if is_second || (is_new && !self.answers.contains_key(&node)) {
                self.asked.insert(
                    node,
                    Question {
                        serial,
                        model_revision: self.wanted.model_revision.clone(),
                        is_second,
                    },
                );
                let kv_type =
                    self.wanted.options.as_ref().map(|it| it.kv_type.clone()).unwrap_or_default();
                let model_revision =
                    Some(ModelRevision { holders: holders.clone(), ..self.model_revision() });
                out.send(node, peer::ProfileRequest { id: self.id, model_revision, kv_type });
            }
        }
        let age = world.now.saturating_sub(self.started);
        (self.silent(world).next().is_none() && (age >= SETTLE_LIMIT || world.is_settled()))
            || is_overdue
    }

    /// The nodes that are still at work.
    pub fn progress(&self, world: &World) -> LoadProgress {
        let measuring = |(node, _)| NodeProgress {
            node: world.name(node),
            progress: Some(self.working.get(&node).cloned().unwrap_or_else(|| Progress {
                activity: "measuring".into(),
                ..Default::default()
            })),
        };
        LoadProgress { nodes: self.silent(world).map(measuring).collect() }
    }

    /// Sorts the nodes into candidates and those left out. With no candidate, gives the reason of
    /// the node nearest to the user.
    pub fn profiles(&self, name: &str, world: &World) -> Result<ModelProfiles, Failure> {
        let mut input = self.empty_input(name, world);
        let mut refusals = Vec::new();
        for id in self.nearest_first(world) {
            let name = world.name(id);
            let costs = self.costs(id);
            let resting = world.is_resting(id).then(|| {
                let remedy = format!("run `covey node resume` on {name}");
                Failure::new(FailureKind::Unavailable, format!("{name} is paused; {remedy}"))
            });
            let unfit = costs.clone().map_or_else(Some, |costs| costs.unfit.clone());
            let refusal = resting.or(self.excluded.get(&id).cloned()).or(unfit);
            let free_bytes = world.members.info(id).map_or(0, |info| info.memory_bytes);
            let list =
                if refusal.is_some() { &mut input.bystanders } else { &mut input.candidates };
            list.extend(costs.map(|costs| Candidate {
                id,
                name: name.clone(),
                free_bytes,
                profile: costs.clone(),
            }));
            input
                .left_out
                .extend(refusal.clone().map(|it| UnusedNode { node: name, reason: it.message }));
            refusals.extend(refusal);
        }
        if let ([], [failure, ..]) = (&input.candidates[..], &refusals[..]) {
            return Err(failure.clone());
        }
        input.candidates.sort_by_key(|candidate| candidate.id);
        Ok(ModelProfiles { wanted: self.wanted.clone(), input })
    }

    fn empty_input(&self, name: &str, world: &World) -> PlanInput {
        PlanInput {
            name: name.to_owned(),
            options: self.wanted.options.clone().unwrap_or_default(),
            candidates: Vec::new(),
            bystanders: Vec::new(),
            model_revision: self.model_revision(),
            left_out: Vec::new(),
            links: world.links(),
            coordinator: world.me,
            previous: None,
            stored_context: None,
        }
    }

    fn model_revision(&self) -> ModelRevision {
        let WantedModel { source, header_digest, model_revision: id, origin, .. } =
            self.wanted.clone();
        ModelRevision { source, header_digest, id, origin, ..ModelRevision::default() }
    }

    fn nearest_first(&self, world: &World) -> Vec<NodeId> {
        let mut nodes: Vec<_> = world.roster.keys().copied().collect();
        nodes.sort_by_key(|&node| (node != self.origin, node != world.me));
        nodes
    }

    /// Takes the model revision from the nearest node that can read the source. That node answers later
    /// profiles with another model revision only if an earlier release named or converted the same weights.
    fn name_model_revision(&mut self, world: &World, is_overdue: bool) {
        let has_failed = |node: &NodeId| {
            self.costs(*node).is_err() && (is_overdue || self.answers.contains_key(node))
        };
        let nearest = || self.nearest_first(world).into_iter().find(|node| !has_failed(node));
        let Some(namer) = self.wanted.origin.or_else(nearest) else { return };
        let Some(Ok(costs)) = self.answers.get(&namer) else { return };
        let model_revision = costs.inventory.as_ref().map(|inventory| &inventory.model_revision);
        let is_renamed = model_revision
            .is_some_and(|model_revision| *model_revision != self.wanted.model_revision);
        if self.wanted.origin.replace(namer).is_none() || is_renamed {
            self.wanted.model_revision = model_revision.cloned().unwrap_or_default();
            self.wanted.header_digest = costs.header_digest.clone();
            self.wanted.source.clone_from(&costs.source);
        }
    }

    /// Whether a node's answer is a failure, or is about other weights, and it may yet give a better one.
    fn deserves_second_question(&self, node: NodeId) -> bool {
        let Some(asked) = self.asked.get(&node).filter(|_| self.answers.contains_key(&node)) else {
            return false;
        };
        let has_had_it = asked.is_second && asked.model_revision == self.wanted.model_revision;
        self.wanted.origin.is_some() && !has_had_it && self.costs(node).is_err()
    }

    fn silent(&self, world: &World) -> impl Iterator<Item = (NodeId, u64)> {
        let roster = world.roster.iter().map(|(&node, &serial)| (node, serial));
        roster.filter(|(node, _)| !self.answers.contains_key(node))
    }

    fn costs(&self, node: NodeId) -> Result<&ModelProfile, Failure> {
        let WantedModel { header_digest, model_revision, .. } = &self.wanted;
        let is_wanted = |costs: &ModelProfile| {
            let has_weights =
                costs.inventory.as_ref().is_none_or(|own| own.model_revision == model_revision);
            header_digest.is_empty() || (costs.header_digest == header_digest && has_weights)
        };
        let source = self.wanted.source.clone().unwrap_or_default();
        match self.answers.get(&node) {
            Some(Ok(costs)) if is_wanted(costs) => Ok(costs),
            Some(Ok(_)) => Err(Failure::new(
                FailureKind::Invalid,
                format!("the model at {source} is not the one that was loaded; load it again"),
            )),
            Some(Err(failure)) => Err(failure.clone()),
            None => Err(Failure::new(
                FailureKind::Unavailable,
                format!("reading {source} took more than {ANSWER_LIMIT:?}; try again"),
            )),
        }
    }
}

/// The planner's input, given the memory that other pipelines take and the plan that the nodes hold.
pub fn plan_input(profiles: ModelProfiles, others: &Usage, previous: Option<Plan>) -> PlanInput {
    let ModelProfiles { wanted, mut input } = profiles;
    for candidate in &mut input.candidates {
        let node = candidate.id;
        let taken = |number| others.get(&DeviceId { node, number }).copied().unwrap_or(0);
        candidate.free_bytes = candidate.free_bytes.saturating_sub(taken(0));
        for (number, device) in (0..).zip(&mut candidate.profile.devices) {
            if let Some(limit_bytes) = &mut device.limit_bytes {
                *limit_bytes = limit_bytes.saturating_sub(taken(number));
            }
        }
    }
    input.previous =
        previous.filter(|plan| plan.model_revision().header_digest == wanted.header_digest);
    input
}
