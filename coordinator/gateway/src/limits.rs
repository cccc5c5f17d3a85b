//! Every bound on what clients can cost. `docs/limits.md` lists them for users.

use std::time::Duration;

/// One request body. It holds about two million tokens of English.
pub(crate) const MAX_BODY_BYTES: usize = 8 << 20;

/// A request's headers, and each of a connection's buffers.
pub(crate) const MAX_HEAD_BYTES: usize = 32 << 10;

/// Open connections.
pub(crate) const MAX_CONNECTIONS: usize = 2 * MAX_OPEN_REQUESTS;

/// The time for a TLS handshake, and for a request's headers. An idle connection closes after it.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(120);

/// How long a client may leave a reply unread, once the buffers between us are full.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

/// How long the rest of a refused body is read and thrown away. Closing a socket with unread bytes
/// resets it, and a client that is still sending would never see why it was refused.
pub(crate) const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

/// The time for a whole body to arrive.
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Arrays and objects inside one another. Parsers and templates recurse once a level.
pub(crate) const MAX_JSON_DEPTH: usize = 64;

/// Values in one body. Two bytes of JSON can become a hundred in memory, so the body's size alone
/// is too loose a bound.
pub(crate) const MAX_JSON_VALUES: usize = 1 << 19;

/// Large replies that are being written out as JSON at once.
pub(crate) const MAX_WRITERS: usize = 2;

/// Requests that are being prepared or answered.
pub(crate) const MAX_OPEN_REQUESTS: usize = 1024;

/// Prompts times `n`, in one request.
pub(crate) const MAX_CHOICES: usize = 128;

/// Prompt tokens in one request, over all its choices.
pub(crate) const MAX_PROMPT_TOKENS: usize = 1 << 20;

/// The JSON of the schemas that one request has enforced, over all its choices.
pub(crate) const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// Their grammar, over all choices. The coordinator compiles it for each.
pub(crate) const MAX_GRAMMAR_BYTES: usize = 4 * MAX_SCHEMA_BYTES;

/// Texts to embed in one request, as at OpenAI.
pub(crate) const MAX_EMBEDDINGS: usize = 2048;

pub(crate) const MAX_TOP_LOGPROBS: u32 = 20;

/// Each one travels in every step of its sequence.
pub(crate) const MAX_LOGIT_BIASES: usize = 1024;

pub(crate) const MAX_STOP_STRINGS: usize = 64;

pub(crate) const MAX_STOP_BYTES: usize = 256;

/// Updates, usually of one token each, that a reply may leave unread before it is cancelled.
pub(crate) const MAX_UNREAD_UPDATES: usize = 8192;

/// Log-probabilities in a reply that is not streamed, and so is held whole.
pub(crate) const MAX_HELD_LOGPROBS: usize = 1 << 19;
