//! Stages on a GPU.

use std::sync::Arc;

use covey_gpu::WgpuDevice;

/// A GPU that stages may use.
pub struct GpuConfig {
    /// Open, and checked.
    pub device: Arc<WgpuDevice>,
    /// What all models together may keep on it.
    pub memory_bytes: u64,
    /// It gets every layer that it can run and hold.
    pub is_forced: bool,
}
