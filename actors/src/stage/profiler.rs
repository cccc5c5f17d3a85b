//! Answers a profile request: reads a model's header, and has each device size and time the model.

use std::sync::Arc;

use bytes::Bytes;
use covey_backend::KvType;
use covey_device::Profile;
use covey_formats::{
    Header,
    vocabulary::{Scheme, keys},
};
use covey_model::{Spec, Timing};
use covey_proto::{
    Failure, FailureKind, MAX_STEP_ROWS,
    peer::{DeviceProfile, ModelProfile, ProfileRequest, Progress},
};

use super::{
    Shared,
    compute::crashed,
    engine::Site,
    kv_types::{kv_notes, parse_kv_type},
    profile_wire,
};
use crate::failures::{device_failure, load_failure};
use crate::{experts::disk_bytes_per_second, weights::Digest};

/// The model that is being profiled.
#[derive(Clone, Copy)]
struct Subject<'a> {
    digest: &'a Digest,
    spec: &'a Spec,
    kv_type: KvType,
}

pub(super) async fn profile(
    shared: Arc<Shared>,
    request: ProfileRequest,
    on_progress: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<ModelProfile, Failure> {
    let kv_type = parse_kv_type(&request.kv_type)?;
    let model_revision = request.model_revision.unwrap_or_default();
    let described = shared.store.describe(&model_revision, on_progress).await?;
    let spec = Spec::from_header(&described.header).map_err(load_failure)?;
    check_tokenizer(&described.header)?;
    kv_notes(&spec, kv_type)?;

    let subject = Subject { digest: &described.digest, spec: &spec, kv_type };
    let turn = shared.timing_turn.acquire().await.map_err(|_| crashed())?;
    let cpu = profile_device(&shared.cpu, 0, subject).await;
    let mut profile = match cpu.failure {
        None => {
            let mut devices = vec![cpu];
            for (number, gpu) in (1..).zip(&shared.gpus) {
                devices.push(profile_device(gpu, number, subject).await);
            }
            profile_wire::model_profile(&described, &spec, kv_type, devices)?
        }
        Some(failure) if failure.kind() == FailureKind::Unavailable => ModelProfile {
            source: Some(described.source.clone()),
            header_digest: Bytes::copy_from_slice(&described.digest),
            unfit: Some(failure),
            ..ModelProfile::default()
        },
        Some(failure) => return Err(failure),
    };
    drop(turn);
    profile.inventory = Some(shared.store.inventory(&described, &spec).await?);
    let experts = spec.expert_counts().sum();
    if experts > 0 {
        profile.usage = Some(shared.histories.open(&described, experts).usage());
        let folder = shared.store.cache_dir().to_owned();
        let measure = || tokio::task::spawn_blocking(move || disk_bytes_per_second(&folder));
        let rate = shared.disk_bytes_per_second.get_or_try_init(measure).await;
        profile.disk_bytes_per_second = *rate.map_err(|_| crashed())?;
    }
    Ok(profile)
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
async fn profile_device(local: &Site, number: u32, subject: Subject<'_>) -> DeviceProfile {
    let Subject { spec, kv_type, .. } = subject;
    let device = &*local.device;
    let kind = device.info().kind;
    let label = if number > 1 { format!("{kind}{number}") } else { kind.into() };
    let identity = profile_wire::device_identity(device.info(), number, &label);
    let measure = async {
        let limit_bytes = device.usable_bytes().map_err(device_failure)?;
        let mut profile =
            Profile::new(device, spec, kv_type, MAX_STEP_ROWS as usize).map_err(device_failure)?;
        if let Some(supported) = profile.supported_layers(spec) {
            let scratch_bytes = profile.footprint.scratch_bytes;
            let subject = Subject { spec: &supported, ..subject };
            profile.set_timing(&timing(local, subject, scratch_bytes).await?);
        }
        let costs = profile_wire::with_costs(identity.clone(), device, spec, &profile);
        Ok(DeviceProfile { limit_bytes, wait_us: wait_us(local).await?, ..costs })
    };
    let measured = measure.await;
    measured.unwrap_or_else(|failure| DeviceProfile { failure: Some(failure), ..identity })
}

/// Returns the stored times, or else measures them. A measurement runs on the compute thread, where
/// no step competes with it, and in memory that no model has reserved.
async fn timing(
    local: &Site,
    Subject { digest, spec, kv_type }: Subject<'_>,
    scratch_bytes: u64,
) -> Result<Timing, Failure> {
    if let Some(timing) = local.timings.load(digest, kv_type, spec.layers.len()) {
        return Ok(timing);
    }
    let spare = local.budget.reserve_up_to(u64::MAX);
    let Some(weight_bytes) = spare.bytes().checked_sub(scratch_bytes) else {
        return Err(local.budget.shortfall(scratch_bytes, spare.bytes()));
    };
    let device = Arc::clone(&local.device);
    let spec = spec.clone();
    let measure = local.compute.call(move |_| {
        let _held = spare;
        device.time(&spec, kv_type, weight_bytes)
    });
    let timing = measure.await?.map_err(device_failure)?;
    local.timings.store(digest, kv_type, &timing);
    Ok(timing)
}

async fn wait_us(local: &Site) -> Result<f64, Failure> {
    let device = Arc::clone(&local.device);
    let measured = tokio::task::spawn_blocking(move || device.wait_us()).await;
    measured.map_err(|_| crashed())?.map_err(device_failure)
}
