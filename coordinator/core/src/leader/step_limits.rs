//! How large a plan's steps are, and how many of them a stage works on at once.

use covey_proto::{
    MAX_STEP_ROWS,
    peer::{Plan, StepLimits},
};

/// The limits that a plan's scheduler keeps to, and that its stages are told.
///
/// With experts held apart, a stage has buffers for twice [`MAX_STEP_ROWS`]. If it calls expert
/// workers, it spends them on two steps, and runs one while the other waits. If it only reads experts
/// from its disk, it spends them on one step, which spreads each read over twice the tokens.
pub fn step_limits(plan: &Plan) -> StepLimits {
    if plan.calls().next().is_some() {
        StepLimits { max_rows: MAX_STEP_ROWS, concurrent_steps: 2 }
    } else if plan.experts.is_some() {
        StepLimits { max_rows: 2 * MAX_STEP_ROWS, concurrent_steps: 1 }
    } else {
        StepLimits { max_rows: MAX_STEP_ROWS, concurrent_steps: 1 }
    }
}
