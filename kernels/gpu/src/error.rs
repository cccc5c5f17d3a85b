//! Why a GPU cannot be used.

use covey_backend::BackendError;
use covey_device::Unsupported;

/// Why a GPU cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GpuError {
    /// The GPU lacks something that the kernels need, or its driver refused to open it.
    #[error("it cannot be used: {0}")]
    Unusable(String),
    /// A kernel's results are not the CPU's.
    #[error("its {kernel} differs from the CPU's by {error:.3}; update its driver")]
    Disagrees {
        /// What was computed.
        kernel: String,
        /// The largest difference, as a share of the largest value.
        error: f32,
    },
    /// The GPU refused an allocation. A smaller task may still work.
    #[error("it refused {bytes} bytes of memory")]
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
    /// The GPU has stopped working, and will not work again until it is reopened.
    #[error("it was lost: {0}")]
    Lost(String),
    /// The GPU was given a layer that it had said it does not support.
    #[error("it was given a layer that it has no kernels for ({0:?})")]
    Unsupported(Unsupported),
}

impl From<GpuError> for BackendError {
    fn from(error: GpuError) -> Self {
        match error {
            GpuError::OutOfMemory { bytes } => Self::OutOfMemory { bytes },
            other => Self::Read(other.into()),
        }
    }
}
