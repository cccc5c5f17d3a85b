//! The largest KV pool that is worth having, with its stages.

use covey_placement::{
    ExpertPlacement, Experts, Problem, Shortfall, Stage, Wish, Workers, pack, pack_along,
    place_experts, place_from,
};
use covey_proto::peer::Split;

use super::{cluster::Cluster, gpus::layers_on_gpus, pool::Pool};

/// A pool beyond the needed size may make a plan cost this much more.
const ROOM_PREMIUM: f64 = 1.03;

/// Where experts are read from disk, the pool takes at most one part in this many of the memory that
/// the two share, unless it is the least.
const DISK_POOL_PARTS: u32 = 3;

/// The stages that the nodes hold stay, unless as many others would cost less by this factor. Links
/// are measured anew all the time, and their noise must not move a model and empty its cache.
const MIN_GAIN_TO_MOVE: f64 = 1.1;

/// Stages that fit, and the problem that they answer.
pub(super) struct Fit {
    pub problem: Problem,
    pub stages: Vec<Stage>,
    pub pages: u32,
    /// A slower plan could have had a larger pool.
    pub held_back: bool,
    /// Present if experts are held apart from their layers.
    pub experts: Option<ExpertPlacement>,
}

type Packing = Result<Vec<Stage>, Shortfall>;

/// The best plan, or the one cut by hand. A shortfall is that of the least pool.
pub(super) fn fit(
    cluster: &Cluster,
    pool: &Pool,
    by_hand: Option<&[Stage]>,
) -> Result<Fit, Shortfall> {
    let resident = fit_resident(cluster, pool, by_hand);
    let Some(profiled) = &cluster.experts else { return resident };
    let workers = match cluster.input.options.split() {
        Split::Experts if cluster.members.len() > 1 => Workers::All,
        Split::Auto if by_hand.is_none() => Workers::Helpful,
        _ => Workers::None,
    };
    let wish = Wish { workers, stages: by_hand };
    let apart = fit_apart(cluster, pool, &profiled.experts, wish, resident.as_ref().ok());
    match (resident, apart) {
        (Ok(resident), Ok(apart)) => {
            // With no worker, a plan that holds experts apart only does the same more slowly.
            let has_workers =
                apart.experts.iter().flat_map(|it| &it.expert_groups).any(|it| it.len() > 1);
            // A GPU's memory is small, and its speed is worth all of the pool that is not needed.
            let held_back = (apart.pages < resident.pages || resident.held_back)
                && layers_on_gpus(cluster, &apart.stages) > 0;
            let has_pool = apart.pages == resident.pages || held_back && apart.pages >= pool.needed;
            let is_faster = has_pool && apart.cost_us() < resident.cost_us();
            let is_better = has_workers && (workers == Workers::All || is_faster);
            Ok(if is_better { Fit { held_back, ..apart } } else { resident })
        }
        (Ok(resident), Err(_)) => Ok(resident),
        (Err(_), apart) => apart,
    }
}

/// The best plan that holds experts apart, with the pool of the `resident` one if that costs little.
fn fit_apart(
    cluster: &Cluster,
    pool: &Pool,
    experts: &Experts,
    wish: Wish<'_>,
    resident: Option<&Fit>,
) -> Result<Fit, Shortfall> {
    let attempt = |pages: u32| -> Result<Fit, Shortfall> {
        let stages = resident.map(|fit| &fit.stages[..]);
        let placed = place_experts(&cluster.problem(pages), experts, wish, stages)?;
        let problem = placed.problem.clone();
        let stages = placed.stages.clone();
        Ok(Fit { problem, stages, pages, held_back: false, experts: Some(placed) })
    };
    let leaves_room = |problem: &Problem| {
        let mut trunk = experts.trunk(problem);
        trunk.kv_tokens *= u64::from(DISK_POOL_PARTS);
        wish.stages.map_or_else(|| pack(&trunk), |stages| trunk.check_memory(stages.to_vec()))
    };
    let modest = largest(cluster, pool.least, pool.needed, leaves_room);
    let lean = attempt(modest.map_or(pool.least, |fit| fit.pages))?;
    let roomy = resident.filter(|fit| fit.pages > lean.pages).and_then(|it| attempt(it.pages).ok());
    let is_cheap = |roomy: &Fit| {
        roomy.speed_us() <= lean.speed_us() * ROOM_PREMIUM
            && layers_on_gpus(cluster, &roomy.stages) >= layers_on_gpus(cluster, &lean.stages)
    };
    Ok(roomy.filter(is_cheap).unwrap_or(lean))
}

/// The best plan that keeps all weights in their stages' memory.
fn fit_resident(
    cluster: &Cluster,
    pool: &Pool,
    by_hand: Option<&[Stage]>,
) -> Result<Fit, Shortfall> {
    if let Some(stages) = by_hand {
        let check = |problem: &Problem| problem.check_memory(stages.to_vec());
        return largest(cluster, pool.least, pool.wanted, check);
    }
    Ok(fit_freely(cluster, pool)?.or_previous(cluster))
}

fn fit_freely(cluster: &Cluster, pool: &Pool) -> Result<Fit, Shortfall> {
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
    let has_gpu = layers_on_gpus(cluster, &lean.stages) > 0;
    // Nor may it push layers off a GPU.
    let packer = |problem: &Problem| match has_gpu {
        true => problem.check_memory(lean.stages.clone()),
        false => pack_along(problem, &ring),
    };
    let on_ring = largest(cluster, pool.needed, roomy.pages, packer)?;
    if on_ring.pages == roomy.pages {
        return Ok(roomy);
    }
    Ok(Fit { held_back: true, ..on_ring.optimised() })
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
        packer(&problem).map(|stages| Fit {
            problem,
            stages,
            pages,
            held_back: false,
            experts: None,
        })
    };
    if let Ok(fit) = attempt(most) {
        return Ok(fit);
    }
    let mut best = attempt(least)?;
    let mut too_many = most;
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
    fn cost_us(&self) -> f64 {
        self.experts.as_ref().map_or_else(|| self.problem.cost_us(&self.stages), |it| it.cost_us)
    }

    fn speed_us(&self) -> f64 {
        self.problem.request_us(&self.stages)
    }

    /// The previous plan's stages in place of its own, if they are nearly as good.
    fn or_previous(self, cluster: &Cluster) -> Self {
        let Self { problem, stages, .. } = &self;
        let previous = problem.previous.clone();
        let cuts = problem.model.cuts();
        let end = previous.iter().try_fold(0, |start, stage| {
            let is_sound = stage.layers.start == start
                && cuts.contains(&start)
                && problem.can_run(stage.node, stage.layers.clone());
            is_sound.then_some(stage.layers.end)
        });
        let stays = end == Some(problem.model.layers.len())
            && previous.len() == stages.len()
            && layers_on_gpus(cluster, &previous) == layers_on_gpus(cluster, stages)
            && problem.check_memory(previous.clone()).is_ok()
            && problem.cost_us(&previous) <= MIN_GAIN_TO_MOVE * problem.cost_us(stages);
        if stays { Self { stages: previous, ..self } } else { self }
    }

    fn optimised(self) -> Self {
        Self { stages: place_from(&self.problem, self.stages).stages, ..self }
    }
}
