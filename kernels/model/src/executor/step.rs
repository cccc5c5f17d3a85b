//! What a step asks of a stage, and what comes of it.

use covey_cache::{BlockCopy, BlockRef, BlockTable, CacheLayout};

use super::error::RunError;
use crate::sampler::{PenaltyWindow, SampleError, Sampling, Token, TokenCount};

/// One micro-batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step<'a> {
    /// Each of the stage's layers does these copies, in order, before it runs the spans.
    pub copies: &'a [BlockCopy],
    /// The spans' tokens are the step's rows, in order.
    pub spans: &'a [Span<'a>],
    /// The previous stage's output. It is empty for the first stage.
    pub activations: &'a [f32],
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span<'a> {
    /// The absolute position of the first token.
    pub position: u32,
    /// The tokens to run. There is at least one.
    pub tokens: &'a [u32],
    /// The sequence's blocks in each cache group, in the layout's order.
    pub tables: &'a [BlockTable<'a>],
    /// What the last stage reports of the span.
    pub readout: Readout<'a>,
    /// The token that follows a span which does not sample. An MTP head needs it for its own KV.
    pub next_token: u32,
}

/// What the last stage makes of a span's final hidden states.
#[derive(Clone, Debug, Default)]
#[expect(clippy::large_enum_variant, reason = "a box would allocate for every token")]
pub enum Readout<'a> {
    /// The span only fills the cache, as a prefill chunk does.
    #[default]
    Nothing,
    /// Some rows go through the head, and are scored or sampled.
    Tokens(TokenReadout<'a>),
    /// The last rows are summed, for an embedding.
    Pooled {
        /// How many rows are summed.
        rows: usize,
    },
}

/// The tokens that a span scores and samples.
#[derive(Clone, Debug, Default)]
pub struct TokenReadout<'a> {
    /// How to sample. Scoring takes only `top_logprobs` from it.
    pub sampling: Sampling,
    /// The log-probability of `scored[i]` after the span's token `i` is reported.
    pub scored: &'a [u32],
    /// It is present if the token that follows the span is to be sampled.
    pub sample: Option<Sample<'a>>,
}

/// A request for the token that follows a span.
#[derive(Clone, Debug, Default)]
pub struct Sample<'a> {
    /// How many of the span's last tokens are drafts. A token is sampled in the place of each, up to
    /// the first that differs. The token mask applies only to the first of those samples.
    pub num_drafts: usize,
    /// The most new drafts to take from the model's MTP head.
    pub mtp_drafts: usize,
    /// Every distinct token before the drafts, for the penalties.
    pub counts: Vec<TokenCount>,
    /// It takes the place of `counts` if the penalties see only the latest tokens.
    pub penalty_window: Option<PenaltyWindow<'a>>,
}

/// What a stage makes of a step.
#[derive(Debug, PartialEq)]
pub enum Output<'a> {
    /// The next stage's input, with [`Spec::width_before`](crate::Spec::width_before) values a token.
    Activations(&'a [f32]),
    /// The last stage's result for each span. A span that fails does not harm the others.
    Tokens(Vec<Result<SpanResult, SampleError>>),
}

/// The answer to a span's [`Readout`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpanResult {
    /// There is one for each of the readout's `scored`.
    pub scored: Vec<Token>,
    /// The samples that equalled their drafts.
    pub accepted: Vec<Token>,
    /// The sample after the accepted drafts. It is present if the span samples.
    pub sampled: Option<Token>,
    /// The tokens that the MTP head expects after `sampled`.
    pub drafts: Vec<Token>,
    /// The sum of the pooled rows. It is in fixed point, so it is the same in any order.
    pub pooled: Vec<i64>,
}

impl<'a> Readout<'a> {
    /// Samples the next token, with no drafts and no penalties.
    pub fn sample(sampling: Sampling) -> Self {
        Self::Tokens(TokenReadout { sampling, scored: &[], sample: Some(Sample::default()) })
    }

    /// Scores `scored[i]` after the span's token `i`, and lists the `top_logprobs` likeliest tokens.
    pub fn score(scored: &'a [u32], top_logprobs: u32) -> Self {
        let sampling = Sampling { top_logprobs: Some(top_logprobs), ..Sampling::default() };
        Self::Tokens(TokenReadout { sampling, scored, sample: None })
    }
}

impl Step<'_> {
    /// The tokens of all spans together.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    /// Refuses whatever would make a backend panic, or read outside its pools.
    pub(super) fn check(
        &self,
        vocabulary_size: usize,
        layout: &CacheLayout,
    ) -> Result<(), RunError> {
        for &BlockCopy { group, from, to } in self.copies {
            let block = BlockRef { group, block: from.max(to) };
            if !layout.contains(block) {
                return Err(RunError::UnknownBlock(block));
            }
        }
        for (index, span) in self.spans.iter().enumerate() {
            let mut tokens = span.tokens.iter().chain(span.scored()).chain([&span.next_token]);
            if let Some(&token) = tokens.find(|&&token| token as usize >= vocabulary_size) {
                return Err(RunError::UnknownToken { token, vocabulary_size });
            }
            if let Some(fault) = span.fault() {
                return Err(RunError::Span { index, fault });
            }
            let checked = layout.check_tables(span.tables, span.position, span.tokens.len());
            checked.map_err(|error| RunError::Table { index, error })?;
        }
        Ok(())
    }
}

impl<'a> Span<'a> {
    /// The tokens that the span scores and samples, if it does either.
    pub fn token_readout(&self) -> Option<&TokenReadout<'a>> {
        match &self.readout {
            Readout::Tokens(readout) => Some(readout),
            Readout::Nothing | Readout::Pooled { .. } => None,
        }
    }

    /// The tokens whose log-probabilities the span reports.
    pub fn scored(&self) -> &'a [u32] {
        self.token_readout().map_or(&[], |readout| readout.scored)
    }

    /// The span's request for the next token, if it makes one.
    pub fn sample(&self) -> Option<&Sample<'a>> {
        self.token_readout()?.sample.as_ref()
    }

    /// How many of the span's last rows are summed for an embedding.
    pub fn pooled_rows(&self) -> usize {
        match self.readout {
            Readout::Pooled { rows } => rows,
            Readout::Nothing | Readout::Tokens(_) => 0,
        }
    }

    fn fault(&self) -> Option<&'static str> {
        let rows = self.tokens.len();
        if rows == 0 {
            Some("has no tokens")
        } else if self.scored().len() > rows {
            Some("scores more tokens than it has")
        } else if self.pooled_rows() > rows {
            Some("pools more tokens than it has")
        } else if self.sample().is_some_and(|sample| sample.num_drafts >= rows) {
            Some("has more drafts than tokens")
        } else {
            None
        }
    }

    /// The index in `tokens` of the first row whose logits are sampled.
    pub(super) fn first_sampled_row(&self) -> Option<usize> {
        self.sample().map(|sample| self.tokens.len() - 1 - sample.num_drafts)
    }

    /// The indices in `tokens` of the rows whose logits or hidden states are needed, in order.
    pub(super) fn asked(&self) -> impl Iterator<Item = usize> {
        let rows = self.tokens.len();
        let scored = self.scored().len();
        let first_sampled = self.first_sampled_row().unwrap_or(rows);
        (0..scored).chain(first_sampled.max(scored)..rows).chain(rows - self.pooled_rows()..rows)
    }
}
