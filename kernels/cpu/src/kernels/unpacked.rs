//! The one form that every quantized type unpacks to, for a batch of tokens to pass over.

use crate::simd::Simd;
use crate::weight::layout::QUADS;

/// One record of a panel, which is 32 columns. The last index of each field is the half of the
/// panel.
#[derive(Clone, Copy)]
pub struct Unpacked<S: Simd> {
    /// Each quad's codes less the zero point, as signed bytes. A lane is a row.
    pub codes: [[S::I; 2]; QUADS],
    /// Each group's scale, times its factor. Only the scheme's groups are written.
    pub scales: [[S::F; 2]; 2],
    /// Each group's offset, times its factor. They are only written if the scheme has an offset.
    pub offsets: [[S::F; 2]; 2],
}

impl<S: Simd> Unpacked<S> {
    #[inline(always)]
    pub fn zeroed(simd: S) -> Self {
        let terms = [[simd.splat(0.0); 2]; 2];
        Self { codes: [[simd.splat_int(0); 2]; QUADS], scales: terms, offsets: terms }
    }
}
