//! The spare copies that let a model outlive any one node.

use std::{collections::BTreeMap, ops::Range};

use bytesize::ByteSize;
use covey_placement::{pack, place};
use covey_proto::{NodeId, PAGE_TOKENS, peer::Plan};

use super::{
    cluster::Cluster,
    pool::Pool,
    supply::{Supply, whole},
};

/// What it takes for a plan to be protected.
#[derive(Default)]
pub(super) struct Protection {
    /// Whether it is, once the spare copies are there.
    pub is_possible: bool,
    /// The stages that each node would run after some loss, where only the lost node has weights.
    pub spares: BTreeMap<NodeId, Vec<Range<usize>>>,
    /// What those add to each node's disk.
    pub spare_bytes: BTreeMap<NodeId, u64>,
    pub notes: Vec<String>,
}

pub(super) fn protect(cluster: &Cluster, pool: &Pool, supply: &Supply, plan: &Plan) -> Protection {
    let nodes = plan.nodes();
    let mut protection = Protection { is_possible: true, ..Protection::default() };
    for (index, lost) in cluster.members.iter().enumerate().filter(|(_, it)| nodes.contains(&it.id))
    {
        let Some(rest) =
            cluster.without(index).filter(|it| pack(&it.least_problem(pool.floor)).is_ok())
        else {
            protection.is_possible = false;
            continue;
        };
        if pack(&rest.least_problem(plan.capacity().div_ceil(PAGE_TOKENS))).is_err() {
            protection.notes.push(format!(
                "without {}, the others would have memory only for requests shorter than the context",
                lost.name
            ));
        }
        let needs_spares = !supply.outlives(lost.id);
        match targets(rest, pool, supply) {
            Some(_) if needs_spares && cluster.input.options.no_protect => {
                protection.is_possible = false
            }
            Some(targets) => {
                for (node, layers) in targets.into_iter().filter(|_| needs_spares) {
                    protection.spares.entry(node).or_default().push(layers);
                }
            }
            None => {
                protection.is_possible = false;
                protection.notes.push(format!("the model is not protected: without {}, the others' disks could not hold it; raise their --disk", lost.name));
            }
        }
    }
    for node in &cluster.members {
        let Some(stages) = protection.spares.get(&node.id) else { continue };
        let part = supply.part(node.id);
        let count = node.costs.layers.len();
        let spares = stages.iter().flat_map(|layers| whole(layers.clone(), count));
        let [all_bytes, _] = node.weigh(&part.clone().into_iter().chain(spares).collect());
        if all_bytes <= node.room_bytes() {
            protection.spare_bytes.insert(node.id, all_bytes.saturating_sub(node.weigh(&part)[0]));
        } else {
            protection.spares.remove(&node.id);
            protection.is_possible = false;
            protection.notes.push(format!(
                "the model is not protected: with spare copies {} would take {} of disk, and it \
                 has room for {}; raise its --disk",
                node.name,
                ByteSize(all_bytes),
                ByteSize(node.room_bytes()),
            ));
        }
    }
    protection
}

/// The stages of a plan on these nodes, leaving out each whose disk could not take its own.
fn targets(mut rest: Cluster, pool: &Pool, supply: &Supply) -> Option<Vec<(NodeId, Range<usize>)>> {
    if rest.members.iter().all(|node| supply.reads(node.id)) {
        return Some(Vec::new());
    }
    loop {
        let problems = [rest.problem(pool.floor), rest.least_problem(pool.floor)];
        let stages = problems.iter().find_map(|it| place(it).ok())?.stages;
        let cramped = stages.iter().find(|stage| {
            let node = rest.host(stage.node);
            let [bytes, _] = node.weigh(&whole(stage.layers.clone(), node.costs.layers.len()));
            !supply.reads(node.id) && bytes > node.room_bytes()
        });
        match cramped {
            Some(stage) => rest = rest.without(problems[0].host(stage.node))?,
            None => {
                return Some(
                    stages.into_iter().map(|it| (rest.host(it.node).id, it.layers)).collect(),
                );
            }
        }
    }
}
