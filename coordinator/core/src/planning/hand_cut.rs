//! The stages that `--layers` names.

use covey_placement::Stage;
use covey_proto::{Failure, peer::LayerCount};

use super::{cluster::Cluster, invalid};

/// The pipeline that was cut by hand, if one was. Its memory is not checked here.
pub(super) fn stages(
    counts: &[LayerCount],
    cluster: &Cluster,
) -> Result<Option<Vec<Stage>>, Failure> {
    if counts.is_empty() {
        return Ok(None);
    }
    let model = cluster.model();
    let total: u64 = counts.iter().map(|it| u64::from(it.count)).sum();
    if total != model.layers.len() as u64 {
        return Err(invalid(format!(
            "--layers gives {total} layers, but the model has {}; make the counts add up",
            model.layers.len()
        )));
    }
    let cuts = model.cuts();
    let mut stages: Vec<Stage> = Vec::new();
    for LayerCount { node: name, count } in counts {
        let node = find(name, cluster)?;
        if stages.iter().any(|stage| stage.node == node) {
            return Err(invalid(format!("--layers names {name} twice; a node runs one stage")));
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
        stages.push(Stage { node, layers: start..end });
    }
    Ok(Some(stages))
}

fn find(name: &str, cluster: &Cluster) -> Result<usize, Failure> {
    cluster.members.iter().position(|member| member.name == name).ok_or_else(|| {
        if let Some(absent) = cluster.left_out.iter().find(|it| it.node == name) {
            return invalid(format!("--layers names {name}, which is left out: {}", absent.reason));
        }
        let names: Vec<_> = cluster.members.iter().map(|member| member.name.as_str()).collect();
        invalid(format!(
            "--layers names {name}, which is not a ready node; choose from {}",
            names.join(", ")
        ))
    })
}
