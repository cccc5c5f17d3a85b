//! Drives a scheduler and a pipeline, and checks both at every step.

use std::{collections::VecDeque, time::Duration};

use covey_cache::{CacheKind, CacheLayout};
use covey_proto::{
    Epoch, Failure, NodeId,
    peer::{Finished, Sampling, StepResult, Submit, Token, finished::Reason, generated::Event},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::pipeline::{Pipeline, VOCABULARY, answer};
use crate::scheduler::{
    DraftCall, DraftConfig, DraftReply, DraftRequest, Scheduler, SchedulerConfig,
};

pub struct Rig {
    pub scheduler: Scheduler,
    pub pipeline: Pipeline,
    pub now: Duration,
    pub in_flight: VecDeque<(Duration, StepResult)>,
    /// The client of each request, whose id is its index here.
    pub clients: Vec<Client>,
    /// Whether a sequence that had run has been seen waiting.
    pub preempted: bool,
    /// The chance that the draft model is right, and what decides that.
    pub drafter: (f64, StdRng),
    /// The chance that one of its events comes only after the next result.
    pub lateness: f64,
    pub is_drafter_hung: bool,
    drafted: VecDeque<DraftReply>,
}

/// What one request has been sent.
#[derive(Default)]
pub struct Client {
    /// The tokens that the request must get, with their positions. The list starts empty for a
    /// constrained request, whose tokens are taken as they come.
    expected: Vec<(u32, Token)>,
    is_constrained: bool,
    accepted: bool,
    pub has_started: bool,
    /// When each token came.
    pub arrivals: Vec<Duration>,
    pub end: Option<Result<Finished, Failure>>,
}

pub fn gateway() -> NodeId {
    NodeId::from_key([1; 32])
}

pub fn config(stages: usize) -> SchedulerConfig {
    SchedulerConfig {
        groups: 0,
        concurrent_steps: 1,
        full_rows: None,
        epoch: Epoch { term: 1, coordinator: Some(gateway()), counter: 1 },
        stages,
        context: 4096,
        cache: pages(64),
        parallel: 16,
        vocabulary_size: VOCABULARY,
        prefix_cache: true,
        drafts: DraftConfig { depth: Some(0), ..DraftConfig::default() },
        settings_digest: Default::default(),
        key_root: Default::default(),
    }
}

/// The layout of a model whose layers all see the whole sequence.
pub fn pages(count: u32) -> CacheLayout {
    CacheLayout::plan([], count, 1)
}

/// The kinds of state that a model has beside full pages. A `window` of 0 is none.
pub fn kinds(window: u32, is_recurrent: bool, is_packed: bool) -> Vec<CacheKind> {
    let window = (window > 0).then_some(CacheKind::Window { tokens: window });
    let slot = is_recurrent.then_some(CacheKind::Slot);
    let tail = is_packed.then_some(CacheKind::ExactTail);
    [window, slot, tail].into_iter().flatten().collect()
}

/// Drafts come from a draft model that takes no time.
pub fn drafts(depth: Option<u32>, spans_in_flight: Option<u32>) -> DraftConfig {
    DraftConfig {
        depth,
        spans_in_flight,
        model_token_us: Some(0.0),
        has_mtp_head: false,
        token_us: 9000.0,
        row_us: 1000.0,
    }
}

/// Tokens that depend on the seed alone, so that a longer text continues a shorter one.
pub fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..length).map(|_| rng.random_range(0..VOCABULARY)).collect()
}

pub fn request(prompt: Vec<u32>, max_tokens: u32) -> Submit {
    let sampling = Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Default::default() };
    Submit { prompt, max_tokens, sampling: Some(sampling), ..Default::default() }
}

impl Rig {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            pipeline: Pipeline::new(&config),
            scheduler: Scheduler::new(config),
            now: Duration::ZERO,
            in_flight: VecDeque::new(),
            clients: Vec::new(),
            preempted: false,
            drafter: (0.0, StdRng::seed_from_u64(0)),
            lateness: 0.05,
            is_drafter_hung: false,
            drafted: VecDeque::new(),
        }
    }

    /// Submits a request, and returns its id.
    pub fn submit(&mut self, submit: Submit) -> usize {
        let id = self.clients.len();
        let is_constrained = submit.constraint.is_some();
        let expected = if is_constrained {
            Vec::new()
        } else {
            answer(&submit, self.scheduler.config.context)
        };
        self.clients.push(Client { expected, is_constrained, ..Default::default() });
        self.scheduler.submit(gateway(), Submit { request: id as u64, ..submit }, self.now);
        self.drain();
        id
    }

    pub fn cancel(&mut self, id: usize) {
        self.scheduler.cancel(gateway(), id as u64, self.now);
        self.drain();
    }

    /// Delivers the next result, and says whether there was one.
    pub fn step(&mut self) -> bool {
        let is_late = !self.in_flight.is_empty() && self.drafter.1.random_bool(self.lateness);
        if let Some(reply) = self.drafted.pop_front_if(|_| !is_late) {
            self.scheduler.handle_draft_reply(reply, self.now);
            self.drain();
            return true;
        }
        let Some((arrival, result)) = self.in_flight.pop_front() else { return false };
        self.now = arrival;
        self.scheduler.handle_result(result, self.now).unwrap();
        self.drain();
        true
    }

    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            assert!(self.step(), "the pipeline is idle");
        }
    }

    /// Runs until the pipeline is idle. Every request must then have ended, and every page be free.
    pub fn run(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the scheduler never finishes");
        assert!(self.clients.iter().all(|client| client.end.is_some()), "a request is stuck");
        let activity = self.scheduler.activity();
        assert_eq!((activity.running, activity.queued), (0, 0));
        assert_eq!(activity.free_pages, activity.total_pages);
        assert_eq!(self.scheduler.waiting_since(), None);
    }

    /// Runs one more request to its end.
    pub fn serve(&mut self, submit: Submit) -> Result<Finished, Failure> {
        let id = self.submit(submit);
        self.run();
        self.clients[id].end.clone().unwrap()
    }

    /// The token ids that a request has been sent.
    pub fn output(&self, id: usize) -> Vec<u32> {
        let client = &self.clients[id];
        client.expected[..client.arrivals.len()].iter().map(|(_, token)| token.id).collect()
    }

    /// Drafts the true tokens, but wrong ones at seeded places.
    fn answer_call(&mut self, request: DraftRequest) {
        let DraftRequest { id, text, prompt_len, count, sampling } = request;
        let (prompt, output) = text.split_at(prompt_len);
        let submit = Submit {
            prompt: prompt.to_vec(),
            output: output.to_vec(),
            max_tokens: (output.len() + count) as u32,
            sampling: Some(sampling),
            ..Submit::default()
        };
        let (chance, rng) = &mut self.drafter;
        for (position, token) in answer(&submit, u32::MAX) {
            let tokens = vec![(token.id + u32::from(!rng.random_bool(*chance))) % VOCABULARY];
            self.drafted.push_back(DraftReply::Tokens { id, position: position as usize, tokens });
        }
        self.drafted.push_back(DraftReply::Ended { id, text });
    }

    /// Runs the steps that the scheduler has, delivers its events, and checks its blocks.
    pub fn drain(&mut self) {
        while let Some(step) = self.scheduler.poll_step(self.now) {
            self.in_flight.push_back(self.pipeline.run(&step, self.now));
        }
        while let Some(call) = self.scheduler.poll_draft_call() {
            if let DraftCall::Start(request) = call
                && !self.is_drafter_hung
            {
                self.answer_call(request);
            }
        }
        while let Some((to, generated)) = self.scheduler.poll_event() {
            assert_eq!(to, gateway());
            self.clients[generated.request as usize].hear(generated.event.unwrap(), self.now);
        }
        let queues = &self.scheduler.queues;
        let running: Vec<_> = queues.running.values().map(|sequence| &sequence.kv).collect();
        queues.cache.assert_conserved(&running);
        assert!(running.len() <= self.scheduler.config.parallel as usize);
        self.preempted |= queues.waiting.values().any(|sequence| sequence.last_step > 0);
    }
}

impl Client {
    fn hear(&mut self, event: Event, now: Duration) {
        assert_eq!(self.end, None, "an event came after the end");
        match event {
            Event::Accepted(_) => assert!(!std::mem::replace(&mut self.accepted, true)),
            Event::Started(_) => assert!(!std::mem::replace(&mut self.has_started, true)),
            Event::Tokens(tokens) => {
                assert!(self.accepted && self.has_started);
                for heard in (tokens.position..).zip(tokens.tokens) {
                    self.expected.extend(self.is_constrained.then(|| heard.clone()));
                    assert_eq!(Some(&heard), self.expected.get(self.arrivals.len()));
                    self.arrivals.push(now);
                }
            }
            Event::Finished(finished) => {
                let is_whole = self.arrivals.len() == self.expected.len();
                assert!(self.accepted && (is_whole || finished.reason() == Reason::Cancelled));
                self.end = Some(Ok(finished));
            }
            Event::Failed(failure) => self.end = Some(Err(failure)),
        }
    }
}
