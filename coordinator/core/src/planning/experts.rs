//! A model's routed experts: from the profiles to the placement, and from there to a plan.

use covey_placement::{ExpertLayer, ExpertNode, ExpertPlacement, Experts, Holding, Stage};
use covey_proto::{
    Failure,
    admin::{ExpertHolder, ExpertUsageResponse},
    peer::{ExpertCosts, ExpertGroup, ExpertGroupMember, ExpertPlan, ExpertShare, ExpertUsage},
};

use super::{PlanInput, cluster::Cluster, invalid};

/// Each expert is taken to have this many selections more than its history has, so that a short
/// history counts for little.
const PRIOR_SELECTIONS: f64 = 8.0;

/// Disks are kept within these rates, so that every time is finite.
const DISK_BYTES_PER_SECOND: (f64, f64) = (1e3, 1e12);

/// A model's experts, with their history summed over the nodes.
pub(super) struct ProfiledExperts {
    pub experts: Experts,
    layers: Vec<ExpertCosts>,
    usage: ExpertUsage,
}

/// What the nodes of a profile request know of the use of a model's experts.
///
/// # Errors
///
/// `Invalid` for a model without experts.
pub fn usage(input: &PlanInput) -> Result<ExpertUsageResponse, Failure> {
    let ProfiledExperts { layers, usage, .. } =
        Cluster::new(input, 1)?.experts.ok_or_else(|| {
            invalid(format!("{} has no experts; name a mixture-of-experts model", input.name))
        })?;
    Ok(ExpertUsageResponse { layers, usage: Some(usage) })
}

impl ProfiledExperts {
    /// None for a dense model.
    pub fn new(cluster: &Cluster) -> Option<Self> {
        let input = cluster.input;
        let first = &cluster.members[0].costs;
        let layer = |index: usize| {
            let bytes = cluster.expert_bytes(index);
            ExpertCosts { bytes, ..first.layers[index].experts.unwrap_or_default() }
        };
        let layers: Vec<_> = (0..first.layers.len()).map(layer).collect();
        let count = Some(layers.iter().map(|it| it.count as usize).sum()).filter(|&it| it > 0)?;
        let usage =
            ExpertUsage::merged(count, input.everyone().filter_map(|it| it.costs.usage.as_ref()));

        let mut totals = usage.totals();
        let popular = |&ExpertCosts { count, chosen, bytes, time_share }: &ExpertCosts| {
            let own = totals.by_ref().take(count as usize);
            let counts: Vec<_> = own.map(|count| count as f64 + PRIOR_SELECTIONS).collect();
            let sum: f64 = counts.iter().sum();
            let popularity = counts.iter().map(|count| count / sum).collect();
            ExpertLayer { popularity, chosen, bytes, time_share }
        };
        let (slowest, fastest) = DISK_BYTES_PER_SECOND;
        let node = |node: usize| {
            let cpu = &cluster.host(node).costs;
            ExpertNode {
                scratch_bytes: cluster.profile(node).expert_scratch_bytes,
                disk_bytes_per_second: cpu.disk_bytes_per_second.max(slowest).min(fastest),
                wait_us: cluster.profile(node).wait_us,
            }
        };
        let experts = Experts {
            layers: layers.iter().map(popular).collect(),
            nodes: cluster.nodes().map(node).collect(),
            row_bytes: u64::from(first.hidden_size) * size_of::<f32>() as u64,
        };
        drop(totals);
        Some(Self { experts, layers, usage })
    }

    /// What the nodes are told.
    pub fn plan(&self, cluster: &Cluster, placed: &ExpertPlacement, is_forced: bool) -> ExpertPlan {
        let id = |node: usize| Some(cluster.host(node).id);
        let share = |holding: &Holding| ExpertShare {
            node: id(holding.node),
            device: cluster.device(holding.node).number,
            experts: holding.experts.clone(),
            cache_bytes: holding.cache_bytes,
        };
        let member =
            |&covey_placement::ExpertGroupMember { node, call_us, expert_us, row_us }: &_| {
                ExpertGroupMember {
                    node: id(node),
                    device: cluster.device(node).number,
                    call_us,
                    expert_us,
                    row_us,
                }
            };
        let expert_groups = placed
            .expert_groups
            .iter()
            .map(|expert_group| ExpertGroup { members: expert_group.iter().map(member).collect() });
        // A layer's history may be short because the node that ran it is absent.
        let selections: f64 = self.usage.totals().map(|count| count as f64).sum();
        let layers = &self.experts.layers;
        let prior = PRIOR_SELECTIONS * self.usage.first_half.len() as f64;
        let tokens =
            (selections + prior) / layers.iter().map(|it| f64::from(it.chosen)).sum::<f64>();
        let heat = layers.iter().flat_map(|layer| {
            layer.popularity.iter().map(|share| (share * f64::from(layer.chosen) * tokens) as f32)
        });
        ExpertPlan {
            shares: placed.holdings.iter().map(share).collect(),
            expert_groups: expert_groups.collect(),
            heat: heat.collect(),
            is_forced,
        }
    }

    /// A stage that keeps all of its experts, as users see it.
    pub fn resident_holder(&self, cluster: &Cluster, stage: &Stage) -> ExpertHolder {
        let layers = &self.experts.layers[stage.layers.clone()];
        let bytes = layers.iter().map(ExpertLayer::total_bytes).fold(0, u64::saturating_add);
        ExpertHolder {
            node: cluster.host(stage.node).name.clone(),
            device: cluster.device_name(stage.node),
            experts: layers.iter().map(|layer| layer.popularity.len() as u32).sum(),
            bytes,
            cache_bytes: bytes,
            hits: None,
        }
    }
}

/// A device's experts, as users see them.
pub(super) fn holder(cluster: &Cluster, holding: &Holding) -> ExpertHolder {
    ExpertHolder {
        node: cluster.host(holding.node).name.clone(),
        device: cluster.device_name(holding.node),
        experts: holding.experts.len() as u32,
        bytes: holding.bytes,
        cache_bytes: holding.cache_bytes,
        hits: None,
    }
}
