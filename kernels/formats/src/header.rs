//! The metadata and the tensor table, and the rules that a valid header keeps.

use std::collections::HashSet;

use crate::{BlockType, FormatError, Metadata, Value};

/// The largest header that is read or written. The largest vocabularies in use take under 20 MiB.
pub const MAX_HEADER_BYTES: u64 = 64 << 20;

pub(crate) const MAGIC: [u8; 4] = *b"GGUF";
pub(crate) const MAX_DIMS: usize = 4;
const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_ALIGNMENT: u32 = 1 << 21;
/// This limit on a file's data keeps every sum of offsets and sizes far from overflow.
const MAX_DATA_BYTES: u64 = 1 << 50;

/// One tensor's entry in the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// The tensor's name, which is unique in its file.
    pub name: String,
    /// The type in which the values are stored.
    pub ty: BlockType,
    /// The dimensions, innermost first as in ggml's `ne`, so `dims[0]` is the length of a row.
    pub dims: Vec<u64>,
    /// The offset of the tensor's bytes, counted from [`Header::data_offset`].
    pub offset: u64,
}

impl TensorInfo {
    /// Makes an entry whose offset [`Header::new`] will choose.
    pub fn new(name: impl Into<String>, ty: BlockType, dims: impl Into<Vec<u64>>) -> Self {
        Self { name: name.into(), ty, dims: dims.into(), offset: 0 }
    }

    /// The number of values in one row.
    pub fn row_len(&self) -> u64 {
        self.dims.first().copied().unwrap_or(1)
    }

    /// The number of rows, over all outer dimensions.
    pub fn rows(&self) -> u64 {
        self.dims.iter().skip(1).fold(1, |rows, dim| dim.saturating_mul(rows))
    }

    /// The number of values.
    pub fn elements(&self) -> u64 {
        self.rows().saturating_mul(self.row_len())
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> u64 {
        (self.row_len() / self.ty.block_len() as u64).saturating_mul(self.ty.block_bytes() as u64)
    }

    /// The size of the whole tensor.
    pub fn bytes(&self) -> u64 {
        self.rows().saturating_mul(self.row_bytes())
    }

    /// Whether the tensor belongs to an image or audio encoder, or to a head that the text model
    /// never reads. Ollama keeps such tensors in the model's own file.
    pub fn is_outside_text_model(&self) -> bool {
        let prefixes = ["v.", "a.", "mm.", "mtp.", "model.vision_tower."];
        prefixes.iter().any(|prefix| self.name.starts_with(prefix))
    }

    /// Checks that `len` bytes from `start` lie inside the tensor.
    pub fn check_range(&self, start: u64, len: usize) -> Result<(), FormatError> {
        let end = start.saturating_add(len as u64);
        let bytes = self.bytes();
        if end > bytes {
            return Err(FormatError::OutOfRange { tensor: self.name.clone(), start, end, bytes });
        }
        Ok(())
    }

    pub(crate) fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes())
    }

    fn check(&self, alignment: u64) -> Result<(), String> {
        let Self { name, ty, dims, offset } = self;
        if dims.len() > MAX_DIMS || dims.contains(&0) {
            Err(format!("tensor {name} has the impossible shape {dims:?}"))
        } else if !self.row_len().is_multiple_of(ty.block_len() as u64) {
            Err(format!("the rows of tensor {name} {dims:?} are not whole {ty} blocks"))
        } else if self.end() > MAX_DATA_BYTES {
            Err(format!("tensor {name} {dims:?} at offset {offset} lies beyond any file"))
        } else if !offset.is_multiple_of(alignment) {
            Err(format!("tensor {name} is at offset {offset}, not a multiple of {alignment}"))
        } else {
            Ok(())
        }
    }
}

/// Everything in a GGUF file except its tensors' bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    /// The keys and their values.
    pub metadata: Metadata,
    /// The tensor table.
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    /// Makes a header whose tensors follow each other in the order given. Their offsets are
    /// replaced.
    pub fn new(metadata: Metadata, tensors: Vec<TensorInfo>) -> Result<Self, FormatError> {
        let mut header = Self { metadata, tensors };
        let alignment = header.alignment();
        let mut offset = 0;
        for tensor in &mut header.tensors {
            tensor.offset = offset;
            offset = tensor.end().min(MAX_DATA_BYTES).next_multiple_of(alignment);
        }
        header.check()?;
        Ok(header)
    }

    /// Finds a tensor by its name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// Returns the position in the file from which the tensors' offsets count. This walks the whole
    /// header.
    pub fn data_offset(&self) -> u64 {
        self.encoded_len().next_multiple_of(self.alignment())
    }

    /// Returns the smallest size that a complete file with this header can have.
    pub fn file_bytes(&self) -> u64 {
        match self.tensors.iter().map(TensorInfo::end).max() {
            Some(end) => self.data_offset().saturating_add(end),
            None => self.encoded_len(),
        }
    }

    pub(crate) fn alignment(&self) -> u64 {
        self.stated_alignment().unwrap_or(DEFAULT_ALIGNMENT)
    }

    fn stated_alignment(&self) -> Result<u64, String> {
        match self.metadata.get("general.alignment") {
            None => Ok(DEFAULT_ALIGNMENT),
            Some(&Value::U32(n)) if n.is_power_of_two() && n <= MAX_ALIGNMENT => Ok(n.into()),
            Some(other) => Err(format!("general.alignment is {other}, not a small power of two")),
        }
    }

    /// Returns the tensors in the order of their bytes.
    pub(crate) fn in_file_order(&self) -> Vec<&TensorInfo> {
        let mut tensors: Vec<_> = self.tensors.iter().collect();
        tensors.sort_by_key(|tensor| tensor.offset);
        tensors
    }

    pub(crate) fn check(&self) -> Result<(), FormatError> {
        self.check_rules().map_err(FormatError::Malformed)
    }

    fn check_rules(&self) -> Result<(), String> {
        if let Some(key) = first_duplicate(self.metadata.iter().map(|(key, _)| key)) {
            return Err(format!("the key {key} appears twice"));
        }
        if let Some(name) = first_duplicate(self.tensors.iter().map(|tensor| tensor.name.as_str()))
        {
            return Err(format!("tensor {name} appears twice"));
        }
        let alignment = self.stated_alignment()?;
        self.tensors.iter().try_for_each(|tensor| tensor.check(alignment))?;
        match self.in_file_order().windows(2).find(|pair| pair[0].end() > pair[1].offset) {
            Some(pair) => Err(format!("tensors {} and {} overlap", pair[0].name, pair[1].name)),
            None => Ok(()),
        }
    }
}

fn first_duplicate<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = HashSet::new();
    names.find(|name| !seen.insert(*name))
}
