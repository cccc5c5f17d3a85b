//! The memory that a pipeline's wide weight layout borrows. Other pipelines are planned as if that were
//! free, so the pipeline gives it back as soon as their plans count on it.

use covey_proto::{DeviceId, Failure, FailureKind};

use super::{Neighbours, Pipeline};
use crate::leader::{cluster_state::MemoryUsage, context::Context};

impl Pipeline {
    /// The memory that its instance takes beyond [`usage`](Self::usage).
    pub fn wide_usage(&self) -> MemoryUsage {
        self.instance().map(|instance| instance.planned.wide_bytes.clone()).unwrap_or_default()
    }

    /// Stops, to be planned again in the memory that is left, if a node has no more to spare.
    pub(super) fn return_wide_memory(&mut self, neighbours: &Neighbours, cx: &mut Context) {
        let Some(planned) = self.instance().map(|instance| &instance.planned) else { return };
        let is_overfull = |device: &DeviceId| {
            let parts =
                [&planned.bytes, &planned.wide_bytes, &neighbours.usage, &neighbours.wide_usage];
            let taken = parts.into_iter().filter_map(|usage| usage.get(device).copied());
            let taken_bytes = taken.fold(0, u64::saturating_add);
            cx.cluster.members.info(device.node).is_some_and(|info| taken_bytes > info.memory_bytes)
        };
        if planned.wide_bytes.keys().any(is_overfull) {
            tracing::info!("model {:?} gives up its wide layout", self.id.to_string());
            let message = "the model is making room for another; try again";
            self.stop(&Failure::new(FailureKind::Moving, message), cx.out);
            self.retry.request_replan();
        }
    }
}
