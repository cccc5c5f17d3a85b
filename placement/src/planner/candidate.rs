//! A whole candidate: a layout on some devices, with the sources of its weights.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    arrangement::{self, Arrangement},
    kv_pool::PoolRange,
    scope::Scope,
    sizing::Layout,
};
use crate::{
    cluster::{DeviceId, Node, NodeId},
    cost::{self, Facts, MigrationTimes},
    plan::Note,
    refusal::{Exclusion, Exclusions, Refusal},
    request::{CutEntry, Request, Split},
    weights::{Part, Section, Supply, SupplyError, whole_stage},
};

/// A plan that would work, before it has been explained and protected.
pub struct Candidate<'a> {
    pub scope: Scope<'a>,
    pub range: PoolRange,
    pub layout: Layout,
    pub supply: Supply<'a>,
    pub origin: Origin,
    /// Whether its stages must give every member of their expert groups some work.
    pub forces_experts: bool,
    pub notes: Vec<Note>,
}

/// Where a candidate's stages come from.
#[derive(Clone, Copy)]
pub enum Origin {
    Search,
    UsersCut,
    /// They can take over the KV of the running plan.
    Migration(MigrationTimes),
}

impl<'a> Candidate<'a> {
    /// Returns the cheapest candidate that uses no `excluded` device, and that follows `cut` if there
    /// is one. Room on disk is a constraint: a node that lacks it for its part is excluded too.
    pub fn search(
        request: &'a Request,
        range: PoolRange,
        mut excluded: Exclusions,
        cut: Option<&[CutEntry]>,
    ) -> Result<Self, Refusal> {
        loop {
            let scope = Scope::new(request, excluded.clone())?;
            let Arrangement { scope, layout, notes } = arrangement::best(&scope, &range, cut)?;
            match supply(&scope, &layout) {
                Ok(supply) => {
                    let origin = if cut.is_some() { Origin::UsersCut } else { Origin::Search };
                    let forces_experts = request.constraints.split == Split::Experts;
                    return Ok(Self {
                        scope,
                        range,
                        layout,
                        supply,
                        origin,
                        forces_experts,
                        notes,
                    });
                }
                Err(SupplyError::NoSource(error)) => return Err(Refusal::Weights(error)),
                // Only a node with work has a part, so each round excludes one more member.
                Err(SupplyError::NoRoom { node, needed_bytes, room_bytes }) => {
                    let reason = Exclusion::NoDiskRoom { needed_bytes, room_bytes };
                    excluded.extend(exclude(request, reason, |known| known.id == node));
                }
            }
        }
    }

    /// Returns the devices that get work: the stages' and the expert workers.
    pub fn devices(&self) -> BTreeSet<usize> {
        let shares = self.layout.experts.iter().flat_map(|experts| &experts.shares);
        let workers = shares.map(|share| share.device);
        self.layout.stages.iter().map(|stage| stage.device).chain(workers).collect()
    }

    /// Returns the real devices that get work, which include every rank.
    pub fn device_ids(&self) -> BTreeSet<DeviceId> {
        let ranks =
            self.devices().into_iter().flat_map(|device| self.scope.members[device].ranks());
        ranks.map(|rank| rank.device).collect()
    }

    /// Returns the nodes that get work.
    pub fn nodes(&self) -> BTreeSet<NodeId> {
        self.device_ids().into_iter().map(|device| device.node).collect()
    }

    pub fn download_bytes(&self) -> u64 {
        let transfers = self.supply.transfers();
        transfers.iter().map(|transfer| transfer.download_bytes).fold(0, u64::saturating_add)
    }

    /// Returns all that the cost function needs to know.
    pub fn facts(&self) -> Facts {
        let request = self.scope.request;
        let migration = match self.origin {
            Origin::Migration(times) => Some(times),
            Origin::Search | Origin::UsersCut => None,
        };
        // A migration leaves the running stages where they are, so it adds no risk on their nodes.
        let is_kept = |node: NodeId| {
            migration.is_some() && request.previous.iter().any(|stage| stage.uses(node))
        };
        let nodes = self.nodes();
        let mut flaky = request.cluster.nodes.iter().filter(|node| node.is_flaky);
        Facts {
            uses_flaky_node: flaky.any(|node| nodes.contains(&node.id) && !is_kept(node.id)),
            ignores_cut: request.constraints.cut.is_some()
                && !matches!(self.origin, Origin::UsersCut),
            download_bytes: self.download_bytes(),
            awaited: request.cluster.awaited,
            migration,
            ..self.layout.facts(&self.range)
        }
    }
}

/// Returns the first of the cheapest candidates among `first` and its `rivals`.
pub fn cheapest<'a>(
    first: Candidate<'a>,
    rivals: impl IntoIterator<Item = Candidate<'a>>,
) -> Candidate<'a> {
    let mut candidates: Vec<_> = [first].into_iter().chain(rivals).collect();
    let facts: Vec<_> = candidates.iter().map(Candidate::facts).collect();
    candidates.swap_remove(cost::cheapest(&facts))
}

/// Returns the exclusions that leave out some nodes for one reason.
pub fn exclude(
    request: &Request,
    reason: Exclusion,
    is_excluded: impl Fn(&Node) -> bool,
) -> Exclusions {
    let nodes = request.cluster.nodes.iter().filter(|node| is_excluded(node));
    nodes.filter_map(|node| Some((node.host_device()?, reason))).collect()
}

/// Chooses the sources of a layout's weights.
pub fn supply<'a>(scope: &Scope<'a>, layout: &Layout) -> Result<Supply<'a>, SupplyError> {
    let layer_count = layout.problem.layer_count();
    let node_of = |device: usize| scope.members[device].id.node;
    let mut parts = BTreeMap::<NodeId, Part>::new();
    for stage in &layout.stages {
        let member = &scope.members[stage.device];
        for (rank, participant) in member.participants().iter().enumerate() {
            let part = parts.entry(participant.id.node).or_default();
            for (section, whole) in whole_stage(stage.layers.clone(), layer_count) {
                let share = member.group.as_ref().map(|group| match section {
                    Section::Embedding => whole,
                    Section::Layer(layer) => group.layer_share(rank, layer),
                    Section::Head => group.head_share(rank),
                });
                part.insert(section, share.unwrap_or(whole));
            }
        }
    }
    let mut experts_by_host = BTreeMap::<usize, BTreeSet<u32>>::new();
    for share in layout.experts.iter().flat_map(|experts| &experts.shares) {
        experts_by_host
            .entry(layout.problem.host(share.device))
            .or_default()
            .extend(&share.experts);
    }
    // A node that holds experts apart needs its own experts of each layer, in place of them all.
    for (host, held) in experts_by_host {
        let part = parts.entry(node_of(host)).or_default();
        let mut numbers = 0..0;
        for (index, layer) in scope.members[host].device().footprint.layers.iter().enumerate() {
            if layer.experts == 0 {
                continue;
            }
            numbers = numbers.end..numbers.end + layer.experts as u32;
            let fraction = part.entry(Section::Layer(index)).or_default();
            let more =
                held.range(numbers.clone()).count() as f64 - *fraction * layer.experts as f64;
            *fraction += more * layer.expert_bytes as f64 / layer.total_bytes().max(1) as f64;
        }
    }
    Supply::new(&scope.request.cluster.nodes, layer_count, parts)
}
