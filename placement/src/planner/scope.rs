//! The devices that one search considers, and the problems that they pose.

use std::{cmp::Reverse, rc::Rc};

use covey_cache::{CacheLayout, StateSize};
use covey_device::Footprint;

use crate::{
    cluster::{Device, DeviceId, LayerSupport, LayerTime, Node, NodeId, StageRank},
    cost::{ASSUMED_DRAFTS, CHAT_TURN, LONG_PROMPT, UNMEASURED_LINK},
    experts::Experts,
    groups::{Participant, TensorGroup},
    pipeline::pack,
    problem::{DeviceCosts, Link, Problem, Stage, Workload},
    refusal::{Exclusion, Exclusions, Refusal},
    request::{Drafter, Goal, Request, Split},
    timing::prefill_chunk_rows,
};

/// No layer is taken to be quicker than this, so that every ratio and speed is finite.
const MIN_LAYER_US: f64 = 1e-3;

/// A disk's rate is kept within these bounds, so that every time is finite.
const MIN_DISK_BYTES_PER_SECOND: f64 = 1e3;
const MAX_DISK_BYTES_PER_SECOND: f64 = 1e12;

/// A request, narrowed to some devices and to one form of the model.
#[derive(Clone)]
pub struct Scope<'a> {
    pub request: &'a Request,
    /// The devices of each [`Problem`], in the same order. The host devices come first.
    pub members: Vec<Member<'a>>,
    pub excluded: Exclusions,
    /// The routed experts. A dense model has none, and beside a tensor group they count as part of
    /// their layers.
    pub experts: Option<Experts>,
    /// Whether the last stage holds the MTP head.
    pub has_mtp_head: bool,
    /// The packed KV type that is being tried in place of the model's own.
    packed_kv_type: Option<usize>,
}

/// A device that a search may use, or a tensor group under the name of its first rank.
#[derive(Clone)]
pub struct Member<'a> {
    pub id: DeviceId,
    pub node: &'a Node,
    own_device: &'a Device,
    pub group: Option<Rc<TensorGroup<'a>>>,
}

impl<'a> Member<'a> {
    /// Returns its sizes and times. Those of a group are derived from its ranks'.
    pub fn device(&self) -> &Device {
        self.group.as_ref().map_or(self.own_device, |group| &group.device)
    }

    /// Lists the devices that run a stage on it.
    pub fn participants(&self) -> Vec<Participant<'a>> {
        match &self.group {
            Some(group) => group.participants.clone(),
            None => vec![Participant { id: self.id, node: self.node, device: self.own_device }],
        }
    }

    /// Lists the same devices with their shares.
    pub fn ranks(&self) -> Vec<StageRank> {
        match &self.group {
            Some(group) => group.ranks(),
            None => vec![StageRank { device: self.id, share: 1 }],
        }
    }
}

impl<'a> Scope<'a> {
    /// Takes the devices that are not `excluded`, and whose nodes have the memory to drive them.
    pub fn new(request: &'a Request, mut excluded: Exclusions) -> Result<Self, Refusal> {
        let mut members = Vec::new();
        let mut further_members = Vec::new();
        for node in &request.cluster.nodes {
            let member = |device: &'a Device| Member {
                id: DeviceId { node: node.id, number: device.number },
                node,
                own_device: device,
                group: None,
            };
            let Some((host, others)) = node.devices.split_first() else { continue };
            if excluded.contains_key(&member(host).id) {
                continue;
            }
            members.push(member(host));
            for other in others.iter().map(member) {
                let needed_bytes =
                    other.device().footprint.host_bytes.saturating_add(node.reserved_bytes);
                let free_bytes = host.free_bytes;
                if needed_bytes > free_bytes {
                    excluded.insert(other.id, Exclusion::NoHostMemory { needed_bytes, free_bytes });
                } else if !excluded.contains_key(&other.id) {
                    further_members.push(other);
                }
            }
        }
        if members.is_empty() {
            return Err(Refusal::NoDevice { excluded });
        }
        members.append(&mut further_members);
        let expert_bytes = |layer: usize| {
            let each = members.iter().map(|member| member.device().footprint.layers[layer]);
            each.map(|footprint| footprint.expert_bytes).max().unwrap_or(0)
        };
        let experts = Experts::new(&request.model, expert_bytes);
        Ok(Self { request, members, excluded, experts, has_mtp_head: false, packed_kv_type: None })
    }

    pub fn with_mtp_head(&self, has_mtp_head: bool) -> Self {
        Self { has_mtp_head, ..self.clone() }
    }

    /// Returns the scope that has `groups` in place of their nodes' devices, and those of the other
    /// members that `keeps` accepts.
    pub fn with_groups(
        &self,
        groups: Vec<TensorGroup<'a>>,
        keeps: impl Fn(&Member) -> bool,
    ) -> Self {
        let is_grouped = |node: NodeId| groups.iter().any(|group| group.has_node(node));
        let mut others = self.members.clone();
        others.retain(|member| !is_grouped(member.id.node) && keeps(member));
        let member = |group: TensorGroup<'a>| {
            let Participant { id, node, device } = group.participants[0];
            Member { id, node, own_device: device, group: Some(Rc::new(group)) }
        };
        Self {
            members: groups.into_iter().map(member).chain(others).collect(),
            experts: None,
            excluded: self.excluded.clone(),
            ..*self
        }
    }

    /// Returns the scope of all the devices that are not excluded, each on its own.
    pub fn ungrouped(&self) -> Self {
        match Self::new(self.request, self.excluded.clone()) {
            Ok(scope) => Self { has_mtp_head: self.has_mtp_head, ..scope },
            Err(_) => self.clone(),
        }
    }

    pub fn has_groups(&self) -> bool {
        self.members.iter().any(|member| member.group.is_some())
    }

    /// Returns the same scope after the loss of a node, unless that was the only one.
    pub fn without(&self, node: NodeId) -> Option<Self> {
        let mut rest = self.clone();
        rest.members.retain(|member| member.id.node != node);
        (!rest.members.is_empty()).then_some(rest)
    }

    /// Lists the nodes that have a member.
    pub fn nodes(&self) -> impl Iterator<Item = &'a Node> {
        let hosts =
            self.members.iter().filter(|member| member.node.host_device() == Some(member.id));
        hosts.flat_map(Member::participants).map(|participant| participant.node)
    }

    pub fn index_of(&self, device: DeviceId) -> Option<usize> {
        self.members.iter().position(|member| member.id == device)
    }

    /// Returns what some stages take of each real device behind a member, in the order of its ranks.
    pub fn used_bytes(&self, problem: &Problem, member: usize, stages: &[Stage]) -> Vec<u64> {
        match self.members[member].group {
            Some(_) => problem.rank_used_bytes(member, stages),
            None => vec![problem.used_bytes(member, stages)],
        }
    }

    /// Returns the cache groups that go with a KV pool of `pages`.
    pub fn cache_layout(&self, pages: u32) -> CacheLayout {
        let states = (0..self.request.model.layers.len()).flat_map(|layer| self.states(layer));
        CacheLayout::plan(states.map(|state| state.kind), pages, self.request.constraints.parallel)
    }

    /// Returns the problem of placing all of the model in memory, with a KV pool of `pages`.
    pub fn problem(&self, pages: u32) -> Problem {
        let layout = self.cache_layout(pages);
        self.problem_with(|state| layout.bytes(state))
    }

    /// Returns the problem of what must be in memory. Routed experts may stay on disk.
    pub fn min_problem(&self, pages: u32) -> Problem {
        let problem = self.problem(pages);
        match &self.experts {
            Some(experts) => experts.trunk(&problem),
            None => problem,
        }
    }

    /// Returns the problem in which each cache state takes `state_bytes`.
    pub fn problem_with(&self, state_bytes: impl Fn(StateSize) -> u64) -> Problem {
        let model = &self.request.model;
        let mut kv_bytes = Vec::new();
        let mut kv_copy_bytes: u64 = 0;
        for (index, layer) in model.layers.iter().enumerate() {
            let bytes = self.states(index).map(&state_bytes).fold(0, u64::saturating_add);
            kv_bytes.push(bytes);
            if layer.is_kv_source {
                kv_copy_bytes = kv_copy_bytes.saturating_add(bytes);
            }
        }
        let links_from = |from: &Member| {
            self.members.iter().map(|to| self.link(from.id.node, to.id.node)).collect()
        };
        Problem {
            devices: self.members.iter().map(|member| self.device_costs(member)).collect(),
            links: self.members.iter().map(links_from).collect(),
            kv_bytes,
            kv_copy_bytes,
            has_mtp_head: self.has_mtp_head,
            activation_bytes: model.activation_bytes,
            workload: self.workload(),
            must_spread: self.request.constraints.split == Split::Pipeline,
            previous: self.previous(),
        }
    }

    pub fn link(&self, from: NodeId, to: NodeId) -> Link {
        if from == to {
            return Link::LOCAL;
        }
        let measured = self.request.cluster.measurement(from, to);
        Link {
            round_trip_us: measured.round_trip_us.unwrap_or(UNMEASURED_LINK.round_trip_us),
            bytes_per_second: measured.bytes_per_second.unwrap_or(UNMEASURED_LINK.bytes_per_second),
        }
    }

    /// Returns the size of the chunks in which a prompt passes through this many stages.
    pub fn chunk_tokens(&self, prompt_tokens: u32, stages: usize) -> u32 {
        let max_step_rows = self.request.constraints.max_step_rows as usize;
        prefill_chunk_rows(prompt_tokens as usize, stages, max_step_rows) as u32
    }

    /// Returns the packed KV type, the least packed first, under which a pool of `pages` would fit.
    pub fn fitting_kv_type(&self, pages: u32) -> Option<usize> {
        let types = &self.request.model.packed_kv_types;
        let bytes_per_token = |index: usize| {
            let states = types[index].layer_states.iter().flatten();
            states.map(|state| state.bytes_per_token()).fold(0, u64::saturating_add)
        };
        let mut indices: Vec<_> = (0..types.len()).collect();
        indices.sort_by_key(|&index| Reverse(bytes_per_token(index)));
        indices.into_iter().find(|&index| {
            let packed = Self { packed_kv_type: Some(index), ..self.clone() };
            pack(&packed.min_problem(pages)).is_ok()
        })
    }

    /// Lists a layer's cache states. The last layer also has those of the MTP head.
    fn states(&self, layer: usize) -> impl Iterator<Item = StateSize> {
        let model = &self.request.model;
        let own = match self.packed_kv_type {
            Some(index) => &model.packed_kv_types[index].layer_states[layer],
            None => &model.layers[layer].states,
        };
        let has_head = self.has_mtp_head && layer + 1 == model.layers.len();
        let head = if has_head { model.mtp_states.as_deref() } else { None };
        own.iter().chain(head.unwrap_or_default()).copied()
    }

    fn device_costs(&self, member: &Member) -> DeviceCosts {
        let Member { id, node, .. } = *member;
        let device = member.device();
        let first_on_node = |is_wanted: &dyn Fn(&Device) -> bool| {
            let mut others = self.members.iter();
            others
                .position(|other| other.id.node == id.node && is_wanted(other.device()))
                .unwrap_or(0)
        };
        let host = first_on_node(&|_| true);
        let host_device = self.members[host].device();

        // Where a device has no time, its host device's keeps it from seeming the fastest.
        let time = |(own, on_host): (&LayerTime, &LayerTime)| {
            let time = if own.decode_us > 0.0 { own } else { on_host };
            LayerTime {
                decode_us: time.decode_us.max(MIN_LAYER_US),
                prefill_us: time.prefill_us.max(MIN_LAYER_US),
            }
        };
        let mut layer_support = device.layer_support.clone();
        if self.packed_kv_type.is_some_and(|index| !device.packed_kv_types.contains(&index)) {
            layer_support.fill(LayerSupport::None);
        }
        if self.has_mtp_head
            && !device.supports_mtp
            && let Some(last) = layer_support.last_mut()
        {
            *last = LayerSupport::None;
        }
        // Unlike `clamp`, this also turns a rate that is not a number into the slowest.
        let disk_rate = node.disk.read_bytes_per_second.max(MIN_DISK_BYTES_PER_SECOND);
        let disk_rate = disk_rate.min(MAX_DISK_BYTES_PER_SECOND);
        let mut costs = DeviceCosts {
            host,
            pool: first_on_node(&|other| other.memory_pool == device.memory_pool),
            free_bytes: device.free_bytes,
            reserved_bytes: if self.members[host].id == id { node.reserved_bytes } else { 0 },
            footprint: Footprint {
                layers: device.footprint.layers.clone(),
                split: None,
                ..device.footprint
            },
            expert_cache_bytes: None,
            layer_times: device
                .layer_times
                .iter()
                .zip(&host_device.layer_times)
                .map(time)
                .collect(),
            layer_support,
            head_us: device.head_us,
            readback_us: device.readback_us,
            scheduler_round_trip_us: self
                .link(self.request.cluster.scheduler, id.node)
                .round_trip_us,
            missing_bytes: node.disk.layers.iter().map(|pieces| pieces.missing_bytes).collect(),
            disk_bytes_per_second: device.has_expert_store.then_some(disk_rate),
            is_forced: device.is_forced,
            preallocates_pool: !device.can_migrate_kv,
            ranks: Rc::default(),
        };
        if let Some(group) = &member.group {
            let reserved = group.memory.iter().map(|rank| rank.reserved_bytes);
            costs.reserved_bytes = reserved.fold(0, u64::saturating_add);
            costs.missing_bytes.clone_from(&group.missing_bytes);
            costs.ranks = Rc::clone(&group.memory);
        }
        costs
    }

    fn workload(&self) -> Workload {
        let constraints = &self.request.constraints;
        let streams = match constraints.goal {
            Goal::Latency => 1,
            Goal::Throughput => constraints.parallel.max(1),
        };
        let tokens = match (constraints.goal, constraints.split) {
            (Goal::Latency, Split::Pipeline) => LONG_PROMPT,
            _ => CHAT_TURN,
        };
        let has_draft_model = matches!(constraints.drafter, Drafter::Model { .. });
        Workload {
            streams,
            prompt_tokens: tokens.prompt,
            chunk_tokens: self.chunk_tokens(tokens.prompt, self.nodes().count().max(2)),
            output_tokens: tokens.output,
            drafts: has_draft_model.then_some(ASSUMED_DRAFTS),
        }
    }

    /// Returns the previous stages that are on members. They may come from a peer's heartbeat, so
    /// those that make no sense are dropped.
    fn previous(&self) -> Vec<Stage> {
        let layer_count = self.request.model.layers.len();
        let mut stages: Vec<Stage> = Vec::new();
        for stage in &self.request.previous {
            let layers = stage.layers.start..stage.layers.end.min(layer_count);
            let first = stage.ranks.first().and_then(|rank| self.index_of(rank.device));
            if let Some(device) = first
                && self.members[device].ranks() == stage.ranks
                && !layers.is_empty()
                && stages.iter().all(|other| other.device != device)
            {
                stages.push(Stage { device, layers });
            }
        }
        stages
    }
}
