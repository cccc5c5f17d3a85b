//! A stage's side of one layer of experts. There is no I/O and no clock here.
//!
//! A dispatch calls every worker before it computes its own part, so that all work at once.

use std::time::Duration;

use covey_device::{ExpertRequest, ExpertRunner, PassId, Selections};
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{ExpertCall, ExpertHits, ExpertReply, Step, StepStats, Traffic},
};

use super::{expert_group::ExpertGroup, wire};
use crate::failures::runner_failure;

/// Starts one stage's dispatches.
pub(crate) struct Dispatcher {
    group: ExpertGroup,
    /// The number of values in a row of input, and in a row of results.
    width: usize,
    last_call_id: u64,
}

/// One step's selections in one layer, until all have their results.
pub(crate) struct ExpertDispatch {
    pass: PassId,
    own: OwnPart,
    /// The calls that have not been answered.
    calls: Vec<Call>,
    /// The calls travel side by side, so the time in transit is that of the slowest.
    traffic: Traffic,
}

/// How far the stage's own device is with its selections.
enum OwnPart {
    Waiting(Selections),
    Started,
    Complete,
}

struct Call {
    id: u64,
    worker: NodeId,
    /// The row of the pass's results that each row of the reply fills.
    slots: Vec<u32>,
    /// The message, until it is sent.
    unsent: Option<ExpertCall>,
    sent_at: Duration,
}

impl Dispatcher {
    pub fn new(group: ExpertGroup, width: usize) -> Self {
        Self { group, width, last_call_id: 0 }
    }

    /// Divides the selections of a pass that has yielded for experts among the group's devices.
    pub fn dispatch(
        &mut self,
        experts: &mut dyn ExpertRunner,
        pass: PassId,
        step: &Step,
    ) -> Result<ExpertDispatch, Failure> {
        experts.note_requests(step.requests);
        let request = experts.request(pass, self.group.has_workers()).map_err(runner_failure)?;
        let shares = self.group.divide(request.experts, request.top_k).map_err(|expert| {
            let message = format!("the plan gives expert {expert} to no node");
            Failure::new(FailureKind::Internal, message)
        })?;
        let mut shares = shares.into_iter();
        let own = OwnPart::Waiting(shares.next().unwrap_or_default());
        let mut calls = Vec::new();
        for (member, share) in (1..).zip(shares) {
            if !share.experts.is_empty() {
                calls.push(self.call(self.group.node(member), share, &request, step));
            }
        }
        Ok(ExpertDispatch { pass, own, calls, traffic: Traffic::default() })
    }

    /// Makes a call that carries each row that its selections need, once.
    fn call(
        &mut self,
        worker: NodeId,
        Selections { experts, mut sources, slots }: Selections,
        request: &ExpertRequest<'_>,
        step: &Step,
    ) -> Call {
        let width = self.width;
        let mut rows = Vec::new();
        let mut row_count = 0;
        let mut index_in_call = vec![None; request.rows.len() / width];
        for source in &mut sources {
            let row = *source as usize;
            *source = *index_in_call[row].get_or_insert_with(|| {
                wire::encode_row(
                    &request.rows[row * width..][..width],
                    request.takes_int8,
                    &mut rows,
                );
                row_count += 1;
                row_count - 1
            });
        }
        self.last_call_id += 1;
        let id = self.last_call_id;
        let message = ExpertCall {
            epoch: step.epoch,
            id,
            rows: rows.into(),
            is_int8: request.takes_int8,
            experts,
            sources,
            requests: step.requests,
            traceparents: step.traceparents.clone(),
            stage: step.stage,
        };
        Call { id, worker, slots, unsent: Some(message), sent_at: Duration::ZERO }
    }

    /// Puts the rows of a reply that `dispatch` [awaits](ExpertDispatch::awaits) in its pass's results.
    pub fn handle_reply(
        &mut self,
        dispatch: &mut ExpertDispatch,
        reply: ExpertReply,
        experts: &mut dyn ExpertRunner,
        stats: &mut StepStats,
        now: Duration,
    ) -> Result<(), Failure> {
        let call = dispatch.calls.extract_if(.., |call| call.id == reply.id).next();
        let Some(Call { worker, slots, sent_at, .. }) = call else { return Ok(()) };
        if let Some(failure) = reply.failure {
            return Err(failure);
        }
        let row_bytes = self.width * size_of::<f32>();
        if reply.results.len() != slots.len() * row_bytes {
            let message = "an expert worker's reply does not match its call";
            return Err(Failure::new(FailureKind::Internal, message));
        }
        let results: &mut [u8] = bytemuck::cast_slice_mut(experts.results(dispatch.pass));
        for (&slot, row) in slots.iter().zip(reply.results.chunks(row_bytes)) {
            results[slot as usize * row_bytes..][..row_bytes].copy_from_slice(row);
        }
        let round_trip_us = now.saturating_sub(sent_at).as_micros() as u64;
        let transfer_us = round_trip_us.saturating_sub(reply.held_us);
        self.group.note_call(worker, transfer_us);
        let traffic = &mut dispatch.traffic;
        traffic.transfer_us = traffic.transfer_us.max(transfer_us);
        traffic.received_bytes += reply.results.len() as u64;
        stats.add_hits(ExpertHits { node: Some(worker), ..reply.hits.unwrap_or_default() });
        Ok(())
    }
}

impl ExpertDispatch {
    /// Gives the next call to send, and its worker.
    pub fn poll_call(&mut self, now: Duration) -> Option<(NodeId, ExpertCall)> {
        self.calls.iter_mut().find_map(|call| {
            let message = call.unsent.take()?;
            call.sent_at = now;
            self.traffic.sent_bytes += message.rows.len() as u64;
            Some((call.worker, message))
        })
    }

    pub fn has_unsent_calls(&self) -> bool {
        self.calls.iter().any(|call| call.unsent.is_some())
    }

    /// Whether a worker has yet to answer.
    pub fn awaits_replies(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether `reply` answers one of this dispatch's calls.
    pub fn awaits(&self, from: NodeId, reply: &ExpertReply) -> bool {
        self.calls.iter().any(|call| call.worker == from && call.id == reply.id)
    }

    /// Computes what it can of the stage's own part, and says whether every result is there.
    pub fn compute(
        &mut self,
        experts: &mut dyn ExpertRunner,
        stats: &mut StepStats,
    ) -> Result<bool, Failure> {
        if let OwnPart::Waiting(selections) = &mut self.own {
            experts.start(self.pass, std::mem::take(selections)).map_err(runner_failure)?;
            self.own = OwnPart::Started;
        }
        if matches!(self.own, OwnPart::Started)
            && experts.poll(self.pass).map_err(runner_failure)?
        {
            self.own = OwnPart::Complete;
        }
        let is_complete = matches!(self.own, OwnPart::Complete) && self.calls.is_empty();
        if is_complete {
            stats.traffic.get_or_insert_default().add(self.traffic);
        }
        Ok(is_complete)
    }
}
