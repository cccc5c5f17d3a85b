//! Which files of `shaders/` make each kernel, and the constants that they share with the host.

use std::fmt;

use covey_backend::arithmetic::FloatType;
use covey_backend::{Activation, Combine, KvFloat, PAGE_TOKENS};
use covey_formats::BlockType;

use crate::Features;
use crate::format::{Format, Scales};

/// The most experts that a layer may have.
pub const MAX_EXPERTS: usize = 1024;

/// After the tables, every kernel has this many bindings that it may read, and that it may write.
pub(crate) const INPUTS: usize = 4;
pub(crate) const OUTPUTS: usize = 3;
/// The number of bindings of every kernel: the tables, the inputs and the outputs.
pub(crate) const BINDINGS: usize = 1 + INPUTS + OUTPUTS;
/// The most words that a kernel's `Params` may have.
pub(crate) const PARAM_WORDS: usize = 16;
/// The workgroup memory that attention needs at its largest head size, rounded up.
pub(crate) const SHARED_BYTES: u32 = 24 << 10;

/// The number of threads in a workgroup, where a kernel has no reason for another.
pub(crate) const THREADS: usize = 64;
/// The number of threads in a workgroup of either matrix product.
pub(crate) const PRODUCT_THREADS: usize = 128;
/// The number of rows that a team of the matrix-vector kernel shares, and the fewest threads in a
/// team.
pub(crate) const TEAM_ROWS: usize = 4;
pub(crate) const MIN_TEAM: usize = 32;
/// The number of rows that a workgroup of the tiled product takes.
pub(crate) const TILE_ROWS: usize = 64;
/// The number of slots in one expert's tile.
pub(crate) const EXPERT_TILE_SLOTS: usize = 32;
/// The number of threads that normalise a whole row.
pub(crate) const NORM_THREADS: usize = 256;
/// The largest head that attention has threads for.
pub(crate) const MAX_HEAD_SIZE: usize = 4 * PAGE_TOKENS;
/// The number of quads that a thread of the bandwidth probe reads.
pub(crate) const PROBE_ROUNDS: usize = 16;
/// The rounds of 16 operations that a thread of the arithmetic probe makes.
pub(crate) const PEAK_ROUNDS: usize = 256;

/// The marker for no table, or for no entry in one.
pub(crate) const NONE: u32 = u32::MAX;
/// The numbers of the pointwise operations that are not activations.
pub(crate) const ADD: u32 = 100;
pub(crate) const SOFT_CAP: u32 = 101;

/// A pointwise operation as kernels take it. The default does nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pointwise {
    /// [`ADD`], [`SOFT_CAP`] or the number of an activation.
    pub operation: u32,
    /// The operation's first constant.
    pub first: f32,
    /// The operation's second constant.
    pub second: f32,
}

impl From<Activation> for Pointwise {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Silu => Self { operation: 1, ..Self::default() },
            Activation::Gelu => Self { operation: 2, ..Self::default() },
            Activation::Sigmoid => Self { operation: 3, ..Self::default() },
            Activation::ClampedSwish { limit, alpha } => {
                Self { operation: 4, first: limit, second: alpha }
            }
        }
    }
}

/// A [`Combine`] as kernels take it.
pub(crate) struct Accumulation {
    pub adds: bool,
    pub scale: f32,
}

impl From<Combine> for Accumulation {
    fn from(combine: Combine) -> Self {
        match combine {
            Combine::Replace => Self { adds: false, scale: 1.0 },
            Combine::Add { scale } => Self { adds: true, scale },
        }
    }
}

/// How a pool's pages hold keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PageFormat {
    F16,
    F32,
    Q8,
}

impl From<KvFloat> for PageFormat {
    fn from(ty: KvFloat) -> Self {
        if ty == KvFloat::F16 { Self::F16 } else { Self::F32 }
    }
}

/// A compute kernel with its compile-time constants, which identifies a pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Gather,
    Pointwise,
    Norm,
    NormRow { rounds: usize },
    Rope,
    Prepare { is_int8: bool },
    MatVec { ty: BlockType, slots: usize },
    MatMul { ty: BlockType, slots: usize },
    Route,
    GroupByExpert,
    CombineExperts,
    Append(PageFormat),
    RopeAppend(PageFormat),
    Pack,
    Attention { cache: PageFormat, head_size: usize, queries: usize },
    AttentionMerge,
    Probe,
    Peak { is_int8: bool },
}

macro_rules! shader {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    /// The type of the kernel's weights, if it is a matrix product.
    pub fn weights(self) -> Option<BlockType> {
        match self {
            Self::MatVec { ty, .. } | Self::MatMul { ty, .. } => Some(ty),
            _ => None,
        }
    }

    /// Assembles the kernel's WGSL, for an adapter whose subgroups have at least `min_subgroup`
    /// threads.
    pub fn source(self, features: Features, min_subgroup: u32) -> String {
        let reduce =
            if features.subgroups { shader!("reduce_subgroups") } else { shader!("reduce_tree") };
        let min_subgroup = if features.subgroups { min_subgroup as usize } else { 1 };
        let (threads, files) = match self {
            Self::Gather => (THREADS, shader!("gather").to_owned()),
            Self::Pointwise => (THREADS, shader!("pointwise").into()),
            Self::Norm => (2 * THREADS, [reduce, shader!("norm")].concat()),
            Self::NormRow { rounds } => {
                let rounds = constants(&[("ROUNDS", rounds)]);
                (NORM_THREADS, rounds + reduce + shader!("quantize", "norm_row"))
            }
            Self::Rope => (THREADS, shader!("rope").into()),
            Self::Prepare { is_int8: true } => {
                (THREADS, [reduce, shader!("quantize", "prepare", "prepare_int8")].concat())
            }
            Self::Prepare { is_int8: false } => {
                (THREADS, shader!("prepare", "prepare_float").into())
            }
            Self::MatVec { ty, slots } => {
                (PRODUCT_THREADS, matmul_prelude(ty, slots) + reduce + shader!("matvec"))
            }
            Self::MatMul { ty, slots } => {
                (PRODUCT_THREADS, matmul_prelude(ty, slots) + shader!("matmul_tiled"))
            }
            Self::Route => (THREADS, [reduce, shader!("route")].concat()),
            Self::GroupByExpert => (
                2 * THREADS,
                constants(&[("SLOTS", EXPERT_TILE_SLOTS)]) + shader!("group_by_expert"),
            ),
            Self::CombineExperts => (THREADS, shader!("combine_experts").into()),
            Self::Append(cache) => (THREADS, [quad(cache), shader!("append")].concat()),
            Self::RopeAppend(cache) => (THREADS, [quad(cache), shader!("rope_append")].concat()),
            Self::Pack => (PAGE_TOKENS, shader!("quad_words", "pack").into()),
            Self::Attention { cache, head_size, queries } => {
                let cache = match cache {
                    PageFormat::F16 if features.f16 => shader!("quad_f16", "cache_float"),
                    PageFormat::F16 => shader!("quad_words", "cache_float"),
                    PageFormat::F32 => shader!("quad_f32", "cache_float"),
                    PageFormat::Q8 => shader!("cache_q8"),
                };
                // This many loads are in flight together. Fewer queries leave more registers for
                // them.
                let ahead = if queries <= 4 { 16 } else { 4 };
                let sizes = constants(&[
                    ("HEAD_QUADS", head_size / 4),
                    ("FOURS", queries / 4),
                    ("AHEAD", ahead),
                ]);
                (PAGE_TOKENS, sizes + cache + reduce + shader!("attention"))
            }
            Self::AttentionMerge => {
                (THREADS, [reduce, shader!("quantize", "attention_merge")].concat())
            }
            Self::Probe => (THREADS, constants(&[("ROUNDS", PROBE_ROUNDS)]) + shader!("probe")),
            Self::Peak { is_int8 } => {
                let defines = constants(&[("ROUNDS", PEAK_ROUNDS), ("IS_INT8", is_int8.into())]);
                (THREADS, defines + shader!("peak"))
            }
        };
        let shared = constants(&[
            ("THREADS", threads),
            ("MIN_SUBGROUP", min_subgroup),
            ("MIN_TEAM", MIN_TEAM),
            ("TILE_ROWS", TILE_ROWS),
            ("MAX_EXPERTS", MAX_EXPERTS),
            ("ADD", ADD as usize),
            ("SOFT_CAP", SOFT_CAP as usize),
        ]);
        let enable = if features.f16 { "enable f16;" } else { "" };
        let common = shader!("common");
        let packed_dot = features.packed_dot;
        format!("{enable}\nconst HAS_PACKED_DOT = {packed_dot};\n{shared}{common}{files}")
    }
}

/// Shows the name under which a profile lists the kernel.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MatVec { ty, .. } | Self::MatMul { ty, .. } => return write!(f, "{ty} product"),
            Self::Gather => "gather",
            Self::Pointwise => "pointwise",
            Self::Norm | Self::NormRow { .. } => "norm",
            Self::Rope => "rope",
            Self::Prepare { .. } => "activation",
            Self::Route => "router",
            Self::GroupByExpert => "expert sort",
            Self::CombineExperts => "expert mix",
            Self::Append(_) => "KV append",
            Self::RopeAppend(_) => "rope and KV append",
            Self::Pack => "KV pack",
            Self::Attention { .. } => "attention",
            Self::AttentionMerge => "attention merge",
            Self::Probe | Self::Peak { .. } => "probe",
        })
    }
}

/// Returns the shader file that converts four channels to a float pool's type.
fn quad(cache: PageFormat) -> &'static str {
    if cache == PageFormat::F32 { shader!("quad_f32") } else { shader!("quad_words") }
}

/// Assembles everything of a matrix product's kernel except its entry point.
fn matmul_prelude(ty: BlockType, slots: usize) -> String {
    let slots = constants(&[("SLOTS", slots)]);
    match Format::of(ty).expect("a weight that is loaded has a format") {
        Format::Float(ty) => {
            let defines = [
                ("FLOAT", ty as usize),
                ("F32", FloatType::F32 as usize),
                ("BF16", FloatType::BF16 as usize),
            ];
            slots + &constants(&defines) + shader!("inputs_float", "weights_float", "matmul")
        }
        Format::Quantized(codes) => {
            let defines = constants(&[
                ("BITS", codes.bits),
                ("ZERO", codes.zero()),
                ("SCALES", codes.scales as usize),
                ("HALF", Scales::Half as usize),
                ("POWER", Scales::Power as usize),
                ("HALF_AND_OFFSET", Scales::HalfAndOffset as usize),
                ("FACTOR_AND_OFFSET", Scales::FactorAndOffset as usize),
                ("TWO_FACTORS", Scales::TwoFactors as usize),
            ]);
            let [a, b, c, d]: [u32; 4] = bytemuck::cast(codes.levels.unwrap_or_default());
            let levels = format!("const LEVELS = vec4u({a}, {b}, {c}, {d});\n");
            slots + &defines + &levels + shader!("inputs_int8", "weights_int8", "matmul")
        }
    }
}

fn constants(all: &[(&str, usize)]) -> String {
    all.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
}
