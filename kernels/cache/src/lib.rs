//! The terms in which the planner, the scheduler and the stages talk about a model's KV cache.
//!
//! A *block* is the unit of allocation: a page of [`PAGE_TOKENS`] tokens, or the slot that holds one
//! sequence's recurrent state. A *cache group* is a range of block ids that all layers with one kind
//! of state share, so a block has the same id in each of those layers and on every stage.
//!
//! - `layout`: the kinds of group, how large each is, and the memory that follows.
//! - `table`: how a span names its blocks in each group.
//! - `key`: names for blocks that depend on their contents alone.
//!
//! ```
//! use covey_cache::{CacheKind, CacheLayout, StateSize};
//!
//! // One layer sees the whole sequence, and the other a sliding window.
//! let full = StateSize { kind: CacheKind::Full, block_bytes: 1 << 16 };
//! let window = StateSize { kind: CacheKind::Window { tokens: 512 }, block_bytes: 1 << 16 };
//! let layout = CacheLayout::plan([full.kind, window.kind], 1000, 4);
//!
//! assert_eq!(layout.bytes(full), 1000 << 16);
//! assert_eq!(layout.bytes(window), 48 << 16);
//! ```

#![forbid(unsafe_code)]

mod key;
mod layout;
mod table;

pub use covey_backend::{EXACT_TOKENS, MAX_UNDOABLE, PAGE_TOKENS, Slots};
pub use key::{Arithmetic, BlockKey, PrefixKey};
pub use layout::{CacheGroup, CacheKind, CacheLayout, InvalidLayout, StateSize};
pub use table::{BlockCopy, BlockRef, BlockTable, PageTable, TableError};
