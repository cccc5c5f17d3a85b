//! Explains why a device has no stage.

use std::collections::BTreeMap;

use super::{cut::Cutter, ring};
use crate::{
    plan::NoStage,
    problem::{Problem, Stage, ring_of},
};

/// Returns the reason for each device that has none of `stages`.
pub fn why_unused(problem: &Problem, stages: &[Stage]) -> BTreeMap<usize, NoStage> {
    let mut cutter = Cutter::new(problem);
    let unused = ring::outside(&ring_of(stages), problem.devices.len());
    unused
        .into_iter()
        .map(|device| (device, reason(problem, stages, device, &mut cutter)))
        .collect()
}

fn reason(problem: &Problem, stages: &[Stage], device: usize, cutter: &mut Cutter) -> NoStage {
    let supported = problem.all_layers().filter(|&layer| problem.can_run(device, layer..layer + 1));
    let smallest_stages = supported.map(|layer| [Stage { device, layers: layer..layer + 1 }]);
    let Some(smallest) = smallest_stages.min_by_key(|stage| problem.used_bytes(device, stage))
    else {
        return NoStage::Unsupported;
    };
    for budget in [device, problem.devices[device].pool] {
        let needed_bytes = problem.used_bytes(budget, &smallest);
        let free_bytes = problem.devices[budget].free_bytes;
        if needed_bytes > free_bytes {
            return NoStage::TooSmall { needed_bytes, free_bytes };
        }
    }
    let no_fit = NoStage::NoFit { free_bytes: problem.devices[device].free_bytes };
    let ring = ring_of(stages);
    if problem.must_spread && !problem.shares_node(device, &ring) {
        return if stages.len() == problem.layer_count() { NoStage::NoLayerLeft } else { no_fit };
    }

    let rings = [ring::with_added(problem, &ring, device), vec![device]];
    let mut rival: Option<Vec<Stage>> = None;
    let mut bound = None;
    for ring in rings.into_iter().chain(ring::replacements(&ring, device)) {
        if let Some(better) = cutter.best(&ring, bound) {
            bound = Some(problem.cost(&better));
            rival = Some(better);
        }
    }
    let Some(rival) = rival else { return no_fit };
    let alone = Stage { device, layers: problem.all_layers() };
    let compute_us: f64 = stages.iter().map(|stage| problem.decode_us(stage)).sum();
    NoStage::NoGain {
        time_ratio: problem.request_us(&rival) / problem.request_us(stages),
        added_travel_us: problem.travel_us(&rival) - problem.travel_us(stages),
        compute_ratio: problem.decode_us(&alone) / compute_us,
    }
}
