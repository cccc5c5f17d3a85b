//! The stages, and the answer that a request must get.
//!
//! A token's KV is a hash of the token and all KV before it, and so is the token sampled next. One
//! stale, missing or misplaced entry therefore changes the rest of the answer. Every stage sees the
//! same steps in the same order, so one set of pages stands for all of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use covey_actors::kv_wire;
use covey_cache::{BlockTable, CacheKind, CacheLayout, PAGE_TOKENS as PAGE, Slots};
use covey_proto::{
    Failure, FailureKind, MAX_STEP_ROWS,
    peer::{
        CacheOps, Sampling, Span, SpanResult, Step, StepResult, StepStats, Submit, Token, TokenMask,
    },
};

use crate::scheduler::SchedulerConfig;

pub const VOCABULARY: u32 = 1000;

/// The KV of a token that overflows.
const NOT_FINITE: u64 = u64::MAX;

/// The whole model's time for a step, and for each row in it. The stages share both evenly.
pub const STEP_TIME: Duration = Duration::from_millis(8);
pub const ROW_TIME: Duration = Duration::from_millis(1);
pub const HOP_TIME: Duration = Duration::from_micros(100);

/// A page has a KV value for each token. A slot has its state, and then the tokens in its log.
type Block = Vec<u64>;

pub struct Pipeline {
    layout: CacheLayout,
    /// The blocks of each cache group. Those of the other groups are checked against the full one.
    groups: Vec<Vec<Block>>,
    /// What the stages have exported, by content key.
    exported: BTreeMap<Bytes, Block>,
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
        let groups = config.cache.groups().iter();
        Self {
            layout: config.cache.clone(),
            groups: groups.map(|group| vec![vec![0; PAGE]; group.blocks as usize]).collect(),
            exported: BTreeMap::new(),
            free_at: vec![Duration::ZERO; config.stages],
            busy: Duration::ZERO,
            rows: 0,
            pages_written: BTreeSet::new(),
            overflowing: None,
        }
    }

    /// Empties every block, as if other nodes had taken all layers. Returns how many keys were exported.
    pub fn replace_stages(&mut self, is_donor_lost: bool) -> usize {
        self.groups.iter_mut().flatten().for_each(|block| *block = vec![0; PAGE]);
        let exported = self.exported.len();
        if is_donor_lost {
            self.exported.clear();
        }
        exported
    }

    /// A step's result, and when it reaches the scheduler.
    pub fn run(&mut self, step: &Step, now: Duration) -> (Duration, StepResult) {
        let rows: usize = step.spans.iter().map(|span| span.tokens.len()).sum();
        assert!(rows <= MAX_STEP_ROWS as usize && (rows > 0 || step.cache_ops.is_some()));
        assert_spans_are_independent(&step.spans);
        let import_failure = step.cache_ops.as_ref().and_then(|ops| self.run_cache_ops(ops).err());
        let spans: Vec<_> = step.spans.iter().map(|span| self.run_span(span)).collect();
        if !spans.is_empty() {
            self.exported.clear();
        }

        let work = (STEP_TIME + ROW_TIME * rows as u32) / self.free_at.len() as u32;
        let mut arrival = now;
        for free_at in &mut self.free_at {
            *free_at = arrival.max(*free_at) + work;
            arrival = *free_at + HOP_TIME;
        }
        self.busy += work;
        self.rows += rows;
        let [held_us, work_us, longest_us] =
            [arrival - now, work * self.free_at.len() as u32, work]
                .map(|time| time.as_micros() as u64);
        let stats = Some(StepStats { held_us, work_us, longest_us, ..Default::default() });
        let Step { epoch, id, .. } = *step;
        (arrival, StepResult { epoch, id, spans, stats, import_failure, ..StepResult::default() })
    }

    fn run_cache_ops(&mut self, ops: &CacheOps) -> Result<(), Failure> {
        for export in &ops.exports {
            let block = self.groups[export.group as usize][export.block as usize].clone();
            self.exported.insert(export.key.clone(), block);
        }
        for import in &ops.imports {
            let block = self.exported.get(&import.key);
            let block = block.ok_or(Failure::new(FailureKind::Unavailable, "the donor is lost"))?;
            self.groups[import.group as usize][import.block as usize].clone_from(block);
        }
        for copy in &ops.copies {
            let group = &mut self.groups[copy.group as usize];
            group[copy.to as usize] = group[copy.from as usize].clone();
        }
        Ok(())
    }

    fn run_span(&mut self, span: &Span) -> SpanResult {
        let start = span.position as usize;
        let end = start + span.tokens.len();
        assert!(!span.tokens.is_empty() && span.scored().len() <= span.tokens.len());
        let tables: Vec<_> = span.tables.iter().map(kv_wire::table).collect();
        self.layout.check_tables(&tables, span.position, span.tokens.len()).unwrap();
        // Each group of pages, with the page of each tile.
        let mut paged = Vec::new();
        for (group, table) in tables.iter().enumerate() {
            if let BlockTable::Pages(table) = table {
                paged.push((group, table.by_tile().map(|page| page as usize).collect::<Vec<_>>()));
            }
        }
        let full = &paged[0].1;

        let kv = |at: usize| self.groups[0][full[at / PAGE]][at % PAGE];
        let mut state = (0..start).fold(0, |state, at| mix(state, kv(at)));
        for (group, pages) in &paged[1..] {
            let is_read = |&at: &usize| match self.layout.groups()[*group].kind {
                CacheKind::Window { tokens } => at + tokens as usize > start,
                _ => at < PAGE || at / PAGE + 1 >= start / PAGE,
            };
            for at in (0..start).filter(is_read) {
                assert_eq!(self.groups[*group][pages[at / PAGE]][at % PAGE], kv(at));
            }
        }
        for (group, table) in tables.iter().enumerate() {
            if let BlockTable::Slots(slots) = table {
                run_slot(&mut self.groups[group], *slots, span, state);
            }
        }

        let mut result = SpanResult::default();
        let input = span.token_readout().map(|readout| readout.decode_sampler_input().unwrap());
        let input = input.unwrap_or_default();
        let mut counts: BTreeMap<u32, u32> =
            input.counts.iter().map(|count| (count.token, count.in_output)).collect();
        for (at, (row, &token)) in (start..).zip(span.tokens.iter().enumerate()) {
            let kv = attend(&mut state, token);
            let kv = if self.overflowing == Some(token) { NOT_FINITE } else { kv };
            for (group, pages) in &paged {
                self.groups[*group][pages[at / PAGE]][at % PAGE] = kv;
            }
            self.pages_written.insert(full[at / PAGE] as u32);
            if span.tokens.len() - row <= span.pooled_rows() {
                result.pooled.resize(2, 0);
                result.pooled = vec![result.pooled[0] + (state >> 44) as i64, result.pooled[1] + 1];
            }
            result.scored.extend(span.scored().get(row).map(|&next| score(state, next)));
            if span.sample().is_none()
                || end - at > span.num_drafts() + 1
                || result.sampled.is_some()
            {
                continue;
            }
            let sampling = input.sampling.as_ref().unwrap();
            let mut sampled =
                sample(state, sampling, counts.iter().map(|(&token, &count)| (token, count)));
            if let Some(token_mask) = &input.token_mask
                && result.accepted.is_empty()
            {
                sampled.id = masked(sampled.id, token_mask);
            }
            if !counts.is_empty() {
                *counts.entry(sampled.id).or_default() += 1;
            }
            if span.tokens.get(row + 1) == Some(&sampled.id) {
                result.accepted.push(sampled);
            } else {
                result.sampled = Some(sampled);
            }
        }
        let has_overflowed = |at: usize| self.groups[0][full[at / PAGE]][at % PAGE] == NOT_FINITE;
        if span.sample().is_some() && (0..end).any(has_overflowed) {
            let failure = Some(Failure::new(FailureKind::Internal, "it overflowed"));
            return SpanResult { failure, ..SpanResult::default() };
        }
        result
    }
}

/// The slot and the tokens that it replays must come to the `state` that the pages give.
fn run_slot(group: &mut [Block], slots: Slots, span: &Span, state: u64) {
    let from = if span.position == 0 { vec![0] } else { group[slots.from as usize].clone() };
    let after = |tokens: &[u64]| {
        tokens.iter().fold(from[0], |mut state, &token| {
            attend(&mut state, token as u32);
            state
        })
    };
    let mut tokens = from[1..][..slots.replayed as usize].to_vec();
    assert_eq!(after(&tokens), state);
    tokens.extend(span.tokens.iter().map(|&token| u64::from(token)));
    let (absorbed, log) = tokens.split_at(tokens.len() - slots.undoable as usize);
    group[slots.to as usize] = [&[after(absorbed)], log].concat();
}

/// A stage runs a step's spans as one batch, so none may touch a page that another writes.
fn assert_spans_are_independent(spans: &[Span]) {
    let mut uses = BTreeMap::<u32, usize>::new();
    for span in spans {
        for &page in kv_wire::table(&span.tables[0]).written(0) {
            *uses.entry(page).or_default() += 1;
        }
    }
    for span in spans {
        let table = kv_wire::table(&span.tables[0]);
        let is_alone = table.written(span.position).iter().all(|page| uses[page] == 1);
        assert!(is_alone, "two spans share a written page");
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
            let token = sample(state, &sampling, seen.map(|(&token, &count)| (token, count)));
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

/// The allowed token that stands for an unmasked sample: that one itself, if it is allowed.
fn masked(id: u32, token_mask: &TokenMask) -> u32 {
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

fn sample(state: u64, sampling: &Sampling, counts: impl Iterator<Item = (u32, u32)>) -> Token {
    let penalised = counts.fold(state, |sum, (id, count)| mix(mix(sum, id.into()), count.into()));
    score(state, (mix(penalised, sampling.seed) % u64::from(VOCABULARY)) as u32)
}

fn mix(state: u64, value: u64) -> u64 {
    let product =
        (state.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}
