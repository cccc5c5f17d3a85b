//! Decides which device computes which of a layer's selections, so that all finish together.

use std::cmp::Reverse;

use covey_device::Selections;
use covey_proto::{
    DeviceId, NodeId,
    peer::{ExpertGroupMember, ExpertPlan},
};

/// In a forced split, each member gets at least this much of an even share of the experts.
const MIN_SHARE: f64 = 2.0 / 3.0;

/// The least time that a call has taken grows by this factor with each call, so that it is forgotten.
const CALL_TIME_GROWTH: f64 = 1.02;

/// The devices that compute one stage's experts. The stage's own device is the first.
pub(crate) struct ExpertGroup {
    members: Vec<Member>,
    is_forced: bool,
}

struct Member {
    costs: ExpertGroupMember,
    /// Whether the member may be asked for each expert of the model.
    serves: Vec<bool>,
}

/// What one member has been given of one layer so far.
struct Load {
    experts: usize,
    finish_us: f64,
}

impl ExpertGroup {
    /// Makes the group that has these members in `plan`, for a model with this many experts.
    pub fn new(plan: &ExpertPlan, members: &[ExpertGroupMember], experts: usize) -> Self {
        let member = |&costs: &ExpertGroupMember| {
            let mut serves = vec![false; experts];
            let shares = plan.shares.iter().filter(|share| share.device_id() == costs.device_id());
            for &expert in shares.flat_map(|share| &share.experts) {
                if let Some(serves) = serves.get_mut(expert as usize) {
                    *serves = true;
                }
            }
            Member { costs, serves }
        };
        Self { members: members.iter().map(member).collect(), is_forced: plan.is_forced }
    }

    pub(super) fn node(&self, member: usize) -> NodeId {
        self.members[member].costs.device_id().node
    }

    pub(super) fn has_workers(&self) -> bool {
        self.members.len() > 1
    }

    /// Takes the time that a call spent in transit. The call may have been large, or its reply seen
    /// late because the stage was busy, so the shortest of the recent times counts.
    pub(super) fn note_call(&mut self, worker: NodeId, transfer_us: u64) {
        for Member { costs, .. } in &mut self.members {
            if costs.device_id() == DeviceId::cpu(worker) {
                costs.call_us = (costs.call_us * CALL_TIME_GROWTH).min(transfer_us.max(1) as f64);
            }
        }
    }

    /// Gives each member its selections. `experts` has the `top_k` choices of each row in turn. All
    /// of an expert's rows go to one member, which then reads the expert once.
    ///
    /// The error is an expert that no member serves.
    pub(super) fn divide(&self, experts: &[u32], top_k: usize) -> Result<Vec<Selections>, u32> {
        let mut slots: Vec<u32> = (0..experts.len() as u32).collect();
        let expert_of = |slot: &u32| experts[*slot as usize];
        slots.sort_by_key(expert_of);
        let mut runs: Vec<_> = slots.chunk_by(|a, b| expert_of(a) == expert_of(b)).collect();
        let candidates = |run: &[u32]| {
            let expert = expert_of(&run[0]) as usize;
            (0..self.members.len()).filter(move |&member| self.members[member].serves[expert])
        };
        // Experts that leave no choice go first, and those with few rows last, to even things out.
        runs.sort_by_cached_key(|run| (candidates(run).count(), Reverse(run.len())));

        let even_share = runs.len() as f64 / self.members.len() as f64;
        let min_experts = if self.is_forced { (MIN_SHARE * even_share).ceil() as usize } else { 0 };
        let idle = |member: &Member| Load { experts: 0, finish_us: member.costs.call_us };
        let mut loads: Vec<_> = self.members.iter().map(idle).collect();
        let mut shares = vec![Selections::default(); self.members.len()];
        for run in runs {
            let finish_us = |member: usize| {
                let ExpertGroupMember { expert_us, row_us, .. } = self.members[member].costs;
                loads[member].finish_us + expert_us + (run.len() - 1) as f64 * row_us
            };
            let has_enough = |member: usize| loads[member].experts >= min_experts;
            let best = candidates(run).min_by(|&a, &b| {
                has_enough(a).cmp(&has_enough(b)).then(finish_us(a).total_cmp(&finish_us(b)))
            });
            let member = best.ok_or(expert_of(&run[0]))?;
            loads[member] =
                Load { experts: loads[member].experts + 1, finish_us: finish_us(member) };
            let share = &mut shares[member];
            share.experts.extend(run.iter().map(expert_of));
            share.sources.extend(run.iter().map(|slot| slot / top_k as u32));
            share.slots.extend(run);
        }
        Ok(shares)
    }
}

#[cfg(test)]
mod tests {
    use covey_proto::peer::ExpertShare;

    use super::*;

    /// Makes a group of a stage and a worker, each of which takes 100 µs for an expert.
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
        ExpertGroup::new(&plan, &members, 8)
    }

    const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    fn counts(expert_group: &ExpertGroup) -> Vec<usize> {
        expert_group.divide(&ALL, 8).unwrap().iter().map(|share| share.slots.len()).collect()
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
        let shares = expert_group.divide(&[2, 1, 3, 2], 2).unwrap();
        let worker =
            Selections { experts: vec![2, 2, 3], sources: vec![0, 1, 1], slots: vec![0, 3, 2] };
        assert_eq!((&shares[0].slots[..], &shares[1]), (&[1][..], &worker));
        assert_eq!(expert_group.divide(&[1, 5], 2), Err(5));
    }
}
