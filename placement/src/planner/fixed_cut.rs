//! Turns a user's cut into stages.

use std::ops::Range;

use super::scope::Scope;
use crate::{
    cluster::DeviceId,
    problem::{Problem, Stage},
    refusal::CutError,
    request::{CutEntry, CutTarget},
};

/// Returns the stages of a cut. Whether they fit is not checked here, but a node's layers are divided
/// between its devices as suits a KV pool of `pages`.
pub fn stages(scope: &Scope, entries: &[CutEntry], pages: u32) -> Result<Vec<Stage>, CutError> {
    let problem = scope.min_problem(pages);
    let total: u64 = entries.iter().map(|entry| u64::from(entry.layers)).sum();
    if total != problem.layer_count() as u64 {
        return Err(CutError::WrongTotal { layers: total });
    }
    let mut stages: Vec<Stage> = Vec::new();
    for (entry, &CutEntry { target, layers: count }) in entries.iter().enumerate() {
        let device = find(scope, target, entry)?;
        let is_taken = |stage: &Stage| match target {
            CutTarget::Node(_) => problem.host(stage.device) == device,
            CutTarget::Device(_) => stage.device == device,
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
            CutTarget::Device(_) => stages.push(Stage { device, layers }),
        }
    }
    Ok(stages)
}

/// Returns the device that an entry names. A node is named by its host device.
fn find(scope: &Scope, target: CutTarget, entry: usize) -> Result<usize, CutError> {
    let (CutTarget::Node(node) | CutTarget::Device(DeviceId { node, .. })) = target;
    let mut nodes = scope.request.cluster.nodes.iter();
    let host = nodes.find(|known| known.id == node).and_then(|known| known.host_device());
    let device = match target {
        CutTarget::Node(_) => host,
        CutTarget::Device(device) => Some(device),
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
