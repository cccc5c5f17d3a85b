//! A header as a family sees it: keys within bounds, and tensors of the shapes asked for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;

use covey_formats::{BlockType, FromValue, Header, Metadata, TensorInfo, Value, dequantize};

use super::{Embedding, Head, Layer, Matrix, Spec, SpecError};
use crate::families::Family;
use crate::families::rules::split_layer;

const MAX_LAYERS: usize = 1 << 10;

/// Keys are given without the architecture's prefix, and tensors by their whole names.
pub(crate) struct Reader<'a> {
    architecture: &'static str,
    pub metadata: &'a Metadata,
    /// Whether each tensor has been asked for.
    tensors: RefCell<HashMap<String, (TensorInfo, bool)>>,
    /// When set, a tensor that is asked for comes into being.
    invent: Option<Invention<'a>>,
    /// The small parameters asked for since this was last taken.
    vector_bytes: Cell<u64>,
}

/// What the metadata does not say about a model's tensors.
#[derive(Clone, Copy)]
pub(crate) struct Invention<'a> {
    pub matrices: BlockType,
    pub experts: BlockType,
    /// The optional tensors that exist: by their whole names, or without a prefix if all layers
    /// have them.
    pub included: &'a [String],
}

impl Invention<'_> {
    /// Routers and whatever is not a matrix stay exact.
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
        let tensors = tensors.map(|info| (info.name.clone(), (info.clone(), false)));
        let architecture = family.architecture;
        let tensors = RefCell::new(tensors.collect());
        Self {
            architecture,
            metadata: &header.metadata,
            tensors,
            invent: None,
            vector_bytes: Cell::new(0),
        }
    }

    /// Every tensor that a model of this family and metadata has, in the order of their names.
    pub fn invent_tensors(
        family: &Family,
        metadata: &'a Metadata,
        invention: Invention<'a>,
    ) -> Result<Vec<TensorInfo>, SpecError> {
        let architecture = family.architecture;
        let tensors = RefCell::default();
        let reader = Self {
            architecture,
            metadata,
            tensors,
            invent: Some(invention),
            vector_bytes: Cell::new(0),
        };
        (family.spec)(&reader)?;
        let mut tensors: Vec<_> = reader.tensors.take().into_values().map(|pair| pair.0).collect();
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tensors)
    }

    /// Puts a family's parts together.
    pub fn spec(
        &self,
        embedding: Embedding,
        layer: impl Fn(LayerReader<'_>) -> Result<Layer, SpecError>,
        head: Head,
    ) -> Result<Spec, SpecError> {
        let trained_context = self.count("context_length", u32::MAX as usize)? as u32;
        let count = self.layer_count()?;
        (count..self.count("block_count", MAX_LAYERS)?)
            .for_each(|index| self.ignore(&format!("blk.{index}.")));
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

    /// Blocks beyond these draft further tokens.
    pub fn layer_count(&self) -> Result<usize, SpecError> {
        let blocks = self.count("block_count", MAX_LAYERS)?;
        let drafting = self.optional("nextn_predict_layers")?.unwrap_or(0);
        self.bounded("block_count", blocks.saturating_sub(drafting), MAX_LAYERS)
    }

    /// Allows tensors whose names begin so to go unused.
    pub fn ignore(&self, prefix: &str) {
        for (name, (_, used)) in self.tensors.borrow_mut().iter_mut() {
            *used |= name.starts_with(prefix);
        }
    }

    pub fn refuse_unused(&self) -> Result<(), SpecError> {
        let tensors = self.tensors.borrow();
        match tensors.iter().filter(|(_, (_, used))| !used).map(|(name, _)| name).min() {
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

    /// A size from 1 to `most`.
    pub fn count(&self, key: &str, most: usize) -> Result<usize, SpecError> {
        self.bounded(key, self.metadata.required(&self.key(key))?, most)
    }

    pub fn count_or(&self, key: &str, default: usize, most: usize) -> Result<usize, SpecError> {
        self.bounded(key, self.optional(key)?.unwrap_or(default), most)
    }

    pub fn bounded(&self, key: &str, count: usize, most: usize) -> Result<usize, SpecError> {
        if (1..=most).contains(&count) {
            Ok(count)
        } else {
            Err(self.impossible(key, count, format!("from 1 to {most}")))
        }
    }

    /// A finite number above 0.
    pub fn positive(&self, key: &str) -> Result<f32, SpecError> {
        let value: f32 = self.metadata.required(&self.key(key))?;
        if value.is_finite() && value > 0.0 {
            Ok(value)
        } else {
            Err(self.impossible(key, value, "above 0"))
        }
    }

    /// As [`positive`](Self::positive), unless the key is absent or 0, which llama.cpp takes as unset.
    pub fn positive_or(&self, key: &str, default: f32) -> Result<f32, SpecError> {
        match self.optional::<f32>(key)? {
            None | Some(0.0) => Ok(default),
            Some(_) => self.positive(key),
        }
    }

    /// As [`positive`](Self::positive), with absent and 0 as none.
    pub fn positive_if_any(&self, key: &str) -> Result<Option<f32>, SpecError> {
        Ok(Some(self.positive_or(key, 0.0)?).filter(|&value| value > 0.0))
    }

    /// As [`count`](Self::count), with absent and 0 as none.
    pub fn count_if_any(&self, key: &str, most: usize) -> Result<Option<usize>, SpecError> {
        let count = self.optional(key)?.filter(|&count| count > 0);
        count.map(|count| self.bounded(key, count, most)).transpose()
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
        match self.invent {
            Some(invention) => invention.included.iter().any(|it| it == part || it == name),
            None => self.tensors.borrow().contains_key(name),
        }
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<TensorInfo, SpecError> {
        self.small(name, &[len])
    }

    pub fn vector_if_any(&self, name: &str, len: usize) -> Result<Option<TensorInfo>, SpecError> {
        self.has(name).then(|| self.vector(name, len)).transpose()
    }

    /// A tensor that is held as f32.
    pub fn small(&self, name: &str, dims: &[usize]) -> Result<TensorInfo, SpecError> {
        let tensor = self.tensor(name, dims)?;
        self.vector_bytes.update(|bytes| bytes + tensor.elements() * size_of::<f32>() as u64);
        Ok(tensor)
    }

    /// `name` lacks its `.weight`. The matrix has the bias of the same name, if there is one.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Matrix, SpecError> {
        self.first_of_stack(name, 1, rows, columns)
    }

    /// A matrix whose rows are looked up, and which so has no bias.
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
        let bias = self.has(&bias).then(|| self.small(&bias, &[rows, count])).transpose()?;
        Ok(Matrix::new(tensor, bias, rows, columns))
    }

    fn tensor(&self, name: &str, dims: &[usize]) -> Result<TensorInfo, SpecError> {
        let dims: Vec<u64> = dims.iter().map(|&dim| dim as u64).collect();
        let name = name.to_owned();
        let expected = significant(&dims).to_vec();
        let mut tensors = self.tensors.borrow_mut();
        if let Some(invention) = self.invent {
            let ty = invention.type_of(&name, &expected);
            tensors.insert(name.clone(), (TensorInfo::new(&name, ty, &*expected), false));
        }
        let Some((tensor, used)) = tensors.get_mut(&name) else {
            return Err(SpecError::MissingTensor(name));
        };
        if significant(&tensor.dims) != expected {
            return Err(SpecError::WrongShape { name, found: tensor.dims.clone(), expected });
        }
        dequantize(tensor.ty, &[], &mut [])
            .map_err(|error| SpecError::WeightType { name, error })?;
        *used = true;
        Ok(tensor.clone())
    }
}

/// Writers differ on whether they list outer dimensions of 1.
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

    /// A key that is one value for all layers, or an array with one for each.
    pub fn optional<T>(&self, key: &str) -> Result<Option<T>, SpecError>
    where
        T: for<'v> FromValue<'v>,
    {
        let Some(Value::Array(array)) = self.file.metadata.get(&self.file.key(key)) else {
            return self.file.optional(key);
        };
        let own = array.get(self.index).and_then(|value| T::from_value(&value));
        let allowed = || format!("{} for each layer", T::EXPECTED);
        own.map(Some).ok_or_else(|| self.file.impossible(key, array, allowed()))
    }

    /// A size from 1 to `most`, which may differ between layers.
    pub fn count_or(&self, key: &str, default: usize, most: usize) -> Result<usize, SpecError> {
        self.file.bounded(key, self.optional(key)?.unwrap_or(default), most)
    }

    /// Whether the layer is of the commoner of two kinds. The key has a flag for each layer, or a
    /// period whose last layer is of the other kind.
    pub fn is_common(&self, key: &str, period: usize) -> Result<bool, SpecError> {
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

    /// The first of `count` matrices that lie one after another in a tensor.
    pub fn stack(
        &self,
        part: &str,
        count: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix, SpecError> {
        self.file.first_of_stack(&self.name(part), count, rows, columns)
    }

    /// Stacks of these numbers of rows: the parts of `fused` if the layer has it, or else each its
    /// own tensor.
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
        let each = parts.iter().map(|&(part, rows)| self.stack(part, count, rows, columns));
        let each = each.collect::<Result<Vec<_>, _>>()?;
        Ok(std::array::from_fn(|index| each[index].clone()))
    }
}
