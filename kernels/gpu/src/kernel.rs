//! Which files of `shaders/` make each kernel, and the constants that they share with the host.

use std::fmt;

use covey_backend::arithmetic::FloatType;
use covey_backend::{KvFloat, PAGE_TOKENS};
use covey_formats::BlockType;

use crate::Features;
use crate::format::{Format, Scales};

/// The most experts that a layer may have.
pub const MAX_EXPERTS: usize = 1024;

/// After the tables, every kernel has this many bindings that it may read, and that it may write.
pub(crate) const INPUTS: usize = 4;
pub(crate) const OUTPUTS: usize = 3;
/// The most words of a kernel's `Params`.
pub(crate) const PARAM_WORDS: usize = 16;
/// What attention shares at its largest head, rounded up.
pub(crate) const SHARED_BYTES: u32 = 24 << 10;

/// The threads of a workgroup, where a kernel has no reason for another number.
pub(crate) const THREADS: usize = 64;
/// The threads of a workgroup of either product.
pub(crate) const PRODUCT_THREADS: usize = 128;
/// The rows that a team of the vector product shares, and the fewest threads in a team.
pub(crate) const TEAM_ROWS: usize = 4;
pub(crate) const MIN_TEAM: usize = 32;
/// The rows of a workgroup of the tiled product.
pub(crate) const TILE_ROWS: usize = 64;
/// The slots of a tile of one expert.
pub(crate) const EXPERT_TILE_SLOTS: usize = 32;
/// The threads that normalise a whole row.
pub(crate) const NORM_THREADS: usize = 256;
/// The largest head that attention has threads for.
pub(crate) const MAX_HEAD_SIZE: usize = 4 * PAGE_TOKENS;
/// The quads that a thread of the bandwidth probe reads.
pub(crate) const PROBE_ROUNDS: usize = 16;
/// The rounds of 16 operations that a thread of the arithmetic probe makes.
pub(crate) const PEAK_ROUNDS: usize = 256;

/// No table, or no entry in one.
pub(crate) const NONE: u32 = u32::MAX;
/// The pointwise operations that are no activations.
pub(crate) const ADD: u32 = 100;
pub(crate) const SOFT_CAP: u32 = 101;

/// How a pool's pages hold keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cache {
    F16,
    F32,
    Q8,
}

impl From<KvFloat> for Cache {
    fn from(ty: KvFloat) -> Self {
        if ty == KvFloat::F16 { Self::F16 } else { Self::F32 }
    }
}

/// A pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Place,
    Pointwise,
    Norm,
    NormRow { rounds: usize },
    Rope,
    Prepare { is_int8: bool },
    Vector { ty: BlockType, slots: usize },
    Tile { ty: BlockType, slots: usize },
    Route,
    Group,
    Mix,
    Append(Cache),
    RopeAppend(Cache),
    Pack,
    Attend { cache: Cache, head_size: usize, queries: usize },
    Merge,
    Probe,
    Peak { is_int8: bool },
}

macro_rules! shader {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    /// The type of its weights, if it is a product.
    pub fn weights(self) -> Option<BlockType> {
        match self {
            Self::Vector { ty, .. } | Self::Tile { ty, .. } => Some(ty),
            _ => None,
        }
    }

    /// Its WGSL, for an adapter whose subgroups have at least `least_subgroup` threads.
    pub fn source(self, features: Features, least_subgroup: u32) -> String {
        let (reduce, least_subgroup) = match features.subgroups {
            true => (shader!("reduce_subgroups"), least_subgroup as usize),
            false => (shader!("reduce_tree"), 1),
        };
        let (threads, files) = match self {
            Self::Place => (THREADS, shader!("place").to_owned()),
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
            Self::Vector { ty, slots } => {
                (PRODUCT_THREADS, product(ty, slots) + reduce + shader!("product_vector"))
            }
            Self::Tile { ty, slots } => {
                (PRODUCT_THREADS, product(ty, slots) + shader!("product_tile"))
            }
            Self::Route => (THREADS, [reduce, shader!("route")].concat()),
            Self::Group => {
                (2 * THREADS, constants(&[("SLOTS", EXPERT_TILE_SLOTS)]) + shader!("group"))
            }
            Self::Mix => (THREADS, shader!("mix").into()),
            Self::Append(cache) => (THREADS, [quad(cache), shader!("append")].concat()),
            Self::RopeAppend(cache) => (THREADS, [quad(cache), shader!("rope_append")].concat()),
            Self::Pack => (PAGE_TOKENS, shader!("quad_words", "pack").into()),
            Self::Attend { cache, head_size, queries } => {
                let cache = match cache {
                    Cache::F16 if features.f16 => shader!("quad_f16", "cache_float"),
                    Cache::F16 => shader!("quad_words", "cache_float"),
                    Cache::F32 => shader!("quad_f32", "cache_float"),
                    Cache::Q8 => shader!("cache_q8"),
                };
                // So many loads are in flight together. Few queries leave more registers for them.
                let ahead = if queries <= 4 { 16 } else { 4 };
                let sizes = constants(&[
                    ("HEAD_QUADS", head_size / 4),
                    ("FOURS", queries / 4),
                    ("AHEAD", ahead),
                ]);
                (PAGE_TOKENS, sizes + cache + reduce + shader!("attend"))
            }
            Self::Merge => (THREADS, [reduce, shader!("quantize", "merge")].concat()),
            Self::Probe => (THREADS, constants(&[("ROUNDS", PROBE_ROUNDS)]) + shader!("probe")),
            Self::Peak { is_int8 } => {
                let own = constants(&[("ROUNDS", PEAK_ROUNDS), ("IS_INT8", is_int8.into())]);
                (THREADS, own + shader!("peak"))
            }
        };
        let shared = constants(&[
            ("THREADS", threads),
            ("MIN_SUBGROUP", least_subgroup),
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

/// It is named as a profile shows it.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vector { ty, .. } | Self::Tile { ty, .. } => return write!(f, "{ty} product"),
            Self::Place => "gather",
            Self::Pointwise => "pointwise",
            Self::Norm | Self::NormRow { .. } => "norm",
            Self::Rope => "rope",
            Self::Prepare { .. } => "activation",
            Self::Route => "router",
            Self::Group => "expert sort",
            Self::Mix => "expert mix",
            Self::Append(_) => "KV append",
            Self::RopeAppend(_) => "rope and KV append",
            Self::Pack => "KV pack",
            Self::Attend { .. } => "attention",
            Self::Merge => "attention merge",
            Self::Probe | Self::Peak { .. } => "probe",
        })
    }
}

/// The file that narrows four channels for a pool of floats.
fn quad(cache: Cache) -> &'static str {
    if cache == Cache::F32 { shader!("quad_f32") } else { shader!("quad_words") }
}

/// All of a product kernel but its entry point.
fn product(ty: BlockType, slots: usize) -> String {
    let slots = constants(&[("SLOTS", slots)]);
    match Format::of(ty).expect("a weight that is loaded has a format") {
        Format::Float(ty) => {
            let own = [
                ("FLOAT", ty as usize),
                ("F32", FloatType::F32 as usize),
                ("BF16", FloatType::BF16 as usize),
            ];
            slots + &constants(&own) + shader!("inputs_float", "weights_float", "product")
        }
        Format::Quantized(codes) => {
            let own = constants(&[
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
            slots + &own + &levels + shader!("inputs_int8", "weights_int8", "product")
        }
    }
}

fn constants(all: &[(&str, usize)]) -> String {
    all.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
}
