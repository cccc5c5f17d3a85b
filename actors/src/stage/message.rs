//! The messages that bypass every mailbox: which shard each is for, and who waits for its outcome.

use covey_proto::{
    Body, Epoch, Failure, FailureKind, NodeId,
    peer::{
        ExpertReply, Gather, StepResult,
        gather::{self, Signal},
    },
};

use super::assignments::ShardKey;

/// A message that a shard wants sent.
#[derive(Debug)]
pub struct Transmit {
    /// The node that gets the message. It may be the shard's own.
    pub to: NodeId,
    /// The message.
    pub body: Body,
}

/// Whoever waits for the outcome of a message. It is told of a failure at once, so that it need not
/// wait for a timeout.
#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    epoch: Epoch,
    awaited: Awaited,
}

#[derive(Clone, Copy, Debug)]
enum Awaited {
    Step {
        id: u64,
    },
    Call {
        caller: NodeId,
        stage: u32,
        id: u64,
    },
    /// The rank that sent a part waits for the receiver's.
    Part {
        sender: NodeId,
        stage: u32,
        step: u64,
    },
    Nothing,
}

impl Waiter {
    /// Finds who waits for a message that the node `from` has sent.
    pub fn of(from: NodeId, body: &Body) -> Self {
        let (epoch, awaited) = match body {
            Body::Step(step) => (step.epoch, Awaited::Step { id: step.id }),
            Body::StepResult(result) if result.failure.is_none() => {
                (result.epoch, Awaited::Step { id: result.id })
            }
            Body::ExpertCall(call) => {
                (call.epoch, Awaited::Call { caller: from, stage: call.stage, id: call.id })
            }
            Body::Gather(Gather {
                epoch,
                stage,
                step,
                signal: None | Some(Signal::TransfersEnded(_)),
                ..
            }) => (*epoch, Awaited::Part { sender: from, stage: *stage, step: *step }),
            _ => (None, Awaited::Nothing),
        };
        Self { epoch: epoch.unwrap_or_default(), awaited }
    }

    /// Makes the message that tells the waiter of a failure, if there is a waiter.
    pub fn refusal(self, failure: Failure) -> Option<Transmit> {
        let epoch = self.epoch;
        match self.awaited {
            Awaited::Step { id } => Some(step_refusal(epoch, id, failure, None)),
            Awaited::Call { caller, stage, id } => {
                let failure = Some(failure);
                let reply =
                    ExpertReply { epoch: Some(epoch), id, failure, stage, ..Default::default() };
                Some(Transmit { to: caller, body: reply.into() })
            }
            Awaited::Part { sender, stage, step } => {
                let abort = gather::Abort { failure: Some(failure), stalled_node: None };
                let signal = Some(Signal::Abort(abort));
                let gather =
                    Gather { epoch: Some(epoch), stage, step, signal, ..Gather::default() };
                Some(Transmit { to: sender, body: gather.into() })
            }
            Awaited::Nothing => None,
        }
    }

    /// Makes the refusal of a message whose shard is not loaded.
    pub fn outdated(self) -> Option<Transmit> {
        let message = "the model's plan has changed; try again";
        self.refusal(Failure::new(FailureKind::Unavailable, message))
    }
}

/// Makes the message that tells the coordinator that a step goes no further.
pub(super) fn step_refusal(
    epoch: Epoch,
    id: u64,
    failure: Failure,
    stalled_node: Option<NodeId>,
) -> Transmit {
    tracing::debug!("step {id} of epoch {epoch} failed: {failure}");
    let result = StepResult {
        epoch: Some(epoch),
        id,
        failure: Some(failure),
        stalled_node,
        ..Default::default()
    };
    Transmit { to: epoch.coordinator.unwrap_or_default(), body: result.into() }
}

impl ShardKey {
    /// The shard that a step, a gather, an expert call or an expert reply is for. A call names no stage.
    pub fn of(body: &Body) -> Self {
        let (epoch, stage) = match body {
            Body::Step(step) => (step.epoch, Some(step.stage as usize)),
            Body::Gather(gather) => (gather.epoch, Some(gather.stage as usize)),
            Body::ExpertReply(reply) => (reply.epoch, Some(reply.stage as usize)),
            Body::ExpertCall(call) => (call.epoch, None),
            _ => (None, None),
        };
        Self { epoch: epoch.unwrap_or_default(), stage }
    }

    /// The keys of the shards that can take a message with this key. A device's experts are with
    /// its only shard of the plan, whether or not that has a stage.
    pub fn receivers(self) -> std::ops::RangeInclusive<Self> {
        if self.stage.is_some() { self..=self } else { Self::all_of(self.epoch) }
    }
}
