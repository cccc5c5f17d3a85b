//! Finding and reading tensors in safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use covey_formats::read_at;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::{ConvertError, json};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The one file of a checkpoint that is not sharded. As in transformers, it wins over an index,
/// which a model merge or a smaller save may have left behind.
pub const SINGLE_SHARD: &str = "model.safetensors";
/// The format's own limit on a file's table.
const MAX_TABLE_BYTES: u64 = 100_000_000;
/// A file begins with the length of its table.
const LENGTH_BYTES: usize = 8;
const NOT_SAFETENSORS: &str = "it is not a safetensors file";

/// Returns where the table of tensors ends in a safetensors file that begins with these bytes.
/// Fewer than eight bytes, or those of another kind of file, give `None`.
pub fn table_end(start: &[u8]) -> Option<u64> {
    let table_bytes = u64::from_le_bytes(*start.first_chunk()?);
    (table_bytes <= MAX_TABLE_BYTES).then(|| LENGTH_BYTES as u64 + table_bytes)
}

/// Lists the files in `folder` that hold weights, whether or not they are there yet.
pub fn shard_names(folder: &Path) -> Result<Vec<String>, ConvertError> {
    let Some(listed) = listed_tensors(folder)? else { return Ok(vec![SINGLE_SHARD.to_owned()]) };
    Ok(Vec::from_iter(BTreeSet::from_iter(listed.into_values())))
}

/// Returns each tensor's shard, if the checkpoint has an index and no single file.
pub(crate) fn listed_tensors(
    folder: &Path,
) -> Result<Option<BTreeMap<String, String>>, ConvertError> {
    if folder.join(SINGLE_SHARD).is_file() {
        return Ok(None);
    }
    let path = folder.join(INDEX);
    let Some(mut index) = json::read(&path)? else { return Ok(None) };
    let listed = index.get_mut("weight_map").map(Value::take).unwrap_or_default();
    let listed: BTreeMap<String, String> = serde_json::from_value(listed)
        .map_err(|error| ConvertError::damaged(&path, format!("in its weight_map, {error}")))?;
    let escapes_folder = |name: &&String| {
        !Path::new(name).components().all(|component| matches!(component, Component::Normal(_)))
    };
    match listed.values().find(escapes_folder) {
        Some(name) => Err(ConvertError::damaged(path, format!("{name} is outside its folder"))),
        None => Ok(Some(listed)),
    }
}

/// Returns a tensor's name as a text-only checkpoint would have it.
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

/// One tensor of the checkpoint, and where its bytes are.
pub(crate) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    path: PathBuf,
    start: u64,
}

/// A tensor whose shard is open. Shards are opened on demand, since a checkpoint may have more of
/// them than a process may keep open.
pub(crate) struct Opened<'a> {
    pub stored: &'a Stored,
    file: File,
}

impl Shards {
    pub fn open(folder: &Path) -> Result<Self, ConvertError> {
        let mut shards = Self(HashMap::new());
        for path in shard_names(folder)?.into_iter().map(|name| folder.join(name)) {
            let (data_start, table) = read_table(&path)?;
            shards.add(&path, data_start, &table);
        }
        Ok(shards)
    }

    /// Lists the tensors of a [`SINGLE_SHARD`] that is not in `folder` yet, from its first bytes.
    pub fn of_single(folder: &Path, start: &[u8]) -> Result<Self, ConvertError> {
        let path = folder.join(SINGLE_SHARD);
        let table = table_end(start).and_then(|end| start.get(LENGTH_BYTES..end as usize));
        let table = table.ok_or_else(|| ConvertError::damaged(&path, NOT_SAFETENSORS))?;
        let data_start = (LENGTH_BYTES + table.len()) as u64;
        let table =
            serde_json::from_slice(table).map_err(|error| ConvertError::damaged(&path, error))?;
        let mut shards = Self(HashMap::new());
        shards.add(&path, data_start, &table);
        Ok(shards)
    }

    fn add(&mut self, path: &Path, data_start: u64, table: &Metadata) {
        for (name, info) in table.tensors() {
            let start = data_start + info.data_offsets.0 as u64;
            let shape = info.shape.clone();
            let stored = Stored { name, dtype: info.dtype, shape, path: path.to_owned(), start };
            self.0.insert(plain_name(&stored.name), stored);
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<&Stored, ConvertError> {
        self.0.get(name).ok_or_else(|| ConvertError::absent(name))
    }

    /// Checks that embeddings which the config says are tied really are. Some tied checkpoints
    /// store the LM head as well, and a head that differs is not tied at all.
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

/// Reads a shard's table, which the library checks for gaps and overlaps. Returns it with the
/// position from which its offsets count.
fn read_table(path: &Path) -> Result<(u64, Metadata), ConvertError> {
    let failed = |error| ConvertError::reading(path, error);
    let damaged = |problem: String| ConvertError::damaged(path, problem);
    let file_bytes = fs::metadata(path).map_err(failed)?.len();
    let cut_short = |need| damaged(format!("it has {file_bytes} bytes and needs {need}"));
    if file_bytes < 8 {
        return Err(cut_short(8));
    }
    let mut file = BufReader::new(File::open(path).map_err(failed)?);
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(failed)?;
    let table_bytes = u64::from_le_bytes(length);
    if &length == b"version " {
        return Err(covey_formats::FormatError::LfsPointer.in_file(path).into());
    } else if table_bytes > MAX_TABLE_BYTES {
        return Err(damaged(NOT_SAFETENSORS.into()));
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
        let file =
            File::open(&self.path).map_err(|error| ConvertError::reading(&self.path, error))?;
        Ok(Opened { stored: self, file })
    }
}

impl Opened<'_> {
    /// Fills `out` from `offset` bytes into the tensor.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        let Stored { path, start, .. } = self.stored;
        read_at(&self.file, start + offset as u64, out)
            .map_err(|error| ConvertError::reading(path, error))
    }
}
