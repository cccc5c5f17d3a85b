//! Why memory was refused, or work within it did not finish.

/// A lease could not grow, or the work that it was for did not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MemoryError {
    /// Other requests hold the memory. The same request may succeed later.
    #[error("this node's memory is taken by other requests; try again shortly")]
    Busy,
    /// The request would not fit even if it were alone.
    #[error(
        "the request needs {} MiB of memory or more, and this node has {} MiB for one; \
         send a smaller one, or raise the node's --memory",
        wanted_bytes.div_ceil(1 << 20),
        max_bytes >> 20
    )]
    TooLarge {
        /// What the request asked for.
        wanted_bytes: usize,
        /// The most that a request of its priority may hold.
        max_bytes: usize,
    },
    /// The worker thread panicked, or its runtime is shutting down.
    #[error("{0}")]
    WorkerFailed(String),
}
