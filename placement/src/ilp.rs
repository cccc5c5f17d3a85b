//! Picks the nodes of a pipeline of two or more stages, its two ends, and how many blocks each runs.
//!
//! The program is the cost function with the order taken out, since with it no solver finishes in a
//! second: every block is the average one, and a node pays for its own links whoever its neighbours
//! are. Where blocks are alike and links are alike, that is exact.

use good_lp::{Expression, ProblemVariables, SolverModel, Variable, constraint, variable};

use crate::{Problem, Stage, cost::Tariff, ring};

/// The solver stops here with the best that it has. Unlike a time limit, this is repeatable.
const BRANCH_LIMIT: u64 = 300;

/// In margins. A larger coefficient would drown the others.
const MAX_DEFIANCE: f64 = 1e4;

/// One node's unknowns.
struct Unknowns {
    used: Variable,
    first: Variable,
    last: Variable,
    blocks: Variable,
    /// The blocks beyond those that it holds already.
    moved: Variable,
}

const UNKNOWNS_PER_NODE: usize = 5;

/// The program's answer in ring order, at the prices of a pipeline of `priced_stages`. Where blocks
/// differ in size, it may not fit as it is cut.
pub(crate) fn propose(problem: &Problem, priced_stages: usize) -> Option<Vec<Stage>> {
    let cuts = problem.model.cuts();
    let program = Program::new(problem, priced_stages, cuts.len() - 1);
    let values = program.solve()?;
    let (values, _) = values.as_chunks::<UNKNOWNS_PER_NODE>();
    let first = values.iter().position(|[_, first, ..]| *first == 1)?;
    let last = values.iter().position(|[_, _, last, ..]| *last == 1)?;
    let blocks = |node: usize| values[node][3];
    let middle =
        (0..values.len()).filter(|&node| blocks(node) > 0 && node != first && node != last);

    let mut start = 0;
    let stage = |node| {
        let end = start + blocks(node);
        let layers = *cuts.get(start)?..*cuts.get(end)?;
        start = end;
        Some(Stage { node, layers })
    };
    ring::order(problem, first, middle.collect(), last).into_iter().map(stage).collect()
}

struct Program<'a> {
    problem: &'a Problem,
    tariff: Tariff<'a>,
    blocks: f64,
    /// The weights of the average block, and those with its KV.
    block_weight_bytes: f64,
    block_bytes: f64,
    margin_us: f64,
}

impl<'a> Program<'a> {
    fn new(problem: &'a Problem, priced_stages: usize, blocks: usize) -> Self {
        let layers = &problem.model.layers;
        let blocks = blocks as f64;
        let weights: f64 = layers.iter().map(|layer| layer.weight_bytes as f64).sum();
        let tariff = Tariff::new(problem, priced_stages);
        Self {
            problem,
            blocks,
            block_weight_bytes: weights / blocks,
            block_bytes: (weights + problem.kv_bytes(0..layers.len()) as f64) / blocks,
            margin_us: tariff.margin_us(),
            tariff,
        }
    }

    /// The values of each node's [`Unknowns`], in the order of their fields.
    fn solve(&self) -> Option<Vec<usize>> {
        let problem = self.problem;
        let model = &self.problem.model;
        let able = (0..problem.nodes.len()).filter(|&node| self.capacity(node, 0) >= 1.0);
        let most_stages = self.blocks.min(able.clone().count() as f64);
        if most_stages < 2.0 || self.margin_us <= 0.0 {
            return None;
        }
        let mut variables = ProblemVariables::new();
        let mut add_node = |_| Unknowns {
            used: variables.add(variable().binary()),
            first: variables.add(variable().binary()),
            last: variables.add(variable().binary()),
            blocks: variables.add(variable().integer().min(0).max(self.blocks)),
            moved: variables.add(variable().min(0)),
        };
        let nodes: Vec<_> = problem.nodes.iter().map(&mut add_node).collect();
        let peak = variables.add(variable().min(0));

        let total = |field: fn(&Unknowns) -> Variable| nodes.iter().map(field).sum::<Expression>();
        let mut rules = vec![
            constraint!(total(|node| node.blocks) == self.blocks),
            constraint!(total(|node| node.first) == 1),
            constraint!(total(|node| node.last) == 1),
        ];
        if problem.spread {
            let machines = problem.machines(able).len() as f64;
            rules.push(constraint!(total(|node| node.used) >= most_stages.min(machines)));
        }
        // Times are in margins, which keeps the coefficients near 1 for any model.
        let scale = self.margin_us.recip();
        let mut objective = Expression::from(peak);
        let hops = self.hops();
        for (node, unknowns) in nodes.iter().enumerate() {
            let Unknowns { used, first, last, blocks, moved } = *unknowns;
            let capacity = self.capacity(node, 0);
            let as_first = capacity - self.capacity(node, model.embedding_bytes);
            let as_last = capacity - self.capacity(node, model.head_bytes);
            let layers = self.tariff.layers(node, 0..model.layers.len());
            let head = self.tariff.head(node);
            let (hop_us, link_busy_us) = hops[node];
            let busy = (layers.busy / self.blocks * blocks + head.busy * last) * scale;
            rules.extend([
                constraint!(first + last <= used),
                constraint!(used <= blocks),
                constraint!(blocks + as_first * first + as_last * last <= capacity * used),
                constraint!(blocks - moved <= self.held_blocks(node)),
                constraint!(busy <= peak),
                constraint!(link_busy_us * scale * used <= peak),
            ]);
            if let Some(gpu) = problem.nodes[node].gpu.as_ref().filter(|gpu| gpu.is_shared) {
                let whole = self.capacity(gpu.host, 0);
                let drawn = gpu.host_bytes.saturating_add(problem.nodes[node].overhead_bytes);
                let lost = whole - self.capacity(gpu.host, drawn);
                rules.push(constraint!(blocks + nodes[gpu.host].blocks + lost * used <= whole));
            }
            // An end has the scheduler on one side, in place of half a hop.
            let end_us = self.tariff.leg_us(node) - hop_us / 2.0;
            let serial = layers.serial / self.blocks * blocks
                + (self.margin_us + hop_us) * used
                + end_us * first
                + (end_us + head.serial) * last
                + self.tariff.loading_us(self.block_weight_bytes) * moved;
            let defiance = (problem.defiance_us(node) * scale).min(MAX_DEFIANCE);
            objective += serial * scale + defiance * blocks;
        }

        let program = variables.minimise(objective).using(good_lp::microlp).with_all(rules);
        let mut options = microlp::SolveOptions::default();
        options.node_limit = Some(BRANCH_LIMIT);
        let solution = program.as_inner().solve_with(options).ok()?.into_solution().ok()?;
        Some(solution.iter().map(|(_, value)| value.round() as usize).collect())
    }

    /// The blocks that a node can run, and hold beside `extra_bytes`.
    fn capacity(&self, node: usize, extra_bytes: u64) -> f64 {
        let room = self.problem.room_after(node, &[]) - extra_bytes as f64;
        let reaches = self.problem.reaches(node, &self.problem.model.cuts());
        let longest = reaches.iter().enumerate().map(|(start, end)| end - start).max();
        (room / self.block_bytes.max(1.0)).floor().clamp(0.0, longest.unwrap_or(0) as f64)
    }

    fn held_blocks(&self, node: usize) -> f64 {
        let held = self.problem.previous.iter().find(|stage| stage.node == node);
        let layers = held.map_or(0, |stage| stage.layers.len());
        self.blocks * layers as f64 / self.problem.model.layers.len() as f64
    }

    /// For each node, the serial time that it adds to a ring, and the busy time of its best link.
    /// A slow connection, such as Wi-Fi, is crossed both into the node and out of it, so what its
    /// best link takes beyond the cluster's best counts twice.
    fn hops(&self) -> Vec<(f64, f64)> {
        let nodes = 0..self.problem.nodes.len();
        let best_from = |from| {
            let hops = nodes.clone().filter(|&to| to != from).map(|to| self.tariff.hop(from, to));
            hops.min_by(|a, b| a.total().total_cmp(&b.total())).unwrap_or_default()
        };
        let best: Vec<_> = nodes.clone().map(best_from).collect();
        let least = best.iter().map(|hop| hop.serial).fold(f64::INFINITY, f64::min);
        best.iter().map(|hop| (2.0 * hop.serial - least, hop.busy)).collect()
    }
}
