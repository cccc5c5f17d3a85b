//! Why a weight or a cache could not be made.

use covey_formats::BlockType;

/// Whatever stopped a [`RowReader`](crate::RowReader).
pub type ReadError = Box<dyn std::error::Error + Send + Sync>;

/// Why a weight or a cache could not be made.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    /// No kernel multiplies by this type.
    #[error("there is no kernel for {0} weights; use another quantization, such as Q8_0 or Q4_K_M")]
    UnsupportedType(BlockType),
    /// The matrix is empty or too large to address, or its rows are not whole blocks.
    #[error("a {ty} weight cannot have {rows} rows of {columns} values; the model file is damaged")]
    ImpossibleShape {
        /// The weight's type.
        ty: BlockType,
        /// Its outputs.
        rows: usize,
        /// Its inputs.
        columns: usize,
    },
    /// The system gave no memory.
    #[error("the system refused {bytes} bytes of memory; use a smaller model or fewer KV tokens")]
    OutOfMemory {
        /// The size asked for.
        bytes: u64,
    },
    /// The weight's rows could not be read.
    #[error(transparent)]
    Read(ReadError),
}
