//! How cached keys and values are stored.
//!
//! A layer that packs its KV has two pools. Tokens are appended to f16 pages, and a page that fills
//! is packed into the other pool. A token reads the first tile, its own and the one before that as
//! f16, and the rest packed. Its position alone decides this, so no chunking or cache hit changes
//! a bit.

use std::fmt;
use std::str::FromStr;

use crate::arithmetic::Side;
use crate::{Codec, PAGE_TOKENS};

/// A token reads the tiles of this many tokens, itself included, as f16.
pub const EXACT_TOKENS: usize = PAGE_TOKENS + 1;

/// The first position that reads a tile packed.
#[inline]
pub fn packed_from(tile: usize) -> usize {
    if tile == 0 { usize::MAX } else { (tile + 1) * PAGE_TOKENS + EXACT_TOKENS - 1 }
}

/// What `--kv-type` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvType {
    /// Keys and values are rounded to half precision.
    F16,
    /// Keys and values are kept exactly.
    F32,
    /// Pages that fill are packed, with one codec for the keys and then one for the values.
    Packed([Codec; 2]),
}

/// Text that names no [`KvType`].
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a KV type; give f32, or one of f16, q8_0, q4_0, kvarn2 to kvarn6 and kvarn8, or \
     two of those as KEYS/VALUES"
)]
pub struct UnknownKvType(String);

impl FromStr for KvType {
    type Err = UnknownKvType;

    fn from_str(text: &str) -> Result<Self, UnknownKvType> {
        let all = [Codec::F16, Codec::Q8_0, Codec::Q4_0].into_iter();
        let all = all.chain([2, 3, 4, 5, 6, 8].map(Codec::Kvarn));
        let name = text.to_ascii_lowercase();
        let names: [&str; 2] = name.split_once('/').unwrap_or((&name, &name)).into();
        match names.map(|name| all.clone().find(|codec| codec.to_string() == name)) {
            _ if names == ["f32"; 2] => Ok(Self::F32),
            [Some(Codec::F16), Some(Codec::F16)] => Ok(Self::F16),
            [Some(keys), Some(values)] => Ok(Self::Packed([keys, values])),
            _ => Err(UnknownKvType(text.to_owned())),
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F16 => f.write_str("f16"),
            Self::F32 => f.write_str("f32"),
            Self::Packed([keys, values]) if keys == values => keys.fmt(f),
            Self::Packed([keys, values]) => write!(f, "{keys}/{values}"),
        }
    }
}

impl KvType {
    /// The type of whatever is not packed.
    pub fn float(self) -> KvFloat {
        if self == Self::F32 { KvFloat::F32 } else { KvFloat::F16 }
    }
}

/// The type of keys and values that are not packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvFloat {
    /// Each element is rounded to the nearest half-precision value.
    F16,
    /// Each element is kept exactly.
    F32,
}

impl KvFloat {
    /// The bytes of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// What one layer caches for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// The element type.
    pub ty: KvFloat,
    /// The number of KV heads.
    pub heads: usize,
    /// The number of elements in a head of keys or queries.
    pub key_size: usize,
    /// The number of elements in a head of values.
    pub value_size: usize,
    /// Whether a head's values are the start of its keys, as in MLA, and so are not stored again.
    pub values_in_keys: bool,
}

impl KvShape {
    /// The elements stored for a head of one token.
    pub fn head_elements(&self) -> usize {
        self.key_size + if self.values_in_keys { 0 } else { self.value_size }
    }

    /// The bytes of one page of one layer.
    pub fn page_bytes(&self) -> u64 {
        (self.head_elements() as u64)
            .saturating_mul(self.heads as u64)
            .saturating_mul((PAGE_TOKENS * self.ty.bytes()) as u64)
    }
}

/// One layer's packed pages. A page is the same bytes on every backend: each head's keys, and then
/// its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedShape {
    /// The number of KV heads.
    pub heads: usize,
    /// How a head's keys are packed.
    pub keys: Side,
    /// How a head's values are packed.
    pub values: Side,
}

impl PackedShape {
    /// The packed shape of a layer with these exact pages, under codecs for keys and values.
    ///
    /// # Errors
    ///
    /// Fails, with the reason, if such a layer cannot be packed.
    pub fn new(exact: KvShape, [keys, values]: [Codec; 2]) -> Result<Self, &'static str> {
        if exact.values_in_keys {
            return Err("latent attention is compressed already");
        }
        let sides = Side::keys(keys, exact.key_size).zip(Side::values(values, exact.value_size));
        let (keys, values) = sides.ok_or("the head size is not a multiple of 32")?;
        Ok(Self { heads: exact.heads, keys, values })
    }

    /// The bytes of one head in a page.
    pub fn head_bytes(&self) -> usize {
        self.keys.bytes() + self.values.bytes()
    }

    /// The bytes of one page of one layer.
    pub fn page_bytes(&self) -> u64 {
        (self.head_bytes() as u64).saturating_mul(self.heads as u64)
    }
}

/// A layer's packed pages, and which of them each span of a step has.
#[derive(Debug)]
pub struct Packed<'a, P> {
    /// The layer's pool of packed pages.
    pub pages: P,
    /// The step's spans again, with pages of that pool.
    pub batch: &'a crate::Batch,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_reads_back_from_its_name_and_an_impossible_one_is_refused() {
        for name in ["f16", "f32", "q8_0", "kvarn2", "kvarn5/kvarn4", "q8_0/f16"] {
            assert_eq!(name.to_uppercase().parse::<KvType>().unwrap().to_string(), name);
        }
        for name in ["", "kvarn7", "kvarn", "f32/q8_0", "q8_0/", "q8_0/q8_0/q8_0"] {
            assert!(name.parse::<KvType>().is_err(), "{name}");
        }
    }
}
