//! A whole candidate: a layout on some devices, with the sources of its weights.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    fixed_cut,
    kv_pool::{PoolRange, tokens_in},
    scope::Scope,
    sizing::{self, Layout, fit_only, most_pages},
};
use crate::{
    cluster::{Node, NodeId},
    cost::{self, Facts, MigrationTimes},
    experts::{ExpertConstraints, WorkerPolicy},
    memory::Shortfall,
    pipeline::pack,
    plan::Note,
    problem::Stage,
    refusal::{Exclusion, Exclusions, MemoryShortfall, Overfilled, Refusal},
    request::{CutEntry, Drafter, Request, Split},
    weights::{Part, Section, Supply, SupplyError, whole_stage},
};

/// A plan that would work, before it has been explained and protected.
pub struct Candidate<'a> {
    pub scope: Scope<'a>,
    pub range: PoolRange,
    pub layout: Layout,
    pub supply: Supply<'a>,
    pub origin: Origin,
    /// Whether its stages must give every member of their expert groups some work.
    pub forces_experts: bool,
    pub notes: Vec<Note>,
}

/// Where a candidate's stages come from.
#[derive(Clone, Copy)]
pub enum Origin {
    Search,
    UsersCut,
    /// They are those of the running plan, changed as little as possible so as to keep its KV.
    Migration(MigrationTimes),
}

impl<'a> Candidate<'a> {
    /// Returns the cheapest candidate that uses no `excluded` device, and that follows `cut` if there
    /// is one. Room on disk is a constraint: a node that lacks it for its part is excluded too.
    pub fn search(
        request: &'a Request,
        range: PoolRange,
        mut excluded: Exclusions,
        cut: Option<&[CutEntry]>,
    ) -> Result<Self, Refusal> {
        loop {
            let scope = Scope::new(request, excluded.clone())?;
            let mut notes = Vec::new();
            let mut layout = best_layout(&scope, &range, cut)?;
            if request.constraints.drafter == Drafter::MtpHead && request.model.mtp_states.is_some()
            {
                if let Ok(with_head) = best_layout(&scope.with_mtp_head(true), &range, cut) {
                    layout = sizing::cheapest(&range, with_head, layout);
                }
                if !layout.problem.has_mtp_head {
                    notes.push(Note::MtpHeadLeftOut);
                }
            }
            let scope = scope.with_mtp_head(layout.problem.has_mtp_head);
            match supply(&scope, &layout) {
                Ok(supply) => {
                    let origin = if cut.is_some() { Origin::UsersCut } else { Origin::Search };
                    let forces_experts = request.constraints.split == Split::Experts;
                    return Ok(Self {
                        scope,
                        range,
                        layout,
                        supply,
                        origin,
                        forces_experts,
                        notes,
                    });
                }
                Err(SupplyError::NoSource(error)) => return Err(Refusal::Weights(error)),
                // Only a node with work has a part, so each round excludes one more member.
                Err(SupplyError::NoRoom { node, needed_bytes, room_bytes }) => {
                    let reason = Exclusion::NoDiskRoom { needed_bytes, room_bytes };
                    excluded.extend(exclude(request, reason, |known| known.id == node));
                }
            }
        }
    }

    /// Returns the devices that get work: the stages' and the expert workers.
    pub fn devices(&self) -> BTreeSet<usize> {
        let shares = self.layout.experts.iter().flat_map(|experts| &experts.shares);
        let workers = shares.map(|share| share.device);
        self.layout.stages.iter().map(|stage| stage.device).chain(workers).collect()
    }

    /// Returns the nodes that get work.
    pub fn nodes(&self) -> BTreeSet<NodeId> {
        self.devices().into_iter().map(|device| self.scope.members[device].id.node).collect()
    }

    pub fn download_bytes(&self) -> u64 {
        let transfers = self.supply.transfers();
        transfers.iter().map(|transfer| transfer.download_bytes).fold(0, u64::saturating_add)
    }

    /// Returns all that the cost function needs to know.
    pub fn facts(&self) -> Facts {
        let request = self.scope.request;
        let migration = match self.origin {
            Origin::Migration(times) => Some(times),
            Origin::Search | Origin::UsersCut => None,
        };
        // A migration leaves the running stages where they are, so it adds no risk on their nodes.
        let is_kept = |node: NodeId| {
            migration.is_some() && request.previous.iter().any(|stage| stage.device.node == node)
        };
        let nodes = self.nodes();
        let mut flaky = request.cluster.nodes.iter().filter(|node| node.is_flaky);
        Facts {
            uses_flaky_node: flaky.any(|node| nodes.contains(&node.id) && !is_kept(node.id)),
            ignores_cut: request.constraints.cut.is_some()
                && !matches!(self.origin, Origin::UsersCut),
            download_bytes: self.download_bytes(),
            awaited: request.cluster.awaited,
            migration,
            ..self.layout.facts(&self.range)
        }
    }
}

/// Returns the first of the cheapest candidates among `first` and its `rivals`.
pub fn cheapest<'a>(
    first: Candidate<'a>,
    rivals: impl IntoIterator<Item = Candidate<'a>>,
) -> Candidate<'a> {
    let mut candidates: Vec<_> = [first].into_iter().chain(rivals).collect();
    let facts: Vec<_> = candidates.iter().map(Candidate::facts).collect();
    candidates.swap_remove(cost::cheapest(&facts))
}

/// Returns the exclusions that leave out some nodes for one reason.
pub fn exclude(
    request: &Request,
    reason: Exclusion,
    is_excluded: impl Fn(&Node) -> bool,
) -> Exclusions {
    let nodes = request.cluster.nodes.iter().filter(|node| is_excluded(node));
    nodes.filter_map(|node| Some((node.host_device()?, reason))).collect()
}

fn best_layout(
    scope: &Scope,
    range: &PoolRange,
    cut: Option<&[CutEntry]>,
) -> Result<Layout, Refusal> {
    let split = scope.request.constraints.split;
    if split == Split::Experts && scope.experts.is_none() {
        return Err(Refusal::NoExperts);
    }
    let stages = cut.map(|entries| fixed_cut::stages(scope, entries, range.needed));
    let stages = stages.transpose().map_err(Refusal::Cut)?;
    let workers = match split {
        Split::Experts if scope.nodes().count() > 1 => WorkerPolicy::All,
        Split::Auto if cut.is_none() => WorkerPolicy::WhereCheaper,
        _ => WorkerPolicy::None,
    };
    let stages = stages.as_deref();
    sizing::best_layout(scope, range, ExpertConstraints { workers, stages })
        .map_err(|shortfall| Refusal::Memory(Box::new(explain(scope, range, stages, &shortfall))))
}

/// Works out where the memory is short, and what would fit.
fn explain(
    scope: &Scope,
    range: &PoolRange,
    fixed_stages: Option<&[Stage]>,
    shortfall: &Shortfall,
) -> MemoryShortfall {
    let problem = scope.min_problem(range.min);
    let closest = &shortfall.closest;
    let mut overfilled = Vec::new();
    for budget in problem.budgets(closest) {
        let needed_bytes = problem.used_bytes(budget, closest);
        let free_bytes = problem.devices[budget].free_bytes;
        if needed_bytes > free_bytes {
            overfilled.push(Overfilled {
                device: scope.members[budget].id,
                needed_bytes,
                free_bytes,
            });
        }
    }
    let smaller_pool = most_pages(1, range.min, |pages| match fixed_stages {
        Some(stages) => fit_only(stages)(&scope.min_problem(pages)),
        None => pack(&scope.min_problem(pages)),
    });
    let weights =
        closest.iter().map(|stage| problem.weight_bytes(stage.device, stage.layers.clone()));
    MemoryShortfall {
        bytes: shortfall.bytes,
        weight_bytes: weights.fold(0, u64::saturating_add),
        kv_bytes: problem.kv_bytes(problem.all_layers()),
        kv_tokens: tokens_in(range.min),
        overfilled,
        devices: scope.members.iter().map(|member| member.id).collect(),
        excluded: scope.excluded.clone(),
        fits_without_cut: fixed_stages.is_some() && pack(&problem).is_ok(),
        fitting_kv_tokens: smaller_pool.ok().map(|(pages, _)| tokens_in(pages)),
        fitting_kv_type: scope.fitting_kv_type(range.min),
    }
}

/// Chooses the sources of a layout's weights.
pub fn supply<'a>(scope: &Scope<'a>, layout: &Layout) -> Result<Supply<'a>, SupplyError> {
    let layer_count = layout.problem.layer_count();
    let node_of = |device: usize| scope.members[device].id.node;
    let mut parts = BTreeMap::<NodeId, Part>::new();
    for stage in &layout.stages {
        let part = parts.entry(node_of(stage.device)).or_default();
        part.extend(whole_stage(stage.layers.clone(), layer_count));
    }
    let mut experts_by_host = BTreeMap::<usize, BTreeSet<u32>>::new();
    for share in layout.experts.iter().flat_map(|experts| &experts.shares) {
        experts_by_host
            .entry(layout.problem.host(share.device))
            .or_default()
            .extend(&share.experts);
    }
    // A node that holds experts apart needs its own experts of each layer, in place of them all.
    for (host, held) in experts_by_host {
        let part = parts.entry(node_of(host)).or_default();
        let mut numbers = 0..0;
        for (index, layer) in scope.members[host].device.footprint.layers.iter().enumerate() {
            if layer.experts == 0 {
                continue;
            }
            numbers = numbers.end..numbers.end + layer.experts as u32;
            let fraction = part.entry(Section::Layer(index)).or_default();
            let more =
                held.range(numbers.clone()).count() as f64 - *fraction * layer.experts as f64;
            *fraction += more * layer.expert_bytes as f64 / layer.total_bytes().max(1) as f64;
        }
    }
    Supply::new(&scope.request.cluster.nodes, layer_count, parts)
}
