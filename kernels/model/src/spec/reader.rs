//! A header as a family sees it: keys within bounds, and tensors of the shapes asked for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;

use covey_backend::WeightShape;
use covey_formats::{BlockType, FromValue, Header, Metadata, TensorInfo, dequantize};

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
}

/// What the metadata does not say about a model's tensors.
#[derive(Clone, Copy)]
pub(crate) struct Invention<'a> {
    pub matrices: BlockType,
    pub experts: BlockType,
    /// The optional tensors that exist, without any layer's prefix.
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
        let tensors = header.tensors.iter().map(|info| (info.name.clone(), (info.clone(), false)));
        let (architecture, tensors) = (family.architecture, RefCell::new(tensors.collect()));
        Self { architecture, metadata: &header.metadata, tensors, invent: None }
    }

    /// Every tensor that a model of this family and metadata has, in the order of their names.
    pub fn invent_tensors(
        family: &Family,
        metadata: &'a Metadata,
        invention: Invention<'a>,
    ) -> Result<Vec<TensorInfo>, SpecError> {
        let (architecture, tensors) = (family.architecture, RefCell::default());
        let reader = Self { architecture, metadata, tensors, invent: Some(invention) };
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
        let layers = (0..self.count("block_count", MAX_LAYERS)?)
            .map(|index| layer(LayerReader { file: self, index }))
            .collect::<Result<_, _>>()?;
        Ok(Spec { architecture: self.architecture, trained_context, embedding, layers, head })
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

    pub fn impossible(&self, key: &str, value: impl Display, allowed: impl Display) -> SpecError {
        let (value, allowed) = (value.to_string(), allowed.to_string());
        SpecError::Impossible { key: self.key(key), value, allowed }
    }

    pub fn unsupported(&self, key: &str, feature: impl Display) -> SpecError {
        SpecError::Unsupported { key: self.key(key), feature: feature.to_string() }
    }

    /// Refuses a model in which this key is above 0.
    pub fn refuse(&self, key: &str, feature: &str) -> Result<(), SpecError> {
        match self.optional::<usize>(key)? {
            None | Some(0) => Ok(()),
            Some(_) => Err(self.unsupported(key, feature)),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        let part = split_layer(name, "blk.").map_or(name, |(_, part)| part);
        match self.invent {
            Some(invention) => invention.included.iter().any(|included| included == part),
            None => self.tensors.borrow().contains_key(name),
        }
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<TensorInfo, SpecError> {
        self.tensor(name, &[len])
    }

    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Matrix, SpecError> {
        self.first_of_stack(name, 1, rows, columns)
    }

    fn first_of_stack(
        &self,
        name: &str,
        count: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix, SpecError> {
        let tensor = self.tensor(name, &[columns, rows, count])?;
        Ok(Matrix { shape: WeightShape { ty: tensor.ty, rows, columns }, first_row: 0, tensor })
    }

    fn tensor(&self, name: &str, dims: &[usize]) -> Result<TensorInfo, SpecError> {
        let dims: Vec<u64> = dims.iter().map(|&dim| dim as u64).collect();
        let (name, expected) = (name.to_owned(), significant(&dims).to_vec());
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
    /// The whole name of one of the layer's weights.
    pub fn name(&self, part: &str) -> String {
        format!("blk.{}.{part}.weight", self.index)
    }

    pub fn matrix(&self, part: &str, rows: usize, columns: usize) -> Result<Matrix, SpecError> {
        self.file.matrix(&self.name(part), rows, columns)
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
}
