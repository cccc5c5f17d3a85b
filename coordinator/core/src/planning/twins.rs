//! Averages the measurements of *twins*: nodes with the same processor, instruction set and threads.
//!
//! A node is timed for a fraction of a second, which a passing disturbance can lengthen by half. Left as
//! it is, such a time gives equal machines unequal shares, or keeps one of them out of a tensor group.

use std::collections::BTreeMap;

use covey_placement::{Device, LayerTime, Node};

/// A twin that is this many times as slow as the fastest really is slower, as with poorer memory or
/// cooling, and keeps its own times.
const MAX_SLOWNESS: f64 = 1.6;

/// Gives the CPUs of twins the mean of their times. Each node comes with its fingerprint, which is
/// empty if it is unknown. All have times for the same layers.
pub fn pool_times<'a>(nodes: impl Iterator<Item = (&'a str, &'a mut Node)>) {
    let mut classes = BTreeMap::<&str, Vec<&mut Device>>::new();
    for (fingerprint, node) in nodes {
        if let Some(cpu) = node.devices.first_mut()
            && !fingerprint.is_empty()
            && cpu.interrupted_share == 0.0
        {
            classes.entry(fingerprint).or_default().push(cpu);
        }
    }
    for mut twins in classes.into_values() {
        let fastest_us = twins.iter().map(|cpu| token_us(cpu)).fold(f64::INFINITY, f64::min);
        twins.retain(|cpu| token_us(cpu) <= MAX_SLOWNESS * fastest_us);
        average(&mut twins);
    }
}

fn token_us(cpu: &Device) -> f64 {
    cpu.layer_times.iter().map(|time| time.decode_us).sum::<f64>() + cpu.head_us
}

fn average(twins: &mut [&mut Device]) {
    let count = twins.len() as f64;
    let layer_count = twins.first().map_or(0, |cpu| cpu.layer_times.len());
    let mut layer_times = vec![LayerTime::default(); layer_count];
    let mut head_us = 0.0;
    for cpu in &*twins {
        for (mean, own) in layer_times.iter_mut().zip(&cpu.layer_times) {
            mean.decode_us += own.decode_us / count;
            mean.prefill_us += own.prefill_us / count;
        }
        head_us += cpu.head_us / count;
    }
    for cpu in twins {
        cpu.layer_times.clone_from(&layer_times);
        cpu.head_us = head_us;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_undisturbed_twins_of_about_one_speed_share_their_times() {
        let cases = [
            ("zen", 100.0, 0.0, 120.0),
            ("zen", 140.0, 0.0, 120.0),
            ("zen", 200.0, 0.0, 200.0),
            ("zen", 110.0, 0.5, 110.0),
            ("core", 130.0, 0.0, 130.0),
            ("", 100.0, 0.0, 100.0),
            ("", 140.0, 0.0, 140.0),
        ];
        let mut nodes = cases.map(|(_, decode_us, interrupted_share, _)| {
            let layer_times = vec![LayerTime { decode_us, prefill_us: 1.0 }];
            let cpu = Device { layer_times, interrupted_share, ..Device::default() };
            Node { devices: vec![cpu], ..Node::default() }
        });
        pool_times(cases.iter().map(|case| case.0).zip(&mut nodes));
        assert_eq!(nodes.map(|node| token_us(&node.devices[0])), cases.map(|case| case.3));
    }
}
