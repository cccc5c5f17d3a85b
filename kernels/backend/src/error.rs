//! Why a weight or a cache could not be made.

use covey_formats::BlockType;

/// The error with which a [`RowReader`](crate::RowReader) fails.
pub type ReadError = Box<dyn std::error::Error + Send + Sync>;

/// Why a weight or a cache could not be made.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    /// The backend has no kernel that multiplies by weights of this type.
    #[error("there is no kernel for {0} weights; use another quantization, such as Q8_0 or Q4_K_M")]
    UnsupportedType(BlockType),
    /// The matrix is empty or too large to address, or its rows are not whole blocks.
    #[error("a {ty} weight cannot have {rows} rows of {columns} values; the model file is damaged")]
    ImpossibleShape {
        /// The weight's type.
        ty: BlockType,
        /// The number of rows, one for each output feature.
        rows: usize,
        /// The number of columns, one for each input feature.
        columns: usize,
    },
    /// The system refused an allocation.
    #[error("the system refused {bytes} bytes of memory; use a smaller model or fewer KV tokens")]
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
    /// The weight's rows could not be read.
    #[error(transparent)]
    Read(ReadError),
}
