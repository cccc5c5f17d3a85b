//! Tells the stage worker how far a shard's load has come, from any thread.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use actix::{Message, Recipient};
use covey_proto::{
    Epoch, PipelineId,
    peer::{Progress, stage_report::State},
};

/// Each change of a report is gossiped, so progress is reported no more often than this.
const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

/// The state that one shard of a pipeline has reached.
#[derive(Message)]
#[rtype(result = "()")]
pub(in crate::stage) struct ShardStateChanged {
    pub pipeline: PipelineId,
    pub epoch: Epoch,
    pub state: State,
}

/// Sends the state of one loader's shards to the stage worker.
pub(in crate::stage) struct Reporter {
    pub(super) pipeline: PipelineId,
    worker: Recipient<ShardStateChanged>,
    last_progress: Mutex<Option<Instant>>,
}

impl Reporter {
    pub fn new(pipeline: PipelineId, worker: Recipient<ShardStateChanged>) -> Self {
        Self { pipeline, worker, last_progress: Mutex::new(None) }
    }

    pub(super) fn report(&self, epoch: Epoch, state: State) {
        self.worker.do_send(ShardStateChanged { pipeline: self.pipeline.clone(), epoch, state });
    }

    /// Reports progress, unless the last report was too recent. `progress` is only then called.
    pub(super) fn report_progress(&self, epoch: Epoch, progress: impl FnOnce() -> Progress) {
        let mut last = self.last_progress.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= PROGRESS_PERIOD) {
            *last = Some(Instant::now());
            self.report(epoch, State::Loading(progress()));
        }
    }
}
