//! Why a device cannot run a part of a model, or has stopped working.

use covey_formats::BlockType;
use covey_model::LoadError;

/// Something in a model that a device has no kernels for. The planner gives that part to another
/// device, and tells the user why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// The layer keeps a recurrent state in place of KV.
    RecurrentLayers,
    /// The layer uses multi-head latent attention (MLA).
    LatentAttention,
    /// The layer attends over a sliding window.
    SlidingWindow,
    /// The layer's attention heads have a size that the kernels cannot take.
    HeadSize,
    /// The layer's KV is stored in a type that the kernels cannot read.
    KvType,
    /// The layer is a mixture of experts.
    RoutedExperts,
    /// The layer has more experts than the router's kernel can rank.
    ExpertCount,
    /// A weight has this type.
    WeightType(BlockType),
}

/// Why a device could not size, time or load a model.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// The model, its file or the memory given is at fault, and the device is sound.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The device was lost, refused memory or gave wrong results. A plan that asks less of it may
    /// still work.
    #[error(transparent)]
    Fault(Box<dyn std::error::Error + Send + Sync>),
}
