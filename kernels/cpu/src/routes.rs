//! The experts that a router selected.

use covey_backend::Route;

/// The experts that the router selected for each row.
#[derive(Debug, Default)]
pub struct Routes {
    pub(crate) top_k: usize,
    /// Each row's `top_k` choices in turn, best first.
    pub(crate) choices: Vec<Route>,
    /// Scratch space for one row's scores.
    pub(crate) scores: Vec<f32>,
}
