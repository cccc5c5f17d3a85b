//! Decides which `Assign` stands for each pipeline, which shards it gives this node, and what the
//! node reports of them. There is no I/O and no clock here.
//!
//! A *shard* is what one device holds for its rank of one stage of a plan, or for its expert worker if it has no
//! stage. A device may hold several stages of one plan, and then has a shard for each.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use covey_model::{Rank, Shares};
use covey_proto::{
    DeviceId, Epoch, Failure, FailureKind, MAX_STEP_ROWS, NodeId, PipelineId,
    peer::{
        Assign, ExpertShare, KvMigration, Plan, PlannedStage, Progress, StageReport,
        stage_report::State,
    },
};

/// The epochs of this many released pipelines are remembered. Beyond that, the oldest is forgotten.
const MAX_RELEASED: usize = 1024;

/// A node takes no more shards of one plan than this, since each has a copy of the plan and a task.
const MAX_SHARDS: usize = 256;

/// A stage whose steps wait, for experts that are held apart or in gathers, has buffers for this many
/// steps of [`MAX_STEP_ROWS`]. Any other stage has them for one.
const WAITING_STEP_BUFFERS: usize = 2;

/// One shard of one plan, as this node is told to hold it.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The epoch under which the plan runs.
    pub epoch: Epoch,
    /// The whole plan.
    pub plan: Plan,
    /// The KV that the plan takes over from the one before it.
    pub kv_migration: Option<KvMigration>,
    /// The device that holds the shard.
    pub device: DeviceId,
    /// The stage's index in the plan. A shard that only computes experts has none.
    pub stage: Option<usize>,
    /// The stage's layers. The range is empty if there is no stage.
    pub layers: Range<usize>,
    /// The device's place among the stage's ranks, with the shares of all.
    pub rank: Rank,
    /// The most tokens that one step may have.
    pub max_step_rows: usize,
    /// How many steps the stage works on at once.
    pub concurrent_steps: usize,
}

/// Names a loaded shard. An epoch belongs to one plan of one pipeline, so messages on a token's way
/// need not carry the pipeline's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardKey {
    /// The epoch under which the shard's plan runs.
    pub epoch: Epoch,
    /// The stage's index in the plan. A shard that only computes experts has none.
    pub stage: Option<usize>,
}

/// A shard's place among this node's shards of one pipeline. It stays the same when a new plan
/// renumbers the stages, so the shard at a position inherits the weights and KV of the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardPosition {
    /// The device's number on this node.
    pub device: u32,
    /// How many earlier stages of the plan are on the same device.
    pub ordinal: usize,
}

impl ShardKey {
    /// The keys that the shards of one plan can have.
    pub fn all_of(epoch: Epoch) -> std::ops::RangeInclusive<Self> {
        Self { epoch, stage: None }..=Self { epoch, stage: Some(usize::MAX) }
    }
}

impl Assignment {
    /// The key by which steps and expert replies find the shard.
    pub fn key(&self) -> ShardKey {
        ShardKey { epoch: self.epoch, stage: self.stage }
    }

    /// The position at which the shard is loaded.
    pub fn position(&self) -> ShardPosition {
        let earlier = self.plan.stages.iter().take(self.stage.unwrap_or(0));
        let ordinal = earlier.filter(|stage| stage.devices().any(|own| own == self.device)).count();
        ShardPosition { device: self.device.number, ordinal }
    }

    /// The experts that the device holds apart from their layers, and the heat of all experts.
    pub fn share(&self) -> Option<(&ExpertShare, &[f32])> {
        let share = self.plan.shares().find(|share| share.device_id() == self.device)?;
        Some((share, &self.plan.experts.as_ref()?.heat))
    }
}

/// What an `Assign` changes.
#[derive(Debug, PartialEq)]
pub enum Change {
    /// The message is stale, or a repeat.
    Nothing,
    /// The node holds nothing of the pipeline from now on.
    Release,
    /// The node holds these shards from now on: its stages in order, and then its expert workers.
    /// There are none if the plan is malformed, and the report then says why.
    Hold(Vec<Assignment>),
}

/// The latest assignment of each pipeline on this node.
pub struct HeldAssignments {
    me: NodeId,
    held: BTreeMap<PipelineId, HeldPipeline>,
    /// The epoch that released each pipeline, so that an older `Assign` cannot bring it back.
    released: BTreeMap<PipelineId, Epoch>,
}

struct HeldPipeline {
    report: StageReport,
    unready_shards: usize,
}

impl HeldAssignments {
    /// The assignments of the node `me`, which holds nothing yet.
    pub fn new(me: NodeId) -> Self {
        Self { me, held: BTreeMap::new(), released: BTreeMap::new() }
    }

    /// Takes an `Assign` if its epoch is the latest that this node has seen for the pipeline.
    pub fn handle_assign(&mut self, assign: Assign) -> Change {
        let (Some(pipeline), Some(epoch)) = (assign.pipeline.clone(), assign.epoch) else {
            return Change::Nothing;
        };
        let held_epoch = self.held.get(&pipeline).and_then(|held| held.report.epoch);
        if Some(epoch) <= held_epoch.or(self.released.get(&pipeline).copied()) {
            return Change::Nothing;
        }
        let (shards, state) = match self.own_shards(&assign, epoch) {
            Ok(shards) if shards.is_empty() => {
                self.release(pipeline, epoch);
                return Change::Release;
            }
            Ok(shards) => {
                let progress = Progress { activity: "loading".into(), ..Progress::default() };
                (shards, State::Loading(progress))
            }
            Err(failure) => (Vec::new(), State::Failed(failure)),
        };
        self.released.remove(&pipeline);
        let report = StageReport {
            pipeline: assign.pipeline,
            epoch: assign.epoch,
            // Every heartbeat repeats the report, and the lists of experts are long.
            plan: assign.plan.map(|plan| Plan { experts: None, ..plan }),
            state: Some(state),
        };
        self.held.insert(pipeline, HeldPipeline { report, unready_shards: shards.len() });
        Change::Hold(shards)
    }

    /// Records how far a shard has come. News of a replaced assignment is dropped, and so is progress
    /// that arrives after the outcome. A pipeline is ready once each of its shards has said so.
    pub fn handle_state(&mut self, pipeline: &PipelineId, epoch: Epoch, state: State) {
        if let Some(held) = self.held.get_mut(pipeline)
            && held.report.epoch == Some(epoch)
            && matches!(held.report.state, Some(State::Loading(_)))
        {
            let is_ready = matches!(state, State::Ready(_));
            held.unready_shards -= usize::from(is_ready);
            if !is_ready || held.unready_shards == 0 {
                held.report.state = Some(state);
            }
        }
    }

    /// The reports that belong in this node's heartbeat.
    pub fn reports(&self) -> Vec<StageReport> {
        self.held.values().map(|held| held.report.clone()).collect()
    }

    fn release(&mut self, pipeline: PipelineId, epoch: Epoch) {
        self.held.remove(&pipeline);
        self.released.insert(pipeline, epoch);
        if self.released.len() > MAX_RELEASED {
            let oldest = self.released.values().min().copied();
            self.released.retain(|_, epoch| Some(*epoch) != oldest);
        }
    }

    fn own_shards(&self, assign: &Assign, epoch: Epoch) -> Result<Vec<Assignment>, Failure> {
        let Some(plan) = &assign.plan else { return Ok(Vec::new()) };
        let limits = assign.step_limits.unwrap_or_default();
        let without_stage = |device, rank: Rank| {
            // The coordinator chooses the limits, but they must fit the buffers that a shard reserves.
            let waits = plan.experts.is_some() || !rank.is_alone();
            let buffers = if waits { WAITING_STEP_BUFFERS } else { 1 };
            let concurrent_steps = (limits.concurrent_steps as usize).clamp(1, buffers);
            let room_rows = MAX_STEP_ROWS as usize * buffers / concurrent_steps;
            Assignment {
                epoch,
                plan: plan.clone(),
                kv_migration: assign.kv_migration,
                device,
                stage: None,
                layers: 0..0,
                rank,
                max_step_rows: (limits.max_rows as usize).clamp(MAX_STEP_ROWS as usize, room_rows),
                concurrent_steps,
            }
        };

        let mut shards = Vec::new();
        for (index, stage) in plan.stages.iter().enumerate() {
            let shares = checked_shares(stage)?;
            let own = stage.devices().zip(shares.ranks()).find(|(own, _)| own.node == self.me);
            if let Some((device, rank)) = own.filter(|_| shards.len() < MAX_SHARDS) {
                let layers = stage.layers();
                shards.push(Assignment {
                    stage: Some(index),
                    layers,
                    ..without_stage(device, rank)
                });
            }
        }
        for device in plan.shares().map(|share| share.device_id()) {
            let is_new = shards.iter().all(|shard| shard.device != device);
            if device.node == self.me && is_new && shards.len() < MAX_SHARDS {
                shards.push(without_stage(device, Rank::default()));
            }
        }
        Ok(shards)
    }
}

/// The shares of a stage's ranks, which must be on distinct nodes.
fn checked_shares(stage: &PlannedStage) -> Result<Shares, Failure> {
    let shares = Shares::new(stage.shares().collect())
        .map_err(|error| Failure::new(FailureKind::Invalid, error))?;
    if stage.nodes().collect::<BTreeSet<_>>().len() < shares.count() {
        return Err(Failure::new(FailureKind::Invalid, "a stage has two ranks on one node"));
    }
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use covey_proto::peer::{StageRank, StepLimits, stage_report::Ready};

    use super::*;

    fn node(n: u8) -> NodeId {
        NodeId::from_key([n; 32])
    }

    fn epoch(term: u64, counter: u64) -> Epoch {
        Epoch { term, coordinator: Some(node(9)), counter }
    }

    fn pipeline() -> PipelineId {
        PipelineId::serving("m")
    }

    /// Each of `nodes` gets a stage of two layers.
    fn assign(epoch: Epoch, nodes: &[u8]) -> Assign {
        let stage = |(&n, index): (&u8, u32)| {
            PlannedStage::on(DeviceId::cpu(node(n)), 2 * index..2 * index + 2)
        };
        let plan = Plan { stages: nodes.iter().zip(0..).map(stage).collect(), ..Plan::default() };
        Assign {
            pipeline: Some(pipeline()),
            epoch: Some(epoch),
            plan: Some(plan),
            ..Assign::default()
        }
    }

    fn hold(assignments: &mut HeldAssignments, assign: Assign) -> Vec<Assignment> {
        match assignments.handle_assign(assign) {
            Change::Hold(shards) => shards,
            other => panic!("the assignment was not taken: {other:?}"),
        }
    }

    fn is_ready(assignments: &HeldAssignments) -> bool {
        matches!(assignments.reports()[0].state, Some(State::Ready(_)))
    }

    #[test]
    fn only_a_later_epoch_changes_anything_even_after_a_release() {
        let mut assignments = HeldAssignments::new(node(1));
        let own = hold(&mut assignments, assign(epoch(2, 5), &[0, 1, 2]));
        assert_eq!((&own[0].layers, own[0].stage), (&(2..4), Some(1)));
        for stale in [epoch(2, 5), epoch(2, 4), epoch(1, 99)] {
            assert_eq!(assignments.handle_assign(assign(stale, &[1])), Change::Nothing);
            assert_eq!(assignments.handle_assign(assign(stale, &[0])), Change::Nothing);
        }
        assert_eq!(assignments.handle_assign(assign(epoch(3, 1), &[0])), Change::Release);
        assert_eq!(assignments.handle_assign(assign(epoch(2, 6), &[1])), Change::Nothing);
        assert_eq!(assignments.reports(), []);
    }

    #[test]
    fn the_pipelines_of_one_model_have_epochs_of_their_own() {
        let mut assignments = HeldAssignments::new(node(1));
        hold(&mut assignments, assign(epoch(1, 2), &[1]));
        let draft = Some(PipelineId::drafting("m"));
        hold(&mut assignments, Assign { pipeline: draft, ..assign(epoch(1, 1), &[1]) });
        assert_eq!(assignments.reports().len(), 2);
    }

    #[test]
    fn news_of_a_replaced_assignment_and_late_progress_are_dropped() {
        let mut assignments = HeldAssignments::new(node(1));
        assignments.handle_assign(assign(epoch(1, 1), &[1]));
        assignments.handle_assign(assign(epoch(1, 2), &[1]));
        assignments.handle_state(&pipeline(), epoch(1, 1), State::Ready(Ready {}));
        assert!(matches!(assignments.reports()[0].state, Some(State::Loading(_))));
        assignments.handle_state(&pipeline(), epoch(1, 2), State::Ready(Ready {}));
        assignments.handle_state(&pipeline(), epoch(1, 2), State::Loading(Progress::default()));
        assert!(is_ready(&assignments));
    }

    #[test]
    fn a_node_with_two_shards_is_ready_when_both_are() {
        let mut assignments = HeldAssignments::new(node(1));
        let mut both = assign(epoch(1, 1), &[1, 1]);
        both.plan.as_mut().unwrap().stages[0].ranks[0].device = 1;
        let own = hold(&mut assignments, both);
        assert_eq!((own[0].device.number, own[1].device.number), (1, 0));
        for is_last in [false, true] {
            assignments.handle_state(&pipeline(), epoch(1, 1), State::Ready(Ready {}));
            assert_eq!(is_ready(&assignments), is_last);
        }
    }

    #[test]
    fn a_shard_keeps_its_slot_when_the_stages_are_renumbered() {
        let mut assignments = HeldAssignments::new(node(1));
        let before = hold(&mut assignments, assign(epoch(1, 1), &[0, 1, 0, 1]));
        let after = hold(&mut assignments, assign(epoch(1, 2), &[1]));
        assert_eq!([before[0].stage, before[1].stage, after[0].stage], [1, 3, 0].map(Some));
        assert_eq!(before[0].position(), after[0].position());
        assert_ne!(before[0].position(), before[1].position());
    }

    #[test]
    fn step_limits_never_exceed_a_shards_buffers() {
        let step_limits = Some(StepLimits { max_rows: u32::MAX, concurrent_steps: u32::MAX });
        let greedy = Assign { step_limits, ..assign(epoch(1, 1), &[1]) };
        let own = hold(&mut HeldAssignments::new(node(1)), greedy);
        assert_eq!((own[0].max_step_rows, own[0].concurrent_steps), (MAX_STEP_ROWS as usize, 1));
    }

    fn assign_group(ranks: &[(u8, u32)]) -> Assign {
        let step_limits = Some(StepLimits { max_rows: MAX_STEP_ROWS, concurrent_steps: 2 });
        let mut assign = Assign { step_limits, ..assign(epoch(1, 1), &[0, 1]) };
        let rank = |&(n, share)| StageRank::new(DeviceId::cpu(node(n)), share);
        assign.plan.as_mut().unwrap().stages[0].ranks = ranks.iter().map(rank).collect();
        assign
    }

    #[test]
    fn a_rank_knows_its_place_and_only_a_group_overlaps_steps() {
        let own = hold(&mut HeldAssignments::new(node(1)), assign_group(&[(0, 3), (1, 2)]));
        assert_eq!((own[0].rank.index(), own[0].rank.shares().weights()), (1, &[3, 2][..]));
        assert_eq!([own[0].concurrent_steps, own[1].concurrent_steps], [2, 1]);
        assert_eq!([own[0].position().ordinal, own[1].position().ordinal], [0, 1]);
    }

    #[test]
    fn a_malformed_group_is_reported_as_a_failure() {
        let too_many: Vec<_> = (0..=64).map(|n| (n, 1)).collect();
        for ranks in [&[][..], &[(1, 1), (1, 1)], &[(0, 0), (1, 1)], &too_many] {
            let mut assignments = HeldAssignments::new(node(1));
            assert_eq!(hold(&mut assignments, assign_group(ranks)), []);
            assert!(matches!(assignments.reports()[0].state, Some(State::Failed(_))), "{ranks:?}");
        }
    }

    #[test]
    fn the_memory_of_released_pipelines_is_bounded() {
        let mut assignments = HeldAssignments::new(node(1));
        let numbered = |n: u64| PipelineId::serving(&n.to_string());
        for n in 0..MAX_RELEASED as u64 + 5 {
            let pipeline = Some(numbered(n));
            assignments.handle_assign(Assign { pipeline, ..assign(epoch(1, n), &[]) });
        }
        assert_eq!(assignments.released.len(), MAX_RELEASED);
        assert!(!assignments.released.contains_key(&numbered(4)));
        assert!(assignments.released.contains_key(&numbered(5)));
    }
}
