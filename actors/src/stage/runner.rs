//! The steps inside one stage. While one waits for its experts the next runs, and never passes it.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use covey_backend::Route;
use covey_model::{Executor, ForwardPass, KvStore, Stop};
use covey_proto::{
    Body, DeviceId, Epoch, Failure, FailureKind, NodeId,
    peer::{ExpertHits, ExpertReply, Step, StepStats},
};

use super::{
    compute::{MAX_WAITING, refuse},
    engine::{Engine, LaterRoutes},
    shard::Weights,
    step::{begin_trace, onward, run_failure, take_activations, with_step},
};
use crate::{
    experts::{Dispatcher, ExpertDispatch, Layer, OwnExperts, Tally},
    kv::KvLease,
    mesh::Mesh,
    traces,
};

/// What a stage's steps pass through.
pub(super) struct StageContext<B: Engine> {
    pub backend: Arc<B>,
    pub device: DeviceId,
    pub mesh: Mesh,
    pub epoch: Epoch,
    /// Who gets the output: the next stage, or the coordinator.
    pub next: DeviceId,
    pub kv: KvLease<B>,
    pub layers: Vec<Layer>,
    pub tally: Arc<Tally>,
    /// Present when the experts are held apart.
    pub dispatcher: Option<Dispatcher>,
}

pub(crate) struct StageRunner<B: Engine> {
    context: StageContext<B>,
    waiting: VecDeque<(Step, Instant)>,
    /// Oldest first.
    open: VecDeque<InFlightStep<B>>,
    idle: Vec<ForwardPass<B>>,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    activations: Vec<f32>,
    choices: Vec<Route>,
    experts: Vec<u32>,
}

/// A step that has begun.
struct InFlightStep<B: Engine> {
    step: Step,
    arrived: Instant,
    /// When it had its turn.
    started: Instant,
    stats: StepStats,
    trace: traces::Shared,
    pass: ForwardPass<B>,
    dispatch: Option<ExpertDispatch<B>>,
    /// The choices that are counted once it is through, with their layer and their rows' spans.
    uncounted: Vec<(LaterRoutes, Layer, Vec<usize>)>,
    /// Whether it has passed every layer, or why it never will.
    outcome: Result<bool, Failure>,
}

impl<B: Engine> StageRunner<B> {
    /// A stage that works on up to `open_steps` at once.
    pub(super) fn new(context: StageContext<B>, open_steps: usize) -> Self {
        let idle = (0..open_steps).map(|_| ForwardPass::new(&*context.backend)).collect();
        let (waiting, open) = Default::default();
        Self { context, waiting, open, idle, scratch: Scratch::default() }
    }

    pub fn kv(&self) -> &KvLease<B> {
        &self.context.kv
    }

    /// Its state and its buffers, before its first step.
    pub fn for_rehearsal(&mut self) -> (&mut KvStore<B>, &mut [ForwardPass<B>]) {
        (&mut self.context.kv.store, &mut self.idle)
    }

    pub fn into_kv(self) -> KvLease<B> {
        self.context.kv
    }

    pub fn handle_step(&mut self, step: Step, arrived: Instant) -> Result<(), Failure> {
        if self.waiting.len() >= MAX_WAITING {
            return Err(Failure::new(FailureKind::Overloaded, "a stage has too many steps"));
        }
        self.waiting.push_back((step, arrived));
        Ok(())
    }

    /// Takes a worker's reply. One that no step waits for is dropped.
    pub fn handle_reply(&mut self, from: NodeId, reply: ExpertReply, arrived: Instant) {
        for InFlightStep { dispatch, pass, stats, outcome, .. } in &mut self.open {
            if let Some(dispatch) =
                dispatch.as_mut().filter(|dispatch| dispatch.awaits(from, &reply))
                && let Some(dispatcher) = &mut self.context.dispatcher
            {
                let results = pass.expert_rows().1;
                let taken = dispatch.handle_reply(dispatcher, (reply, arrived), results, stats);
                *outcome = taken.and(outcome.clone());
                return;
            }
        }
    }

    /// Takes every step as far as it can go now, and sends on those that are through.
    pub fn work(&mut self, weights: &mut Weights<B>) {
        loop {
            self.begin_waiting(&weights.executor);
            let mut limit = usize::MAX;
            for in_flight in &mut self.open {
                if in_flight.outcome == Ok(false) {
                    in_flight.outcome =
                        self.context.advance(in_flight, limit, weights, &mut self.scratch);
                }
                limit = in_flight.pass.frontier();
            }
            let Some(in_flight) =
                self.open.pop_front_if(|in_flight| in_flight.outcome != Ok(false))
            else {
                return;
            };
            self.end(in_flight, &weights.executor);
        }
    }

    fn begin_waiting(&mut self, executor: &Executor<B>) {
        while !self.waiting.is_empty()
            && let Some(mut pass) = self.idle.pop()
            && let Some((mut step, arrived)) = self.waiting.pop_front()
        {
            let started = Instant::now();
            let trace = begin_trace(&mut step);
            let kv = &self.context.kv.store;
            let activations = &mut self.scratch.activations;
            let begun = take_activations(&mut step, activations).and_then(|()| {
                with_step(&step, activations, |step| executor.begin(kv, step, &mut pass))
                    .map_err(run_failure)
            });
            let stats = step.stats.take().unwrap_or_default();
            let outcome = begun.map(|()| false);
            self.open.push_back(InFlightStep {
                step,
                arrived,
                started,
                stats,
                trace,
                pass,
                dispatch: None,
                uncounted: Vec::new(),
                outcome,
            });
        }
    }

    fn end(&mut self, mut in_flight: InFlightStep<B>, executor: &Executor<B>) {
        in_flight.step.traceparents = in_flight.trace.take_parents();
        let InFlightStep { mut step, arrived, started, mut stats, mut pass, .. } = in_flight;
        let context = &mut self.context;
        let choices = &mut self.scratch.choices;
        let id = step.id;
        let send = |context: &StageContext<B>, body: Body| {
            let sent = context.mesh.send(context.next.node, body);
            sent.map_err(|error| Failure::new(FailureKind::Unavailable, error))
        };
        let sent = in_flight.outcome.and_then(|_| {
            let kv = &mut context.kv.store;
            let output = with_step(&step, &[], |step| executor.finish(kv, step, &mut pass))
                .map_err(run_failure)?;
            context.backend.check()?;
            for (later, layer, spans) in in_flight.uncounted {
                later(choices);
                context.count(&step, layer, spans.into_iter(), choices);
            }
            step.stage += 1;
            let work_us = started.elapsed().as_micros() as u64;
            stats.work_us = stats.work_us.saturating_add(work_us);
            stats.longest_us = stats.longest_us.max(work_us);
            stats.held_us = stats.held_us.saturating_add(arrived.elapsed().as_micros() as u64);
            stats.end_stage();
            step.stats = Some(stats);
            send(context, onward(step, output))
        });
        if let Err(failure) = sent {
            refuse(&context.mesh, context.epoch, id, failure);
        }
        self.idle.push(pass);
    }
}

impl<B: Engine> StageContext<B> {
    /// Goes on until the step must wait, or is through, which it then says.
    fn advance(
        &mut self,
        InFlightStep { step: wire, stats, pass, dispatch, uncounted, .. }: &mut InFlightStep<B>,
        limit: usize,
        Weights { executor, experts: store, .. }: &mut Weights<B>,
        Scratch { choices, experts, .. }: &mut Scratch,
    ) -> Result<bool, Failure> {
        with_step(wire, &[], |step| {
            loop {
                if let Some((open, store)) = dispatch.as_mut().zip(store.as_mut())
                    && !open.work(store, pass.expert_rows(), stats)?
                {
                    return Ok(false);
                }
                *dispatch = None;
                match executor
                    .advance(&mut self.kv.store, step, pass, limit)
                    .map_err(run_failure)?
                {
                    Stop::Routed => {}
                    stop => return Ok(stop == Stop::Through),
                }
                let layer = self.layers[pass.layer()];
                let Some((dispatcher, store)) = self.dispatcher.as_mut().zip(store.as_mut()) else {
                    let DeviceId { node, number: device } = self.device;
                    let pinned = (pass.row_spans().count() * layer.chosen) as u64;
                    let hits =
                        ExpertHits { node: Some(node), device, pinned, ..Default::default() };
                    stats.add_hits(hits);
                    if let Some(later) = self.backend.routes_later(pass.routed().1) {
                        uncounted.push((later, layer, pass.row_spans().collect()));
                    } else {
                        self.backend.read_routes(pass.routed().1, choices);
                        self.count(wire, layer, pass.row_spans(), choices);
                    }
                    continue;
                };
                dispatcher.read(&*self.backend, pass, choices);
                self.backend.check()?;
                experts.clear();
                experts.extend(choices.iter().map(|choice| layer.first + choice.expert));
                store.tiered().into_iter().for_each(|store| store.note_requests(wire.requests));
                *dispatch = Some(dispatcher.start(store, layer, experts, pass, wire)?);
                self.count(wire, layer, pass.row_spans(), choices);
                if let Some(store) = store.tiered().filter(|store| store.uses_disk()) {
                    executor.guess_next(pass, choices);
                    let next = &self.layers[pass.layer() + 1..];
                    store.expect(choices.iter().map(|choice| next[0].first + choice.expert));
                }
            }
        })
    }

    /// The step that proves a plan comes before any request, and is no part of the history.
    fn count(
        &self,
        step: &Step,
        layer: Layer,
        spans: impl Iterator<Item = usize>,
        choices: &[Route],
    ) {
        for (span, row) in spans.zip(choices.chunks(layer.chosen)).filter(|_| step.requests > 0) {
            let is_holdout = step.spans[span].is_holdout;
            row.iter().for_each(|it| self.tally.count(layer.first + it.expert, is_holdout));
        }
    }
}
