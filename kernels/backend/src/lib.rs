//! The operations that the executor asks of a device, and their plain scalar reference.
//!
//! - `backend`: the [`Backend`] trait.
//! - `params`: the shapes and settings that its operations take.
//! - `cache`: how keys and values are stored.
//! - `batch`: which sequence and position each row of a step belongs to.
//! - `error`: why a weight or a cache could not be made.
//! - [`arithmetic`]: the formulas and summation orders that fix a CPU's bits.
//! - `scalar`: the [`Scalar`] backend, which applies them in the obvious way.

#![forbid(unsafe_code)]

pub mod arithmetic;
mod backend;
mod batch;
mod cache;
mod error;
mod params;
mod scalar;

pub use backend::{Backend, RowReader};
pub use batch::{Batch, MAX_UNDOABLE, PAGE_TOKENS, Slots, Span};
pub use cache::{
    Codec, EXACT_TOKENS, KvFloat, KvShape, KvType, Packed, PackedShape, UnknownKvType, packed_from,
};
pub use error::{BackendError, ReadError};
pub use params::{
    Activation, Attention, Combine, DeltaInputs, DeltaShape, FeedForward, Gating, Projection, Rope,
    RopeStyle, Route, Router, RouterVectors, WeightShape,
};
pub use scalar::Scalar;
