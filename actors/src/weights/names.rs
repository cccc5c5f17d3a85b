//! The rules for names: of weight types, GGUF files, hub repositories, commits and hashes.

use std::path::Path;

use covey_formats::BlockType;

use super::WeightsError;

/// What a checkpoint can be converted to. The first is the default.
const CONVERSIONS: [BlockType; 4] =
    [BlockType::Q8_0, BlockType::Q4_0, BlockType::F16, BlockType::BF16];

/// The type that `quant` asks a checkpoint to be converted to.
pub fn conversion_type(quant: &str) -> Result<BlockType, WeightsError> {
    let named = |ty: &BlockType| quant.is_empty() || ty.name().eq_ignore_ascii_case(quant);
    CONVERSIONS.into_iter().find(named).ok_or_else(|| {
        WeightsError::Invalid(format!(
            "a checkpoint cannot be converted to {quant}; choose f16, bf16, q8_0 or q4_0, or use a \
             GGUF file of that type"
        ))
    })
}

/// Whether a file is named as GGUF files are.
pub fn is_gguf(name: impl AsRef<Path>) -> bool {
    name.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

pub(super) fn is_repo_name(repo: &str) -> bool {
    repo.split_once('/').is_some_and(|(owner, name)| is_hub_word(owner) && is_hub_word(name))
}

/// Whether text can name a commit, a branch or a tag.
pub(super) fn is_revision(text: &str) -> bool {
    is_hub_word(text)
}

/// The hub's own rule for names, which also makes one safe in a URL and as a folder's name.
fn is_hub_word(word: &str) -> bool {
    (1..=96).contains(&word.len())
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !word.starts_with(['.', '-'])
        && !word.contains("..")
        && !word.contains("--")
}

pub(super) fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

pub(super) fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
