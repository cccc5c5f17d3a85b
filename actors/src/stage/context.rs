//! What all steps on one rank of a stage share: its peers, its experts, and where its output goes.

use std::{collections::VecDeque, sync::Arc};

use covey_device::{Finished, ModelRunner};
use covey_proto::{
    DeviceId, Epoch, NodeId,
    peer::{ExpertHits, Step, StepResult, StepStats, Traffic},
};

use super::{
    assignments::Assignment,
    group::{Abort, TensorGroup},
    message::{Transmit, step_refusal},
    step::Payload,
};
use crate::{
    experts::{Dispatcher, ExpertCounts, ExpertGroup, wire_hits},
    mesh::BufferPool,
};

pub(super) struct StageContext {
    device: DeviceId,
    epoch: Epoch,
    /// The nodes of the next stage's ranks. The last stage has none.
    next_nodes: Vec<NodeId>,
    counts: Arc<ExpertCounts>,
    pub group: TensorGroup,
    /// This is present when the experts are held apart from their layers.
    pub dispatcher: Option<Dispatcher>,
    /// The activations of the step that is beginning.
    pub activations: Vec<f32>,
    /// The memory of the activations that leave.
    pub buffers: BufferPool,
    /// The steps and results that have yet to be sent. The driver takes them after each input.
    outbox: VecDeque<Transmit>,
}

impl StageContext {
    pub fn new(
        assignment: &Assignment,
        runner: &mut dyn ModelRunner,
        counts: Arc<ExpertCounts>,
    ) -> Self {
        let Assignment { epoch, device, ref plan, .. } = *assignment;
        let stage = assignment.stage.unwrap_or_default();
        let dispatcher = plan.experts.as_ref().zip(runner.experts()).map(|(plan, own)| {
            let shape = own.shape();
            let members = plan.expert_groups.get(stage).map_or(&[][..], |group| &group.members);
            Dispatcher::new(ExpertGroup::new(plan, members, shape.count), shape.width)
        });
        let nodes_of = |stage: usize| plan.stages.get(stage).map(|stage| stage.nodes().collect());
        let nodes = nodes_of(stage).unwrap_or_else(|| vec![device.node]);
        Self {
            device,
            epoch,
            next_nodes: nodes_of(stage + 1).unwrap_or_default(),
            counts,
            group: TensorGroup::new(epoch, stage as u32, nodes, assignment.rank.index()),
            dispatcher,
            activations: Vec::new(),
            buffers: BufferPool::default(),
            outbox: VecDeque::new(),
        }
    }

    /// Whether this is the rank that samples.
    pub fn samples(&self) -> bool {
        self.next_nodes.is_empty() && self.group.is_first()
    }

    /// Adds a step's expert choices to its statistics and to the usage history. All ranks make the same
    /// choices, so only the first calls this.
    pub fn count_choices(&self, step: &Step, finished: &Finished<'_>, stats: &mut StepStats) {
        if finished.choices.is_empty() {
            return;
        }
        let DeviceId { node, number: device } = self.device;
        stats.add_hits(ExpertHits { node: Some(node), device, ..wire_hits(finished.hits) });
        // A probe's choices are no part of the usage history.
        if !step.is_probe() {
            for choice in finished.choices {
                self.counts.add(choice.expert, step.spans[choice.span as usize].is_holdout);
            }
        }
    }

    /// Queues the step for each rank of the next stage, or its result if this stage is the last.
    pub fn send_on(&mut self, mut step: Step, payload: Payload) {
        match payload {
            Payload::Activations(activations) => {
                // What one stage sends, the next receives.
                let bytes = (activations.len() * self.next_nodes.len()) as u64;
                let hop = Traffic { transfer_us: 0, sent_bytes: bytes, received_bytes: bytes };
                step.stats.get_or_insert_default().traffic.get_or_insert_default().add(hop);
                step.stage += 1;
                step.activations = activations;
                step.for_ranks(&self.next_nodes, |to, step| {
                    self.outbox.push_back(Transmit { to, body: step.into() });
                });
            }
            Payload::Results(spans) => {
                let Step { epoch, id, stats, cache_ops, .. } = step;
                let import_failure = cache_ops.and_then(|ops| ops.import_failure);
                let result =
                    StepResult { epoch, id, spans, stats, import_failure, ..StepResult::default() };
                let to = self.epoch.coordinator.unwrap_or_default();
                self.outbox.push_back(Transmit { to, body: result.into() });
            }
        }
    }

    /// Tells the engine that a step goes no further, if that is this rank's job.
    pub fn report_abort(&mut self, step: u64, abort: Abort) {
        if self.group.reports(&abort) {
            let Abort { failure, stalled_node } = abort;
            self.outbox.push_back(step_refusal(self.epoch, step, failure, stalled_node));
        }
    }

    /// Gives the next message to send. Those for other ranks go first, since each of them waits.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.group.poll_transmit().or_else(|| self.outbox.pop_front())
    }
}
