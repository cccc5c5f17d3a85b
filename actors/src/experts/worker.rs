//! The expert worker, which computes experts for stages on other devices. It keeps nothing from one
//! call to the next, and has no I/O and no clock.

use std::time::Duration;

use covey_device::{CallId, CallResults, ExpertRunner, Selections};
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{ExpertCall, ExpertReply},
};

use super::wire;
use crate::{failures::runner_failure, traces};

/// Each stage has a call or two in flight. Beyond this many on one worker, a call fails.
const MAX_OPEN_CALLS: usize = 128;

/// Answers the expert calls of one plan.
pub(crate) struct ExpertWorker {
    max_rows: usize,
    width: usize,
    max_selections: usize,
    /// The calls that have not been answered, oldest first.
    open: Vec<OpenCall>,
    /// The decoded rows of the latest call.
    rows: Vec<f32>,
}

struct OpenCall {
    from: NodeId,
    id: CallId,
    arrived_at: Duration,
    /// The reply, which lacks its outcome until `is_answered` is set.
    reply: ExpertReply,
    is_answered: bool,
    _trace: traces::Shared,
}

/// Lends f32 results to a reply as bytes, with no copy.
struct ResultBytes(Vec<f32>);

impl AsRef<[u8]> for ResultBytes {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl ExpertWorker {
    /// Makes a worker for a plan whose steps have at most `max_rows` tokens.
    pub fn new(experts: &dyn ExpertRunner, max_rows: usize) -> Self {
        let shape = experts.shape();
        Self {
            max_rows,
            width: shape.width,
            max_selections: max_rows * shape.max_top_k,
            open: Vec::new(),
            rows: Vec::new(),
        }
    }

    /// Checks a call, and starts to load the experts that it lacks.
    pub fn handle_call(
        &mut self,
        runner: &mut dyn ExpertRunner,
        from: NodeId,
        call: ExpertCall,
        now: Duration,
    ) -> Result<(), Failure> {
        let ExpertCall { epoch, id, stage, experts, sources, mut traceparents, .. } = call;
        let _trace = traces::Shared::begin(&mut traceparents, || {
            tracing::info_span!(
                target: traces::TARGET, parent: None, "experts",
                covey.selections = experts.len() as i64,
            )
        });
        if self.open.len() >= MAX_OPEN_CALLS {
            return Err(Failure::new(FailureKind::Overloaded, "a node has too many expert calls"));
        }
        let max_bytes = self.max_rows * self.width * size_of::<f32>();
        let bytes = &call.rows[..call.rows.len().min(max_bytes)];
        wire::decode_rows(bytes, call.is_int8, &mut self.rows);
        let rows = self.rows.len() / self.width;
        let is_well_formed = self.rows.len() == rows * self.width
            && (1..=self.max_rows).contains(&rows)
            && experts.len() == sources.len()
            && experts.len() <= self.max_selections
            && sources.iter().all(|&source| (source as usize) < rows);
        if !is_well_formed {
            return Err(Failure::new(FailureKind::Internal, "an expert call is malformed"));
        }
        runner.note_requests(call.requests);
        let slots = (0..experts.len() as u32).collect();
        let started = runner.start_call(Selections { experts, sources, slots }, &self.rows);
        self.open.push(OpenCall {
            from,
            id: started.map_err(runner_failure)?,
            arrived_at: now,
            reply: ExpertReply { epoch, id, stage, ..ExpertReply::default() },
            is_answered: false,
            _trace,
        });
        Ok(())
    }

    /// Computes the experts that are in memory until a call has its answer, and says whether one has.
    pub fn compute(&mut self, runner: &mut dyn ExpertRunner) -> bool {
        for call in self.open.iter_mut().filter(|call| !call.is_answered) {
            match runner.poll_call(call.id) {
                Ok(None) => continue,
                Ok(Some(CallResults { rows, hits })) => {
                    call.reply.results = bytes::Bytes::from_owner(ResultBytes(rows));
                    call.reply.hits = Some(wire::wire_hits(hits));
                }
                Err(error) => call.reply.failure = Some(runner_failure(error)),
            }
            call.is_answered = true;
            return true;
        }
        false
    }

    /// Gives the next reply to send, and the node that waits for it.
    pub fn poll_reply(&mut self, now: Duration) -> Option<(NodeId, ExpertReply)> {
        let call = self.open.extract_if(.., |call| call.is_answered).next()?;
        let held_us = now.saturating_sub(call.arrived_at).as_micros() as u64;
        Some((call.from, ExpertReply { held_us, ..call.reply }))
    }
}
