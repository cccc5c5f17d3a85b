//! Divides nodes into *islands*, within which every link is good enough for a tensor group.
//!
//! A gather waits for a group's worst link. How good is good enough depends on the model, so there is
//! one division for each grade of link that the cluster has, and the cost function chooses.

use super::{
    participant::{Participant, obstacle},
    timing::GatherLink,
};
use crate::cluster::Cluster;

/// Links whose times differ by less than this factor are of one grade.
const GRADE_RATIO: f64 = 2.0;

/// No more grades than this are tried. The last one takes any link.
const MAX_GRADES: usize = 4;

/// Returns the distinct ways to divide `participants` into islands, from that of the best links to
/// that of any. An island keeps their order, and has at least two. Links are compared on a message of
/// `message_bytes`.
pub fn partitions<'a>(
    cluster: &Cluster,
    participants: &[Participant<'a>],
    message_bytes: u64,
) -> Vec<Vec<Vec<Participant<'a>>>> {
    let link_us = |a: &Participant<'a>, b: &Participant<'a>| {
        GatherLink::worst(cluster, &[*a, *b]).message_us(message_bytes as f64)
    };
    let mut times_us = Vec::new();
    for (index, a) in participants.iter().enumerate() {
        let usable =
            participants[..index].iter().filter(|b| obstacle(cluster, a, &[**b]).is_none());
        times_us.extend(usable.map(|b| link_us(a, b)));
    }
    times_us.sort_by(f64::total_cmp);
    let mut limits_us: Vec<f64> = Vec::new();
    for time_us in times_us {
        if limits_us.last().is_none_or(|&limit_us| time_us > limit_us) {
            let is_last = limits_us.len() + 1 == MAX_GRADES;
            limits_us.push(if is_last { f64::INFINITY } else { GRADE_RATIO * time_us });
        }
    }

    let divide = |limit_us: f64| {
        let mut islands: Vec<Vec<Participant>> = Vec::new();
        for new in participants.iter().filter(|new| obstacle(cluster, new, &[]).is_none()) {
            let admits = |island: &Vec<Participant<'a>>| {
                obstacle(cluster, new, island).is_none()
                    && island.iter().all(|other| link_us(new, other) <= limit_us)
            };
            match islands.iter().position(admits) {
                Some(index) => islands[index].push(*new),
                None => islands.push(vec![*new]),
            }
        }
        islands.retain(|island| island.len() > 1);
        islands
    };
    let mut partitions: Vec<_> = limits_us.into_iter().map(divide).collect();
    partitions.dedup_by_key(|islands| {
        let ids = |island: &Vec<Participant>| island.iter().map(|own| own.id).collect::<Vec<_>>();
        islands.iter().map(ids).collect::<Vec<_>>()
    });
    partitions
}
