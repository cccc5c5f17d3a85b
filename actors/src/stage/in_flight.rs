//! One step's way through one rank of a stage. There is no I/O and no clock here.
//!
//! The model runner reads the step only to begin it and to read it out, so no gather or expert call
//! within the layers converts the step from its wire form.

use std::time::Duration;

use covey_device::{ExpertRunner, ModelRunner, PassId};
use covey_model::Yield;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{ExpertReply, GatherCost, Step, StepStats},
};

use super::{
    context::StageContext,
    group::Abort,
    message::Transmit,
    step::{Payload, SamplerInputs, begin_trace, end_trace, take_activations, with_step},
};
use crate::{experts::ExpertDispatch, failures::runner_failure, traces};

/// A step that has a forward pass.
pub(super) struct InFlightStep {
    step: Step,
    pass: PassId,
    state: State,
    sampler_inputs: SamplerInputs,
    stats: StepStats,
    gathers: GatherCost,
    arrived_at: Duration,
    /// The time at which the step got its pass.
    started_at: Duration,
    trace: traces::Shared,
}

enum State {
    /// This rank has done the step's exports and imports, and others may not have.
    JoiningTransfers,
    NotBegun,
    /// The pass can go on, though the step ahead may hold it up.
    Running(Phase),
    AwaitingExperts(ExpertDispatch),
    Gathering {
        /// The phase that goes on after the gather.
        phase: Phase,
        index: u32,
        /// The time at which the driver began to send this rank's part.
        sent_at: Option<Duration>,
    },
    /// The step is ready to leave. Only a stage's first rank has an output.
    Ended(Result<Option<Payload>, Abort>),
}

#[derive(Clone, Copy)]
enum Phase {
    Layers,
    /// The LM head and the MTP head.
    ReadOut,
}

/// A step's place in the order of the steps in flight.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// The first layer that a step ahead has yet to pass.
    pub layer_limit: usize,
    /// Only the oldest step may be read out, since that can write KV too.
    pub is_oldest: bool,
}

impl InFlightStep {
    pub fn new(mut step: Step, pass: PassId, arrived_at: Duration, now: Duration) -> Self {
        Self {
            trace: begin_trace(&mut step),
            stats: step.stats.take().unwrap_or_default(),
            state: if step.has_transfers() { State::JoiningTransfers } else { State::NotBegun },
            step,
            pass,
            sampler_inputs: SamplerInputs::default(),
            gathers: GatherCost::default(),
            arrived_at,
            started_at: now,
        }
    }

    pub fn pass_id(&self) -> PassId {
        self.pass
    }

    /// The first layer that the step behind this one may not enter.
    pub fn frontier(&self, runner: &dyn ModelRunner) -> usize {
        match self.state {
            State::JoiningTransfers | State::NotBegun => 0,
            _ => runner.frontier(self.pass),
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    pub fn is_gathering(&self) -> bool {
        matches!(self.state, State::Gathering { .. })
    }

    /// Whether the step waits for other ranks of its stage.
    pub fn awaits_ranks(&self) -> bool {
        matches!(self.state, State::Gathering { .. } | State::JoiningTransfers)
    }

    /// Whether the step waits for a message that is normally microseconds away.
    pub fn is_reply_due(&self) -> bool {
        match &self.state {
            State::AwaitingExperts(dispatch) => dispatch.awaits_replies(),
            _ => self.is_gathering(),
        }
    }

    /// Whether the step goes no further until [`poll_transmit`](Self::poll_transmit) has been called.
    pub fn has_unsent(&self) -> bool {
        match &self.state {
            State::AwaitingExperts(dispatch) => dispatch.has_unsent_calls(),
            State::Gathering { sent_at, .. } => sent_at.is_none(),
            _ => false,
        }
    }

    /// Gives the step's next expert call. A gather's time counts from the first call of this.
    pub fn poll_transmit(&mut self, now: Duration) -> Option<Transmit> {
        match &mut self.state {
            State::AwaitingExperts(dispatch) => {
                let (to, call) = dispatch.poll_call(now)?;
                return Some(Transmit { to, body: call.into() });
            }
            State::Gathering { sent_at: sent_at @ None, .. } => *sent_at = Some(now),
            _ => {}
        }
        None
    }

    /// Whether the step waits for this reply of an expert worker.
    pub fn awaits(&self, from: NodeId, reply: &ExpertReply) -> bool {
        matches!(&self.state, State::AwaitingExperts(dispatch) if dispatch.awaits(from, reply))
    }

    /// Takes a reply that the step [`awaits`](Self::awaits).
    pub fn handle_reply(
        &mut self,
        cx: &mut StageContext,
        experts: &mut dyn ExpertRunner,
        reply: ExpertReply,
        now: Duration,
    ) {
        if let (State::AwaitingExperts(dispatch), Some(dispatcher)) =
            (&mut self.state, &mut cx.dispatcher)
            && let Err(failure) =
                dispatcher.handle_reply(dispatch, reply, experts, &mut self.stats, now)
        {
            self.fail(cx, failure.into());
        }
    }

    /// Takes the step as far as it can go now.
    pub fn advance(
        &mut self,
        cx: &mut StageContext,
        runner: &mut dyn ModelRunner,
        turn: Turn,
        now: Duration,
    ) {
        if self.has_ended() {
            return;
        }
        let checked = cx.group.check(self.step.id);
        if let Err(abort) = checked.and_then(|()| Ok(self.run(cx, runner, turn, now)?)) {
            self.fail(cx, abort);
        }
    }

    /// Has a step that has ended leave the stage at `now`.
    pub fn depart(self, cx: &mut StageContext, now: Duration) {
        let Self { mut step, state, mut stats, gathers, mut trace, .. } = self;
        cx.group.end_step(step.id);
        end_trace(&trace, cx.group.rank(), cx.group.size(), gathers);
        match state {
            State::Ended(Ok(Some(payload))) => {
                let since = |then| now.saturating_sub(then).as_micros() as u64;
                stats.end_stage(since(self.arrived_at), since(self.started_at), gathers);
                step.stats = Some(stats);
                step.traceparents = trace.take_parents();
                cx.send_on(step, payload);
            }
            // The first rank has yet to finish the step, and no gather would notice if it hung there.
            State::Ended(Ok(None)) => cx.group.note_waiting(now),
            State::Ended(Err(abort)) => cx.report_abort(step.id, abort),
            _ => {}
        }
    }

    fn fail(&mut self, cx: &mut StageContext, abort: Abort) {
        cx.group.abort(self.step.id, &abort);
        self.state = State::Ended(Err(abort));
    }

    /// Goes from state to state, until the step must wait or has ended.
    fn run(
        &mut self,
        cx: &mut StageContext,
        runner: &mut dyn ModelRunner,
        turn: Turn,
        now: Duration,
    ) -> Result<(), Failure> {
        // Others get their parts and calls before this device goes on with its own work.
        while !self.has_unsent() {
            let next = match &mut self.state {
                State::JoiningTransfers => {
                    let failure = &mut self.step.cache_ops.get_or_insert_default().import_failure;
                    cx.group.join_transfers(self.step.id, failure).then_some(State::NotBegun)
                }
                State::NotBegun => Some(self.begin(cx, runner)?),
                State::Running(Phase::Layers) => self.resume(cx, runner, turn.layer_limit)?,
                State::Running(Phase::ReadOut) if turn.is_oldest => {
                    Some(self.read_out(cx, runner)?)
                }
                State::AwaitingExperts(dispatch) => {
                    let experts = runner.experts().ok_or_else(no_experts)?;
                    let is_done = dispatch.compute(experts, &mut self.stats)?;
                    is_done.then_some(State::Running(Phase::Layers))
                }
                &mut State::Gathering { phase, index, sent_at } => {
                    let cost = &mut self.gathers;
                    if !cx.group.receive_parts(self.step.id, index, runner, self.pass, cost)? {
                        break;
                    }
                    cost.wait_us += rounded_us(now.saturating_sub(sent_at.unwrap_or(now)));
                    Some(State::Running(phase))
                }
                State::Running(Phase::ReadOut) | State::Ended(_) => None,
            };
            let Some(next) = next else { break };
            self.state = next;
        }
        Ok(())
    }

    fn begin(
        &mut self,
        cx: &mut StageContext,
        runner: &mut dyn ModelRunner,
    ) -> Result<State, Failure> {
        take_activations(&mut self.step, &mut cx.activations)?;
        if cx.samples() {
            self.sampler_inputs = SamplerInputs::decode(&self.step)?;
        }
        with_step(&self.step, &cx.activations, &mut self.sampler_inputs, |step| {
            runner.begin(self.pass, step).map_err(runner_failure)
        })?;
        Ok(State::Running(Phase::Layers))
    }

    /// Runs layers until the pass yields, and gives the next state unless the step ahead blocks it.
    fn resume(
        &mut self,
        cx: &mut StageContext,
        runner: &mut dyn ModelRunner,
        layer_limit: usize,
    ) -> Result<Option<State>, Failure> {
        Ok(match runner.resume(self.pass, layer_limit).map_err(runner_failure)? {
            Yield::NeedsExperts => {
                let dispatcher = cx.dispatcher.as_mut().ok_or_else(no_experts)?;
                let experts = runner.experts().ok_or_else(no_experts)?;
                Some(State::AwaitingExperts(dispatcher.dispatch(experts, self.pass, &self.step)?))
            }
            Yield::Gather => Some(self.open_gather(cx, runner, Phase::Layers)?),
            Yield::Blocked => None,
            Yield::Done => Some(State::Running(Phase::ReadOut)),
        })
    }

    /// Runs the heads until they need a gather, or else finishes the pass.
    fn read_out(
        &mut self,
        cx: &mut StageContext,
        runner: &mut dyn ModelRunner,
    ) -> Result<State, Failure> {
        let Self { step: wire, pass, sampler_inputs, stats, .. } = self;
        let ended = with_step(wire, &[], sampler_inputs, |step| {
            if runner.read_out(*pass, step)? == Yield::Gather {
                return Ok(None);
            }
            let finished = runner.finish(*pass, step)?;
            let payload = cx.group.is_first().then(|| {
                cx.count_choices(wire, &finished, stats);
                Payload::new(wire, finished.output, &mut cx.buffers)
            });
            Ok(Some(State::Ended(Ok(payload))))
        });
        match ended.map_err(runner_failure)? {
            Some(ended) => Ok(ended),
            None => self.open_gather(cx, runner, Phase::ReadOut),
        }
    }

    fn open_gather(
        &mut self,
        cx: &mut StageContext,
        runner: &dyn ModelRunner,
        phase: Phase,
    ) -> Result<State, Failure> {
        let no_part = || Failure::new(FailureKind::Internal, "a device has no part for its gather");
        let part = runner.outgoing(self.pass).ok_or_else(no_part)?;
        cx.group.send_part(self.step.id, &part, &mut self.gathers);
        Ok(State::Gathering { phase, index: part.index, sent_at: None })
    }
}

/// A gather takes only a few microseconds, so truncating each would bias their sum.
fn rounded_us(time: Duration) -> u64 {
    (time + Duration::from_nanos(500)).as_micros() as u64
}

fn no_experts() -> Failure {
    Failure::new(FailureKind::Internal, "a plan leaves a stage without experts")
}
