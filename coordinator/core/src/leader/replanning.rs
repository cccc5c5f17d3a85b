//! Asks for the plan that a model gets when no user has asked for one: after a loss, a pause, a join
//! or a restart.

use bytesize::ByteSize;
use covey_placement::{Awaited, RunningKv};
use covey_proto::{Failure, peer::LayerRange};

use super::{
    cluster_state::ClusterState,
    instance::Instance,
    prefetching::{WantedStages, layer_range},
};
use crate::planning::{self, PlanInput, Planned, Recovery, Replanned};

/// What the leader should do about a model, once its nodes have been profiled.
pub enum Verdict {
    /// It should carry out this plan.
    Plan(Box<Planned>),
    /// It should wait for nodes that may make a large download needless. The text tells users so.
    Wait(String),
}

/// A plan that waits to take over from a running one.
pub struct Successor {
    pub planned: Planned,
    /// What its nodes fetch first, while the running plan serves.
    pub wants: WantedStages,
}

/// Plans a model again. `outgoing` is the instance that must move off a node, if there is one.
pub fn decide(
    input: &PlanInput,
    outgoing: Option<&Instance>,
    cluster: &ClusterState,
) -> Result<Verdict, Failure> {
    let absent = cluster.members.awaited(cluster.now);
    let nodes = cluster.roster.keys().copied();
    let recovery = Recovery {
        flaky_nodes: nodes.filter(|&node| cluster.members.is_flapping(node, cluster.now)).collect(),
        awaited: match absent.nodes {
            0 => Awaited::None,
            _ if absent.is_cold => Awaited::Starting,
            _ => Awaited::Lost,
        },
        running: outgoing.and_then(running_kv),
    };
    Ok(match planning::replan(input, &recovery)? {
        Replanned::Plan(planned) => Verdict::Plan(planned),
        Replanned::Premature { download_bytes } => Verdict::Wait(format!(
            "it waits up to {} s for {} more of its nodes, before it fetches {}",
            absent.longest.as_secs(),
            absent.nodes,
            ByteSize(download_bytes),
        )),
    })
}

/// Describes an instance's KV, if the instance serves and its devices can hand the KV over.
fn running_kv(instance: &Instance) -> Option<RunningKv> {
    let planned = &instance.planned;
    if !instance.is_running() || !planned.can_migrate_kv {
        return None;
    }
    let report = instance.report()?;
    Some(RunningKv {
        kv_pages: planned.cache.kv_pages(),
        written_pages: report.written_pages,
        running_tokens: report.running_tokens as u64,
        has_mtp_head: planned.plan.mtp,
        has_expert_workers: planned.plan.calls().next().is_some(),
    })
}

impl Successor {
    /// Lists what each node can fetch ahead. That is its ranks' shares of stages, so it is nothing for
    /// a plan that holds experts apart.
    pub fn new(planned: Planned) -> Self {
        let mut wants = WantedStages::new();
        if planned.download_bytes > 0 && planned.plan.experts.is_none() {
            let readers = &planned.plan.model_revision().readers;
            for stage in &planned.plan.stages {
                let shares: Vec<_> = stage.shares().filter(|_| stage.is_group()).collect();
                for (rank, node) in (0..).zip(stage.nodes()) {
                    if !readers.contains(&node) {
                        let whole = layer_range(&stage.layers());
                        let own = LayerRange { rank, shares: shares.clone(), ..whole };
                        wants.entry(node).or_default().push(own);
                    }
                }
            }
        }
        Self { planned, wants }
    }
}
