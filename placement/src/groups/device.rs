//! A tensor group as one virtual device.

use std::{ops::Range, rc::Rc};

use covey_device::{Footprint, LayerFootprint, LayerSplit, Split};
use covey_model::{Rank, Shares};

use super::{participant::Participant, timing::GroupTimes};
use crate::{
    cluster::{Cluster, Device, LayerSupport, NodeId, StageRank},
    problem::RankMemory,
};

/// A rank's part of a cache of this size gives its share of any cache closely enough.
const NOMINAL_STATE_BYTES: u64 = 1 << 40;

/// Some devices that run a stage together, in fixed shares.
pub struct TensorGroup<'a> {
    /// The ranks, in order.
    pub participants: Vec<Participant<'a>>,
    shares: Shares,
    /// The group's times, the sums of its ranks' sizes, and what they all support.
    pub device: Device,
    pub memory: Rc<[RankMemory]>,
    /// What the ranks would first have to fetch of each layer, together.
    pub missing_bytes: Vec<u64>,
    /// The time that one token spends in each layer's gathers, and then in the head's.
    gather_us: Vec<f64>,
}

impl<'a> TensorGroup<'a> {
    /// Returns the group, unless a device cannot be a rank or the shares are not one for each.
    pub fn new(
        cluster: &Cluster,
        participants: &[Participant<'a>],
        shares: &[u32],
    ) -> Option<Self> {
        let shares = Shares::new(shares.to_vec()).ok()?;
        if shares.count() != participants.len() {
            return None;
        }
        let memory: Rc<[RankMemory]> = rank_memory(participants, &shares)?.into();
        let times = GroupTimes::new(cluster, participants, &shares)?;
        let devices = || participants.iter().map(|own| own.device);
        let support = |layer: usize| {
            let is_whole = devices().all(|own| own.layer_support[layer] == LayerSupport::Whole);
            if is_whole { LayerSupport::Whole } else { LayerSupport::None }
        };
        let mut packed_kv_types = participants[0].device.packed_kv_types.clone();
        packed_kv_types
            .retain(|kv_type| devices().all(|own| own.packed_kv_types.contains(kv_type)));
        let layer_count = times.layers.len();
        let device = Device {
            number: participants[0].id.number,
            free_bytes: devices().map(|own| own.free_bytes).fold(0, u64::saturating_add),
            footprint: summed_footprint(&memory, layer_count),
            layer_support: (0..layer_count).map(support).collect(),
            layer_times: times.layers,
            head_us: times.head_us,
            supports_mtp: devices().all(|own| own.supports_mtp),
            packed_kv_types,
            is_forced: devices().all(|own| own.is_forced),
            can_migrate_kv: devices().all(|own| own.can_migrate_kv),
            ..Device::default()
        };
        let mut group = Self {
            participants: participants.to_vec(),
            shares,
            device,
            memory,
            missing_bytes: Vec::new(),
            gather_us: times.gather_us,
        };
        group.missing_bytes = (0..layer_count).map(|layer| group.missing_of(layer)).collect();
        Some(group)
    }

    pub fn ranks(&self) -> Vec<StageRank> {
        let each = self.participants.iter().zip(self.shares.weights());
        each.map(|(own, &share)| StageRank { device: own.id, share }).collect()
    }

    pub fn has_node(&self, node: NodeId) -> bool {
        self.participants.iter().any(|own| own.id.node == node)
    }

    /// Returns the part of a layer's rows that a rank holds, from 0 to 1.
    pub fn layer_share(&self, rank: usize, layer: usize) -> f64 {
        self.share_of(rank, |split| &split.layers[layer])
    }

    /// Returns the part of the head's rows that a rank holds, from 0 to 1.
    pub fn head_share(&self, rank: usize) -> f64 {
        self.share_of(rank, |split| &split.head)
    }

    /// What every rank holds is left out, since much of it is buffers and padding that no file has.
    fn share_of(&self, rank: usize, part: impl Fn(&Split) -> &LayerSplit) -> f64 {
        let split = self.participants[rank].device.footprint.split.as_ref();
        split.map(part).zip(self.shares.rank(rank)).map_or(1.0, |(part, rank)| {
            let cut_bytes = |rank: &Rank| part.bytes(rank) - part.replicated_bytes;
            ratio(cut_bytes(&rank), cut_bytes(&Rank::default()))
        })
    }

    /// Returns the time that one token spends in the gathers of some layers, and in those of the head
    /// if they are the last.
    pub fn gather_us(&self, layers: Range<usize>) -> f64 {
        let is_last = layers.end + 1 == self.gather_us.len();
        self.gather_us[layers.start..layers.end + usize::from(is_last)].iter().sum()
    }

    /// A node reports only how much of a layer it has, so this takes it to have the rows that it needs
    /// first.
    fn missing_of(&self, layer: usize) -> u64 {
        let missing = |(rank, own): (usize, &Participant)| {
            let pieces = own.node.disk.layers.get(layer)?;
            let needed_bytes = (pieces.bytes as f64 * self.layer_share(rank, layer)) as u64;
            Some(needed_bytes.saturating_sub(pieces.bytes.saturating_sub(pieces.missing_bytes)))
        };
        self.participants.iter().enumerate().filter_map(missing).fold(0, u64::saturating_add)
    }
}

/// Sizes each rank's share of the model, as its loader will.
pub fn rank_memory(participants: &[Participant], shares: &Shares) -> Option<Vec<RankMemory>> {
    let memory = |(own, rank): (&Participant, Rank)| {
        let split = own.device.footprint.split.as_ref()?;
        let kv_share = |layer: &LayerSplit| {
            ratio(layer.state_bytes(&rank, NOMINAL_STATE_BYTES), NOMINAL_STATE_BYTES)
        };
        let mut kv_shares: Vec<_> = split.layers.iter().map(kv_share).collect();
        // The MTP head's cache is counted with the last layer's.
        if own.device.supports_mtp
            && let Some(last) = kv_shares.last_mut()
        {
            *last = last.max(kv_share(&split.mtp));
        }
        Some(RankMemory {
            free_bytes: own.device.free_bytes,
            reserved_bytes: own.node.reserved_bytes,
            footprint: own.device.footprint.of_rank(&rank)?,
            kv_shares,
        })
    };
    participants.iter().zip(shares.ranks()).map(memory).collect()
}

fn summed_footprint(ranks: &[RankMemory], layer_count: usize) -> Footprint {
    let sum = |bytes: &dyn Fn(&Footprint) -> u64| {
        ranks.iter().map(|rank| bytes(&rank.footprint)).fold(0, u64::saturating_add)
    };
    let layer = |layer: usize| LayerFootprint {
        trunk_bytes: sum(&|own| own.layers[layer].total_bytes()),
        ..LayerFootprint::default()
    };
    Footprint {
        layers: (0..layer_count).map(layer).collect(),
        head_bytes: sum(&|own| own.head_bytes),
        mtp_bytes: sum(&|own| own.mtp_bytes),
        scratch_bytes: sum(&|own| own.scratch_bytes),
        host_bytes: sum(&|own| own.host_bytes),
        ..Footprint::default()
    }
}

fn ratio(part_bytes: u64, whole_bytes: u64) -> f64 {
    (part_bytes as f64 / whole_bytes.max(1) as f64).min(1.0)
}
