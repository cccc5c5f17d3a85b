//! What a model is made of, as plain data: an embedding, a list of layers and a head.
//!
//! A spec comes from a header alone, and every tensor that it names has been found with the right
//! shape. It says where weights are and holds none.

mod error;
mod layer;
mod reader;
mod rope;

use covey_backend::WeightShape;
use covey_formats::{Header, TensorInfo};
pub use error::SpecError;
pub use layer::{
    Experts, FeedForward, GroupedQuery, Layer, Mixer, Network, Norm, Residual, State, Usage,
};
pub(crate) use reader::{Invention, LayerReader, Reader};
pub use rope::{RopeScaling, RopeSpec};

use crate::families::Family;

/// A whole model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The file's `general.architecture`.
    pub architecture: &'static str,
    /// The longest sequence that the model was trained on.
    pub trained_context: u32,
    /// Tokens to activations.
    pub embedding: Embedding,
    /// At least one.
    pub layers: Vec<Layer>,
    /// Activations to logits.
    pub head: Head,
}

/// A table with one row a token.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// Its rows are read from the source as they are needed.
    pub table: Matrix,
    /// Multiplies each row.
    pub scale: f32,
}

/// What follows the last layer.
#[derive(Clone, Debug)]
pub struct Head {
    /// Applied first.
    pub norm: Norm,
    /// One row a token. In a tied model this is the embedding's table.
    pub output: Matrix,
    /// Divides the logits.
    pub divisor: f32,
}

/// Consecutive rows of a tensor: all of it, or one expert of a stack.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The tensor that has the rows.
    pub tensor: TensorInfo,
    /// Counted over all of the tensor's outer dimensions.
    pub first_row: usize,
    /// The type and size of the part.
    pub shape: WeightShape,
}

impl Matrix {
    /// Its size in the file.
    pub fn file_bytes(&self) -> u64 {
        self.shape.rows as u64 * self.shape.row_bytes() as u64
    }

    /// Where a row starts, in bytes from the start of the tensor.
    pub fn row_offset(&self, row: usize) -> u64 {
        (self.first_row + row) as u64 * self.shape.row_bytes() as u64
    }
}

impl Spec {
    /// Reads a header, and refuses by name whatever the executor could not run as its makers meant.
    pub fn from_header(header: &Header) -> Result<Self, SpecError> {
        if let Some(kind) = header.metadata.optional::<&str>("general.type")?
            && kind != "model"
        {
            return Err(SpecError::NotAModel(kind.to_owned()));
        }
        let family = Family::named(header.metadata.required("general.architecture")?)?;
        let reader = Reader::new(family, header);
        let spec = (family.spec)(&reader)?;
        reader.refuse_unused()?;
        Ok(spec)
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.embedding.table.shape.columns
    }

    /// The number of tokens, and of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        self.embedding.table.shape.rows
    }

    /// Whether a stage may begin at this layer: it may unless the layer needs an earlier one's state.
    pub fn may_cut_before(&self, layer: usize) -> bool {
        self.layers.get(layer).is_some_and(|layer| match layer.mixer {
            Mixer::GroupedQuery(_) => true,
        })
    }

    /// The f32 values of one token that cross a cut.
    pub fn cut_width(&self) -> usize {
        self.hidden_size()
    }
}
