//! Predicts what a tensor group would make of a better network.

use super::{
    arrangement::best_with_groups, grouping::Grouping, kv_pool::PoolRange, report::forecast,
    scope::Scope,
};
use crate::{
    cluster::LinkMeasurement,
    plan::{Forecast, Plan},
    refusal::Exclusions,
    request::{Request, Split},
};

/// A link is worth a mention if it makes decoding this many times as fast as the one before it.
const NOTABLE_GAIN: f64 = 1.1;

/// A kind of wired network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ethernet {
    /// Its nominal rate.
    pub gigabits_per_second: f64,
    /// The time that is assumed for a small message there and back through one switch, while both ends
    /// poll.
    pub round_trip_us: f64,
}

/// The common kinds of Ethernet, the slowest first.
pub const ETHERNETS: [Ethernet; 3] = [
    Ethernet { gigabits_per_second: 1.0, round_trip_us: 200.0 },
    Ethernet { gigabits_per_second: 2.5, round_trip_us: 150.0 },
    Ethernet { gigabits_per_second: 10.0, round_trip_us: 100.0 },
];

impl Ethernet {
    /// Returns its nominal rate in bytes.
    pub fn bytes_per_second(&self) -> f64 {
        self.gigabits_per_second * 1e9 / 8.0
    }
}

/// The best tensor group if no link were worse than some Ethernet.
#[derive(Clone, Copy, Debug)]
pub struct FasterLink {
    /// The Ethernet.
    pub link: Ethernet,
    /// How many nodes the group has.
    pub nodes: usize,
    /// Its predicted speed.
    pub forecast: Forecast,
}

/// Lists the kinds of Ethernet over which a tensor group would decode clearly faster than a request's
/// `plan` does, and than over the kind before. There is none if the request rules such a group out.
pub fn faster_links(request: &Request, plan: &Plan) -> Vec<FasterLink> {
    let constraints = &request.constraints;
    if constraints.cut.is_some() || !matches!(constraints.split, Split::Auto | Split::Tensor) {
        return Vec::new();
    }
    let mut token_us = plan.forecast.token_us;
    let mut links = Vec::new();
    for faster in ETHERNETS.into_iter().filter_map(|link| over(request, link)) {
        if faster.forecast.token_us * NOTABLE_GAIN <= token_us {
            token_us = faster.forecast.token_us;
            links.push(faster);
        }
    }
    links
}

/// Returns the best lone group over some Ethernet, unless every link is as good as that already.
fn over(request: &Request, link: Ethernet) -> Option<FasterLink> {
    let mut improved = Request { previous: Vec::new(), running: None, ..request.clone() };
    let mut is_better = false;
    let nodes = || request.cluster.nodes.iter().map(|node| node.id);
    for from in nodes() {
        for to in nodes().filter(|&to| to != from) {
            let old = request.cluster.measurement(from, to);
            let old_rate = old.bytes_per_second.unwrap_or(0.0);
            let old_us = old.polled_round_trip_us.or(old.round_trip_us).unwrap_or(f64::INFINITY);
            let is_wired_and_quick = !old.is_wireless && old_us <= link.round_trip_us;
            is_better |= old_rate < link.bytes_per_second() || !is_wired_and_quick;
            let round_trip_us = Some(old_us.min(link.round_trip_us));
            let new = LinkMeasurement {
                round_trip_us,
                polled_round_trip_us: round_trip_us,
                bytes_per_second: Some(old_rate.max(link.bytes_per_second())),
                jitter_us: if is_wired_and_quick { old.jitter_us } else { 0.0 },
                is_wireless: false,
            };
            improved.cluster.links.insert((from, to), new);
        }
    }
    if !is_better {
        return None;
    }
    let scope = Scope::new(&improved, Exclusions::new()).ok()?;
    let range = PoolRange::new(&improved);
    let best = best_with_groups(&range, &Grouping::new(&scope, &range)?.lone_groups())?;
    let nodes = best.scope.nodes().count();
    Some(FasterLink { link, nodes, forecast: forecast(&best.scope, &best.layout) })
}
