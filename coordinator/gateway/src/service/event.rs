//! The events that every dialect makes its reply from.

use std::time::Duration;

use covey_proto::peer::Traffic;
use covey_text::Parsed;

/// One piece of a reply. Choices interleave, and each has any amount of output and then its finish.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// Whole characters of an echoed prompt, an answer or its reasoning, or part of a call.
    ///
    /// `tokens` is empty unless log-probabilities were asked for. Text that may begin a stop
    /// string or a marker is held back and tokens are not, so they may come with empty text.
    Output { choice: usize, parsed: Parsed, tokens: Vec<ScoredToken> },
    /// A choice has ended. Only the reply's last event has `usage`. `transcript` is empty unless
    /// the request asked for it.
    Finish { choice: usize, reason: FinishReason, usage: Option<Usage>, transcript: Vec<u32> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FinishReason {
    EndToken,
    StopString(String),
    Length,
    ToolCalls,
}

/// A token, and the bytes that it stands for. They need not be whole characters.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Piece {
    pub id: u32,
    pub bytes: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct ScoredToken {
    pub piece: Piece,
    /// How many characters of the choice's text come before the token.
    pub offset: usize,
    /// The token's log-probability. It is absent for a prompt's first token, which nothing
    /// predicts.
    pub logprob: Option<f32>,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<TopLogprob>,
}

/// One of the likeliest tokens at a position.
#[derive(Debug, PartialEq)]
pub(crate) struct TopLogprob {
    pub piece: Piece,
    pub logprob: f32,
}

/// The token counts and times of a whole request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// A prompt counts once, however many choices it has.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// The part of `output_tokens` that is reasoning.
    pub reasoning_tokens: usize,
    /// The draft tokens that were verified. `accepted_tokens` of them were right.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// Choices run side by side, so both times are those of the slowest.
    pub prompt_time: Duration,
    pub output_time: Duration,
    /// The bytes that all choices sent between nodes, and the transfer time of the slowest.
    pub traffic: Traffic,
}
