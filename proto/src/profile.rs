//! The words for what a device has no kernels for.

use std::fmt;

use crate::peer::{Unsupported, unsupported::Feature};

/// The text completes the sentence "it has no kernels for ...".
impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.feature() {
            Feature::Unspecified => "this kind of layer",
            Feature::RecurrentLayers => "recurrent layers",
            Feature::LatentAttention => "latent attention",
            Feature::SlidingWindow => "sliding-window attention",
            Feature::HeadSize => "heads of this size",
            Feature::KvType => "this KV type",
            Feature::RoutedExperts => "routed experts",
            Feature::ExpertCount => "so many experts",
            Feature::WeightType => return write!(f, "{} weights", self.weight_type),
        })
    }
}
