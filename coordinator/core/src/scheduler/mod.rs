//! Decides which tokens of which sequences make up each step of one model's pipeline.
//!
//! There is no I/O, clock or tensor here. The caller feeds in requests and results with the time,
//! then drains [`Scheduler::poll_step`] and [`Scheduler::poll_event`].
//!
//! Everything rests on one property of the pipeline: steps pass each layer in the order issued. A
//! page can therefore be shared as soon as the step that fills it is issued, and given to another
//! sequence while steps that use it are still in flight.
//!
//! - `request`: what a request must satisfy.
//! - `sequence`: one request's tokens and progress.
//! - `constraint`: the masks of a request that has a grammar, or reasoning to bound.
//! - `admission`: who waits, who runs, and who gives way when pages run out.
//! - `pacing`: how many steps are in flight, and how large each is.
//! - `batch`: whose tokens fill a step.
//! - `speculation`, `drafting`: drafts, windows in flight, and calls to a draft model.
//! - `results`: what a step's result means for its sequences.
//! - `spotlight`: which of a sequence's steps its trace shows.
//! - `pages`: who holds each KV page, and which page is used next.
//! - `prefix`: finds the page that continues a run of tokens.
//! - `state`, `annex`, `trail`: the window pages, exact tails and recurrent slots that go with pages.

mod admission;
mod annex;
mod batch;
mod constraint;
mod drafting;
mod pacing;
mod pages;
mod prefix;
mod request;
mod results;
mod sequence;
mod speculation;
mod spotlight;
mod state;
#[cfg(test)]
mod tests;
mod trail;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use covey_proto::{
    Body, Epoch, Failure, FailureKind, NodeId, PAGE_TOKENS,
    admin::{Activity, Work},
    peer::{
        Accepted, ExpertHits, Generated, KvMigration, PrefixCache, StatePools, StepStats, Submit,
        finished::Reason, generated::Event,
    },
};

pub(crate) use self::pacing::chunk_rows;
use self::{
    pages::PagePool,
    results::IssuedStep,
    sequence::{Origin, Sequence, SequenceId},
    speculation::{Clock, Experience},
};
pub use self::{speculation::DraftConfig, state::state_pools};

/// [`PAGE_TOKENS`], for indexing.
const PAGE: usize = PAGE_TOKENS as usize;

/// What a scheduler needs to know of a plan and its model.
#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    /// Stamped on each step. Results of other epochs are dropped.
    pub epoch: Epoch,
    /// The length of the pipeline.
    pub stages: usize,
    /// The steps that a stage works on at once.
    pub open_steps: usize,
    /// The size of every step that has the tokens for it, if experts are held apart. Each is then
    /// read or sent for once a step, however many rows chose it.
    pub full_rows: Option<usize>,
    /// The longest sequence, prompt and output together.
    pub context: u32,
    /// The size of the KV pool. While the cluster is short of memory, it holds less than the context.
    pub kv_pages: u32,
    /// The pools beside it, from [`state_pools`].
    pub state: StatePools,
    /// The most sequences that run at once.
    pub parallel: u32,
    /// Token ids are below this.
    pub vocabulary_size: u32,
    /// Whether sequences reuse the KV of a prefix that was already computed.
    pub prefix_cache: bool,
    /// How tokens are drafted.
    pub drafts: DraftConfig,
    /// Equal under two plans that give a request the same tokens.
    pub settings_digest: Bytes,
}

impl SchedulerConfig {
    /// The tokens that the KV pool holds.
    fn pool_tokens(&self) -> usize {
        self.kv_pages as usize * PAGE
    }
}

/// The scheduler of one model under one plan.
pub struct Scheduler {
    config: SchedulerConfig,
    pool: PagePool,
    /// Sequences that hold no pages: new ones, and pre-empted ones.
    waiting: BTreeMap<SequenceId, Sequence>,
    running: BTreeMap<SequenceId, Sequence>,
    in_flight: VecDeque<IssuedStep>,
    events: VecDeque<(NodeId, Generated)>,
    next_sequence: u64,
    next_step: u64,
    last_progress: Duration,
    /// Which half of the usage history the last request counts in.
    is_holdout: Option<bool>,
    /// Over all steps.
    stats: StepStats,
    work: Work,
    clock: Clock,
    experience: Experience,
    draft_calls: VecDeque<Body>,
    next_call: u64,
}

impl Scheduler {
    /// An idle scheduler.
    pub fn new(mut config: SchedulerConfig) -> Self {
        config.stages = config.stages.max(1);
        config.parallel = config.parallel.max(1);
        Self {
            pool: PagePool::new(&config),
            clock: Clock::new(config.drafts.step_us, config.stages),
            experience: Experience::new(&config.drafts),
            draft_calls: VecDeque::new(),
            next_call: 0,
            config,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            in_flight: VecDeque::new(),
            events: VecDeque::new(),
            next_sequence: 0,
            next_step: 1,
            last_progress: Duration::ZERO,
            is_holdout: None,
            stats: StepStats::default(),
            work: Work::default(),
        }
    }

    /// Queues a request. Its first event is `accepted` or `failed`. One with a constraint starts only
    /// after [`set_constraint`](Self::set_constraint).
    pub fn submit(&mut self, gateway: NodeId, submit: Submit, now: Duration) {
        let origin = Origin { gateway, request: submit.request };
        if let Some(first) = self.find(origin) {
            // The gateway cannot tell which of the two the failure is for, so it ends both.
            self.remove(first);
            let message = format!("request id {} is already in use; send it again", origin.request);
            return self.emit(origin, Event::Failed(Failure::new(FailureKind::Invalid, message)));
        }
        let checked =
            request::check(&submit, &self.config).and_then(|()| self.check_queue(&submit));
        if let Err(failure) = checked {
            return self.emit(origin, Event::Failed(failure));
        }
        let settings_digest = self.config.settings_digest.clone();
        let accepted = Accepted { settings_digest, context: self.config.context };
        self.emit(origin, Event::Accepted(accepted));
        let id =
            SequenceId::new(self.next_sequence, submit.age_us, now + admission::handicap(&submit));
        self.next_sequence += 1;
        // Requests take turns. The first one's id is random, so that lone requests fill both halves.
        let half = self.is_holdout.map_or(origin.request.count_ones() % 2 == 1, |last| !last);
        self.is_holdout = Some(half);
        self.waiting.insert(id, Sequence::new(origin, submit, self.config.context, half));
        self.finish_if_done(id, now);
    }

    /// Ends a request with `finished`, and frees its pages at once. An unknown one is ignored.
    pub fn cancel(&mut self, gateway: NodeId, request: u64, now: Duration) {
        if let Some(id) = self.find(Origin { gateway, request }) {
            self.finish(id, Reason::Cancelled, now);
        }
    }

    /// Drops a lost gateway's requests, and the events that it has not been sent.
    pub fn forget_gateway(&mut self, gateway: NodeId) {
        let theirs = self.sequences().filter(|(_, sequence)| sequence.origin.gateway == gateway);
        for id in theirs.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.remove(id);
        }
        self.events.retain(|(to, _)| *to != gateway);
    }

    /// Ends every request with `failure`. Steps in flight may never run, so the cache goes too.
    pub fn fail_all(&mut self, failure: &Failure) {
        self.running.append(&mut self.waiting);
        for sequence in std::mem::take(&mut self.running).into_values() {
            self.emit(sequence.origin, Event::Failed(failure.clone()));
        }
        self.in_flight.clear();
        self.pool = PagePool::new(&self.config);
    }

    /// The next event, and the gateway that it is for.
    pub fn poll_event(&mut self) -> Option<(NodeId, Generated)> {
        self.events.pop_front()
    }

    /// A snapshot for `covey status`.
    pub fn activity(&self) -> Activity {
        Activity {
            running: self.running.len() as u32,
            queued: self.waiting.len() as u32,
            free_pages: self.pool.available() as u32,
            total_pages: self.config.kv_pages,
        }
    }

    /// What the stages hold for it: its epoch, and how many units of each pool were ever written.
    pub fn kv_migration(&self) -> KvMigration {
        KvMigration { epoch: Some(self.config.epoch), ..self.pool.touched() }
    }

    /// The tokens that running sequences would have to compute again without their KV.
    pub fn running_tokens(&self) -> usize {
        self.running.values().map(|sequence| sequence.table.len()).sum()
    }

    /// Goes on under another plan, whose pools have the same sizes and contents. No step is in flight.
    pub fn succeed(&mut self, config: SchedulerConfig) {
        let SchedulerConfig { epoch, stages, open_steps, full_rows, .. } = config;
        self.work = Work::default();
        self.config =
            SchedulerConfig { epoch, stages, open_steps, full_rows, ..self.config.clone() };
    }

    /// Its prefix cache, for a scheduler on another node. It has no request and no step in flight.
    pub fn snapshot(&self) -> PrefixCache {
        PrefixCache { written: Some(self.kv_migration()), ..self.pool.snapshot() }
    }

    /// An idle scheduler that goes on with another's prefix cache, unless that does not fit `config`.
    pub fn restore(config: SchedulerConfig, cache: &PrefixCache) -> Option<Self> {
        Some(Self { pool: PagePool::restore(&config, cache)?, ..Self::new(config) })
    }

    /// What it has done under its plan.
    pub fn work(&self) -> &Work {
        &self.work
    }

    /// Where each node has found the experts that it computed.
    pub fn hits(&self) -> &[ExpertHits] {
        &self.stats.hits
    }

    /// While steps are in flight: when the last result came, or the idle pipeline was given work.
    pub fn waiting_since(&self) -> Option<Duration> {
        (!self.in_flight.is_empty()).then_some(self.last_progress)
    }

    fn sequences(&self) -> impl Iterator<Item = (&SequenceId, &Sequence)> {
        self.running.iter().chain(&self.waiting)
    }

    fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id))
    }

    fn find(&self, origin: Origin) -> Option<SequenceId> {
        self.sequences().find(|(_, sequence)| sequence.origin == origin).map(|(id, _)| *id)
    }

    fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let mut sequence = self.running.remove(&id).or_else(|| self.waiting.remove(&id))?;
        Self::cancel_call(&mut self.draft_calls, &mut sequence);
        if let Some(speculation) = &sequence.speculation {
            self.experience = speculation.experience();
        }
        self.pool.release(&mut sequence.table, &sequence.tokens);
        Some(sequence)
    }

    fn finish_if_done(&mut self, id: SequenceId, now: Duration) {
        let Some(sequence) = self.running.get(&id).or(self.waiting.get(&id)) else { return };
        if let Some(reason) = sequence.outcome() {
            self.finish(id, reason, now);
        } else if let Err(failure) = request::check_room(sequence.rows_needed(), &self.config) {
            self.fail(id, failure);
        }
    }

    fn finish(&mut self, id: SequenceId, reason: Reason, now: Duration) {
        if let Some(sequence) = self.remove(id) {
            self.emit(sequence.origin, Event::Finished(sequence.stats(reason, now)));
        }
    }

    fn fail(&mut self, id: SequenceId, failure: Failure) {
        if let Some(sequence) = self.remove(id) {
            self.emit(sequence.origin, Event::Failed(failure));
        }
    }

    /// Tokens that continue the last event's travel with it.
    fn emit(&mut self, origin: Origin, event: Event) {
        if let (Event::Tokens(more), Some((gateway, last))) = (&event, self.events.back_mut())
            && (Origin { gateway: *gateway, request: last.request }) == origin
            && let Some(Event::Tokens(tokens)) = &mut last.event
            && tokens.position as usize + tokens.tokens.len() == more.position as usize
        {
            return tokens.tokens.extend_from_slice(&more.tokens);
        }
        let generated = Generated { request: origin.request, event: Some(event) };
        self.events.push_back((origin.gateway, generated));
    }
}
