//! Checks the nodes' profiles and the user's flags, and turns them into the planner's request.
//!
//! Profiles come from peers. One that makes no sense leaves its node or its device out of the plan,
//! so the planner itself never sees a missing layer or a time that is not finite.

use std::collections::BTreeSet;

use covey_actors::{kv_wire, split_from_wire};
use covey_cache::StateSize;
use covey_device::{Footprint, LayerFootprint};
use covey_placement as placement;
use covey_proto::{
    DeviceId, Failure, FailureKind, MAX_DRAFT_DEPTH, MAX_STEP_ROWS, NodeId,
    admin::UnusedNode,
    peer::{
        self, DeviceProfile, ExpertCosts, ExpertUsage, LayerCost, LayerProfile, LinkReport,
        LoadOptions, ModelProfile, PieceBytes, SourceAccess, Unsupported,
    },
};

use super::{
    cut,
    gathered::{Gathered, invalid, planner_node},
    input::{PlanInput, ProfiledNode, Recovery},
    links::{self, is_time},
};

const DEFAULT_PARALLEL: u32 = 8;

const MAX_DRAFT_WINDOWS: u32 = 16;

/// No model has nearly this many experts in a layer.
const MAX_EXPERTS: u32 = 1 << 16;

impl<'a> Gathered<'a> {
    pub fn new(input: &'a PlanInput, recovery: Option<&Recovery>) -> Result<Self, Failure> {
        check_flags(&input.options)?;
        let profile = reference_profile(input)?;
        let names = profile.layers.iter().flat_map(|layer| layer.packed_states.keys());
        let names: BTreeSet<_> = names.map(String::as_str).collect();
        let mut gathered = Self {
            input,
            request: placement::Request::default(),
            profile,
            left_out: input.left_out.clone(),
            packed_kv_types: names.into_iter().collect(),
            dropped_cut: None,
        };
        gathered.request.model = gathered.model();
        gathered.request.cluster = gathered.cluster(recovery);
        gathered.request.constraints = gathered.constraints(recovery);
        if !input.options.layers.is_empty() {
            let is_optional = recovery.is_some();
            match input.options.layers.iter().map(|part| cut::entry(&gathered, part)).collect() {
                Ok(entries) => {
                    gathered.request.constraints.cut =
                        Some(placement::Cut { entries, is_optional });
                }
                Err(failure) if is_optional => gathered.dropped_cut = Some(failure),
                Err(failure) => return Err(failure),
            }
        }
        for stage in input.previous.iter().flat_map(|plan| &plan.stages) {
            let rank = |rank: &peer::StageRank| {
                let DeviceId { node, number } = rank.device_id();
                let device = placement::DeviceId { node: planner_node(node), number };
                placement::StageRank { device, share: rank.share }
            };
            let ranks = stage.ranks.iter().map(rank).collect();
            gathered.request.previous.push(placement::HeldStage { ranks, layers: stage.layers() });
        }
        gathered.request.running = recovery.and_then(|recovery| recovery.running);
        Ok(gathered)
    }

    fn model(&self) -> placement::Model {
        let profile = self.profile;
        let layer = |layer: &LayerProfile| placement::Layer {
            states: state_sizes(&layer.states),
            is_kv_source: layer.is_kv_source,
            experts: layer.experts.map(|experts| placement::RoutedExperts {
                count: experts.count,
                top_k: experts.chosen,
                time_share: experts.time_share,
            }),
        };
        // A layer that cannot pack its KV keeps the states that it has.
        let packed_kv_type = |name: &&str| {
            let states = |layer: &LayerProfile| match layer.packed_states.get(*name) {
                Some(packed) => state_sizes(&packed.states),
                None => state_sizes(&layer.states),
            };
            placement::PackedKvType { layer_states: profile.layers.iter().map(states).collect() }
        };
        let usage = expert_usage(self.input, profile);
        placement::Model {
            layers: profile.layers.iter().map(layer).collect(),
            mtp_states: profile.mtp.as_ref().map(|mtp| state_sizes(&mtp.states)),
            packed_kv_types: self.packed_kv_types.iter().map(packed_kv_type).collect(),
            trained_context: profile.trained_context,
            activation_bytes: profile.cut_bytes_per_token,
            expert_row_bytes: u64::from(profile.hidden_size) * size_of::<f32>() as u64,
            expert_selections: usage.map(|usage| usage.totals().collect()).unwrap_or_default(),
        }
    }

    fn cluster(&mut self, recovery: Option<&Recovery>) -> placement::Cluster {
        let input = self.input;
        let mut nodes = Vec::new();
        for (index, node) in input.all_nodes().enumerate() {
            let is_candidate = index < input.candidates.len();
            nodes.push(placement::Node {
                id: planner_node(node.id),
                devices: if is_candidate { self.usable_devices(node) } else { Vec::new() },
                reserved_bytes: node.profile.tokenizer_bytes,
                disk: disk(&node.profile),
                is_flaky: recovery.is_some_and(|recovery| recovery.flaky_nodes.contains(&node.id)),
                machine: node.profile.machine.as_ref().map(|machine| placement::Machine {
                    id: machine.id,
                    threads: machine.threads.max(1),
                    cores: machine.cores.iter().copied().collect(),
                }),
            });
        }
        let fingerprints = input.all_nodes().map(|node| {
            node.profile.machine.as_ref().map_or("", |machine| machine.fingerprint.as_str())
        });
        super::twins::pool_times(fingerprints.zip(&mut nodes));
        let link = |(&(from, to), report): (&(NodeId, NodeId), &LinkReport)| {
            ((planner_node(from), planner_node(to)), links::measurement(report))
        };
        placement::Cluster {
            nodes,
            links: input.links.iter().map(link).collect(),
            scheduler: planner_node(input.coordinator),
            awaited: recovery.map(|recovery| recovery.awaited).unwrap_or_default(),
        }
    }

    /// Returns the devices of a node that a plan may use, and notes why the others are left out.
    fn usable_devices(&mut self, node: &ProfiledNode) -> Vec<placement::Device> {
        let layer_count = self.profile.layers.len();
        if !is_usable(&node.profile) || node.profile.layers.len() != layer_count {
            self.left_out.push(unusable_node(node));
            return Vec::new();
        }
        let mut devices = Vec::new();
        for (number, profile) in (0..).zip(&node.profile.devices) {
            match why_unusable(profile, layer_count) {
                Some(reason) => self.left_out.push(UnusedNode { node: node.label(number), reason }),
                None => devices.push(self.planner_device(node, number, profile)),
            }
        }
        devices
    }

    fn planner_device(
        &self,
        node: &ProfiledNode,
        number: u32,
        profile: &DeviceProfile,
    ) -> placement::Device {
        let footprint = |(cost, layer): (&LayerCost, &LayerProfile)| LayerFootprint {
            trunk_bytes: cost.trunk_bytes,
            expert_bytes: cost.expert_bytes,
            experts: layer.experts.map_or(0, |experts| experts.count.into()),
        };
        let time = |cost: &LayerCost| placement::LayerTime {
            decode_us: cost.decode_us,
            prefill_us: cost.prefill_us,
        };
        let support = |layer: usize| {
            if unsupported_trunk(profile, layer).is_some() {
                placement::LayerSupport::None
            } else if profile.layers[layer].experts_unsupported.is_some() {
                placement::LayerSupport::TrunkOnly
            } else {
                placement::LayerSupport::Whole
            }
        };
        let packs = |&index: &usize| {
            profile.packed_kv_types.iter().any(|name| name == self.packed_kv_types[index])
        };
        placement::Device {
            number,
            memory_pool: profile.memory_pool,
            free_bytes: node.free_bytes_on(profile),
            footprint: Footprint {
                layers: profile.layers.iter().zip(&self.profile.layers).map(footprint).collect(),
                head_bytes: profile.head.as_ref().map_or(0, |head| head.bytes),
                mtp_bytes: profile.mtp.as_ref().map_or(0, |mtp| mtp.bytes),
                scratch_bytes: profile.scratch_bytes,
                expert_scratch_bytes: profile.expert_scratch_bytes,
                host_bytes: profile.host_bytes,
                split: profile
                    .split
                    .as_ref()
                    .and_then(|split| split_from_wire(split, profile.layers.len())),
            },
            layer_times: profile.layers.iter().map(time).collect(),
            head_us: profile.head.as_ref().map_or(0.0, |head| head.us),
            readback_us: profile.wait_us,
            layer_support: (0..profile.layers.len()).map(support).collect(),
            supports_mtp: profile.mtp.as_ref().is_some_and(|mtp| mtp.unsupported.is_none()),
            packed_kv_types: (0..self.packed_kv_types.len()).filter(packs).collect(),
            is_forced: profile.is_forced,
            has_expert_store: profile.has_expert_store,
            can_migrate_kv: profile.can_migrate_kv,
            interrupted_share: profile.interrupted_share,
        }
    }

    /// Returns all constraints but the cut.
    fn constraints(&self, recovery: Option<&Recovery>) -> placement::Constraints {
        let options = &self.input.options;
        let drafting = options.drafting.clone().unwrap_or_default();
        let drafter = if drafting.model.is_some() {
            placement::Drafter::Model { token_us: drafting.model_token_us }
        } else if drafting.is_off || drafting.depth == Some(0) {
            placement::Drafter::None
        } else {
            placement::Drafter::MtpHead
        };
        placement::Constraints {
            context: options.context,
            kv_tokens: options.kv_tokens,
            stored_context: self.input.stored_context,
            parallel: options.parallel.unwrap_or(DEFAULT_PARALLEL),
            goal: match options.goal() {
                peer::Goal::Latency => placement::Goal::Latency,
                peer::Goal::Throughput => placement::Goal::Throughput,
            },
            split: match options.split() {
                peer::Split::Auto => placement::Split::Auto,
                peer::Split::Tensor => placement::Split::Tensor,
                peer::Split::Pipeline => placement::Split::Pipeline,
                peer::Split::Experts => placement::Split::Experts,
            },
            is_split_optional: recovery.is_some(),
            cut: None,
            drafter,
            allows_spare_copies: !options.no_protect,
            max_step_rows: MAX_STEP_ROWS,
        }
    }
}

/// Returns the first usable profile of a candidate.
pub fn reference_profile(input: &PlanInput) -> Result<&ModelProfile, Failure> {
    let mut profiles = input.candidates.iter().map(|candidate| &candidate.profile);
    profiles.find(|profile| is_usable(profile)).ok_or_else(|| {
        let mut left_out = input.left_out.clone();
        left_out.extend(input.candidates.iter().map(unusable_node));
        no_node(input, &left_out)
    })
}

/// Returns the failure of a model that has no node to run on.
pub fn no_node(input: &PlanInput, left_out: &[UnusedNode]) -> Failure {
    let message = format!("no node can run {}{}", input.name, absentees(left_out));
    Failure::new(FailureKind::Unavailable, message)
}

/// Returns a clause for each node that is left out, to end a message with.
pub fn absentees(left_out: &[UnusedNode]) -> String {
    let clause = |absent: &UnusedNode| format!("; {} is left out: {}", absent.node, absent.reason);
    left_out.iter().map(clause).collect()
}

/// Returns the sum of all nodes' histories of expert selections, unless the model has no experts.
pub fn expert_usage(input: &PlanInput, profile: &ModelProfile) -> Option<ExpertUsage> {
    let experts = profile.layers.iter().filter_map(|layer| layer.experts);
    let count: usize = experts.map(|experts| experts.count as usize).sum();
    let histories = input.all_nodes().filter_map(|node| node.profile.usage.as_ref());
    (count > 0).then(|| ExpertUsage::merged(count, histories))
}

/// Returns what keeps a device from running a layer at all. The last layer goes with the head.
pub fn unsupported_trunk(device: &DeviceProfile, layer: usize) -> Option<&Unsupported> {
    let own = device.layers.get(layer)?.unsupported.as_ref();
    if own.is_none() && layer + 1 == device.layers.len() {
        return device.head.as_ref()?.unsupported.as_ref();
    }
    own
}

fn check_flags(options: &LoadOptions) -> Result<(), Failure> {
    if let Some(drafting) = &options.drafting
        && (drafting.depth > Some(MAX_DRAFT_DEPTH)
            || drafting.windows.is_some_and(|windows| !(1..=MAX_DRAFT_WINDOWS).contains(&windows)))
    {
        return Err(invalid(format!(
            "--draft-depth may be at most {MAX_DRAFT_DEPTH}, and --draft-windows from 1 to \
             {MAX_DRAFT_WINDOWS}"
        )));
    }
    let counts = [
        ("--parallel", options.parallel),
        ("--context", options.context),
        ("--kv-tokens", options.kv_tokens),
    ];
    if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
        return Err(invalid(format!("{flag} must be at least 1")));
    }
    if let (Some(context), Some(tokens)) = (options.context, options.kv_tokens)
        && tokens < context
    {
        return Err(invalid(format!(
            "--kv-tokens {tokens} cannot hold one sequence of --context {context}; raise the first \
             or lower the second"
        )));
    }
    Ok(())
}

/// Says whether a node's profile describes a model, and a host device that can be planned with.
fn is_usable(profile: &ModelProfile) -> bool {
    let is_sound = |experts: ExpertCosts| {
        (1..=MAX_EXPERTS).contains(&experts.count)
            && (1..=experts.count).contains(&experts.chosen)
            && (0.0..=1.0).contains(&experts.time_share)
    };
    let Some(host) = profile.devices.first() else { return false };
    let has_size = |(layer, cost): (&LayerProfile, &LayerCost)| {
        layer.experts.is_none() || cost.expert_bytes > 0
    };
    !profile.layers.is_empty()
        && profile.trained_context > 0
        && profile.layers.iter().filter_map(|layer| layer.experts).all(is_sound)
        && why_unusable(host, profile.layers.len()).is_none()
        && profile.layers.iter().zip(&host.layers).all(has_size)
}

fn unusable_node(node: &ProfiledNode) -> UnusedNode {
    let reason = "its measurements of the model are not usable; restart it".into();
    UnusedNode { node: node.name.clone(), reason }
}

fn why_unusable(device: &DeviceProfile, layer_count: usize) -> Option<String> {
    if let Some(failure) = &device.failure {
        return Some(failure.message.clone());
    }
    let layer_times = device.layers.iter().flat_map(|layer| {
        [
            layer.decode_us,
            layer.prefill_us,
            layer.cached_token_decode_us,
            layer.cached_token_prefill_us,
        ]
    });
    let head_us = device.head.as_ref().map(|head| head.us);
    if device.layers.len() != layer_count
        || !layer_times.chain(head_us).chain([device.wait_us]).all(is_time)
        || !(0.0..=1.0).contains(&device.interrupted_share)
    {
        return Some("its measurements of the model are not usable; restart its node".into());
    }
    if (0..layer_count).all(|layer| unsupported_trunk(device, layer).is_some()) {
        return unsupported_trunk(device, 0).map(|what| format!("it has no kernels for {what}"));
    }
    None
}

fn state_sizes(states: &[peer::StateSize]) -> Vec<StateSize> {
    states.iter().map(kv_wire::state_size).collect()
}

/// A node that reports no inventory, such as one that is only described, has the whole model.
fn disk(profile: &ModelProfile) -> placement::Disk {
    let read_bytes_per_second = profile.disk_bytes_per_second;
    let Some(inventory) = &profile.inventory else {
        return placement::Disk { read_bytes_per_second, ..placement::Disk::default() };
    };
    let pieces = |PieceBytes { bytes, missing_bytes }| placement::Pieces { bytes, missing_bytes };
    placement::Disk {
        access: match inventory.access() {
            SourceAccess::Local => placement::SourceAccess::Local,
            SourceAccess::HubFile => placement::SourceAccess::HubFile,
            SourceAccess::HubCheckpoint => placement::SourceAccess::HubCheckpoint,
            SourceAccess::Peers => placement::SourceAccess::Peers,
        },
        download_bytes: inventory.download_bytes,
        prepare_bytes: inventory.prepare_bytes,
        room_bytes: inventory.room_bytes,
        read_bytes_per_second,
        layers: inventory.layers.iter().copied().map(pieces).collect(),
        embedding: inventory.first.map(pieces).unwrap_or_default(),
        head: inventory.last.map(pieces).unwrap_or_default(),
        both_ends: inventory.both.map(pieces),
        has_other_copy: inventory.has_other_copy,
    }
}
