//! A node's memory budget for connections, requests, grammars and replies.
//!
//! Requests have a share of the node's memory to themselves, and beyond it they borrow what no
//! model has reserved. Code that is about to allocate first grows a [`Lease`] by an upper estimate,
//! so a flood of requests is made to wait or is refused before the process runs out of memory. The
//! gateway and the scheduler's grammars draw on the same [`RequestMemory`].
//!
//! - `error`: why memory was refused.
//! - `ledger`: decides who gets memory, who waits and who is refused, with no I/O and no clock.
//! - `lease`: the shared budget, and the handles that hold parts of it.
//! - `workers`: runs CPU-heavy work on other threads, within a lease.
//!
//! ```
//! use covey_actors::Budget;
//! use covey_memory::{MemoryError, Priority, RequestMemory};
//!
//! let memory = RequestMemory::new(64 << 20, &Budget::new(0), || ());
//! let lease = memory.lease();
//! lease.try_grow_to(1 << 20, Priority::Low)?;
//! assert_eq!(memory.used_bytes(), 1 << 20);
//! drop(lease);
//! assert_eq!(memory.used_bytes(), 0);
//! # Ok::<(), MemoryError>(())
//! ```

#![forbid(unsafe_code)]

mod error;
mod lease;
mod ledger;
mod workers;

pub use error::MemoryError;
pub use lease::{Lease, RequestMemory};
pub use ledger::Priority;
pub use workers::{WorkerPool, Workspace};
