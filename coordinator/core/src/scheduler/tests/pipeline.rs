//! The stages, and the answer that a request must get.
//!
//! A token's KV is a hash of the token and all KV before it, and so is the token drawn next. One
//! stale, missing or misplaced entry therefore changes the rest of the answer. Every stage sees the
//! same steps in the same order, so one set of pages stands for all of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use covey_proto::{
    Failure, FailureKind, MAX_STEP_ROWS,
    peer::{Sampling, Span, SpanResult, Step, StepResult, StepStats, Submit, Token, TokenMask},
};

use crate::scheduler::{PAGE, SchedulerConfig};

pub const VOCABULARY: u32 = 1000;

/// The KV of a token that overflows.
const NOT_FINITE: u64 = u64::MAX;

/// The whole model's time for a step, and for each row in it. The stages share both evenly.
pub const STEP_TIME: Duration = Duration::from_millis(8);
pub const ROW_TIME: Duration = Duration::from_millis(1);
pub const HOP_TIME: Duration = Duration::from_micros(100);

pub struct Pipeline {
    pages: Vec<[u64; PAGE]>,
    /// These hold copies of what the pages do, and are checked against them.
    window_pages: Vec<[u64; PAGE]>,
    window: usize,
    tail_pages: Vec<[u64; PAGE]>,
    /// Each has its state, and the undoable tokens.
    slots: Vec<(u64, Vec<u32>)>,
    free_at: Vec<Duration>,
    /// How long each stage has worked.
    pub busy: Duration,
    pub rows: usize,
    pub pages_written: BTreeSet<u32>,
    /// A token whose KV overflows, and with it every result that has seen it.
    pub overflowing: Option<u32>,
}

impl Pipeline {
    pub fn new(config: &SchedulerConfig) -> Self {
        Self {
            pages: vec![[0; PAGE]; config.kv_pages as usize],
            window_pages: vec![[0; PAGE]; config.state.window_pages as usize],
            window: config.state.window as usize,
            tail_pages: vec![[0; PAGE]; config.state.tail_pages as usize],
            slots: vec![Default::default(); config.state.slots as usize],
            free_at: vec![Duration::ZERO; config.stages],
            busy: Duration::ZERO,
            rows: 0,
            pages_written: BTreeSet::new(),
            overflowing: None,
        }
    }

    /// A step's result, and when it reaches the scheduler.
    pub fn run(&mut self, step: &Step, now: Duration) -> (Duration, StepResult) {
        let rows: usize = step.spans.iter().map(|span| span.tokens.len()).sum();
        assert!((1..=MAX_STEP_ROWS as usize).contains(&rows));
        assert_spans_are_independent(&step.spans);
        for copy in &step.copies {
            self.pages[copy.to as usize] = self.pages[copy.from as usize];
        }
        let spans = step.spans.iter().map(|span| self.run_span(span)).collect();

        let work = (STEP_TIME + ROW_TIME * rows as u32) / self.free_at.len() as u32;
        let mut arrival = now;
        for free_at in &mut self.free_at {
            *free_at = arrival.max(*free_at) + work;
            arrival = *free_at + HOP_TIME;
        }
        self.busy += work;
        self.rows += rows;
        let [held_us, work_us, longest_us] =
            [arrival - now, work * self.free_at.len() as u32, work].map(|it| it.as_micros() as u64);
        let stats = Some(StepStats { held_us, work_us, longest_us, ..Default::default() });
        (arrival, StepResult { epoch: step.epoch, id: step.id, spans, stats, failure: None })
    }

    fn run_span(&mut self, span: &Span) -> SpanResult {
        let start = span.position as usize;
        assert!(!span.tokens.is_empty() && span.scored.len() <= span.tokens.len());
        let end = start + span.tokens.len();
        assert!(span.pages.len() >= end.div_ceil(PAGE));
        assert_eq!(span.sampling.is_some(), span.draw || !span.scored.is_empty());

        let page = |position: usize| span.pages[position / PAGE] as usize;
        let mut state = (0..start).fold(0, |state, at| mix(state, self.pages[page(at)][at % PAGE]));
        self.run_slot(span, state);
        let listed =
            |pages: &[u32], at: usize| pages[at / PAGE + pages.len() - end.div_ceil(PAGE)] as usize;
        let tail = |at| {
            if at < PAGE { span.first_tail_page as usize } else { listed(&span.tail_pages, at) }
        };
        let kv = |at: usize| self.pages[page(at)][at % PAGE];
        for at in (start + 1).saturating_sub(self.window)..start {
            assert_eq!(self.window_pages[listed(&span.window_pages, at)][at % PAGE], kv(at));
        }
        let is_exact = |at: &usize| {
            !self.tail_pages.is_empty() && (*at < PAGE || at / PAGE + 1 >= start / PAGE)
        };
        (0..start)
            .filter(is_exact)
            .for_each(|at| assert_eq!(self.tail_pages[tail(at)][at % PAGE], kv(at)));

        let mut result = SpanResult::default();
        let mut counts: BTreeMap<_, _> =
            span.counts.iter().map(|it| (it.token, it.in_output)).collect();
        for (at, (row, &token)) in (start..).zip(span.tokens.iter().enumerate()) {
            let kv = attend(&mut state, token);
            let kv = if self.overflowing == Some(token) { NOT_FINITE } else { kv };
            self.pages[page(at)][at % PAGE] = kv;
            if self.window > 0 {
                self.window_pages[listed(&span.window_pages, at)][at % PAGE] = kv;
            }
            if !self.tail_pages.is_empty() {
                self.tail_pages[tail(at)][at % PAGE] = kv;
            }
            self.pages_written.insert(page(at) as u32);
            if span.tokens.len() - row <= span.pooled as usize {
                result.pooled.resize(2, 0);
                result.pooled = vec![result.pooled[0] + (state >> 44) as i64, result.pooled[1] + 1];
            }
            result.scored.extend(span.scored.get(row).map(|&next| score(state, next)));
            let is_drawing =
                span.draw && end - at <= span.checked as usize + 1 && result.drawn.is_none();
            let Some(sampling) = span.sampling.as_ref().filter(|_| is_drawing) else { continue };
            let mut drawn =
                draw(state, sampling, counts.iter().map(|(&token, &count)| (token, count)));
            if let Some(token_mask) = span.token_mask.as_ref().filter(|_| result.agreed.is_empty())
            {
                drawn.id = steered(drawn.id, token_mask);
            }
            if !counts.is_empty() {
                *counts.entry(drawn.id).or_default() += 1;
            }
            match span.tokens.get(row + 1) == Some(&drawn.id) {
                true => result.agreed.push(drawn),
                false => result.drawn = Some(drawn),
            }
        }
        if span.draw && (0..end).any(|at| self.pages[page(at)][at % PAGE] == NOT_FINITE) {
            let failure = Some(Failure::new(FailureKind::Internal, "it overflowed"));
            return SpanResult { failure, ..SpanResult::default() };
        }
        result
    }

    /// The slot and the tokens that it replays must come to the `state` that the pages give.
    fn run_slot(&mut self, span: &Span, state: u64) {
        let Some(from) = self.slots.get(span.from_slot as usize) else { return };
        let (own, mut tokens) = if span.position == 0 { Default::default() } else { from.clone() };
        let after = |tokens: &[u32]| {
            tokens.iter().fold(own, |mut state, &token| {
                attend(&mut state, token);
                state
            })
        };
        tokens.truncate(span.replayed as usize);
        assert!(tokens.len() == span.replayed as usize && span.undoable <= 16);
        assert_eq!(after(&tokens), state);
        tokens.extend(&span.tokens);
        let undoable = tokens.split_off(tokens.len() - span.undoable as usize);
        self.slots[span.to_slot as usize] = (after(&tokens), undoable);
    }
}

/// A stage runs a step's spans as one batch, so none may touch a page that another writes.
fn assert_spans_are_independent(spans: &[Span]) {
    let mut uses = BTreeMap::<u32, usize>::new();
    spans.iter().flat_map(|span| &span.pages).for_each(|&page| *uses.entry(page).or_default() += 1);
    for span in spans {
        let written = &span.pages[span.position as usize / PAGE..];
        assert!(written.iter().all(|page| uses[page] == 1), "two spans share a written page");
    }
}

/// The (position, token) pairs that a request gets when it runs alone, with no pages.
pub fn answer(submit: &Submit, context: u32) -> Vec<(u32, Token)> {
    let sampling = submit.sampling.clone().unwrap();
    let mut state = 0;
    let mut answer = Vec::new();
    for (position, &token) in (0..).zip(&submit.prompt) {
        if submit.score_prompt && position > 0 {
            answer.push((position, score(state, token)));
        }
        attend(&mut state, token);
    }
    let mut counts: BTreeMap<_, _> = submit.prompt.iter().map(|&token| (token, 0)).collect();
    let start = submit.prompt.len() as u32;
    for position in start..context.min(start.saturating_add(submit.max_tokens)) {
        let id = submit.output.get((position - start) as usize).copied().unwrap_or_else(|| {
            let seen = counts.iter().filter(|_| sampling.presence_penalty != 0.0);
            let token = draw(state, &sampling, seen.map(|(&token, &count)| (token, count)));
            answer.push((position, token.clone()));
            token.id
        });
        if submit.end_tokens.contains(&id) {
            break;
        }
        *counts.entry(id).or_default() += 1;
        attend(&mut state, id);
    }
    answer
}

/// The allowed token that stands for a free draw: that one itself, if it is allowed.
fn steered(id: u32, token_mask: &TokenMask) -> u32 {
    let bits = &token_mask.allowed_bits;
    let set = (0..8 * bits.len() as u32).filter(|id| bits[*id as usize / 8] >> (id % 8) & 1 == 1);
    let allowed: Vec<_> = set.chain(token_mask.allowed.iter().copied()).collect();
    let other = allowed.get(id as usize % allowed.len().max(1)).filter(|_| !allowed.contains(&id));
    let id = other.copied().unwrap_or(id);
    if token_mask.replaced.contains(&id) { token_mask.replacement } else { id }
}

/// Takes a token into the running state, and returns its KV.
fn attend(state: &mut u64, token: u32) -> u64 {
    let kv = mix(*state, token.into());
    *state = mix(*state, kv);
    kv
}

fn score(state: u64, id: u32) -> Token {
    Token { id, logprob: -((mix(state, id.into()) >> 44) as f32), top: Vec::new() }
}

fn draw(state: u64, sampling: &Sampling, counts: impl Iterator<Item = (u32, u32)>) -> Token {
    let penalised = counts.fold(state, |sum, (id, count)| mix(mix(sum, id.into()), count.into()));
    score(state, (mix(penalised, sampling.seed) % u64::from(VOCABULARY)) as u32)
}

fn mix(state: u64, value: u64) -> u64 {
    let product =
        (state.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}
