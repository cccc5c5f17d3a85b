//! The steps inside one stage. While one waits for its experts the next runs, and never passes it.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use covey_backend::Route;
use covey_model::{Executor, KvStore, Passage, Stop};
use covey_proto::{
    Body, DeviceId, Epoch, Failure, FailureKind, NodeId,
    peer::{Accounts, ExpertHits, ExpertReply, Step},
};

use super::{
    compute::{MAX_WAITING, refuse},
    engine::{Engine, LaterRoutes},
    part::Weights,
    step::{begin_trace, onward, run_failure, take_activations, with_step},
};
use crate::{
    experts::{Dispatcher, Errand, Layer, OwnExperts, Tally},
    kv::KvLease,
    mesh::Mesh,
    traces,
};

/// What a stage's steps pass through.
pub(super) struct Course<B: Engine> {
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

pub(crate) struct Lane<B: Engine> {
    course: Course<B>,
    waiting: VecDeque<(Step, Instant)>,
    /// Oldest first.
    open: VecDeque<Trip<B>>,
    idle: Vec<Passage<B>>,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    activations: Vec<f32>,
    choices: Vec<Route>,
    experts: Vec<u32>,
}

/// A step that has begun.
struct Trip<B: Engine> {
    step: Step,
    arrived: Instant,
    /// When it had its turn.
    started: Instant,
    accounts: Accounts,
    trace: traces::Shared,
    passage: Passage<B>,
    errand: Option<Errand<B>>,
    /// The choices that are counted once it is through, with their layer and their rows' spans.
    uncounted: Vec<(LaterRoutes, Layer, Vec<usize>)>,
    /// Whether it has passed every layer, or why it never will.
    outcome: Result<bool, Failure>,
}

impl<B: Engine> Lane<B> {
    /// A stage that works on up to `open_steps` at once.
    pub(super) fn new(course: Course<B>, open_steps: usize) -> Self {
        let idle = (0..open_steps).map(|_| Passage::new(&*course.backend)).collect();
        let (waiting, open) = Default::default();
        Self { course, waiting, open, idle, scratch: Scratch::default() }
    }

    pub fn kv(&self) -> &KvLease<B> {
        &self.course.kv
    }

    /// Its state and its buffers, before its first step.
    pub fn for_rehearsal(&mut self) -> (&mut KvStore<B>, &mut [Passage<B>]) {
        (&mut self.course.kv.store, &mut self.idle)
    }

    pub fn into_kv(self) -> KvLease<B> {
        self.course.kv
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
        for Trip { errand, passage, accounts, outcome, .. } in &mut self.open {
            if let Some(errand) = errand.as_mut().filter(|errand| errand.awaits(from, &reply))
                && let Some(dispatcher) = &mut self.course.dispatcher
            {
                let results = passage.expert_rows().1;
                let taken = errand.handle_reply(dispatcher, (reply, arrived), results, accounts);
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
            for trip in &mut self.open {
                if trip.outcome == Ok(false) {
                    trip.outcome = self.course.advance(trip, limit, weights, &mut self.scratch);
                }
                limit = trip.passage.frontier();
            }
            let Some(trip) = self.open.pop_front_if(|trip| trip.outcome != Ok(false)) else {
                return;
            };
            self.end(trip, &weights.executor);
        }
    }

    fn begin_waiting(&mut self, executor: &Executor<B>) {
        while !self.waiting.is_empty()
            && let Some(mut passage) = self.idle.pop()
            && let Some((mut step, arrived)) = self.waiting.pop_front()
        {
            let started = Instant::now();
            let trace = begin_trace(&mut step);
            let kv = &self.course.kv.store;
            let activations = &mut self.scratch.activations;
            let begun = take_activations(&mut step, activations).and_then(|()| {
                with_step(&step, activations, |step| executor.begin(kv, step, &mut passage))
                    .map_err(run_failure)
            });
            let accounts = step.accounts.take().unwrap_or_default();
            let outcome = begun.map(|()| false);
            self.open.push_back(Trip {
                step,
                arrived,
                started,
                accounts,
                trace,
                passage,
                errand: None,
                uncounted: Vec::new(),
                outcome,
            });
        }
    }

    fn end(&mut self, mut trip: Trip<B>, executor: &Executor<B>) {
        trip.step.traceparents = trip.trace.take_parents();
        let Trip { mut step, arrived, started, mut accounts, mut passage, .. } = trip;
        let course = &mut self.course;
        let choices = &mut self.scratch.choices;
        let id = step.id;
        let send = |course: &Course<B>, body: Body| {
            let sent = course.mesh.send(course.next.node, body);
            sent.map_err(|error| Failure::new(FailureKind::Unavailable, error))
        };
        let sent = trip.outcome.and_then(|_| {
            let kv = &mut course.kv.store;
            let output = with_step(&step, &[], |step| executor.finish(kv, step, &mut passage))
                .map_err(run_failure)?;
            course.backend.check()?;
            for (later, layer, spans) in trip.uncounted {
                later(choices);
                course.count(&step, layer, spans.into_iter(), choices);
            }
            step.device = course.next.number;
            let work_us = started.elapsed().as_micros() as u64;
            accounts.work_us = accounts.work_us.saturating_add(work_us);
            accounts.longest_us = accounts.longest_us.max(work_us);
            accounts.held_us =
                accounts.held_us.saturating_add(arrived.elapsed().as_micros() as u64);
            accounts.end_stage();
            step.accounts = Some(accounts);
            send(course, onward(step, output))
        });
        if let Err(failure) = sent {
            refuse(&course.mesh, course.epoch, id, failure);
        }
        self.idle.push(passage);
    }
}

impl<B: Engine> Course<B> {
    /// Goes on until the step must wait, or is through, which it then says.
    fn advance(
        &mut self,
        Trip { step: wire, accounts, passage, errand, uncounted, .. }: &mut Trip<B>,
        limit: usize,
        Weights { executor, experts: store, .. }: &mut Weights<B>,
        Scratch { choices, experts, .. }: &mut Scratch,
    ) -> Result<bool, Failure> {
        with_step(wire, &[], |step| {
            loop {
                if let Some((open, store)) = errand.as_mut().zip(store.as_mut())
                    && !open.work(store, passage.expert_rows(), accounts)?
                {
                    return Ok(false);
                }
                *errand = None;
                match executor
                    .advance(&mut self.kv.store, step, passage, limit)
                    .map_err(run_failure)?
                {
                    Stop::Routed => {}
                    stop => return Ok(stop == Stop::Through),
                }
                let layer = self.layers[passage.layer()];
                let Some((dispatcher, store)) = self.dispatcher.as_mut().zip(store.as_mut()) else {
                    let DeviceId { node, number: device } = self.device;
                    let pinned = (passage.row_spans().count() * layer.chosen) as u64;
                    let hits =
                        ExpertHits { node: Some(node), device, pinned, ..Default::default() };
                    accounts.add_hits(hits);
                    if let Some(later) = self.backend.routes_later(passage.routed().1) {
                        uncounted.push((later, layer, passage.row_spans().collect()));
                    } else {
                        self.backend.read_routes(passage.routed().1, choices);
                        self.count(wire, layer, passage.row_spans(), choices);
                    }
                    continue;
                };
                dispatcher.read(&*self.backend, passage, choices);
                self.backend.check()?;
                experts.clear();
                experts.extend(choices.iter().map(|choice| layer.first + choice.expert));
                store.tiered().into_iter().for_each(|store| store.note_requests(wire.requests));
                *errand = Some(dispatcher.start(store, layer, experts, passage, wire)?);
                self.count(wire, layer, passage.row_spans(), choices);
                if let Some(store) = store.tiered().filter(|store| store.uses_disk()) {
                    executor.guess_next(passage, choices);
                    let next = &self.layers[passage.layer() + 1..];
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
            let is_second_half = step.spans[span].is_second_half;
            row.iter().for_each(|it| self.tally.count(layer.first + it.expert, is_second_half));
        }
    }
}
