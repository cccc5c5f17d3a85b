//! One GGUF tensor, from its family's rule and the checkpoint's tensors.

use std::collections::HashSet;

use covey_formats::{BlockType, TensorInfo, quantize};
use covey_model::families::Settings;
use covey_model::families::rules::{EXPERT, Pick, Picker, Rule};
use safetensors::Dtype;

use crate::ConvertError;
use crate::shards::Shards;
use crate::values::{SCALE_SUFFIXES, Values};

/// Takes the tensor's bytes, in pieces.
pub(crate) type Sink<'a> = dyn FnMut(&[u8]) -> Result<(), ConvertError> + 'a;

/// Values converted at once, unless a row is longer or the matrix must be transposed.
const PIECE: usize = 1 << 18;
/// What the name of an MXFP4 tensor gains to name its codes and its scales.
const PACKED_SUFFIXES: [&str; 2] = ["_blocks", "_scales"];

/// How to make one tensor.
pub(crate) struct Recipe<'a> {
    settings: &'a Settings,
    info: &'a TensorInfo,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Computed(&'a [f32]),
    /// One tensor with all matrices of the stack, or one for each.
    Tensors(&'static Rule, Vec<String>),
}

/// Which of its source's values each matrix of a stack takes.
struct View {
    rows: Pick,
    columns: Pick,
    /// In each source tensor.
    matrices: usize,
}

impl<'a> Recipe<'a> {
    /// Takes the first rule whose source is among `names`.
    pub fn find(
        settings: &'a Settings,
        info: &'a TensorInfo,
        names: &HashSet<String>,
    ) -> Result<Self, ConvertError> {
        if let Some(values) = settings.computed(&info.name) {
            return Ok(Self { settings, info, origin: Origin::Computed(values) });
        }
        let suffix = if info.ty == BlockType::Mxfp4 { PACKED_SUFFIXES[0] } else { "" };
        let mut first_absent = None;
        let sources = settings.family().tensors.iter().copied().flatten().flat_map(|rule| {
            let names = rule.source_of(&info.name).map(|name| settings.spellings(name));
            names.into_iter().flatten().map(move |name| (rule, name))
        });
        for (rule, name) in sources {
            let count = if name.contains(EXPERT) { dim(info, 2) } else { 1 };
            let sources: Vec<_> =
                (0..count).map(|i| name.replace(EXPERT, &i.to_string())).collect();
            match sources.iter().map(|name| format!("{name}{suffix}")).find(|n| !names.contains(n))
            {
                None => return Ok(Self { settings, info, origin: Origin::Tensors(rule, sources) }),
                absent => first_absent = first_absent.or(absent),
            }
        }
        Err(ConvertError::absent(first_absent.as_ref().unwrap_or(&info.name)))
    }

    /// Every name that the checkpoint may have for this tensor's sake.
    pub fn consumed(&self) -> impl Iterator<Item = String> {
        let sources = match &self.origin {
            Origin::Computed(_) => &[][..],
            Origin::Tensors(_, sources) => sources,
        };
        let suffixes = || [""].into_iter().chain(SCALE_SUFFIXES).chain(PACKED_SUFFIXES);
        sources.iter().flat_map(move |name| suffixes().map(move |suffix| format!("{name}{suffix}")))
    }

    /// Checks the sources' shapes, after which no read can miss its tensor.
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
                let [codes, scales] = PACKED_SUFFIXES.map(|suffix| format!("{name}{suffix}"));
                expect(&codes, &[matrices, rows.of, columns.of / 32, 16], true)?;
                expect(&scales, &[matrices, rows.of, columns.of / 32], true)
            }
            (_, true) => expect(name, &[matrices, columns.of, rows.of], false),
            (_, false) => expect(name, &[matrices, rows.of, columns.of], false),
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
                    piece.iter_mut().for_each(|value| *value = map(*value));
                }
                // The limit also catches what is not a number, and what would become infinite.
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
            None => Pick::new(len, len, |place| place),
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
    /// Hands `emit` the picked values in order, some whole rows at a time.
    fn gather(
        &self,
        rule: &Rule,
        values: &mut Values<'_>,
        mut emit: impl FnMut(&mut [f32]) -> Result<(), ConvertError>,
    ) -> Result<(), ConvertError> {
        let Self { rows, columns, matrices } = self;
        let mut source = Vec::new();
        let mut piece = Vec::new();
        for first in (0..*matrices).map(|matrix| matrix * rows.of * columns.of) {
            if rule.transposed {
                source.resize(rows.of * columns.of, 0.0);
                values.read(first, &mut source)?;
            }
            for group in rows.places.chunks((PIECE / columns.of).max(1)) {
                piece.clear();
                if rule.transposed {
                    for row in group {
                        piece.extend(columns.places.iter().map(|at| source[at * rows.of + row]));
                    }
                } else {
                    for run in group.chunk_by(|row, next| row + 1 == *next) {
                        source.resize(run.len() * columns.of, 0.0);
                        values.read(first + run[0] * columns.of, &mut source)?;
                        for row in source.chunks(columns.of) {
                            piece.extend(columns.places.iter().map(|&at| row[at]));
                        }
                    }
                }
                emit(&mut piece)?;
            }
        }
        Ok(())
    }

    /// Moves MXFP4 codes to GGUF's places, unchanged. A checkpoint has values `2i` and `2i + 1` in
    /// byte `i` and its scales apart. A GGUF block is the scale, then `i` and `i + 16` in byte `i`.
    fn repack(&self, shards: &Shards, name: &str, sink: &mut Sink<'_>) -> Result<(), ConvertError> {
        let open = |suffix| shards.get(&format!("{name}{suffix}"))?.open();
        let all_codes = open(PACKED_SUFFIXES[0])?;
        let all_scales = open(PACKED_SUFFIXES[1])?;
        let blocks = self.columns.of / 32;
        let mut codes = vec![0; 16 * blocks];
        let mut scales = vec![0; blocks];
        let mut bytes = Vec::new();
        for matrix in 0..self.matrices {
            bytes.clear();
            for row in self.rows.places.iter().map(|row| matrix * self.rows.of + row) {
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
