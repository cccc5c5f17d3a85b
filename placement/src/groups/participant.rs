//! The devices that may be ranks, and what keeps the planner from putting two of them in one group.

use std::collections::BTreeSet;

use covey_model::RankLimit;

use crate::{
    cluster::{Cluster, Device, DeviceId, Machine, Node},
    cost::{CHAT_TURN, MAX_INTERRUPTED_SHARE},
    plan::NoRank,
};

/// A real device that runs a stage, alone or as a rank.
#[derive(Clone, Copy)]
pub struct Participant<'a> {
    pub id: DeviceId,
    pub node: &'a Node,
    pub device: &'a Device,
}

impl<'a> Participant<'a> {
    /// Says whether the device can be a rank. Ranks are host devices, and so are on distinct nodes.
    pub fn can_be_rank(&self) -> bool {
        self.device.footprint.split.is_some() && self.node.host_device() == Some(self.id)
    }

    /// Returns the time that the device would take for a turn of a chat, if it held the whole model.
    pub fn chat_us(&self) -> f64 {
        let layers = &self.device.layer_times;
        let decode_us = layers.iter().map(|time| time.decode_us).sum::<f64>() + self.device.head_us;
        let prefill_us: f64 = layers.iter().map(|time| time.prefill_us).sum();
        (f64::from(CHAT_TURN.output) * decode_us + f64::from(CHAT_TURN.prompt) * prefill_us)
            .max(1.0)
    }

    /// Returns roughly what the device has for weights and cache.
    pub fn room_bytes(&self) -> f64 {
        let fixed_bytes =
            self.node.reserved_bytes.saturating_add(self.device.footprint.scratch_bytes);
        self.device.free_bytes.saturating_sub(fixed_bytes) as f64
    }

    /// Lists those of `others` that are other nodes on the same computer.
    pub fn neighbours<'b>(
        &self,
        others: &'b [Participant<'a>],
    ) -> impl Iterator<Item = &'b Participant<'a>> + use<'a, 'b> {
        let machine_of =
            |participant: &Participant| participant.node.machine.as_ref().map(|own| own.id);
        let machine = machine_of(self);
        let node = self.id.node;
        others.iter().filter(move |other| {
            machine.is_some() && machine_of(other) == machine && other.id.node != node
        })
    }

    /// Returns how many threads it and its neighbours among `others` have, and on how many cores.
    pub fn crowd(&self, others: &[Participant<'a>]) -> Crowd {
        let nodes = self.neighbours(others).map(|other| other.node).chain([self.node]);
        let machines: Vec<&Machine> = nodes.filter_map(|node| node.machine.as_ref()).collect();
        let threads = machines.iter().map(|machine| f64::from(machine.threads)).sum::<f64>();
        let own_threads = self.node.machine.as_ref().map_or(1.0, |own| own.threads.into());
        let cores = match machines[..] {
            // A node's own threads were already sharing its cores when it was measured.
            [] | [_] => own_threads,
            _ => {
                let cores = machines.iter().flat_map(|machine| &machine.cores);
                cores.collect::<BTreeSet<_>>().len().max(1) as f64
            }
        };
        Crowd { own_threads, threads: threads.max(own_threads), cores }
    }
}

/// The ranks of one group that run on one computer.
pub struct Crowd {
    /// The threads of the rank in question.
    pub own_threads: f64,
    /// The threads of them all.
    pub threads: f64,
    pub cores: f64,
}

/// Returns the most ranks that the model's shapes allow on these devices, if any can be a rank.
pub fn rank_limit(participants: &[Participant]) -> Option<RankLimit> {
    let splits = participants.iter().filter_map(|own| own.device.footprint.split.as_ref());
    splits.map(|split| split.limit).min_by_key(|limit| limit.ranks)
}

/// Returns why the planner would not add a device to a group, whatever its times promise. Each of
/// these makes some gathers wait far longer than most, which a median does not show.
pub fn obstacle<'a>(
    cluster: &Cluster,
    new: &Participant<'a>,
    group: &[Participant<'a>],
) -> Option<NoRank> {
    let share = new.device.interrupted_share;
    if share > MAX_INTERRUPTED_SHARE {
        return Some(NoRank::Interrupted { share });
    }
    for other in group.iter().map(|other| other.id.node) {
        let link = cluster.measurement(new.id.node, other);
        if link.is_wireless {
            return Some(NoRank::Wireless(other));
        }
        if link.bytes_per_second.is_none() || link.round_trip_us.is_none() {
            return Some(NoRank::Unmeasured(other));
        }
    }
    let crowd = new.crowd(group);
    let rival = new.neighbours(group).next().filter(|_| crowd.threads > crowd.cores);
    rival.map(|rival| NoRank::SharedCores(rival.id.node))
}
