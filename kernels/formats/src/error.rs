//! What can be wrong with a file or a key.

use std::{io, path::PathBuf};

/// Why a GGUF file or header cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    /// The bytes end early. A caller that fetches a header in pieces should fetch more.
    #[error(
        "the file is cut short: it has {have} bytes and needs at least {need}; download or copy it again"
    )]
    Truncated {
        /// The number of bytes that are there.
        have: u64,
        /// A lower bound on the number of bytes that are needed.
        need: u64,
    },
    /// The file is of another format.
    #[error("the file is not a GGUF file; give a .gguf file, a Hugging Face folder or a hub name")]
    NotGguf,
    /// The file is the stand-in that Git leaves when LFS is not installed.
    #[error("the file is a Git LFS pointer, not the model; run `git lfs pull` in its repository")]
    LfsPointer,
    /// The file is of a GGUF version other than 2 and 3.
    #[error(
        "the file is GGUF version {0}, and only 2 and 3 are supported; use another copy of the model"
    )]
    Version(u32),
    /// The file was written for big-endian machines.
    #[error("the file is big-endian GGUF; use the model's ordinary, little-endian file")]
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
    #[error("the GGUF header is damaged: {0}; download or convert the model again")]
    Malformed(String),
    /// The file is a part of a split model, but its name does not lead to the others.
    #[error(
        "the file is one of {count} parts; give them their published names, which end in -00001-of-{count:05}.gguf and so on"
    )]
    PartsNotFound {
        /// The number of parts, according to the header.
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
    /// The operating system reported an error.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Another of these errors occurred in the named file.
    #[error("cannot use {}: {error}", path.display())]
    InFile {
        /// The file's path.
        path: PathBuf,
        /// What is wrong with the file.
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
    /// The key holds a value of another type.
    #[error("the model's {key} should be {expected}, but is {found}")]
    Mistyped {
        /// The key's name.
        key: String,
        /// The type that was asked for, in words.
        expected: &'static str,
        /// The value that the key holds.
        found: String,
    },
}
