//! What can be wrong with a file, a key or a run of blocks.

use std::{io, path::PathBuf};

use crate::BlockType;

/// Why a GGUF file or header cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    /// The bytes end early. A caller that fetches a header in pieces should fetch more.
    #[error(
        "it is cut short: it has {have} bytes and needs at least {need}; download or copy it again"
    )]
    Truncated {
        /// The bytes that there are.
        have: u64,
        /// A lower bound on the bytes that there must be.
        need: u64,
    },
    /// The file is of another format.
    #[error("it is not a GGUF file; give a .gguf file, a Hugging Face folder or a hub name")]
    Foreign,
    /// The file is the stand-in that Git leaves when LFS is not installed.
    #[error("it is a Git LFS pointer, not the model; run `git lfs pull` in its repository")]
    LfsPointer,
    /// The file is of a GGUF version other than 2 and 3.
    #[error(
        "it is GGUF version {0}, and only 2 and 3 are supported; use another copy of the model"
    )]
    Version(u32),
    /// The file was written for big-endian machines.
    #[error("it is a big-endian GGUF file; use the model's ordinary, little-endian file")]
    BigEndian,
    /// A tensor's type is not one of ggml's.
    #[error(
        "tensor {tensor} has the unknown type {id}; use a file that llama.cpp's own quantizer made"
    )]
    UnknownType {
        /// The tensor's name.
        tensor: String,
        /// The type's number.
        id: u32,
    },
    /// The header breaks a rule of the format.
    #[error("its GGUF header is damaged: {0}; download or convert the model again")]
    Malformed(String),
    /// The file is a part of a split model, but its name does not lead to the others.
    #[error(
        "it is one of {count} parts; give them their published names, which end in -00001-of-{count:05}.gguf and so on"
    )]
    PartsNotFound {
        /// How many its header says there are.
        count: usize,
    },
    /// A part of a split model is absent.
    #[error("this part of the model is missing; download it into the same folder as the others")]
    MissingPart,
    /// A read or a write does not fit the tensor that it is for.
    #[error("bytes {start} to {end} do not fit tensor {tensor}, which has {bytes}")]
    OutOfRange {
        /// The tensor's name.
        tensor: String,
        /// The first byte asked for.
        start: u64,
        /// The end of the bytes asked for.
        end: u64,
        /// The tensor's size.
        bytes: u64,
    },
    /// A writer was finished before its last tensor.
    #[error("tensor {0} was not written in full")]
    Unfinished(String),
    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Any of the above, in a named file.
    #[error("cannot use {}: {error}", path.display())]
    InFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        error: Box<FormatError>,
    },
}

impl FormatError {
    /// Names the file that the error is about.
    pub fn in_file(self, path: impl Into<PathBuf>) -> Self {
        Self::InFile { path: path.into(), error: Box::new(self) }
    }
}

/// Why a key did not give the value that was asked of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetadataError {
    /// The key is absent.
    #[error("the model's metadata has no {0}")]
    Missing(String),
    /// The key holds something else.
    #[error("the model's {key} should be {expected}, but is {found}")]
    Mistyped {
        /// The key.
        key: String,
        /// What was asked for.
        expected: &'static str,
        /// What is there.
        found: String,
    },
}

/// Why values and blocks could not be turned into each other.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockError {
    /// The name is not one of ggml's types.
    #[error("{0:?} is not a tensor type; common ones are f16, bf16, q8_0 and q4_0")]
    UnknownName(String),
    /// There is no dequantizer for the type.
    #[error("{0} weights are not supported; use a Q8_0, Q6_K, Q5_K_M, Q4_K_M or Q4_0 file")]
    CannotRead(BlockType),
    /// There is no quantizer for the type.
    #[error("cannot quantize to {0}; choose f16, bf16, q8_0 or q4_0")]
    CannotWrite(BlockType),
    /// The values are not a whole number of blocks.
    #[error("{values} values are not a whole number of {ty} blocks")]
    PartialBlock {
        /// The type.
        ty: BlockType,
        /// How many values there are.
        values: usize,
    },
    /// The bytes and the values are of different numbers of blocks.
    #[error("{bytes} bytes of {ty} do not hold {values} values")]
    Length {
        /// The type.
        ty: BlockType,
        /// How many bytes there are.
        bytes: usize,
        /// How many values were asked for.
        values: usize,
    },
    /// A value has no place in an integer block.
    #[error("a weight is infinite, not a number or too large for {0}; the checkpoint is damaged")]
    NotFinite(BlockType),
}
