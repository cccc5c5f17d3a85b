//! The instruction sets that have kernels, by name.

use std::fmt;
use std::str::FromStr;

use crate::kernels::Kernels;
use crate::simd;

/// An instruction set that has kernels. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Portable Rust, which runs on any CPU.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2 with the 256-bit integer dot product.
    AvxVnni,
    /// AVX-512 F, BW, VL and VNNI.
    Avx512,
    /// NEON with the dot product.
    Neon,
    /// NEON with the dot product and the matrix product of bytes.
    I8mm,
}

/// Why an instruction set cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IsaError {
    /// No instruction set has this name.
    #[error("{0:?} is not an instruction set; use one of {names}", names = list(Isa::ALL.iter().copied()))]
    Unknown(String),
    /// This CPU lacks the instruction set.
    #[error("this CPU cannot run {0}; use one of {names}", names = list(Isa::available()))]
    Unavailable(Isa),
}

fn list(isas: impl IntoIterator<Item = Isa>) -> String {
    isas.into_iter().map(Isa::name).collect::<Vec<_>>().join(", ")
}

impl Isa {
    /// Every instruction set, slowest first.
    pub const ALL: &[Self] =
        &[Self::Scalar, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Neon, Self::I8mm];

    /// The name that is shown and parsed.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
            Self::I8mm => "i8mm",
        }
    }

    /// Whether this CPU has the instruction set.
    pub fn is_available(self) -> bool {
        self.kernels().is_some()
    }

    pub(crate) fn kernels(self) -> Option<Box<dyn Kernels>> {
        match self {
            Self::Scalar => Some(Box::new(simd::Portable)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(Box::new(simd::Avx2::<false>::detect()?)),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Some(Box::new(simd::Avx2::<true>::detect()?)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(Box::new(simd::Avx512::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(Box::new(simd::Neon::<false>::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Self::I8mm => Some(Box::new(simd::Neon::<true>::detect()?)),
            _ => None,
        }
    }

    /// Returns the instruction sets that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.iter().copied().filter(|isa| isa.is_available()).collect()
    }

    /// Returns the fastest instruction set that this CPU has.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::Scalar)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses a name in either case, whether or not this CPU has the instruction set.
impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        let found = Self::ALL.iter().find(|isa| isa.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| IsaError::Unknown(name.to_owned()))
    }
}
