//! The HTTP API that every node serves: text in, token ids to the coordinator, and text back.
//!
//! A dialect translates a body into one `Request` and a stream of `Event`s into its own replies.
//! Everything between those two is shared.
//!
//! - `config`, `limits`: what a node decides, and every bound on what clients can cost.
//! - `memory`: the budget that connections, requests, grammars and replies draw on.
//! - `server`, `router`: connections and routes.
//! - `http`: access, bodies, JSON fields and streams.
//! - `openai`, `responses`, `anthropic`, `ollama`: the dialects.
//! - `conversation`, `content`, `thinking`, `options`: what the dialects read alike.
//! - `arguments`: how their streams end a malformed call.
//! - `request`, `event`, `error`: what dialects are translated to and from.
//! - `service`: the way from an HTTP request to its reply.
//! - `models`: the cluster's models, and a tokenizer and template for each.
//! - `sampling`, `guidance`, `prepare`: a request becomes token ids and explicit settings.
//! - `transcript`: a chat that goes on from the tokens of earlier turns.
//! - `overlong`: a prompt far beyond the context is refused before that work.
//! - `embedding`: the same for texts that become vectors.
//! - [`flights`]: the sequences in flight, with no I/O and no clock.
//! - `actor`: the actor that drives them over the mesh.
//! - `choice`, `reply`: tokens become events.
//! - `checks`: finished values, against what their grammar could not enforce.
//!
//! Beside the API:
//!
//! - `dashboard`: the page's files, and `cluster`: the routes that it calls.
//! - [`report`]: the cluster as JSON.
//! - `observe`: times and traces each request.
//! - `metrics`: what Prometheus reads.

#![forbid(unsafe_code)]

mod actor;
mod anthropic;
mod arguments;
mod checks;
mod choice;
mod cluster;
mod config;
mod content;
mod conversation;
mod dashboard;
mod embedding;
mod error;
mod event;
pub mod flights;
mod guidance;
mod http;
mod limits;
mod metrics;
mod models;
mod observe;
mod ollama;
mod openai;
mod options;
mod overlong;
mod prepare;
mod reply;
pub mod report;
mod request;
mod responses;
mod router;
mod sampling;
mod server;
mod service;
#[cfg(test)]
mod tests;
mod thinking;
mod transcript;

pub use actor::Gateway;
pub use config::{AdminCaller, GatewayConfig};
pub use error::ApiError;
pub use router::GatewayHandle;
pub use server::{Tls, TlsError, serve};
