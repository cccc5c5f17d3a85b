//! Chooses the size of the KV pool together with the stages, and with the place of the experts.
//!
//! This module only proposes layouts. [`cheapest`] makes every choice between them.

use super::{kv_pool::PoolRange, scope::Scope};
use crate::{
    cost::{self, Cost, Facts},
    experts::{ExpertConstraints, ExpertPlacement, Experts, WorkerPolicy, place_experts},
    memory::Shortfall,
    pipeline::{pack, pack_along, place_from},
    plan::PoolLimit,
    problem::{Problem, Stage, ring_of},
};

/// Experts that are held apart compete with the cache for memory. The pool that is proposed for them
/// would fit this many times over, unless it is the smallest that is allowed.
const POOLS_BESIDE_EXPERTS: u64 = 3;

/// Stages and a KV pool that fit together.
pub struct Layout {
    /// The problem that the stages answer.
    pub problem: Problem,
    pub stages: Vec<Stage>,
    pub kv_pages: u32,
    pub pool_limit: PoolLimit,
    /// Where the routed experts are, if they are held apart from their layers.
    pub experts: Option<ExpertPlacement>,
}

impl Layout {
    fn new(problem: Problem, stages: Vec<Stage>, kv_pages: u32) -> Self {
        Self { problem, stages, kv_pages, pool_limit: PoolLimit::Memory, experts: None }
    }

    /// Returns what the cost function can tell from the layout alone.
    pub fn facts(&self, range: &PoolRange) -> Facts {
        Facts {
            stages_cost: self.stages_cost(),
            stage_count: self.stages.len(),
            keeps_cut: self.stages == self.problem.previous,
            kv_pages: self.kv_pages,
            needed_pages: range.needed,
            has_short_context: range.is_short(self.kv_pages),
            has_mtp_head: self.problem.has_mtp_head,
            holds_experts_apart: self.experts.is_some(),
            preallocates_pool: self.preallocates_pool(),
            ..Facts::default()
        }
    }

    fn preallocates_pool(&self) -> bool {
        self.stages.iter().any(|stage| self.problem.devices[stage.device].preallocates_pool)
    }

    fn stages_cost(&self) -> Cost {
        match &self.experts {
            Some(experts) => experts.cost,
            None => self.problem.cost(&self.stages),
        }
    }

    /// Replaces the stages with the cheapest for the same pool.
    fn optimised(self) -> Self {
        Self { stages: place_from(&self.problem, self.stages), ..self }
    }
}

/// Returns the cheaper of two layouts, or the first if they cost the same.
pub fn cheapest(range: &PoolRange, first: Layout, second: Layout) -> Layout {
    let is_first = cost::cheapest(&[first.facts(range), second.facts(range)]) == 0;
    let (mut winner, loser) = if is_first { (first, second) } else { (second, first) };
    let could_have_more = loser.kv_pages > winner.kv_pages
        || (loser.kv_pages == winner.kv_pages && loser.pool_limit == PoolLimit::Speed);
    if could_have_more && winner.problem.has_mtp_head == loser.problem.has_mtp_head {
        winner.pool_limit = PoolLimit::Speed;
    }
    winner
}

/// Returns the cheapest layout found. A shortfall is that of the smallest pool.
pub fn best_layout(
    scope: &Scope,
    range: &PoolRange,
    constraints: ExpertConstraints<'_>,
) -> Result<Layout, Shortfall> {
    let resident = match constraints.stages {
        Some(stages) => largest_pool(scope, range.min, range.max, fit_only(stages)),
        None => resident(scope, range).map(|layout| or_previous(range, layout)),
    };
    let Some(experts) = &scope.experts else { return resident };
    let apart = apart(scope, range, experts, constraints, resident.as_ref().ok());
    let Ok(resident) = resident else { return apart };
    // With no worker, holding experts apart only does the same work more slowly.
    let has_workers =
        |layout: &Layout| layout.experts.as_ref().is_some_and(|own| own.has_workers());
    Ok(match apart.ok().filter(has_workers) {
        None => resident,
        Some(apart) if constraints.workers == WorkerPolicy::All => apart,
        Some(apart) => cheapest(range, resident, apart),
    })
}

/// Returns the cheapest layout that keeps all weights in their stages' memory.
fn resident(scope: &Scope, range: &PoolRange) -> Result<Layout, Shortfall> {
    let roomy = largest_pool(scope, range.min, range.max, pack)?.optimised();
    if roomy.kv_pages <= range.needed {
        return Ok(roomy);
    }
    let lean = Layout::new(scope.problem(range.needed), roomy.stages.clone(), range.needed);
    let lean = lean.optimised();
    if cost::cheapest(&[roomy.facts(range), lean.facts(range)]) == 0 {
        return Ok(roomy);
    }
    // The lean layout's devices are worth more than the room, so the pool gets what they have left.
    // A pool that takes all of its memory at once must not push layers off its device, either.
    let ring = ring_of(&lean.stages);
    let grown = if !lean.preallocates_pool() {
        largest_pool(scope, range.needed, roomy.kv_pages, |problem| pack_along(problem, &ring))?
    } else {
        largest_pool(scope, range.needed, roomy.kv_pages, fit_only(&lean.stages))?
    };
    if grown.kv_pages == roomy.kv_pages {
        return Ok(roomy);
    }
    Ok(Layout { pool_limit: PoolLimit::Speed, ..grown.optimised() })
}

/// Returns the cheaper of a layout and the previous stages with the same pool, if those still fit.
fn or_previous(range: &PoolRange, layout: Layout) -> Layout {
    let problem = &layout.problem;
    if !problem.is_pipeline(&problem.previous) {
        return layout;
    }
    let nodes = |stages: &[Stage]| problem.hosts(ring_of(stages)).len();
    if problem.must_spread && nodes(&problem.previous) < nodes(&layout.stages) {
        return layout;
    }
    let Ok(stages) = problem.check_memory(problem.previous.clone()) else { return layout };
    let previous = Layout::new(problem.clone(), stages, layout.kv_pages);
    cheapest(range, previous, layout)
}

/// Returns the cheapest layout that holds experts apart: with a modest pool, or with that of the
/// `resident` layout.
fn apart(
    scope: &Scope,
    range: &PoolRange,
    experts: &Experts,
    constraints: ExpertConstraints<'_>,
    resident: Option<&Layout>,
) -> Result<Layout, Shortfall> {
    let with_pool = |pages: u32| -> Result<Layout, Shortfall> {
        let resident_stages = resident.map(|layout| &layout.stages[..]);
        let placed = place_experts(&scope.problem(pages), experts, constraints, resident_stages)?;
        let layout = Layout::new(placed.problem.clone(), placed.stages.clone(), pages);
        Ok(Layout { experts: Some(placed), ..layout })
    };
    let leaves_room = |pages: u32| {
        let cache = scope.cache_layout(pages);
        let more_pages = (POOLS_BESIDE_EXPERTS - 1) * u64::from(pages);
        let trunk = experts.trunk(&scope.problem_with(|state| {
            let more_bytes = cache.bytes_per_kv_page(state).saturating_mul(more_pages);
            cache.bytes(state).saturating_add(more_bytes)
        }));
        match constraints.stages {
            Some(stages) => trunk.check_memory(stages.to_vec()),
            None => pack(&trunk),
        }
    };
    let max_modest = range.needed.clamp(range.min, range.max);
    let modest = most_pages(range.min, max_modest, leaves_room);
    let lean = with_pool(modest.map_or(range.min, |(pages, _)| pages))?;
    let Some(resident) = resident else { return Ok(lean) };
    let mut best = lean;
    if resident.kv_pages > best.kv_pages
        && let Ok(roomy) = with_pool(resident.kv_pages)
    {
        best = cheapest(range, roomy, best);
    }
    if resident.pool_limit == PoolLimit::Speed {
        best.pool_limit = PoolLimit::Speed;
    }
    Ok(best)
}

/// Returns a packer that accepts only these stages.
pub fn fit_only(stages: &[Stage]) -> impl Fn(&Problem) -> Result<Vec<Stage>, Shortfall> {
    move |problem| problem.check_memory(stages.to_vec())
}

/// Returns the layout with the most pages from `min` to `max` for which `packer` finds stages.
fn largest_pool(
    scope: &Scope,
    min: u32,
    max: u32,
    packer: impl Fn(&Problem) -> Result<Vec<Stage>, Shortfall>,
) -> Result<Layout, Shortfall> {
    let (pages, stages) = most_pages(min, max, |pages| packer(&scope.problem(pages)))?;
    Ok(Layout::new(scope.problem(pages), stages, pages))
}

/// Finds by bisection the most pages from `min` to `max` for which `attempt` finds stages, and
/// returns both. The shortfall is that of `min`.
pub fn most_pages(
    min: u32,
    max: u32,
    attempt: impl Fn(u32) -> Result<Vec<Stage>, Shortfall>,
) -> Result<(u32, Vec<Stage>), Shortfall> {
    match attempt(max) {
        Ok(stages) => return Ok((max, stages)),
        Err(shortfall) if min >= max => return Err(shortfall),
        Err(_) => {}
    }
    let mut best = attempt(min)?;
    let mut fitting = min;
    let mut too_many = max;
    while fitting + 1 < too_many {
        let pages = fitting.midpoint(too_many);
        match attempt(pages) {
            Ok(stages) => {
                best = stages;
                fitting = pages;
            }
            Err(_) => too_many = pages,
        }
    }
    Ok((fitting, best))
}
