//! The supported model families. Each is one file that composes the shared `blocks` into a spec,
//! and says how its Hugging Face checkpoints map to GGUF.
//!
//! - `reader`: a GGUF header as a family reads it.
//! - `blocks`: attention, MLPs, experts and RoPE, as most GGUF files describe them.
//! - `settings`, `keys`: from `config.json` to GGUF metadata.
//! - [`rules`]: from a checkpoint's tensors to GGUF tensors.

mod blocks;
mod keys;
mod reader;
pub mod rules;
pub(crate) mod settings;

use covey_formats::Header;
use reader::Reader;
use rules::Rule;
pub use settings::{ConfigError, Settings};

use crate::spec::{Spec, SpecError};

mod deepseek;
mod gemma;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite_moe;
mod llama;
mod minimax_m2;
mod olmoe;
mod phi3;
mod qwen;
mod qwen3_5;

/// The registry of every supported family.
pub const FAMILIES: &[Family] = &[
    llama::LLAMA,
    granite_moe::FAMILY,
    llama::MISTRAL,
    llama::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_5::DENSE_FAMILY,
    qwen3_5::MOE_FAMILY,
    olmoe::FAMILY,
    phi3::FAMILY,
    gpt_oss::FAMILY,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    deepseek::FAMILY,
    deepseek::GLM_LITE,
    glm4_moe::FAMILY,
    minimax_m2::FAMILY,
];

/// Models that share a Hugging Face `model_type`. Several families may share a GGUF architecture,
/// and they then share its spec.
#[derive(Debug)]
pub struct Family {
    /// The family's `model_type` in `config.json`.
    pub model_type: &'static str,
    /// The value of `general.architecture`, and the prefix of the family's keys.
    pub architecture: &'static str,
    /// The rules by which the converter finds each GGUF tensor in a checkpoint.
    pub tensors: &'static [&'static [Rule]],
    /// Other values of `model_type` that mean this family.
    aliases: &'static [&'static str],
    /// Translates `config.json` into GGUF keys.
    settings: fn(&mut Settings) -> Result<(), ConfigError>,
    /// transformers' defaults for settings that `config.json` leaves out, as the members of a JSON
    /// object.
    defaults: &'static str,
    /// Builds the spec from a GGUF header.
    spec: fn(&Reader<'_>) -> Result<Spec, SpecError>,
    /// The settings of the family's synthetic model beyond its sizes, as the members of a JSON
    /// object. Their values make each feature affect the output.
    pub(crate) synthetic: &'static str,
}

impl Family {
    /// Finds the family of a GGUF architecture.
    pub fn named(architecture: &str) -> Result<&'static Self, SpecError> {
        FAMILIES.iter().find(|family| family.architecture == architecture).ok_or_else(|| {
            let mut supported: Vec<_> = FAMILIES.iter().map(|family| family.architecture).collect();
            supported.sort_unstable();
            supported.dedup();
            let name = architecture.to_owned();
            SpecError::UnknownArchitecture { name, supported: supported.join(", ") }
        })
    }
}

impl Spec {
    /// Builds the spec from a header. Anything that the executor could not run as the model's
    /// makers meant is refused by name.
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
}

/// Splits a name of the form `{prefix}N.part` into `N` and `part`.
fn split_layer<'a>(name: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let (layer, part) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((layer.parse().ok()?, part))
}
