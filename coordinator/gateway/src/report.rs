//! The cluster as JSON, for the dashboard and for `--json`. Fields are added over time, and never
//! renamed.
//!
//! - `status`: nodes, links and models.
//! - [`coverage`]: the curve of a model's experts.

pub mod coverage;
mod status;

use covey_proto::{
    admin::{ExpertHolder, Model},
    peer::ExpertHits,
};
pub use status::{model, models, progress, status};

/// An enum's value as users see it: `MODEL_STATE_READY` is `ready`.
pub fn word(name: &str) -> String {
    name.splitn(3, '_').last().unwrap_or(name).to_lowercase()
}

/// The shares of a device's selections that were pinned, cached and read, once it has any.
pub fn hit_rates(hits: ExpertHits) -> Option<[f64; 3]> {
    let total = Some(hits.selections()).filter(|&total| total > 0)?;
    Some([hits.pinned, hits.cached, hits.missed].map(|count| count as f64 / total as f64))
}

/// Each device that holds some of a model's experts, once.
pub fn expert_holders(model: &Model) -> impl Iterator<Item = &ExpertHolder> {
    let own = model.stages.iter().filter_map(|stage| stage.experts.as_ref());
    own.filter(|it| !model.expert_workers.contains(it)).chain(&model.expert_workers)
}
