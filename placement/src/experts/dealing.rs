//! From shares of buckets to single experts, and copies of the hottest in the memory that is left.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Expert,
    shares::{Share, Team, selections},
};

/// The experts that one node has been dealt.
#[derive(Default)]
pub(super) struct Hand {
    pub experts: BTreeSet<u32>,
    pub bytes: u64,
}

impl Hand {
    fn take(&mut self, expert: &Expert) {
        if self.experts.insert(expert.number) {
            self.bytes = self.bytes.saturating_add(expert.bytes);
        }
    }
}

/// Each node's experts. A node exceeds its shares by less than one expert for each of its teams.
pub(super) fn deal(
    teams: &[Team],
    shares: &[Vec<Vec<Share>>],
    rooms: &BTreeMap<usize, u64>,
    all_must_work: bool,
) -> BTreeMap<usize, Hand> {
    let mut hands: BTreeMap<_, _> = rooms.keys().map(|&node| (node, Hand::default())).collect();
    for (team, shares) in teams.iter().zip(shares) {
        let mut owed_bytes = vec![0.0; team.expert_group.len()];
        for (bucket, shares) in team.buckets().zip(shares) {
            // In the order of the layers, so that each layer is shared out as the whole is.
            let mut bucket = bucket.to_vec();
            bucket.sort_by_key(|expert| expert.number);
            for expert in &bucket {
                for (owed, share) in owed_bytes.iter_mut().zip(shares) {
                    *owed += (share.in_memory + share.on_disk) * expert.bytes as f64;
                }
                let members = 0..team.expert_group.len();
                let member =
                    members.max_by(|&a, &b| owed_bytes[a].total_cmp(&owed_bytes[b])).unwrap_or(0);
                owed_bytes[member] -= expert.bytes as f64;
                hands.entry(team.expert_group[member].node).or_default().take(expert);
            }
        }
    }
    // GPUs go first. A CPU would seldom be asked for a copy of what one has, unless all must work.
    let gpus: Vec<_> =
        teams.iter().map(|team| team.expert_group[0]).filter(|it| it.is_gpu).collect();
    let is_gpu = |node: usize| gpus.iter().any(|gpu| gpu.node == node);
    let mut in_turn = Vec::from_iter(&mut hands);
    let mut on_gpus = BTreeSet::new();
    in_turn.sort_by_key(|(node, _)| !is_gpu(**node));
    for (node, hand) in in_turn {
        let own = teams.iter().filter(|team| team.expert_group.iter().any(|it| it.node == *node));
        let mut experts: Vec<_> = own.flat_map(|team| &team.experts).collect();
        let heat = |expert: &Expert| expert.selections / expert.bytes as f64;
        experts.sort_by(|a, b| heat(b).total_cmp(&heat(a)));
        for expert in experts.into_iter().filter(|expert| !on_gpus.contains(&expert.number)) {
            if hand.bytes.saturating_add(expert.bytes) <= rooms[node] {
                hand.take(expert);
            }
        }
        on_gpus.extend(hand.experts.iter().copied().filter(|_| is_gpu(*node) && !all_must_work));
    }
    hands
}

/// The share of a team's selections whose experts all of its members have.
pub(super) fn copied_share(team: &Team, hands: &BTreeMap<usize, Hand>) -> f64 {
    let is_everywhere = |expert: &&Expert| {
        team.expert_group.iter().all(|member| hands[&member.node].experts.contains(&expert.number))
    };
    let copied: f64 = team.experts.iter().filter(is_everywhere).map(|it| it.selections).sum();
    (copied / selections(&team.experts)).min(1.0)
}
