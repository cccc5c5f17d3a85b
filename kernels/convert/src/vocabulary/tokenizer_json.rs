//! Converts `tokenizer.json`, whose pipeline of steps must equal one that a GGUF file can name.

use std::collections::HashMap;

use covey_formats::vocabulary::{GPT2_SPLIT, PRE_TOKENIZERS, PreTokenizer, TokenType, keys};
use covey_formats::{Metadata, Strings};
use serde::Deserialize;
use serde_json::Value;

use super::{AddedToken, Table, Token, VocabularyError, damaged};

pub(super) const FILE: &str = "tokenizer.json";

#[derive(Deserialize)]
pub(super) struct Pipeline {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    r#type: Option<String>,
    /// The vocabulary, which is an object for BPE, and an array for the models that are refused by
    /// name.
    vocab: Value,
    merges: Vec<Merge>,
    byte_fallback: bool,
    ignore_merges: bool,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

pub(super) fn convert(
    pipeline: Pipeline,
    table: &mut Table,
    metadata: &mut Metadata,
) -> Result<(), VocabularyError> {
    let model = &pipeline.model;
    if let Some(other) = model.r#type.as_ref().filter(|&name| name != "BPE") {
        return Err(unsupported("model", other));
    }
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if let Some(affix) = affixes.into_iter().flatten().find(|affix| !affix.is_empty()) {
        return Err(unsupported("word affix", affix));
    }
    let normalizers = steps(&pipeline.normalizer, "normalizers");
    let splitters = steps(&pipeline.pre_tokenizer, "pretokenizers");
    let merges: Strings = model.merges.iter().map(Merge::joined).collect();
    let vocab = model.vocab.as_object().ok_or_else(|| damaged(FILE, "it has no vocabulary"))?;
    let mut ids = HashMap::with_capacity(vocab.len());
    for (text, id) in vocab {
        let id = id.as_u64().ok_or_else(|| damaged(FILE, format!("{text:?} has the id {id}")))?;
        table.set(FILE, id as usize, Token { text: text.clone(), ty: model.type_of(text) })?;
        ids.insert(text.as_str(), id as usize);
    }

    if model.byte_fallback {
        write_sentencepiece(&normalizers, &splitters, metadata)?;
        metadata.insert(keys::SCORES, scores(&merges, &ids, table.rows.len()));
    } else {
        write_byte_level(&normalizers, &splitters, model.ignore_merges, metadata)?;
    }
    metadata.insert(keys::MERGES, merges);
    let begins_with_special = |step: &&Value| step["single"][0].get("SpecialToken").is_some();
    let adds_bos = steps(&pipeline.post_processor, "processors").iter().any(begins_with_special);
    metadata.insert(keys::ADD_BOS, adds_bos);
    let closing = steps(&pipeline.post_processor, "processors").into_iter().find_map(|step| {
        let name = step["single"].as_array()?.last()?["SpecialToken"]["id"].as_str()?;
        u32::try_from(step["special_tokens"][name]["ids"][0].as_u64()?).ok()
    });
    if let Some(token) = closing {
        metadata.insert(keys::CLOSING, token);
    }
    for added in pipeline.added_tokens {
        table.add(added);
    }
    Ok(())
}

impl Model {
    fn type_of(&self, piece: &str) -> TokenType {
        let is_byte = piece.len() == 6 && piece.starts_with("<0x") && piece.ends_with('>');
        if self.byte_fallback && is_byte {
            TokenType::Byte
        } else if self.unk_token.as_deref() == Some(piece) {
            TokenType::Unknown
        } else {
            TokenType::Normal
        }
    }
}

impl Merge {
    fn joined(&self) -> String {
        match self {
            Self::Joined(pair) => pair.clone(),
            Self::Pair(left, right) => format!("{left} {right}"),
        }
    }
}

fn unsupported(part: &str, what: &dyn std::fmt::Display) -> VocabularyError {
    VocabularyError::Unsupported(format!("{part} {what}"))
}

/// Lists the steps of one stage of the pipeline, which is null, one step, or a sequence under the
/// key `list`.
fn steps<'a>(stage: &'a Value, list: &str) -> Vec<&'a Value> {
    match &stage[list] {
        Value::Array(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        _ if stage.is_null() => Vec::new(),
        _ => vec![stage],
    }
}

fn write_byte_level(
    normalizers: &[&Value],
    splitters: &[&Value],
    whole_words: bool,
    metadata: &mut Metadata,
) -> Result<(), VocabularyError> {
    if let Some(other) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(unsupported("normalizer", other));
    }
    let nfc = !normalizers.is_empty();
    let Some((bytes, splitters)) = splitters.split_last() else {
        return Err(unsupported("pre-tokenizer", &"null"));
    };
    if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] == true {
        return Err(unsupported("pre-tokenizer", bytes));
    }
    let pattern = |step| pattern(step).ok_or_else(|| unsupported("pre-tokenizer", step));
    let mut splits = splitters.iter().copied().map(pattern).collect::<Result<Vec<_>, _>>()?;
    if bytes["use_regex"] != false {
        splits.push(GPT2_SPLIT.into());
    }
    let differences =
        |pre: &&PreTokenizer| u8::from(pre.nfc != nfc) + u8::from(pre.whole_words != whole_words);
    let pre = PRE_TOKENIZERS.iter().filter(|pre| pre.splits == splits).min_by_key(differences);
    let pre = pre.ok_or_else(|| unsupported("pre-tokenizer", &splits.join(" then ")))?;
    metadata.insert(keys::MODEL, "gpt2");
    metadata.insert(keys::PRE, pre.names[0]);
    metadata.insert(keys::NFC, nfc);
    metadata.insert(keys::WHOLE_WORDS, whole_words);
    Ok(())
}

/// Returns the pattern around whose matches a pre-tokenizer step splits the text.
fn pattern(step: &Value) -> Option<String> {
    let pattern = match (step["type"].as_str()?, step["behavior"].as_str()) {
        ("Digits", _) if step["individual_digits"] == true => r"\p{N}",
        ("Split", Some("Isolated")) => step["pattern"]["Regex"].as_str()?,
        // This form keeps only the matches, and the patterns that are used with it match every
        // character.
        ("Split", Some("Removed")) if step["invert"] == true => {
            step["pattern"]["Regex"].as_str()?
        }
        _ => return None,
    };
    Some(pattern.replace('\r', r"\r").replace('\n', r"\n"))
}

fn write_sentencepiece(
    normalizers: &[&Value],
    splitters: &[&Value],
    metadata: &mut Metadata,
) -> Result<(), VocabularyError> {
    let mut prefix = false;
    let mut first_only = false;
    for step in normalizers.iter().chain(splitters) {
        let on_spaces = step["pattern"]["String"] == " ";
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == "▁" => prefix = true,
            Some("Replace") if on_spaces && step["content"] == "▁" => {}
            // By this step no space is left, so it does nothing.
            Some("Split") if on_spaces => {}
            Some("Metaspace") if step["replacement"] == "▁" => {
                prefix = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
                first_only = step["prepend_scheme"] == "first";
            }
            _ => return Err(unsupported("step", step)),
        }
    }
    super::sentencepiece::write_scheme(prefix, first_only, metadata);
    Ok(())
}

/// Derives scores from the merges, since llama.cpp joins SentencePiece pieces by score. The earlier
/// a merge makes a piece, the higher the piece scores.
fn scores(merges: &Strings, ids: &HashMap<&str, usize>, rows: usize) -> Vec<f32> {
    let mut scores = vec![-(merges.len() as f32); rows];
    for (rank, pair) in merges.iter().enumerate().rev() {
        if let Some(&id) = ids.get(pair.replacen(' ', "", 1).as_str()) {
            scores[id] = -(rank as f32);
        }
    }
    scores
}
