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
//! - `error`: what can be wrong with a file or a key.
//!
//! This writes a file with one quantized tensor, and reads it back:
//!
//! ```
//! use covey_formats::{BlockType, GgufFile, Header, Metadata, TensorInfo, TensorSource, Writer};
//! use covey_formats::{dequantize, quantize};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("model.gguf");
//!
//! let mut metadata = Metadata::new();
//! metadata.insert("general.architecture", "llama");
//! let header = Header::new(metadata, vec![TensorInfo::new("row", BlockType::Q8_0, [32])])?;
//! let mut blocks = Vec::new();
//! quantize(BlockType::Q8_0, &[127.0; 32], &mut blocks)?;
//! let mut writer = Writer::create(&path, &header)?;
//! writer.write(&blocks)?;
//! writer.finish()?;
//!
//! let file = GgufFile::open(&path)?;
//! let tensor = file.header().tensor("row").ok_or("the tensor is missing")?;
//! let mut values = [0.0; 32];
//! file.read(tensor, 0, &mut blocks)?;
//! dequantize(tensor.ty, &blocks, &mut values)?;
//! assert_eq!(values, [127.0; 32]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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

pub use block::{BlockError, BlockType};
pub use dequantize::dequantize;
pub use error::{FormatError, MetadataError};
pub use file::{GgufFile, TensorSource};
pub use header::{Header, MAX_HEADER_BYTES, TensorInfo};
pub use metadata::{FromValue, Metadata};
pub use ollama::MTP_GAIN_OFFSET;
pub use platform::{Advice, advise, read_at};
pub use quantize::quantize;
pub use split::PartName;
pub use value::{Array, Strings, Value};
pub use writer::Writer;
