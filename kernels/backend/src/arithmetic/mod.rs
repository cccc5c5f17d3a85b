//! The arithmetic that every CPU backend must reproduce bit for bit.
//!
//! Only correctly rounded IEEE operations appear, and every reduction has a fixed order, chosen so
//! that a vector unit can follow it at full speed. Functions that compilers vectorise as they stand
//! are `#[inline(always)]`, so that a SIMD backend can compile them for its own instruction set.
//!
//! - `encoding`: which arithmetic a weight takes.
//! - `dot`: int8 activations and the dot products.
//! - `functions`: `exp`, activations, RMSNorm and RoPE.
//! - `softmax`: the online softmax that merges attention tiles.
//! - `packed_layout`: how packed KV is laid out and read.
//! - `packing`: how a page of KV is packed.
//! - `routing`: how experts are selected.
//! - `delta`: the convolution and gates that feed a Gated DeltaNet's recurrence.

mod delta;
mod dot;
mod encoding;
mod functions;
mod packed_layout;
mod packing;
mod routing;
mod softmax;
#[cfg(test)]
mod tests;

pub use covey_formats::unpack::{BLOCK, QuantType, Scheme, WeightBlock};
pub use delta::{DeltaGates, causal_conv};
pub use dot::{InputBlock, dot_float, dot_quantized};
pub use encoding::{Encoding, FloatType};
pub use functions::{
    LANES, activate, apply_rope, exp, exp_constants, rms_norm, sigmoid, soft_cap, sum_lanes,
};
pub use packed_layout::{Factors, PANEL_LANES, Side, hadamard};
pub use packing::pack_block;
pub use routing::select_experts;
pub use softmax::{OnlineSoftmax, Rescale};
