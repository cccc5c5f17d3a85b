//! The expert worker: a feed-forward network for stages on other devices, which keeps nothing from one
//! call to the next.
//!
//! Like a step, a call goes from the mesh straight to the compute thread, through no mailbox.

use std::{sync::Arc, time::Instant};

use covey_backend::Backend;
use covey_cpu::Cpu;
use covey_model::Executor;
use covey_proto::{
    Epoch, Failure, FailureKind, NodeId,
    peer::{ExpertCall, ExpertReply},
};

use super::{
    Layer, Selections, Store, rows,
    store::{Buffer, Task},
};
use crate::{mesh::Mesh, traces};

/// Each stage has a call or two under way. Beyond this many, a call fails.
const MAX_OPEN_CALLS: usize = 128;

/// Answers the calls of one plan.
pub(crate) struct ExpertWorker {
    cpu: Arc<Cpu>,
    mesh: Mesh,
    epoch: Epoch,
    width: usize,
    max_rows: usize,
    max_selections: usize,
    /// The calls that wait for the disk.
    open: Vec<Open>,
    host: Vec<f32>,
}

struct Open {
    from: NodeId,
    stage: u32,
    id: u64,
    arrived: Instant,
    task: Task,
    input: Buffer,
    results: Vec<f32>,
    _trace: traces::Shared,
}

/// Results as the bytes of a reply, with no copy.
struct Results(Vec<f32>);

impl AsRef<[u8]> for Results {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl ExpertWorker {
    pub fn new(cpu: Arc<Cpu>, mesh: Mesh, epoch: Epoch, executor: &Executor<impl Backend>) -> Self {
        let spec = executor.spec();
        let max_rows = executor.limits().max_rows;
        let chosen = Layer::all(spec).iter().map(|layer| layer.chosen).max().unwrap_or(0);
        let width = spec.hidden_size();
        let max_selections = max_rows * chosen;
        Self { cpu, mesh, epoch, width, max_rows, max_selections, open: vec![], host: vec![] }
    }

    /// Takes a call, which the next [`work`](Self::work) computes.
    pub fn handle_call(
        &mut self,
        store: &mut Store,
        from: NodeId,
        call: ExpertCall,
        arrived: Instant,
    ) -> Result<(), Failure> {
        let ExpertCall { id, experts, sources, mut traceparents, .. } = call;
        let _trace = traces::Shared::begin(&mut traceparents, || {
            tracing::info_span!(
                target: traces::TARGET, parent: None, "experts",
                covey.selections = experts.len() as i64,
            )
        });
        if self.open.len() >= MAX_OPEN_CALLS {
            return Err(Failure::new(FailureKind::Overloaded, "a node has too many expert calls"));
        }
        let most_bytes = self.max_rows * self.width * size_of::<f32>();
        rows::decode(&call.rows[..call.rows.len().min(most_bytes)], call.is_int8, &mut self.host);
        let rows = self.host.len() / self.width;
        let is_sound = self.host.len() == rows * self.width
            && (1..=self.max_rows).contains(&rows)
            && experts.len() == sources.len()
            && experts.len() <= self.max_selections
            && sources.iter().all(|&source| (source as usize) < rows);
        if !is_sound {
            return Err(Failure::new(FailureKind::Internal, "an expert call is malformed"));
        }
        store.note_requests(call.requests);
        let results = vec![0.0; experts.len() * self.width];
        let slots = 0..experts.len() as u32;
        let task = store.begin(Selections { experts, sources, slots: slots.collect() })?;
        let mut input = self.cpu.new_buffer();
        self.cpu.upload(&self.host, self.width, &mut input);
        self.open.push(Open { from, stage: call.stage, id, arrived, task, input, results, _trace });
        Ok(())
    }

    /// Computes what is in memory, and answers the calls that are then done.
    pub fn work(&mut self, store: &mut Store) {
        self.open.retain_mut(|open| {
            let mut reply =
                ExpertReply { epoch: Some(self.epoch), id: open.id, ..Default::default() };
            match store.work(&mut open.task, &open.input, &mut open.results) {
                Ok(false) => return true,
                Ok(true) => {
                    let results = Results(std::mem::take(&mut open.results));
                    reply.results = bytes::Bytes::from_owner(results);
                }
                Err(failure) => reply.failure = Some(failure),
            }
            reply.hits = Some(open.task.hits);
            reply.stage = open.stage;
            reply.held_us = open.arrived.elapsed().as_micros() as u64;
            // The coordinator learns of a broken link from the heartbeats.
            self.mesh.send(open.from, reply).ok();
            false
        });
    }
}
