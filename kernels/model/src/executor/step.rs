//! What a step asks of a stage, and what comes of it.

use covey_backend::PAGE_TOKENS;

use super::RunError;
use crate::sampler::{SampleError, Sampling, Token, TokenCount};

/// One micro-batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step<'a> {
    /// Done first, in order, in each of the stage's layers.
    pub copies: &'a [PageCopy],
    /// Their tokens are the step's rows, in order.
    pub spans: &'a [Span<'a>],
    /// The previous stage's output. Empty into the first stage.
    pub activations: &'a [f32],
}

/// One whole KV page written over another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    /// The page that is read.
    pub from: u32,
    /// The page that is written.
    pub to: u32,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span<'a> {
    /// The absolute position of the first token.
    pub position: u32,
    /// At least one.
    pub tokens: &'a [u32],
    /// The sequence's KV pages in order, from position 0 through the last token.
    pub pages: &'a [u32],
    /// Draw the token that follows the last one.
    pub draw: bool,
    /// Report the log-probability of `scored[i]` after `tokens[i]`. No longer than `tokens`.
    pub scored: &'a [u32],
    /// For drawing; scoring takes `top_logprobs` from it.
    pub sampling: Sampling,
    /// For the penalties: every distinct token so far.
    pub counts: Vec<TokenCount>,
}

/// What a stage makes of a step.
#[derive(Debug, PartialEq)]
pub enum Output<'a> {
    /// For the next stage: a row of [`Spec::cut_width`](crate::Spec::cut_width) for each token.
    Activations(&'a [f32]),
    /// From the last stage, one for each span. A span that fails does not harm the others.
    Tokens(Vec<Result<SpanResult, SampleError>>),
}

/// The tokens that a span asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpanResult {
    /// One for each of the span's `scored`.
    pub scored: Vec<Token>,
    /// Present if the span draws.
    pub drawn: Option<Token>,
}

impl Step<'_> {
    /// The tokens of all spans together.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    pub(super) fn check(&self, vocabulary_size: usize, pool: usize) -> Result<(), RunError> {
        let copied = self.copies.iter().flat_map(|copy| [copy.from, copy.to]);
        let mut pages = self.spans.iter().flat_map(|span| span.pages).copied().chain(copied);
        if let Some(page) = pages.find(|&page| page as usize >= pool) {
            return Err(RunError::UnknownPage { page, pool });
        }
        let mut tokens = self.spans.iter().flat_map(|span| span.tokens.iter().chain(span.scored));
        if let Some(&token) = tokens.find(|&&token| token as usize >= vocabulary_size) {
            return Err(RunError::UnknownToken { token, vocabulary_size });
        }
        let mut spans = self.spans.iter().enumerate();
        match spans.find_map(|(index, span)| Some((index, span.fault(pool)?))) {
            Some((index, fault)) => Err(RunError::Span { index, fault }),
            None => Ok(()),
        }
    }
}

impl Span<'_> {
    fn fault(&self, pool: usize) -> Option<&'static str> {
        let end = u64::from(self.position) + self.tokens.len() as u64;
        if self.tokens.is_empty() {
            Some("has no tokens")
        } else if self.scored.len() > self.tokens.len() {
            Some("scores more tokens than it has")
        } else if self.pages.len() > pool {
            Some("lists more pages than the pool has")
        } else if end > (self.pages.len() as u64 * PAGE_TOKENS as u64).min(u32::MAX.into()) {
            Some("runs past the end of its pages")
        } else {
            None
        }
    }

    /// The places in `tokens` whose logits are needed, in order.
    pub(super) fn asked(&self) -> impl Iterator<Item = usize> {
        let last = self.tokens.len() - 1;
        (0..self.scored.len()).chain((self.draw && self.scored.len() <= last).then_some(last))
    }
}
