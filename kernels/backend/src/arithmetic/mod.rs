//! The arithmetic that every CPU backend must reproduce bit for bit.
//!
//! Only correctly rounded IEEE operations appear, and every reduction has a fixed order, chosen so
//! that a vector unit can follow it at full speed. Functions that compilers vectorise as they stand
//! are `#[inline(always)]`, so that a SIMD backend can compile them for its own instruction set.
//!
//! - `encoding`: which arithmetic a weight takes.
//! - `dot`: int8 activations and the dot products.
//! - `functions`: `exp`, activations, norms and rotations.
//! - `softmax`: merging attention tiles.
//! - `tiles`, `packing`: how packed KV is laid out and read, and how it is made.
//! - `routing`: choosing experts.
//! - `delta`: what comes before a delta-net's recurrence.

mod delta;
mod dot;
mod encoding;
mod functions;
mod packing;
mod routing;
mod softmax;
#[cfg(test)]
mod tests;
mod tiles;

pub use covey_formats::unpack::{BLOCK, QuantType, Scheme, WeightBlock};
pub use delta::{DeltaGates, convolve};
pub use dot::{InputBlock, dot_float, dot_quantized};
pub use encoding::{Encoding, FloatType};
pub use functions::{
    LANES, activate, exp, exp_constants, rms_norm, rotate, sigmoid, soft_cap, sum_lanes,
};
pub use packing::pack_block;
pub use routing::choose_experts;
pub use softmax::{Blend, Softmax};
pub use tiles::{Factors, PANEL_LANES, Side, hadamard};
