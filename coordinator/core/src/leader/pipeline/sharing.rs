//! Shares out the memory that a loss or a pause leaves, so that one model's KV pool does not keep
//! another model from serving.
//!
//! A model that has no room for its context lowers the others' pools to the largest size that it can
//! then have too. They stop, and are planned again in what is left to them.

use covey_proto::{DeviceId, Failure, FailureKind, PAGE_TOKENS};

use super::{Pipeline, lifecycle::Allowance};
use crate::{
    action::Outbox,
    leader::{
        cluster_state::{ClusterState, MemoryUsage, subtract_usage},
        replanning::Verdict,
    },
    planning::{PlanInput, Planned, PoolCost},
};

/// The others lose their prefix caches, so a model that can serve takes a share only if that gives it
/// its whole context, or multiplies its pool by this.
const MIN_GROWTH: u32 = 2;

/// The other pipelines' KV pools that could be lowered.
#[derive(Default)]
pub struct ShrinkablePools(Vec<PoolCost>);

/// What a new plan needs of the other models.
pub struct Shortage {
    /// The devices that cannot hold the plan beside the others as they are.
    devices: Vec<DeviceId>,
    /// How many pages each pool on those devices may keep.
    max_pages: u32,
}

/// A plan that counts on part of the other models' pools.
pub struct Share {
    pub planned: Box<Planned>,
    pub shortage: Shortage,
}

impl ShrinkablePools {
    pub fn of<'a>(pipelines: impl Iterator<Item = &'a Pipeline>) -> Self {
        Self(pipelines.filter_map(Pipeline::shrinkable).cloned().collect())
    }

    /// Finds the largest pool size that this pipeline and the others can all have. Returns the plan with it,
    /// if that is clearly better than the `verdict`, which is for the memory that the `others` leave now.
    pub fn share(
        &self,
        verdict: &Result<Verdict, Failure>,
        others: &MemoryUsage,
        input_beside: impl Fn(&MemoryUsage) -> PlanInput,
        decide: impl Fn(&PlanInput) -> Result<Verdict, Failure>,
    ) -> Option<Share> {
        let own_tokens = match verdict {
            Ok(Verdict::Plan(planned)) if planned.plan.is_short() => planned.plan.capacity(),
            Ok(_) => return None,
            Err(_) => 0,
        };
        let attempt = |max_pages: u32| {
            let mut lowered = others.clone();
            for pool in &self.0 {
                subtract_usage(&mut lowered, &pool.bytes_beyond(max_pages));
            }
            let Ok(Verdict::Plan(planned)) = decide(&input_beside(&lowered)) else { return None };
            let is_fair = !planned.plan.is_short() || planned.plan.kv_pages() >= max_pages;
            let shortage = Shortage { devices: Vec::new(), max_pages };
            is_fair.then_some(Share { planned, shortage })
        };
        let mut too_many = self.0.iter().map(|pool| pool.pages).max()?;
        let mut best = attempt(0)?;
        while best.shortage.max_pages + 1 < too_many {
            let pages = best.shortage.max_pages.midpoint(too_many);
            match attempt(pages) {
                Some(share) => best = share,
                None => too_many = pages,
            }
        }

        let unshared = input_beside(others);
        for (&device, &bytes) in &best.planned.bytes {
            if unshared.free_bytes(device).is_some_and(|free_bytes| free_bytes < bytes) {
                best.shortage.devices.push(device);
            }
        }
        let plan = &best.planned.plan;
        let is_gain = !plan.is_short() || plan.capacity() / MIN_GROWTH >= own_tokens;
        is_gain.then_some(best)
    }
}

impl Pipeline {
    /// The memory that other pipelines must leave this one: what it has, and what it is about to take.
    pub fn usage(&self) -> MemoryUsage {
        if let Some(allowance) = self.allowance() {
            return allowance.usage.clone();
        }
        let mut usage =
            self.lifecycle.held().map(|planned| planned.bytes.clone()).unwrap_or_default();
        if let Some(successor) = self.lifecycle.successor() {
            for (&device, &bytes) in &successor.planned.bytes {
                let peak = usage.entry(device).or_default();
                *peak = bytes.max(*peak);
            }
        }
        usage
    }

    /// Stops to make room for another pipeline, if this one's KV pool is on a device that is short.
    pub fn shrink(&mut self, shortage: &Shortage, out: &mut Outbox) {
        let Some(pool) = self.shrinkable() else { return };
        let freed = pool.bytes_beyond(shortage.max_pages);
        if !shortage.devices.iter().any(|device| freed.contains_key(device)) {
            return;
        }
        let pool = PoolCost { pages: pool.pages_within(shortage.max_pages), ..pool.clone() };
        let tokens = pool.pages.saturating_mul(PAGE_TOKENS);
        let name = self.id.to_string();
        tracing::info!("model {name:?} lowers its KV pool to about {tokens} tokens");
        let mut usage = self.usage();
        subtract_usage(&mut usage, &freed);
        let message = "the model is making room for another; try again";
        self.stop(&Failure::new(FailureKind::Moving, message), out);
        if let Some(suspended) = self.lifecycle.suspended_mut() {
            suspended.allowance = Some(Allowance { usage, pool });
        }
        self.retry.request_replan();
    }

    /// Whether the pipeline has lost its place through a change in the cluster. One whose plan keeps
    /// failing must not stop the others at each retry.
    pub(super) fn may_take_a_share(&self, cluster: &ClusterState) -> bool {
        (self.instance().is_none() || self.must_move(cluster))
            && (self.retry.outage().is_none() || self.retry.is_outdated(cluster))
            && self.context.is_some()
    }

    fn allowance(&self) -> Option<&Allowance> {
        self.lifecycle.suspended()?.allowance.as_ref()
    }

    /// The pipeline's latest KV pool, if it serves or is about to. One whose context is not yet fixed has
    /// none to offer, since a smaller pool would lower that context for good.
    fn shrinkable(&self) -> Option<&PoolCost> {
        let is_served = self.instance().is_some() || self.retry.outage().is_none();
        if !is_served || self.context.is_none() {
            return None;
        }
        if let Some(allowance) = self.allowance() {
            return Some(&allowance.pool);
        }
        let next = self.lifecycle.successor().map(|successor| &successor.planned);
        Some(&next.or(self.lifecycle.held())?.pool)
    }
}
