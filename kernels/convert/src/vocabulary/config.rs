//! The config files beside the vocabulary, which give special tokens, end tokens and chat
//! templates.

use std::path::Path;

use covey_formats::Metadata;
use covey_formats::vocabulary::{TokenType, keys};
use serde::Deserialize;
use serde_json::Value;

use super::{AddedToken, Table, VocabularyError, damaged, read_text};
use crate::json;

/// Each special token's name in a checkpoint, and its key.
const SPECIAL: [(&str, &str); 4] = [
    ("bos_token", keys::BOS),
    ("eos_token", keys::EOS),
    ("unk_token", keys::UNKNOWN),
    ("pad_token", keys::PADDING),
];

/// The JSON of the config files. An absent file is null.
pub(super) struct TokenizerConfig {
    tokenizer: Value,
    special_tokens: Value,
    added_tokens: Value,
    model: Value,
    generation: Value,
    /// The chat template as a string, or a list of named templates.
    templates: Value,
}

impl TokenizerConfig {
    pub fn read(folder: &Path) -> Result<Self, VocabularyError> {
        let json = |file| match read_text(folder, file)? {
            Some(text) => {
                json::parse(&text).map_err(|source| VocabularyError::Json { file, source })
            }
            None => Ok(Value::Null),
        };
        let tokenizer = json("tokenizer_config.json")?;
        let templates = match read_text(folder, "chat_template.jinja")? {
            Some(text) if text.trim().is_empty() => {
                return Err(damaged("chat_template.jinja", "it is empty"));
            }
            Some(text) => text.into(),
            None if tokenizer["chat_template"].is_null() => {
                json("chat_template.json")?["chat_template"].clone()
            }
            None => tokenizer["chat_template"].clone(),
        };
        Ok(Self {
            tokenizer,
            special_tokens: json("special_tokens_map.json")?,
            added_tokens: json("added_tokens.json")?,
            model: json("config.json")?,
            generation: json("generation_config.json")?,
            templates,
        })
    }

    pub fn vocabulary_size(&self) -> Result<usize, VocabularyError> {
        let configs = [&self.model["text_config"], &self.model];
        let size = configs.into_iter().find_map(|config| config["vocab_size"].as_u64());
        let absent = || VocabularyError::Unsupported("config.json without a vocab_size".into());
        size.map(|size| size as usize).ok_or_else(absent)
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.tokenizer[name].as_bool()
    }

    /// The module and class of a tokenizer that comes as Python code.
    pub fn tokenizer_code(&self) -> &str {
        self.tokenizer["auto_map"]["AutoTokenizer"][0].as_str().unwrap_or_default()
    }

    /// Returns the added tokens that the config files list. A `tokenizer.json` may lack some of
    /// them.
    pub fn added_tokens(&self) -> Vec<AddedToken> {
        if let Some(by_id) = self.tokenizer["added_tokens_decoder"].as_object() {
            let token = |(id, token): (&String, &Value)| {
                Some(AddedToken { id: id.parse().ok()?, ..AddedToken::deserialize(token).ok()? })
            };
            return by_id.iter().filter_map(token).collect();
        }
        let token = |(text, id): (&String, &Value)| {
            let id = id.as_u64()? as usize;
            Some(AddedToken { id, content: text.clone(), ..AddedToken::default() })
        };
        self.added_tokens.as_object().into_iter().flatten().filter_map(token).collect()
    }

    pub fn write(&self, table: &mut Table, metadata: &mut Metadata) {
        let rows = table.rows.len();
        let mut ends = self.listed_ids("eos_token", rows);
        for (name, key) in SPECIAL {
            let named = self.spelling(name).and_then(|text| table.id(text));
            if let Some(Some(token)) = named.map(|id| &mut table.rows[id])
                && token.ty == TokenType::UserDefined
            {
                token.ty = TokenType::Control;
            }
            let listed = || self.listed_ids(name, rows).first().copied();
            let Some(id) = named.map(|id| id as u32).or_else(listed) else { continue };
            metadata.insert(key, id);
            if key == keys::EOS {
                ends.push(id);
            }
        }
        ends.sort_unstable();
        ends.dedup();
        metadata.insert(keys::END_TOKENS, ends);
        let suppressed = self.suppressed_ids(rows);
        if !suppressed.is_empty() {
            metadata.insert(keys::SUPPRESS, suppressed);
        }
        if metadata.get(keys::BOS).is_none() {
            metadata.insert(keys::ADD_BOS, false);
        } else if let Some(add) = self.flag("add_bos_token") {
            metadata.insert(keys::ADD_BOS, add);
        }
        if let Some(template) = self.templates.as_str().or(self.named_template("default")) {
            metadata.insert(keys::CHAT_TEMPLATE, template);
        }
        if let Some(template) = self.named_template("tool_use") {
            metadata.insert(keys::TOOL_CHAT_TEMPLATE, template);
        }
    }

    fn spelling(&self, name: &str) -> Option<&str> {
        [&self.tokenizer[name], &self.special_tokens[name]]
            .into_iter()
            .find_map(|token| token.as_str().or(token["content"].as_str()))
    }

    /// Returns the ids that the model's configs give a special token, as one number or as a list.
    fn listed_ids(&self, name: &str, rows: usize) -> Vec<u32> {
        [&self.generation, &self.model, &self.model["text_config"]]
            .into_iter()
            .map(|config| &config[format!("{name}_id")])
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| token_id(id, rows))
            .map(|id| id as u32)
            .collect()
    }

    /// Returns `suppress_tokens`, which must never be sampled. llama.cpp reads the list only as
    /// `i32`.
    fn suppressed_ids(&self, rows: usize) -> Vec<i32> {
        let configs = [&self.generation, &self.model];
        let listed = configs.into_iter().find_map(|config| config["suppress_tokens"].as_array());
        listed.into_iter().flatten().filter_map(|id| token_id(id, rows)).collect()
    }

    fn named_template(&self, name: &str) -> Option<&str> {
        self.templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
    }
}

fn token_id(value: &Value, rows: usize) -> Option<i32> {
    json::whole_number(value).filter(|&id| usize::try_from(id).is_ok_and(|id| id < rows))
}
