//! The profiles and links, as a placement problem.

use std::ops::Range;

use covey_cache::{CacheLayout, StateSize};
use covey_placement::{Goal, Layer, LayerTime, Link, Model, Node, Problem, Stage, Workload};
use covey_proto::{
    DeviceId, Failure, FailureKind, NodeId, PAGE_TOKENS,
    admin::UnusedNode,
    peer::{self, LinkReport, ModelProfile, Split},
};

use super::{Candidate, PlanInput, experts::ProfiledExperts, gpus};
use crate::scheduler;

/// The (prompt, output) tokens of the request that plans are compared on: a turn of a chat.
const CHAT_TOKENS: (u32, u32) = (256, 512);

/// A pipeline that was asked for cannot speed up a lone stream, but can speed up a long prompt.
const LONG_PROMPT_TOKENS: (u32, u32) = (2048, 256);

/// What is assumed of a link until it is measured: poor Wi-Fi, so that plans avoid it.
const UNMEASURED: Link = Link { round_trip_us: 20_000.0, bytes_per_second: 2e6 };

/// Times are kept within these, so that every ratio and speed is finite.
const TIME_RANGE_US: (f64, f64) = (1e-3, 1e12);

/// Far more than any model has in a layer.
const MAX_EXPERTS: u32 = 1 << 16;

/// The nodes that a plan may use.
pub(super) struct Cluster<'a> {
    pub input: &'a PlanInput,
    /// Never empty. Their CPUs are the problem's first nodes, and their GPUs the rest.
    pub members: Vec<&'a Candidate>,
    pub gpus: Vec<gpus::Member<'a>>,
    pub left_out: Vec<UnusedNode>,
    /// Absent for a dense model.
    pub experts: Option<ProfiledExperts>,
    pub parallel: u32,
}

impl<'a> Cluster<'a> {
    pub fn new(input: &'a PlanInput, parallel: u32) -> Result<Self, Failure> {
        let mut cluster = Self {
            input,
            members: Vec::new(),
            gpus: Vec::new(),
            left_out: input.left_out.clone(),
            experts: None,
            parallel,
        };
        for candidate in &input.candidates {
            let layers = candidate.costs.layers.len();
            let agrees = cluster.members.first().is_none_or(|it| it.costs.layers.len() == layers);
            if agrees && is_usable(&candidate.costs) {
                cluster.members.push(candidate);
            } else {
                let reason = "its measurements of the model are not usable; restart it".into();
                cluster.left_out.push(UnusedNode { node: candidate.name.clone(), reason });
            }
        }
        if cluster.members.is_empty() {
            let message = format!("no node can run {}{}", input.name, cluster.absentees());
            return Err(Failure::new(FailureKind::Unavailable, message));
        }
        Ok(cluster.with_gpus_and_experts())
    }

    fn with_gpus_and_experts(mut self) -> Self {
        let (gpus, left_out) = gpus::sort_out(&self.members);
        self.gpus = gpus;
        self.left_out.extend(left_out);
        Self { experts: ProfiledExperts::new(&self), ..self }
    }

    /// The problem's nodes.
    pub fn nodes(&self) -> Range<usize> {
        0..self.members.len() + self.gpus.len()
    }

    /// One of those, if it is a GPU.
    pub fn gpu(&self, node: usize) -> Option<&gpus::Member<'a>> {
        self.gpus.get(node.checked_sub(self.members.len())?)
    }

    /// The member whose CPU or GPU it is.
    pub fn host(&self, node: usize) -> &'a Candidate {
        self.members[self.gpu(node).map_or(node, |gpu| gpu.host)]
    }

    pub fn device(&self, node: usize) -> DeviceId {
        self.gpu(node).map_or_else(|| DeviceId::cpu(self.members[node].id), |gpu| gpu.id)
    }

    /// As users name it.
    pub fn label(&self, node: usize) -> &str {
        self.gpu(node).map_or_else(|| &self.members[node].name, |gpu| &gpu.label)
    }

    /// "cpu", or the adapter's name.
    pub fn device_name(&self, node: usize) -> String {
        self.gpu(node).map_or("cpu", |gpu| &gpu.costs.name).into()
    }

    /// The same cluster after the loss of one member, unless it was the only one.
    pub fn without(&self, member: usize) -> Option<Self> {
        let mut members = self.members.clone();
        members.remove(member);
        let rest = Self { members, gpus: Vec::new(), left_out: Vec::new(), experts: None, ..*self };
        (!rest.members.is_empty()).then(|| rest.with_gpus_and_experts())
    }

    /// The problem of placing the model with a KV pool of `pages`.
    pub fn problem(&self, pages: u32) -> Problem {
        let link = |from, to| self.link(self.host(from).id, self.host(to).id);
        let links_from = |from| self.nodes().map(|to| link(from, to)).collect();
        Problem {
            model: self.model_with(pages),
            nodes: self.nodes().map(|node| self.node(node, pages)).collect(),
            links: self.nodes().map(links_from).collect(),
            kv_tokens: u64::from(pages) * u64::from(PAGE_TOKENS),
            workload: self.workload(),
            spread: self.input.options.split() == Split::Pipeline,
            previous: self.previous(),
        }
    }

    /// The same, of all that must be in memory: routed experts may stay on disk.
    pub fn least_problem(&self, pages: u32) -> Problem {
        let problem = self.problem(pages);
        self.experts.as_ref().map_or(problem.clone(), |it| it.experts.trunk(&problem))
    }

    /// A note for each hop of a plan whose link has not been measured.
    pub fn link_notes(&self, stages: &[Stage]) -> Vec<String> {
        let hops = stages.windows(2).map(|pair| (self.host(pair[0].node), self.host(pair[1].node)));
        hops.filter(|(from, to)| from.id != to.id)
            .filter(|(from, to)| self.reports(from.id, to.id).all(|it| bandwidth(it).is_none()))
            .map(|(from, to)| {
                format!(
                    "the link from {} to {} is not measured yet, so the speed assumes a slow one",
                    from.name, to.name
                )
            })
            .collect()
    }

    /// The nodes that were left out and why, to end a message with.
    pub fn absentees(&self) -> String {
        let each =
            self.left_out.iter().map(|it| format!("; {} is left out: {}", it.node, it.reason));
        each.collect()
    }

    /// The cache groups around a KV pool of `pages`.
    pub fn cache_layout(&self, pages: u32) -> CacheLayout {
        let states = self.members[0].costs.layers.iter().flat_map(state_sizes);
        CacheLayout::plan(states.map(|state| state.kind), pages, self.parallel)
    }

    pub fn profile(&self, node: usize) -> &'a peer::DeviceProfile {
        &self.host(node).costs.devices[self.device(node).number as usize]
    }

    fn profiles(&self) -> impl Iterator<Item = &'a peer::DeviceProfile> {
        self.nodes().map(|node| self.profile(node))
    }

    /// The size of one of a layer's routed experts, on the device where it is largest.
    pub fn expert_bytes(&self, layer: usize) -> u64 {
        self.profiles().map(|device| device.layers[layer].expert_bytes).max().unwrap_or(0)
    }

    /// The same for a whole layer. Its experts may be held apart, so the rest has its own largest.
    fn weight_bytes(&self, layer: usize) -> u64 {
        let count = self.members[0].costs.layers[layer].experts.map_or(0, |it| it.count.into());
        let trunk_bytes =
            self.profiles().map(|device| device.layers[layer].trunk_bytes).max().unwrap_or(0);
        trunk_bytes.saturating_add(self.expert_bytes(layer).saturating_mul(count))
    }

    /// Devices may keep a layer in different layouts, so each size is the largest that any reports.
    fn model_with(&self, pages: u32) -> Model {
        let pools = &self.cache_layout(pages);
        let largest = |size: &dyn Fn(&ModelProfile) -> u64| {
            self.members.iter().map(|member| size(&member.costs)).max().unwrap_or(0)
        };
        let layer = |index: usize| Layer {
            weight_bytes: self.weight_bytes(index),
            kv_bytes_per_token: largest(&|costs| state(&costs.layers[index], pools).0),
            state_bytes: largest(&|costs| state(&costs.layers[index], pools).1),
            may_cut_before: true,
        };
        Model {
            layers: (0..self.members[0].costs.layers.len()).map(layer).collect(),
            embedding_bytes: 0,
            head_bytes: self
                .profiles()
                .flat_map(|it| &it.head)
                .map(|it| it.bytes)
                .max()
                .unwrap_or(0),
            cut_bytes_per_token: largest(&|costs| costs.cut_bytes_per_token),
        }
    }

    fn node(&self, node: usize, pages: u32) -> Node {
        let member = self.host(node);
        let costs = &member.costs;
        let pools = &self.cache_layout(pages);
        let copy = |layer| {
            let (per_token, fixed) = state(layer, pools);
            per_token
                .saturating_mul(u64::from(pages) * u64::from(PAGE_TOKENS))
                .saturating_add(fixed)
        };
        let copies = costs.layers.iter().filter(|layer| layer.is_kv_source).map(copy);
        let copy_bytes = copies.fold(0, u64::saturating_add);
        let time = |layer: &peer::LayerCost| LayerTime {
            decode_us: layer.decode_us.max(TIME_RANGE_US.0),
            prefill_us: layer.prefill_us.max(TIME_RANGE_US.0),
        };
        let cpu = Node {
            free_bytes: member.free_bytes,
            overhead_bytes: [costs.devices[0].scratch_bytes, costs.text_bytes]
                .into_iter()
                .fold(copy_bytes, u64::saturating_add),
            layers: costs.devices[0].layers.iter().map(time).collect(),
            head_us: gpus::head_us(&costs.devices[0]),
            missing_bytes: costs
                .inventory
                .iter()
                .flat_map(|it| &it.layers)
                .map(|it| it.missing_bytes)
                .collect(),
            scheduler_round_trip_us: self.link(self.input.coordinator, member.id).round_trip_us,
            gpu: None,
        };
        self.gpu(node).map(|gpu| gpu.node(&cpu, costs.text_bytes, copy_bytes)).unwrap_or(cpu)
    }

    fn link(&self, from: NodeId, to: NodeId) -> Link {
        if from == to {
            return Link { round_trip_us: 0.0, bytes_per_second: f64::INFINITY };
        }
        let round_trip = self.reports(from, to).map(|it| it.round_trip_us).find(|&us| is_time(us));
        let bandwidth = self.reports(from, to).find_map(bandwidth);
        Link {
            round_trip_us: round_trip.unwrap_or(UNMEASURED.round_trip_us),
            bytes_per_second: bandwidth.unwrap_or(UNMEASURED.bytes_per_second),
        }
    }

    /// What the near end says of a link, and then what the far end says.
    fn reports(&self, from: NodeId, to: NodeId) -> impl Iterator<Item = &LinkReport> {
        [(from, to), (to, from)].into_iter().filter_map(|ends| self.input.links.get(&ends))
    }

    fn workload(&self) -> Workload {
        let options = &self.input.options;
        let (goal, (prompt_tokens, output_tokens)) = match (options.goal(), options.split()) {
            (peer::Goal::Throughput, _) => {
                (Goal::Throughput { streams: self.parallel }, CHAT_TOKENS)
            }
            (peer::Goal::Latency, Split::Auto | Split::Experts) => (Goal::Latency, CHAT_TOKENS),
            (peer::Goal::Latency, Split::Pipeline) => (Goal::Latency, LONG_PROMPT_TOKENS),
        };
        let stages = self.members.len().max(2);
        let chunk_tokens = scheduler::chunk_rows(prompt_tokens as usize, stages) as u32;
        Workload {
            goal,
            prompt_tokens,
            chunk_tokens,
            output_tokens,
            drafts: super::drafts::counted(self.input),
        }
    }

    /// The previous plan may come from a peer's heartbeat, so only its sound stages are taken.
    fn previous(&self) -> Vec<Stage> {
        let layer_count = self.members[0].costs.layers.len();
        let mut stages: Vec<Stage> = Vec::new();
        for stage in self.input.previous.iter().flat_map(|plan| &plan.stages) {
            let layers = stage.first_layer as usize..layer_count.min(stage.end_layer as usize);
            if let Some(node) = self.nodes().find(|&node| self.device(node) == stage.device_id())
                && !layers.is_empty()
                && stages.iter().all(|other| other.node != node)
            {
                stages.push(Stage { node, layers });
            }
        }
        stages
    }
}

/// A layer's bytes for each token of the KV pool, and those that it takes in the other pools.
fn state(layer: &peer::LayerProfile, layout: &CacheLayout) -> (u64, u64) {
    let mut per_token = 0;
    let mut fixed = 0u64;
    for state in state_sizes(layer) {
        match layout.bytes_per_kv_page(state) {
            0 => fixed = fixed.saturating_add(layout.bytes(state)),
            bytes => per_token += bytes / u64::from(PAGE_TOKENS),
        }
    }
    (per_token, fixed)
}

pub(super) fn state_sizes(layer: &peer::LayerProfile) -> impl Iterator<Item = StateSize> {
    layer.states.iter().map(covey_actors::kv_wire::state_size)
}

fn is_usable(costs: &ModelProfile) -> bool {
    let is_sound = |it: peer::ExpertCosts| {
        (1..=MAX_EXPERTS).contains(&it.count)
            && (1..=it.count).contains(&it.chosen)
            && it.bytes > 0
            && (0.0..=1.0).contains(&it.time_share)
    };
    !costs.layers.is_empty()
        && costs.layers.iter().filter_map(|layer| layer.experts).all(is_sound)
        && costs.trained_context > 0
        && costs.devices.first().is_some_and(|cpu| gpus::is_sound(costs, cpu))
}

pub(super) fn is_time(us: f64) -> bool {
    (0.0..=TIME_RANGE_US.1).contains(&us)
}

fn bandwidth(report: &LinkReport) -> Option<f64> {
    Some(report.bytes_per_second).filter(|&rate| rate >= 1.0)
}
