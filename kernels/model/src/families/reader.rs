//! A header as a family sees it: keys within bounds, and tensors of the shapes asked for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;

use covey_formats::{BlockType, FromValue, Header, Metadata, TensorInfo, Value, dequantize};

use super::{Family, split_layer};
use crate::spec::{Embedding, Head, Layer, Matrix, Spec, SpecError};

const MAX_LAYERS: usize = 1 << 10;

/// Reads a header for a family. Keys are given without the architecture's prefix, and tensors by
/// their whole names.
pub(crate) struct Reader<'a> {
    architecture: &'static str,
    pub metadata: &'a Metadata,
    /// The header's tensors, by name.
    tensors: RefCell<HashMap<String, Entry>>,
    /// If this is set, there is no header yet: every tensor that is asked for is added to the table.
    /// The converter learns a model's tensors in this way.
    choices: Option<TensorChoices<'a>>,
    /// The size of the small parameters that have been asked for since the current layer began.
    vector_bytes: Cell<u64>,
}

struct Entry {
    info: TensorInfo,
    /// Whether the family has asked for the tensor, or has said that it may be ignored.
    is_used: bool,
}

/// The choices about a new model's tensors that its metadata does not make.
#[derive(Clone, Copy)]
pub(crate) struct TensorChoices<'a> {
    pub matrices: BlockType,
    pub experts: BlockType,
    /// The optional tensors that exist: by their whole names, or without a prefix if all layers
    /// have them.
    pub included: &'a [String],
}

impl TensorChoices<'_> {
    /// Chooses a tensor's type. Routers, and tensors that are not matrices, stay in f32.
    fn type_of(&self, name: &str, dims: &[u64]) -> BlockType {
        let is_exact = ["gate_inp", "conv1d", ".bias"].iter().any(|part| name.contains(part));
        let ty = if name.contains("_exps") { self.experts } else { self.matrices };
        match dims {
            _ if is_exact || dims.len() == 1 => BlockType::F32,
            [columns, ..] if ty.bytes_for(*columns).is_some() => ty,
            _ => BlockType::F16,
        }
    }
}

/// Reads the tensors of one layer.
#[derive(Clone, Copy)]
pub(crate) struct LayerReader<'a> {
    pub file: &'a Reader<'a>,
    pub index: usize,
}

impl<'a> Reader<'a> {
    pub fn new(family: &Family, header: &'a Header) -> Self {
        let tensors = header.tensors.iter().filter(|info| !info.is_outside_text_model());
        let tensors =
            tensors.map(|info| (info.name.clone(), Entry { info: info.clone(), is_used: false }));
        let architecture = family.architecture;
        let tensors = RefCell::new(tensors.collect());
        Self {
            architecture,
            metadata: &header.metadata,
            tensors,
            choices: None,
            vector_bytes: Cell::new(0),
        }
    }

    /// Lists every tensor that a model of this family and metadata has, in the order of their
    /// names.
    pub fn expected_tensors(
        family: &Family,
        metadata: &'a Metadata,
        choices: TensorChoices<'a>,
    ) -> Result<Vec<TensorInfo>, SpecError> {
        let architecture = family.architecture;
        let tensors = RefCell::default();
        let reader = Self {
            architecture,
            metadata,
            tensors,
            choices: Some(choices),
            vector_bytes: Cell::new(0),
        };
        (family.spec)(&reader)?;
        let mut tensors: Vec<_> =
            reader.tensors.take().into_values().map(|entry| entry.info).collect();
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tensors)
    }

    /// Assembles a spec from a family's parts. `layer` is called for each layer.
    pub fn spec(
        &self,
        embedding: Embedding,
        layer: impl Fn(LayerReader<'_>) -> Result<Layer, SpecError>,
        head: Head,
    ) -> Result<Spec, SpecError> {
        let trained_context = self.count("context_length", u32::MAX as usize)? as u32;
        let count = self.layer_count()?;
        for index in count..self.count("block_count", MAX_LAYERS)? {
            self.ignore(&format!("blk.{index}."));
        }
        let layer = |index| {
            self.vector_bytes.set(0);
            let layer = layer(LayerReader { file: self, index })?;
            Ok(Layer { vector_bytes: self.vector_bytes.get(), ..layer })
        };
        let layers = (0..count).map(layer).collect::<Result<_, SpecError>>()?;
        Ok(Spec {
            architecture: self.architecture,
            trained_context,
            embedding,
            layers,
            head,
            mtp: None,
        })
    }

    /// The number of decoder layers. Any further blocks of the file are MTP blocks.
    pub fn layer_count(&self) -> Result<usize, SpecError> {
        let blocks = self.count("block_count", MAX_LAYERS)?;
        let mtp_blocks = self.optional("nextn_predict_layers")?.unwrap_or(0);
        self.bounded("block_count", blocks.saturating_sub(mtp_blocks), MAX_LAYERS)
    }

    /// Allows the tensors whose names start with `prefix` to go unused.
    pub fn ignore(&self, prefix: &str) {
        for (name, entry) in self.tensors.borrow_mut().iter_mut() {
            entry.is_used |= name.starts_with(prefix);
        }
    }

    /// Fails if the file has a tensor that the family neither used nor ignored.
    pub fn refuse_unused(&self) -> Result<(), SpecError> {
        let tensors = self.tensors.borrow();
        match tensors.iter().filter(|(_, entry)| !entry.is_used).map(|(name, _)| name).min() {
            Some(name) => Err(SpecError::UnknownTensor {
                name: name.clone(),
                architecture: self.architecture,
            }),
            None => Ok(()),
        }
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>, SpecError> {
        Ok(self.metadata.optional(&self.key(key))?)
    }

    /// Reads a required size, which must be from 1 to `max`.
    pub fn count(&self, key: &str, max: usize) -> Result<usize, SpecError> {
        self.bounded(key, self.metadata.required(&self.key(key))?, max)
    }

    pub fn count_or(&self, key: &str, default: usize, max: usize) -> Result<usize, SpecError> {
        self.bounded(key, self.optional(key)?.unwrap_or(default), max)
    }

    pub fn bounded(&self, key: &str, count: usize, max: usize) -> Result<usize, SpecError> {
        if (1..=max).contains(&count) {
            Ok(count)
        } else {
            Err(self.impossible(key, count, format!("from 1 to {max}")))
        }
    }

    /// Reads a required number, which must be finite and above 0.
    pub fn positive(&self, key: &str) -> Result<f32, SpecError> {
        let value: f32 = self.metadata.required(&self.key(key))?;
        if value.is_finite() && value > 0.0 {
            Ok(value)
        } else {
            Err(self.impossible(key, value, "above 0"))
        }
    }

    /// Reads a [`positive`](Self::positive) number, or gives `default` if the key is absent or 0,
    /// which llama.cpp takes as unset.
    pub fn positive_or(&self, key: &str, default: f32) -> Result<f32, SpecError> {
        match self.optional::<f32>(key)? {
            None | Some(0.0) => Ok(default),
            Some(_) => self.positive(key),
        }
    }

    /// Reads a [`positive`](Self::positive) number, or gives `None` if the key is absent or 0.
    pub fn positive_if_any(&self, key: &str) -> Result<Option<f32>, SpecError> {
        Ok(Some(self.positive_or(key, 0.0)?).filter(|&value| value > 0.0))
    }

    /// Reads a [`count`](Self::count), or gives `None` if the key is absent or 0.
    pub fn count_if_any(&self, key: &str, max: usize) -> Result<Option<usize>, SpecError> {
        let count = self.optional(key)?.filter(|&count| count > 0);
        count.map(|count| self.bounded(key, count, max)).transpose()
    }

    pub fn impossible(&self, key: &str, value: impl Display, allowed: impl Display) -> SpecError {
        let value = value.to_string();
        let allowed = allowed.to_string();
        SpecError::Impossible { key: self.key(key), value, allowed }
    }

    pub fn unsupported(&self, key: &str, feature: impl Display) -> SpecError {
        SpecError::Unsupported { key: self.key(key), feature: feature.to_string() }
    }

    pub fn has(&self, name: &str) -> bool {
        let part = split_layer(name, "blk.").map_or(name, |(_, part)| part);
        match self.choices {
            Some(choices) => {
                choices.included.iter().any(|included| included == part || included == name)
            }
            None => self.tensors.borrow().contains_key(name),
        }
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<TensorInfo, SpecError> {
        self.small_tensor(name, &[len])
    }

    pub fn vector_if_any(&self, name: &str, len: usize) -> Result<Option<TensorInfo>, SpecError> {
        self.has(name).then(|| self.vector(name, len)).transpose()
    }

    /// Finds a small tensor that is held as f32, and counts it in the layer's `vector_bytes`.
    pub fn small_tensor(&self, name: &str, dims: &[usize]) -> Result<TensorInfo, SpecError> {
        let tensor = self.tensor(name, dims)?;
        self.vector_bytes.update(|bytes| bytes + tensor.elements() * size_of::<f32>() as u64);
        Ok(tensor)
    }

    /// Finds the matrix `{name}.weight`, with the bias `{name}.bias` if there is one.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Matrix, SpecError> {
        self.first_of_stack(name, 1, rows, columns)
    }

    /// Finds an embedding table, whose rows are looked up and which therefore has no bias.
    pub fn table(&self, name: &str, rows: usize, columns: usize) -> Result<Matrix, SpecError> {
        Ok(Matrix::new(self.tensor(name, &[columns, rows])?, None, rows, columns))
    }

    fn first_of_stack(
        &self,
        name: &str,
        count: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix, SpecError> {
        let tensor = self.tensor(&format!("{name}.weight"), &[columns, rows, count])?;
        let bias = format!("{name}.bias");
        let bias = self.has(&bias).then(|| self.small_tensor(&bias, &[rows, count])).transpose()?;
        Ok(Matrix::new(tensor, bias, rows, columns))
    }

    fn tensor(&self, name: &str, dims: &[usize]) -> Result<TensorInfo, SpecError> {
        let dims: Vec<u64> = dims.iter().map(|&dim| dim as u64).collect();
        let name = name.to_owned();
        let expected = significant(&dims).to_vec();
        let mut tensors = self.tensors.borrow_mut();
        if let Some(choices) = self.choices {
            let ty = choices.type_of(&name, &expected);
            tensors.insert(
                name.clone(),
                Entry { info: TensorInfo::new(&name, ty, &*expected), is_used: false },
            );
        }
        let Some(Entry { info: tensor, is_used }) = tensors.get_mut(&name) else {
            return Err(SpecError::MissingTensor(name));
        };
        if significant(&tensor.dims) != expected {
            return Err(SpecError::WrongShape { name, found: tensor.dims.clone(), expected });
        }
        // Dequantizing nothing checks that the type can be read.
        dequantize(tensor.ty, &[], &mut [])
            .map_err(|error| SpecError::WeightType { name, error })?;
        *is_used = true;
        Ok(tensor.clone())
    }
}

/// Drops outer dimensions of 1, since writers differ on whether they list them.
fn significant(dims: &[u64]) -> &[u64] {
    match dims {
        [inner @ .., 1] if !inner.is_empty() => significant(inner),
        _ => dims,
    }
}

impl LayerReader<'_> {
    /// The whole name of one of the layer's tensors.
    pub fn name(&self, part: &str) -> String {
        format!("blk.{}.{part}", self.index)
    }

    /// Whether the layer has this weight.
    pub fn has(&self, part: &str) -> bool {
        self.file.has(&(self.name(part) + ".weight"))
    }

    /// Reads a key that has one value for all layers, or an array with one value for each.
    pub fn optional<T>(&self, key: &str) -> Result<Option<T>, SpecError>
    where
        T: for<'v> FromValue<'v>,
    {
        let Some(Value::Array(array)) = self.file.metadata.get(&self.file.key(key)) else {
            return self.file.optional(key);
        };
        let value = array.get(self.index).and_then(|value| T::from_value(&value));
        let allowed = || format!("{} for each layer", T::EXPECTED);
        value.map(Some).ok_or_else(|| self.file.impossible(key, array, allowed()))
    }

    /// Reads a size from 1 to `max`, which may differ between layers.
    pub fn count_or(&self, key: &str, default: usize, max: usize) -> Result<usize, SpecError> {
        self.file.bounded(key, self.optional(key)?.unwrap_or(default), max)
    }

    /// Whether this layer has the feature, such as a sliding window, whose layer pattern is in
    /// `key`. The key has a flag for each layer, or a period in which every layer but the last has
    /// the feature. `period` is the default.
    pub fn is_in_pattern(&self, key: &str, period: usize) -> Result<bool, SpecError> {
        match self.file.metadata.get(&self.file.key(key)) {
            Some(Value::Array(_)) => Ok(self.optional(key)? == Some(true)),
            _ => {
                Ok(!(self.index + 1).is_multiple_of(self.file.count_or(key, period, usize::MAX)?))
            }
        }
    }

    pub fn matrix(&self, part: &str, rows: usize, columns: usize) -> Result<Matrix, SpecError> {
        self.stack(part, 1, rows, columns)
    }

    /// Finds a tensor that stacks `count` matrices, and returns the first of them.
    pub fn stack(
        &self,
        part: &str,
        count: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix, SpecError> {
        self.file.first_of_stack(&self.name(part), count, rows, columns)
    }

    /// Finds weights that a file may fuse. They are cut from `fused` if the layer has that tensor,
    /// and otherwise each is a tensor of its own. `parts` gives each one's name and rows.
    pub fn fusable<const N: usize>(
        &self,
        fused: &str,
        parts: [(&str, usize); N],
        count: usize,
        columns: usize,
    ) -> Result<[Matrix; N], SpecError> {
        let sizes = parts.map(|(_, rows)| rows);
        if self.has(fused) {
            return Ok(self.stack(fused, count, sizes.iter().sum(), columns)?.split(1, sizes));
        }
        let matrices = parts.iter().map(|&(part, rows)| self.stack(part, count, rows, columns));
        let matrices = matrices.collect::<Result<Vec<_>, _>>()?;
        Ok(std::array::from_fn(|index| matrices[index].clone()))
    }
}
