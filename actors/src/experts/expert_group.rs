//! Which device computes which of a layer's selections, so that all finish together.

use std::cmp::Reverse;

use covey_proto::{
    DeviceId, NodeId,
    peer::{self, ExpertGroupMember, ExpertPlan},
};

use super::Selections;

/// In a forced split, each member gets at least this much of an even share of the experts.
const MIN_SHARE: f64 = 2.0 / 3.0;

const FORGETTING: f64 = 1.02;

/// The devices that compute one stage's experts. The stage's own is first.
pub(crate) struct ExpertGroup {
    members: Vec<Member>,
    is_forced: bool,
}

struct Member {
    terms: ExpertGroupMember,
    /// For each expert of the model.
    has: Vec<bool>,
}

impl ExpertGroup {
    /// The expert group of a plan's stage, for a model with this many experts.
    pub fn new(plan: &ExpertPlan, expert_group: &peer::ExpertGroup, experts: usize) -> Self {
        let member = |&terms: &ExpertGroupMember| {
            let mut has = vec![false; experts];
            let shares = plan.shares.iter().filter(|share| share.device_id() == terms.device_id());
            for &expert in shares.flat_map(|share| &share.experts) {
                has.get_mut(expert as usize).into_iter().for_each(|has| *has = true);
            }
            Member { terms, has }
        };
        Self {
            members: expert_group.members.iter().map(member).collect(),
            is_forced: plan.is_forced,
        }
    }

    pub(super) fn device(&self, member: usize) -> DeviceId {
        self.members[member].terms.device_id()
    }

    pub(super) fn has_workers(&self) -> bool {
        self.members.len() > 1
    }

    /// Takes the time that a call spent in transit. It may have been large, or its reply seen late because
    /// the stage was busy, so the least counts, and is slowly forgotten.
    pub(super) fn note_call(&mut self, worker: NodeId, transfer_us: u64) {
        for Member { terms, .. } in
            self.members.iter_mut().filter(|it| it.terms.device_id() == DeviceId::cpu(worker))
        {
            terms.call_us = (terms.call_us * FORGETTING).min(transfer_us.max(1) as f64);
        }
    }

    /// Each member's selections, given each row's `chosen` experts in turn; or an expert that no
    /// member has. All of an expert's rows go to one member, which then reads it once.
    pub(super) fn share_out(&self, experts: &[u32], chosen: usize) -> Result<Vec<Selections>, u32> {
        let mut slots: Vec<u32> = (0..experts.len() as u32).collect();
        let expert_of = |slot: &u32| experts[*slot as usize];
        slots.sort_by_key(expert_of);
        let mut groups: Vec<_> = slots.chunk_by(|a, b| expert_of(a) == expert_of(b)).collect();
        let able = |group: &[u32]| {
            let expert = expert_of(&group[0]) as usize;
            (0..self.members.len()).filter(move |&member| self.members[member].has[expert])
        };
        // Those that leave no choice go first, and the small ones last, to even things out.
        groups.sort_by_cached_key(|group| (able(group).count(), Reverse(group.len())));

        let even = groups.len() as f64 / self.members.len() as f64;
        let least = if self.is_forced { (MIN_SHARE * even).ceil() as usize } else { 0 };
        let mut loads: Vec<_> = self.members.iter().map(|it| (0, it.terms.call_us)).collect();
        let mut shares = vec![Selections::default(); self.members.len()];
        for group in groups {
            let finish_us = |member: usize| {
                let ExpertGroupMember { expert_us, row_us, .. } = self.members[member].terms;
                loads[member].1 + expert_us + (group.len() - 1) as f64 * row_us
            };
            let has_enough = |member: usize| loads[member].0 >= least;
            let best = able(group).min_by(|&a, &b| {
                has_enough(a).cmp(&has_enough(b)).then(finish_us(a).total_cmp(&finish_us(b)))
            });
            let member = best.ok_or(expert_of(&group[0]))?;
            loads[member] = (loads[member].0 + 1, finish_us(member));
            let share = &mut shares[member];
            share.experts.extend(group.iter().map(expert_of));
            share.sources.extend(group.iter().map(|slot| slot / chosen as u32));
            share.slots.extend(group);
        }
        Ok(shares)
    }
}

#[cfg(test)]
mod tests {
    use covey_proto::peer::ExpertShare;

    use super::*;

    /// A stage and a worker, each of which takes 100 µs for an expert.
    fn expert_group(held: [&[u32]; 2], call_us: f64, is_forced: bool) -> ExpertGroup {
        let node = |index: usize| Some(NodeId::from_key([index as u8; 32]));
        let shares = [0, 1].map(|index| ExpertShare {
            node: node(index),
            experts: held[index].into(),
            ..ExpertShare::default()
        });
        let members = [(0, 0.0), (1, call_us)].map(|(index, call_us)| ExpertGroupMember {
            node: node(index),
            call_us,
            expert_us: 100.0,
            row_us: 10.0,
            device: 0,
        });
        let plan = ExpertPlan { shares: shares.into(), is_forced, ..ExpertPlan::default() };
        ExpertGroup::new(&plan, &peer::ExpertGroup { members: members.into() }, 8)
    }

    const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    fn counts(expert_group: &ExpertGroup) -> Vec<usize> {
        expert_group.share_out(&ALL, 8).unwrap().iter().map(|share| share.slots.len()).collect()
    }

    #[test]
    fn copies_are_shared_out_so_that_both_finish_together() {
        assert_eq!(counts(&expert_group([&ALL, &ALL], 0.0, false)), [4, 4]);
        assert_eq!(counts(&expert_group([&ALL, &ALL], 400.0, false)), [6, 2]);
        assert_eq!(counts(&expert_group([&ALL[4..], &ALL], 0.0, false)), [4, 4]);
    }

    #[test]
    fn a_distant_worker_gets_nothing_unless_the_split_is_forced() {
        assert_eq!(counts(&expert_group([&ALL, &ALL], 5000.0, false)), [8, 0]);
        assert_eq!(counts(&expert_group([&ALL, &ALL], 5000.0, true)), [5, 3]);
    }

    #[test]
    fn an_experts_rows_stay_together_and_one_that_nobody_has_is_named() {
        let expert_group = expert_group([&[1], &[2, 3]], 0.0, false);
        let shares = expert_group.share_out(&[2, 1, 3, 2], 2).unwrap();
        let worker =
            Selections { experts: vec![2, 2, 3], sources: vec![0, 1, 1], slots: vec![0, 3, 2] };
        assert_eq!((&shares[0].slots[..], &shares[1]), (&[1][..], &worker));
        assert_eq!(expert_group.share_out(&[1, 5], 2), Err(5));
    }
}
