//! Decides which tokens of which sequences make up each step of one pipeline.
//!
//! There is no I/O, clock or tensor here. The caller feeds in requests and results with the time,
//! then drains [`Scheduler::poll_step`] and [`Scheduler::poll_event`].
//!
//! Everything rests on one property of the pipeline: steps pass each layer in the order issued. A
//! page can therefore be shared as soon as the step that fills it is issued, and given to another
//! sequence while steps that use it are still in flight.
//!
//! The state:
//! - `config`: what the scheduler knows of its plan and its model.
//! - `sequence`: one request's tokens and progress.
//! - `constraint`: the token masks of a request that has a grammar, or reasoning to bound.
//! - `cache`: the blocks that each sequence holds in each cache group, and the prefix cache.
//! - `queues`: the waiting and the running sequences, and the moves between the two.
//! - `in_flight`: the steps that have not been answered yet.
//! - `events`: what waits to be sent to gateways.
//! - `draft_calls`: the messages between a model's scheduler and its draft model's.
//!
//! The policies, in the order in which a request meets them:
//! - `request`: what a request must satisfy.
//! - `admission`: who waits, who runs, and who gives way when pages run out.
//! - `speculation`, `drafting`: the drafts that go with a sequence's newest token.
//! - `pacing`: how many steps are in flight, and how large each is.
//! - `batch`: whose tokens fill a step.
//! - `results`: what a step's result means for its sequences.
//! - `migration`: how the KV moves to another plan's stages.

mod admission;
mod batch;
mod cache;
mod config;
mod constraint;
mod draft_calls;
mod drafting;
mod events;
mod in_flight;
mod migration;
mod pacing;
mod queues;
mod request;
mod results;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;

use std::time::Duration;

use covey_proto::{
    Failure, FailureKind, NodeId,
    admin::{Activity, Work},
    peer::{
        Accepted, ExpertHits, Generated, PrefixCache, Step, StepResult, StepStats, Submit,
        finished::Reason, generated::Event,
    },
};
use covey_text::OutputConstraint;

use self::{
    cache::KvCacheManager,
    constraint::ConstraintState,
    in_flight::InFlight,
    migration::Migration,
    pacing::Pacing,
    queues::{Ending, Queues},
    results::Recorder,
    sequence::{Origin, Sequence, SequenceId},
};
pub use self::{
    config::SchedulerConfig,
    draft_calls::{DraftCall, DraftCallId, DraftReply, DraftRequest},
    speculation::DraftConfig,
};

/// The scheduler of one pipeline.
pub struct Scheduler {
    config: SchedulerConfig,
    queues: Queues,
    in_flight: InFlight,
    migration: Migration,
    /// How many requests have been accepted.
    requests: u64,
    /// Whether the last request counts in the held-out half of the experts' usage history.
    last_was_holdout: Option<bool>,
    /// The expert hits of all steps so far.
    stats: StepStats,
    work: Work,
}

impl Scheduler {
    /// An idle scheduler.
    pub fn new(mut config: SchedulerConfig) -> Self {
        config.stages = config.stages.max(1);
        config.parallel = config.parallel.max(1);
        Self {
            queues: Queues::new(&config),
            config,
            in_flight: InFlight::default(),
            migration: Migration::default(),
            requests: 0,
            last_was_holdout: None,
            stats: StepStats::default(),
            work: Work::default(),
        }
    }

    /// Queues a request. Its first event is `accepted` or `failed`. One with a constraint starts only
    /// after [`set_constraint`](Self::set_constraint).
    pub fn submit(&mut self, gateway: NodeId, submit: Submit, now: Duration) {
        let Self { config, queues, .. } = self;
        let origin = Origin::Gateway { node: gateway, request: submit.request };
        if let Some(first) = queues.find(origin) {
            // The gateway cannot tell which of the two the failure is for, so it ends both.
            let message = format!("request id {} is already in use; send it again", submit.request);
            return queues.end(first, Ending::Failed(Failure::new(FailureKind::Invalid, message)));
        }
        let checked = request::check(&submit, config);
        if let Err(failure) = checked.and_then(|()| admission::check_queue(queues, &submit)) {
            return queues.events.push(origin, Event::Failed(failure));
        }
        let settings_digest = config.settings_digest.clone();
        let accepted = Accepted { settings_digest, context: config.context };
        queues.events.push(origin, Event::Accepted(accepted));

        let id = admission::sequence_id(self.requests, &submit, now);
        let is_holdout = self.count_request(submit.request);
        self.enqueue(id, Sequence::new(id, origin, submit, self.config.context, is_holdout), now);
    }

    /// Counts a request, and says whether it is in the held-out half of the experts' usage history.
    /// Requests take turns. The first one goes by its random id, so that lone requests fill both halves.
    fn count_request(&mut self, random_id: u64) -> bool {
        self.requests += 1;
        let is_holdout =
            self.last_was_holdout.map_or(random_id.count_ones() % 2 == 1, |last| !last);
        self.last_was_holdout = Some(is_holdout);
        is_holdout
    }

    fn enqueue(&mut self, id: SequenceId, sequence: Sequence, now: Duration) {
        self.queues.waiting.insert(id, sequence);
        self.queues.end_if_done(id, &self.config, now);
    }

    /// Hands a waiting request its compiled constraint, already advanced over the submitted output.
    pub fn set_constraint(
        &mut self,
        gateway: NodeId,
        request: u64,
        constraint: Result<OutputConstraint, Failure>,
        now: Duration,
    ) {
        let Some(id) = self.queues.find(Origin::Gateway { node: gateway, request }) else { return };
        let Some(sequence) = self.queues.waiting.get_mut(&id) else { return };
        if !matches!(sequence.generation.constraint, ConstraintState::Compiling) {
            return;
        }
        match constraint {
            Ok(constraint) => {
                sequence.generation.constraint =
                    ConstraintState::Active { constraint: Box::new(constraint), next_mask: None };
                self.queues.advance_constraint(id, None);
                self.queues.end_if_done(id, &self.config, now);
            }
            Err(failure) => self.queues.end(id, Ending::Failed(failure)),
        }
    }

    /// The next step to send to the first stage. Call it until it gives `None`, and send the steps
    /// in that order.
    pub fn poll_step(&mut self, now: Duration) -> Option<Step> {
        let Self { config, queues, in_flight, .. } = self;
        let epoch = Some(config.epoch);
        let step =
            Step { epoch, id: in_flight.next_id(), requests: self.requests, ..Step::default() };
        if self.migration.is_active() {
            let cache_ops = Some(self.migration.poll_ops(in_flight.len())?);
            in_flight.push(Vec::new(), now);
            return Some(Step { cache_ops, ..step });
        }

        queues.catch_up_with_cache();
        admission::admit(queues, config);
        queues.drafting.prepare(&mut queues.running, config, now);
        let pacing = Pacing::new(&queues.running, in_flight.len(), config);
        if !pacing.has_room() {
            return None;
        }
        let batch = batch::fill(step, queues, &pacing, config, now)?;
        self.work.prefill_tokens += batch.prefill_rows as u64;
        in_flight.push(batch.spans, now);
        Some(batch.step)
    }

    /// Records a step's result. One of another epoch, or for no step in flight, is ignored.
    ///
    /// # Errors
    ///
    /// The step failed, an earlier one was lost, or the result does not answer the step. The
    /// stages' KV is then unknown, and the caller must call [`Scheduler::fail_all`].
    pub fn handle_result(&mut self, result: StepResult, now: Duration) -> Result<(), Failure> {
        let Self { config, queues, in_flight, work, .. } = self;
        if result.epoch != Some(config.epoch) || !in_flight.contains(result.id) {
            return Ok(());
        }
        let step = in_flight.complete(&result, config.vocabulary_size, now)?;
        if !step.spans.is_empty() {
            let stats = result.stats.unwrap_or_default();
            Recorder { queues, work, config, now }.record(&step, result.spans, &stats);
            for hits in stats.hits {
                self.stats.add_hits(hits);
            }
        } else if let Some(failure) = result.import_failure {
            tracing::warn!("the KV cache could not be moved, and will be recomputed: {failure}");
            self.migration.abandon_imports();
            queues.reset_cache(config);
        }
        self.migration.advance(queues, in_flight.len());
        Ok(())
    }

    /// The next event, and the gateway that it is for.
    pub fn poll_event(&mut self) -> Option<(NodeId, Generated)> {
        self.queues.events.pop()
    }

    /// The next message for the draft model's scheduler.
    pub fn poll_draft_call(&mut self) -> Option<DraftCall> {
        self.queues.drafting.poll_call()
    }

    /// Takes a reply of the draft model's scheduler.
    pub fn handle_draft_reply(&mut self, reply: DraftReply, now: Duration) {
        let Queues { running, waiting, drafting, .. } = &mut self.queues;
        let sequences = running.values_mut().chain(waiting.values_mut());
        drafting.handle_reply(sequences, reply, &self.config, now);
    }

    /// Takes a message from the scheduler of the model that this one drafts for. That has at most one call
    /// for each of its running sequences, which bounds the queue.
    pub fn handle_draft_call(&mut self, call: DraftCall, now: Duration) {
        match call {
            DraftCall::Start(request) if request::can_draft(&request, &self.config) => {
                let id = SequenceId::new(self.requests, 0, now);
                let is_holdout = self.count_request(request.id.serial);
                self.enqueue(
                    id,
                    Sequence::for_drafts(id, request, self.config.context, is_holdout),
                    now,
                );
            }
            DraftCall::Start(request) => self.queues.events.push_draft_reply(request.refuse()),
            DraftCall::Cancel(call) => {
                if let Some(id) = self.queues.find(Origin::Draft(call)) {
                    self.queues.end(id, Ending::Finished { reason: Reason::Cancelled, now });
                }
            }
        }
    }

    /// The next reply for the scheduler of the model that this one drafts for.
    pub fn poll_draft_reply(&mut self) -> Option<DraftReply> {
        self.queues.events.pop_draft_reply()
    }

    /// Ends a request with `finished`, and frees its pages at once. An unknown one is ignored.
    pub fn cancel(&mut self, gateway: NodeId, request: u64, now: Duration) {
        if let Some(id) = self.queues.find(Origin::Gateway { node: gateway, request }) {
            self.queues.end(id, Ending::Finished { reason: Reason::Cancelled, now });
        }
    }

    /// Drops a lost gateway's requests, and the events that it has not been sent.
    pub fn forget_gateway(&mut self, gateway: NodeId) {
        let theirs = self.queues.iter().filter(
            |(_, sequence)| matches!(sequence.origin, Origin::Gateway { node, .. } if node == gateway),
        );
        for id in theirs.map(|(id, _)| id).collect::<Vec<_>>() {
            self.queues.end(id, Ending::Abandoned);
        }
        self.queues.events.forget_gateway(gateway);
    }

    /// Ends every request with `failure`. Steps in flight may never run, so the cache goes too.
    pub fn fail_all(&mut self, failure: &Failure) {
        self.queues.reset_cache(&self.config);
        while let Some(&id) = self.queues.waiting.keys().next() {
            self.queues.end(id, Ending::Failed(failure.clone()));
        }
        self.in_flight.clear();
        self.migration = Migration::default();
    }

    /// Starts or stops draining. A scheduler that drains issues no spans, and exports its KV once no
    /// step is in flight. The caller goes on polling for steps until [`is_drained`](Self::is_drained).
    pub fn set_draining(&mut self, is_draining: bool) {
        self.migration.wants_export = is_draining;
        self.migration.advance(&self.queues, self.in_flight.len());
    }

    /// Whether the stages have exported all KV, so that another plan can take over.
    pub fn is_drained(&self) -> bool {
        self.migration.has_issued_exports() && self.in_flight.is_empty()
    }

    /// Goes on under another plan, once drained. The `donors` are the nodes that may have KV to
    /// give. The caller must not poll for steps until the new stages have loaded.
    ///
    /// The KV moves if the plan has the same cache groups and content keys, and is otherwise recomputed.
    pub fn migrate_to(&mut self, config: SchedulerConfig, donors: Vec<NodeId>) {
        let is_compatible =
            config.cache == self.config.cache && config.key_root == self.config.key_root;
        self.config.take_placement(config);
        self.work = Work::default();
        match std::mem::take(&mut self.migration).into_imports(donors) {
            Some(imports) if is_compatible => self.migration = imports,
            _ => {
                self.migration = Migration::without_imports();
                self.queues.reset_cache(&self.config);
            }
        }
        self.migration.advance(&self.queues, self.in_flight.len());
    }

    /// Whether the stages have yet to get all of the KV that [`migrate_to`](Self::migrate_to) moves.
    pub fn is_importing(&self) -> bool {
        self.migration.donors().is_some()
    }

    /// The nodes that must keep their old stages, because KV is still being imported from them.
    pub fn donors(&self) -> &[NodeId] {
        self.migration.donors().unwrap_or_default()
    }

    /// The prefix cache, for a scheduler on another node. This one has no request and no step in flight.
    pub fn snapshot(&self) -> PrefixCache {
        if self.is_importing() {
            // The stages do not hold all of it yet.
            return PrefixCache::default();
        }
        PrefixCache { epoch: Some(self.config.epoch), ..self.queues.cache.snapshot() }
    }

    /// An idle scheduler that goes on with another's prefix cache, unless that does not fit `config`.
    pub fn restore(config: SchedulerConfig, snapshot: &PrefixCache) -> Option<Self> {
        let mut scheduler = Self::new(config);
        scheduler.queues.cache = KvCacheManager::new(&scheduler.config).restore(snapshot)?;
        Some(scheduler)
    }

    /// The counts that `covey status` shows.
    pub fn activity(&self) -> Activity {
        Activity {
            running: self.queues.running.len() as u32,
            queued: self.queues.waiting.len() as u32,
            free_pages: self.queues.cache.available_pages() as u32,
            total_pages: self.config.cache.kv_pages(),
        }
    }

    /// What the scheduler has done under its plan.
    pub fn work(&self) -> &Work {
        &self.work
    }

    /// Where each node has found the experts that it computed.
    pub fn hits(&self) -> &[ExpertHits] {
        &self.stats.hits
    }

    /// How many pages of the full group were ever written. A migration moves at most so many.
    pub fn written_pages(&self) -> u32 {
        self.queues.cache.touched_pages()
    }

    /// The tokens that running sequences would have to compute again without their KV.
    pub fn running_tokens(&self) -> usize {
        self.queues.running.values().map(|sequence| sequence.kv.len()).sum()
    }

    /// While steps are in flight: when the last result came, or the idle pipeline was given work.
    pub fn waiting_since(&self) -> Option<Duration> {
        self.in_flight.waiting_since()
    }
}
