//! Measures how long a model's layers and head take on a backend. The weights are random ones of the
//! true types and shapes, so that a node can answer before it has fetched anything.
//!
//! - `attention`: the time that each cached token adds to a layer.
//! - `estimate`, `rates`: the same times for a CPU that is only described.
//! - `runs`: what every measurement shares.

mod attention;
mod estimate;
mod rates;
mod runs;

use std::ops::ControlFlow;
use std::time::Instant;

use covey_backend::{Backend, KvType, PAGE_TOKENS, WeightLayout, WeightShape};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use self::estimate::Estimator;
pub use self::estimate::{Limits, attention_operations, matrix_operations};
use self::runs::{CHUNK_ROWS, PREFILL_ROWS, WORKING_SET_BYTES, median_us};
pub use self::runs::{DepthTime, LayerTime};
use crate::executor::head::Head;
use crate::executor::kv::LayerState;
use crate::executor::layer::Layer;
use crate::executor::load::Loader;
use crate::executor::weight_bytes::{layer_bytes, matrix_bytes};
use crate::executor::workspace::Workspace;
use crate::spec::{self, Spec};
use crate::synthetic::RandomSource;
use crate::{CacheLayout, ExpertLocation, LoadError, Readout, Sampling, Span};

/// The page table of the one sequence that is timed.
const PAGES: [u32; 3] = [0, 1, 2];

/// Decode is timed at this position, which is the middle of a short answer.
const DECODE_POSITION: usize = 64;

/// The prefill chunk starts at this position, and so lies in the middle of a 512-token prompt.
const PREFILL_POSITION: usize = 224;

/// The times of a model's layers and head on one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Timing {
    /// The times of each layer.
    pub layers: Vec<LayerTime>,
    /// The time to compute one row of logits and sample a token from it.
    pub head_us: f64,
}

impl Timing {
    /// Estimates the times on a CPU from its roofline alone, with no measurement. `backend` sizes the
    /// weights, which it holds in `layout`.
    pub fn estimate<B: Backend>(
        backend: &B,
        layout: WeightLayout,
        spec: &Spec,
        kv_type: KvType,
        limits: Limits,
    ) -> Self {
        let estimator = Estimator { backend, layout, kv_type, limits };
        let layers = spec.layers.iter().map(|layer| estimator.layer(layer)).collect();
        Self { layers, head_us: estimator.decode_us(&spec.head.output) }
    }

    /// Times each distinct kind of layer, and the head, holding at most `budget_bytes` of weights.
    /// The call blocks for a fraction of a second for each kind.
    pub fn measure<B: Backend>(
        backend: &B,
        spec: &Spec,
        kv_type: KvType,
        budget_bytes: u64,
    ) -> Result<Self, LoadError> {
        let bench = Bench { backend, spec, kv_type, budget_bytes, source: RandomSource::default() };
        let shapes = |layer: &spec::Layer| -> Vec<WeightShape> {
            layer.matrices().iter().map(|usage| usage.matrix.shape).collect()
        };
        let mut layers = once_for_each_kind(spec, shapes, |layer| bench.layer(layer))?;
        let heads_and_state = |layer: &spec::Layer| {
            let heads = layer.mixer.attention().map(|attention| attention.heads);
            (heads, layer.mixer.exact_state(kv_type.float()))
        };
        let depths = once_for_each_kind(spec, heads_and_state, |layer| {
            attention::measure(backend, spec, &layer.mixer, kv_type, budget_bytes)
        })?;
        for (layer, per_cached_token) in layers.iter_mut().zip(depths) {
            layer.per_cached_token = per_cached_token;
        }
        Ok(Self { layers, head_us: bench.head()? })
    }
}

/// Returns a measurement for each layer. Only the first layer of each kind is measured.
fn once_for_each_kind<K: PartialEq, T: Copy>(
    spec: &Spec,
    kind: impl Fn(&spec::Layer) -> K,
    measure: impl Fn(&spec::Layer) -> Result<T, LoadError>,
) -> Result<Vec<T>, LoadError> {
    let kinds: Vec<_> = spec.layers.iter().map(kind).collect();
    let mut results = Vec::new();
    for (layer, kind) in spec.layers.iter().zip(&kinds) {
        let alike = kinds.iter().zip(&results).find(|(other, _)| *other == kind);
        results.push(match alike {
            Some((_, &result)) => result,
            None => measure(layer)?,
        });
    }
    Ok(results)
}

/// Loads parts of one model with random weights, and times them.
struct Bench<'a, B> {
    backend: &'a B,
    spec: &'a Spec,
    kv_type: KvType,
    budget_bytes: u64,
    source: RandomSource,
}

impl<B: Backend> Bench<'_, B> {
    fn load<T>(&self, load: impl FnOnce(&mut Loader<'_, B>) -> T) -> T {
        let backend = self.backend;
        let source = &self.source;
        let context = PAGE_TOKENS as u32;
        let on_read = &mut |_| ControlFlow::Continue(());
        load(&mut Loader { backend, source, context, experts: ExpertLocation::WithLayer, on_read })
    }

    fn layer(&self, whole: &spec::Layer) -> Result<LayerTime, LoadError> {
        let backend = self.backend;
        let budget = self.budget_bytes;
        let room = WORKING_SET_BYTES.min(budget);
        // A layer is timed with fewer experts, to save memory and time. With half the experts and half
        // the rows, each expert still gets as many rows as in a real chunk.
        let mut part = whole.clone();
        let mut rows = CHUNK_ROWS;
        while (rows > PREFILL_ROWS || layer_bytes(backend, &part)? > room)
            && part.feed_forward.halve_experts()
        {
            rows /= 2;
        }
        let rows = rows.clamp(PREFILL_ROWS / 4, PREFILL_ROWS);
        let needed = layer_bytes(backend, &part)?;
        if needed > budget {
            return Err(LoadError::Budget { needed, budget });
        }
        let copies = ((room / needed) as usize).clamp(1, self.spec.layers.len());
        let layout = CacheLayout::simple(PAGES.len() as u32);
        let tables = &layout.simple_tables(&PAGES);
        let mut layers = Vec::new();
        for _ in 0..copies {
            let state = LayerState::new(backend, part.mixer.states(self.kv_type), &layout)?;
            layers.push((self.load(|loader| Layer::load(loader, &part))?, state));
        }

        let mut work = Workspace::new(backend);
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut run = |layers: &mut [(Layer<B>, LayerState<B>)], position: usize, rows: usize| {
            let position = position as u32;
            let tokens = &vec![0; rows];
            work.begin(&[Span { position, tokens, tables, ..Span::default() }]);
            self.fill(&mut work, rows, &mut rng);
            let start = Instant::now();
            for (layer, state) in layers.iter_mut() {
                if let Some(input) = whole.per_layer_embedding() {
                    let width = input.gate.shape.rows;
                    backend.upload(&vec![0.5; rows * width], width, &mut work.per_layer_rows);
                }
                layer.run(backend, state, &mut work);
            }
            work.read_activations(backend, &[]);
            start.elapsed().div_f64((layers.len() * rows) as f64)
        };
        // A batch is bound by arithmetic, so one copy shows its speed.
        let prefill_us = median_us(|| run(&mut layers[..1], PREFILL_POSITION, rows));
        let decode_us = median_us(|| run(&mut layers, DECODE_POSITION, 1));
        Ok(LayerTime { decode_us, prefill_us, ..LayerTime::default() })
    }

    /// A head's time is in proportion to its rows, so a large one is timed in part.
    fn head(&self) -> Result<f64, LoadError> {
        let mut part = self.spec.head.clone();
        let bytes = matrix_bytes(self.backend, &part.output)?;
        let parts = bytes.div_ceil(WORKING_SET_BYTES.min(self.budget_bytes).max(1));
        part.output.shape.rows = part.output.shape.rows.div_ceil(parts as usize);
        let head = self.load(|loader| Head::load(loader, &part))?;
        let sampling = Sampling { temperature: 1.0, top_k: 40, ..Sampling::default() };
        let tables = &[crate::BlockTable::pages(&[0])];
        let spans =
            [Span { tokens: &[0], tables, readout: Readout::sample(sampling), ..Span::default() }];
        let mut work = Workspace::new(self.backend);
        work.begin(&spans);
        self.fill(&mut work, 1, &mut Xoshiro256PlusPlus::seed_from_u64(0));
        work.keep_output_rows(self.backend);
        let part_us = median_us(|| {
            let start = Instant::now();
            head.answer(self.backend, &mut work, &spans);
            start.elapsed()
        });
        Ok(part_us * parts as f64)
    }

    /// Gives the workspace `rows` rows of random activations.
    fn fill(&self, work: &mut Workspace<B>, rows: usize, rng: &mut Xoshiro256PlusPlus) {
        let width = self.spec.hidden_size();
        let values: Vec<_> = (0..rows * width).map(|_| rng.random::<f32>() - 0.5).collect();
        self.backend.upload(&values, width, &mut work.residual);
        self.backend.upload(&values, width, &mut work.embedded);
    }
}
