//! Turns the nodes' profiles and a model's load flags into a plan, and into words for its user.
//!
//! `covey_placement` decides who runs what. This module states the problem for it, sizes the KV
//! pool, and reports the outcome. There is no I/O and no clock here.
//!
//! - `cluster`: the profiles and links, as a placement problem.
//! - `gpus`: the nodes' GPUs in it.
//! - `experts`: the routed experts in it, and their part of a plan.
//! - `hand_cut`: the stages that `--layers` names.
//! - `pool`: the context and the KV pool that the flags allow.
//! - `fitting`: the largest of those that is worth having, with its stages.
//! - `packing`: the KV type under which a larger one would fit.
//! - `drafts`: whether to hold an MTP head, and what a draft model gains.
//! - `supply`: where the nodes get their weights, within their disks.
//! - `protection`: the spare copies that let the model outlive any one node.
//! - `handover`: a plan that takes over the KV of a running one.
//! - `wording`: why a node is unused, and what to change when nothing fits.

mod cluster;
mod drafts;
mod experts;
mod fitting;
mod gpus;
mod hand_cut;
mod handover;
mod packing;
mod pool;
mod protection;
mod supply;
#[cfg(test)]
mod tests;
mod wording;

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use covey_placement::{Problem, Stage};
use covey_proto::{
    DeviceId, Failure, FailureKind, NodeId, PAGE_TOKENS,
    admin::{self, UnusedNode},
    peer::{LinkReport, LoadOptions, ModelProfile, ModelRevision, Plan, PlannedStage, Split},
};

use self::{
    cluster::Cluster,
    fitting::Fit,
    pool::Pool,
    supply::{Lack, Supply},
};
pub use self::{
    experts::usage,
    handover::handover,
    pool::{PoolCost, StoredContext},
};
use crate::scheduler::{self, DraftConfig};

const DEFAULT_PARALLEL: u32 = 8;

/// The predicted prefill speed is that of a prompt of this length.
const FORECAST_PROMPT_TOKENS: u32 = 512;

/// A node that has the model's header.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// Its identity.
    pub id: NodeId,
    /// Its name, as status shows it.
    pub name: String,
    /// The memory that other models leave.
    pub free_bytes: u64,
    /// Its answer to the profile request.
    pub costs: ModelProfile,
}

/// Everything that a plan depends on.
#[derive(Clone, Debug)]
pub struct PlanInput {
    /// The name that clients use for the model.
    pub name: String,
    /// The load flags.
    pub options: LoadOptions,
    /// The nodes to choose from. All have the same model.
    pub candidates: Vec<Candidate>,
    /// The nodes that may serve its weights, and take no work.
    pub bystanders: Vec<Candidate>,
    /// The weights, without their readers and holders.
    pub model_revision: ModelRevision,
    /// The nodes that are no candidates, and why.
    pub left_out: Vec<UnusedNode>,
    /// By (near end, far end).
    pub links: BTreeMap<(NodeId, NodeId), LinkReport>,
    /// Where the scheduler runs. It need not be a candidate.
    pub coordinator: NodeId,
    /// The plan whose weights the nodes hold.
    pub previous: Option<Plan>,
    /// The context that the model already has.
    pub context: StoredContext,
}

impl PlanInput {
    /// Makes a candidate a bystander.
    pub fn set_aside(&mut self, node: NodeId, reason: &str) {
        for candidate in self.candidates.extract_if(.., |candidate| candidate.id == node) {
            self.left_out.push(UnusedNode { node: candidate.name.clone(), reason: reason.into() });
            self.bystanders.push(candidate);
        }
    }

    /// The memory that a candidate's device has for this model.
    pub fn free_bytes(&self, device: DeviceId) -> Option<u64> {
        let candidate = self.candidates.iter().find(|candidate| candidate.id == device.node)?;
        Some(
            candidate
                .costs
                .devices
                .get(device.number as usize)?
                .limit_bytes
                .unwrap_or(candidate.free_bytes),
        )
    }

    fn everyone(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().chain(&self.bystanders)
    }
}

/// A plan, and what follows from it.
#[derive(Clone, Debug)]
pub struct Planned {
    /// What the stage workers are told.
    pub plan: Plan,
    /// What users are shown.
    pub summary: admin::Model,
    /// The memory that it takes on each device. A CPU's is all that it takes of its node's memory.
    pub bytes: BTreeMap<DeviceId, u64>,
    /// What of that its KV pool takes.
    pub pool: PoolCost,
    /// Token ids are below this.
    pub vocabulary_size: u32,
    /// The stages whose weights each node fetches as spare copies.
    pub spares: BTreeMap<NodeId, Vec<Range<usize>>>,
    /// How its scheduler drafts.
    pub drafts: DraftConfig,
}

impl Planned {
    /// What all nodes download before it can serve.
    pub fn download_bytes(&self) -> u64 {
        self.summary.transfers.iter().map(|it| it.download_bytes).fold(0, u64::saturating_add)
    }

    /// Whether another plan gives the same nodes the same work, with no more room for a sequence.
    pub fn is_placed_as(&self, other: &Self) -> bool {
        let own = &self.plan;
        let other = &other.plan;
        own.stages == other.stages
            && own.nodes() == other.nodes()
            && own.experts.is_some() == other.experts.is_some()
            && own.model_revision().id == other.model_revision().id
            && own.context == other.context
            && own.capacity() >= other.capacity()
    }

    /// Takes what a newer plan with the same placement says of the cluster around it.
    pub fn refresh(&mut self, newer: Self) {
        if newer.plan.kv_pages() == self.plan.kv_pages() {
            self.summary.notes = newer.summary.notes;
        }
        self.summary.protected = newer.summary.protected;
        self.summary.unused = newer.summary.unused;
        self.summary.transfers = newer.summary.transfers;
        self.plan.model_revision = newer.plan.model_revision;
        self.spares = newer.spares;
        for (device, bytes) in newer.bytes {
            self.bytes.entry(device).or_insert(bytes);
        }
    }

    /// Covers all of it that decides a request's tokens. Placement and the pools do not.
    pub fn settings_digest(&self) -> Bytes {
        let model_revision = self.plan.model_revision();
        let mut hasher = blake3::Hasher::new();
        hasher.update(&model_revision.header_digest).update(&model_revision.id);
        hasher.update(self.summary.kv_type.as_bytes()).update(&[self.plan.has_long_rope.into()]);
        Bytes::copy_from_slice(hasher.finalize().as_bytes())
    }
}

/// Places a model.
///
/// # Errors
///
/// `Invalid` when the flags contradict each other or the model, and `Unavailable` when these nodes
/// cannot hold it or get its weights.
pub fn plan(input: &PlanInput) -> Result<Planned, Failure> {
    drafts::place_with_head(input)
}

/// With `mtp`, the costs include the MTP head.
fn place(input: &PlanInput, mtp: bool) -> Result<Planned, Failure> {
    let parallel = input.options.parallel.unwrap_or(DEFAULT_PARALLEL);
    if parallel == 0 {
        return Err(invalid("--parallel must be at least 1"));
    }
    let cluster = Cluster::new(input, parallel)?;
    let costs = &cluster.members[0].costs;
    let is_forced = input.options.split() == Split::Experts;
    if is_forced && cluster.experts.is_none() {
        let name = &input.name;
        return Err(invalid(format!(
            "{name} has no experts to split; use --split auto or pipeline"
        )));
    }
    let pool = Pool::new(&input.options, input.context, costs.trained_context)?;
    let by_hand = hand_cut::stages(&input.options.layers, &cluster, &pool)?;
    let fit = fitting::fit(&cluster, &pool, by_hand.as_deref())
        .map_err(|shortfall| wording::does_not_fit(input, &cluster, &pool, &shortfall))?;

    let planned_stage = |stage: &Stage| PlannedStage {
        node: Some(cluster.host(stage.node).id),
        device: cluster.device(stage.node).number,
        first_layer: stage.layers.start as u32,
        end_layer: stage.layers.end as u32,
    };
    let context = pool.context(fit.pages);
    let mut plan = Plan {
        model_revision: None,
        stages: fit.stages.iter().map(planned_stage).collect(),
        context,
        is_fetch_only: false,
        has_long_rope: costs.short_rope_context.is_some_and(|short| context > short),
        cache_groups: covey_actors::kv_wire::groups(&cluster.cache_layout(fit.pages)),
        kv_type: input.options.kv_type.clone(),
        mtp,
        experts: (cluster.experts.as_ref().zip(fit.experts.as_ref()))
            .map(|(profiled, placed)| profiled.plan(&cluster, placed, is_forced)),
    };
    let supply = match Supply::new(input, &plan) {
        Ok(supply) => supply,
        Err(Lack::Source(message)) => return Err(Failure::new(FailureKind::Unavailable, message)),
        Err(Lack::Room(node, reason)) => {
            let mut fewer = input.clone();
            fewer.set_aside(node, &reason);
            return place(&fewer, mtp);
        }
    };
    plan.model_revision = Some(supply.model_revision());
    let protection = protection::protect(&cluster, &pool, &supply, &plan);
    let whole = Some(pool.context(u32::MAX).div_ceil(PAGE_TOKENS))
        .filter(|&it| it > fit.pages && !fit.held_back);
    let smaller_kv = whole.and_then(|pages| packing::suggestion(input, parallel, pages));
    let notes = [
        pool.notes(fit.pages, fit.held_back),
        smaller_kv
            .map(|flag| format!("the whole context would fit with {flag}"))
            .into_iter()
            .collect(),
        costs.kv_notes.clone(),
        gpus::notes(&cluster),
        drafts::note(input, &fit.problem, &fit.stages).into_iter().collect(),
        wording::disk_notes(&cluster, &fit),
        cluster.link_notes(&fit.stages),
        protection.notes,
    ];
    let summary = admin::Model {
        name: input.name.clone(),
        source: input.model_revision.source.clone().or(costs.source.clone()),
        protected: protection.is_possible,
        transfers: supply.transfers(&protection.spare_bytes),
        unused: wording::unused(&cluster, &fit, by_hand.is_some()),
        context: plan.context,
        parallel,
        kv_tokens: fit.pages.saturating_mul(PAGE_TOKENS),
        kv_type: if plan.kv_type.is_empty() { "f16".into() } else { plan.kv_type.clone() },
        notes: notes.concat(),
        ..forecast(&cluster, &fit)
    };
    Ok(Planned {
        plan,
        summary,
        bytes: bytes(&cluster, &fit, &fit.problem),
        pool: PoolCost {
            pages: fit.pages,
            min_pages: pool.floor,
            page_bytes: page_bytes(&cluster, &fit),
        },
        vocabulary_size: costs.vocabulary_size,
        spares: protection.spares,
        drafts: drafts::config(input, &fit, mtp),
    })
}

/// The memory that one more page of a plan's KV pool would take on each device.
fn page_bytes(cluster: &Cluster, fit: &Fit) -> BTreeMap<DeviceId, u64> {
    let kv_tokens = fit.problem.kv_tokens + u64::from(PAGE_TOKENS);
    let mut growth = bytes(cluster, fit, &Problem { kv_tokens, ..fit.problem.clone() });
    for (device, own) in bytes(cluster, fit, &fit.problem) {
        growth.entry(device).and_modify(|larger| *larger = larger.saturating_sub(own));
    }
    growth
}

/// The memory that a plan takes on each device, with the KV pool of `problem`.
fn bytes(cluster: &Cluster, fit: &Fit, problem: &Problem) -> BTreeMap<DeviceId, u64> {
    // Every node's gateway holds the tokenizer, whether or not the node has a stage.
    let texts = cluster.members.iter().map(|it| (DeviceId::cpu(it.id), it.costs.text_bytes));
    let stages = fit.stages.iter().map(|it| (it.node, problem.stage_bytes(it)));
    let holdings = fit.experts.iter().flat_map(|placed| &placed.holdings);
    let parts = stages.chain(holdings.map(|it| (it.node, it.total_bytes)));
    let mut bytes: BTreeMap<_, _> =
        texts.chain(parts.map(|(node, bytes)| (cluster.device(node), bytes))).collect();
    for gpu in fit.stages.iter().filter_map(|stage| cluster.gpu(stage.node)) {
        let shared_bytes = if gpu.costs.memory_pool == 0 { bytes[&gpu.id] } else { 0 };
        let pool = bytes.entry(DeviceId::cpu(gpu.id.node)).or_default();
        *pool = pool.saturating_add(gpu.costs.host_bytes).saturating_add(shared_bytes);
    }
    bytes
}

/// The stages, the expert workers and their predicted speed.
fn forecast(cluster: &Cluster, Fit { problem, stages, experts: apart, .. }: &Fit) -> admin::Model {
    let holdings = || apart.iter().flat_map(|placed| &placed.holdings);
    let describe = |stage: &Stage| {
        let holding = holdings().find(|holding| holding.node == stage.node);
        let resident = || Some(cluster.experts.as_ref()?.resident_holder(cluster, stage));
        admin::Stage {
            node: cluster.host(stage.node).name.clone(),
            device: cluster.device_name(stage.node),
            first_layer: stage.layers.start as u32,
            end_layer: stage.layers.end as u32,
            weight_bytes: problem.weight_bytes(stage.layers.clone())
                + holding.map_or(0, |holding| holding.cache_bytes),
            kv_bytes: problem.kv_bytes(stage.layers.clone()),
            decode_ms: problem.decode_us(stage) / 1e3,
            experts: holding.map(|holding| experts::holder(cluster, holding)).or_else(resident),
        }
    };
    let called = || {
        apart
            .iter()
            .flat_map(|placed| &placed.expert_groups)
            .flat_map(|expert_group| &expert_group[1..])
    };
    let workers = holdings().filter(|holding| called().any(|it| it.node == holding.node));
    let chunk = scheduler::chunk_rows(FORECAST_PROMPT_TOKENS as usize, stages.len()) as u32;
    let first_token_us = problem.first_token_us(stages, FORECAST_PROMPT_TOKENS, chunk);
    admin::Model {
        stages: stages.iter().map(describe).collect(),
        expert_workers: workers.map(|holding| experts::holder(cluster, holding)).collect(),
        predicted_tokens_per_second: 1e6 / problem.token_us(stages),
        predicted_prefill_tokens_per_second: 1e6 * f64::from(FORECAST_PROMPT_TOKENS)
            / first_token_us,
        ..Default::default()
    }
}

fn invalid(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}
