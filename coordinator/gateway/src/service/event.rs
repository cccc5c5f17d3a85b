//! What every dialect's reply is made from.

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
    /// The reply's last event is the one with `totals`. `transcript` is empty unless the request
    /// asked for it.
    Finish { choice: usize, reason: FinishReason, totals: Option<Totals>, transcript: Vec<u32> },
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
    /// The characters of the choice's text that come before it.
    pub offset: usize,
    /// Absent for a prompt's first token, which nothing predicts.
    pub logprob: Option<f32>,
    /// The likeliest tokens at its position, best first.
    pub top: Vec<(Piece, f32)>,
}

/// The accounts of a whole request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    /// A prompt counts once, however many choices it has.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// A part of the output.
    pub reasoning_tokens: usize,
    /// The drafts that were checked, and those that were right.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// Choices run side by side, so both times are those of the slowest.
    pub prompt_time: Duration,
    pub output_time: Duration,
    /// The bytes of all choices, and the time of the slowest.
    pub traffic: Traffic,
}
