//! Proposes the tensor groups that are worth a search, each as a scope that has them as devices.
//!
//! There are too many sets of nodes to try them all. A lone group is made of the fastest few or the
//! largest few nodes of an island, and a pipeline of groups divides each island evenly.

use std::collections::BTreeSet;

use covey_model::RankLimit;

use super::{
    kv_pool::PoolRange,
    scope::{Member, Scope},
};
use crate::{
    cluster::{DeviceId, NodeId},
    groups::{self, Demand, Participant, TensorGroup},
    problem::{Problem, Stage},
    request::{Drafter, Goal},
};

/// Lone groups of every size up to this are tried, and beyond it those of a multiple of half of it.
const EVERY_SIZE_UP_TO: usize = 8;

/// For each size of KV pool, this many of the most promising lone groups that fit get a search.
const LONE_GROUPS: usize = 3;

/// No more ways to divide the nodes into a pipeline of groups get a search than this.
const MAX_PIPELINES: usize = 4;

/// A stage that is to take all that it can gets shares that fill this part of its ranks' room. The
/// rest is for what every rank repeats, and for the rounding of the cuts.
const FILLED_ROOM: f64 = 0.9;

/// Proposes groups of the devices of a scope that has none.
pub struct Grouping<'a, 'b> {
    scope: &'b Scope<'a>,
    /// The devices that can be ranks, the fastest first.
    participants: Vec<Participant<'a>>,
    /// What a lone group should have room for: the largest pool, the needed one and the least.
    pools: Vec<Problem>,
    needed: Problem,
}

impl<'a, 'b> Grouping<'a, 'b> {
    /// Returns nothing unless at least two devices can be ranks.
    pub fn new(scope: &'b Scope<'a>, range: &PoolRange) -> Option<Self> {
        let all = scope.members.iter().flat_map(Member::participants);
        let mut participants: Vec<_> = all.filter(Participant::can_be_rank).collect();
        if participants.len() < 2 {
            return None;
        }
        participants.sort_by(|a, b| a.chat_us().total_cmp(&b.chat_us()));
        let request = scope.request;
        let wants_head =
            request.constraints.drafter == Drafter::MtpHead && request.model.mtp_states.is_some();
        let needed_pages = range.needed.clamp(range.min, range.max);
        let mut pools = vec![
            (range.max, wants_head),
            (needed_pages, wants_head),
            (needed_pages, false),
            (range.min, false),
        ];
        pools.dedup();
        let problem = |(pages, has_head)| scope.with_mtp_head(has_head).problem(pages);
        let pools = pools.into_iter().map(problem).collect();
        Some(Self { scope, participants, pools, needed: scope.problem(needed_pages) })
    }

    /// Returns the limit that the model's shapes set, if that leaves out some of the devices.
    pub fn binding_limit(&self) -> Option<RankLimit> {
        groups::rank_limit(&self.participants).filter(|limit| limit.ranks < self.participants.len())
    }

    /// Returns the most ranks that a group can have.
    pub fn max_ranks(&self) -> usize {
        self.binding_limit().map_or(self.participants.len(), |limit| limit.ranks)
    }

    /// Proposes lone groups of exactly `count` ranks, whatever their links.
    pub fn of_size(&self, count: usize) -> Vec<Scope<'a>> {
        let sets = orders(&self.participants).map(|order| self.in_rank_order(&order[..count]));
        let is_wanted = |scope: &Scope| matches!(&scope.members[..], [only] if only.participants().len() == count);
        let previous = self.previous().filter(is_wanted);
        previous.into_iter().chain(self.fitting(&sets)).collect()
    }

    /// Returns the lone group that holds the most, whether or not that is enough.
    pub fn roomiest(&self) -> Option<Scope<'a>> {
        let [_, roomiest] = orders(&self.participants);
        let set = self.in_rank_order(&roomiest[..self.max_ranks()]);
        self.lone(&set, &groups::shares_by_memory(&set))
    }

    /// Proposes the most promising lone groups whose links are good.
    pub fn lone_groups(&self) -> Vec<Scope<'a>> {
        let cluster = &self.scope.request.cluster;
        let mut seen = BTreeSet::new();
        let mut costed = Vec::new();
        for order in self.partitions().iter().flatten().flat_map(|island| orders(island)) {
            let max = order.len().min(self.max_ranks());
            let is_tried = |&count: &usize| {
                count <= EVERY_SIZE_UP_TO || count % (EVERY_SIZE_UP_TO / 2) == 0 || count == max
            };
            for count in (2..=max).filter(is_tried) {
                let set = self.in_rank_order(&order[..count]);
                if seen.insert(ids(&set))
                    && let Some(scope) = self.lone(&set, &groups::shares_by_speed(cluster, &set))
                {
                    let problem = scope.problem_with(|_| 0);
                    let whole = [Stage { device: 0, layers: problem.all_layers() }];
                    costed.push((problem.cost(&whole).time_us, set));
                }
            }
        }
        costed.sort_by(|(a_us, _), (b_us, _)| a_us.total_cmp(b_us));
        self.fitting(&costed.into_iter().map(|(_, set)| set).collect::<Vec<_>>())
    }

    /// Proposes groups as the stages of a pipeline, beside the devices that are in none.
    pub fn pipelines(&self) -> Vec<Scope<'a>> {
        let partitions = self.partitions();
        let sizes: &[fn(usize) -> usize] = match self.scope.request.constraints.goal {
            Goal::Latency => &[|island| island, |island| island.div_ceil(2)],
            Goal::Throughput => &[|island| island, |island| island.div_ceil(2), |_| 4, |_| 2],
        };
        let mut seen = BTreeSet::new();
        let mut scopes = Vec::new();
        for size in sizes {
            for islands in &partitions {
                let divide = |island: &Vec<Participant<'a>>| {
                    let size = size(island.len()).min(self.max_ranks()).max(1);
                    let size = island.len().div_ceil(island.len().div_ceil(size));
                    island.chunks(size).map(|set| self.in_rank_order(set)).collect::<Vec<_>>()
                };
                let sets: Vec<_> =
                    islands.iter().flat_map(divide).filter(|set| set.len() > 1).collect();
                let is_lone = matches!(&sets[..], [set] if set.len() == self.scope.nodes().count());
                if !sets.is_empty()
                    && !is_lone
                    && scopes.len() < MAX_PIPELINES
                    && seen.insert(sets.iter().map(|set| ids(set)).collect::<Vec<_>>())
                {
                    let groups = sets.iter().filter_map(|set| self.stage_group(set)).collect();
                    scopes.push(self.scope.with_groups(groups, |_| true));
                }
            }
        }
        scopes
    }

    /// Returns the devices of the previous plan in its groups, if it had any and all are still there.
    pub fn previous(&self) -> Option<Scope<'a>> {
        let request = self.scope.request;
        let mut groups: Vec<TensorGroup> = Vec::new();
        for stage in request.previous.iter().filter(|stage| stage.ranks.len() > 1) {
            let mut set: Vec<Participant> = Vec::new();
            for rank in &stage.ranks {
                // The plan may come from a peer's heartbeat, and so may name a node twice.
                let is_repeated = set.iter().any(|own| own.id == rank.device)
                    || groups.iter().any(|group| group.has_node(rank.device.node));
                set.push(
                    *self.participants.iter().find(|own| own.id == rank.device && !is_repeated)?,
                );
            }
            let shares: Vec<_> = stage.ranks.iter().map(|rank| rank.share).collect();
            let group = TensorGroup::new(&request.cluster, &set, &shares);
            groups.push(group.filter(|_| set.len() <= self.max_ranks())?);
        }
        let was_used = |node: NodeId| request.previous.iter().any(|stage| stage.uses(node));
        (!groups.is_empty()).then(|| self.scope.with_groups(groups, |own| was_used(own.id.node)))
    }

    /// Returns the islands. A node with a forced device keeps its layers for that device.
    fn partitions(&self) -> Vec<Vec<Vec<Participant<'a>>>> {
        let request = self.scope.request;
        let mut free = self.participants.clone();
        free.retain(|own| !own.node.devices.iter().any(|device| device.is_forced));
        groups::partitions(&request.cluster, &free, request.model.activation_bytes)
    }

    /// Returns lone groups of the first few of some sets that have room, for each size of pool.
    fn fitting(&self, sets: &[Vec<Participant<'a>>]) -> Vec<Scope<'a>> {
        let cluster = &self.scope.request.cluster;
        let mut seen = BTreeSet::new();
        let mut scopes = Vec::new();
        for problem in &self.pools {
            let demand = Demand { problem, layers: problem.all_layers(), part: 1.0 };
            let fitted = sets
                .iter()
                .filter_map(|set| Some((set, groups::fitting_shares(cluster, set, &demand)?)));
            for (set, shares) in fitted.take(LONE_GROUPS) {
                if seen.insert((ids(set), shares.clone())) {
                    scopes.extend(self.lone(set, &shares));
                }
            }
        }
        scopes
    }

    fn lone(&self, set: &[Participant<'a>], shares: &[u32]) -> Option<Scope<'a>> {
        let group = TensorGroup::new(&self.scope.request.cluster, set, shares)?;
        Some(self.scope.with_groups(vec![group], |_| false))
    }

    /// Returns a group for a stage whose layers are not known yet. A lone stream wants few stages, so
    /// the group should be able to fill its memory. For throughput it needs room only for its part.
    fn stage_group(&self, set: &[Participant<'a>]) -> Option<TensorGroup<'a>> {
        let request = self.scope.request;
        let room_of = |set: &[Participant]| set.iter().map(Participant::room_bytes).sum::<f64>();
        let whole = Demand { problem: &self.needed, layers: self.needed.all_layers(), part: 1.0 };
        let part = match request.constraints.goal {
            Goal::Latency => FILLED_ROOM * room_of(set) / whole.min_bytes(&set[0]).max(1.0),
            Goal::Throughput => room_of(set) / room_of(&self.participants).max(1.0),
        };
        let shares =
            groups::fitting_shares(&request.cluster, set, &Demand { part: part.min(1.0), ..whole });
        let shares = shares.unwrap_or_else(|| groups::shares_by_memory(set));
        TensorGroup::new(&request.cluster, set, &shares)
    }

    /// The first rank talks to the scheduler, so the scheduler's node goes first. The order of the rest
    /// does not depend on measurements, so that their noise moves no rows.
    fn in_rank_order(&self, set: &[Participant<'a>]) -> Vec<Participant<'a>> {
        let scheduler = self.scope.request.cluster.scheduler;
        let mut ordered = set.to_vec();
        ordered.sort_by_key(|own| (own.id.node != scheduler, own.id));
        ordered
    }
}

/// Returns some devices, which are the fastest first, in that order and with the largest first.
fn orders<'a>(fastest: &[Participant<'a>]) -> [Vec<Participant<'a>>; 2] {
    let mut roomiest = fastest.to_vec();
    roomiest.sort_by(|a, b| b.room_bytes().total_cmp(&a.room_bytes()));
    [fastest.to_vec(), roomiest]
}

fn ids(set: &[Participant]) -> Vec<DeviceId> {
    set.iter().map(|own| own.id).collect()
}
