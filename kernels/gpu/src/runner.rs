//! What a GPU adds to the generic model runner: faults, deferred reads, warm-up, and its experts.

use std::sync::Arc;

use covey_backend::{FeedForward, Route, WeightLayout};
use covey_device::{
    DeviceError, DryStep, ExpertHits, ExpertLayer, ExpertShare, ExpertStore, OnProgress,
    RunnerBackend, RunnerError, Selections, Waker,
};
use covey_model::{Executor, ExpertOutput, ExpertSource, LoadError, RoutedRows, RunError};

use crate::buffer::Buffer;
use crate::experts::{PendingRoutes, Routes};
use crate::gpu::Gpu;
use crate::weight::Weight;

/// Buffers trade places within a step, so it takes a few rounds until each has had every size.
const MAX_WARM_UP_ROUNDS: usize = 6;

impl RunnerBackend for Gpu {
    type ExpertStore = ResidentExperts;
    type PendingRoutes = PendingRoutes;

    /// Weights lie side by side in large chunks, so to drop only some would free nothing.
    const FREES_SINGLE_WEIGHTS: bool = false;

    fn for_model(self: &Arc<Self>, _: WeightLayout) -> Arc<Self> {
        Arc::new(Self::new(self.device()))
    }

    fn sync(&self) -> Result<(), DeviceError> {
        let name = &self.device().info().name;
        self.finish()
            .map_err(|error| DeviceError::Fault(format!("the GPU {name} failed: {error}").into()))
    }

    fn prepare_pass(
        &self,
        max_rows: usize,
        run_step: &mut dyn FnMut(DryStep) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        let steps = [
            DryStep { rows: max_rows, unscored: 0 },
            // When only some rows give logits, those are gathered into another buffer.
            DryStep { rows: max_rows, unscored: 1 },
            // A small batch and a lone token have kernels of their own.
            DryStep { rows: max_rows.min(2), unscored: 0 },
            DryStep { rows: 1, unscored: 0 },
        ];
        for _ in 0..MAX_WARM_UP_ROUNDS {
            let buffers = self.device().counts().buffers;
            for step in steps {
                self.warm_up(|| run_step(step))?;
            }
            if self.device().counts().buffers == buffers {
                break;
            }
        }
        Ok(())
    }

    fn read_routed(
        &self,
        routed: &RoutedRows<'_, Self>,
        choices: &mut Vec<Route>,
        rows: &mut Vec<f32>,
    ) {
        let pending = self.request(routed.input);
        self.collect_routes(&self.request_routes(routed.routes), choices);
        self.collect(&pending, rows);
    }

    fn defer_routes(&self, routes: &Routes) -> Option<PendingRoutes> {
        Some(self.request_routes(routes))
    }

    fn read_deferred_routes(&self, pending: PendingRoutes, choices: &mut Vec<Route>) {
        self.collect_routes(&pending, choices);
    }
}

/// One model's experts on a GPU. They are a fixed set, all in the GPU's memory.
pub struct ResidentExperts {
    gpu: Arc<Gpu>,
    source: ExpertSource<Gpu>,
    /// The experts that are in memory, by number.
    loaded: Vec<Option<FeedForward<Weight>>>,
    share: ExpertShare,
}

impl ExpertStore<Gpu> for ResidentExperts {
    /// A task is the slots whose results stay on the device.
    type Task = Vec<u32>;

    fn new(executor: &Executor<Gpu>, _: &Waker) -> Result<Self, RunnerError> {
        Ok(Self {
            gpu: Arc::clone(executor.backend()),
            source: ExpertSource::of(executor),
            loaded: (0..executor.spec().expert_counts().sum()).map(|_: usize| None).collect(),
            share: ExpertShare::default(),
        })
    }

    /// This frees nothing, since a GPU's weights are kept only for the same share.
    fn assign(&mut self, share: &ExpertShare) {
        self.share.clone_from(share);
    }

    /// Loads in the order of the experts' numbers, so that a layer's lie together and take few
    /// dispatches.
    fn load(&mut self, _: i64, progress: &mut OnProgress<'_>) -> Result<(), RunnerError> {
        let ExpertShare { ref experts, cache_bytes, .. } = self.share;
        for (done, &expert) in (1..).zip(experts) {
            let entry = self.loaded.get_mut(expert as usize);
            let entry = entry.ok_or(RunnerError::UnknownExpert(expert))?;
            if entry.is_none() {
                let loaded = self.source.load(expert as usize, None);
                *entry = Some(loaded.map_err(RunnerError::expert_load)?);
            }
            if progress(cache_bytes / experts.len() as u64 * done, cache_bytes).is_break() {
                return Err(LoadError::Abandoned.into());
            }
        }
        Ok(())
    }

    fn dry_run(&self, layer: &ExpertLayer, routed: &RoutedRows<'_, Gpu>) {
        let held = layer.numbers.clone().map(|expert| self.loaded[expert as usize].as_ref());
        self.gpu.start_experts(routed.input, routed.routes, &held.collect::<Vec<_>>());
    }

    fn start(
        &mut self,
        Selections { experts, slots, .. }: Selections,
        layer: &ExpertLayer,
        routed: &RoutedRows<'_, Gpu>,
    ) -> Result<Vec<u32>, RunnerError> {
        let mut chosen = vec![None; layer.numbers.len()];
        for expert in experts {
            let mlp = self.loaded[expert as usize].as_ref();
            let mlp = mlp.ok_or(RunnerError::UnknownExpert(expert))?;
            chosen[(expert - layer.numbers.start) as usize] = Some(mlp);
        }
        self.gpu.start_experts(routed.input, routed.routes, &chosen);
        Ok(slots)
    }

    fn poll(
        &mut self,
        slots: &mut Vec<u32>,
        _: &Buffer,
        _: &mut [f32],
    ) -> Result<Option<ExpertHits>, RunnerError> {
        Ok(Some(ExpertHits { pinned: slots.len() as u64, ..ExpertHits::default() }))
    }

    fn combine(&self, slots: Vec<u32>, results: &[f32], sum: ExpertOutput<'_, Gpu>) {
        self.gpu.combine_started_experts(sum.routes, &slots, results, sum.combine, sum.output);
    }
}
