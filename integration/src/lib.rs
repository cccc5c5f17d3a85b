//! Drives real and simulated clusters, for the tests and the benchmarks.
//!
//! - `published`: the sizes of large published models.
//! - `program`: the binary, and other programs that are run to their end.
//! - `node`: one `covey node join`.
//! - `cluster`: several nodes, joined over loopback.
//! - `worker`: a stage worker inside this process.
//! - `api`: a client of a node's HTTP API.
//! - `answers`: digests of seeded models' answers, for comparing two builds.
//! - `namespaces`: a private network between Linux namespaces.
//! - [`simulator`]: a whole cluster in virtual time, with no process.
//!
//! A test starts real nodes, loads a model through one, and sends a request through another:
//!
//! ```no_run
//! use covey_integration::Cluster;
//! use serde_json::json;
//!
//! # async fn example() -> anyhow::Result<()> {
//! let cluster = Cluster::named(&["a", "b"]).await?;
//! cluster.nodes[0].load("/models/tiny.gguf", &["--split", "pipeline"])?;
//! let request = json!({"model": "m", "prompt": "Hello", "max_tokens": 8});
//! let reply = cluster.nodes[1].api().post("/v1/completions", &request).await?;
//! assert!(reply["choices"][0]["text"].is_string());
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod answers;
mod api;
mod cluster;
mod namespaces;
mod node;
mod program;
mod published;
pub mod simulator;
mod worker;

use std::time::{Duration, Instant};

pub use answers::{answer_line, every_family_and_weight_type};
use anyhow::{Context, Result};
pub use api::{Api, Events};
pub use cluster::Cluster;
pub use namespaces::{Impairment, Namespaces};
pub use node::{Launch, Node};
pub use program::{covey, refusal, signal, stdout_of};
pub use published::{PUBLISHED, published_config};
pub use worker::start_worker;

/// Far longer than anything should take on a busy machine. It only keeps a test from hanging.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(60);

/// Tries until `attempt` succeeds, and returns its last error if it never does.
pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed() < HANG_TIMEOUT => {}
            outcome => return outcome.context("the wait timed out"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
