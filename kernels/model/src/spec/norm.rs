//! The normalisation of rows and heads.

use covey_formats::TensorInfo;

/// How rows, or the heads in them, are normalised.
#[derive(Clone, Debug)]
pub enum Norm {
    /// RMSNorm, which divides by the root mean square.
    Rms {
        /// The number of values that are normalised together: a whole row, or one head.
        size: usize,
        /// The learned weight, with one factor for each of those values.
        gain: Option<TensorInfo>,
        /// An amount to add to each gain, for files that store the gains with it subtracted.
        offset: f32,
        /// A further factor on every value.
        factor: f32,
        /// The amount that is added to the mean square.
        epsilon: f32,
    },
}

impl Norm {
    /// The size of the norm's parameters, once they are loaded.
    pub fn resident_bytes(&self) -> u64 {
        match self {
            Self::Rms { size, .. } => (size * size_of::<f32>()) as u64,
        }
    }
}
