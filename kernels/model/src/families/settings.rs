//! A checkpoint's `config.json` on its way to GGUF metadata.

use std::fmt::Display;

use covey_formats::{BlockType, Metadata, TensorInfo};
use serde_json::{Map, Value};

use super::reader::{Reader, TensorChoices};
use super::{FAMILIES, Family, split_layer};
use crate::spec::SpecError;

/// The name prefixes of the parts of a checkpoint that are not its text model.
const OTHER_PARTS: [&str; 7] =
    ["visual.", "vision_", "audio_", "embed_vision.", "embed_audio.", "multi_modal_", "mtp."];

/// Multimodal models that wrap a supported family, but keep its tensors under names of their own.
const UNSUPPORTED_WRAPPERS: [&str; 3] = ["idefics2", "idefics3", "smolvlm"];

/// The settings that count MTP layers.
pub(super) const MTP_SETTINGS: [&str; 2] = ["num_nextn_predict_layers", "mtp_num_hidden_layers"];

/// The parts around an MTP layer, each with its name in a checkpoint that keeps them under `mtp.`.
const MTP_APART: [(&str, &str); 4] = [
    ("eh_proj", "fc"),
    ("enorm", "pre_fc_norm_embedding"),
    ("hnorm", "pre_fc_norm_hidden"),
    ("shared_head.norm", "norm"),
];

/// Why a checkpoint's settings give no model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// No family has this `model_type`.
    #[error("the architecture {name} is not supported; use a model of one of: {supported}")]
    UnknownFamily {
        /// The `model_type` that the file names.
        name: String,
        /// The supported model types, as a list for a message.
        supported: String,
    },
    /// A setting is absent, or has a value that no model could have.
    #[error(
        "config.json's {key} is {value}, but must be {allowed}; correct it, or use another model"
    )]
    Impossible {
        /// The setting's path.
        key: String,
        /// The setting's value.
        value: String,
        /// What is allowed, in words.
        allowed: &'static str,
    },
    /// A setting enables a feature that Covey does not support in this family.
    #[error("config.json sets {key} to {value}, which is not supported; use another model")]
    Unsupported {
        /// The setting's path.
        key: String,
        /// The setting's value.
        value: String,
    },
}

impl ConfigError {
    fn unknown_family(name: &Value) -> Self {
        let supported: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
        Self::UnknownFamily { name: name.to_string(), supported: supported.join(", ") }
    }
}

/// Everything that follows from a `config.json`: the family, its GGUF keys and its tensors.
#[derive(Debug)]
pub struct Settings {
    family: &'static Family,
    config: Map<String, Value>,
    metadata: Metadata,
    /// The optional tensors of the family that this model has.
    included: Vec<String>,
    /// The GGUF tensors that are computed from settings, such as RoPE's factors.
    computed: Vec<(&'static str, Vec<f32>)>,
    /// The name prefixes of the checkpoint's unused tensors.
    ignored: Vec<String>,
}

impl Settings {
    /// Reads the text model's settings, and refuses by name those that could not be honoured.
    pub fn read(mut config: Value) -> Result<Self, ConfigError> {
        if UNSUPPORTED_WRAPPERS.iter().any(|wrapper| config["model_type"] == *wrapper) {
            return Err(ConfigError::unknown_family(&config["model_type"]));
        }
        let text = config.as_object_mut().and_then(|config| config.remove("text_config"));
        let mut layers = [Some(config), text].into_iter().flatten();
        let mut config = Map::new();
        while let Some(Value::Object(layer)) = layers.next() {
            config.extend(layer);
        }
        let name = config.get("model_type").unwrap_or(&Value::Null);
        let is_named = |family: &&Family| {
            name == family.model_type || family.aliases.iter().any(|alias| name == alias)
        };
        let family = FAMILIES.iter().find(is_named);
        let family = family.ok_or_else(|| ConfigError::unknown_family(name))?;
        for (key, value) in object(family.defaults) {
            config.entry(key).or_insert(value);
        }
        let mut metadata = Metadata::new();
        metadata.insert("general.architecture", family.architecture);
        let mut settings = Self {
            family,
            config,
            metadata,
            included: Vec::new(),
            computed: Vec::new(),
            ignored: Vec::new(),
        };
        (family.settings)(&mut settings)?;
        Ok(settings)
    }

    /// The model's family.
    pub fn family(&self) -> &'static Family {
        self.family
    }

    /// The architecture and its keys.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Reads a GGUF key that is a size, given without the architecture's prefix. An absent key
    /// gives 0.
    pub fn size(&self, key: &str) -> usize {
        self.metadata.optional(&self.key(key)).ok().flatten().unwrap_or(0)
    }

    /// Lists the model's tensors, with matrices in `ty` where their rows are whole blocks of it.
    pub fn tensors(&self, ty: BlockType) -> Result<Vec<TensorInfo>, SpecError> {
        let packed = self.setting("quantization_config.quant_method") == "mxfp4";
        let experts = if packed { BlockType::Mxfp4 } else { ty };
        let choices = TensorChoices { matrices: ty, experts, included: &self.included };
        Reader::expected_tensors(self.family, &self.metadata, choices)
    }

    /// The values of a GGUF tensor that comes from settings and not from the checkpoint's tensors.
    pub fn computed(&self, name: &str) -> Option<&[f32]> {
        self.computed.iter().find(|(known, _)| *known == name).map(|(_, values)| &values[..])
    }

    /// Whether the text model has no use for this tensor of the checkpoint.
    pub fn ignores(&self, name: &str) -> bool {
        let part = name.strip_prefix("model.").unwrap_or(name);
        // Layers beyond the last decoder layer are MTP layers.
        split_layer(part, "layers.").is_some_and(|(layer, _)| layer >= self.layer_count())
            || OTHER_PARTS.iter().any(|other| part.starts_with(other))
            || self.ignored.iter().any(|ignored| name.starts_with(ignored))
            || name.ends_with("rotary_emb.inv_freq")
    }

    /// The number of decoder layers, without the MTP block.
    fn layer_count(&self) -> usize {
        self.size("block_count") - self.size("nextn_predict_layers")
    }

    /// Returns these settings for a checkpoint that has dropped its MTP head, as fine-tunes often
    /// do.
    pub fn without_mtp(&self) -> Result<Self, ConfigError> {
        let mut config = self.config.clone();
        config.retain(|key, _| !MTP_SETTINGS.contains(&key.as_str()));
        Self::read(config.into())
    }

    /// Returns these settings for a checkpoint that has no LM head, such as an embedding model.
    pub fn without_head(&self) -> Result<Self, ConfigError> {
        let mut config = self.config.clone();
        config.insert("tie_word_embeddings".into(), true.into());
        Self::read(config.into())
    }

    /// Lists the names that a checkpoint may have for a tensor, given the name that a rule makes.
    /// Some checkpoints keep the MTP block apart from the layers.
    pub fn checkpoint_names(&self, name: String) -> Vec<String> {
        let mtp_part =
            split_layer(&name, "model.layers.").filter(|&(layer, _)| layer == self.layer_count());
        let apart = mtp_part.map(|(_, part)| {
            let renamed = MTP_APART
                .iter()
                .find_map(|(ours, theirs)| Some((theirs, part.strip_prefix(ours)?)));
            renamed.map_or(format!("mtp.layers.0.{part}"), |(theirs, rest)| {
                format!("mtp.{theirs}{rest}")
            })
        });
        [name].into_iter().chain(apart).collect()
    }

    /// The numbers of rows and columns that share a scale in an FP8 checkpoint, if the config gives
    /// them.
    pub fn scale_block(&self) -> Option<[usize; 2]> {
        let block = self.setting("quantization_config.weight_block_size").clone();
        serde_json::from_value(block).ok().filter(|block: &[usize; 2]| !block.contains(&0))
    }

    /// Looks up a setting by its dotted path. An absent setting is null.
    pub(super) fn setting(&self, path: &str) -> &Value {
        let mut names = path.split('.');
        let first = names.next().and_then(|name| self.config.get(name));
        names.fold(first.unwrap_or(&Value::Null), |value, name| &value[name])
    }

    pub(super) fn has(&self, path: &str) -> bool {
        !self.setting(path).is_null()
    }

    pub(super) fn count(&self, path: &str) -> Result<u32, ConfigError> {
        // Python takes 32768.0 for a length, and people write it so beside a factor of 4.0.
        let number = self.setting(path).as_f64();
        let count = number.filter(|&number| f64::from(number as u32) == number);
        count.map(|count| count as u32).ok_or_else(|| self.impossible(path, "a whole number"))
    }

    pub(super) fn count_or(&self, path: &str, default: u32) -> Result<u32, ConfigError> {
        if self.has(path) { self.count(path) } else { Ok(default) }
    }

    pub(super) fn float(&self, path: &str) -> Result<f32, ConfigError> {
        let float = self.setting(path).as_f64().map(|float| float as f32);
        float.ok_or_else(|| self.impossible(path, "a number"))
    }

    pub(super) fn float_or(&self, path: &str, default: f32) -> Result<f32, ConfigError> {
        if self.has(path) { self.float(path) } else { Ok(default) }
    }

    /// Reads a boolean setting. An absent setting is false.
    pub(super) fn flag(&self, path: &str) -> Result<bool, ConfigError> {
        match self.setting(path) {
            Value::Null => Ok(false),
            value => value.as_bool().ok_or_else(|| self.impossible(path, "true or false")),
        }
    }

    /// Refuses a model that has this setting with any value but one of these.
    pub(super) fn allow_only(&self, path: &str, allowed: &[Value]) -> Result<(), ConfigError> {
        let fine = !self.has(path) || allowed.contains(self.setting(path));
        if fine { Ok(()) } else { Err(self.unsupported(path)) }
    }

    pub(super) fn impossible(&self, path: &str, allowed: &'static str) -> ConfigError {
        ConfigError::Impossible { key: path.into(), value: self.setting(path).to_string(), allowed }
    }

    pub(super) fn unsupported(&self, path: &str) -> ConfigError {
        ConfigError::Unsupported { key: path.into(), value: self.setting(path).to_string() }
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.family.architecture)
    }

    /// Sets a GGUF key, given without the architecture's prefix.
    pub(super) fn set(&mut self, key: &str, value: impl Into<covey_formats::Value>) {
        self.metadata.insert(self.key(key), value);
    }

    /// Copies required sizes, each from a setting's path to a GGUF key.
    pub(super) fn copy_counts(&mut self, pairs: &[(&str, &str)]) -> Result<(), ConfigError> {
        pairs.iter().try_for_each(|(path, key)| self.count(path).map(|count| self.set(key, count)))
    }

    /// Copies optional numbers, each from a setting's path to a GGUF key.
    pub(super) fn copy_floats(&mut self, pairs: &[(&str, &str)]) -> Result<(), ConfigError> {
        for (path, key) in pairs {
            if self.has(path) {
                self.set(key, self.float(path)?);
            }
        }
        Ok(())
    }

    /// Records that the model has these tensors, which the family's spec takes as optional.
    pub(super) fn include(&mut self, names: &[&str]) {
        self.included.extend(names.iter().map(|&name| name.to_owned()));
    }

    pub(super) fn compute(&mut self, name: &'static str, values: Vec<f32>) {
        self.include(&[name]);
        self.computed.push((name, values));
    }

    pub(super) fn ignore(&mut self, prefix: impl Display) {
        self.ignored.push(prefix.to_string());
    }
}

/// Parses a family's own JSON settings, which lack the outer braces.
pub(crate) fn object(members: &str) -> Map<String, Value> {
    serde_json::from_str(&format!("{{{members}}}")).expect("a family's own JSON is well formed")
}
