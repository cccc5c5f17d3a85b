//! A stage's side of one layer of experts. It calls every worker before it computes its own part,
//! and waits for none.

use std::{ops::Range, time::Instant};

use covey_backend::{Route, arithmetic::Encoding};
use covey_model::{ForwardPass, Spec};
use covey_proto::{
    DeviceId, Epoch, Failure, FailureKind, NodeId,
    peer::{ExpertCall, ExpertHits, ExpertReply, Step, StepStats, Traffic},
};

use super::{ExpertGroup, OwnExperts, Selections, rows};
use crate::{mesh::Mesh, stage::Engine};

/// What a stage needs to know of one layer's experts.
#[derive(Clone, Copy)]
pub(crate) struct Layer {
    /// The number of the first.
    pub first: u32,
    count: usize,
    pub chosen: usize,
    width: usize,
    takes_int8: bool,
}

impl Layer {
    /// One for each of a model's layers. A dense one chooses none.
    pub fn all(spec: &Spec) -> Vec<Self> {
        let width = spec.hidden_size();
        let mut next = 0;
        let each = spec.layers.iter().zip(spec.expert_counts()).map(|(layer, count)| {
            let experts = layer.feed_forward.experts();
            let first = next;
            next += count as u32;
            let mut inputs = experts.into_iter().flat_map(|it| [&it.first.gate, &it.first.up]);
            let takes_int8 =
                inputs.all(|it| matches!(Encoding::of(it.shape), Ok(Encoding::Quantized(_))));
            let chosen = experts.map_or(0, |it| it.router.top_k);
            Self { first, count, chosen, width, takes_int8 }
        });
        each.collect()
    }

    pub(super) fn numbers(self) -> Range<usize> {
        self.first as usize..self.first as usize + self.count
    }
}

/// Starts one stage's dispatches.
pub(crate) struct Dispatcher {
    expert_group: ExpertGroup,
    mesh: Mesh,
    epoch: Epoch,
    last_call: u64,
    host: Vec<f32>,
}

/// One step's selections in one layer, until all have their results.
pub(crate) struct ExpertDispatch<B: Engine> {
    own: Option<(DeviceId, <B::Experts as OwnExperts<B>>::Task)>,
    calls: Vec<Call>,
    width: usize,
    /// The calls travel side by side, so its time is that of the slowest.
    traffic: Traffic,
}

struct Call {
    id: u64,
    worker: NodeId,
    slots: Vec<u32>,
    sent: Instant,
}

impl Dispatcher {
    pub fn new(expert_group: ExpertGroup, mesh: Mesh, epoch: Epoch) -> Self {
        Self { expert_group, mesh, epoch, last_call: 0, host: Vec::new() }
    }

    /// Reads a routed forward pass's choices, and keeps its rows if a worker may need them.
    pub fn read<B: Engine>(
        &mut self,
        backend: &B,
        pass: &ForwardPass<B>,
        choices: &mut Vec<Route>,
    ) {
        match self.expert_group.has_workers() {
            true => backend.read_routed(pass.routed(), choices, &mut self.host),
            false => backend.read_routes(pass.routed().1, choices),
        }
    }

    /// `experts` has the choices that were just read, and the forward pass gets room for a result of each.
    pub fn start<B: Engine>(
        &mut self,
        store: &mut B::Experts,
        layer: Layer,
        experts: &[u32],
        pass: &mut ForwardPass<B>,
        step: &Step,
    ) -> Result<ExpertDispatch<B>, Failure> {
        let shares = self.expert_group.share_out(experts, layer.chosen).map_err(|expert| {
            Failure::new(
                FailureKind::Internal,
                format!("the plan gives expert {expert} to no node"),
            )
        })?;
        let width = layer.width;
        let traffic = Traffic::default();
        let mut dispatch = ExpertDispatch { own: None, calls: Vec::new(), width, traffic };
        for (member, share) in shares.into_iter().enumerate().rev() {
            let device @ DeviceId { node, .. } = self.expert_group.device(member);
            if member == 0 {
                dispatch.own = Some((device, store.start(share, layer, pass.routed())?));
            } else if !share.experts.is_empty() {
                self.call(node, share, layer, step, &mut dispatch)?;
            }
        }
        pass.expert_rows().1.resize(experts.len() * width, 0.0);
        Ok(dispatch)
    }

    fn call<B: Engine>(
        &mut self,
        worker: NodeId,
        Selections { experts, mut sources, slots }: Selections,
        Layer { width, takes_int8: is_int8, .. }: Layer,
        step: &Step,
        dispatch: &mut ExpertDispatch<B>,
    ) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        let mut count = 0;
        let mut places = vec![None; self.host.len() / width];
        for source in &mut sources {
            let row = *source as usize;
            *source = *places[row].get_or_insert_with(|| {
                rows::encode(&self.host[row * width..][..width], is_int8, &mut bytes);
                count += 1;
                count - 1
            });
        }
        self.last_call += 1;
        dispatch.traffic.sent_bytes += bytes.len() as u64;
        dispatch.calls.push(Call { id: self.last_call, worker, slots, sent: Instant::now() });
        let epoch = Some(self.epoch);
        let id = self.last_call;
        let rows = bytes.into();
        let requests = step.requests;
        let traceparents = step.traceparents.clone();
        let call = ExpertCall {
            epoch,
            id,
            rows,
            is_int8,
            experts,
            sources,
            requests,
            traceparents,
            stage: step.stage,
        };
        self.mesh.send(worker, call).map_err(|error| Failure::new(FailureKind::Unavailable, error))
    }
}

impl<B: Engine> ExpertDispatch<B> {
    /// Whether it waits for this reply.
    pub fn awaits(&self, from: NodeId, reply: &ExpertReply) -> bool {
        self.calls.iter().any(|call| (call.worker, call.id) == (from, reply.id))
    }

    /// Takes a reply that it awaits.
    pub fn handle_reply(
        &mut self,
        dispatcher: &mut Dispatcher,
        (reply, arrived): (ExpertReply, Instant),
        results: &mut [f32],
        stats: &mut StepStats,
    ) -> Result<(), Failure> {
        let call = self.calls.extract_if(.., |call| call.id == reply.id).next();
        let Some(Call { worker, slots, sent, .. }) = call else { return Ok(()) };
        reply.failure.map_or(Ok(()), Err)?;
        let row_bytes = self.width * size_of::<f32>();
        if reply.results.len() != slots.len() * row_bytes {
            let message = "an expert worker's reply does not match its call";
            return Err(Failure::new(FailureKind::Internal, message));
        }
        let results: &mut [u8] = bytemuck::cast_slice_mut(results);
        for (&slot, row) in slots.iter().zip(reply.results.chunks(row_bytes)) {
            results[slot as usize * row_bytes..][..row_bytes].copy_from_slice(row);
        }
        let away_us = arrived.duration_since(sent).as_micros() as u64;
        let traffic = &mut self.traffic;
        let transfer_us = away_us.saturating_sub(reply.held_us);
        dispatcher.expert_group.note_call(worker, transfer_us);
        traffic.transfer_us = traffic.transfer_us.max(transfer_us);
        traffic.received_bytes += reply.results.len() as u64;
        stats.add_hits(ExpertHits { node: Some(worker), ..reply.hits.unwrap_or_default() });
        Ok(())
    }

    /// Computes what it can of its own part, and says whether every result is there.
    pub fn work(
        &mut self,
        store: &mut B::Experts,
        (input, results): (&B::Buffer, &mut Vec<f32>),
        stats: &mut StepStats,
    ) -> Result<bool, Failure> {
        if let Some((DeviceId { node, number }, task)) = &mut self.own
            && let Some(hits) = store.go_on(task, input, results)?
        {
            stats.add_hits(ExpertHits { node: Some(*node), device: *number, ..hits });
            self.own = None;
        }
        let is_done = self.own.is_none() && self.calls.is_empty();
        if is_done {
            stats.traffic.get_or_insert_default().add(self.traffic);
        }
        Ok(is_done)
    }
}
