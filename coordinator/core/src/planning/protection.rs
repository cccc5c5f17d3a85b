//! The spare copies that let a model outlive any one node.

use std::{collections::BTreeMap, ops::Range};

use bytesize::ByteSize;
use covey_placement::{pack, place};
use covey_proto::NodeId;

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

pub(super) fn protect(
    cluster: &Cluster,
    pool: &Pool,
    supply: &Supply,
    nodes: &[NodeId],
) -> Protection {
    let mut protection = Protection { is_possible: true, ..Protection::default() };
    for (index, lost) in cluster.members.iter().enumerate().filter(|(_, it)| nodes.contains(&it.id))
    {
        let rest = cluster.without(index).filter(|it| pack(&it.least_problem(pool.least)).is_ok());
        match rest {
            Some(_) if supply.outlives(lost.id) => {}
            Some(rest) if !cluster.input.options.no_protect => {
                let problems = [rest.problem(pool.least), rest.least_problem(pool.least)];
                for stage in problems
                    .iter()
                    .find_map(|it| place(it).ok())
                    .into_iter()
                    .flat_map(|it| it.stages)
                {
                    protection
                        .spares
                        .entry(rest.members[stage.node].id)
                        .or_default()
                        .push(stage.layers);
                }
            }
            _ => protection.is_possible = false,
        }
    }
    for node in &cluster.members {
        let Some(stages) = protection.spares.get(&node.id) else { continue };
        let (part, count) = (supply.part(node.id), node.costs.layers.len());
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
