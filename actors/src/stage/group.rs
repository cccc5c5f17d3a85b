//! What one rank exchanges with the others of its stage. There is no I/O and no clock here.
//!
//! Every rank gets the stage's steps from one sender, so all run them in one order, and make the same
//! all-gathers in each. Nothing here blocks: what arrives is kept until its step asks for it, and is
//! dropped when that step ends. A stage of one rank has no peers, and so sends and awaits nothing.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use covey_device::{ModelRunner, PassId};
use covey_model::{Outgoing, Recipients};
use covey_proto::{
    Epoch, Failure, FailureKind, NodeId,
    peer::{
        Gather, GatherCost,
        gather::{self, Signal},
    },
};

use super::{
    message::Transmit,
    roll_call::{ANSWER_LIMIT, RollCall, Timeout},
};
use crate::{failures::runner_failure, mesh::BufferPool};

/// A peer is at most two gathers ahead in each of its few steps. With more of its parts than this
/// kept, the group fails every step.
pub(super) const MAX_EARLY_PARTS: usize = 16;

/// The same holds for a peer's signals, of which each step in a stage's queue may have two.
const MAX_EARLY_SIGNALS: usize = 512;

/// Why a step ends on every rank without an output.
#[derive(Clone)]
pub(super) struct Abort {
    pub failure: Failure,
    /// The node of the rank that stopped answering, if that is the cause.
    pub stalled_node: Option<NodeId>,
}

/// One rank's end of its stage's tensor group.
pub(super) struct TensorGroup {
    epoch: Epoch,
    stage: u32,
    /// The node of each rank.
    nodes: Vec<NodeId>,
    rank: usize,
    inbox: Vec<Received>,
    outbox: VecDeque<Transmit>,
    buffers: BufferPool,
    last_admitted_step: Option<u64>,
    last_ended_step: Option<u64>,
    roll_call: RollCall,
    /// Once this is set, it ends every step. The coordinator then replaces the plan.
    fault: Option<Abort>,
}

/// A peer's message that its step has yet to take.
struct Received {
    from: usize,
    step: u64,
    content: Content,
}

enum Content {
    Part { index: u32, bytes: Bytes },
    TransfersEnded(Option<Failure>),
    Abort(Abort),
}

impl From<Failure> for Abort {
    fn from(failure: Failure) -> Self {
        Self { failure, stalled_node: None }
    }
}

impl Content {
    fn is_part(&self) -> bool {
        matches!(self, Self::Part { .. })
    }
}

impl TensorGroup {
    pub fn new(epoch: Epoch, stage: u32, nodes: Vec<NodeId>, rank: usize) -> Self {
        Self {
            epoch,
            stage,
            nodes,
            rank,
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            buffers: BufferPool::default(),
            last_admitted_step: None,
            last_ended_step: None,
            roll_call: RollCall::default(),
            fault: None,
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks, this one included.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// Whether this is the rank that sends the stage's output on.
    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    /// Whether this rank tells the engine of an abort. The first does, unless it is the one that stalled.
    pub fn reports(&self, abort: &Abort) -> bool {
        self.is_first() || abort.stalled_node == self.nodes.first().copied()
    }

    /// Takes a step's id. Parts find their step by it, so among peers it must be the highest so far.
    pub fn admit(&mut self, step: u64) -> Result<(), Failure> {
        if self.size() > 1 && Some(step) <= self.last_admitted_step {
            return Err(Failure::new(FailureKind::Invalid, "a step came out of order"));
        }
        self.last_admitted_step = Some(step);
        Ok(())
    }

    /// Takes a message. One that no peer sent, or whose step has ended, is dropped.
    pub fn handle_gather(&mut self, sender: NodeId, gather: Gather) {
        let from = self.nodes.iter().position(|&node| node == sender);
        let Some(from) = from.filter(|&from| from != self.rank) else { return };
        let Gather { step, index, payload, signal, .. } = gather;
        let content = match signal {
            None => Content::Part { index, bytes: payload },
            Some(Signal::TransfersEnded(ended)) => Content::TransfersEnded(ended.import_failure),
            Some(Signal::Abort(gather::Abort { failure, stalled_node })) => {
                Content::Abort(Abort { failure: failure.unwrap_or_default(), stalled_node })
            }
            Some(Signal::RollCall(_)) => {
                let present = self.signal(step, Signal::Present(gather::Present {}));
                return self.outbox.push_back(Transmit { to: sender, body: present.into() });
            }
            Some(Signal::Present(_)) => return self.roll_call.handle_present(sender),
        };
        if Some(step) > self.last_ended_step && self.fault.is_none() {
            self.keep(Received { from, step, content });
        }
    }

    /// Fails if a step has failed on another rank, or if the whole group has.
    pub fn check(&self, step: u64) -> Result<(), Abort> {
        let own = self.inbox.iter().filter(|received| received.step == step);
        let mut aborts = own.filter_map(|received| match &received.content {
            Content::Abort(abort) => Some(abort),
            _ => None,
        });
        self.fault.as_ref().or_else(|| aborts.next()).cloned().map_or(Ok(()), Err)
    }

    /// Queues this rank's part of a gather for its recipients, who all share one copy of it.
    pub fn send_part(&mut self, step: u64, part: &Outgoing<'_>, cost: &mut GatherCost) {
        let end = match part.recipients {
            Recipients::All => self.size(),
            Recipients::First => 1,
        };
        let mut payload = None;
        for rank in (0..end).filter(|&rank| rank != self.rank) {
            let payload = payload.get_or_insert_with(|| self.buffers.copy(part.bytes)).clone();
            let gather = Gather { index: part.index, payload, ..self.message(step) };
            self.outbox.push_back(Transmit { to: self.nodes[rank], body: gather.into() });
            cost.sent_bytes += part.bytes.len() as u64;
        }
    }

    /// Gives a pass the parts of its open gather that have come, and says whether it has them all.
    pub fn receive_parts(
        &mut self,
        step: u64,
        open_index: u32,
        runner: &mut dyn ModelRunner,
        pass: PassId,
        cost: &mut GatherCost,
    ) -> Result<bool, Failure> {
        let is_due = |received: &mut Received| {
            received.step == step
                && matches!(received.content, Content::Part { index, .. } if index == open_index)
        };
        for Received { from, content, .. } in self.inbox.extract_if(.., is_due) {
            if let Content::Part { bytes, .. } = content {
                runner.receive(pass, from, &bytes).map_err(runner_failure)?;
                cost.received_bytes += bytes.len() as u64;
            }
        }
        let is_complete = runner.awaited(pass).is_empty();
        if is_complete {
            self.roll_call.note_progress();
        }
        Ok(is_complete)
    }

    /// Says whether a step may go on after its exports and imports, which have ended on this rank.
    ///
    /// The engine takes a step's result to mean that every rank has done them. So the other ranks
    /// report to the first, which waits for them all, and takes their failure for its own.
    pub fn join_transfers(&mut self, step: u64, import_failure: &mut Option<Failure>) -> bool {
        if !self.is_first() {
            let ended = gather::TransfersEnded { import_failure: import_failure.take() };
            let report = self.signal(step, Signal::TransfersEnded(ended));
            self.outbox.push_back(Transmit { to: self.nodes[0], body: report.into() });
            return true;
        }
        for rank in 1..self.size() {
            let report = self.inbox.iter().find_map(|received| match &received.content {
                Content::TransfersEnded(failure) if received.step == step => {
                    (received.from == rank).then_some(failure)
                }
                _ => None,
            });
            match report {
                None => return false,
                Some(failure) if import_failure.is_none() => import_failure.clone_from(failure),
                Some(_) => {}
            }
        }
        self.roll_call.note_progress();
        true
    }

    /// Tells every peer that a step has failed. An abort that a peer sent is passed on too, since that
    /// peer may not have reached the others.
    pub fn abort(&mut self, step: u64, Abort { failure, stalled_node }: &Abort) {
        let abort = gather::Abort { failure: Some(failure.clone()), stalled_node: *stalled_node };
        self.broadcast(&self.signal(step, Signal::Abort(abort)));
    }

    /// Drops all that has come, or will come, for this step or an earlier one.
    pub fn end_step(&mut self, step: u64) {
        self.last_ended_step = Some(step);
        self.inbox.retain(|received| received.step > step);
        self.roll_call.note_progress();
    }

    /// Notes that this rank counts on a peer at `now`.
    pub fn note_waiting(&mut self, now: Duration) {
        self.roll_call.note_waiting(now);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.roll_call.next_deadline()
    }

    /// Calls the roll if that is due, and says which rank has stalled if one has not answered.
    pub fn handle_timeout(&mut self, now: Duration) -> Option<Abort> {
        match self.roll_call.handle_timeout(peers(&self.nodes, self.rank), now)? {
            Timeout::Call => {
                self.broadcast(&self.signal(0, Signal::RollCall(gather::RollCall {})));
                None
            }
            Timeout::Stalled(node) => {
                let message = format!("it did not answer its tensor group for {ANSWER_LIMIT:?}");
                let failure = Failure::new(FailureKind::Unavailable, message);
                Some(Abort { failure, stalled_node: Some(node) })
            }
        }
    }

    /// Has every step end with `fault` from now on.
    pub fn fail(&mut self, fault: Abort) {
        self.inbox.clear();
        self.fault = Some(fault);
    }

    pub fn last_ended_step(&self) -> Option<u64> {
        self.last_ended_step
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.outbox.pop_front()
    }

    fn keep(&mut self, received: Received) {
        let is_part = received.content.is_part();
        let is_alike =
            |kept: &&Received| kept.from == received.from && kept.content.is_part() == is_part;
        let limit = if is_part { MAX_EARLY_PARTS } else { MAX_EARLY_SIGNALS };
        if self.inbox.iter().filter(is_alike).count() < limit {
            self.inbox.push(received);
        } else {
            let message = "a rank ran too far ahead of its tensor group";
            self.fail(Failure::new(FailureKind::Internal, message).into());
        }
    }

    fn broadcast(&mut self, gather: &Gather) {
        let transmit = |to| Transmit { to, body: gather.clone().into() };
        self.outbox.extend(peers(&self.nodes, self.rank).map(transmit));
    }

    fn message(&self, step: u64) -> Gather {
        Gather { epoch: Some(self.epoch), stage: self.stage, step, ..Gather::default() }
    }

    fn signal(&self, step: u64, signal: Signal) -> Gather {
        Gather { signal: Some(signal), ..self.message(step) }
    }
}

/// The nodes of all ranks but `own_rank`.
fn peers(nodes: &[NodeId], own_rank: usize) -> impl Iterator<Item = NodeId> {
    nodes[..own_rank].iter().chain(&nodes[own_rank + 1..]).copied()
}
