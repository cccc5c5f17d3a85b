//! What the dialects read and write alike.
//!
//! - `conversation`: a chat's messages and tools, assembled in OpenAI's form.
//! - `content`: a message's parts, as the text that the model is shown.
//! - `thinking`: the settings for reasoning.
//! - `options`: sampling, stop strings, prompts and the other shared fields.
//! - `deliver`: sends a reply, as one body or as a stream.
//! - `arguments`: ends the streamed arguments of a malformed tool call.

pub(super) mod arguments;
pub(super) mod content;
pub(super) mod conversation;
pub(crate) mod deliver;
pub(super) mod options;
pub(super) mod thinking;
