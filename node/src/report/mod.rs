//! Formats the cluster and its plans as text. The gateway formats the same as JSON.
//!
//! - `coverage`: the curve of a model's experts.
//! - `tables`: nodes, links and models.

pub mod coverage;
pub mod tables;
