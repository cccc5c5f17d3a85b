//! An integer program that picks the devices of a pipeline of two or more stages, its two ends, and
//! how many layers each device runs.
//!
//! The program is the cost function with the order taken out, since with the order no solver
//! finishes in a second. Every layer is the average one, and a device pays for its own links,
//! whoever its neighbours are. Where layers are alike and links are alike, that is exact.

use good_lp::{
    Constraint, Expression, ProblemVariables, SolverModel, Variable, constraint, variable,
};

use super::ring;
use crate::{
    problem::{Problem, Stage},
    timing::{RequestTime, TimeModel},
};

/// The solver stops after this many branches with the best that it has. Unlike a time limit, this
/// gives the same answer every time.
const MAX_BRANCHES: u64 = 300;

/// One device's unknowns.
#[derive(Clone, Copy)]
struct Unknowns {
    is_used: Variable,
    is_first: Variable,
    is_last: Variable,
    layers: Variable,
    /// The layers beyond those that the device holds already.
    new_layers: Variable,
}

const UNKNOWNS_PER_DEVICE: usize = 5;

/// What the solver gives one device.
struct Answer {
    is_first: bool,
    is_last: bool,
    layers: usize,
}

/// Returns the program's answer in ring order, at the prices of a pipeline of `priced_stages`. Where
/// layers differ in size, the stages may not fit as they are cut.
pub fn propose(problem: &Problem, priced_stages: usize) -> Option<Vec<Stage>> {
    let program = Program {
        problem,
        model: TimeModel::new(problem, priced_stages),
        layers: problem.layer_count() as f64,
        margin_us: problem.margin_us(),
    };
    let answers = program.solve()?;
    let first = answers.iter().position(|answer| answer.is_first)?;
    let last = answers.iter().position(|answer| answer.is_last)?;
    let is_between =
        |&device: &usize| answers[device].layers > 0 && ![first, last].contains(&device);
    let middle = problem.all_devices().filter(is_between).collect();

    let mut stages = Vec::new();
    let mut start = 0;
    for device in ring::order(problem, first, middle, last) {
        let end = start + answers[device].layers;
        stages.push(Stage { device, layers: start..end });
        start = end;
    }
    (start <= problem.layer_count()).then_some(stages)
}

struct Program<'a> {
    problem: &'a Problem,
    model: TimeModel<'a>,
    layers: f64,
    margin_us: f64,
}

impl Program<'_> {
    fn solve(&self) -> Option<Vec<Answer>> {
        let problem = self.problem;
        let mut usable: Vec<_> = problem.all_devices().collect();
        usable.retain(|&device| self.capacity(device, 0) >= 1.0);
        let max_stages = self.layers.min(usable.len() as f64);
        if max_stages < 2.0 || self.margin_us <= 0.0 {
            return None;
        }
        let mut variables = ProblemVariables::new();
        let add_device = |_| Unknowns {
            is_used: variables.add(variable().binary()),
            is_first: variables.add(variable().binary()),
            is_last: variables.add(variable().binary()),
            layers: variables.add(variable().integer().min(0).max(self.layers)),
            new_layers: variables.add(variable().min(0)),
        };
        let devices: Vec<_> = problem.all_devices().map(add_device).collect();
        let peak_busy = variables.add(variable().min(0));

        let sum = |field: fn(&Unknowns) -> Variable| devices.iter().map(field).sum::<Expression>();
        let mut constraints = vec![
            constraint!(sum(|device| device.layers) == self.layers),
            constraint!(sum(|device| device.is_first) == 1),
            constraint!(sum(|device| device.is_last) == 1),
        ];
        if problem.must_spread {
            let nodes = problem.hosts(usable).len() as f64;
            constraints.push(constraint!(sum(|device| device.is_used) >= max_stages.min(nodes)));
        }
        constraints.extend(self.fill_forced_devices(&devices));

        // Times are in margins, which keeps the coefficients near 1 for any model.
        let scale = self.margin_us.recip();
        let mut objective = Expression::from(peak_busy);
        for (device, hop) in self.hops().into_iter().enumerate() {
            let Unknowns { is_used, is_first, is_last, layers, new_layers } = devices[device];
            let capacity = self.capacity(device, 0);
            let head_layers = capacity - self.capacity(device, self.head_bytes(device));
            let all = self.model.layers(device, problem.all_layers());
            let head = self.model.head(device);
            let busy = (all.busy_us / self.layers * layers + head.busy_us * is_last) * scale;
            constraints.extend([
                constraint!(is_first + is_last <= is_used),
                constraint!(is_used <= layers),
                constraint!(layers + head_layers * is_last <= capacity * is_used),
                constraint!(layers - new_layers <= self.held_layers(device)),
                constraint!(busy <= peak_busy),
                constraint!(hop.busy_us * scale * is_used <= peak_busy),
            ]);
            constraints.extend(self.share_pool(device, &devices));

            // An end of the pipeline has the scheduler on one side, in place of half a hop.
            let end_us = self.model.scheduler_hop_us(device) - hop.serial_us / 2.0;
            let serial = all.serial_us / self.layers * layers
                + (self.margin_us * problem.margins(device) + hop.serial_us) * is_used
                + end_us * is_first
                + (end_us + head.serial_us) * is_last
                + problem.loading_us(self.layer_weight_bytes(device)) * new_layers;
            objective += serial * scale;
        }

        let program = variables.minimise(objective).using(good_lp::microlp).with_all(constraints);
        let mut options = microlp::SolveOptions::default();
        options.node_limit = Some(MAX_BRANCHES);
        let solution = program.as_inner().solve_with(options).ok()?.into_solution().ok()?;
        // The values come in the order in which the unknowns were added.
        let values: Vec<_> = solution.iter().map(|(_, value)| value.round() as usize).collect();
        let (values, _) = values.as_chunks::<UNKNOWNS_PER_DEVICE>();
        let answer = |&[_, is_first, is_last, layers, _]: &[usize; UNKNOWNS_PER_DEVICE]| Answer {
            is_first: is_first == 1,
            is_last: is_last == 1,
            layers,
        };
        Some(values.iter().map(answer).collect())
    }

    /// Requires that the forced devices get the layers that they can hold beside the head. One layer
    /// is left over, since the program's pipelines have at least two stages.
    fn fill_forced_devices(&self, devices: &[Unknowns]) -> Option<Constraint> {
        let mut forced: Vec<_> = self.problem.all_devices().collect();
        forced.retain(|&device| self.problem.devices[device].is_forced);
        if forced.is_empty() {
            return None;
        }
        let capacities =
            forced.iter().map(|&device| self.capacity(device, self.head_bytes(device)));
        let min_layers = capacities.sum::<f64>().min(self.layers - 1.0);
        let layers: Expression = forced.iter().map(|&device| devices[device].layers).sum();
        Some(constraint!(layers >= min_layers))
    }

    /// Requires that a device fits in its memory pool together with the pool's first device.
    fn share_pool(&self, device: usize, devices: &[Unknowns]) -> Option<Constraint> {
        let costs = &self.problem.devices[device];
        if costs.pool == device {
            return None;
        }
        let fixed_bytes =
            costs.footprint.host_bytes.saturating_add(self.problem.overhead_bytes(device));
        let capacity = self.capacity(costs.pool, 0);
        let fixed_layers = capacity - self.capacity(costs.pool, fixed_bytes);
        let Unknowns { is_used, layers, .. } = devices[device];
        Some(constraint!(layers + devices[costs.pool].layers + fixed_layers * is_used <= capacity))
    }

    /// Returns how many average layers a device can run, and hold beside `extra_bytes`.
    fn capacity(&self, device: usize, extra_bytes: u64) -> f64 {
        let problem = self.problem;
        let room = problem.room(device) - extra_bytes as f64;
        let kv_bytes = problem.kv_bytes(problem.all_layers()) as f64 / self.layers;
        let layer_bytes = (self.layer_weight_bytes(device) + kv_bytes).max(1.0);
        let ends = problem.furthest_ends(device);
        let longest_run = ends.iter().enumerate().map(|(start, end)| end - start).max();
        (room / layer_bytes).floor().clamp(0.0, longest_run.unwrap_or(0) as f64)
    }

    fn head_bytes(&self, device: usize) -> u64 {
        let footprint = &self.problem.devices[device].footprint;
        let mtp_bytes = if self.problem.has_mtp_head { footprint.mtp_bytes } else { 0 };
        footprint.head_bytes.saturating_add(mtp_bytes)
    }

    /// Returns the size of the average layer's weights on a device.
    fn layer_weight_bytes(&self, device: usize) -> f64 {
        let all_bytes = self.problem.weight_bytes(device, self.problem.all_layers());
        all_bytes.saturating_sub(self.head_bytes(device)) as f64 / self.layers
    }

    fn held_layers(&self, device: usize) -> f64 {
        let held = self.problem.previous.iter().filter(|stage| stage.device == device);
        held.map(|stage| stage.layers.len() as f64).sum()
    }

    /// Returns the time that each device's links add to a ring. A slow connection, such as Wi-Fi, is
    /// crossed both into the device and out of it, so the serial time that its best link takes beyond
    /// the cluster's best counts twice.
    fn hops(&self) -> Vec<RequestTime> {
        let best_from = |from: usize| {
            let others = self.problem.all_devices().filter(|&to| to != from);
            let hops = others.map(|to| self.model.hop(from, to));
            hops.min_by(|a, b| a.total_us().total_cmp(&b.total_us())).unwrap_or_default()
        };
        let mut hops: Vec<_> = self.problem.all_devices().map(best_from).collect();
        let least_us = hops.iter().map(|hop| hop.serial_us).fold(f64::INFINITY, f64::min);
        for hop in &mut hops {
            hop.serial_us = 2.0 * hop.serial_us - least_us;
        }
        hops
    }
}
