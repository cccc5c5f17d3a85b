//! The cluster and its plans, for people. The gateway has the same as JSON.
//!
//! - `coverage`: the curve of a model's experts.
//! - `tables`: nodes, links and models.

pub mod coverage;
pub mod tables;
