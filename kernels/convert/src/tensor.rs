//! Makes one GGUF tensor from its family's rule and the checkpoint's tensors.

use std::collections::HashSet;

use covey_formats::{BlockType, TensorInfo, quantize};
use covey_model::families::Settings;
use covey_model::families::rules::{EXPERT, Pick, Picker, Rule};
use safetensors::Dtype;

use crate::ConvertError;
use crate::shards::Shards;
use crate::values::{SCALE_SUFFIXES, Values};

/// A function that takes the tensor's bytes, in pieces.
pub(crate) type Sink<'a> = dyn FnMut(&[u8]) -> Result<(), ConvertError> + 'a;

/// This many values are converted at once, unless a row is longer or the matrix must be transposed.
const PIECE_VALUES: usize = 1 << 18;
/// A checkpoint stores an MXFP4 tensor as two, whose names end in these suffixes.
const MXFP4_CODES_SUFFIX: &str = "_blocks";
const MXFP4_SCALES_SUFFIX: &str = "_scales";

/// How to make one tensor.
pub(crate) struct Recipe<'a> {
    settings: &'a Settings,
    info: &'a TensorInfo,
    origin: Origin<'a>,
}

enum Origin<'a> {
    /// The values are computed from the settings.
    Computed(&'a [f32]),
    /// The values come from one source tensor that has all the matrices of the stack, or from one
    /// source for each matrix.
    Tensors(&'static Rule, Vec<String>),
}

/// Which of its source's values each matrix of a stack takes.
struct View {
    rows: Pick,
    columns: Pick,
    /// The number of matrices in each source tensor.
    matrices: usize,
}

impl<'a> Recipe<'a> {
    /// Finds the first of the family's rules whose source is among `names`.
    pub fn find(
        settings: &'a Settings,
        info: &'a TensorInfo,
        names: &HashSet<String>,
    ) -> Result<Self, ConvertError> {
        if let Some(values) = settings.computed(&info.name) {
            return Ok(Self { settings, info, origin: Origin::Computed(values) });
        }
        let suffix = if info.ty == BlockType::Mxfp4 { MXFP4_CODES_SUFFIX } else { "" };
        let mut first_absent = None;
        let sources = settings.family().tensors.iter().copied().flatten().flat_map(|rule| {
            let names = rule.source_of(&info.name).map(|name| settings.checkpoint_names(name));
            names.into_iter().flatten().map(move |name| (rule, name))
        });
        for (rule, name) in sources {
            let count = if name.contains(EXPERT) { dim(info, 2) } else { 1 };
            let sources: Vec<_> =
                (0..count).map(|i| name.replace(EXPERT, &i.to_string())).collect();
            match sources
                .iter()
                .map(|name| format!("{name}{suffix}"))
                .find(|name| !names.contains(name))
            {
                None => return Ok(Self { settings, info, origin: Origin::Tensors(rule, sources) }),
                absent => first_absent = first_absent.or(absent),
            }
        }
        Err(ConvertError::absent(first_absent.as_ref().unwrap_or(&info.name)))
    }

    /// Lists every name in the checkpoint that this tensor accounts for.
    pub fn consumed(&self) -> impl Iterator<Item = String> {
        let sources = match &self.origin {
            Origin::Computed(_) => &[][..],
            Origin::Tensors(_, sources) => sources,
        };
        let suffixes = || {
            [""].into_iter().chain(SCALE_SUFFIXES).chain([MXFP4_CODES_SUFFIX, MXFP4_SCALES_SUFFIX])
        };
        sources.iter().flat_map(move |name| suffixes().map(move |suffix| format!("{name}{suffix}")))
    }

    /// Checks the sources' shapes, after which no read can run outside its tensor.
    pub fn check(&self, shards: &Shards) -> Result<(), ConvertError> {
        let Origin::Tensors(rule, sources) = &self.origin else { return Ok(()) };
        let View { rows, columns, matrices } = self.view(rule, sources);
        let expect = |name: &str, expected: &[usize], is_packed: bool| {
            let stored = shards.get(name)?;
            let fits = stored.elements() == expected.iter().product::<usize>()
                && stored.shape.last().unwrap_or(&1) == &expected[expected.len() - 1]
                && is_packed == (stored.dtype == Dtype::U8);
            let dtype = stored.dtype;
            let shape = &stored.shape;
            let problem = || {
                let expected: Vec<_> = expected.iter().skip_while(|&&dim| dim == 1).collect();
                format!("is {dtype:?} {shape:?}, but config.json implies the shape {expected:?}")
            };
            if fits { Ok(()) } else { Err(ConvertError::tensor(&stored.name, problem())) }
        };
        sources.iter().try_for_each(|name| match (self.info.ty, rule.transposed) {
            (BlockType::Mxfp4, _) => {
                let codes = format!("{name}{MXFP4_CODES_SUFFIX}");
                let scales = format!("{name}{MXFP4_SCALES_SUFFIX}");
                expect(&codes, &[matrices, rows.source_len, columns.source_len / 32, 16], true)?;
                expect(&scales, &[matrices, rows.source_len, columns.source_len / 32], true)
            }
            (_, true) => expect(name, &[matrices, columns.source_len, rows.source_len], false),
            (_, false) => expect(name, &[matrices, rows.source_len, columns.source_len], false),
        })
    }

    pub fn write(&self, shards: &Shards, sink: &mut Sink<'_>) -> Result<(), ConvertError> {
        let mut bytes = Vec::new();
        let (rule, sources) = match &self.origin {
            Origin::Tensors(rule, sources) => (rule, sources),
            Origin::Computed(values) => {
                quantize(self.info.ty, values, &mut bytes)?;
                return sink(&bytes);
            }
        };
        let view = self.view(rule, sources);
        for name in sources {
            if self.info.ty == BlockType::Mxfp4 {
                view.repack(shards, name, sink)?;
                continue;
            }
            let mut values = Values::open(shards, name, self.settings.scale_block())?;
            view.gather(rule, &mut values, |piece| {
                if let Some(map) = rule.map {
                    for value in piece.iter_mut() {
                        *value = map(*value);
                    }
                }
                // The comparison also catches NaN, and values that would round to infinity.
                let limit = if self.info.ty == BlockType::F16 { 65_520.0 } else { f32::INFINITY };
                if !piece.iter().fold(true, |fine, value| fine & (value.abs() < limit)) {
                    let ty = self.info.ty;
                    let problem = format!("has a value that {ty} cannot hold; try bf16");
                    return Err(ConvertError::tensor(name, problem));
                }
                bytes.clear();
                quantize(self.info.ty, piece, &mut bytes)?;
                sink(&bytes)
            })?;
        }
        Ok(())
    }

    fn view(&self, rule: &Rule, sources: &[String]) -> View {
        let pick = |picker: Option<Picker>, len| match picker {
            Some(picker) => picker(self.settings, len),
            None => Pick::new(len, len, |index| index),
        };
        let is_bias = self.info.name.ends_with(".bias");
        let (rows, columns) = if is_bias { (None, rule.rows) } else { (rule.rows, rule.columns) };
        View {
            rows: pick(rows, dim(self.info, 1)),
            columns: pick(columns, dim(self.info, 0)),
            matrices: dim(self.info, 2) / sources.len(),
        }
    }
}

fn dim(info: &TensorInfo, axis: usize) -> usize {
    info.dims.get(axis).map_or(1, |&dim| dim as usize)
}

impl View {
    /// Calls `emit` with the picked values in order, some whole rows at a time.
    fn gather(
        &self,
        rule: &Rule,
        values: &mut Values<'_>,
        mut emit: impl FnMut(&mut [f32]) -> Result<(), ConvertError>,
    ) -> Result<(), ConvertError> {
        let Self { rows, columns, matrices } = self;
        let mut source = Vec::new();
        let mut piece = Vec::new();
        for first in (0..*matrices).map(|matrix| matrix * rows.source_len * columns.source_len) {
            if rule.transposed {
                source.resize(rows.source_len * columns.source_len, 0.0);
                values.read(first, &mut source)?;
            }
            for group in rows.indices.chunks((PIECE_VALUES / columns.source_len).max(1)) {
                piece.clear();
                if rule.transposed {
                    for row in group {
                        piece.extend(
                            columns.indices.iter().map(|at| source[at * rows.source_len + row]),
                        );
                    }
                } else {
                    for run in group.chunk_by(|row, next| row + 1 == *next) {
                        source.resize(run.len() * columns.source_len, 0.0);
                        values.read(first + run[0] * columns.source_len, &mut source)?;
                        for row in source.chunks(columns.source_len) {
                            piece.extend(columns.indices.iter().map(|&at| row[at]));
                        }
                    }
                }
                emit(&mut piece)?;
            }
        }
        Ok(())
    }

    /// Rearranges MXFP4 codes into GGUF's layout without changing them. A checkpoint has values
    /// `2i` and `2i + 1` in byte `i`, and its scales in another tensor. A GGUF block has the scale,
    /// and then values `i` and `i + 16` in byte `i`.
    fn repack(&self, shards: &Shards, name: &str, sink: &mut Sink<'_>) -> Result<(), ConvertError> {
        let open = |suffix| shards.get(&format!("{name}{suffix}"))?.open();
        let all_codes = open(MXFP4_CODES_SUFFIX)?;
        let all_scales = open(MXFP4_SCALES_SUFFIX)?;
        let blocks = self.columns.source_len / 32;
        let mut codes = vec![0; 16 * blocks];
        let mut scales = vec![0; blocks];
        let mut bytes = Vec::new();
        for matrix in 0..self.matrices {
            bytes.clear();
            for row in self.rows.indices.iter().map(|row| matrix * self.rows.source_len + row) {
                all_codes.read(row * codes.len(), &mut codes)?;
                all_scales.read(row * blocks, &mut scales)?;
                for (codes, &scale) in codes.chunks(16).zip(&scales) {
                    let code = |i: usize| (codes[i / 2] >> (i % 2 * 4)) & 15;
                    bytes.push(scale);
                    bytes.extend((0..16).map(|i| code(i) | code(i + 16) << 4));
                }
            }
            sink(&bytes)?;
        }
        Ok(())
    }
}
