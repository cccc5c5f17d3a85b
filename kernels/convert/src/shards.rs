//! Finding and reading tensors in safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Component, Path, PathBuf};

use covey_formats::read_at;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::ConvertError;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// The format's own limit on a file's table.
const MAX_TABLE_BYTES: u64 = 100_000_000;

/// The names of the files in `folder` that hold weights, whether or not they are there yet.
pub fn shard_names(folder: &Path) -> Result<Vec<String>, ConvertError> {
    let Some(listed) = listed_tensors(folder)? else { return Ok(vec![SINGLE.to_owned()]) };
    Ok(Vec::from_iter(BTreeSet::from_iter(listed.into_values())))
}

/// Each tensor's shard, if the checkpoint has an index.
pub(crate) fn listed_tensors(
    folder: &Path,
) -> Result<Option<BTreeMap<String, String>>, ConvertError> {
    let path = folder.join(INDEX);
    let Some(mut index) = read_json(&path)? else { return Ok(None) };
    let listed = index.get_mut("weight_map").map(Value::take).unwrap_or_default();
    let listed: BTreeMap<String, String> = serde_json::from_value(listed)
        .map_err(|error| ConvertError::damaged(&path, format!("in its weight_map, {error}")))?;
    let leaves =
        |name: &&String| !Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
    match listed.values().find(leaves) {
        Some(name) => Err(ConvertError::damaged(path, format!("{name} is outside its folder"))),
        None => Ok(Some(listed)),
    }
}

pub(crate) fn read_json(path: &Path) -> Result<Option<Value>, ConvertError> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| ConvertError::reading(path, error))?,
    };
    let parsed = serde_json::from_str(text.trim_start_matches('\u{FEFF}'));
    parsed.map(Some).map_err(|error| ConvertError::damaged(path, error))
}

/// A tensor's name as a text-only checkpoint would have it.
pub(crate) fn plain_name(name: &str) -> String {
    let name = name.strip_prefix("language_model.").unwrap_or(name);
    // An embedding model is saved without the wrapper that holds the head.
    if ["embed_tokens.", "layers.", "norm."].iter().any(|start| name.starts_with(start)) {
        return format!("model.{name}");
    }
    name.replacen("model.language_model.", "model.", 1)
}

/// The tensors of all shards, by their plain names.
pub(crate) struct Shards(HashMap<String, Stored>);

/// Where a tensor is.
pub(crate) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    path: PathBuf,
    start: u64,
}

/// A tensor whose shard is open. A checkpoint may have more shards than a process may open.
pub(crate) struct Opened<'a> {
    pub stored: &'a Stored,
    file: File,
}

impl Shards {
    pub fn open(folder: &Path) -> Result<Self, ConvertError> {
        let mut tensors = HashMap::new();
        for path in shard_names(folder)?.into_iter().map(|name| folder.join(name)) {
            let (data_start, table) = read_table(&path)?;
            for (name, info) in table.tensors() {
                let (dtype, shape, path) = (info.dtype, info.shape.clone(), path.clone());
                let start = data_start + info.data_offsets.0 as u64;
                tensors.insert(plain_name(&name), Stored { name, dtype, shape, path, start });
            }
        }
        Ok(Self(tensors))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<&Stored, ConvertError> {
        self.0.get(name).ok_or_else(|| ConvertError::absent(name))
    }

    /// Some tied checkpoints store the head as well. One that differs is not tied at all.
    pub fn check_tied(&self, head: &str, embedding: &str) -> Result<(), ConvertError> {
        let (Ok(head), Ok(embedding)) = (self.get(head), self.get(embedding)) else {
            return Ok(());
        };
        let start = |stored: &Stored| {
            let mut bytes = vec![0; stored.bytes().min(1 << 20)];
            stored.open()?.read(0, &mut bytes).map(|()| bytes)
        };
        if head.dtype == embedding.dtype && start(head)? != start(embedding)? {
            let problem = "differs from the embedding; set tie_word_embeddings to false in \
                           config.json";
            return Err(ConvertError::tensor(&head.name, problem));
        }
        Ok(())
    }
}

/// The table, which the library checks for gaps and overlaps, and where its offsets count from.
fn read_table(path: &Path) -> Result<(u64, Metadata), ConvertError> {
    let failed = |error| ConvertError::reading(path, error);
    let damaged = |problem: String| ConvertError::damaged(path, problem);
    let file_bytes = fs::metadata(path).map_err(failed)?.len();
    let cut_short = |need| damaged(format!("it has {file_bytes} bytes and needs {need}"));
    if file_bytes < 8 {
        return Err(cut_short(8));
    }
    let (mut file, mut length) = (BufReader::new(File::open(path).map_err(failed)?), [0; 8]);
    file.read_exact(&mut length).map_err(failed)?;
    let table_bytes = u64::from_le_bytes(length);
    if &length == b"version " {
        return Err(covey_formats::FormatError::LfsPointer.in_file(path).into());
    } else if table_bytes > MAX_TABLE_BYTES {
        return Err(damaged("it is not a safetensors file".into()));
    } else if 8 + table_bytes > file_bytes {
        return Err(cut_short(8 + table_bytes));
    }
    let table: Metadata = serde_json::from_reader(file.take(table_bytes))
        .map_err(|error| damaged(error.to_string()))?;
    let need = (8 + table_bytes).saturating_add(table.data_len() as u64);
    if need > file_bytes { Err(cut_short(need)) } else { Ok((8 + table_bytes, table)) }
}

impl Stored {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }

    pub fn open(&self) -> Result<Opened<'_>, ConvertError> {
        let file = File::open(&self.path).map_err(|e| ConvertError::reading(&self.path, e))?;
        Ok(Opened { stored: self, file })
    }
}

impl Opened<'_> {
    /// Fills `out` from `offset` bytes into the tensor.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        let Stored { path, start, .. } = self.stored;
        read_at(&self.file, start + offset as u64, out).map_err(|e| ConvertError::reading(path, e))
    }
}
