//! GGUF files, block types and quantizers.
//!
//! - `block`: every ggml tensor type, with its block's length and size.
//! - `dequantize`, `quantize`: blocks to `f32` and back.
//! - [`unpack`]: quantized blocks to integer codes and scales, exactly.
//! - `value`, `metadata`: a header's keys and their typed values.
//! - `header`: the metadata and the tensor table, and the rules that a valid one keeps.
//! - `decode`, `encode`: a header from and to bytes.
//! - `file`: reading tensors from a file.
//! - `platform`: the ways of reading a file that differ among systems.
//! - `split`: models in several files.
//! - `ollama`: the headers of Ollama's own files, translated to llama.cpp's conventions.
//! - `writer`: writing a file, a tensor at a time.
//! - `vocabulary`: the keys, token types and pre-tokenizers that describe a tokenizer.
//! - `error`: what can be wrong with any of these.

#![forbid(unsafe_code)]

mod block;
mod decode;
mod dequantize;
mod encode;
mod error;
mod file;
mod header;
mod metadata;
mod ollama;
mod platform;
mod quantize;
mod split;
pub mod unpack;
mod value;
pub mod vocabulary;
mod writer;

pub use block::BlockType;
pub use dequantize::dequantize;
pub use error::{BlockError, FormatError, MetadataError};
pub use file::{GgufFile, TensorSource};
pub use header::{Header, MAX_HEADER_BYTES, TensorInfo};
pub use metadata::{FromValue, Metadata};
pub use ollama::MTP_GAIN_OFFSET;
pub use platform::{Advice, advise, read_at};
pub use quantize::quantize;
pub use split::PartName;
pub use value::{Array, Strings, Value};
pub use writer::Writer;
