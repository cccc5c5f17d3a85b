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

use super::cluster_state::{ClusterState, MemoryUsage};
use crate::{
    action::Outbox,
    planning::{PlanInput, ProfiledNode},
};

/// How long a profile request waits for joining nodes and unmeasured links.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

/// A node that has not answered is left out once no node has reported progress for this long.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

/// One profile request about one model, from when it is sent until every node has answered.
pub struct Profiling {
    id: u64,
    /// The weights to profile. Their digest is empty while any model at the source will do.
    wanted: WantedModel,
    /// The node whose reading of the source counts first: the one where the user named it.
    origin: NodeId,
    started: Duration,
    /// When the request began, or a node last reported progress. A report sets it to `None`, and the next
    /// [`advance`](Self::advance), which knows the time, fills it in.
    last_progress_at: Option<Duration>,
    /// What nodes that have yet to answer are doing.
    working: BTreeMap<NodeId, Progress>,
    asked: BTreeMap<NodeId, Question>,
    answers: BTreeMap<NodeId, Result<ModelProfile, Failure>>,
    /// The nodes that are no candidates, whatever they answer.
    excluded: BTreeMap<NodeId, Failure>,
    /// Whether streams are waiting for the plan, so that nodes should measure nothing that they need not.
    pub is_urgent: bool,
}

/// The last request that a node was sent.
struct Question {
    /// The serial of the connection that it went on. A new connection may mean that it was lost.
    serial: u64,
    model_revision: Bytes,
    /// Whether it named the nodes that hold the header, after a first answer that was of no use.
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
        Self {
            id,
            wanted,
            origin,
            started: now,
            last_progress_at: Some(now),
            working: BTreeMap::new(),
            asked: BTreeMap::new(),
            answers: BTreeMap::new(),
            excluded: BTreeMap::new(),
            is_urgent: false,
        }
    }

    /// Takes a node's answer if it is to this profile request.
    pub fn handle_profile_reply(&mut self, from: NodeId, reply: &peer::ProfileReply) {
        if reply.id != self.id {
            return;
        }
        match &reply.outcome {
            Some(Outcome::Profile(profile)) => {
                self.answers.insert(from, Ok(profile.clone()));
            }
            Some(Outcome::Failure(failure)) => {
                self.answers.insert(from, Err(failure.clone()));
            }
            Some(Outcome::Working(progress)) => {
                self.working.insert(from, progress.clone());
                self.last_progress_at = None;
            }
            None => {}
        }
    }

    /// Leaves a node out of the plan. It may still serve weights.
    pub fn exclude(&mut self, node: NodeId, failure: Failure) {
        self.excluded.insert(node, failure);
    }

    /// Asks the nodes that have not had the question, and says whether the profile request is over.
    pub fn advance(&mut self, cluster: &ClusterState, out: &mut Outbox) -> bool {
        let is_overdue =
            cluster.now >= *self.last_progress_at.get_or_insert(cluster.now) + ANSWER_LIMIT;
        self.name_model_revision(cluster, is_overdue);
        let holders: Vec<_> =
            cluster.roster.keys().copied().filter(|&node| self.profile(node).is_ok()).collect();
        for (&node, &serial) in &cluster.roster {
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
                let kv_type = self
                    .wanted
                    .options
                    .as_ref()
                    .map(|options| options.kv_type.clone())
                    .unwrap_or_default();
                let model_revision =
                    Some(ModelRevision { holders: holders.clone(), ..self.model_revision() });
                // Interruptions matter only to a tensor group, which takes several nodes.
                let measures_interruptions = !self.is_urgent
                    && cluster.roster.len() > 1
                    && !self.excluded.contains_key(&node);
                let id = self.id;
                out.send(
                    node,
                    peer::ProfileRequest { id, model_revision, kv_type, measures_interruptions },
                );
            }
        }
        let age = cluster.now.saturating_sub(self.started);
        (self.silent(cluster).next().is_none() && (age >= SETTLE_LIMIT || cluster.is_settled()))
            || is_overdue
    }

    /// The nodes that are still at work.
    pub fn progress(&self, cluster: &ClusterState) -> LoadProgress {
        let measuring = |node| NodeProgress {
            node: cluster.name(node),
            progress: Some(self.working.get(&node).cloned().unwrap_or_else(|| Progress {
                activity: "measuring".into(),
                ..Default::default()
            })),
        };
        LoadProgress { nodes: self.silent(cluster).map(measuring).collect() }
    }

    /// Sorts the nodes into candidates and those left out. If there is no candidate, it gives the reason of
    /// the node nearest to the user.
    pub fn profiles(&self, name: &str, cluster: &ClusterState) -> Result<ModelProfiles, Failure> {
        let mut input = self.empty_input(name, cluster);
        let mut first_refusal = None;
        for id in self.nearest_first(cluster) {
            let candidate = self.profile(id).ok().map(|profile| ProfiledNode {
                id,
                name: cluster.name(id),
                free_bytes: cluster.members.info(id).map_or(0, |info| info.memory_bytes),
                profile: profile.clone(),
            });
            let Some(refusal) = self.refusal(id, cluster) else {
                input.candidates.extend(candidate);
                continue;
            };
            input.bystanders.extend(candidate);
            input
                .left_out
                .push(UnusedNode { node: cluster.name(id), reason: refusal.message.clone() });
            first_refusal.get_or_insert(refusal);
        }
        if input.candidates.is_empty()
            && let Some(failure) = first_refusal
        {
            return Err(failure);
        }
        input.candidates.sort_by_key(|candidate| candidate.id);
        Ok(ModelProfiles { wanted: self.wanted.clone(), input })
    }

    /// Why a node is no candidate, if it is none.
    fn refusal(&self, node: NodeId, cluster: &ClusterState) -> Option<Failure> {
        if cluster.is_cordoned(node) {
            let name = cluster.name(node);
            let message = format!("{name} is paused; run `covey node resume` on {name}");
            return Some(Failure::new(FailureKind::Unavailable, message));
        }
        let unfit = || self.profile(node).map_or_else(Some, |profile| profile.unfit.clone());
        self.excluded.get(&node).cloned().or_else(unfit)
    }

    fn empty_input(&self, name: &str, cluster: &ClusterState) -> PlanInput {
        PlanInput {
            name: name.to_owned(),
            options: self.wanted.options.clone().unwrap_or_default(),
            candidates: Vec::new(),
            bystanders: Vec::new(),
            model_revision: self.model_revision(),
            left_out: Vec::new(),
            links: cluster.links(),
            coordinator: cluster.me,
            previous: None,
            stored_context: None,
            others_wide_bytes: Default::default(),
        }
    }

    fn model_revision(&self) -> ModelRevision {
        let WantedModel { source, header_digest, model_revision: id, origin, .. } =
            self.wanted.clone();
        ModelRevision { source, header_digest, id, origin, ..ModelRevision::default() }
    }

    /// The nodes in the order in which their word counts: the user's, the leader, and then the rest.
    fn nearest_first(&self, cluster: &ClusterState) -> Vec<NodeId> {
        let mut nodes: Vec<_> = cluster.roster.keys().copied().collect();
        nodes.sort_by_key(|&node| (node != self.origin, node != cluster.me));
        nodes
    }

    /// Takes the model revision from the nearest node that can read the source. That node answers later
    /// profiles with another model revision only if an earlier release named or converted the same weights.
    fn name_model_revision(&mut self, cluster: &ClusterState, is_overdue: bool) {
        let has_failed = |node: &NodeId| {
            self.profile(*node).is_err() && (is_overdue || self.answers.contains_key(node))
        };
        let nearest = || self.nearest_first(cluster).into_iter().find(|node| !has_failed(node));
        let Some(namer) = self.wanted.origin.or_else(nearest) else { return };
        let Some(Ok(profile)) = self.answers.get(&namer) else { return };
        let model_revision = profile.inventory.as_ref().map(|inventory| &inventory.model_revision);
        let is_renamed = model_revision
            .is_some_and(|model_revision| *model_revision != self.wanted.model_revision);
        if self.wanted.origin.replace(namer).is_none() || is_renamed {
            self.wanted.model_revision = model_revision.cloned().unwrap_or_default();
            self.wanted.header_digest = profile.header_digest.clone();
            self.wanted.source.clone_from(&profile.source);
        }
    }

    /// Whether a node's answer is a failure, or is about other weights, and it may yet give a better one.
    fn deserves_second_question(&self, node: NodeId) -> bool {
        let Some(asked) = self.asked.get(&node) else { return false };
        let has_had_it = asked.is_second && asked.model_revision == self.wanted.model_revision;
        self.wanted.origin.is_some()
            && self.answers.contains_key(&node)
            && !has_had_it
            && self.profile(node).is_err()
    }

    /// The nodes that have yet to answer.
    fn silent(&self, cluster: &ClusterState) -> impl Iterator<Item = NodeId> {
        cluster.roster.keys().copied().filter(|node| !self.answers.contains_key(node))
    }

    /// A node's profile of the wanted weights, or why there is none.
    fn profile(&self, node: NodeId) -> Result<&ModelProfile, Failure> {
        let WantedModel { header_digest, model_revision, .. } = &self.wanted;
        let is_wanted = |profile: &ModelProfile| {
            let has_weights =
                profile.inventory.as_ref().is_none_or(|own| own.model_revision == model_revision);
            header_digest.is_empty() || (profile.header_digest == header_digest && has_weights)
        };
        let source = self.wanted.source.clone().unwrap_or_default();
        match self.answers.get(&node) {
            Some(Ok(profile)) if is_wanted(profile) => Ok(profile),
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
pub fn plan_input(
    profiles: ModelProfiles,
    others: &MemoryUsage,
    previous: Option<Plan>,
) -> PlanInput {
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
