//! Gives a finished plan the wide weight layout, on the nodes where that is faster and memory is to
//! spare.
//!
//! Nodes, cuts, context and KV pool are all chosen for the compact layout, so the wide one costs none of
//! them. Its further memory is only lent: other models are planned as if it were free, and the leader
//! takes it back when they need it.

use covey_proto::{
    DeviceId, NodeId, PAGE_TOKENS,
    peer::{DeviceProfile, LayerCount, LoadOptions, Plan, PlannedStage, Split},
};

use super::{
    input::{PlanInput, ProfiledNode},
    planned::Planned,
};

/// A node's layers must take at most this share of their time, since the times are noisy.
const MAX_TIME_RATIO: f64 = 0.95;

/// The layout leaves as much memory free as it takes, up to this much. Requests borrow that, and the
/// next model is timed in it.
const MAX_MARGIN_BYTES: u64 = 1 << 30;

/// Whether a node that holds weights in the compact layout may load them again in the wide one.
#[derive(Clone, Copy, PartialEq)]
pub enum Reload {
    Allowed,
    /// Streams are waiting for the plan, or nobody has asked for it.
    Avoided,
}

/// Widens `planned` where that pays. `plan` is the planner, which predicts the speed that results.
pub fn widen(
    input: &PlanInput,
    mut planned: Planned,
    reload: Reload,
    plan: impl FnOnce(&PlanInput) -> Option<Planned>,
) -> Planned {
    // A plan that holds experts apart has better uses for memory.
    if input.options.is_compact || planned.plan.experts.is_some() {
        return planned;
    }
    let must_stay_compact = |node: NodeId| {
        let holds_compact =
            |held: &Plan| held.nodes().contains(&node) && !held.wide_nodes.contains(&node);
        reload == Reload::Avoided && input.previous.as_ref().is_some_and(holds_compact)
    };
    let gains = |node: &&ProfiledNode| !must_stay_compact(node.id) && pays(input, &planned, node);
    let (nodes, names): (Vec<_>, Vec<_>) =
        input.candidates.iter().filter(gains).map(|node| (node.id, node.name.clone())).unzip();
    if nodes.is_empty() {
        return planned;
    }
    let is_same_but_faster = |wide: &Planned| {
        wide.plan.stages == planned.plan.stages
            && wide.plan.cache_groups == planned.plan.cache_groups
            && wide.plan.mtp == planned.plan.mtp
            && wide.plan.experts.is_none()
            && wide.forecast.tokens_per_second() > planned.forecast.tokens_per_second()
    };
    let Some(wide) = plan(&pinned(input, &planned.plan, &nodes)).filter(is_same_but_faster) else {
        return planned;
    };

    for device in nodes.iter().copied().map(DeviceId::cpu) {
        let bytes = |of: &Planned| of.bytes.get(&device).copied().unwrap_or(0);
        let further_bytes = bytes(&wide).saturating_sub(bytes(&planned));
        planned.wide_bytes.insert(device, further_bytes);
    }
    planned.plan.wide_nodes = nodes;
    planned.forecast = wide.forecast;
    let summary = &mut planned.summary;
    let speed = wide.summary.predicted_tokens_per_second;
    summary.wide_nodes = names;
    summary.stages = wide.summary.stages;
    summary.predicted_tokens_per_second = speed;
    summary.predicted_prefill_tokens_per_second = wide.summary.predicted_prefill_tokens_per_second;
    summary.at_depth = wide.summary.at_depth;
    summary.faster_links.retain(|link| link.predicted_tokens_per_second > speed);
    planned
}

/// Says whether a node's part of a plan is faster in the wide layout, and has the room for it.
fn pays(input: &PlanInput, planned: &Planned, node: &ProfiledNode) -> bool {
    let Some(compact) = node.profile.devices.first() else { return false };
    let Some(wide) = compact.wide.as_deref() else { return false };
    let cpu = DeviceId::cpu(node.id);
    let [compact, wide] = [compact, wide].map(|profile| Part::of(&planned.plan, node, profile));
    let further_bytes = (wide.bytes - compact.bytes) as u64;
    let taken = [&planned.bytes, &input.others_wide_bytes].map(|bytes| bytes.get(&cpu).copied());
    let spare_bytes = taken.into_iter().flatten().fold(node.free_bytes, u64::saturating_sub);
    wide.decode_us < MAX_TIME_RATIO * compact.decode_us
        && further_bytes.saturating_add(further_bytes.min(MAX_MARGIN_BYTES)) <= spare_bytes
}

/// Roughly what one device holds of a plan's weights, and its time for a token.
#[derive(Default)]
struct Part {
    bytes: f64,
    decode_us: f64,
}

impl Part {
    fn of(plan: &Plan, node: &ProfiledNode, profile: &DeviceProfile) -> Self {
        let device = DeviceId::cpu(node.id);
        let mut part = Self::default();
        for stage in &plan.stages {
            let Some(rank) = stage.ranks.iter().find(|rank| rank.device_id() == device) else {
                continue;
            };
            let share = f64::from(rank.share) / stage.shares().map(f64::from).sum::<f64>();
            let costs = profile.layers.get(stage.layers()).unwrap_or_default();
            for (cost, layer) in
                costs.iter().zip(node.profile.layers.iter().skip(stage.layers().start))
            {
                let experts = layer.experts.map_or(0.0, |experts| experts.count.into());
                part.bytes +=
                    share * (cost.trunk_bytes as f64 + cost.expert_bytes as f64 * experts);
                part.decode_us += share * cost.decode_us;
            }
            if let Some(head) =
                profile.head.as_ref().filter(|_| stage.layers().end == profile.layers.len())
            {
                part.bytes += share * head.bytes as f64;
                part.decode_us += share * head.us;
            }
        }
        part
    }
}

/// Returns the input that leaves the planner no choice but `plan`, with the wide layout on `nodes`.
fn pinned(input: &PlanInput, plan: &Plan, nodes: &[NodeId]) -> PlanInput {
    let mut pinned = input.clone();
    for node in pinned.candidates.iter_mut().filter(|node| nodes.contains(&node.id)) {
        let lent_bytes = input.others_wide_bytes.get(&DeviceId::cpu(node.id));
        node.free_bytes = node.free_bytes.saturating_sub(lent_bytes.copied().unwrap_or(0));
        if let Some(cpu) = node.profile.devices.first_mut()
            && let Some(wide) = cpu.wide.take()
        {
            *cpu = DeviceProfile { interrupted_share: cpu.interrupted_share, ..*wide };
        }
    }
    pinned.options = LoadOptions {
        context: Some(plan.context),
        kv_tokens: Some(plan.kv_pages().saturating_mul(PAGE_TOKENS)),
        layers: plan.stages.iter().map(|stage| layer_count(input, stage)).collect(),
        split: Split::Auto.into(),
        ..pinned.options
    };
    pinned
}

/// Writes a stage as a part of `--layers`.
fn layer_count(input: &PlanInput, stage: &PlannedStage) -> LayerCount {
    let ranks = stage.ranks.iter().filter_map(|rank| {
        let DeviceId { node, number } = rank.device_id();
        let node = input.candidates.iter().find(|candidate| candidate.id == node)?;
        let device = format!("{}/{}", node.name, node.profile.devices.get(number as usize)?.label);
        Some(if stage.is_group() { format!("{device}:{}", rank.share) } else { device })
    });
    LayerCount { node: ranks.collect::<Vec<_>>().join("+"), count: stage.layers().len() as u32 }
}
