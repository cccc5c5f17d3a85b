//! Turns the errors of devices into failures that can be sent to the coordinator.

use covey_device::{DeviceError, RunnerError};
use covey_model::{LoadError, RunError};
use covey_proto::{Failure, FailureKind};

/// A lack of memory or a failed read may pass, or not happen on another node, so it is `Unavailable`.
/// Any other error is the model's own, and is `Invalid`.
pub(crate) fn load_failure(error: impl Into<LoadError>) -> Failure {
    let error = error.into();
    let kind = match error {
        LoadError::Kv(_) | LoadError::Read(_) | LoadError::Budget { .. } | LoadError::Abandoned => {
            FailureKind::Unavailable
        }
        _ => FailureKind::Invalid,
    };
    Failure::new(kind, error)
}

pub(crate) fn device_failure(error: DeviceError) -> Failure {
    match error {
        DeviceError::Load(error) => load_failure(error),
        DeviceError::Fault(fault) => Failure::new(FailureKind::Unavailable, fault),
    }
}

/// A failed read is `Unavailable`. A step or a call that does not fit its plan is a peer's bug, and
/// is `Internal`.
pub(crate) fn runner_failure(error: RunnerError) -> Failure {
    match error {
        RunnerError::Device(error) => device_failure(error),
        RunnerError::Run(RunError::Read(_)) | RunnerError::ExpertLoad(_) => {
            Failure::new(FailureKind::Unavailable, error)
        }
        RunnerError::Run(_) | RunnerError::UnknownExpert(_) | RunnerError::NoExpertCalls => {
            Failure::new(FailureKind::Internal, error)
        }
    }
}
