//! The supported families. Each is one file that composes `blocks` into a spec, and lists how its
//! Hugging Face checkpoints map to GGUF.

mod blocks;
mod keys;
pub mod rules;
pub(crate) mod settings;

use rules::Rule;
pub use settings::{ConfigError, Settings};

use crate::spec::{Reader, Spec, SpecError};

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

/// Every family.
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
    /// Its name in `config.json`.
    pub model_type: &'static str,
    /// The value of `general.architecture`, and the prefix of the family's keys.
    pub architecture: &'static str,
    /// Lists of the tensors that the converter carries over.
    pub tensors: &'static [&'static [Rule]],
    /// Other values of `model_type` that mean the same.
    aliases: &'static [&'static str],
    /// Carries `config.json` over to GGUF keys.
    settings: fn(&mut Settings) -> Result<(), ConfigError>,
    /// What transformers takes for settings that `config.json` leaves out, as members of an object.
    defaults: &'static str,
    pub(crate) spec: fn(&Reader<'_>) -> Result<Spec, SpecError>,
    /// A synthetic model's settings beyond its sizes, with values that make each of them matter.
    pub(crate) example: &'static str,
}

impl Family {
    /// The family of a GGUF architecture.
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
