//! Plans a checkpoint's GGUF header, and writes its file.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use covey_formats::{BlockType, Header, Metadata, Writer, quantize};
use covey_model::families::Settings;
use serde_json::Value;

use crate::shards::{INDEX, Shards, listed_tensors, plain_name};
use crate::tensor::Recipe;
use crate::{ConvertError, VOCABULARY_FILES, json, write_vocabulary};

/// The converter's version, which is in each header. It must rise whenever the same checkpoint
/// would give other bytes.
pub const CONVERTER_VERSION: u32 = 3;

/// The file in which sentence-transformers says how a model is pooled.
const POOLING: &str = "1_Pooling/config.json";

/// The files that [`Conversion::plan`] reads, where they exist.
pub fn small_files() -> impl Iterator<Item = &'static str> {
    VOCABULARY_FILES.into_iter().chain([INDEX, POOLING])
}

/// Refuses a checkpoint whose `config.json` alone shows that it cannot be converted.
pub fn check_config(folder: &Path) -> Result<(), ConvertError> {
    read_settings(folder).map(drop)
}

fn read_settings(folder: &Path) -> Result<Settings, ConvertError> {
    match json::read(&folder.join("config.json"))? {
        Some(config) => Ok(Settings::read(config)?),
        None if folder.join("adapter_config.json").exists() => {
            Err(ConvertError::Adapter(folder.to_owned()))
        }
        None => Err(ConvertError::NotACheckpoint(folder.to_owned())),
    }
}

/// A checkpoint, and the GGUF file that it will become.
pub struct Conversion {
    folder: PathBuf,
    settings: Settings,
    header: Header,
}

impl Conversion {
    /// Works out the header for matrices of type `ty` (F32, F16, BF16, Q8_0 or Q4_0). The shards
    /// need not be there, and the folder's name has no effect on the header. The tensors are checked
    /// as far as the shards or their index tell of them.
    pub fn plan(folder: &Path, ty: BlockType) -> Result<Self, ConvertError> {
        // A shard that cannot be read may be about to be fetched again. Otherwise `write` reports it.
        Self::plan_with(folder, ty, Shards::open(folder).ok())
    }

    /// Plans the conversion of a checkpoint whose [`SINGLE_SHARD`](crate::SINGLE_SHARD) has not
    /// been fetched. `start` holds that file's bytes up to [`table_end`](crate::table_end).
    pub fn plan_remote(folder: &Path, ty: BlockType, start: &[u8]) -> Result<Self, ConvertError> {
        Self::plan_with(folder, ty, Some(Shards::of_single(folder, start)?))
    }

    fn plan_with(
        folder: &Path,
        ty: BlockType,
        shards: Option<Shards>,
    ) -> Result<Self, ConvertError> {
        quantize(ty, &[], &mut Vec::new())?;
        let mut settings = read_settings(folder)?;
        let names: Option<HashSet<String>> = match &shards {
            Some(shards) => Some(shards.names().map(str::to_owned).collect()),
            None => listed_tensors(folder)?
                .map(|listed| listed.keys().map(|name| plain_name(name)).collect()),
        };
        // If nothing lists the tensors, the settings are trusted.
        let lacks = |is_part: fn(&str) -> bool| {
            names.as_ref().is_some_and(|names| !names.iter().any(|name| is_part(name)))
        };
        if settings.size("nextn_predict_layers") > 0 && lacks(is_mtp_eh_proj) {
            settings = settings.without_mtp()?;
        }
        let pooling = json::read(&folder.join(POOLING))?;
        if pooling.is_some() && lacks(|name| name.starts_with("lm_head.")) {
            settings = settings.without_head()?;
        }
        let mut tensors = settings.tensors(ty)?;
        // No later layer averages out the head's rounding, so it gets at least eight bits.
        let head = ["output.weight", "token_embd.weight"]
            .iter()
            .find_map(|name| tensors.iter().position(|tensor| tensor.name == *name));
        if let Some(head) = head.filter(|&head| tensors[head].ty == BlockType::Q4_0) {
            tensors[head].ty = BlockType::Q8_0;
        }
        let mut metadata = settings.metadata().clone();
        metadata.insert("general.file_type", file_type(ty));
        metadata.insert("general.quantization_version", 2u32);
        metadata.insert("covey.converter_version", CONVERTER_VERSION);
        if let Some(generation) = json::read(&folder.join("generation_config.json"))? {
            write_sampling(&generation, &mut metadata);
        }
        if let Some(pooling) = pooling {
            let key = format!("{}.pooling_type", settings.family().architecture);
            metadata.insert(key, pooling_type(&pooling));
        }
        write_vocabulary(folder, settings.size("vocab_size"), &mut metadata)?;
        let header = Header::new(metadata, tensors)?;
        let conversion = Self { folder: folder.to_owned(), settings, header };
        if let Some(names) = &names {
            let recipes = conversion.recipes(names)?;
            if let Some(shards) = &shards {
                recipes.iter().try_for_each(|recipe| recipe.check(shards))?;
            }
        }
        Ok(conversion)
    }

    /// The header that [`write`](Self::write) gives the file.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Takes the header, for a caller that will not write the file.
    pub fn into_header(self) -> Header {
        self.header
    }

    /// Writes the file, which appears at `output` only once it is whole. `progress` gets the bytes
    /// written so far and in all, and may abandon the work.
    pub fn write(
        &self,
        output: &Path,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<(), ConvertError> {
        let shards = Shards::open(&self.folder)?;
        let recipes = self.recipes(&shards.names().map(str::to_owned).collect())?;
        recipes.iter().try_for_each(|recipe| recipe.check(&shards))?;
        if self.header.tensor("output.weight").is_none() {
            shards.check_tied("lm_head.weight", "model.embed_tokens.weight")?;
        }
        let mut done = 0;
        let total = self.header.tensors.iter().map(|info| info.bytes()).sum();
        let mut writer = Writer::create(output, &self.header)?;
        for recipe in &recipes {
            recipe.write(&shards, &mut |bytes| {
                writer.write(bytes)?;
                done += bytes.len() as u64;
                progress(done, total).continue_value().ok_or(ConvertError::Abandoned)
            })?;
        }
        Ok(writer.finish()?)
    }

    /// Finds how to make each GGUF tensor from the checkpoint's tensors `names`. A checkpoint
    /// tensor that nothing uses is an error, since silently leaving it out would give a model that
    /// runs and is wrong.
    fn recipes(&self, names: &HashSet<String>) -> Result<Vec<Recipe<'_>>, ConvertError> {
        let recipes = self.header.tensors.iter();
        let recipes = recipes.map(|info| Recipe::find(&self.settings, info, names));
        let recipes = recipes.collect::<Result<Vec<_>, _>>()?;
        let used: HashSet<_> = recipes.iter().flat_map(Recipe::consumed).collect();
        let unknown = |name: &&String| !used.contains(*name) && !self.settings.ignores(name);
        match names.iter().filter(unknown).min() {
            None => Ok(recipes),
            Some(name) => {
                let family = self.settings.family().model_type;
                let problem = format!("is not supported in a {family} model; use another model");
                Err(ConvertError::tensor(name, problem))
            }
        }
    }
}

/// Whether a checkpoint's tensor is the one that every MTP head has.
fn is_mtp_eh_proj(name: &str) -> bool {
    name.contains(".eh_proj.") || name.contains("mtp.fc.")
}

/// Returns llama.cpp's `general.file_type` for a file that is mostly of this type.
fn file_type(ty: BlockType) -> u32 {
    match ty {
        BlockType::F16 => 1,
        BlockType::Q4_0 => 2,
        BlockType::Q8_0 => 7,
        BlockType::BF16 => 32,
        _ => 0,
    }
}

/// Returns llama.cpp's `pooling_type` for a sentence-transformers config. A mode that llama.cpp has
/// no number for gets a number that nothing runs.
fn pooling_type(pooling: &Value) -> u32 {
    let modes = [("mean", "mean_tokens"), ("cls", "cls_token"), ("lasttoken", "lasttoken")];
    let is_used = |(name, flag): (&str, &str)| {
        pooling["pooling_mode"] == name || pooling[format!("pooling_mode_{flag}")] == true
    };
    (1..).zip(modes).find(|&(_, mode)| is_used(mode)).map_or(u32::MAX, |(number, _)| number)
}

/// Writes the sampling defaults of `generation_config.json` under llama.cpp's keys.
fn write_sampling(generation: &Value, metadata: &mut Metadata) {
    let floats = [
        ("temperature", "temp"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (name, key) in floats {
        if let Some(value) = json::number(&generation[name]) {
            metadata.insert(format!("general.sampling.{key}"), value as f32);
        }
    }
    if let Some(top_k) = json::whole_number(&generation["top_k"]) {
        metadata.insert("general.sampling.top_k", top_k);
    }
}
