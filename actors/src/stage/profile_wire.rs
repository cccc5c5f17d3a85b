//! Turns a model's spec and its devices' profiles into the message that the planner reads. There is
//! no I/O here.

use bytes::Bytes;
use covey_backend::{KvType, WeightLayout};
use covey_device::{CpuDevice, Device, DeviceInfo, MemoryPool, Profile, Unsupported};
use covey_formats::{
    Header, Strings,
    vocabulary::{TokenType, keys},
};
use covey_model::{Limits, Spec, Timing, spec::Mixer};
use covey_proto::{
    Failure, MAX_STEP_ROWS,
    peer::{
        self, DeviceProfile, ExpertCosts, HeadCost, LayerCost, LayerProfile, ModelProfile,
        unsupported::Feature,
    },
};

use super::{
    kv_types::{SUGGESTED_KV_TYPES, kv_notes, packed_states, parse_kv_type, state_sizes},
    split_wire,
};
use crate::failures::{device_failure, load_failure};
use crate::weights::ModelDescription;

/// What a tokenizer's tables take for each token, at their peak while they are built.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 512;

/// Returns the memory that a node's gateway needs for a model's header and tokenizer.
pub(super) fn tokenizer_bytes(header: &Header, spec: &Spec) -> u64 {
    // The header exists twice while a file is opened, and while it is sent to a peer.
    2 * header.encoded_len() + TOKENIZER_BYTES_PER_TOKEN * spec.vocabulary_size() as u64
}

/// Estimates a model's profile on a machine that is only described by its `limits`. The sizes are
/// those of `cpu`.
///
/// # Errors
///
/// `Invalid` if the model cannot be run, or not with this KV type.
pub fn estimate_profile(
    cpu: &CpuDevice,
    described: &ModelDescription,
    kv_type: &str,
    limits: Limits,
) -> Result<ModelProfile, Failure> {
    let kv_type = parse_kv_type(kv_type)?;
    let spec = Spec::from_header(&described.header).map_err(load_failure)?;
    let estimate = |layout| {
        let cpu = CpuDevice::new(cpu.backend().with_layout(layout));
        let mut profile =
            Profile::new(&cpu, &spec, kv_type, MAX_STEP_ROWS as usize).map_err(device_failure)?;
        profile.set_timing(&Timing::estimate(&**cpu.backend(), layout, &spec, kv_type, limits));
        let identity = device_identity(cpu.info(), 0, cpu.info().kind);
        Ok::<_, Failure>(with_costs(identity, &cpu, &spec, &profile))
    };
    let mut costs = estimate(WeightLayout::Compact)?;
    let wide = estimate(WeightLayout::Wide)?;
    costs.wide = (wide != costs).then(|| Box::new(wide));
    model_profile(described, &spec, kv_type, vec![costs])
}

/// Describes a model, given its costs on each of a node's devices. What the node knows of the
/// model's weights and experts is left for the caller to add.
pub(super) fn model_profile(
    described: &ModelDescription,
    spec: &Spec,
    kv_type: KvType,
    devices: Vec<DeviceProfile>,
) -> Result<ModelProfile, Failure> {
    let costs_on_cpu = devices.first().map_or(&[][..], |cpu| &cpu.layers);
    let layer = |(index, on_cpu): (usize, &LayerCost)| {
        layer_profile(spec, index, kv_type, on_cpu.expert_bytes)
    };
    let mtp = spec
        .mtp
        .as_deref()
        .map(|mtp| LayerProfile { states: state_sizes([mtp.state()]), ..LayerProfile::default() });
    Ok(ModelProfile {
        source: Some(described.source.clone()),
        header_digest: Bytes::copy_from_slice(&described.digest),
        trained_context: spec.trained_context,
        short_rope_context: short_rope_context(spec),
        vocabulary_size: spec.vocabulary_size() as u32,
        vocabulary_digest: vocabulary_digest(&described.header),
        hidden_size: spec.hidden_size() as u32,
        cut_bytes_per_token: (spec.cut_width() * size_of::<f32>()) as u64,
        tokenizer_bytes: tokenizer_bytes(&described.header, spec),
        layers: costs_on_cpu.iter().enumerate().map(layer).collect(),
        mtp,
        kv_notes: kv_notes(spec, kv_type)?,
        devices,
        ..ModelProfile::default()
    })
}

fn layer_profile(spec: &Spec, index: usize, kv_type: KvType, expert_bytes: u64) -> LayerProfile {
    let layer = &spec.layers[index];
    // A layer's time goes to reading its weights, or to arithmetic in proportion to them.
    let experts = layer.feed_forward.experts().map(|experts| ExpertCosts {
        count: experts.count() as u32,
        chosen: experts.router.top_k as u32,
        bytes: expert_bytes,
        time_share: (experts.first.file_bytes() * experts.router.top_k as u64) as f64
            / layer.read_bytes_per_token() as f64,
    });
    let packed_states = match kv_type {
        KvType::Packed(_) => Default::default(),
        KvType::F16 | KvType::F32 => packed_states(layer).collect(),
    };
    let window = layer.mixer.attention().and_then(|attention| attention.window);
    LayerProfile {
        states: state_sizes(layer.own_states(kv_type)),
        is_kv_source: spec.layers.iter().any(|other| other.mixer.kv_source() == Some(index)),
        packed_states,
        experts,
        window: window.map(|tokens| tokens.try_into().unwrap_or(u32::MAX)),
    }
}

/// Describes a node's device `number`, with no costs yet.
pub(super) fn device_identity(info: &DeviceInfo, number: u32, label: &str) -> DeviceProfile {
    DeviceProfile {
        kind: info.kind.into(),
        label: label.into(),
        name: info.name.clone(),
        memory_pool: match info.pool {
            MemoryPool::Host => 0,
            MemoryPool::Dedicated => number,
        },
        limit_flag: info.limit.map_or("--memory", |limit| limit.flag).into(),
        is_forced: info.is_forced,
        // Expert calls are addressed to a node, which gives them to its first device.
        has_expert_store: number == 0,
        can_migrate_kv: info.can_migrate_kv,
        is_approximate: info.is_approximate,
        ..DeviceProfile::default()
    }
}

/// Adds a model's sizes and times on a device to the device's description.
pub(super) fn with_costs(
    identity: DeviceProfile,
    device: &dyn Device,
    spec: &Spec,
    profile: &Profile,
) -> DeviceProfile {
    let footprint = &profile.footprint;
    let layers = profile.layers.iter().zip(&footprint.layers).map(|(layer, sizes)| LayerCost {
        trunk_bytes: sizes.trunk_bytes,
        expert_bytes: sizes.expert_bytes,
        decode_us: layer.time.decode_us,
        prefill_us: layer.time.prefill_us,
        cached_token_decode_us: layer.time.per_cached_token.decode_us,
        cached_token_prefill_us: layer.time.per_cached_token.prefill_us,
        unsupported: layer.trunk.err().map(unsupported),
        experts_unsupported: layer.experts.err().map(unsupported),
    });
    let packed_kv_types = SUGGESTED_KV_TYPES
        .into_iter()
        .filter(|&kv_type| profile.supports_kv_type(device, spec, kv_type))
        .map(|kv_type| kv_type.to_string());
    DeviceProfile {
        layers: layers.collect(),
        head: Some(HeadCost {
            bytes: footprint.head_bytes,
            us: profile.head_us,
            unsupported: profile.head.err().map(unsupported),
        }),
        mtp: profile.mtp.map(|support| HeadCost {
            bytes: footprint.mtp_bytes,
            us: 0.0,
            unsupported: support.err().map(unsupported),
        }),
        scratch_bytes: footprint.scratch_bytes,
        expert_scratch_bytes: footprint.expert_scratch_bytes,
        host_bytes: footprint.host_bytes,
        packed_kv_types: packed_kv_types.collect(),
        split: footprint.split.as_ref().map(split_wire::to_wire),
        ..identity
    }
}

pub(super) fn unsupported(what: Unsupported) -> peer::Unsupported {
    let mut weight_type = String::new();
    let feature = match what {
        Unsupported::RecurrentLayers => Feature::RecurrentLayers,
        Unsupported::LatentAttention => Feature::LatentAttention,
        Unsupported::SlidingWindow => Feature::SlidingWindow,
        Unsupported::HeadSize => Feature::HeadSize,
        Unsupported::KvType => Feature::KvType,
        Unsupported::RoutedExperts => Feature::RoutedExperts,
        Unsupported::ExpertCount => Feature::ExpertCount,
        Unsupported::WeightType(ty) => {
            weight_type = ty.to_string();
            Feature::WeightType
        }
    };
    peer::Unsupported { feature: feature.into(), weight_type }
}

/// Control and padding tokens are left out, because the sizes of one family differ in them.
fn vocabulary_digest(Header { metadata, .. }: &Header) -> Bytes {
    let tokens = metadata.optional::<&Strings>(keys::TOKENS).ok().flatten();
    let types = metadata.optional::<Vec<i32>>(keys::TYPES).ok().flatten().unwrap_or_default();
    let mut hasher = blake3::Hasher::new();
    for (id, token) in tokens.into_iter().flat_map(Strings::iter).enumerate() {
        if types.get(id).is_none_or(|&kind| kind == TokenType::Normal as i32) {
            hasher.update(&(id as u64).to_le_bytes()).update(token.as_bytes());
        }
    }
    Bytes::copy_from_slice(hasher.finalize().as_bytes())
}

/// Returns the longest context that takes the model's short RoPE factors, if it also has long ones.
fn short_rope_context(spec: &Spec) -> Option<u32> {
    let mut ropes = spec.layers.iter().filter_map(|layer| match &layer.mixer {
        Mixer::GroupedQuery(attention) => Some(&attention.rope),
        Mixer::Latent(attention) => Some(&attention.rope),
        Mixer::DeltaNet(_) => None,
    });
    ropes.find_map(|rope| rope.long_divisors.as_ref()).map(|long| long.original_context)
}
