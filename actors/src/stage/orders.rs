//! The epoch check: which order stands for each model, and what to report of it. It has no I/O and
//! no clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use covey_proto::{
    DeviceId, Epoch, NodeId,
    peer::{Assign, ExpertShare, KvMigration, Plan, Progress, StageReport, stage_report::State},
};

/// How many released models' epochs are remembered. Beyond this, the oldest is forgotten.
const MAX_RELEASED: usize = 1024;

/// One device's part in one plan.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The plan's.
    pub epoch: Epoch,
    /// The whole plan.
    pub plan: Plan,
    /// The state that it takes over.
    pub kv_migration: Option<KvMigration>,
    /// Whose part it is.
    pub device: DeviceId,
    /// Its place among the stages. An expert worker alone has none, and no layers.
    pub stage: Option<usize>,
    /// Those of its stage.
    pub layers: Range<usize>,
    /// Who gets the activations. The last stage has nobody.
    pub next: Option<DeviceId>,
}

impl Assignment {
    /// The experts that it holds apart from their layers, and the heat of all experts.
    pub fn share(&self) -> Option<(&ExpertShare, &[f32])> {
        let share = self.plan.shares().find(|share| share.device_id() == self.device)?;
        Some((share, &self.plan.experts.as_ref()?.heat))
    }
}

/// What an `Assign` changes.
#[derive(Debug, PartialEq)]
pub enum Change {
    /// It is stale, or a repeat.
    Nothing,
    /// The node holds nothing of the model from now on.
    Release,
    /// It holds these, one for each device that has a part.
    Hold(Vec<Assignment>),
}

/// The latest order for each model.
pub struct Assignments {
    me: NodeId,
    /// With how many of its parts have yet to be ready.
    held: BTreeMap<String, (StageReport, usize)>,
    released: BTreeMap<String, Epoch>,
}

impl Assignments {
    /// For the node `me`, which holds nothing yet.
    pub fn new(me: NodeId) -> Self {
        Self { me, held: BTreeMap::new(), released: BTreeMap::new() }
    }

    /// Takes an order if its epoch is the latest.
    pub fn handle_assign(&mut self, Assign { model, epoch, plan, kv_migration }: Assign) -> Change {
        let held = self.held.get(&model).and_then(|(report, _)| report.epoch);
        let last = held.or(self.released.get(&model).copied());
        let Some(epoch) = epoch.filter(|&epoch| Some(epoch) > last) else { return Change::Nothing };
        let orders = self.parts_in(&plan.unwrap_or_default(), epoch, kv_migration);
        let Some(order) = orders.first() else {
            self.held.remove(&model);
            self.released.insert(model, epoch);
            if self.released.len() > MAX_RELEASED {
                let oldest = self.released.values().min().copied();
                self.released.retain(|_, epoch| Some(*epoch) != oldest);
            }
            return Change::Release;
        };
        self.released.remove(&model);
        let progress = Progress { activity: "loading".into(), ..Progress::default() };
        // Every heartbeat repeats the report, and the lists of experts are long.
        let plan = Some(Plan { experts: None, ..order.plan.clone() });
        let state = Some(State::Loading(progress));
        let report = StageReport { model: model.clone(), epoch: Some(epoch), plan, state };
        self.held.insert(model, (report, orders.len()));
        Change::Hold(orders)
    }

    /// Records how far an order has come. News of a replaced order is dropped, and so is progress
    /// that arrives after the outcome. A model is ready once each of its parts has said so.
    pub fn handle_state(&mut self, model: &str, epoch: Epoch, state: State) {
        if let Some((report, unready)) = self.held.get_mut(model)
            && report.epoch == Some(epoch)
            && matches!(report.state, Some(State::Loading(_)))
        {
            let is_ready = matches!(state, State::Ready(_));
            *unready -= usize::from(is_ready);
            if !is_ready || *unready == 0 {
                report.state = Some(state);
            }
        }
    }

    /// What belongs in the heartbeat.
    pub fn reports(&self) -> Vec<StageReport> {
        self.held.values().map(|(report, _)| report.clone()).collect()
    }

    fn parts_in(
        &self,
        plan: &Plan,
        epoch: Epoch,
        kv_migration: Option<KvMigration>,
    ) -> Vec<Assignment> {
        let order = |device| {
            let stage = plan.stages.iter().position(|stage| stage.device_id() == device);
            let layers = stage.map(|index| plan.stages[index]).unwrap_or_default().layers();
            let next = stage.and_then(|index| Some(plan.stages.get(index + 1)?.device_id()));
            Assignment {
                epoch,
                plan: plan.clone(),
                kv_migration: kv_migration.clone(),
                device,
                stage,
                layers,
                next,
            }
        };
        let stages = plan.stages.iter().map(|stage| stage.device_id());
        let all: BTreeSet<_> = stages.chain(plan.shares().map(|share| share.device_id())).collect();
        all.into_iter().filter(|device| device.node == self.me).map(order).collect()
    }
}

#[cfg(test)]
mod tests {
    use covey_proto::peer::{PlannedStage, stage_report::Ready};

    use super::*;

    fn node(n: u8) -> NodeId {
        NodeId::from_key([n; 32])
    }

    fn epoch(term: u64, counter: u64) -> Epoch {
        Epoch { term, coordinator: Some(node(9)), counter }
    }

    /// Each of `nodes` gets two layers.
    fn assign(epoch: Epoch, nodes: &[u8]) -> Assign {
        let stage = |(&n, index): (&u8, u32)| PlannedStage {
            node: Some(node(n)),
            first_layer: 2 * index,
            end_layer: 2 * index + 2,
            device: 0,
        };
        let plan = Plan { stages: nodes.iter().zip(0..).map(stage).collect(), ..Plan::default() };
        Assign { model: "m".into(), epoch: Some(epoch), plan: Some(plan), kv_migration: None }
    }

    #[test]
    fn only_a_later_epoch_changes_anything_even_after_a_release() {
        let mut orders = Assignments::new(node(1));
        let Change::Hold(own) = orders.handle_assign(assign(epoch(2, 5), &[0, 1, 2])) else {
            panic!("the first order was not taken")
        };
        assert_eq!((&own[0].layers, own[0].next), (&(2..4), Some(DeviceId::cpu(node(2)))));
        for stale in [epoch(2, 5), epoch(2, 4), epoch(1, 99)] {
            assert_eq!(orders.handle_assign(assign(stale, &[1])), Change::Nothing);
            assert_eq!(orders.handle_assign(assign(stale, &[0])), Change::Nothing);
        }
        assert_eq!(orders.handle_assign(assign(epoch(3, 1), &[0])), Change::Release);
        assert_eq!(orders.handle_assign(assign(epoch(2, 6), &[1])), Change::Nothing);
        assert_eq!(orders.reports(), []);
    }

    #[test]
    fn news_of_a_replaced_order_and_late_progress_are_dropped() {
        let mut orders = Assignments::new(node(1));
        orders.handle_assign(assign(epoch(1, 1), &[1]));
        orders.handle_assign(assign(epoch(1, 2), &[1]));
        orders.handle_state("m", epoch(1, 1), State::Ready(Ready {}));
        assert!(matches!(orders.reports()[0].state, Some(State::Loading(_))));
        orders.handle_state("m", epoch(1, 2), State::Ready(Ready {}));
        orders.handle_state("m", epoch(1, 2), State::Loading(Progress::default()));
        assert!(matches!(orders.reports()[0].state, Some(State::Ready(_))));
    }

    #[test]
    fn a_node_with_two_parts_is_ready_when_both_are() {
        let mut orders = Assignments::new(node(1));
        let mut both = assign(epoch(1, 1), &[1, 1]);
        both.plan.as_mut().unwrap().stages[0].device = 1;
        let Change::Hold(own) = orders.handle_assign(both) else { panic!("it was not taken") };
        assert_eq!((own[1].device.number, own[1].next), (1, Some(own[0].device)));
        for is_last in [false, true] {
            orders.handle_state("m", epoch(1, 1), State::Ready(Ready {}));
            assert_eq!(matches!(orders.reports()[0].state, Some(State::Ready(_))), is_last);
        }
    }

    #[test]
    fn the_memory_of_released_models_is_bounded() {
        let mut orders = Assignments::new(node(1));
        for n in 0..MAX_RELEASED as u64 + 5 {
            orders.handle_assign(Assign { model: n.to_string(), ..assign(epoch(1, n), &[]) });
        }
        assert_eq!(orders.released.len(), MAX_RELEASED);
        assert!(!orders.released.contains_key("4") && orders.released.contains_key("5"));
    }
}
