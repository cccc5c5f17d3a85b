//! The steps inside one stage. While one waits for its experts the next runs, and never passes it.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use covey_backend::Route;
use covey_cpu::Cpu;
use covey_model::{Executor, Passage, Stop};
use covey_proto::{
    Body, Epoch, Failure, FailureKind, NodeId,
    peer::{Accounts, ExpertHits, ExpertReply, Step},
};

use super::{
    compute::{MAX_WAITING, refuse},
    part::Weights,
    step::{begin_trace, onward, run_failure, take_activations, with_step},
};
use crate::{
    experts::{Dispatcher, Errand, Layer, Tally},
    kv::KvLease,
    mesh::Mesh,
    traces,
};

/// What a stage's steps pass through.
pub(super) struct Course {
    pub cpu: Arc<Cpu>,
    pub mesh: Mesh,
    pub epoch: Epoch,
    /// Who gets the output: the next stage, or the coordinator.
    pub next: NodeId,
    pub kv: KvLease,
    pub layers: Vec<Layer>,
    pub tally: Arc<Tally>,
    /// Present when the experts are held apart.
    pub dispatcher: Option<Dispatcher>,
}

pub(super) struct Lane {
    course: Course,
    waiting: VecDeque<(Step, Instant)>,
    /// Oldest first.
    open: VecDeque<Trip>,
    idle: Vec<Passage<Cpu>>,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    activations: Vec<f32>,
    choices: Vec<Route>,
    experts: Vec<u32>,
}

/// A step that has begun.
struct Trip {
    step: Step,
    arrived: Instant,
    /// When it had its turn.
    started: Instant,
    accounts: Accounts,
    trace: traces::Shared,
    passage: Passage<Cpu>,
    errand: Option<Errand>,
    /// Whether it has passed every layer, or why it never will.
    outcome: Result<bool, Failure>,
}

impl Lane {
    /// A stage that works on up to `open_steps` at once.
    pub fn new(course: Course, open_steps: usize) -> Self {
        let idle = (0..open_steps).map(|_| Passage::new(&*course.cpu)).collect();
        let (waiting, open) = Default::default();
        Self { course, waiting, open, idle, scratch: Scratch::default() }
    }

    pub fn kv(&self) -> &KvLease {
        &self.course.kv
    }

    pub fn into_kv(self) -> KvLease {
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
    pub fn work(&mut self, weights: &mut Weights) {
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

    fn begin_waiting(&mut self, executor: &Executor<Cpu>) {
        while !self.waiting.is_empty()
            && let Some(mut passage) = self.idle.pop()
            && let Some((mut step, arrived)) = self.waiting.pop_front()
        {
            let started = Instant::now();
            let trace = begin_trace(&mut step);
            let (kv, activations) = (&self.course.kv.store, &mut self.scratch.activations);
            let begun = take_activations(&mut step, activations).and_then(|()| {
                with_step(&step, activations, |step| executor.begin(kv, step, &mut passage))
                    .map_err(run_failure)
            });
            let (accounts, outcome) =
                (step.accounts.take().unwrap_or_default(), begun.map(|()| false));
            self.open.push_back(Trip {
                step,
                arrived,
                started,
                accounts,
                trace,
                passage,
                errand: None,
                outcome,
            });
        }
    }

    fn end(&mut self, trip: Trip, executor: &Executor<Cpu>) {
        let Trip {
            mut step, arrived, started, mut accounts, mut trace, mut passage, outcome, ..
        } = trip;
        step.traceparents = trace.take_parents();
        let (Course { mesh, epoch, next, kv, .. }, id) = (&mut self.course, step.id);
        let send = |body: Body| {
            mesh.send(*next, body).map_err(|error| Failure::new(FailureKind::Unavailable, error))
        };
        let sent = outcome.and_then(|_| {
            let output =
                with_step(&step, &[], |step| executor.finish(&mut kv.store, step, &mut passage))
                    .map_err(run_failure)?;
            let work_us = started.elapsed().as_micros() as u64;
            accounts.work_us = accounts.work_us.saturating_add(work_us);
            accounts.longest_us = accounts.longest_us.max(work_us);
            accounts.held_us =
                accounts.held_us.saturating_add(arrived.elapsed().as_micros() as u64);
            accounts.end_stage();
            step.accounts = Some(accounts);
            onward(step, output).and_then(send)
        });
        if let Err(failure) = sent {
            refuse(mesh, *epoch, id, failure);
        }
        self.idle.push(passage);
    }
}

impl Course {
    /// Goes on until the step must wait, or is through, which it then says.
    fn advance(
        &mut self,
        Trip { step: wire, accounts, passage, errand, .. }: &mut Trip,
        limit: usize,
        Weights { executor, experts: store, .. }: &mut Weights,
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
                passage.read_routes(&*self.cpu, choices);
                experts.clear();
                experts.extend(choices.iter().map(|choice| layer.first + choice.expert));
                self.count(wire, passage, experts.chunks(layer.chosen));

                let Some((dispatcher, store)) = self.dispatcher.as_mut().zip(store.as_mut()) else {
                    let (node, pinned) = (Some(self.mesh.id()), experts.len() as u64);
                    accounts.add_hits(ExpertHits { node, pinned, ..ExpertHits::default() });
                    continue;
                };
                store.note_requests(wire.requests);
                let (device, rows) = ((&*self.cpu, &mut *store), passage.expert_rows());
                *errand = Some(dispatcher.start(device, layer, experts, rows, wire)?);
                if store.uses_disk() {
                    executor.guess_next(passage, choices);
                    let next = &self.layers[passage.layer() + 1..];
                    store.expect(choices.iter().map(|choice| next[0].first + choice.expert));
                }
            }
        })
    }

    /// The step that proves a plan comes before any request, and is no part of the history.
    fn count<'a>(
        &self,
        step: &Step,
        passage: &Passage<Cpu>,
        rows: impl Iterator<Item = &'a [u32]>,
    ) {
        for (span, experts) in passage.row_spans().zip(rows).filter(|_| step.requests > 0) {
            let is_second_half = step.spans[span].is_second_half;
            experts.iter().for_each(|&expert| self.tally.count(expert, is_second_half));
        }
    }
}
