//! The HTTP API that every node serves. It turns a client's text into token ids for the cluster's
//! scheduler, and the generated tokens into a reply in the client's dialect.
//!
//! Imports run one way, from the top of this list to the bottom:
//!
//! - `gateway`: starts the parts below and wires them together. `server` serves its router on a
//!   socket.
//! - `routes`: the router and its middleware, and the routes that belong to no dialect.
//! - `dialects`: the OpenAI, Responses, Anthropic and Ollama APIs. **A new dialect goes here.**
//! - `service`: the one path that all dialects share, from a parsed request to a stream of events.
//! - `http`: request bodies and their JSON, within the request's memory.
//! - `metrics`: what Prometheus reads.
//! - [`report`]: the cluster's status as JSON.
//! - `config`, `error`, `limits`: the node's settings, why a request failed, and the bounds on
//!   clients.
//!
//! Below the crate, `covey-registry` holds each model's tokenizer and chat template, `covey-text`
//! does the work on text, and `covey-memory` is the budget that requests draw on.
//!
//! ```no_run
//! use covey_actors::{Mesh, WeightStore};
//! use covey_gateway::{Gateway, GatewayConfig};
//! use covey_proto::peer::ClusterView;
//! use covey_registry::TokenizerRegistry;
//! use tokio::{net::TcpListener, sync::watch};
//!
//! # async fn example(mesh: Mesh, weights: WeightStore, view: watch::Receiver<ClusterView>)
//! # -> std::io::Result<()> {
//! let config = GatewayConfig::default();
//! let memory = config.memory.clone();
//! let gateway = Gateway::start(config, mesh, TokenizerRegistry::new(weights), view);
//! let listener = TcpListener::bind("127.0.0.1:8080").await?;
//! covey_gateway::serve(listener, gateway.router(), None, memory).await;
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod config;
mod dialects;
mod error;
mod gateway;
mod http;
mod limits;
mod metrics;
pub mod report;
mod routes;
mod server;
mod service;
#[cfg(test)]
mod tests;

pub use config::{AdminCaller, GatewayConfig};
pub use error::ApiError;
pub use gateway::Gateway;
pub use server::{Tls, TlsError, serve};
pub use service::tracker;
