//! A node's KV pools, and the blocks that move between nodes.
//!
//! Each stage has one pool, which the KV-cache owner grants out of its device's budget. A pool is paid
//! for in full before its stage serves, so a block that the scheduler allots is always there, though on
//! a CPU it takes real memory only once written. Which sequence has which block is the scheduler's
//! business.
//!
//! A step may export blocks under their content keys, and import blocks by theirs. The owner serves
//! exported blocks to other nodes by key, layer and head, and fetches those that its own stages import.
//!
//! - `owner`: the actor, which does the I/O.
//! - `transfers`: carries out one stage's exports and imports, with no I/O.
//! - `exports`: which blocks of a pool hold which keys.
//! - `snapshot`: exported blocks that outlive their pool, for the length of a migration.
//! - `query`: names some heads of some blocks.
//! - [`wire`]: converts between the cache's messages and its types.

mod exports;
mod owner;
mod query;
mod snapshot;
mod transfers;
pub mod wire;

pub use exports::ExportTable;
pub(crate) use owner::{FetchBlocks, GrantPool, KvLease, KvOwner, PoolReader};
pub use query::BlockQuery;
pub use transfers::BlockFetch;
pub(crate) use transfers::KvTransfers;
