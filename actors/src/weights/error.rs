//! Why a source did not give a model.

use std::{io, path::PathBuf};

use covey_convert::ConvertError;
use covey_formats::FormatError;
use covey_proto::{Failure, FailureKind, peer::ModelSource};

/// Why a source did not give a model. It becomes a [`Failure`] of the matching kind.
#[derive(Debug, thiserror::Error)]
pub enum WeightsError {
    /// The source cannot mean a model, wherever it is looked for.
    #[error("{0}")]
    Invalid(String),
    /// There is nothing at the path, or no such repository or file on the hub.
    #[error("{0}")]
    NotFound(String),
    /// The hub did not answer, or answered badly. Another try may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// A file was written to while it was being read.
    #[error("{} has changed while it was being read; try again when it is whole", .0.display())]
    Changing(PathBuf),
    /// A GGUF file is damaged.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// A checkpoint is damaged or unsupported.
    #[error(transparent)]
    Convert(#[from] ConvertError),
    /// The operating system refused a file or a folder.
    #[error("cannot use {}: {error}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        error: io::Error,
    },
    /// The thread that did the work ended without an answer.
    #[error("reading the model stopped unexpectedly; see this node's log")]
    Stopped,
}

impl WeightsError {
    /// Returns a function for `map_err` that attaches this path to an I/O error.
    pub(super) fn at(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io { path: path.into(), error }
    }
}

/// The failure of a node whose copy of a source is not the one that was loaded.
pub(super) fn source_changed(source: &ModelSource) -> Failure {
    let message = format!("{source} has changed since it was loaded; load it again");
    Failure::new(FailureKind::Unavailable, message)
}

impl From<WeightsError> for Failure {
    fn from(error: WeightsError) -> Self {
        use WeightsError::*;
        let kind = match error {
            Invalid(_) | Format(_) | Convert(_) => FailureKind::Invalid,
            NotFound(_) => FailureKind::NotFound,
            Unavailable(_) | Changing(_) | Io { .. } => FailureKind::Unavailable,
            Stopped => FailureKind::Internal,
        };
        Failure::new(kind, error)
    }
}
