//! What a model would cost this node: sizes from its header, and times measured on its devices.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use covey_backend::{KvType, PAGE_TOKENS};
use covey_cpu::{Cpu, Roofline};
use covey_formats::{
    Header, Strings,
    vocabulary::{Scheme, SchemeError, TokenType, keys},
};
use covey_model::{
    Footprint, Spec, Timing,
    spec::{Mixer, State},
};
use covey_proto::{
    Failure, FailureKind, MAX_STEP_ROWS,
    peer::{ExpertCosts, LayerCosts, ModelCosts, ProfileRequest, Progress},
};

use super::{
    Shared,
    compute::crashed,
    gpu_profiling, kv_type, load_failure,
    packing::{kv_notes, packed_sizes},
};
use crate::{
    experts::disk_bytes_per_second,
    weights::{Described, Digest},
};

/// The largest steps that a stage may hold outside its executor: waiting, or on their way out.
const STEPS_IN_TRANSIT: u64 = 6;

/// A compute thread's own buffers, at their largest.
const THREAD_BYTES: u64 = 2 << 20;

/// What a tokenizer's tables take for each token, at their peak while they are built.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 512;

/// A model's resident bytes on one device, other than KV.
#[derive(Clone)]
pub(crate) struct Sizes {
    pub footprint: Footprint,
    /// The buffers of a second step, or of a step of twice the rows.
    pub expert_scratch_bytes: u64,
    pub cut_bytes_per_token: u64,
    pub text_bytes: u64,
    /// What a stage on a GPU takes of its node's memory too.
    pub host_bytes: u64,
}

impl Sizes {
    pub fn new(cpu: &Cpu, header: &Header, spec: &Spec) -> Result<Self, Failure> {
        let mut footprint =
            Footprint::new(cpu, spec, MAX_STEP_ROWS as usize).map_err(load_failure)?;
        let expert_scratch_bytes = footprint.row_bytes * u64::from(MAX_STEP_ROWS);
        let cut_bytes_per_token = (spec.cut_width() * size_of::<f32>()) as u64;
        footprint.scratch_bytes += cpu.threads() as u64 * THREAD_BYTES;
        footprint.scratch_bytes +=
            STEPS_IN_TRANSIT * u64::from(MAX_STEP_ROWS) * cut_bytes_per_token;
        // The header exists twice while a file is opened, and while it is sent to a peer.
        let text_bytes =
            2 * header.encoded_len() + TOKENIZER_BYTES_PER_TOKEN * spec.vocabulary_size() as u64;
        Ok(Self { footprint, expert_scratch_bytes, cut_bytes_per_token, text_bytes, host_bytes: 0 })
    }

    /// What the planner counts for a node with these layers, less their KV. With `cache_bytes`,
    /// experts are held apart, in that much memory.
    pub fn part_bytes(
        &self,
        spec: &Spec,
        layers: Range<usize>,
        cache_bytes: Option<u64>,
        mtp: bool,
    ) -> u64 {
        let Footprint { layer_bytes, expert_bytes, .. } = &self.footprint;
        let holds = |layer: usize, bytes: u64| if layers.contains(&layer) { bytes } else { 0 };
        let ends = holds(0, self.footprint.embedding_bytes)
            + holds(
                layer_bytes.len() - 1,
                self.footprint.head_bytes + self.footprint.mtp_bytes * u64::from(mtp),
            );
        let own = spec.expert_counts().enumerate().map(|(layer, count)| {
            let apart = cache_bytes.map_or(0, |_| expert_bytes[layer] * count as u64);
            holds(layer, layer_bytes[layer] - apart)
        });
        (ends + own.sum::<u64>() + self.footprint.scratch_bytes + self.text_bytes).saturating_add(
            cache_bytes.map_or(0, |it| it.saturating_add(self.expert_scratch_bytes)),
        )
    }
}

pub(super) async fn costs(
    shared: Arc<Shared>,
    profiling: ProfileRequest,
    working: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<ModelCosts, Failure> {
    let ty = kv_type(&profiling.kv_type)?;
    let model_revision = profiling.model_revision.unwrap_or_default();
    let described = shared.store.describe(&model_revision, working).await?;
    let spec = Spec::from_header(&described.header).map_err(load_failure)?;
    check_tokenizer(&described.header)?;
    kv_notes(&spec, ty)?;
    let sizes = Sizes::new(&shared.cpu.backend, &described.header, &spec)?;
    let mut costs = match timing(&shared, &described.digest, &spec, &sizes.footprint, ty).await {
        Ok(timing) => report(&described, &spec, &sizes, &timing, ty)?,
        Err(failure) if failure.kind() == FailureKind::Unavailable => ModelCosts {
            source: Some(described.source.clone()),
            header_digest: Bytes::copy_from_slice(&described.digest),
            unfit: Some(failure),
            ..ModelCosts::default()
        },
        Err(failure) => return Err(failure),
    };
    for gpu in if costs.unfit.is_none() { &shared.gpus[..] } else { &[] } {
        let _turn = shared.timing_turn.acquire().await.map_err(|_| crashed())?;
        costs.gpus.push(gpu_profiling::costs(gpu, (&described.digest, &spec), &sizes, ty).await);
    }
    costs.inventory = Some(shared.store.inventory(&described, &spec).await?);
    let experts = spec.expert_counts().sum();
    if experts > 0 {
        costs.usage = Some(shared.histories.open(&described, experts).usage());
        let folder = shared.store.cache_dir().to_owned();
        let measure = || tokio::task::spawn_blocking(move || disk_bytes_per_second(&folder));
        let rate = shared.disk_bytes_per_second.get_or_try_init(measure).await;
        costs.disk_bytes_per_second = *rate.map_err(|_| crashed())?;
    }
    Ok(costs)
}

/// Only a gateway tokenizes, but by then the weights would have been fetched for nothing.
fn check_tokenizer(header: &Header) -> Result<(), Failure> {
    if header.metadata.get(keys::MODEL).is_some() {
        let invalid = |error: SchemeError| Failure::new(FailureKind::Invalid, error.to_string());
        Scheme::read(&header.metadata).map_err(invalid)?;
    }
    Ok(())
}

/// Control and padding tokens are left out, since sizes of one family differ in them.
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

/// What a model would cost a machine that is only described, with this machine's layouts.
pub fn estimate_costs(
    cpu: &Cpu,
    described: &Described,
    ty: &str,
    limits: Roofline,
) -> Result<ModelCosts, Failure> {
    let spec = Spec::from_header(&described.header).map_err(load_failure)?;
    let timing =
        Timing::estimate(&spec, limits.read_bytes_per_second, limits.int8_operations_per_second);
    report(described, &spec, &Sizes::new(cpu, &described.header, &spec)?, &timing, kv_type(ty)?)
}

fn report(
    described: &Described,
    spec: &Spec,
    sizes: &Sizes,
    timing: &Timing,
    ty: KvType,
) -> Result<ModelCosts, Failure> {
    let Sizes { ref footprint, expert_scratch_bytes, cut_bytes_per_token, text_bytes, .. } = *sizes;
    let kv_sources: Vec<_> =
        spec.layers.iter().filter_map(|layer| layer.mixer.kv_source()).collect();
    let layer = |index: usize| {
        let state = spec.layers[index].own_state(ty);
        let (window, slot_bytes) = match state {
            Some(State::Paged { window, .. }) => (window.unwrap_or(0) as u32, 0),
            Some(State::Recurrent(shape)) => (0, shape.slot_bytes()),
            None => (0, 0),
        };
        let own = &spec.layers[index];
        let bytes = footprint.expert_bytes[index];
        // A layer's time goes to reading its weights, or to arithmetic in proportion to them.
        let experts = own.feed_forward.experts().map(|it| ExpertCosts {
            count: it.count() as u32,
            chosen: it.router.top_k as u32,
            bytes,
            time_share: (it.first.file_bytes() * it.router.top_k as u64) as f64
                / own.read_bytes_per_token() as f64,
        });
        LayerCosts {
            experts,
            weight_bytes: footprint.layer_bytes[index],
            kv_bytes_per_token: state.map_or(0, State::bytes_per_token),
            decode_us: timing.layers[index].decode_us,
            prefill_us: timing.layers[index].prefill_us,
            may_cut_before: true,
            window,
            slot_bytes,
            is_kv_source: kv_sources.contains(&index),
            tail_bytes_per_token: state.map_or(0, |it| (it.tail_bytes() / PAGE_TOKENS) as u64),
            packed_bytes_per_token: packed_sizes(own)
                .filter(|_| !matches!(ty, KvType::Packed(_)))
                .collect(),
        }
    };
    let mtp = spec.mtp.as_deref().map(|mtp| LayerCosts {
        weight_bytes: footprint.mtp_bytes,
        kv_bytes_per_token: mtp.state().bytes_per_token(),
        ..LayerCosts::default()
    });
    Ok(ModelCosts {
        mtp,
        vocabulary_digest: vocabulary_digest(&described.header),
        kv_notes: kv_notes(spec, ty)?,
        source: Some(described.source.clone()),
        header_digest: Bytes::copy_from_slice(&described.digest),
        trained_context: spec.trained_context,
        short_rope_context: short_rope_context(spec),
        vocabulary_size: spec.vocabulary_size() as u32,
        layers: (0..spec.layers.len()).map(layer).collect(),
        embedding_bytes: footprint.embedding_bytes,
        head_bytes: footprint.head_bytes,
        head_us: timing.head_us,
        scratch_bytes: footprint.scratch_bytes,
        text_bytes,
        cut_bytes_per_token,
        hidden_size: spec.hidden_size() as u32,
        expert_scratch_bytes,
        ..ModelCosts::default()
    })
}

/// The longest context that takes the model's short rope factors, if it also has long ones.
fn short_rope_context(spec: &Spec) -> Option<u32> {
    let mut ropes = spec.layers.iter().filter_map(|layer| match &layer.mixer {
        Mixer::GroupedQuery(attention) => Some(&attention.rope),
        Mixer::Latent(attention) => Some(&attention.rope),
        Mixer::DeltaNet(_) => None,
    });
    ropes.find_map(|rope| rope.long_divisors.as_ref()).map(|(context, _)| *context)
}

/// Measures on the compute thread, where no step competes for the cores, in memory that is spare.
async fn timing(
    shared: &Shared,
    digest: &Digest,
    spec: &Spec,
    footprint: &Footprint,
    ty: KvType,
) -> Result<Timing, Failure> {
    let _turn = shared.timing_turn.acquire().await.map_err(|_| crashed())?;
    if let Some(timing) = shared.profiles.load(digest, ty, spec.layers.len()) {
        return Ok(timing);
    }
    let spare = shared.cpu.budget.reserve_up_to(u64::MAX);
    let weight_bytes = spare.bytes().saturating_sub(footprint.scratch_bytes);
    let cpu = Arc::clone(&shared.cpu.backend);
    let spec = spec.clone();
    let measure = shared.cpu.compute.call(move |_| {
        let _held = spare;
        Timing::measure(&*cpu, &spec, ty, weight_bytes)
    });
    let timing = measure.await?.map_err(load_failure)?;
    shared.profiles.store(digest, ty, &timing);
    Ok(timing)
}
