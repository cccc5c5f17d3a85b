//! The quantizers of the KV cache.

use std::fmt;

/// How the keys, or the values, of a packed page are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// They stay in f16.
    F16,
    /// Each has eight bits, and each 32 elements of a token share a scale.
    Q8_0,
    /// Each has four bits, and each 32 elements of a token share a scale.
    Q4_0,
    /// KVarN gives each this many bits, after a Hadamard transform, in a tile whose rows and
    /// columns are scaled to equal variance.
    Kvarn(u8),
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F16 => f.write_str("f16"),
            Self::Q8_0 => f.write_str("q8_0"),
            Self::Q4_0 => f.write_str("q4_0"),
            Self::Kvarn(bits) => write!(f, "kvarn{bits}"),
        }
    }
}
