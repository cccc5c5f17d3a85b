//! Words a plan for `covey plan` and for status.

use bytesize::ByteSize;
use covey_placement::{
    DeviceId, ExpertTotals, FasterLink, KvNote, NoRank, NoStage, NoWorker, Note, Plan, PlannedRank,
    PlannedStage, PoolLimit, Transfer, Unused, UnusedDevice,
};
use covey_proto::{
    Failure, PAGE_TOKENS,
    admin::{self, ExpertHolder, UnusedNode},
    peer::Unsupported,
};

use super::{
    depth, gathered::Gathered, planned::kv_type_name, refusals, request::unsupported_trunk,
};

/// A device that is less slow than this is not called slow.
const NOTABLE_RATIO: f64 = 1.05;

/// Links that add less than this to a token are not named as a cause.
const NOTABLE_TRAVEL_US: f64 = 50.0;

pub fn of(gathered: &Gathered, plan: &Plan) -> admin::Model {
    let input = gathered.input;
    let transfer = |&Transfer { node, download_bytes, disk_bytes, spare_bytes }: &Transfer| {
        admin::Transfer { node: gathered.node_name(node), download_bytes, disk_bytes, spare_bytes }
    };
    let mut unused = gathered.left_out.clone();
    for &UnusedDevice { device, reason } in &plan.unused {
        unused.push(UnusedNode {
            node: gathered.label(device),
            reason: why_unused(gathered, reason),
        });
    }
    unused.sort_by(|a, b| a.node.cmp(&b.node));
    admin::Model {
        name: input.name.clone(),
        source: input.model_revision.source.clone().or(gathered.profile.source.clone()),
        protected: plan.weights.is_protected,
        predicted_tokens_per_second: plan.forecast.tokens_per_second(),
        predicted_prefill_tokens_per_second: plan.forecast.prefill_tokens_per_second,
        at_depth: depth::forecast(gathered, plan),
        stages: plan.stages.iter().map(|own| stage(gathered, own)).collect(),
        expert_workers: expert_workers(gathered, plan),
        unused,
        context: plan.context,
        parallel: gathered.request.constraints.parallel,
        kv_tokens: plan.cache.kv_pages().saturating_mul(PAGE_TOKENS),
        kv_type: kv_type_name(&input.options.kv_type).into(),
        notes: notes(gathered, plan),
        transfers: plan.weights.transfers.iter().map(transfer).collect(),
        ..admin::Model::default()
    }
}

pub fn faster_link(FasterLink { link, nodes, forecast }: &FasterLink) -> admin::FasterLink {
    admin::FasterLink {
        gigabits_per_second: link.gigabits_per_second,
        round_trip_ms: link.round_trip_us / 1e3,
        nodes: *nodes as u32,
        predicted_tokens_per_second: forecast.tokens_per_second(),
        predicted_prefill_tokens_per_second: forecast.prefill_tokens_per_second,
    }
}

fn stage(gathered: &Gathered, stage: &PlannedStage) -> admin::Stage {
    let sum = |of: fn(&PlannedRank) -> u64| stage.ranks.iter().map(of).fold(0, u64::saturating_add);
    let all_shares = sum(|rank| rank.share.into()) as f64;
    let rank = |rank: &PlannedRank| admin::Rank {
        node: gathered.node_name(rank.device.node),
        device: device_name(gathered, rank.device),
        share: f64::from(rank.share) / all_shares,
        weight_bytes: rank.weight_bytes,
        kv_bytes: rank.kv_bytes,
    };
    let first = stage.first_device();
    admin::Stage {
        node: gathered.node_name(first.node),
        device: device_name(gathered, first),
        first_layer: stage.layers.start as u32,
        end_layer: stage.layers.end as u32,
        weight_bytes: sum(|rank| rank.weight_bytes),
        kv_bytes: sum(|rank| rank.kv_bytes),
        decode_ms: stage.decode_us / 1e3,
        experts: stage.experts.map(|experts| expert_holder(gathered, first, experts)),
        ranks: stage.ranks.iter().map(rank).collect(),
        gather_ms: stage.gather_us / 1e3,
    }
}

/// Returns the devices that some stage calls, in the order of their shares.
fn expert_workers(gathered: &Gathered, plan: &Plan) -> Vec<ExpertHolder> {
    let Some(experts) = &plan.experts else { return Vec::new() };
    let called = || experts.groups.iter().flat_map(|group| &group[1..]);
    let shares = experts.shares.iter();
    let workers = shares.filter(|share| called().any(|member| member.device == share.device));
    workers.map(|share| expert_holder(gathered, share.device, share.totals())).collect()
}

fn expert_holder(gathered: &Gathered, device: DeviceId, experts: ExpertTotals) -> ExpertHolder {
    ExpertHolder {
        node: gathered.node_name(device.node),
        device: device_name(gathered, device),
        experts: experts.count,
        bytes: experts.bytes,
        cache_bytes: experts.cache_bytes,
        hits: None,
    }
}

fn device_name(gathered: &Gathered, device: DeviceId) -> String {
    gathered.device(device).map(|profile| profile.name.clone()).unwrap_or_default()
}

fn why_unused(gathered: &Gathered, reason: Unused) -> String {
    match reason {
        Unused::Excluded(exclusion) => refusals::exclusion(exclusion),
        Unused::NotInCut => "--layers does not name it".into(),
        Unused::Outranked(forced) => {
            let kind = gathered.device(forced).map_or("", |device| &device.kind);
            let noun = kind.to_uppercase();
            format!("--device {kind} gives a {noun} every layer that it can run and hold")
        }
        Unused::NoRank(reason) => no_rank(gathered, reason),
        Unused::NoHelp { as_stage, as_worker, as_rank } => {
            let as_rank = as_rank.map(|reason| {
                format!("a tensor split would not pay, since {}", no_rank(gathered, reason))
            });
            let reasons = [as_stage.map(no_stage), as_worker.map(no_worker), as_rank];
            reasons.into_iter().flatten().collect::<Vec<_>>().join("; ")
        }
    }
}

fn no_rank(gathered: &Gathered, reason: NoRank) -> String {
    match reason {
        NoRank::Unsupported => "it cannot be a rank of a tensor group".into(),
        NoRank::Shapes(limit) => refusals::rank_limit(limit),
        NoRank::Interrupted { share } => {
            format!("other programs take {:.0}% of its time", 100.0 * share)
        }
        NoRank::Wireless(node) => format!("its link to {} is Wi-Fi", gathered.node_name(node)),
        NoRank::Unmeasured(node) => {
            format!("its link to {} is not measured yet", gathered.node_name(node))
        }
        NoRank::SharedCores(node) => format!(
            "it is on one computer with {}, and they have more --threads than cores",
            gathered.node_name(node)
        ),
        NoRank::NoFit { free_bytes } => {
            format!("its {} of free memory holds no share of the model", ByteSize(free_bytes))
        }
        NoRank::NoGain => "as one more rank it would gain too little".into(),
    }
}

fn no_stage(reason: NoStage) -> String {
    match reason {
        NoStage::Unsupported => "it has the kernels for no stage of this plan".into(),
        NoStage::TooSmall { needed_bytes, free_bytes } => format!(
            "it has {} of memory free, and the smallest stage needs {}",
            ByteSize(free_bytes),
            ByteSize(needed_bytes),
        ),
        NoStage::NoLayerLeft => "the model cannot be cut into more stages".into(),
        NoStage::NoFit { free_bytes } => {
            format!(
                "its {} of free memory holds no stage that the plan can use",
                ByteSize(free_bytes)
            )
        }
        NoStage::NoGain { time_ratio, added_travel_us, compute_ratio } => {
            let percent = (time_ratio - 1.0) * 100.0;
            let mut text = match percent.round() {
                1.0.. => format!("a plan with it would be {percent:.0}% slower"),
                ..=-1.0 => format!("a plan with it would be only {:.0}% faster", -percent),
                _ => "a plan with it would be no faster".to_owned(),
            };
            if compute_ratio >= NOTABLE_RATIO {
                text += &format!("; it takes {compute_ratio:.2} times as long for a layer");
            }
            if added_travel_us >= NOTABLE_TRAVEL_US {
                text += &format!("; its links add {:.2} ms to each token", added_travel_us / 1e3);
            }
            text
        }
    }
}

fn no_worker(NoWorker { layers, round_trip_us, experts_us }: NoWorker) -> String {
    format!(
        "as an expert worker it would gain too little: each of {layers} layers would wait for a \
         round trip of {:.2} ms, to share experts that take {:.2} ms",
        round_trip_us / 1e3,
        experts_us / 1e3,
    )
}

fn notes(gathered: &Gathered, plan: &Plan) -> Vec<String> {
    let kv_notes = plan.kv_notes.iter().map(|&own| kv_note(gathered, own, plan.context));
    let mut notes: Vec<_> = kv_notes.collect();
    notes.extend(gathered.profile.kv_notes.iter().cloned());
    for device in gathered.devices() {
        let is_excluded = |unused: &UnusedDevice| {
            matches!(unused.reason, Unused::Excluded(_))
                && [device, DeviceId { number: 0, ..device }].contains(&unused.device)
        };
        if !plan.unused.iter().any(is_excluded) {
            notes.extend(missing_kernels(gathered, device));
        }
    }
    notes.extend(plan.notes.iter().map(|own| note(gathered, own)));
    notes.extend(gathered.dropped_cut.as_ref().map(cut_ignored));
    notes
}

fn kv_note(gathered: &Gathered, note: KvNote, context: u32) -> String {
    let cause = |limit: PoolLimit, flag: &str| match limit {
        PoolLimit::Memory => "to fit in memory".to_owned(),
        PoolLimit::Speed => {
            format!("to fit the fastest nodes; a larger {flag} takes a slower plan")
        }
    };
    match note {
        KvNote::ShortOfContext { kv_tokens } => format!(
            "memory is short: until more is there, only requests of up to {kv_tokens} tokens are \
             served"
        ),
        KvNote::ContextWasLowered { from } => format!(
            "the context was lowered from {from} to {context} tokens when the model was loaded; \
             load it again to choose anew"
        ),
        KvNote::ContextLowered { from, limit } => {
            let cause = cause(limit, "--context");
            format!("the context is lowered from {from} to {context} tokens {cause}")
        }
        KvNote::PoolLowered { kv_tokens, limit } => {
            let cause = cause(limit, "--kv-tokens");
            format!("the KV pool is lowered from twice the context to {kv_tokens} tokens {cause}")
        }
        KvNote::BeyondTraining { trained_context } => format!(
            "the model was trained on {trained_context} tokens, and may answer badly beyond them"
        ),
        KvNote::WouldFitPacked { kv_type } => {
            format!(
                "the whole context would fit with --kv-type {}",
                gathered.packed_kv_types[kv_type]
            )
        }
    }
}

fn note(gathered: &Gathered, note: &Note) -> String {
    match *note {
        Note::DraftedSpeed { acceptance, token_us } => format!(
            "if {:.0}% of the draft model's tokens are right, it makes {:.1} a second",
            100.0 * acceptance,
            1e6 / token_us,
        ),
        Note::ExpertsOnDisk { device, experts, bytes_per_second } => format!(
            "{} has memory for {} of its {} of experts, and reads the rest from its disk, at {}/s",
            gathered.node_name(device.node),
            ByteSize(experts.cache_bytes),
            ByteSize(experts.bytes),
            ByteSize(bytes_per_second as u64),
        ),
        Note::UnmeasuredLink { from, to } => format!(
            "the link from {} to {} is not measured yet, so the speed assumes a slow one",
            gathered.node_name(from),
            gathered.node_name(to),
        ),
        Note::ShortWithout(node) => format!(
            "without {}, the others would have memory only for requests shorter than the context",
            gathered.node_name(node)
        ),
        Note::NoDiskWithout(node) => format!(
            "the model is not protected: without {}, the others' disks could not hold it; raise \
             their --disk",
            gathered.node_name(node)
        ),
        Note::NoDiskForSpares { node, needed_bytes, room_bytes } => format!(
            "the model is not protected: with spare copies {} would take {} of disk, and it has \
             room for {}; raise its --disk",
            gathered.node_name(node),
            ByteSize(needed_bytes),
            ByteSize(room_bytes),
        ),
        Note::MtpHeadLeftOut => "the MTP head is left out, for lack of memory".into(),
        Note::SplitIgnored(ref refusal) => {
            format!("--split tensor is set aside for now: {}", refusals::failure(gathered, refusal))
        }
        Note::FewerRanks(limit) => refusals::rank_limit(limit),
        Note::NoSecondRank => "--split tensor has no second ready node to make a group with".into(),
        Note::SlowRank { device, reason } => format!(
            "{} may slow its group down by more than is predicted: {}",
            gathered.label(device),
            no_rank(gathered, reason),
        ),
        Note::CutIgnored(ref refusal) => cut_ignored(&refusals::failure(gathered, refusal)),
    }
}

fn cut_ignored(failure: &Failure) -> String {
    format!("--layers is set aside for now: {failure}")
}

/// The layers of which a device cannot run the same part, for the same reason.
struct KernelGap<'a> {
    what: &'a Unsupported,
    is_only_experts: bool,
    layers: Vec<usize>,
}

/// Returns a note for each thing in the model that a device has no kernels for.
fn missing_kernels(gathered: &Gathered, device: DeviceId) -> Vec<String> {
    let Some(profile) = gathered.device(device) else { return Vec::new() };
    let mut gaps: Vec<KernelGap> = Vec::new();
    for (layer, cost) in profile.layers.iter().enumerate() {
        let trunk = unsupported_trunk(profile, layer);
        let Some(what) = trunk.or(cost.experts_unsupported.as_ref()) else { continue };
        let is_only_experts = trunk.is_none();
        match gaps.iter_mut().find(|gap| gap.what == what && gap.is_only_experts == is_only_experts)
        {
            Some(gap) => gap.layers.push(layer),
            None => gaps.push(KernelGap { what, is_only_experts, layers: vec![layer] }),
        }
    }
    let label = gathered.label(device);
    let note = |KernelGap { what, is_only_experts, layers }| {
        let part = if is_only_experts { "the experts of " } else { "" };
        format!("{label} has no kernels for {what}, so a CPU runs {part}{}", listed(&layers))
    };
    gaps.into_iter().map(note).collect()
}

/// Writes some layers, which are in ascending order, as in "layers 0-2, 5".
fn listed(layers: &[usize]) -> String {
    let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if layers.len() == 1 { "layer" } else { "layers" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}
