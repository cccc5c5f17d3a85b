//! The largest KV pool that is worth having, with its stages.

use covey_placement::{Problem, Shortfall, Stage, pack, pack_along, place_from};

use super::{cluster::Cluster, pool::Pool};

/// A pool beyond the needed size may make a plan cost this much more.
const ROOM_PREMIUM: f64 = 1.03;

/// Stages that fit, and the problem that they answer.
pub(super) struct Fit {
    pub problem: Problem,
    pub stages: Vec<Stage>,
    pub pages: u32,
    /// A slower plan could have had a larger pool.
    pub held_back: bool,
}

type Packing = Result<Vec<Stage>, Shortfall>;

/// The best plan, or the one cut by hand. A shortfall is that of the least pool.
pub(super) fn fit(
    cluster: &Cluster,
    pool: &Pool,
    by_hand: Option<&[Stage]>,
) -> Result<Fit, Shortfall> {
    if let Some(stages) = by_hand {
        let check = |problem: &Problem| problem.check_memory(stages.to_vec());
        return largest(cluster, pool.least, pool.wanted, check);
    }
    let roomy = largest(cluster, pool.least, pool.wanted, pack)?.optimised();
    if roomy.pages <= pool.needed {
        return Ok(roomy);
    }
    // A default must not draw in a node that slows the model down.
    let lean = place_from(&cluster.problem(pool.needed), roomy.stages.clone());
    if roomy.problem.cost_us(&roomy.stages) <= lean.cost_us * ROOM_PREMIUM {
        return Ok(roomy);
    }
    let ring: Vec<_> = lean.stages.iter().map(|stage| stage.node).collect();
    let on_ring = largest(cluster, pool.needed, roomy.pages, |problem| pack_along(problem, &ring))?;
    if on_ring.pages == roomy.pages {
        return Ok(roomy);
    }
    Ok(Fit { held_back: true, ..on_ring.optimised() })
}

/// Whether the model could be placed again after the loss of any one of its stages' nodes.
pub(super) fn survives_any_loss(cluster: &Cluster, pool: &Pool, stages: &[Stage]) -> bool {
    let holds_it = |rest: Cluster| pack(&rest.problem(pool.least)).is_ok();
    stages.iter().all(|stage| cluster.without(stage.node).is_some_and(holds_it))
}

/// The most pages from `least` to `most` for which `packer` finds stages.
pub(super) fn largest(
    cluster: &Cluster,
    least: u32,
    most: u32,
    packer: impl Fn(&Problem) -> Packing,
) -> Result<Fit, Shortfall> {
    let attempt = |pages| {
        let problem = cluster.problem(pages);
        packer(&problem).map(|stages| Fit { problem, stages, pages, held_back: false })
    };
    if let Ok(fit) = attempt(most) {
        return Ok(fit);
    }
    let (mut best, mut too_many) = (attempt(least)?, most);
    while best.pages + 1 < too_many {
        let pages = best.pages.midpoint(too_many);
        match attempt(pages) {
            Ok(fit) => best = fit,
            Err(_) => too_many = pages,
        }
    }
    Ok(best)
}

impl Fit {
    fn optimised(self) -> Self {
        Self { stages: place_from(&self.problem, self.stages).stages, ..self }
    }
}
