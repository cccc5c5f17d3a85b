//! Checks what a node reports of a link, and turns it into the planner's measurement.

use std::net::SocketAddr;

use covey_placement::LinkMeasurement;
use covey_proto::peer::LinkReport;

/// A longer time than this is no measurement.
const MAX_TIME_US: f64 = 1e12;

/// No cable is both this slow and this unsteady while both of its ends poll.
const WIRELESS_ROUND_TRIP_US: f64 = 1000.0;
const WIRELESS_JITTER_US: f64 = 500.0;

pub fn is_time(us: f64) -> bool {
    (0.0..=MAX_TIME_US).contains(&us)
}

/// Says whether a link seems to cross Wi-Fi. A node knows only of its own interface, and not on every
/// system, so the link's times count too, unless it is loopback, where they only show a busy machine.
pub fn seems_wireless(report: &LinkReport) -> bool {
    let address = report.address.parse::<SocketAddr>();
    if address.is_ok_and(|address| address.ip().to_canonical().is_loopback()) {
        return false;
    }
    report.is_wireless
        || (report.polled_round_trip_us > WIRELESS_ROUND_TRIP_US
            && report.jitter_us > WIRELESS_JITTER_US)
}

pub fn measurement(report: &LinkReport) -> LinkMeasurement {
    let time = |us: f64| is_time(us).then_some(us);
    LinkMeasurement {
        round_trip_us: time(report.round_trip_us),
        bytes_per_second: (report.bytes_per_second >= 1.0).then_some(report.bytes_per_second),
        polled_round_trip_us: time(report.polled_round_trip_us).filter(|&us| us > 0.0),
        jitter_us: time(report.jitter_us).unwrap_or(0.0),
        is_wireless: seems_wireless(report),
    }
}
