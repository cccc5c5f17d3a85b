//! A model of random weights on a GPU, and the steps that are timed on it.

use std::{ops::ControlFlow, sync::Arc, time::Instant};

use anyhow::Result;
use covey_backend::{KvType, PAGE_TOKENS};
use covey_formats::BlockType;
use covey_gpu::{Gpu, KernelTime, WgpuDevice};
use covey_model::{
    CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, KvStore, Readout, Sampling,
    Span, Step, synthetic,
};
use covey_proto::MAX_STEP_ROWS;
use serde_json::Value;

/// The tokens in one prefill step.
pub const STEP_ROWS: usize = MAX_STEP_ROWS as usize;

/// A step's time is the median of this many runs.
const RUNS: usize = 15;

/// The shape of one step: `tokens` new tokens for each of `sequences`, which have `depth` tokens
/// already.
#[derive(Clone, Copy)]
pub struct StepShape {
    pub sequences: usize,
    pub tokens: usize,
    pub depth: usize,
}

pub struct Model {
    executor: Executor<Gpu>,
    kv: KvStore<Gpu>,
    pass: ForwardPass<Gpu>,
    pages: Vec<u32>,
}

impl StepShape {
    pub fn decode(sequences: usize, depth: usize) -> Self {
        Self { sequences, tokens: 1, depth }
    }

    pub fn prefill(depth: usize) -> Self {
        Self { sequences: 1, tokens: STEP_ROWS, depth }
    }
}

impl Model {
    /// Loads the model, with a KV cache for `cached_tokens` over all sequences.
    pub fn load(
        device: &Arc<WgpuDevice>,
        config: Value,
        weights: BlockType,
        cached_tokens: usize,
    ) -> Result<Self> {
        let source = Arc::new(synthetic::random(config, weights.into())?);
        let context = cached_tokens as u32;
        let limits = ExecutorConfig {
            max_rows: STEP_ROWS,
            context,
            experts: ExpertLocation::WithLayer,
            mtp: false,
        };
        let mut executor = Executor::new(Arc::new(Gpu::new(device)), source, limits)?;
        executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(()))?;
        let pages = cached_tokens.div_ceil(PAGE_TOKENS);
        let kv = executor.new_kv(KvType::F16, &CacheLayout::simple(pages as u32))?;
        let pass = ForwardPass::new(&**executor.backend());
        Ok(Self { executor, kv, pass, pages: (0..pages as u32).collect() })
    }

    /// Computes the first tokens of a sequence, so that attention does not read zeros.
    pub fn fill_cache(&mut self, tokens: usize) -> Result<()> {
        (0..tokens).step_by(STEP_ROWS).try_for_each(|depth| self.run(StepShape::prefill(depth)))
    }

    /// The bytes of the file's weights, and of the cache, that one token reads at this depth.
    pub fn bytes_per_token(&self, depth: usize) -> u64 {
        self.executor.spec().read_bytes_per_step(depth as u64, KvType::F16)
    }

    /// Runs the step once, from its tokens to those that it samples.
    fn run(&mut self, shape: StepShape) -> Result<()> {
        let tokens: Vec<u32> = (0..shape.tokens as u32).collect();
        let own_pages = (shape.depth + shape.tokens).div_ceil(PAGE_TOKENS);
        let sequences = self.pages.chunks(own_pages).take(shape.sequences);
        let tables: Vec<_> = sequences.map(|pages| self.kv.layout().simple_tables(pages)).collect();
        let spans = tables.iter().map(|tables| Span {
            position: shape.depth as u32,
            tokens: &tokens,
            tables,
            readout: Readout::sample(Sampling::default()),
            ..Span::default()
        });
        let step = Step { spans: &spans.collect::<Vec<_>>(), ..Step::default() };
        self.executor.run(&mut self.kv, &step, &mut self.pass)?;
        Ok(self.executor.backend().finish()?)
    }

    /// The median time of the step, after a first run that compiles its kernels.
    pub fn seconds(&mut self, shape: StepShape) -> Result<f64> {
        self.run(shape)?;
        let mut times = Vec::new();
        for _ in 0..RUNS {
            let start = Instant::now();
            self.run(shape)?;
            times.push(start.elapsed());
        }
        times.sort_unstable();
        Ok(times[RUNS / 2].as_secs_f64())
    }

    /// The time of each kernel of the step, after a first run.
    pub fn profile(&mut self, shape: StepShape) -> Result<Vec<KernelTime>> {
        self.run(shape)?;
        let mut outcome = Ok(());
        let kernels = Arc::clone(self.executor.backend()).profile(|| outcome = self.run(shape))?;
        outcome.map(|()| kernels)
    }
}

#[cfg(test)]
mod tests {
    use covey_model::synthetic::Synthetic;

    use super::*;

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_step_takes_ten_dispatches_a_layer_and_its_profile_counts_every_weight() {
        let adapter = &covey_gpu::adapters()[0];
        let device = adapter.open(adapter.options(256 << 20)).unwrap();
        let kernels = |layers: u32| {
            let config = Synthetic { layers, ..Synthetic::dense() }.config();
            let mut model = Model::load(&device, config, BlockType::Q8_0, 2 * STEP_ROWS).unwrap();
            model.fill_cache(STEP_ROWS).unwrap();
            model.profile(StepShape::decode(2, 64)).unwrap()
        };
        let growth = |measure: fn(&KernelTime) -> usize| {
            let total = |layers| kernels(layers).iter().map(measure).sum::<usize>();
            total(3) - total(2)
        };
        assert_eq!(growth(|kernel| kernel.dispatches), 10);
        let products = growth(|kernel| kernel.weights.map_or(0, |_| kernel.multiplications));
        assert_eq!(products, 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96));
    }
}
