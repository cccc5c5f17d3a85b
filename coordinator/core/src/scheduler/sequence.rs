//! One request's tokens and progress.
//!
//! - `penalties`: what the last stage is told of the tokens so far.
//! - `prompt_readout`: the prompt's rows that are scored or pooled.
//! - `trace_sampler`: the steps that the request's trace shows.

mod penalties;
mod prompt_readout;
mod trace_sampler;

use std::{ops::Range, time::Duration};

use covey_proto::{
    NodeId,
    peer::{
        Finished, Sample, SamplerInput, Sampling, Span, Submit, TokenReadout, Traffic,
        finished::Reason, span::Readout,
    },
};

use self::{penalties::Penalties, prompt_readout::PromptReadout, trace_sampler::TraceSampler};
use super::{
    cache::SequenceKv,
    constraint::ConstraintState,
    draft_calls::{DraftCallId, DraftRequest},
    speculation::Speculation,
};

/// Identifies a sequence. A lower id is an older sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId {
    /// When its gateway got the request, on this node's clock. That may be before this node started.
    arrived_us: i64,
    serial: u64,
}

impl SequenceId {
    pub fn new(serial: u64, age_us: u64, now: Duration) -> Self {
        Self { arrived_us: (now.as_micros() as i64).saturating_sub_unsigned(age_us), serial }
    }
}

/// Where a sequence's events go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// A client's request, under the id that its gateway gave it.
    Gateway { node: NodeId, request: u64 },
    /// A call from the scheduler of the model that this one drafts for.
    Draft(DraftCallId),
}

pub(super) struct Sequence {
    pub origin: Origin,
    /// The prompt, and then the output.
    pub tokens: Vec<u32>,
    prompt_len: usize,
    pub kv: SequenceKv,
    pub generation: Generation,
    pub prompt_readout: PromptReadout,
    pub decode: DecodeState,
    pub stats: SequenceStats,
    /// The last step that carried a span of this sequence, or 0 before the first.
    pub last_step: u64,
}

/// The tokens that a sequence starts with: its prompt, and any output that it already has.
struct Text {
    tokens: Vec<u32>,
    prompt_len: usize,
}

/// What decides a sequence's next token, and when it stops.
pub(super) struct Generation {
    sampling: Sampling,
    penalties: Penalties,
    pub constraint: ConstraintState,
    pub end_tokens: Vec<u32>,
    /// The length, with the prompt, at which the sequence ends.
    max_len: usize,
}

/// A sequence's samples in flight, and its drafts.
#[derive(Default)]
pub(super) struct DecodeState {
    /// How many spans are in flight that sample, and whose results will count.
    pub samples_in_flight: usize,
    /// How often the sequence was rewound. A sample that was issued before a rewind no longer counts.
    pub rewinds: u32,
    /// The request's own limit on the drafts in a span.
    pub draft_depth: Option<u32>,
    /// It is present from the sequence's first draft on.
    pub speculation: Option<Box<Speculation>>,
    /// If a decode span could go now, this is how many drafts it would have.
    pub ready_drafts: Option<usize>,
}

/// What is reported of a sequence, and affects none of its tokens.
pub(super) struct SequenceStats {
    pub traffic: Traffic,
    pub trace: TraceSampler,
    /// The tokens whose KV came from the prefix cache.
    pub cached_tokens: usize,
    /// The most tokens that ever had KV, so that a recompute is not counted as a cache hit.
    peak_len: usize,
    /// Whether its expert selections count in the held-out half of the usage history.
    is_holdout: bool,
    started_at: Option<Duration>,
    first_token_at: Option<Duration>,
    last_token_at: Option<Duration>,
}

impl Sequence {
    /// The sequence of a request that has been checked.
    pub fn new(
        id: SequenceId,
        origin: Origin,
        mut submit: Submit,
        context: u32,
        is_holdout: bool,
    ) -> Self {
        let prompt_len = submit.prompt.len();
        let mut tokens = std::mem::take(&mut submit.prompt);
        tokens.append(&mut submit.output);
        Self::with_text(id, origin, Text { tokens, prompt_len }, submit, context, is_holdout)
    }

    /// The sequence of a call for drafts that has been checked. It takes over the call's buffer.
    pub fn for_drafts(
        id: SequenceId,
        request: DraftRequest,
        context: u32,
        is_holdout: bool,
    ) -> Self {
        let DraftRequest { id: call, text: tokens, prompt_len, count, sampling } = request;
        let max_tokens = (tokens.len() - prompt_len + count) as u32;
        let settings = Submit { max_tokens, sampling: Some(sampling), ..Submit::default() };
        let text = Text { tokens, prompt_len };
        Self::with_text(id, Origin::Draft(call), text, settings, context, is_holdout)
    }

    /// A sequence that has `text` so far, and takes all else from `submit`.
    fn with_text(
        id: SequenceId,
        origin: Origin,
        Text { tokens, prompt_len }: Text,
        submit: Submit,
        context: u32,
        is_holdout: bool,
    ) -> Self {
        let prompt_readout = PromptReadout::new(prompt_len, submit.pooling(), submit.score_prompt);
        let mut sampling = submit.sampling.unwrap_or_default();
        if submit.score_prompt {
            sampling.top_logprobs.get_or_insert(0);
        }
        let generation = Generation {
            penalties: Penalties::new(&sampling, &tokens, prompt_len, context),
            sampling,
            constraint: match submit.constraint {
                Some(_) => ConstraintState::Compiling,
                None => ConstraintState::Unconstrained,
            },
            end_tokens: submit.end_tokens,
            max_len: prompt_len.saturating_add(submit.max_tokens as usize).min(context as usize),
        };
        let stats = SequenceStats {
            traffic: Traffic::default(),
            trace: TraceSampler::new(submit.traceparent),
            cached_tokens: 0,
            peak_len: 0,
            is_holdout,
            started_at: None,
            first_token_at: None,
            last_token_at: None,
        };
        Self {
            origin,
            tokens,
            prompt_len,
            kv: SequenceKv::new(id.serial),
            generation,
            prompt_readout,
            decode: DecodeState { draft_depth: submit.draft_depth, ..DecodeState::default() },
            stats,
            last_step: 0,
        }
    }

    /// Why the sequence is over, once it has nothing more to sample or report.
    pub fn outcome(&self) -> Option<Reason> {
        if self.prompt_readout.is_reported() { self.stop_reason() } else { None }
    }

    fn stop_reason(&self) -> Option<Reason> {
        let Generation { end_tokens, max_len, constraint, .. } = &self.generation;
        let last = self.tokens[self.prompt_len..].last();
        if last.is_some_and(|token| end_tokens.contains(token)) {
            Some(Reason::EndToken)
        } else if self.tokens.len() >= *max_len || constraint.is_stopped() {
            Some(Reason::Length)
        } else {
            None
        }
    }

    /// How many of the known tokens must have KV before the sequence can sample or end.
    pub fn rows_needed(&self) -> usize {
        if self.stop_reason().is_some() { self.prompt_readout.wanted } else { self.tokens.len() }
    }

    /// The rows needed once `samples` more tokens are known. The very last token never gets KV.
    pub fn rows_needed_after(&self, samples: usize) -> usize {
        (self.rows_needed() + samples).min(self.generation.max_len - 1).max(self.rows_needed())
    }

    /// The known tokens that could go into a step now.
    pub fn ready_rows(&self) -> usize {
        let is_done = self.prompt_readout.is_issued() && self.stop_reason().is_some();
        if self.decode.samples_in_flight > 0 || is_done {
            return 0;
        }
        self.rows_needed() - self.kv.len()
    }

    /// Whether the sequence awaits a sample, or has only its newest token to run.
    pub fn is_decoding(&self) -> bool {
        self.decode.samples_in_flight > 0
            || (self.tokens.len() > self.prompt_len && self.ready_rows() == 1)
    }

    pub fn is_prefilling(&self) -> bool {
        !self.is_decoding() && self.ready_rows() > 0
    }

    /// The length of the sequence's whole prefill, done and to come.
    pub fn prefill_rows(&self) -> usize {
        self.rows_needed().saturating_sub(self.stats.cached_tokens)
    }

    /// How many tokens may come from the cache. A row whose logits are wanted has to run.
    pub fn reusable_rows(&self) -> usize {
        if self.prompt_readout.is_issued() {
            self.rows_needed().saturating_sub(1)
        } else {
            self.prompt_readout.issued
        }
    }

    /// The most rows that the next prefill span may have. A span's scores begin at its first row, so
    /// a recompute stops where the rows that were never scored begin.
    pub fn span_limit(&self) -> usize {
        let readout = &self.prompt_readout;
        if !readout.is_issued() && !readout.is_pooled() && self.kv.len() < readout.issued {
            readout.issued - self.kv.len()
        } else {
            self.ready_rows()
        }
    }

    /// Credits the prefix cache with whatever KV the sequence has gained since its last span.
    pub fn note_cache_hit(&mut self) {
        let stats = &mut self.stats;
        stats.cached_tokens += self.kv.len().min(self.prompt_len).saturating_sub(stats.peak_len);
        stats.peak_len = stats.peak_len.max(self.kv.len());
    }

    /// The known tokens, and then any drafts.
    fn text(&self) -> &[u32] {
        self.decode.speculation.as_ref().map_or(&self.tokens, |speculation| speculation.text())
    }

    /// How many drafts the next span should take from the model's MTP head.
    pub fn mtp_drafts(&self) -> usize {
        self.decode.speculation.as_ref().map_or(0, |speculation| speculation.mtp_drafts())
    }

    /// Issues the span of the next `rows` tokens, which must have pages. The caller adds its tables.
    pub fn issue(&mut self, rows: usize, step: u64, now: Duration) -> Span {
        let start = self.kv.len();
        let end = start + rows;
        let known = self.tokens.len();
        let reported_rows = self.prompt_readout.issue(start..end);
        let span = Span {
            position: start as u32,
            tokens: self.text()[start..end].to_vec(),
            tables: Vec::new(),
            readout: self.readout(start..end, reported_rows),
            next_token: self.text().get(end).copied().unwrap_or(0),
            is_holdout: self.stats.is_holdout,
        };

        self.kv.advance(rows);
        // If the span is all drafts, a sample in flight may yet undo the newest known token's row.
        self.kv.commit(if start < known { end.min(known) } else { known - 1 });
        self.decode.samples_in_flight += usize::from(span.sample().is_some());
        self.decode.ready_drafts = None;
        if let Some(speculation) = &mut self.decode.speculation {
            speculation.drafted += end.saturating_sub(start.max(known)) as u32;
        }
        self.last_step = step;
        self.stats.peak_len = self.stats.peak_len.max(end);
        self.stats.started_at.get_or_insert(now);
        span
    }

    fn readout(&self, rows: Range<usize>, reported_rows: usize) -> Option<Readout> {
        if self.prompt_readout.is_pooled() {
            return (reported_rows > 0).then_some(Readout::PooledRows(reported_rows as u32));
        }
        let scored: Vec<_> =
            self.tokens.iter().skip(rows.start + 1).take(reported_rows).copied().collect();
        let samples = rows.end >= self.tokens.len();
        if scored.is_empty() && !samples {
            return None;
        }
        let sampling = Some(self.generation.sampling.clone());
        let mut input = SamplerInput { sampling, ..SamplerInput::default() };
        let sample = samples.then(|| self.sample(rows, &mut input));
        Some(Readout::TokenReadout(TokenReadout::new(&input, scored, sample)))
    }

    /// The sample of a span that reaches the newest known token, or lies beyond it. Its token mask and
    /// its penalties go into `input`.
    fn sample(&self, rows: Range<usize>, input: &mut SamplerInput) -> Sample {
        let known = self.tokens.len();
        let first_sampled_row = rows.start.max(known - 1);
        // The constraint has seen only the known tokens, so it has no mask for what follows a draft.
        if rows.start < known {
            input.token_mask = self.generation.constraint.token_mask();
        }
        let text = &self.text()[..=first_sampled_row];
        self.generation.penalties.fill(input, text, known, self.prompt_len);
        Sample {
            num_drafts: (rows.end - 1 - first_sampled_row) as u32,
            mtp_drafts: self.mtp_drafts() as u32,
        }
    }

    /// Whether drafts can follow the rows issued so far. Under a token mask they can only if the
    /// sequence is greedy, since an unmasked random sample says nothing of the masked one.
    pub fn can_speculate(&self) -> bool {
        let newest_is_next = usize::from(self.decode.samples_in_flight == 0);
        self.kv.len() + newest_is_next >= self.tokens.len()
            && self.tokens.len() > self.prompt_len
            && (self.is_greedy() || !self.generation.constraint.has_mask())
    }

    pub fn is_greedy(&self) -> bool {
        self.generation.sampling.temperature == 0.0
    }

    /// The first position at which no draft may lie, with up to `max_draft_rows` uncommitted rows.
    pub fn row_limit(&self, max_draft_rows: usize) -> usize {
        (self.tokens.len() - 1 + max_draft_rows).min(self.generation.max_len - 1)
    }

    pub fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    /// How a draft model samples for this sequence: greedily, under the same penalties and biases.
    pub fn draft_sampling(&self) -> Sampling {
        Sampling { temperature: 0.0, top_logprobs: None, ..self.generation.sampling.clone() }
    }

    /// Undoes all rows from the newest known token's on. The samples in flight no longer count.
    pub fn rewind(&mut self) {
        self.kv.rewind(self.tokens.len() - 1);
        self.decode.samples_in_flight = 0;
        self.decode.rewinds = self.decode.rewinds.wrapping_add(1);
    }

    /// Appends a sampled token, and says whether the drafts after it still stand.
    pub fn append(&mut self, token: u32, now: Duration) -> bool {
        let was_issued = self.kv.len() > self.tokens.len();
        self.stats.first_token_at.get_or_insert(now);
        self.stats.last_token_at = Some(now);
        self.tokens.push(token);
        self.generation.penalties.count(token);
        let speculation = self.decode.speculation.as_mut();
        speculation.is_none_or(|speculation| speculation.confirm(token, was_issued))
    }

    /// The sequence's last event.
    pub fn finished(&self, reason: Reason, now: Duration) -> Finished {
        let between = |from: Option<Duration>, to: Option<Duration>| {
            from.map_or(0, |from| to.unwrap_or(now).saturating_sub(from).as_micros() as u64)
        };
        let stats = &self.stats;
        let speculation = self.decode.speculation.as_deref();
        Finished {
            reason: reason.into(),
            cached_tokens: stats.cached_tokens as u32,
            prompt_us: between(stats.started_at, stats.first_token_at),
            predicted_us: between(stats.first_token_at, stats.last_token_at),
            traffic: Some(stats.traffic),
            drafted: speculation.map_or(0, |speculation| speculation.drafted),
            accepted: speculation.map_or(0, |speculation| speculation.accepted),
            embedding: self.prompt_readout.embedding(),
        }
    }
}
