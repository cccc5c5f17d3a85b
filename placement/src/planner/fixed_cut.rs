//! Turns a user's cut into stages.

use std::ops::Range;

use super::{kv_pool::PoolRange, scope::Scope};
use crate::{
    cluster::{DeviceId, NodeId},
    groups::{self, Demand, TensorGroup},
    problem::{Problem, Stage},
    refusal::CutError,
    request::{CutEntry, CutTarget, Split},
};

/// Returns the scopes in which a cut may be followed. A cut with tensor groups has one for each
/// choice of the shares that the user has left open.
pub fn scopes<'a>(
    scope: &Scope<'a>,
    entries: &[CutEntry],
    range: &PoolRange,
) -> Result<Vec<Scope<'a>>, CutError> {
    let request = scope.request;
    let problem = scope.problem(range.needed);
    check_total(&problem, entries)?;
    let mut fresh = Vec::new();
    let mut as_before = Vec::new();
    let mut end = 0;
    for (entry, CutEntry { target, layers }) in entries.iter().enumerate() {
        let layers = end..end + *layers as usize;
        end = layers.end;
        let CutTarget::Group { devices, shares } = target else { continue };
        if request.constraints.split == Split::Experts {
            return Err(CutError::GroupWithExperts);
        }
        let mut participants = Vec::new();
        for &device in devices {
            let member = &scope.members[find(scope, &CutTarget::Device(device), entry)?];
            let participant = member.participants()[0];
            if !participant.can_be_rank() {
                return Err(CutError::NoRank { device });
            }
            let named = entries.iter().flat_map(|entry| nodes_of(&entry.target));
            if named.filter(|&node| node == device.node).count() > 1 {
                return Err(CutError::Repeated { entry });
            }
            participants.push(participant);
        }
        let exceeded =
            groups::rank_limit(&participants).filter(|limit| limit.ranks < devices.len());
        if let Some(limit) = exceeded {
            return Err(CutError::TooManyRanks { entry, limit });
        }
        let demand = Demand { problem: &problem, layers, part: 1.0 };
        let chosen = shares.clone().unwrap_or_else(|| {
            groups::fitting_shares(&request.cluster, &participants, &demand)
                .unwrap_or_else(|| groups::shares_by_memory(&participants))
        });
        let mut held = request.previous.iter().map(|stage| &stage.ranks);
        let held = held.find(|ranks| ranks.iter().map(|rank| &rank.device).eq(devices));
        let held = held.filter(|_| shares.is_none());
        let kept =
            held.map_or(chosen.clone(), |ranks| ranks.iter().map(|rank| rank.share).collect());
        let group = |shares: &[u32]| TensorGroup::new(&request.cluster, &participants, shares);
        let unavailable = CutError::Unavailable { entry, exclusion: None };
        fresh.push(group(&chosen).ok_or(unavailable)?);
        as_before.push(group(&kept).or_else(|| group(&chosen)).ok_or(unavailable)?);
    }
    if fresh.is_empty() {
        return Ok(vec![scope.clone()]);
    }
    Ok([fresh, as_before].map(|groups| scope.with_groups(groups, |_| true)).into())
}

fn nodes_of(target: &CutTarget) -> Vec<NodeId> {
    match target {
        CutTarget::Node(node) | CutTarget::Device(DeviceId { node, .. }) => vec![*node],
        CutTarget::Group { devices, .. } => devices.iter().map(|device| device.node).collect(),
    }
}

fn check_total(problem: &Problem, entries: &[CutEntry]) -> Result<(), CutError> {
    let total: u64 = entries.iter().map(|entry| u64::from(entry.layers)).sum();
    if total != problem.layer_count() as u64 {
        return Err(CutError::WrongTotal { layers: total });
    }
    Ok(())
}

/// Returns the stages of a cut, in one of its [`scopes`]. Whether they fit is not checked here, but a
/// node's layers are divided between its devices as suits a KV pool of `pages`.
pub fn stages(scope: &Scope, entries: &[CutEntry], pages: u32) -> Result<Vec<Stage>, CutError> {
    let problem = scope.min_problem(pages);
    let mut stages: Vec<Stage> = Vec::new();
    for (entry, &CutEntry { ref target, layers: count }) in entries.iter().enumerate() {
        let device = find(scope, target, entry)?;
        let is_taken = |stage: &Stage| match target {
            CutTarget::Node(_) => problem.host(stage.device) == device,
            CutTarget::Device(_) | CutTarget::Group { .. } => stage.device == device,
        };
        if stages.iter().any(is_taken) {
            return Err(CutError::Repeated { entry });
        }
        if count == 0 {
            return Err(CutError::Empty { entry });
        }
        let start = stages.last().map_or(0, |stage| stage.layers.end);
        let layers = start..start + count as usize;
        if let Some(layer) = layers.clone().find(|&at| !problem.can_run(device, at..at + 1)) {
            return Err(CutError::Unsupported { entry, device: scope.members[device].id, layer });
        }
        match target {
            CutTarget::Node(_) => stages.extend(divide_within_node(&problem, device, layers)),
            CutTarget::Device(_) | CutTarget::Group { .. } => stages.push(Stage { device, layers }),
        }
    }
    Ok(stages)
}

/// Returns the member that an entry names. A node is named by its host device, and a group by its
/// first rank.
fn find(scope: &Scope, target: &CutTarget, entry: usize) -> Result<usize, CutError> {
    let node = nodes_of(target).first().copied();
    let mut nodes = scope.request.cluster.nodes.iter();
    let host = nodes.find(|known| Some(known.id) == node).and_then(|known| known.host_device());
    let device = match target {
        CutTarget::Node(_) | CutTarget::Group { .. } => host,
        CutTarget::Device(device) => Some(*device),
    };
    device.and_then(|device| scope.index_of(device)).ok_or_else(|| {
        let exclusion = device.into_iter().chain(host).find_map(|id| scope.excluded.get(&id));
        CutError::Unavailable { entry, exclusion: exclusion.copied() }
    })
}

/// Returns the cheapest way for a node to run some layers: on its host device, on one other device,
/// or cut between the two. If none fits, the host device gets them all.
fn divide_within_node(problem: &Problem, host: usize, layers: Range<usize>) -> Vec<Stage> {
    let Range { start, end } = layers;
    let on_host = vec![Stage { device: host, layers }];
    let mut ways = vec![on_host.clone()];
    for other in problem.all_devices().filter(|&on| on != host && problem.host(on) == host) {
        for [first, second] in [[other, host], [host, other]] {
            for cut in start + 1..=end {
                let mut way = vec![Stage { device: first, layers: start..cut }];
                if cut < end {
                    way.push(Stage { device: second, layers: cut..end });
                }
                ways.push(way);
            }
        }
    }
    let fitting = ways.into_iter().filter_map(|way| problem.check_memory(way).ok());
    let costed = fitting.map(|way| (problem.cost(&way), way));
    let best = costed.reduce(|best, next| if next.0 < best.0 { next } else { best });
    best.map_or(on_host, |(_, way)| way)
}
