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

pub const FLOAT_ATTENTION: Rate = rate(0.203, 0.302);
pub const PACKED_ATTENTION: Rate = rate(0.194, 0.277);
const COMPACT: &[(BlockType, Rate)] = &[
    (BlockType::F32, rate(0.024, 0.237)),
    (BlockType::F16, rate(0.054, 0.264)),
    (BlockType::Q4_0, rate(0.243, 0.720)),
    (BlockType::Q4_1, rate(0.215, 0.675)),
    (BlockType::Q5_0, rate(0.175, 0.706)),
    (BlockType::Q5_1, rate(0.185, 0.634)),
    (BlockType::Q8_0, rate(0.138, 0.446)),
    (BlockType::Q2K, rate(0.214, 0.562)),
    (BlockType::Q3K, rate(0.216, 0.613)),
    (BlockType::Q4K, rate(0.248, 0.673)),
    (BlockType::Q5K, rate(0.189, 0.634)),
    (BlockType::Q6K, rate(0.162, 0.580)),
    (BlockType::Iq2Xxs, rate(0.152, 0.610)),
    (BlockType::Iq2Xs, rate(0.127, 0.509)),
    (BlockType::Iq3Xxs, rate(0.071, 0.567)),
    (BlockType::Iq1S, rate(0.167, 0.665)),
    (BlockType::Iq4Nl, rate(0.217, 0.472)),
    (BlockType::Iq3S, rate(0.081, 0.636)),
    (BlockType::Iq2S, rate(0.140, 0.566)),
    (BlockType::Iq4Xs, rate(0.212, 0.463)),
    (BlockType::Iq1M, rate(0.158, 0.600)),
    (BlockType::BF16, rate(0.062, 0.290)),
    (BlockType::Mxfp4, rate(0.199, 0.707)),
];
const WIDE: &[(BlockType, Rate)] = &[
    (BlockType::Iq2Xxs, rate(0.253, 0.629)),
    (BlockType::Iq2Xs, rate(0.237, 0.549)),
    (BlockType::Iq3Xxs, rate(0.211, 0.631)),
    (BlockType::Iq1S, rate(0.247, 0.647)),
    (BlockType::Iq3S, rate(0.218, 0.739)),
    (BlockType::Iq2S, rate(0.229, 0.556)),
    (BlockType::Iq1M, rate(0.223, 0.620)),
];
