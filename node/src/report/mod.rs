//! The cluster and its plans, as the user sees them.
//!
//! - `json`: for programs. Fields are added over time, and never renamed.
//! - `coverage`: the curve of a model's experts, for both.
//! - `tables`: for people.

pub mod coverage;
pub mod json;
pub mod tables;

use covey_proto::peer::ExpertHits;

/// An enum's value as users see it: `MODEL_STATE_READY` is `ready`.
fn word(name: &str) -> String {
    name.splitn(3, '_').last().unwrap_or(name).to_lowercase()
}

/// The shares of a node's selections that were pinned, cached and read, once it has any.
fn hit_rates(hits: ExpertHits) -> Option<[f64; 3]> {
    let total = Some(hits.selections()).filter(|&total| total > 0)?;
    Some([hits.pinned, hits.cached, hits.missed].map(|count| count as f64 / total as f64))
}
