//! What a model's scheduler and its draft model's scheduler tell each other. The model's engine holds
//! both, and carries these between them.
//!
//! A call lends the draft scheduler a buffer with the sequence's text, and the call's last reply gives it
//! back. The next call then appends only the tokens that are new, however long the prompt is.

use covey_proto::peer::Sampling;

/// Names one call. The draft scheduler may outlive its caller, so the id includes the caller's epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftCallId {
    pub(super) epoch_counter: u64,
    pub(super) serial: u64,
}

/// A message from a model's scheduler to its draft model's.
#[derive(Debug)]
pub enum DraftCall {
    /// Begin a call. It gets any number of [`DraftReply::Tokens`], and then [`DraftReply::Ended`].
    Start(DraftRequest),
    /// End a call whose drafts are no longer wanted.
    Cancel(DraftCallId),
}

/// Asks a draft model for its likeliest next tokens.
#[derive(Debug)]
pub struct DraftRequest {
    /// The call's id, which its replies carry.
    pub id: DraftCallId,
    /// The prompt, the output, and the drafts so far.
    pub text: Vec<u32>,
    /// How many tokens of the text are the prompt's. The penalties treat those differently.
    pub prompt_len: usize,
    /// How many tokens to draft.
    pub count: usize,
    /// The sequence's own penalties and biases, with a temperature of 0.
    pub sampling: Sampling,
}

/// A message from a draft model's scheduler to its caller.
#[derive(Debug)]
pub enum DraftReply {
    /// The draft model has sampled some tokens.
    Tokens {
        /// The call.
        id: DraftCallId,
        /// The position of the first of them.
        position: usize,
        /// The drafts.
        tokens: Vec<u32>,
    },
    /// The call is over, because it is done, was cancelled, or failed.
    Ended {
        /// The call.
        id: DraftCallId,
        /// The request's buffer. It begins with the text that was lent.
        text: Vec<u32>,
    },
}

impl DraftRequest {
    /// The reply that ends the call without a draft.
    pub fn refuse(self) -> DraftReply {
        DraftReply::Ended { id: self.id, text: self.text }
    }
}
