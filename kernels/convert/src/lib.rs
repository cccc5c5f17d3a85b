//! Converts Hugging Face checkpoints to GGUF.
//!
//! [`Conversion::plan`] reads only a checkpoint's small files ([`small_files`]) and gives the GGUF
//! header, so a model can be planned before its weights are fetched. [`Conversion::write`] then
//! reads the shards that [`shard_names`] lists, a few rows at a time.
//!
//! - `conversion`: the header, and the writing of the file.
//! - `json`: settings files, as Python reads them.
//! - `shards`: finding and reading tensors in safetensors files.
//! - `values`: a stored tensor's values as f32, FP8 included.
//! - `tensor`: one GGUF tensor from its rule and its sources.
//! - `vocabulary`: tokenizer files to metadata.
//! - `error`: why a checkpoint cannot be converted.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use std::path::Path;
//!
//! use covey_convert::Conversion;
//! use covey_formats::BlockType;
//!
//! let conversion = Conversion::plan(Path::new("SmolLM2-135M-Instruct"), BlockType::Q8_0)?;
//! println!("the file will take {} bytes", conversion.header().file_bytes());
//! conversion.write(Path::new("smollm2-q8_0.gguf"), |done, total| {
//!     println!("{done} of {total} bytes");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), covey_convert::ConvertError>(())
//! ```

#![forbid(unsafe_code)]

mod conversion;
mod error;
mod json;
mod shards;
mod tensor;
mod values;
mod vocabulary;

pub use conversion::{CONVERTER_VERSION, Conversion, check_config, small_files};
pub use error::{ConvertError, VocabularyError};
pub use shards::{SINGLE_SHARD, shard_names, table_end};
pub use vocabulary::{VOCABULARY_FILES, read_vocabulary, write_vocabulary};
