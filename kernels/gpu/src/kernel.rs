//! Which files of `shaders/` make each kernel, and the constants that they share with the host.

use covey_backend::arithmetic::FloatType;
use covey_backend::{KvFloat, PAGE_TOKENS};
use covey_formats::BlockType;

use crate::Features;
use crate::format::{Format, Scales};

/// The most experts that a layer may have.
pub const MOST_EXPERTS: usize = 1024;

/// Every kernel has this many bind groups: the tables, three that it reads, and one that it writes.
pub(crate) const GROUPS: usize = 5;
/// The most words of a kernel's `Params`.
pub(crate) const PARAM_WORDS: usize = 16;
/// What attention shares at its largest head, rounded up.
pub(crate) const SHARED_BYTES: u32 = 24 << 10;

/// The threads of a workgroup, where a kernel has no reason for another number.
pub(crate) const THREADS: usize = 64;
/// The rows of a workgroup of the vector product.
pub(crate) const VECTOR_ROWS: usize = 4;
/// The rows and slots of a workgroup of the tiled product.
pub(crate) const TILE_ROWS: usize = 64;
pub(crate) const TILE_SLOTS: usize = 32;
/// The workgroups of a product along x. Any more go along z.
pub(crate) const FOLD: usize = 1 << 12;
/// The queries of a workgroup of attention, and the largest head that it has threads for.
pub(crate) const BUNDLE_QUERIES: usize = 8;
pub(crate) const MOST_HEAD_SIZE: usize = 4 * PAGE_TOKENS;
/// The quads that a thread of the probe reads.
pub(crate) const PROBE_ROUNDS: usize = 16;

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
    Rope,
    Prepare { is_int8: bool },
    Vector(BlockType),
    Tile(BlockType),
    Route,
    Group,
    Mix,
    Append(Cache),
    Pack,
    Attend { cache: Cache, head_size: usize },
    Merge,
    Probe,
}

macro_rules! shader {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    /// Its WGSL, for an adapter whose subgroups have at least `least_subgroup` threads.
    pub fn source(self, features: Features, least_subgroup: u32) -> String {
        let reduce =
            if features.subgroups { shader!("reduce_subgroups") } else { shader!("reduce_tree") };
        let (threads, files) = match self {
            Self::Place => (THREADS, shader!("place").to_owned()),
            Self::Pointwise => (THREADS, shader!("pointwise").into()),
            Self::Norm => (2 * THREADS, [reduce, shader!("norm")].concat()),
            Self::Rope => (THREADS, shader!("rope").into()),
            Self::Prepare { is_int8: true } => {
                (THREADS, shader!("inputs_int8", "prepare_int8", "prepare").into())
            }
            Self::Prepare { is_int8: false } => {
                (THREADS, shader!("inputs_float", "prepare_float", "prepare").into())
            }
            Self::Vector(ty) => (32, product(ty) + reduce + shader!("product_vector")),
            Self::Tile(ty) => (TILE_ROWS * TILE_SLOTS / 16, product(ty) + shader!("product_tile")),
            Self::Route => (THREADS, [reduce, shader!("route")].concat()),
            Self::Group => (2 * THREADS, shader!("group").into()),
            Self::Mix => (THREADS, shader!("mix").into()),
            Self::Append(Cache::F32) => (THREADS, shader!("quad_f32", "append").into()),
            Self::Append(_) => (THREADS, shader!("quad_words", "append").into()),
            Self::Pack => (PAGE_TOKENS, shader!("quad_words", "pack").into()),
            Self::Attend { cache, head_size } => {
                let cache = match cache {
                    Cache::F16 if features.f16 => shader!("quad_f16", "cache_float"),
                    Cache::F16 => shader!("quad_words", "cache_float"),
                    Cache::F32 => shader!("quad_f32", "cache_float"),
                    Cache::Q8 => shader!("cache_q8"),
                };
                let size = constants(&[("HEAD_QUADS", head_size / 4)]);
                (PAGE_TOKENS, size + cache + reduce + shader!("attend"))
            }
            Self::Merge => (THREADS, shader!("merge").into()),
            Self::Probe => (THREADS, shader!("probe").into()),
        };
        let shared = constants(&[
            ("THREADS", threads),
            ("LEAST_SUBGROUP", least_subgroup as usize),
            ("TILE_ROWS", TILE_ROWS),
            ("TILE_SLOTS", TILE_SLOTS),
            ("FOLD", FOLD),
            ("MOST_EXPERTS", MOST_EXPERTS),
            ("ROUNDS", PROBE_ROUNDS),
            ("ADD", ADD as usize),
            ("SOFT_CAP", SOFT_CAP as usize),
        ]);
        let enable = if features.f16 { "enable f16;" } else { "" };
        let (common, packed_dot) = (shader!("common"), features.packed_dot);
        format!("{enable}\nconst HAS_PACKED_DOT = {packed_dot};\n{shared}{common}{files}")
    }
}

/// All of a product kernel but its entry point.
fn product(ty: BlockType) -> String {
    match Format::of(ty).expect("a weight that is loaded has a format") {
        Format::Float(ty) => {
            let own = [
                ("FLOAT", ty as usize),
                ("F32", FloatType::F32 as usize),
                ("BF16", FloatType::BF16 as usize),
            ];
            constants(&own) + shader!("inputs_float", "weights_float", "product")
        }
        Format::Quantized(codes) => {
            let own = constants(&[
                ("BITS", codes.bits),
                ("ZERO", codes.ty.scheme().zero_point as usize),
                ("SCALES", codes.scales as usize),
                ("HALF", Scales::Half as usize),
                ("POWER", Scales::Power as usize),
                ("HALF_AND_OFFSET", Scales::HalfAndOffset as usize),
                ("FACTOR_AND_OFFSET", Scales::FactorAndOffset as usize),
                ("TWO_FACTORS", Scales::TwoFactors as usize),
            ]);
            let [a, b, c, d]: [u32; 4] = bytemuck::cast(codes.levels.unwrap_or_default());
            let levels = format!("const LEVELS = vec4u({a}, {b}, {c}, {d});\n");
            own + &levels + shader!("inputs_int8", "weights_int8", "product")
        }
    }
}

fn constants(all: &[(&str, usize)]) -> String {
    all.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
}
