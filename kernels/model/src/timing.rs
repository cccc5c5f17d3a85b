//! Measures how long a model's layers and head take on a backend. The weights are random ones of the
//! true types and shapes, so that a node can answer before it has fetched anything.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use covey_backend::{Backend, KvType, PAGE_TOKENS, WeightShape};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::executor::head::Head;
use crate::executor::kv::LayerState;
use crate::executor::layer::Layer;
use crate::executor::load::Loader;
use crate::executor::weight_bytes::{layer_bytes, matrix_bytes};
use crate::executor::workspace::Workspace;
use crate::spec::{self, Spec};
use crate::synthetic::RandomSource;
use crate::{CacheLayout, ExpertLocation, LoadError, Readout, Sampling, Span};

/// This many bytes of weights are timed at once, unless the model has fewer. They then come from
/// memory, as a whole model's do, and not from the processor's caches.
const WORKING_SET_BYTES: u64 = 128 << 20;

/// The page table of the one sequence that is timed.
const PAGES: [u32; 3] = [0, 1, 2];

/// Prefill is timed on a chunk of this many tokens.
const PREFILL_ROWS: usize = 64;

/// Decode is timed at this position, which is the middle of a short answer.
const DECODE_POSITION: usize = 64;

/// The prefill chunk starts at this position, and so lies in the middle of a 512-token prompt.
const PREFILL_POSITION: usize = 224;

/// A time is the median of this many runs, or of as many as start within `TIME_LIMIT`.
const RUNS: usize = 25;
const TIME_LIMIT: Duration = Duration::from_millis(250);

/// An estimate assumes that the CPU kernels reach these shares of a machine's memory bandwidth and
/// of its int8 peak.
const BANDWIDTH_SHARE: f64 = 0.6;
const PEAK_SHARE: f64 = 0.45;

/// The times of a model's layers and head on one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Timing {
    /// The times of each layer.
    pub layers: Vec<LayerTime>,
    /// The time to compute one row of logits and sample a token from it.
    pub head_us: f64,
}

/// One layer's times, near the start of a sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerTime {
    /// The time of one token alone.
    pub decode_us: f64,
    /// One token's share of the time of a large batch.
    pub prefill_us: f64,
}

impl Timing {
    /// Estimates the times on a CPU from its roofline alone, with no measurement.
    pub fn estimate(
        spec: &Spec,
        read_bytes_per_second: f64,
        int8_operations_per_second: f64,
    ) -> Self {
        let read_us = 1e6 / (BANDWIDTH_SHARE * read_bytes_per_second);
        let operation_us = 1e6 / (PEAK_SHARE * int8_operations_per_second);
        let layer = |layer: &spec::Layer| {
            let weights = |usage: &spec::MatrixUse| {
                usage.read * usage.matrix.shape.rows * usage.matrix.shape.columns
            };
            let prefill_us =
                2.0 * layer.matrices().iter().map(weights).sum::<usize>() as f64 * operation_us;
            LayerTime {
                decode_us: prefill_us.max(layer.read_bytes_per_token() as f64 * read_us),
                prefill_us,
            }
        };
        let head_us = spec.head.output.file_bytes() as f64 * read_us;
        Self { layers: spec.layers.iter().map(layer).collect(), head_us }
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
        let kind = |layer: &spec::Layer| -> Vec<WeightShape> {
            layer.matrices().iter().map(|usage| usage.matrix.shape).collect()
        };
        let kinds: Vec<_> = spec.layers.iter().map(kind).collect();
        let mut layers = Vec::new();
        for (layer, kind) in spec.layers.iter().zip(&kinds) {
            let alike = kinds.iter().zip(&layers).find(|(other, _)| *other == kind);
            layers.push(match alike {
                Some((_, &time)) => time,
                None => bench.layer(layer)?,
            });
        }
        Ok(Self { layers, head_us: bench.head()? })
    }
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
        // A layer that is too large is timed with fewer experts. With half the experts and half the
        // rows, each expert still gets as many rows.
        let mut part = whole.clone();
        let mut rows = PREFILL_ROWS;
        while layer_bytes(backend, &part)? > room && part.feed_forward.halve_experts() {
            rows = (rows / 2).max(PREFILL_ROWS / 4);
        }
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
        Ok(LayerTime { decode_us, prefill_us })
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

fn median_us(mut run: impl FnMut() -> Duration) -> f64 {
    // The first run grows the buffers, and so does not count.
    run();
    let start = Instant::now();
    let runs = (0..RUNS).take_while(|&run| run == 0 || start.elapsed() < TIME_LIMIT);
    let mut times: Vec<_> = runs.map(|_| run()).collect();
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}
