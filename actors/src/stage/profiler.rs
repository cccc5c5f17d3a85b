//! Answers a profile request: reads a model's header, and has each device size and time the model.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use covey_backend::KvType;
use covey_device::{Device, Profile};
use covey_formats::{
    Header,
    vocabulary::{Scheme, keys},
};
use covey_model::{Spec, Timing};
use covey_proto::{
    Failure, FailureKind, MAX_STEP_ROWS,
    peer::{DeviceProfile, ModelProfile, ProfileRequest, Progress},
};
use tokio::sync::{Mutex, OnceCell};

use super::{
    compute::crashed,
    kv_types::{kv_notes, parse_kv_type},
    machine, profile_wire,
    resources::{LocalDevice, Resources},
    timing_cache::TimingKey,
};
use crate::{
    experts::disk_bytes_per_second,
    failures::{device_failure, load_failure},
    weights::{Digest, ModelDescription},
};

/// If the compute thread is busy or stuck for this long, the last measurement of interruptions stands.
const INTERRUPTIONS_LIMIT: Duration = Duration::from_secs(1);

/// A machine is busy while other programs take more than this share of its time.
const BUSY_SHARE: f64 = 0.2;

/// Profiles models on a node's devices.
pub(super) struct Profiler {
    resources: Arc<Resources>,
    /// How many threads the CPU computes with.
    threads: usize,
    /// A measurement takes all spare memory, so only one runs at a time.
    measuring: Mutex<()>,
    /// The share of the CPU's time that other programs took when it was last measured.
    interrupted_share: Mutex<f64>,
    disk_bytes_per_second: OnceCell<f64>,
}

/// The model that is being profiled.
#[derive(Clone, Copy)]
struct Subject<'a> {
    digest: &'a Digest,
    spec: &'a Spec,
    kv_type: KvType,
}

impl Profiler {
    pub fn new(resources: Arc<Resources>, threads: usize) -> Self {
        Self {
            resources,
            threads,
            measuring: Mutex::new(()),
            interrupted_share: Mutex::new(0.0),
            disk_bytes_per_second: OnceCell::new(),
        }
    }

    /// Works out what a model would cost this node. `on_progress` hears of any long wait for the
    /// model's header.
    pub async fn profile(
        &self,
        request: ProfileRequest,
        on_progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<ModelProfile, Failure> {
        let Resources { store, histories, .. } = &*self.resources;
        let kv_type = parse_kv_type(&request.kv_type)?;
        let model_revision = request.model_revision.unwrap_or_default();
        let described = store.describe(&model_revision, on_progress).await?;
        let spec = Spec::from_header(&described.header).map_err(load_failure)?;
        check_tokenizer(&described.header)?;
        // A KV type that no layer can use is refused before anything is timed.
        kv_notes(&spec, kv_type)?;

        let mut profile = self
            .profile_devices(&described, &spec, kv_type, request.measures_interruptions)
            .await?;
        let fingerprint = &self.resources.cpu().device.info().fingerprint;
        profile.machine = Some(machine::describe(self.threads, fingerprint));
        profile.inventory = Some(store.inventory(&described, &spec).await?);
        let expert_count = spec.expert_counts().sum();
        if expert_count > 0 {
            profile.usage = Some(histories.open(&described, expert_count).usage());
            profile.disk_bytes_per_second = self.disk_bytes_per_second().await?;
        }
        Ok(profile)
    }

    /// Device 0 runs whatever the others cannot, so a node is unfit for a model if that device is.
    async fn profile_devices(
        &self,
        described: &ModelDescription,
        spec: &Spec,
        kv_type: KvType,
        measures_interruptions: bool,
    ) -> Result<ModelProfile, Failure> {
        let _turn = self.measuring.lock().await;
        let cpu_share = self.interrupted_share(measures_interruptions).await?;
        let mut devices = Vec::new();
        for local in &self.resources.devices {
            let interrupted_share = if local.number == 0 { cpu_share } else { 0.0 };
            let digest = &timing_key(&described.digest, interrupted_share);
            let device = profile_device(local, Subject { digest, spec, kv_type }).await;
            let device = DeviceProfile { interrupted_share, ..device };
            match device.failure {
                Some(failure) if local.number == 0 => return unfit(described, failure),
                _ => devices.push(device),
            }
        }
        profile_wire::model_profile(described, spec, kv_type, devices)
    }

    /// Measures on the compute thread, where no step of this node's own counts as an interruption.
    async fn interrupted_share(&self, measures: bool) -> Result<f64, Failure> {
        if measures {
            let measure = self.resources.cpu().compute.call(|_| machine::interrupted_share());
            if let Ok(measured) = tokio::time::timeout(INTERRUPTIONS_LIMIT, measure).await {
                *self.interrupted_share.lock().await = measured?;
            }
        }
        Ok(*self.interrupted_share.lock().await)
    }

    async fn disk_bytes_per_second(&self) -> Result<f64, Failure> {
        let folder = self.resources.store.cache_dir().to_owned();
        let measure = || tokio::task::spawn_blocking(move || disk_bytes_per_second(&folder));
        self.disk_bytes_per_second.get_or_try_init(measure).await.copied().map_err(|_| crashed())
    }
}

/// Returns the key of a model's stored times. Those of a busy machine are kept apart, since they say
/// nothing of it when it is free, nor the other way round.
fn timing_key(model: &Digest, interrupted_share: f64) -> Digest {
    if interrupted_share > BUSY_SHARE { blake3::keyed_hash(model, b"busy").into() } else { *model }
}

/// A node that only lacks the memory for a model can still serve its weights to others, so it gives a
/// profile. Any other failure is the model's own.
fn unfit(described: &ModelDescription, failure: Failure) -> Result<ModelProfile, Failure> {
    if failure.kind() != FailureKind::Unavailable {
        return Err(failure);
    }
    Ok(ModelProfile {
        source: Some(described.source.clone()),
        header_digest: Bytes::copy_from_slice(&described.digest),
        unfit: Some(failure),
        ..ModelProfile::default()
    })
}

/// Only a gateway tokenizes, but if it found the fault the weights would have been fetched for nothing.
fn check_tokenizer(header: &Header) -> Result<(), Failure> {
    if header.metadata.get(keys::MODEL).is_some() {
        Scheme::read(&header.metadata)
            .map_err(|error| Failure::new(FailureKind::Invalid, error))?;
    }
    Ok(())
}

/// A device that cannot be used says why in its profile, and the node's other devices may still serve.
async fn profile_device(local: &LocalDevice, subject: Subject<'_>) -> DeviceProfile {
    let measured = profile_layouts(local, subject).await;
    measured.unwrap_or_else(|failure| DeviceProfile { failure: Some(failure), ..identity(local) })
}

/// Profiles the compact weight layout, and the wide one if that differs for this model.
async fn profile_layouts(
    local: &LocalDevice,
    subject: Subject<'_>,
) -> Result<DeviceProfile, Failure> {
    let compact = size(&*local.device, subject)?;
    let footprint = compact.footprint.clone();
    let mut costs = measure(local, &local.device, compact, subject).await?;
    if let Some(device) = local.device.wide()
        && let Ok(wide) = size(&*device, subject)
        && wide.footprint != footprint
    {
        // A node that has no room to time the wide layout has none to hold it.
        costs.wide = measure(local, &device, wide, subject).await.ok().map(Box::new);
    }
    Ok(costs)
}

fn identity(local: &LocalDevice) -> DeviceProfile {
    profile_wire::device_identity(local.device.info(), local.number, &local.label)
}

fn size(device: &dyn Device, subject: Subject<'_>) -> Result<Profile, Failure> {
    Profile::new(device, subject.spec, subject.kv_type, MAX_STEP_ROWS as usize)
        .map_err(device_failure)
}

/// Adds the times to a profile of `device`, which is the local device in one of its layouts.
async fn measure(
    local: &LocalDevice,
    device: &Arc<dyn Device>,
    mut profile: Profile,
    subject: Subject<'_>,
) -> Result<DeviceProfile, Failure> {
    let limit_bytes = device.usable_bytes().map_err(device_failure)?;
    if let Some(supported) = profile.supported_layers(subject.spec) {
        let scratch_bytes = profile.footprint.scratch_bytes;
        let subject = Subject { spec: &supported, ..subject };
        profile.set_timing(&timing(local, device, subject, scratch_bytes).await?);
    }
    let costs = profile_wire::with_costs(identity(local), &**device, subject.spec, &profile);
    Ok(DeviceProfile { limit_bytes, wait_us: wait_us(local).await?, ..costs })
}

/// Returns the stored times, or else measures them. A measurement runs on the compute thread, where
/// no step competes with it, and in memory that no model has reserved.
async fn timing(
    local: &LocalDevice,
    device: &Arc<dyn Device>,
    Subject { digest, spec, kv_type }: Subject<'_>,
    scratch_bytes: u64,
) -> Result<Timing, Failure> {
    let key = TimingKey { device_fingerprint: &device.info().fingerprint, model: digest, kv_type };
    if let Some(timing) = local.timings.load(key, spec.layers.len()) {
        return Ok(timing);
    }
    let spare = local.budget.reserve_up_to(u64::MAX);
    let Some(weight_bytes) = spare.bytes().checked_sub(scratch_bytes) else {
        return Err(local.budget.shortfall(scratch_bytes, spare.bytes()));
    };
    let device = Arc::clone(device);
    let spec = spec.clone();
    let measure = local.compute.call(move |_| {
        let _held = spare;
        device.time(&spec, kv_type, weight_bytes)
    });
    let timing = measure.await?.map_err(device_failure)?;
    local.timings.store(key, &timing);
    Ok(timing)
}

async fn wait_us(local: &LocalDevice) -> Result<f64, Failure> {
    let device = Arc::clone(&local.device);
    let measured = tokio::task::spawn_blocking(move || device.wait_us()).await;
    measured.map_err(|_| crashed())?.map_err(device_failure)
}
