//! The states that a pipeline goes through.
//!
//! ```text
//! Unplaced --a plan--> Running --a breakdown, or a shortage of memory--> Suspended --a plan--> Running
//!    |                                                                      |
//!    +------------- the only plan must fetch much --> Postponed <-----------+
//! ```

use covey_proto::Failure;

use crate::{
    action::Outbox,
    leader::{cluster_state::MemoryUsage, instance::Instance, replanning::Successor, trial::Trial},
    planning::{Planned, PoolCost},
};

/// Where a pipeline stands. The nodes may be profiled for its next plan in any of these states.
#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "a leader has few pipelines, and most of them run")]
pub enum Lifecycle {
    /// It has no plan.
    #[default]
    Unplaced,
    /// Its instance has stopped, and the nodes keep their weights for the next one.
    Suspended(Suspended),
    /// It could have a plan, but waits for absent nodes that would spare it a download.
    Postponed { reason: String, suspended: Option<Suspended> },
    /// An instance is loading or serving.
    Running { instance: Instance, change: Change },
}

/// What is left of an instance that has stopped.
pub struct Suspended {
    pub planned: Planned,
    /// The memory that is left to the pipeline, if it stopped to make room for another.
    pub allowance: Option<Allowance>,
}

/// The memory that is left to a pipeline that has made room, until its next plan.
pub struct Allowance {
    pub usage: MemoryUsage,
    pub pool: PoolCost,
}

/// How far a running pipeline has come towards another plan.
pub enum Change {
    None,
    /// The nodes of a better plan are fetching their weights.
    Prefetching(Box<Trial>),
    /// They have done so, and the next plan waits for no further download.
    Prefetched,
    /// The instance uses a node that takes no more work, and this plan is about to take over.
    Moving(Box<Successor>),
    /// The instance uses such a node, but the move waits for absent nodes that would spare a download.
    Postponed,
}

impl Lifecycle {
    pub fn instance(&self) -> Option<&Instance> {
        match self {
            Self::Running { instance, .. } => Some(instance),
            _ => None,
        }
    }

    pub fn instance_mut(&mut self) -> Option<&mut Instance> {
        match self {
            Self::Running { instance, .. } => Some(instance),
            _ => None,
        }
    }

    pub fn successor(&self) -> Option<&Successor> {
        match self {
            Self::Running { change: Change::Moving(successor), .. } => Some(successor),
            _ => None,
        }
    }

    pub fn suspended(&self) -> Option<&Suspended> {
        match self {
            Self::Suspended(suspended) => Some(suspended),
            Self::Postponed { suspended, .. } => suspended.as_ref(),
            Self::Unplaced | Self::Running { .. } => None,
        }
    }

    pub fn suspended_mut(&mut self) -> Option<&mut Suspended> {
        match self {
            Self::Suspended(suspended) => Some(suspended),
            Self::Postponed { suspended, .. } => suspended.as_mut(),
            Self::Unplaced | Self::Running { .. } => None,
        }
    }

    /// The plan whose weights the nodes should be holding.
    pub fn held(&self) -> Option<&Planned> {
        match self {
            Self::Running { instance, .. } => Some(&instance.planned),
            _ => self.suspended().map(|suspended| &suspended.planned),
        }
    }

    /// Stops the instance, if there is one, and ends its requests with `failure`.
    pub fn suspend(&mut self, failure: &Failure, out: &mut Outbox) {
        *self = match std::mem::take(self) {
            Self::Running { instance, .. } => {
                Self::Suspended(Suspended { planned: instance.stop(failure, out), allowance: None })
            }
            stopped => stopped,
        };
    }

    /// Has a pipeline that is not running wait for absent nodes.
    pub fn postpone(&mut self, reason: String) {
        *self = match std::mem::take(self) {
            Self::Unplaced => Self::Postponed { reason, suspended: None },
            Self::Suspended(suspended) => Self::Postponed { reason, suspended: Some(suspended) },
            Self::Postponed { suspended, .. } => Self::Postponed { reason, suspended },
            running @ Self::Running { .. } => running,
        };
    }

    /// Has a pipeline that is not running stop waiting, for nodes or for the memory that was left to it.
    pub fn stop_waiting(&mut self) {
        if let Self::Postponed { suspended, .. } = self {
            *self = suspended.take().map_or(Self::Unplaced, Self::Suspended);
        }
        if let Some(suspended) = self.suspended_mut() {
            suspended.allowance = None;
        }
    }
}
