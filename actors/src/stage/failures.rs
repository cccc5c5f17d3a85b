//! Turns the errors of devices into failures that can be sent to the coordinator.

use covey_device::DeviceError;
use covey_model::LoadError;
use covey_proto::{Failure, FailureKind};

/// A lack of memory or a failed read may pass, or not happen on another node, so it is `Unavailable`.
/// Any other error is the model's own, and is `Invalid`.
pub(super) fn load_failure(error: impl Into<LoadError>) -> Failure {
    let error = error.into();
    let kind = match error {
        LoadError::Kv(_) | LoadError::Read(_) | LoadError::Budget { .. } | LoadError::Abandoned => {
            FailureKind::Unavailable
        }
        _ => FailureKind::Invalid,
    };
    Failure::new(kind, error)
}

pub(super) fn device_failure(error: DeviceError) -> Failure {
    match error {
        DeviceError::Load(error) => load_failure(error),
        DeviceError::Fault(fault) => Failure::new(FailureKind::Unavailable, fault),
    }
}
