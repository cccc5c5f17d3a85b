//! Rounds shares of buckets to single experts, and fills the memory that is left with copies.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    catalog::{Expert, selections},
    shares::{CacheSizes, ExpertGroup, GroupShares},
};

/// The experts that one device has been given.
#[derive(Default)]
pub struct ExpertSet {
    pub numbers: BTreeSet<u32>,
    pub bytes: u64,
}

/// The experts of each member of any group, by device.
pub type ExpertSets = BTreeMap<usize, ExpertSet>;

impl ExpertSet {
    fn insert(&mut self, expert: &Expert) {
        if self.numbers.insert(expert.number) {
            self.bytes = self.bytes.saturating_add(expert.bytes);
        }
    }
}

/// Gives every expert an owner. A device exceeds its shares by less than one expert for each of its
/// groups, because the error of each rounding is carried over to the next.
pub fn assign_owners(groups: &[ExpertGroup], shares: &[GroupShares]) -> ExpertSets {
    let members = groups.iter().flat_map(|group| &group.members);
    let mut sets: ExpertSets =
        members.map(|member| (member.device, ExpertSet::default())).collect();
    for (group, shares) in groups.iter().zip(shares) {
        let mut owed_bytes = vec![0.0; group.members.len()];
        for (bucket, shares) in group.buckets().zip(shares) {
            // The experts go in the order of the layers, so that each layer is shared as the whole is.
            let mut bucket = bucket.to_vec();
            bucket.sort_by_key(|expert| expert.number);
            for expert in &bucket {
                for (owed, share) in owed_bytes.iter_mut().zip(shares) {
                    *owed += (share.in_memory + share.on_disk) * expert.bytes as f64;
                }
                let members = 0..group.members.len();
                let most_owed = members.max_by(|&a, &b| owed_bytes[a].total_cmp(&owed_bytes[b]));
                let owner = most_owed.unwrap_or(0);
                owed_bytes[owner] -= expert.bytes as f64;
                sets.entry(group.members[owner].device).or_default().insert(expert);
            }
        }
    }
    sets
}

/// Fills each device's memory with copies of the hottest experts of its groups.
///
/// A stage's device that has no expert store computes whatever it holds, so another member would
/// seldom be asked for a copy of that. Such copies are made only if `all_must_work`.
pub fn add_copies(
    sets: &mut ExpertSets,
    groups: &[ExpertGroup],
    cache_sizes: &CacheSizes,
    all_must_work: bool,
) {
    let has_store = |device: usize| {
        let mut members = groups.iter().flat_map(|group| &group.members);
        members.any(|member| member.device == device && member.miss_us.is_some())
    };
    let mut in_turn = Vec::from_iter(sets);
    in_turn.sort_by_key(|(device, _)| has_store(**device));
    let mut not_worth_copying = BTreeSet::new();
    for (&device, set) in in_turn {
        let own_groups = groups.iter().filter(|group| group.has_member(device));
        let mut experts: Vec<_> = own_groups.flat_map(|group| &group.experts).collect();
        experts.retain(|expert| !not_worth_copying.contains(&expert.number));
        experts.sort_by(|a, b| a.hotter_first(b));
        for expert in experts {
            if set.bytes.saturating_add(expert.bytes) <= cache_sizes[&device] {
                set.insert(expert);
            }
        }
        if !has_store(device) && !all_must_work {
            not_worth_copying.extend(set.numbers.iter().copied());
        }
    }
}

/// Returns the share of a group's selections whose experts all of its members have.
pub fn copied_share(group: &ExpertGroup, sets: &ExpertSets) -> f64 {
    let is_everywhere = |expert: &&Expert| {
        group.members.iter().all(|member| sets[&member.device].numbers.contains(&expert.number))
    };
    let copied = group.experts.iter().filter(is_everywhere);
    let copied_selections: f64 = copied.map(|expert| expert.selections).sum();
    (copied_selections / selections(&group.experts)).min(1.0)
}
