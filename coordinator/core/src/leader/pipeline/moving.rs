//! A change of plan that is forced because a node pauses or stops. The running instance serves while the
//! next plan's nodes fetch their weights, and then hands over its KV if that pays.

use super::{
    Pipeline,
    lifecycle::{Change, Lifecycle},
};
use crate::{
    leader::{context::Context, replanning::Successor},
    planning::Planned,
};

impl Pipeline {
    /// Takes a plan for a pipeline that cannot stay as it is. With nothing serving, the plan starts at once.
    pub(super) fn begin_move(&mut self, planned: Planned, cx: &mut Context) {
        match &mut self.lifecycle {
            Lifecycle::Running { instance, change } if instance.is_running() => {
                let name = self.id.to_string();
                tracing::info!(keeps_state = planned.keeps_kv, "model {name:?} is changing nodes");
                *change = Change::Moving(Box::new(Successor::new(planned)));
            }
            _ => self.adopt(planned, cx),
        }
    }

    /// Has the successor take over once it has its weights, and once no step is in flight if it keeps the
    /// KV. Calls the move off if the node has resumed, or if the successor has lost a node of its own.
    pub(super) fn advance_move(&mut self, cx: &mut Context) {
        let cluster = cx.cluster;
        let Lifecycle::Running { instance, change } = &mut self.lifecycle else { return };
        let Change::Moving(successor) = change else { return instance.resume(cx.out) };
        let is_possible =
            successor.planned.plan.nodes().iter().all(|&node| cluster.takes_work(node));
        if !is_possible || !instance.uses_unavailable_node(cluster) {
            *change = Change::None;
            return instance.resume(cx.out);
        }
        // A node that cannot fetch ahead tries again as it loads, where a failure is dealt with.
        let has_fetched = self.prefetching.has(&successor.wants, cluster)
            || !self.prefetching.failures(cluster).is_empty();
        if !has_fetched {
            return instance.resume(cx.out);
        }
        if successor.planned.keeps_kv && !instance.drain(cx.out) {
            return;
        }

        let Change::Moving(successor) = std::mem::replace(change, Change::None) else { return };
        if !successor.planned.keeps_kv {
            return self.adopt(successor.planned, cx);
        }
        self.record_plan(&successor.planned, cluster);
        if let Some(instance) = self.instance_mut() {
            instance.migrate_to(successor.planned, cx);
        }
    }
}
