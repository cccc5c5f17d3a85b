//! What a step asks of a stage, and what comes of it.

use covey_backend::{EXACT_TOKENS, MAX_UNDOABLE, PAGE_TOKENS, Slots};

use super::RunError;
use crate::sampler::{PenaltyWindow, SampleError, Sampling, Token, TokenCount};
use crate::spec::Pools;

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
    /// The same for windowed layers, if they have pages of their own, but only from the first
    /// token's window on.
    pub window_pages: &'a [u32],
    /// The exact pages of layers that pack the rest, from the tile before the first token's on.
    pub tail_pages: &'a [u32],
    /// And that of the sequence's first tile.
    pub first_tail_page: u32,
    /// For recurrent layers.
    pub slots: Slots,
    /// Draw the token that follows the last one.
    pub draw: bool,
    /// Check this many of the last tokens first, which are drafts: draw in the place of each, and
    /// stop at the first that differs. Only the first draw is steered.
    pub checked: usize,
    /// The most drafts to take from the model's MTP head.
    pub wanted_drafts: usize,
    /// For that head: the token that follows, if the span does not draw.
    pub next_token: u32,
    /// Report the log-probability of `scored[i]` after `tokens[i]`. No longer than `tokens`.
    pub scored: &'a [u32],
    /// For drawing; scoring takes `top_logprobs` from it.
    pub sampling: Sampling,
    /// For the penalties: every distinct token so far.
    pub counts: Vec<TokenCount>,
    /// Takes the place of `counts` if the penalties have a window.
    pub penalty_window: Option<PenaltyWindow<'a>>,
    /// Sum the final hidden states of this many of the last tokens, instead of drawing or scoring.
    pub pooled: usize,
}

/// What a stage makes of a step.
#[derive(Debug, PartialEq)]
pub enum Output<'a> {
    /// For the next stage: [`Spec::width_before`](crate::Spec::width_before) values a token.
    Activations(&'a [f32]),
    /// From the last stage, one for each span. A span that fails does not harm the others.
    Tokens(Vec<Result<SpanResult, SampleError>>),
}

/// The tokens that a span asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpanResult {
    /// One for each of the span's `scored`.
    pub scored: Vec<Token>,
    /// The draws that equalled their drafts.
    pub agreed: Vec<Token>,
    /// What the MTP head expects after `drawn`.
    pub drafts: Vec<Token>,
    /// The draw after those that agreed. Present if the span draws.
    pub drawn: Option<Token>,
    /// The sum of the pooled rows. It is in fixed point, and so the same in any order.
    pub pooled: Vec<i64>,
}

/// What a stage's state has room for, and which of it the stage uses.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub pools: Pools,
    pub window: Option<usize>,
    pub has_slots: bool,
    pub has_tails: bool,
}

impl Step<'_> {
    /// The tokens of all spans together.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    pub(super) fn check(&self, vocabulary_size: usize, room: Room) -> Result<(), RunError> {
        let pool = room.pools.pages;
        let copied = self.copies.iter().flat_map(|copy| [copy.from, copy.to]);
        let mut pages = self.spans.iter().flat_map(|span| span.pages).copied().chain(copied);
        if let Some(page) = pages.find(|&page| page as usize >= pool) {
            return Err(RunError::UnknownPage { page, pool });
        }
        let mut tokens = self
            .spans
            .iter()
            .flat_map(|span| span.tokens.iter().chain(span.scored).chain([&span.next_token]));
        if let Some(&token) = tokens.find(|&&token| token as usize >= vocabulary_size) {
            return Err(RunError::UnknownToken { token, vocabulary_size });
        }
        let mut spans = self.spans.iter().enumerate();
        match spans.find_map(|(index, span)| Some((index, span.fault(room)?))) {
            Some((index, fault)) => Err(RunError::Span { index, fault }),
            None => Ok(()),
        }
    }
}

impl Span<'_> {
    fn fault(&self, Room { pools, window, has_slots, has_tails }: Room) -> Option<&'static str> {
        let end = u64::from(self.position) + self.tokens.len() as u64;
        if self.tokens.is_empty() {
            Some("has no tokens")
        } else if self.scored.len() > self.tokens.len() {
            Some("scores more tokens than it has")
        } else if self.pooled > self.tokens.len() {
            Some("pools more tokens than it has")
        } else if self.pooled > 0 && (self.draw || !self.scored.is_empty()) {
            Some("both pools and asks for tokens")
        } else if self.pages.len() > pools.pages {
            Some("lists more pages than the pool has")
        } else if end > (self.pages.len() as u64 * PAGE_TOKENS as u64).min(u32::MAX.into()) {
            Some("runs past the end of its pages")
        } else if has_slots && self.slots.from.max(self.slots.to) as usize >= pools.slots {
            Some("names a slot beyond the pool")
        } else if has_slots && !self.has_sound_log() {
            Some("replays or leaves undoable more tokens than a slot keeps")
        } else if self.checked >= self.tokens.len() {
            Some("checks more drafts than it has")
        } else if window.is_some_and(|window| {
            pools.window_pages > 0 && !self.lists(self.window_pages, window, pools.window_pages)
        }) {
            Some("lacks the pages of its window")
        } else if has_tails
            && !(self.lists(self.tail_pages, EXACT_TOKENS, pools.tail_pages)
                && (self.first_tail_page as usize) < pools.tail_pages)
        {
            Some("lacks the pages of its exact tail")
        } else {
            None
        }
    }

    fn has_sound_log(&self) -> bool {
        let [replayed, undoable] = [self.slots.replayed, self.slots.undoable].map(|it| it as usize);
        replayed <= MAX_UNDOABLE.min(self.position as usize)
            && undoable <= MAX_UNDOABLE.min(replayed + self.tokens.len())
    }

    /// The place of the first token after which it draws.
    pub(super) fn first_drawing(&self) -> Option<usize> {
        self.draw.then(|| self.tokens.len() - 1 - self.checked)
    }

    /// Whether `pages` are those of a pool that its tokens see through a window.
    fn lists(&self, pages: &[u32], window: usize, pool: usize) -> bool {
        let start = self.position as usize;
        let first = (start + 1).saturating_sub(window) / PAGE_TOKENS;
        let end = (start + self.tokens.len()).div_ceil(PAGE_TOKENS);
        let is_listed = (end - first..=end).contains(&pages.len());
        is_listed && pages.iter().all(|&page| (page as usize) < pool)
    }

    /// The places in `tokens` whose logits or hidden states are needed, in order.
    pub(super) fn asked(&self) -> impl Iterator<Item = usize> {
        let last = self.tokens.len() - 1;
        let drawn = self.first_drawing().unwrap_or(last + 1).max(self.scored.len())..=last;
        (0..self.scored.len()).chain(drawn).chain(last + 1 - self.pooled..=last)
    }
}
