//! A change of plan that nothing forces, as when a node joins. The running instance serves until the
//! better plan has nothing left to download.

use super::{
    Pipeline, is_same_work,
    lifecycle::{Change, Lifecycle},
};
use crate::{
    leader::{context::Context, instance::Breakdown, trial::Trial},
    planning::Planned,
};

impl Pipeline {
    /// Takes a plan if it is worth a change. A change empties the prefix cache, so the plan must place
    /// the model otherwise; and it interrupts requests only to make room for longer ones.
    pub(super) fn consider(&mut self, planned: Planned, cx: &mut Context) {
        let Lifecycle::Running { instance, change } = &self.lifecycle else { return };
        let current = &instance.planned;
        let is_roomier = planned.plan.capacity() > current.plan.capacity();
        let is_worthwhile = is_roomier || instance.is_idle() && !planned.plan.is_short();
        let must_fetch = instance.is_running()
            && planned.download_bytes > 0
            && !matches!(change, Change::Prefetched);
        if is_same_work(&current.plan, &planned.plan) {
            self.adopt(planned, cx);
        } else if current.is_placed_as(&planned) {
            self.record_plan(&planned, cx.cluster);
            if let Some(instance) = self.instance_mut() {
                instance.planned.refresh(planned);
            }
        } else if !is_worthwhile {
            self.retry.record_attempt(cx.cluster);
        } else if must_fetch {
            self.retry.record_attempt(cx.cluster);
            let trial = Trial::fetch(&self.id.model, planned, cx);
            self.set_change(Change::Prefetching(Box::new(trial)));
        } else {
            self.adopt(planned, cx);
        }
    }

    /// Ends the download for a better plan once it is over or of no more use. The pipeline is then
    /// planned afresh, since memory and nodes may have changed meanwhile.
    pub(super) fn advance_prefetch(&mut self, cx: &mut Context) {
        let Lifecycle::Running { instance, change } = &mut self.lifecycle else { return };
        let Change::Prefetching(trial) = change else { return };
        let is_useless = instance.uses_unavailable_node(cx.cluster)
            || trial.instance.uses_unavailable_node(cx.cluster);
        *change = if is_useless {
            Change::None
        } else {
            match trial.advance(cx) {
                Ok(false) => return,
                Ok(true) => Change::Prefetched,
                Err(Breakdown::Unloadable(node, failure)) if !instance.uses(node) => {
                    self.retry.exclude(node, failure);
                    Change::None
                }
                // The running plan stays until the cluster changes again.
                Err(_) => {
                    *change = Change::None;
                    return;
                }
            }
        };
        self.retry.request_replan();
    }
}
