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

pub const FLOAT_ATTENTION: Rate = rate(0.150, 0.250);
pub const PACKED_ATTENTION: Rate = rate(0.150, 0.250);
const COMPACT: &[(BlockType, Rate)] = &[
    (BlockType::F32, rate(0.035, 0.250)),
    (BlockType::F16, rate(0.065, 0.250)),
    (BlockType::Q4_0, rate(0.237, 0.600)),
    (BlockType::Q4_1, rate(0.220, 0.580)),
    (BlockType::Q5_0, rate(0.190, 0.580)),
    (BlockType::Q5_1, rate(0.170, 0.540)),
    (BlockType::Q8_0, rate(0.114, 0.480)),
    (BlockType::Q2K, rate(0.198, 0.480)),
    (BlockType::Q3K, rate(0.197, 0.500)),
    (BlockType::Q4K, rate(0.243, 0.580)),
    (BlockType::Q5K, rate(0.190, 0.540)),
    (BlockType::Q6K, rate(0.158, 0.500)),
    (BlockType::Iq4Nl, rate(0.180, 0.480)),
    (BlockType::Iq4Xs, rate(0.180, 0.480)),
    (BlockType::BF16, rate(0.065, 0.250)),
    (BlockType::Mxfp4, rate(0.180, 0.580)),
    (BlockType::Iq1S, rate(0.147, 0.580)),
    (BlockType::Iq1M, rate(0.140, 0.500)),
    (BlockType::Iq2Xxs, rate(0.140, 0.520)),
    (BlockType::Iq2Xs, rate(0.124, 0.500)),
    (BlockType::Iq2S, rate(0.124, 0.500)),
    (BlockType::Iq3Xxs, rate(0.094, 0.520)),
    (BlockType::Iq3S, rate(0.088, 0.560)),
];
const WIDE: &[(BlockType, Rate)] = &[
    (BlockType::Iq1S, rate(0.263, 0.580)),
    (BlockType::Iq1M, rate(0.197, 0.500)),
    (BlockType::Iq2Xxs, rate(0.243, 0.520)),
    (BlockType::Iq2Xs, rate(0.211, 0.500)),
    (BlockType::Iq2S, rate(0.211, 0.500)),
    (BlockType::Iq3Xxs, rate(0.275, 0.520)),
    (BlockType::Iq3S, rate(0.287, 0.560)),
];
