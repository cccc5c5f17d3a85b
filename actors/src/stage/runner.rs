//! The steps inside one stage. There is no I/O and no clock here.
//!
//! While one step waits for its experts, the next one runs. It never enters a layer before the step
//! ahead of it has written that layer's KV, and steps leave in the order in which they came.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use covey_device::{ExpertRunner, Finished, ModelRunner, PassId};
use covey_model::Yield;
use covey_proto::{
    DeviceId, Epoch, Failure, FailureKind, NodeId,
    peer::{ExpertHits, ExpertReply, Step, StepStats},
};

use super::{
    assignments::Assignment,
    message::{Transmit, step_refusal},
    step::{Payload, SamplerInputs, begin_trace, next_message, take_activations, with_step},
};
use crate::{
    experts::{Dispatcher, ExpertCounts, ExpertDispatch, ExpertGroup, wire_hits},
    failures::runner_failure,
    kv::{ExportTable, KvTransfers},
    traces,
};

/// A scheduler keeps a few steps in flight. Beyond this many on one stage, a step fails.
const MAX_QUEUED_STEPS: usize = 256;

/// Takes one stage's steps through a [`ModelRunner`].
pub(super) struct StageRunner {
    context: StageContext,
    /// The exports and imports, which the step at the head of the queue does before it gets a pass.
    pub transfers: KvTransfers,
    /// The steps that wait for a pass, with their times of arrival.
    queued: VecDeque<(Step, Duration)>,
    /// The steps that have a pass, oldest first.
    in_flight: VecDeque<InFlightStep>,
    idle_passes: Vec<PassId>,
    /// The activations of the step that is beginning.
    activations: Vec<f32>,
}

/// What all steps of a stage share.
struct StageContext {
    device: DeviceId,
    epoch: Epoch,
    /// The node that gets the output: that of the next stage, or that of the model's engine.
    next: NodeId,
    /// Whether this is the rank that samples.
    samples: bool,
    counts: Arc<ExpertCounts>,
    /// This is present when the experts are held apart from their layers.
    dispatcher: Option<Dispatcher>,
}

struct InFlightStep {
    step: Step,
    inputs: SamplerInputs,
    pass: Pass,
    arrived_at: Duration,
    /// The time at which the step got its pass.
    started_at: Duration,
    trace: traces::Shared,
}

/// The part of a step that changes as it runs.
struct Pass {
    id: PassId,
    state: PassState,
    stats: StepStats,
}

enum PassState {
    NotBegun,
    /// The pass can be resumed. It may be blocked by the step ahead, or may wait for that to leave.
    Resumable,
    AwaitingExperts(ExpertDispatch),
    /// The step is ready to leave, with its output or the reason why it has none.
    Ended(Result<Payload, Failure>),
}

/// A step's place in the order of the steps in flight.
#[derive(Clone, Copy)]
struct Turn {
    /// The first layer that a step ahead has yet to pass.
    layer_limit: usize,
    /// Only the oldest step may finish, since finishing can write KV too.
    is_oldest: bool,
}

impl StageRunner {
    /// Makes the runner of an assignment's stage, whose model runner has this many passes.
    pub fn new(
        assignment: &Assignment,
        runner: &mut dyn ModelRunner,
        exports: ExportTable,
        passes: usize,
        counts: Arc<ExpertCounts>,
    ) -> Self {
        let Assignment { epoch, device, .. } = *assignment;
        let dispatcher =
            assignment.plan.experts.as_ref().zip(runner.experts()).map(|(plan, own)| {
                let shape = own.shape();
                let group = assignment.stage.and_then(|stage| plan.expert_groups.get(stage));
                let members = group.map_or(&[][..], |group| &group.members);
                Dispatcher::new(ExpertGroup::new(plan, members, shape.count), shape.width)
            });
        let next = assignment.next.map(|next| next.node).or(epoch.coordinator).unwrap_or_default();
        Self {
            context: StageContext {
                device,
                epoch,
                next,
                samples: assignment.next.is_none(),
                counts,
                dispatcher,
            },
            transfers: KvTransfers::new(exports),
            queued: VecDeque::new(),
            in_flight: VecDeque::new(),
            idle_passes: (0..passes).map(PassId).collect(),
            activations: Vec::new(),
        }
    }

    /// Queues a step that arrived at `now`.
    pub fn handle_step(&mut self, step: Step, now: Duration) -> Result<(), Failure> {
        if self.queued.len() >= MAX_QUEUED_STEPS {
            return Err(Failure::new(FailureKind::Overloaded, "a stage has too many steps"));
        }
        self.queued.push_back((step, now));
        Ok(())
    }

    /// Takes a worker's reply that arrived at `now`. A reply that no step waits for is dropped.
    pub fn handle_reply(
        &mut self,
        experts: &mut dyn ExpertRunner,
        from: NodeId,
        reply: ExpertReply,
        now: Duration,
    ) {
        let Some(dispatcher) = &mut self.context.dispatcher else { return };
        for InFlightStep { pass: Pass { state, stats, .. }, .. } in &mut self.in_flight {
            if let PassState::AwaitingExperts(dispatch) = state
                && dispatch.awaits(from, &reply)
            {
                if let Err(failure) = dispatcher.handle_reply(dispatch, reply, experts, stats, now)
                {
                    *state = PassState::Ended(Err(failure));
                }
                return;
            }
        }
    }

    /// Runs steps until there is a message to send, and says whether there is one.
    pub fn compute(&mut self, runner: &mut dyn ModelRunner, now: Duration) -> bool {
        while !self.idle_passes.is_empty()
            && let Some((next, _)) = self.queued.front_mut()
            && self.transfers.prepare(next, runner, self.in_flight.is_empty())
            && let Some(pass) = self.idle_passes.pop()
            && let Some((step, arrived_at)) = self.queued.pop_front()
        {
            self.in_flight.push_back(InFlightStep::new(step, pass, arrived_at, now));
        }
        let mut turn = Turn { layer_limit: usize::MAX, is_oldest: true };
        for step in &mut self.in_flight {
            if let Err(failure) = self.context.advance(step, runner, turn, &mut self.activations) {
                step.pass.state = PassState::Ended(Err(failure));
            }
            match &step.pass.state {
                PassState::Ended(_) if turn.is_oldest => return true,
                PassState::AwaitingExperts(dispatch) if dispatch.has_unsent_calls() => return true,
                _ => {}
            }
            let layer_limit = turn.layer_limit.min(runner.frontier(step.pass.id));
            turn = Turn { layer_limit, is_oldest: false };
        }
        false
    }

    /// Gives the next expert call to send, or else the oldest step if it has ended.
    pub fn poll_transmit(&mut self, now: Duration) -> Option<Transmit> {
        for step in &mut self.in_flight {
            if let PassState::AwaitingExperts(dispatch) = &mut step.pass.state
                && let Some((to, call)) = dispatch.poll_call(now)
            {
                return Some(Transmit { to, body: call.into() });
            }
        }
        let step =
            self.in_flight.pop_front_if(|step| matches!(step.pass.state, PassState::Ended(_)))?;
        self.idle_passes.push(step.pass.id);
        self.context.depart(step, now)
    }
}

impl InFlightStep {
    fn new(mut step: Step, id: PassId, arrived_at: Duration, now: Duration) -> Self {
        let trace = begin_trace(&mut step);
        let stats = step.stats.take().unwrap_or_default();
        let pass = Pass { id, state: PassState::NotBegun, stats };
        Self { step, inputs: SamplerInputs::default(), pass, arrived_at, started_at: now, trace }
    }
}

impl StageContext {
    /// Takes a step as far as it can go now.
    ///
    /// The model runner reads a step only to begin it and to finish it. So a step is converted from
    /// its wire form once, and once more at its end only if it has had to wait.
    fn advance(
        &mut self,
        InFlightStep { step: wire, inputs, pass, .. }: &mut InFlightStep,
        runner: &mut dyn ModelRunner,
        turn: Turn,
        activations: &mut Vec<f32>,
    ) -> Result<(), Failure> {
        if matches!(pass.state, PassState::NotBegun) {
            take_activations(wire, activations)?;
            if self.samples {
                *inputs = SamplerInputs::decode(wire)?;
            }
            with_step(wire, activations, inputs, |step| {
                runner.begin(pass.id, step).map_err(runner_failure)?;
                pass.state = PassState::Resumable;
                if self.run_layers(wire, pass, runner, turn)? {
                    self.finish(wire, step, pass, runner)?;
                }
                Ok(())
            })
        } else if self.run_layers(wire, pass, runner, turn)? {
            with_step(wire, &[], inputs, |step| self.finish(wire, step, pass, runner))
        } else {
            Ok(())
        }
    }

    /// Resumes a pass and answers what it yields, until it must wait. The result says whether the
    /// pass can be finished now.
    fn run_layers(
        &mut self,
        wire: &Step,
        pass: &mut Pass,
        runner: &mut dyn ModelRunner,
        turn: Turn,
    ) -> Result<bool, Failure> {
        loop {
            match &mut pass.state {
                PassState::Resumable => {}
                // The workers get their calls before this device starts on its own part.
                PassState::AwaitingExperts(dispatch) if !dispatch.has_unsent_calls() => {
                    let experts = runner.experts().ok_or_else(no_experts)?;
                    if !dispatch.compute(experts, &mut pass.stats)? {
                        return Ok(false);
                    }
                    pass.state = PassState::Resumable;
                }
                _ => return Ok(false),
            }
            match runner.resume(pass.id, turn.layer_limit).map_err(runner_failure)? {
                Yield::NeedsExperts => {
                    let dispatcher = self.dispatcher.as_mut().ok_or_else(no_experts)?;
                    let experts = runner.experts().ok_or_else(no_experts)?;
                    let dispatch = dispatcher.dispatch(experts, pass.id, wire)?;
                    pass.state = PassState::AwaitingExperts(dispatch);
                }
                Yield::Blocked | Yield::Gather => return Ok(false),
                Yield::Done => return Ok(turn.is_oldest),
            }
        }
    }

    fn finish(
        &self,
        wire: &Step,
        step: &covey_model::Step<'_>,
        pass: &mut Pass,
        runner: &mut dyn ModelRunner,
    ) -> Result<(), Failure> {
        let finished = runner.finish(pass.id, step).map_err(runner_failure)?;
        self.count_choices(wire, &finished, &mut pass.stats);
        pass.state = PassState::Ended(Ok(Payload::new(wire, finished.output)));
        Ok(())
    }

    /// Makes the message with which a step leaves the stage at `now`, if the step has ended.
    fn depart(&self, in_flight: InFlightStep, now: Duration) -> Option<Transmit> {
        let InFlightStep { mut step, pass, arrived_at, started_at, mut trace, .. } = in_flight;
        let payload = match pass.state {
            PassState::Ended(Ok(payload)) => payload,
            PassState::Ended(Err(failure)) => {
                return Some(step_refusal(self.epoch, step.id, failure));
            }
            _ => return None,
        };
        let since = |then| now.saturating_sub(then).as_micros() as u64;
        let mut stats = pass.stats;
        stats.end_stage(since(arrived_at), since(started_at));
        step.stage += 1;
        step.stats = Some(stats);
        step.traceparents = trace.take_parents();
        Some(Transmit { to: self.next, body: next_message(step, payload) })
    }

    fn count_choices(&self, step: &Step, finished: &Finished<'_>, stats: &mut StepStats) {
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
}

fn no_experts() -> Failure {
    Failure::new(FailureKind::Internal, "a plan leaves a stage without experts")
}
