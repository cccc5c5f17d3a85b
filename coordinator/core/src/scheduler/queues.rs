//! The waiting and the running sequences, and the moves between the two.
//!
//! Each move keeps the sequence's blocks, its call to the draft model and its events in step, so the
//! policies in `admission`, `batch` and `results` decide only which move to make.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{
    Failure,
    peer::{finished::Reason, generated::Event},
};

use super::{
    cache::KvCacheManager,
    config::SchedulerConfig,
    drafting::Drafting,
    events::Events,
    request,
    sequence::{Origin, Sequence, SequenceId},
};

/// How a sequence ends.
pub(super) enum Ending {
    Finished {
        reason: Reason,
        now: Duration,
    },
    Failed(Failure),
    /// It failed in a step, so the KV that it computed must leave the cache.
    Poisoned(Failure),
    /// Nobody is left to tell.
    Abandoned,
}

pub(super) struct Queues {
    /// The sequences that hold no blocks, oldest first: new ones, and pre-empted ones.
    pub waiting: BTreeMap<SequenceId, Sequence>,
    pub running: BTreeMap<SequenceId, Sequence>,
    pub cache: KvCacheManager,
    pub drafting: Drafting,
    pub events: Events,
}

impl Queues {
    pub fn new(config: &SchedulerConfig) -> Self {
        Self {
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            cache: KvCacheManager::new(config),
            drafting: Drafting::new(config),
            events: Events::default(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (SequenceId, &Sequence)> {
        self.running.iter().chain(&self.waiting).map(|(&id, sequence)| (id, sequence))
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id))
    }

    pub fn find(&self, origin: Origin) -> Option<SequenceId> {
        self.iter().find(|(_, sequence)| sequence.origin == origin).map(|(id, _)| id)
    }

    /// Starts a waiting sequence, with as much of its KV as the prefix cache has.
    pub fn start(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.waiting.remove(&id) {
            share_cached_prefix(&mut self.cache, &mut sequence);
            self.running.insert(id, sequence);
        }
    }

    /// Lets each prefill skip the pages that others have computed since it last ran.
    pub fn catch_up_with_cache(&mut self) {
        for sequence in self.running.values_mut().filter(|sequence| sequence.is_prefilling()) {
            share_cached_prefix(&mut self.cache, sequence);
        }
    }

    /// Sends a sequence back to its place in the queue. It keeps its tokens and any sample in flight,
    /// and when it starts again it recomputes whatever the cache no longer has.
    pub fn preempt(&mut self, id: SequenceId) {
        if let Some(sequence) = self.remove(id) {
            self.waiting.insert(id, sequence);
        }
    }

    /// Pre-empts every sequence and forgets all KV, because the stages' blocks cannot be trusted.
    pub fn reset_cache(&mut self, config: &SchedulerConfig) {
        while let Some(&id) = self.running.keys().next() {
            self.preempt(id);
        }
        self.cache = KvCacheManager::new(config);
    }

    /// Ends a sequence. Every sequence leaves the scheduler through here.
    pub fn end(&mut self, id: SequenceId, ending: Ending) {
        let Some(sequence) = self.remove(id) else { return };
        let event = match ending {
            Ending::Finished { reason, now } => Event::Finished(sequence.finished(reason, now)),
            Ending::Failed(failure) => Event::Failed(failure),
            Ending::Poisoned(failure) => {
                self.cache.discard(&sequence.tokens, sequence.stats.cached_tokens);
                Event::Failed(failure)
            }
            Ending::Abandoned => return,
        };
        self.events.push_last(sequence.origin, event, sequence.tokens);
    }

    /// Ends a sequence if it is over, or has outgrown the whole pool.
    pub fn end_if_done(&mut self, id: SequenceId, config: &SchedulerConfig, now: Duration) {
        let Some(sequence) = self.get_mut(id) else { return };
        if let Some(reason) = sequence.outcome() {
            self.end(id, Ending::Finished { reason, now });
        } else if let Err(failure) = request::check_room(sequence.rows_needed(), config) {
            self.end(id, Ending::Failed(failure));
        }
    }

    /// Gives a sequence's constraint the token just sampled, if there is one, and has it compute the
    /// next mask. A grammar that cannot be followed fails only its own sequence.
    pub fn advance_constraint(&mut self, id: SequenceId, sampled: Option<u32>) {
        let Some(sequence) = self.get_mut(id) else { return };
        if sequence.outcome().is_some() {
            return;
        }
        let generation = &mut sequence.generation;
        if let Err(failure) = generation.constraint.advance(sampled, &generation.end_tokens) {
            self.end(id, Ending::Failed(failure));
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let mut sequence = self.running.remove(&id).or_else(|| self.waiting.remove(&id))?;
        self.drafting.release(&mut sequence);
        self.cache.release(&mut sequence.kv, &sequence.tokens);
        Some(sequence)
    }
}

fn share_cached_prefix(cache: &mut KvCacheManager, sequence: &mut Sequence) {
    let reusable = &sequence.tokens[..sequence.reusable_rows()];
    cache.share_full_pages(&mut sequence.kv, reusable);
    sequence.note_cache_hit();
}
