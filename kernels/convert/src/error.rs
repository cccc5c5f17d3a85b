//! Why a checkpoint cannot be converted.

use std::io;
use std::path::PathBuf;

use covey_formats::{BlockError, FormatError};
use covey_model::SpecError;
use covey_model::families::ConfigError;

/// Why a checkpoint cannot be converted.
#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    /// The folder has no `config.json`.
    #[error("{0} has no config.json; give a Hugging Face model's folder or a .gguf file")]
    NotACheckpoint(PathBuf),
    /// The folder holds a LoRA adapter, and not a model.
    #[error("{0} is a LoRA adapter, not a model; merge it into its base model first")]
    Adapter(PathBuf),
    /// A file of the checkpoint is absent.
    #[error("{0} is missing; download the whole checkpoint, in safetensors format")]
    Missing(PathBuf),
    /// A file exists and cannot be read.
    #[error("cannot read {path}: {source}")]
    Read {
        /// The file's path.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// A file's contents are not what its name says.
    #[error("{path} is damaged: {problem}; download it again")]
    Damaged {
        /// The file's path.
        path: PathBuf,
        /// What is wrong with the file.
        problem: String,
    },
    /// A config file, which people often edit by hand, is not valid JSON.
    #[error("{path} is not valid JSON: {source}; correct it, or download it again")]
    Json {
        /// The file's path.
        path: PathBuf,
        /// What is wrong, and where.
        source: serde_json::Error,
    },
    /// The settings are those of no supported family.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The settings describe a model that cannot be run.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// The tokenizer is damaged or unsupported.
    #[error(transparent)]
    Vocabulary(#[from] VocabularyError),
    /// A tensor is absent, unknown, or not as the settings imply.
    #[error("the checkpoint's tensor {name} {problem}")]
    Tensor {
        /// The tensor's name in the checkpoint.
        name: String,
        /// What is wrong, and what to do.
        problem: String,
    },
    /// The type asked for cannot be written.
    #[error(transparent)]
    Block(#[from] BlockError),
    /// The GGUF file could not be written.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The progress callback asked to stop.
    #[error("the conversion was cancelled")]
    Abandoned,
}

impl ConvertError {
    pub(crate) fn reading(path: impl Into<PathBuf>, source: io::Error) -> Self {
        match source.kind() {
            io::ErrorKind::NotFound => Self::Missing(path.into()),
            _ => Self::Read { path: path.into(), source },
        }
    }

    pub(crate) fn damaged(path: impl Into<PathBuf>, problem: impl ToString) -> Self {
        Self::Damaged { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn absent(name: &str) -> Self {
        let problem = "is missing, though config.json implies it; this layout of weights is not \
                       supported, so use another model";
        Self::tensor(name, problem)
    }

    pub(crate) fn tensor(name: &str, problem: impl ToString) -> Self {
        Self::Tensor { name: name.to_owned(), problem: problem.to_string() }
    }
}

/// Why a checkpoint's tokenizer cannot be converted.
#[derive(Debug, thiserror::Error)]
pub enum VocabularyError {
    /// No file holds a vocabulary.
    #[error(
        "{0} has no tokenizer.json, tokenizer.model or tiktoken.model; copy the model's tokenizer \
         files there"
    )]
    Missing(PathBuf),
    /// A file exists and cannot be read.
    #[error("cannot read {path}: {source}")]
    Read {
        /// The file's path.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// A file is not what its name says, or contradicts the model.
    #[error("{file} is damaged: {problem}; download it again")]
    Damaged {
        /// The file's name.
        file: &'static str,
        /// What is wrong with the file.
        problem: String,
    },
    /// A config file, which people often edit by hand, is not valid JSON.
    #[error("{file} is not valid JSON: {source}; correct it, or download it again")]
    Json {
        /// The file's name.
        file: &'static str,
        /// What is wrong, and where.
        source: serde_json::Error,
    },
    /// The tokenizer has a step that cannot be reproduced. Guessing would spoil every answer.
    #[error("the tokenizer's {0} is not supported; use a model of a supported family")]
    Unsupported(String),
}
