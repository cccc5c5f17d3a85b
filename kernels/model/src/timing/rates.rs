//! How fast the CPU kernels are, as shares of a core's int8 peak, with their data in memory and not in
//! a cache. `compare rates` measures them, and prints the end of this file. These are a Zen 3's.

use covey_backend::WeightLayout;
use covey_formats::BlockType;

/// The kernels read this share of a machine's memory bandwidth, when nothing else limits them.
pub const BANDWIDTH_SHARE: f64 = 0.8;

/// Attention is measured with this many query heads for each KV head.
pub const HEADS_FOR_A_KV_HEAD: f64 = 4.0;

/// The shares of the peak that one kernel reaches.
#[derive(Clone, Copy)]
pub struct Rate {
    pub decode: f64,
    pub prefill: f64,
}

/// Returns a weight type's rate. A type that has no wide layout has its compact rate in both.
pub fn of_weights(ty: BlockType, layout: WeightLayout) -> Rate {
    let wide = WIDE.iter().filter(|_| layout == WeightLayout::Wide);
    let found = wide.chain(COMPACT).find(|(listed, _)| *listed == ty);
    // A type that is not listed has no kernel, so no model with it is ever planned.
    found.unwrap_or(&COMPACT[0]).1
}

const fn rate(decode: f64, prefill: f64) -> Rate {
    Rate { decode, prefill }
}

pub const FLOAT_ATTENTION: Rate = rate(0.1, 0.2);
pub const PACKED_ATTENTION: Rate = rate(0.1, 0.2);
const COMPACT: &[(BlockType, Rate)] = &[(BlockType::F32, rate(0.2, 0.45))];
const WIDE: &[(BlockType, Rate)] = &[];
