//! Finds the best cuts for one ring, exactly, for layers of any sizes and times.
//!
//! Under a limit on the busiest stage, the least serial time is a shortest path through the layers.
//! Bisecting the limit then finds the best sum of the two. A forced device is a constraint on that
//! path: only the cuts that give it as many layers as the ring allows are considered.
//!
//! Where two stages share memory, the later one gets what the best path to its start has left. That
//! never overfills the memory, but may miss a cut in which the earlier stage gives way.

use std::collections::BTreeMap;

use super::packing::CutTable;
use crate::{
    cost::Cost,
    memory::running_totals,
    problem::{Problem, Stage},
    timing::{RequestTime, TimeModel},
};

/// Cuts rings for one problem, and keeps the tables that the rings have in common.
pub struct Cutter<'a> {
    problem: &'a Problem,
    margin_us: f64,
    limits: Vec<DeviceLimits>,
    /// The size of the model if each layer were on the device where it is smallest.
    min_model_bytes: f64,
    /// The times of a device, by the length of the ring and then the device.
    times: BTreeMap<(usize, usize), TimesBefore>,
    /// How many stages it has priced. This bounds a search without a clock.
    pub effort: u64,
}

/// What one device can run and hold.
struct DeviceLimits {
    room: f64,
    bytes_before: Vec<f64>,
    furthest_ends: Vec<usize>,
    is_passed_over: bool,
}

/// One device's times for all the layers before each layer. The serial ones include loading.
struct TimesBefore {
    serial_us: Vec<f64>,
    busy_us: Vec<f64>,
}

/// The cost of the stages that cover the start of the model.
#[derive(Clone, Copy, Default)]
struct PathCost {
    unforced_layers: usize,
    serial_us: f64,
    busy_us: f64,
}

impl PathCost {
    /// Any path is cheaper than this, which stands for none.
    const UNREACHED: Self = Self { unforced_layers: usize::MAX, serial_us: 0.0, busy_us: 0.0 };

    fn is_reached(&self) -> bool {
        self.unforced_layers != usize::MAX
    }

    /// Compares the fields in order. Planning spends most of its time in the loop around this.
    #[inline]
    fn is_below(&self, other: &Self) -> bool {
        if self.unforced_layers != other.unforced_layers {
            return self.unforced_layers < other.unforced_layers;
        }
        self.serial_us <= other.serial_us
            && (self.serial_us < other.serial_us || self.busy_us < other.busy_us)
    }
}

/// A range of times for the busiest stage that may still hold a better cut.
struct BusyRange {
    low_us: f64,
    high_us: f64,
    /// No cut in the range has less serial time.
    min_serial_us: f64,
}

impl<'a> Cutter<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let limits_of = |device| DeviceLimits {
            room: problem.room(device),
            bytes_before: problem.bytes_before(device),
            furthest_ends: problem.furthest_ends(device),
            is_passed_over: problem.is_passed_over(device),
        };
        let min_bytes = |layer: usize| {
            let each = problem.all_devices().map(|on| problem.held_bytes(on, layer..layer + 1));
            each.min().unwrap_or(0) as f64
        };
        Self {
            problem,
            margin_us: problem.margin_us(),
            limits: problem.all_devices().map(limits_of).collect(),
            min_model_bytes: problem.all_layers().map(min_bytes).sum(),
            times: BTreeMap::new(),
            effort: 0,
        }
    }

    /// Returns the cheapest pipeline that gives each device of `ring` a stage, if one fits and costs
    /// less than `bound`.
    pub fn best(&mut self, ring: &[usize], bound: Option<Cost>) -> Option<Vec<Stage>> {
        let room: f64 = ring.iter().map(|&device| self.limits[device].room).sum();
        if room < self.min_model_bytes {
            return None;
        }
        let model = TimeModel::new(self.problem, ring.len());
        for &device in ring {
            let times = || TimesBefore::new(self.problem, &model, device);
            self.times.entry((ring.len(), device)).or_insert_with(times);
        }
        let unforced_layers = self.min_unforced_layers(ring)?;
        let bound_us = match bound {
            Some(bound) if bound.shortcomings.unforced_layers < unforced_layers => return None,
            Some(bound) if bound.shortcomings.unforced_layers == unforced_layers => bound.time_us,
            _ => f64::INFINITY,
        };
        let travel = model.travel(ring);
        let margins: f64 = ring.iter().map(|&device| self.problem.margins(device)).sum();
        let mut bound_us = bound_us - travel.serial_us - self.margin_us * margins;

        let mut best = None;
        let mut open =
            vec![BusyRange { low_us: travel.busy_us, high_us: f64::INFINITY, min_serial_us: 0.0 }];
        while let Some(BusyRange { low_us, high_us, min_serial_us }) = open.pop() {
            let limit_us = high_us.min(bound_us - min_serial_us);
            if limit_us <= low_us {
                continue;
            }
            let Some((path, stages)) = self.shortest_path(ring, limit_us) else { continue };
            if path.unforced_layers > unforced_layers {
                continue;
            }
            let total_us = path.serial_us + path.busy_us.max(travel.busy_us);
            if total_us < bound_us {
                bound_us = total_us;
                best = Some(stages);
            }
            let high_us = path.busy_us.min(bound_us - path.serial_us);
            if high_us > low_us {
                let middle_us = low_us.midpoint(high_us);
                let min_serial_us = path.serial_us;
                open.push(BusyRange { low_us: middle_us, high_us, min_serial_us });
                open.push(BusyRange { low_us, high_us: middle_us, min_serial_us });
            }
        }
        best
    }

    /// Returns the fewest layers that a ring must keep from the forced devices.
    fn min_unforced_layers(&mut self, ring: &[usize]) -> Option<usize> {
        let passed_over = ring.iter().filter(|&&device| self.limits[device].is_passed_over).count();
        if passed_over == 0 {
            Some(0)
        } else if passed_over == ring.len() {
            Some(self.problem.layer_count())
        } else {
            self.shortest_path(ring, f64::INFINITY).map(|(path, _)| path.unforced_layers)
        }
    }

    /// Returns the cheapest path among those whose stages are all less busy than `limit_us`.
    fn shortest_path(&mut self, ring: &[usize], limit_us: f64) -> Option<(PathCost, Vec<Stage>)> {
        let count = self.problem.layer_count();
        let mut reached = vec![PathCost::UNREACHED; count + 1];
        reached[0] = PathCost::default();
        let mut table = CutTable::new(ring);
        for &device in ring {
            let TimesBefore { serial_us, busy_us } = &self.times[&(ring.len(), device)];
            let DeviceLimits { room, bytes_before, furthest_ends, is_passed_over } =
                &self.limits[device];
            let rooms = table.next_rooms(self.problem, *room);
            let mut next = vec![PathCost::UNREACHED; count + 1];
            let mut starts = vec![0; count + 1];
            self.effort += count as u64 + 1;
            for (start, so_far) in reached[..count].iter().enumerate() {
                if !so_far.is_reached() {
                    continue;
                }
                let max_bytes_before = bytes_before[start] + rooms[start];
                let serial_before_us = serial_us[start];
                let busy_before_us = busy_us[start];
                for end in start + 1..furthest_ends[start] + 1 {
                    let own_busy_us = busy_us[end] - busy_before_us;
                    if own_busy_us >= limit_us || bytes_before[end] > max_bytes_before {
                        break;
                    }
                    self.effort += 1;
                    let own_unforced = if *is_passed_over { end - start } else { 0 };
                    let path = PathCost {
                        unforced_layers: so_far.unforced_layers + own_unforced,
                        serial_us: so_far.serial_us + (serial_us[end] - serial_before_us),
                        busy_us: so_far.busy_us.max(own_busy_us),
                    };
                    if path.is_below(&next[end]) {
                        next[end] = path;
                        starts[end] = start;
                    }
                }
            }
            reached = next;
            table.push(starts);
        }
        let path = reached[count];
        path.is_reached().then(|| (path, table.stages_until(count)))
    }
}

impl TimesBefore {
    fn new(problem: &Problem, model: &TimeModel, device: usize) -> Self {
        let time_of = |layer: usize| {
            let serial_us = problem.moving_us(device, layer..layer + 1);
            model.stage(device, layer..layer + 1).plus(RequestTime { serial_us, busy_us: 0.0 })
        };
        let times: Vec<_> = problem.all_layers().map(time_of).collect();
        Self {
            serial_us: running_totals(times.iter().map(|time| time.serial_us)),
            busy_us: running_totals(times.iter().map(|time| time.busy_us)),
        }
    }
}
