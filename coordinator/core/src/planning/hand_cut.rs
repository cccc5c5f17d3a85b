//! The stages that `--layers` names.

use std::ops::Range;

use covey_placement::{Problem, Stage};
use covey_proto::{Failure, peer::LayerCount};

use super::{cluster::Cluster, invalid, pool::Pool};

/// The pipeline that was cut by hand, if one was. Its memory is not checked here.
pub(super) fn stages(
    counts: &[LayerCount],
    cluster: &Cluster,
    pool: &Pool,
) -> Result<Option<Vec<Stage>>, Failure> {
    if counts.is_empty() {
        return Ok(None);
    }
    let problem = cluster.least_problem(pool.needed);
    let total: u64 = counts.iter().map(|it| u64::from(it.count)).sum();
    if total != problem.model.layers.len() as u64 {
        return Err(invalid(format!(
            "--layers gives {total} layers, but the model has {}; make the counts add up",
            problem.model.layers.len()
        )));
    }
    let cuts = problem.model.cuts();
    let mut stages: Vec<Stage> = Vec::new();
    for LayerCount { node: name, count } in counts {
        let (node, is_machine) = find(name, cluster)?;
        let is_taken =
            |it: &Stage| node == if is_machine { problem.host(it.node) } else { it.node };
        if stages.iter().any(is_taken) {
            return Err(invalid(format!("--layers names {name} twice; a device runs one stage")));
        }
        if *count == 0 {
            return Err(invalid(format!("--layers gives {name} no layer; leave it out instead")));
        }
        let start = stages.last().map_or(0, |stage| stage.layers.end);
        let end = start + *count as usize;
        if let Err(next) = cuts.binary_search(&end) {
            return Err(invalid(format!(
                "--layers cuts before layer {end}, where this model cannot be cut; \
                 end {name}'s stage before layer {} or {}",
                cuts[next - 1],
                cuts[next]
            )));
        }
        if let Some(layer) = (start..end).find(|&it| !problem.can_run(node, it..it + 1)) {
            let lack = super::gpus::lack(cluster.profile(node), layer).unwrap_or_default();
            return Err(invalid(format!(
                "--layers gives {name} layer {layer}, and it has no kernels for {lack}; give that \
                 layer to a CPU"
            )));
        }
        match is_machine {
            true => stages.extend(share_out(&problem, node, start..end)),
            false => stages.push(Stage { node, layers: start..end }),
        }
    }
    Ok(Some(stages))
}

/// The best way for a machine to run some layers: on its CPU, on a GPU, or cut between the two.
fn share_out(problem: &Problem, cpu: usize, layers: Range<usize>) -> Vec<Stage> {
    let Range { start, end } = layers;
    let gpus = (0..problem.nodes.len()).filter(|&node| node != cpu && problem.host(node) == cpu);
    let mut ways = vec![vec![Stage { node: cpu, layers }]];
    for ring in gpus.flat_map(|gpu| [[gpu, cpu], [cpu, gpu]]) {
        for cut in problem.model.cuts().into_iter().filter(|cut| (start + 1..=end).contains(cut)) {
            let both = ring.into_iter().zip([start..cut, cut..end]);
            let own = both.filter(|(_, layers)| !layers.is_empty());
            ways.push(own.map(|(node, layers)| Stage { node, layers }).collect());
        }
    }
    let fitting = ways.iter().filter_map(|way| problem.check_memory(way.clone()).ok());
    let best = fitting.min_by(|a, b| problem.cost_us(a).total_cmp(&problem.cost_us(b)));
    best.unwrap_or_else(|| ways.swap_remove(0))
}

/// The node of the problem, and whether the name is that of its whole machine.
fn find(name: &str, cluster: &Cluster) -> Result<(usize, bool), Failure> {
    let named = |name: &str| cluster.nodes().find(|&node| cluster.label(node) == name);
    let own = named(name).map(|node| (node, cluster.gpu(node).is_none()));
    let cpu = || named(name.strip_suffix("/cpu")?).filter(|&node| cluster.gpu(node).is_none());
    own.or_else(|| Some((cpu()?, false))).ok_or_else(|| {
        if let Some(absent) = cluster.left_out.iter().find(|it| it.node == name) {
            return invalid(format!("--layers names {name}, which is left out: {}", absent.reason));
        }
        let names: Vec<_> = cluster.nodes().map(|node| cluster.label(node)).collect();
        invalid(format!(
            "--layers names {name}, which is not a ready node; choose from {}",
            names.join(", ")
        ))
    })
}
