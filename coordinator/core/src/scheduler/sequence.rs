//! One request's tokens and progress.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{
    NodeId,
    peer::{
        Finished, PenaltyWindow, Pooling, Sampling, Span, Submit, TokenCount, Traffic,
        finished::Reason,
    },
};

use super::{
    constraint::ConstraintState, pages::PageTable, speculation::Speculation, spotlight::Spotlight,
};

/// A lower id is an older sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId {
    /// When its gateway got it, on this node's clock. That may be before this node started.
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
pub(super) struct Origin {
    pub gateway: NodeId,
    pub request: u64,
}

pub(super) struct Sequence {
    pub origin: Origin,
    /// The prompt, then the output.
    pub tokens: Vec<u32>,
    pub table: PageTable,
    /// The last step that carried a span of this sequence.
    pub last_step: u64,
    pub traffic: Traffic,
    pub spotlight: Spotlight,
    pub constraint: ConstraintState,
    pub end_tokens: Vec<u32>,
    /// The spans in flight that draw, and whose results will count.
    pub draws: usize,
    /// Rises when those in flight cease to count.
    pub generation: u32,
    pub draft_depth: Option<u32>,
    /// Present from its first draft on.
    pub speculation: Option<Box<Speculation>>,
    /// While it decodes: the drafts of the span that could go now.
    pub next_window: Option<usize>,
    is_holdout: bool,
    prompt_len: usize,
    max_len: usize,
    sampling: Sampling,
    /// How often the output has each token seen so far. `None` unless a penalty sees them all.
    counts: Option<BTreeMap<u32, u32>>,
    /// How many of the latest tokens the penalties see, if one is on and they do not see all.
    penalty_window: Option<usize>,
    scoring: Scoring,
    /// The sum of the rows pooled so far. `None` unless the prompt is embedded.
    pooled: Option<Vec<i64>>,
    /// The most tokens that ever had KV, so that a recompute is not counted as a cache hit.
    reached: usize,
    cached_tokens: usize,
    started_at: Option<Duration>,
    first_token_at: Option<Duration>,
    last_token_at: Option<Duration>,
}

/// Counts of the prompt's rows, from the first. Row `i` scores token `i + 1`, or is pooled. Rows
/// before the first that is pooled count as reported.
struct Scoring {
    wanted: usize,
    issued: usize,
    reported: usize,
}

impl Sequence {
    pub fn new(origin: Origin, submit: Submit, context: u32, is_holdout: bool) -> Self {
        let pooling = submit.pooling();
        let Submit { prompt, output, .. } = submit;
        let prompt_len = prompt.len();
        let mut sampling = submit.sampling.unwrap_or_default();
        if submit.score_prompt {
            sampling.top_logprobs.get_or_insert(0);
        }
        let penalised = sampling.repeat_penalty != 1.0
            || sampling.frequency_penalty != 0.0
            || sampling.presence_penalty != 0.0;
        let penalty_window = sampling.penalty_window.filter(|&size| penalised && size < context);
        let counts_all = penalised && penalty_window.is_none();
        let (first, wanted) = match pooling {
            Pooling::None => (0, if submit.score_prompt { prompt_len - 1 } else { 0 }),
            Pooling::Mean => (0, prompt_len),
            Pooling::First => (0, 1),
            Pooling::Last => (prompt_len - 1, prompt_len),
        };
        let mut sequence = Self {
            origin,
            counts: counts_all.then(|| prompt.iter().map(|&token| (token, 0)).collect()),
            penalty_window: penalty_window.map(|size| size as usize),
            tokens: prompt,
            table: PageTable::default(),
            last_step: 0,
            traffic: Traffic::default(),
            spotlight: Spotlight::new(submit.traceparent),
            is_holdout,
            prompt_len,
            max_len: prompt_len.saturating_add(submit.max_tokens as usize).min(context as usize),
            end_tokens: submit.end_tokens,
            sampling,
            scoring: Scoring { wanted, issued: first, reported: first },
            pooled: (pooling != Pooling::None).then(Vec::new),
            constraint: submit
                .constraint
                .map_or(ConstraintState::Unconstrained, |_| ConstraintState::Compiling),
            draws: 0,
            generation: 0,
            draft_depth: submit.draft_depth,
            speculation: None,
            next_window: None,
            reached: 0,
            cached_tokens: 0,
            started_at: None,
            first_token_at: None,
            last_token_at: None,
        };
        output.into_iter().for_each(|token| sequence.push(token));
        sequence
    }

    /// Why the sequence is over, once it has nothing more to draw or report.
    pub fn outcome(&self) -> Option<Reason> {
        self.stop_reason().filter(|_| self.scoring.reported == self.scoring.wanted)
    }

    fn stop_reason(&self) -> Option<Reason> {
        let last = self.tokens[self.prompt_len..].last();
        if last.is_some_and(|token| self.end_tokens.contains(token)) {
            Some(Reason::EndToken)
        } else {
            (self.tokens.len() >= self.max_len || self.constraint.is_stopped())
                .then_some(Reason::Length)
        }
    }

    /// How many of the known tokens must have KV before the sequence can draw or end.
    pub fn rows_needed(&self) -> usize {
        if self.stop_reason().is_some() { self.scoring.wanted } else { self.tokens.len() }
    }

    /// The same, once `draws` more tokens have been drawn. The last one drawn never gets KV.
    pub fn rows_needed_after(&self, draws: usize) -> usize {
        (self.rows_needed() + draws).min(self.max_len - 1).max(self.rows_needed())
    }

    /// The rows that could go into a step now.
    pub fn ready_rows(&self) -> usize {
        let all_scores_issued = self.scoring.issued == self.scoring.wanted;
        if self.draws > 0 || (all_scores_issued && self.stop_reason().is_some()) {
            return 0;
        }
        self.rows_needed() - self.table.len()
    }

    /// Whether it goes a window at a time: it awaits a draw, or has only its newest token to run.
    pub fn is_decoding(&self) -> bool {
        self.draws > 0 || (self.tokens.len() > self.prompt_len && self.ready_rows() == 1)
    }

    pub fn is_prefilling(&self) -> bool {
        !self.is_decoding() && self.ready_rows() > 0
    }

    /// The length of its whole prefill, done and to come.
    pub fn prefill_rows(&self) -> usize {
        self.rows_needed().saturating_sub(self.cached_tokens)
    }

    /// How many tokens may come from the cache. A row whose logits are wanted has to run.
    pub fn reusable_rows(&self) -> usize {
        if self.scoring.issued < self.scoring.wanted {
            self.scoring.issued
        } else {
            self.rows_needed().saturating_sub(1)
        }
    }

    /// The tokens whose KV came from the prefix cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// Credits the cache with whatever the table has gained since the last span.
    pub fn note_cache_hit(&mut self) {
        self.cached_tokens += self.table.len().min(self.prompt_len).saturating_sub(self.reached);
        self.reached = self.reached.max(self.table.len());
    }

    /// The span of the next `rows` tokens, whose pages the table must already have.
    pub fn issue(&mut self, rows: usize, step: u64, now: Duration) -> Span {
        let start = self.table.len();
        let end = self.table.len() + rows;
        let mut scored = Vec::new();
        let mut pooled = 0;
        if self.pooled.is_some() {
            pooled = end.saturating_sub(self.scoring.issued);
            self.scoring.issued += pooled;
        } else if start == self.scoring.issued && start < self.scoring.wanted {
            self.scoring.issued = end.min(self.scoring.wanted);
            scored.extend(&self.tokens[start + 1..=self.scoring.issued]);
        }
        let known = self.tokens.len();
        let draw = end >= self.tokens.len() && self.pooled.is_none();
        // The place of the first row that draws. A draw in flight may yet undo the newest known row.
        let (first, settled) =
            if start < known { (known - 1, end.min(known)) } else { (start, known - 1) };
        self.table.advance(rows, settled);
        self.draws = self.draws + usize::from(draw);
        self.next_window = None;
        self.reached = self.reached.max(end);
        self.last_step = step;
        self.started_at.get_or_insert(now);
        let mut wanted_drafts = 0;
        if let Some(speculation) = &mut self.speculation {
            speculation.drafted += end.saturating_sub(start.max(known)) as u32;
            wanted_drafts = speculation.wanted_of_head() as u32;
        }
        let text = self.speculation.as_ref().map_or(&self.tokens[..], |it| it.text());
        let mut counts = self.counts.clone().filter(|_| draw);
        if let Some(counts) = &mut counts {
            text[known..=first].iter().for_each(|&draft| *counts.entry(draft).or_default() += 1);
        }
        let penalty_window = self.penalty_window.filter(|_| draw).map(|size| {
            let oldest = (first + 1).saturating_sub(size);
            PenaltyWindow {
                size: size as u32,
                tokens: text[oldest..first + 1].to_vec(),
                prompt_len: self.prompt_len.saturating_sub(oldest) as u32,
            }
        });
        Span {
            position: start as u32,
            tokens: text[start..end].to_vec(),
            pages: self.table.page_ids(),
            sampling: (draw || !scored.is_empty()).then(|| self.sampling.clone()),
            draw,
            checked: end.saturating_sub(first + 1) as u32,
            counts: counts
                .into_iter()
                .flatten()
                .map(|(token, in_output)| TokenCount { token, in_output })
                .collect(),
            penalty_window,
            scored,
            is_holdout: self.is_holdout,
            token_mask: (draw && start < known).then(|| self.constraint.token_mask()).flatten(),
            pooled: pooled as u32,
            wanted_drafts,
            next_token: text.get(end).copied().unwrap_or(0),
            ..Span::default()
        }
    }

    /// Whether drafts can follow its rows so far. A masked draw cannot be told from a free one,
    /// unless both take the best token.
    pub fn can_speculate(&self) -> bool {
        let is_whole = self.table.len() + usize::from(self.draws == 0) >= self.tokens.len();
        is_whole
            && self.tokens.len() > self.prompt_len
            && (self.is_greedy() || !self.constraint.has_mask())
    }

    pub fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0
    }

    /// The position that no draft's row may reach.
    pub fn row_limit(&self, reach: usize) -> usize {
        (self.tokens.len() - 1 + reach).min(self.max_len - 1)
    }

    /// Asks a draft model for its best `count` tokens after the drafts so far.
    pub fn draft_request(&self, request: u64, model: String, count: usize) -> Submit {
        let text = self.speculation.as_ref().map_or(&self.tokens[..], |it| it.text());
        let (prompt, output) = text.split_at(self.prompt_len);
        Submit {
            request,
            model,
            prompt: prompt.to_vec(),
            output: output.to_vec(),
            max_tokens: (output.len() + count) as u32,
            sampling: Some(Sampling {
                temperature: 0.0,
                top_logprobs: None,
                ..self.sampling.clone()
            }),
            ..Submit::default()
        }
    }

    /// Undoes all rows from its newest token's on. Draws in flight no longer count.
    pub fn rewind(&mut self) {
        self.table.rewind(self.tokens.len() - 1);
        self.draws = 0;
        self.generation = self.generation.wrapping_add(1);
    }

    /// The most rows that the next span may have. A span's scores begin at its first row, so a
    /// recompute stops where the rows that were never scored begin.
    pub fn span_limit(&self) -> usize {
        let Scoring { wanted, issued, .. } = self.scoring;
        if issued < wanted && self.table.len() < issued && self.pooled.is_none() {
            issued - self.table.len()
        } else {
            self.ready_rows()
        }
    }

    /// Records that `count` more prompt tokens were scored, and returns the first one's position.
    pub fn record_scores(&mut self, count: usize) -> u32 {
        let position = self.scoring.reported + 1;
        self.scoring.reported += count;
        position as u32
    }

    /// Adds the sum of `rows` more rows to the embedding.
    pub fn record_pooled(&mut self, rows: usize, sums: &[i64]) {
        if let Some(pooled) = self.pooled.as_mut().filter(|_| rows > 0) {
            pooled.resize(sums.len(), 0);
            pooled.iter_mut().zip(sums).for_each(|(all, &more)| *all = all.wrapping_add(more));
            self.scoring.reported += rows;
        }
    }

    /// Appends a drawn token, and says whether its drafts still stand.
    pub fn record_draw(&mut self, token: u32, now: Duration) -> bool {
        let was_issued = self.table.len() > self.tokens.len();
        self.first_token_at.get_or_insert(now);
        self.last_token_at = Some(now);
        self.push(token);
        self.speculation.as_mut().is_none_or(|it| it.confirm(token, was_issued))
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        if let Some(counts) = &mut self.counts {
            *counts.entry(token).or_default() += 1;
        }
    }

    pub fn stats(&self, reason: Reason, now: Duration) -> Finished {
        let between = |from: Option<Duration>, to: Option<Duration>| {
            from.map_or(0, |from| to.unwrap_or(now).saturating_sub(from).as_micros() as u64)
        };
        Finished {
            reason: reason.into(),
            cached_tokens: self.cached_tokens as u32,
            prompt_us: between(self.started_at, self.first_token_at),
            predicted_us: between(self.first_token_at, self.last_token_at),
            traffic: Some(self.traffic),
            drafted: self.speculation.as_ref().map_or(0, |it| it.drafted),
            accepted: self.speculation.as_ref().map_or(0, |it| it.accepted),
            embedding: self.pooled.as_deref().map(unit_vector).unwrap_or_default(),
        }
    }
}

fn unit_vector(sums: &[i64]) -> Vec<f32> {
    let length = sums.iter().map(|&sum| sum as f64 * sum as f64).sum::<f64>().sqrt().max(1.0);
    sums.iter().map(|&sum| (sum as f64 / length) as f32).collect()
}
