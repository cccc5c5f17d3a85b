//! Every bound on what clients can cost. `docs/limits.md` lists them for users.

use std::time::Duration;

/// The size of one request body. This holds about two million tokens of English.
pub(crate) const MAX_BODY_BYTES: usize = 8 << 20;

/// The size of a request's headers, and of each of a connection's buffers.
pub(crate) const MAX_HEAD_BYTES: usize = 32 << 10;

/// The number of open connections.
pub(crate) const MAX_CONNECTIONS: usize = 2 * MAX_OPEN_REQUESTS;

/// The time allowed for a TLS handshake, and for a request's headers. An idle connection is closed
/// after the same time.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(120);

/// How long a client may leave a reply unread, once the socket's buffers are full.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

/// How long the rest of a refused body is read and thrown away. Closing a socket with unread bytes
/// resets it, and a client that is still sending would never see why it was refused.
pub(crate) const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

/// The time allowed for a whole body to arrive.
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The nesting depth of a body's arrays and objects. Parsers and templates recurse once for each
/// level.
pub(crate) const MAX_JSON_DEPTH: usize = 64;

/// The number of JSON values in one body. Two bytes of JSON can become a hundred in memory, so the
/// body's size alone is too loose a bound.
pub(crate) const MAX_JSON_VALUES: usize = 1 << 19;

/// The number of large replies that are being serialized at once.
pub(crate) const MAX_WRITERS: usize = 2;

/// The number of requests that are being prepared or answered.
pub(crate) const MAX_OPEN_REQUESTS: usize = 1024;

/// The number of choices in one request: its prompts times `n`.
pub(crate) const MAX_CHOICES: usize = 128;

/// The number of prompt tokens in one request, summed over its choices.
pub(crate) const MAX_PROMPT_TOKENS: usize = 1 << 20;

/// The size of the JSON schemas that one request has enforced, summed over its choices.
pub(crate) const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// The size of those schemas' grammars, summed over the choices, since the coordinator compiles a
/// grammar once for each choice.
pub(crate) const MAX_GRAMMAR_BYTES: usize = 4 * MAX_SCHEMA_BYTES;

/// The number of texts to embed in one request. OpenAI has the same limit.
pub(crate) const MAX_EMBEDDINGS: usize = 2048;

/// The number of alternatives that may be reported with each token.
pub(crate) const MAX_TOP_LOGPROBS: u32 = 20;

/// The number of entries in `logit_bias`. Each travels with every step of its sequence.
pub(crate) const MAX_LOGIT_BIASES: usize = 1024;

/// The number of stop strings in one request.
pub(crate) const MAX_STOP_STRINGS: usize = 64;

/// The length of one stop string.
pub(crate) const MAX_STOP_BYTES: usize = 256;

/// The number of updates, usually of one token each, that a reply may leave unread before it is
/// cancelled.
pub(crate) const MAX_UNREAD_UPDATES: usize = 8192;

/// The number of log-probabilities in a reply that is not streamed, and so is held in memory.
pub(crate) const MAX_HELD_LOGPROBS: usize = 1 << 19;
