//! Why a header is not that of a model that can be run.

use covey_formats::{BlockError, MetadataError};

/// Why a header is not that of a model that can be run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SpecError {
    /// The file is an adapter, a projector or the like.
    #[error("the file is of type {0:?}, not a model; use the model's main GGUF file")]
    NotAModel(String),
    /// No family has this name.
    #[error("the architecture {name:?} is not supported; use a model of one of: {supported}")]
    UnknownArchitecture {
        /// The architecture that the file names.
        name: String,
        /// The supported architectures, as a list for a message.
        supported: String,
    },
    /// A key enables a feature that Covey does not support in this family.
    #[error("the model uses {feature} ({key}), which is not supported; use another model")]
    Unsupported {
        /// The key that enables the feature.
        key: String,
        /// The feature, in words.
        feature: String,
    },
    /// A key is absent or of the wrong type.
    #[error("{0}; download or convert the model again")]
    Metadata(#[from] MetadataError),
    /// A key has a value that no model could have.
    #[error("the model's {key} is {value}, but must be {allowed}; download or convert it again")]
    Impossible {
        /// The key's name.
        key: String,
        /// The key's value.
        value: String,
        /// What is allowed, in words.
        allowed: String,
    },
    /// A tensor that the family needs is absent.
    #[error("the model has no tensor {0}; use a complete, recent file of a supported family")]
    MissingTensor(String),
    /// The family has no use for a tensor. Ignoring the tensor could silently give wrong answers.
    #[error(
        "the model has a tensor {name}, which is not supported in the {architecture} \
         architecture; use another model"
    )]
    UnknownTensor {
        /// The tensor's name.
        name: String,
        /// The file's architecture.
        architecture: &'static str,
    },
    /// A tensor disagrees with the metadata.
    #[error(
        "tensor {name} has the shape {found:?}, but the model's metadata implies {expected:?}; \
         download or convert it again"
    )]
    WrongShape {
        /// The tensor's name.
        name: String,
        /// The tensor's dimensions.
        found: Vec<u64>,
        /// The dimensions that the metadata implies.
        expected: Vec<u64>,
    },
    /// A tensor's type cannot be read.
    #[error("tensor {name}: {error}")]
    WeightType {
        /// The tensor's name.
        name: String,
        /// What is wrong with the tensor's type.
        error: BlockError,
    },
}
