//! The cluster and its plans, as the user sees them.
//!
//! - `json`: for programs. Fields are added over time, and never renamed.
//! - `tables`: for people.

pub mod json;
pub mod tables;

/// An enum's value as users see it: `MODEL_STATE_READY` is `ready`.
fn word(name: &str) -> String {
    name.splitn(3, '_').last().unwrap_or(name).to_lowercase()
}
