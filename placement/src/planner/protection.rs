//! Plans the spare copies of weights that let a model outlive any one node.
//!
//! For each node of the plan, the model is placed on the others. If only the lost node would have
//! some weights, the others fetch the stages that they would then run.

use super::{
    candidate::Candidate,
    kv_pool::{pages_for, tokens_in},
    scope::Scope,
};
use crate::{
    cluster::{Node, Stage},
    pipeline::{pack, place},
    plan::{Note, WeightPlan},
    weights::whole_stage,
};

/// Returns how a candidate's nodes get their weights and their spare copies. Whatever stands in the
/// way of protection is added to `notes`.
pub fn weight_plan(candidate: &Candidate, notes: &mut Vec<Note>) -> WeightPlan {
    let Candidate { scope, range, layout, supply, .. } = candidate;
    // Any plan may follow a loss, so it is enough that the others could run some pipeline.
    let scope = &scope.ungrouped();
    let mut plan = WeightPlan {
        readers: supply.readers.clone(),
        transfers: supply.transfers(),
        spare_copies: Default::default(),
        is_protected: true,
    };
    let longest_sequence = range.context(layout.kv_pages).min(tokens_in(layout.kv_pages));
    let working = candidate.nodes();
    for lost in scope.nodes().filter(|node| working.contains(&node.id)) {
        let Some(rest) = scope.without(lost.id) else {
            plan.is_protected = false;
            continue;
        };
        let holds = |pages: u32| pack(&rest.min_problem(pages)).is_ok();
        let sequence_pages = pages_for(longest_sequence).max(range.floor);
        if !holds(sequence_pages) {
            if sequence_pages == range.floor || !holds(range.floor) {
                plan.is_protected = false;
                continue;
            }
            notes.push(Note::ShortWithout(lost.id));
        }
        let Some(stages) = stages_after_loss(candidate, rest) else {
            plan.is_protected = false;
            notes.push(Note::NoDiskWithout(lost.id));
            continue;
        };
        if supply.outlives(lost.id) {
            continue;
        }
        if !scope.request.constraints.allows_spare_copies {
            plan.is_protected = false;
            continue;
        }
        for stage in stages {
            plan.spare_copies.entry(stage.device.node).or_default().push(stage.layers);
        }
    }
    for node in scope.nodes() {
        notes.extend(make_room(candidate, node, &mut plan));
    }
    plan.transfers.retain(|transfer| transfer.disk_bytes > 0 || transfer.spare_bytes > 0);
    plan
}

/// Counts a node's spare copies against its disk. If they do not fit, it drops them and says so.
fn make_room(candidate: &Candidate, node: &Node, plan: &mut WeightPlan) -> Option<Note> {
    let layer_count = candidate.layout.problem.layer_count();
    let mut part = candidate.supply.part(node.id);
    let own_bytes = node.disk.size_of(&part).disk_bytes;
    for layers in plan.spare_copies.get(&node.id)? {
        part.extend(whole_stage(layers.clone(), layer_count));
    }
    let needed_bytes = node.disk.size_of(&part).disk_bytes;
    let room_bytes = node.disk.room_bytes;
    if needed_bytes > room_bytes {
        plan.spare_copies.remove(&node.id);
        plan.is_protected = false;
        return Some(Note::NoDiskForSpares { node: node.id, needed_bytes, room_bytes });
    }
    let transfer = plan.transfers.iter_mut().find(|transfer| transfer.node == node.id)?;
    transfer.spare_bytes = needed_bytes.saturating_sub(own_bytes);
    None
}

/// Returns the stages whose weights the `rest` of the nodes would need. A node whose disk could not
/// take its own stage is left out, and there is no answer if too few are then left.
fn stages_after_loss(candidate: &Candidate, mut rest: Scope) -> Option<Vec<Stage>> {
    let Candidate { supply, range, .. } = candidate;
    if rest.nodes().all(|node| supply.is_reader(node.id)) {
        return Some(Vec::new());
    }
    let layer_count = candidate.layout.problem.layer_count();
    loop {
        let resident = place(&rest.problem(range.floor));
        let stages = resident.or_else(|_| place(&rest.min_problem(range.floor))).ok()?;
        let cramped = stages.iter().find_map(|stage| {
            let node = rest.members[stage.device].node;
            let size = node.disk.size_of(&whole_stage(stage.layers.clone(), layer_count));
            (!supply.is_reader(node.id) && size.disk_bytes > node.disk.room_bytes)
                .then_some(node.id)
        });
        let Some(node) = cramped else {
            let with_id = |stage: Stage<usize>| Stage {
                device: rest.members[stage.device].id,
                layers: stage.layers,
            };
            return Some(stages.into_iter().map(with_id).collect());
        };
        rest = rest.without(node)?;
    }
}
