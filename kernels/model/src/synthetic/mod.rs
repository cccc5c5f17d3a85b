//! Small seeded models of every family, for tests that need no download.
//!
//! Their text is noise, but every weight and setting affects it. Each has a byte-level vocabulary
//! and a ChatML template, and is a whole GGUF file.

mod noise;
mod random_source;
mod sizes;
mod vocabulary;

use std::collections::HashMap;
use std::path::Path;

use covey_formats::{BlockError, BlockType, FormatError, Header, TensorInfo, TensorSource, Writer};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
pub(crate) use random_source::RandomSource;
use serde_json::{Value, json};
pub use sizes::{llama_8b, smollm2_1_7b};
pub use vocabulary::{END_TOKEN, VOCABULARY_SIZE};

use crate::SpecError;
use crate::families::settings::object;
use crate::families::{ConfigError, FAMILIES, Family, Settings};
use crate::spec::Spec;

/// The recipe of a model. The same recipe always gives the same bytes.
#[derive(Clone, Debug)]
pub struct Synthetic {
    /// The family whose layers the model has.
    pub family: &'static Family,
    /// The type of every matrix, which may be any type that can be read.
    pub weights: BlockType,
    /// The seed of the random weights.
    pub seed: u64,
    /// The number of layers.
    pub layers: u32,
    /// The hidden size, which is rounded up to whole blocks of the weights' type.
    pub hidden_size: u32,
    /// The intermediate size of an MLP, which is rounded up in the same way.
    pub inner_size: u32,
    /// The number of query heads, which divide the hidden size among them.
    pub heads: u32,
    /// The number of KV heads, which must divide `heads`.
    pub kv_heads: u32,
    /// The trained context that the model claims.
    pub context: u32,
}

/// A model in memory.
pub struct SyntheticModel {
    header: Header,
    tensors: HashMap<String, Vec<u8>>,
}

/// Why a recipe gave no model.
#[derive(Debug, thiserror::Error)]
pub enum SyntheticError {
    /// The recipe's sizes do not fit together.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// The recipe's sizes are beyond what a checkpoint can state.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The recipe's weight type cannot be read.
    #[error(transparent)]
    Block(#[from] BlockError),
    /// The file could not be written.
    #[error(transparent)]
    Format(#[from] FormatError),
}

impl Synthetic {
    /// Returns the recipe of four layers of this family, in Q8_0.
    pub fn of(family: &'static Family) -> Self {
        Self {
            family,
            weights: BlockType::Q8_0,
            seed: 0,
            layers: 4,
            hidden_size: 64,
            inner_size: 96,
            heads: 4,
            kv_heads: 2,
            context: 2048,
        }
    }

    /// Returns one recipe for each family.
    pub fn every_family() -> impl Iterator<Item = Self> {
        FAMILIES.iter().map(Self::of)
    }

    /// Returns one recipe for each family that has routed experts.
    pub fn every_moe_family() -> impl Iterator<Item = Self> {
        Self::every_family().filter(|recipe| {
            let spec = recipe.header().ok().and_then(|header| Spec::from_header(&header).ok());
            spec.is_some_and(|spec| spec.expert_counts().any(|count| count > 0))
        })
    }

    /// Returns the recipe of a model without experts.
    pub fn dense() -> Self {
        Self::first(false)
    }

    /// Returns the recipe of a model with experts.
    pub fn moe() -> Self {
        Self::first(true)
    }

    fn first(with_experts: bool) -> Self {
        let suits = |recipe: &Self| recipe.family.synthetic.contains("experts") == with_experts;
        Self::every_family().find(suits).expect("the registry has families of both kinds")
    }

    /// Returns the `config.json` of a checkpoint with the same shapes.
    pub fn config(&self) -> Value {
        let block = self.weights.block_len() as u32;
        let hidden_size = self.hidden_size.next_multiple_of(block);
        let mut config = json!({
            "model_type": self.family.model_type,
            "vocab_size": VOCABULARY_SIZE,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.context,
            "hidden_size": hidden_size,
            "intermediate_size": self.inner_size.next_multiple_of(block),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": hidden_size / self.heads.max(1),
            "rms_norm_eps": 1e-5,
        });
        for (key, value) in object(self.family.synthetic) {
            config[key] = value;
        }
        config
    }

    /// Makes only the header, which costs little at any size.
    pub fn header(&self) -> Result<Header, SyntheticError> {
        let settings = Settings::read(self.config())?;
        let mut metadata = settings.metadata().clone();
        // The seed is here so that different models have different headers.
        metadata.insert("general.name", format!("synthetic-{}", self.seed));
        vocabulary::write(&mut metadata, VOCABULARY_SIZE);
        Ok(Header::new(metadata, settings.tensors(self.weights)?)?)
    }

    /// Makes the model in memory.
    pub fn build(&self) -> Result<SyntheticModel, SyntheticError> {
        let header = self.header()?;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        let mut tensors = HashMap::new();
        for tensor in &header.tensors {
            tensors.insert(tensor.name.clone(), fill(tensor, &mut rng)?);
        }
        Ok(SyntheticModel { header, tensors })
    }

    /// Makes the model as a GGUF file.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), SyntheticError> {
        let model = self.build()?;
        let mut writer = Writer::create(path, &model.header)?;
        for tensor in &model.header.tensors {
            writer.write(&model.tensors[&tensor.name])?;
        }
        Ok(writer.finish()?)
    }
}

/// The weight types of a [`random`] model.
#[derive(Clone, Copy, Debug)]
pub struct WeightTypes {
    /// The type of the matrices.
    pub matrices: BlockType,
    /// The type of the routed experts, where it is another and their rows are whole blocks of it.
    pub experts: Option<BlockType>,
}

impl From<BlockType> for WeightTypes {
    fn from(matrices: BlockType) -> Self {
        Self { matrices, experts: None }
    }
}

/// Makes a model with these settings and a repeating run of random weights, at any size and in
/// little memory. It is fit only for timing.
pub fn random(config: Value, weights: WeightTypes) -> Result<impl TensorSource, SyntheticError> {
    let settings = Settings::read(config)?;
    let mut metadata = settings.metadata().clone();
    vocabulary::write(&mut metadata, settings.size("vocab_size") as u32);
    let mut tensors = settings.tensors(weights.matrices)?;
    for tensor in tensors.iter_mut().filter(|tensor| tensor.name.ends_with("_exps.weight")) {
        let fitting = weights.experts.filter(|ty| ty.bytes_for(tensor.row_len()).is_some());
        tensor.ty = fitting.unwrap_or(tensor.ty);
    }
    Ok(RandomSource::with_header(Header::new(metadata, tensors)?))
}

/// Writes such a [`random`] model as a GGUF file.
pub fn write_random(
    config: Value,
    weights: WeightTypes,
    path: &Path,
) -> Result<(), SyntheticError> {
    let noise = random(config, weights)?;
    let header = noise.header();
    let mut writer = Writer::create(path, header)?;
    let mut piece = Vec::new();
    let mut at = 0;
    for tensor in &header.tensors {
        // Each tensor starts at another block of the run, so that routers differ.
        at += 1;
        piece.resize(tensor.row_bytes() as usize, 0);
        for row in 0..tensor.rows() {
            noise.read(
                tensor,
                at * tensor.ty.block_bytes() as u64 * 37 + row * tensor.row_bytes(),
                &mut piece,
            )?;
            if tensor.name.ends_with("ssm_a") {
                piece.as_chunks_mut().0.fill((-1f32).to_le_bytes());
            }
            writer.write(&piece)?;
        }
    }
    Ok(writer.finish()?)
}

/// Makes a tensor's random values. Vectors other than biases are gains and divisors, so they lie
/// near 1. A matrix somewhat magnifies its input, so that attention and logits have clear
/// favourites.
fn fill(tensor: &TensorInfo, rng: &mut Xoshiro256PlusPlus) -> Result<Vec<u8>, BlockError> {
    let count = tensor.elements() as usize;
    if tensor.dims.len() > 1 {
        return noise::blocks(tensor.ty, count, 1.5 / (tensor.row_len() as f32).sqrt(), rng);
    }
    if tensor.name.ends_with(".bias") {
        return noise::blocks(tensor.ty, count, 0.1, rng);
    }
    noise::near_one(tensor.ty, count, rng)
}

#[cfg(test)]
impl SyntheticModel {
    pub(crate) fn with_metadata(mut self, metadata: covey_formats::Metadata) -> Self {
        self.header.metadata = metadata;
        self
    }
}

impl TensorSource for SyntheticModel {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        let bytes = self.tensors.get(&tensor.name).map_or(&[][..], Vec::as_slice);
        let Some(piece) = bytes.get(offset as usize..).and_then(|rest| rest.get(..out.len()))
        else {
            let tensor = tensor.name.clone();
            let end = offset.saturating_add(out.len() as u64);
            return Err(FormatError::OutOfRange {
                tensor,
                start: offset,
                end,
                bytes: bytes.len() as u64,
            });
        };
        out.copy_from_slice(piece);
        Ok(())
    }
}
