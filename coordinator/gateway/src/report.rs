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

/// Gives a protobuf enum's value as users see it: `MODEL_STATE_READY` becomes `ready`.
pub fn word(name: &str) -> String {
    name.splitn(3, '_').last().unwrap_or(name).to_lowercase()
}

/// The shares of a device's expert selections that were pinned, cached and read from disk, in that
/// order. There are none before the first selection.
pub fn hit_rates(hits: ExpertHits) -> Option<[f64; 3]> {
    let total = hits.selections();
    if total == 0 {
        return None;
    }
    Some([hits.pinned, hits.cached, hits.missed].map(|count| count as f64 / total as f64))
}

/// Lists each device that holds some of a model's experts, once.
pub fn expert_holders(model: &Model) -> impl Iterator<Item = &ExpertHolder> {
    let own = model.stages.iter().filter_map(|stage| stage.experts.as_ref());
    own.filter(|holder| !model.expert_workers.contains(holder)).chain(&model.expert_workers)
}
