//! The operations that the executor asks of a device, and their plain scalar reference.
//!
//! The model's executor is generic over [`Backend`]. `covey-cpu` must give the bits of [`Scalar`],
//! and `covey-gpu` must follow it within a tolerance.
//!
//! - `backend`: the [`Backend`] trait.
//! - `params`: the shapes and settings that its operations take.
//! - `cache`, `codec`: how keys and values are stored.
//! - `batch`: which sequence and position each row of a step belongs to.
//! - `transfer`: how activations travel between the ranks of a tensor group.
//! - `error`: why a weight or a cache could not be made.
//! - [`arithmetic`]: the formulas and summation orders that fix a CPU's bits.
//! - `scalar`: the [`Scalar`] backend, which applies them in the obvious way.
//!
//! ```
//! use covey_backend::{Backend, Scalar};
//!
//! let backend = Scalar;
//! let mut input = backend.new_buffer();
//! let mut gain = backend.new_buffer();
//! let mut output = backend.new_buffer();
//! backend.upload(&[3.0, -3.0], 2, &mut input);
//! backend.upload(&[1.0, 2.0], 2, &mut gain);
//! backend.rms_norm(&input, &gain, 0.0, &mut output);
//!
//! // A backend may defer its operations. Reading a buffer waits for them.
//! let mut values = Vec::new();
//! backend.read(&output, &mut values);
//! assert_eq!(values, [1.0, -2.0]);
//! ```

#![forbid(unsafe_code)]

pub mod arithmetic;
mod backend;
mod batch;
mod cache;
mod codec;
mod error;
mod params;
mod scalar;
mod transfer;

pub use backend::{Backend, RowReader};
pub use batch::{Batch, MAX_UNDOABLE, PAGE_TOKENS, Slots, Span};
pub use cache::{
    EXACT_TOKENS, KvFloat, KvShape, KvType, Packed, PackedShape, UnknownKvType, packed_from,
};
pub use codec::Codec;
pub use error::{BackendError, ReadError};
pub use params::{
    Activation, Attention, Combine, DeltaInputs, DeltaShape, FeedForward, Gating, GroupedRows,
    Projection, Rope, RopeStyle, Route, Router, RouterVectors, RowGroup, WeightLayout, WeightShape,
};
pub use scalar::Scalar;
pub use transfer::Transfer;
