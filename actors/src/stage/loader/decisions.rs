//! Decides what an assignment takes of a device, and what it can reuse of the one before it. There is
//! no I/O and no clock here.

use std::sync::Arc;

use covey_backend::KvType;
use covey_device::{Device, Profile};
use covey_formats::Header;
use covey_model::{Spec, spec::Extent};
use covey_proto::{Epoch, Failure, FailureKind, MAX_STEP_ROWS, peer::Plan};

use crate::{
    failures::{device_failure, load_failure},
    stage::{
        assignments::Assignment,
        kv_types::parse_kv_type,
        profile_wire::{tokenizer_bytes, unsupported},
    },
};

/// The memory that a shard takes, and the weights that it reads.
pub(super) struct Requirements {
    /// What the shard takes of its device's memory, apart from its KV.
    pub resident_bytes: u64,
    /// What the shard's KV takes of that memory, once every block has been written.
    pub kv_bytes: u64,
    /// What the shard also takes of the node's main memory.
    pub host_bytes: u64,
    pub kv_type: KvType,
    /// The number of routed experts in the whole model.
    pub expert_count: usize,
    pub header: Arc<Header>,
    /// The parts of the model's file that the shard reads.
    pub extents: Vec<Extent>,
}

impl Requirements {
    /// Sizes a shard from the same [`Profile`] that the planner was given. An assignment comes from a
    /// peer, so this also refuses one that the device could not carry out.
    pub fn new(
        device: &dyn Device,
        header: Arc<Header>,
        assignment: &Assignment,
    ) -> Result<Self, Failure> {
        let Assignment { plan, layers, rank, .. } = assignment;
        let wide = device.wide().filter(|_| plan.is_wide_on(assignment.device));
        let device = wide.as_deref().unwrap_or(device);
        let spec = Spec::from_header(&header).map_err(load_failure)?;
        if spec.layers.get(layers.clone()).is_none() {
            return Err(model_changed(plan));
        }
        let kv_type = parse_kv_type(&plan.kv_type)?;
        let cache_layout = crate::kv::wire::layout(plan)?;
        let share = assignment.share().map(|(share, _)| share);
        let is_first_on_device = assignment.position().ordinal == 0;
        if plan.experts.is_some() && share.is_none() {
            let message = "a plan leaves a stage without experts";
            return Err(Failure::new(FailureKind::Internal, message));
        }
        if plan.experts.is_some() && !is_first_on_device {
            let message = "a plan that holds experts apart may give a device only one stage";
            return Err(Failure::new(FailureKind::Invalid, message));
        }
        let profile =
            Profile::new(device, &spec, kv_type, MAX_STEP_ROWS as usize).map_err(device_failure)?;
        if let Err(what) = profile.supports_stage(layers.clone(), plan.mtp, share.is_none()) {
            let name = &device.info().name;
            let message = format!("{name} has no kernels for {}", unsupported(what));
            return Err(Failure::new(FailureKind::Invalid, message));
        }
        if share.is_some() && !rank.is_alone() {
            let message = "a plan that holds experts apart may have no tensor group";
            return Err(Failure::new(FailureKind::Invalid, message));
        }
        let limit = spec.max_ranks();
        if rank.count() > limit.ranks {
            let message = format!("the model allows {} ranks: {}", limit.ranks, limit.reason);
            return Err(Failure::new(FailureKind::Invalid, message));
        }
        let Some(footprint) = profile.footprint.of_rank(rank) else {
            let message = format!("{} cannot be a rank of a tensor group", device.info().name);
            return Err(Failure::new(FailureKind::Invalid, message));
        };

        let expert_cache_bytes = share.map(|share| share.cache_bytes);
        let mut resident_bytes =
            footprint.stage_bytes(layers.clone(), plan.mtp, expert_cache_bytes);
        // The gateway holds the header and the tokenizer once, and the CPU's first shard pays for them.
        if assignment.device.number == 0 && is_first_on_device {
            resident_bytes = resident_bytes.saturating_add(tokenizer_bytes(&header, &spec));
        }
        let kv_bytes = spec
            .shard(rank)
            .stage_states(layers.clone(), kv_type, plan.mtp)
            .map(|(_, state)| cache_layout.bytes(state.size()))
            .fold(0, u64::saturating_add);
        let extents = match share {
            Some(share) => spec.shard_extents(&header, layers.clone(), Some(&share.experts)),
            None => spec.rank_extents(&header, layers.clone(), rank),
        };
        Ok(Self {
            resident_bytes,
            kv_bytes,
            host_bytes: footprint.host_bytes,
            kv_type,
            expert_count: spec.expert_counts().sum(),
            extents,
            header,
        })
    }

    /// Returns all that the shard takes of its device's memory.
    pub fn device_bytes(&self) -> u64 {
        self.resident_bytes.saturating_add(self.kv_bytes)
    }
}

/// Says whether `next` takes over the KV that steps of `kv_epoch` wrote.
pub(super) fn inherits_kv(next: &Assignment, kv_epoch: Option<Epoch>) -> bool {
    let source_epoch = next.kv_migration.as_ref().and_then(|migration| migration.epoch);
    next.stage.is_some()
        && !next.plan.is_fetch_only
        && kv_epoch.is_some()
        && source_epoch == kv_epoch
}

/// Says whether a download that was started for `current` is still of use to `latest`. A node that
/// reads the whole source needs all of it whatever the cut, so such a download outlives a new plan.
pub(super) fn continues_download(current: &Assignment, latest: &Assignment) -> bool {
    let reads_source = |assignment: &Assignment| {
        assignment.plan.model_revision().readers.contains(&assignment.device.node)
    };
    let is_same_source =
        current.plan.model_revision().source == latest.plan.model_revision().source;
    latest.epoch == current.epoch
        || (reads_source(current) && reads_source(latest) && is_same_source)
}

pub(super) fn model_changed(plan: &Plan) -> Failure {
    let source = plan.model_revision().source.clone().unwrap_or_default();
    let message = format!("the model at {source} has changed since it was planned; load it again");
    Failure::new(FailureKind::Invalid, message)
}

#[cfg(test)]
mod tests {
    use covey_proto::{
        DeviceId, NodeId,
        peer::{KvMigration, ModelRevision},
    };

    use super::*;
    use crate::parse_source;

    fn me() -> NodeId {
        NodeId::from_key([1; 32])
    }

    fn epoch(counter: u64) -> Epoch {
        Epoch { term: 1, coordinator: Some(me()), counter }
    }

    fn assignment(counter: u64) -> Assignment {
        Assignment {
            epoch: epoch(counter),
            plan: Plan::default(),
            kv_migration: None,
            device: DeviceId::cpu(me()),
            stage: Some(0),
            layers: 0..1,
            rank: Default::default(),
            max_step_rows: 1,
            concurrent_steps: 1,
        }
    }

    #[test]
    fn only_a_stage_that_migrates_from_the_held_epoch_inherits_its_kv() {
        let kv_migration = Some(KvMigration { epoch: Some(epoch(1)), ..KvMigration::default() });
        let next = Assignment { kv_migration, ..assignment(2) };
        assert!(inherits_kv(&next, Some(epoch(1))));
        assert!(!inherits_kv(&next, Some(epoch(0))));
        assert!(!inherits_kv(&assignment(2), Some(epoch(1))));
        assert!(!inherits_kv(&assignment(2), None));
        assert!(!inherits_kv(&Assignment { stage: None, ..next }, Some(epoch(1))));
    }

    #[test]
    fn a_download_outlives_a_new_plan_only_on_a_reader_of_the_same_source() {
        let reading = |counter, source: &str, readers: &[NodeId]| {
            let mut assignment = assignment(counter);
            assignment.plan.model_revision = Some(ModelRevision {
                source: Some(parse_source(source, None).unwrap()),
                readers: readers.to_vec(),
                ..ModelRevision::default()
            });
            assignment
        };
        let current = reading(1, "org/model", &[me()]);
        assert!(continues_download(&current, &reading(2, "org/model", &[me()])));
        assert!(!continues_download(&current, &reading(2, "org/other", &[me()])));
        assert!(!continues_download(&current, &reading(2, "org/model", &[])));
        let from_peers = reading(1, "org/model", &[]);
        assert!(continues_download(&from_peers, &from_peers));
        assert!(!continues_download(&from_peers, &reading(2, "org/model", &[me()])));
    }
}
