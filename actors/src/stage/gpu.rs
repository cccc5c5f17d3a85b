//! Stages on a GPU.

use std::sync::Arc;

use covey_backend::{PAGE_TOKENS, Route};
use covey_gpu::{Gpu, GpuError, WgpuDevice};
use covey_model::{Executor, ForwardPass, KvStore, RunError, Span, Step, Stop};
use covey_proto::{Failure, FailureKind};

use super::{
    engine::{Engine, LaterRoutes, Site},
    orders::Assignment,
    runner::StageRunner,
    shard::Weights,
    step::run_failure,
};
use crate::experts::{Layer, Resident};

/// Buffers trade places within a step, so it takes a few rounds until each has had every size.
const MAX_REHEARSALS: usize = 6;

/// A GPU that stages may use.
pub struct GpuConfig {
    /// Open, and checked.
    pub device: Arc<WgpuDevice>,
    /// What all models together may keep on it.
    pub memory_bytes: u64,
    /// It gets every layer that it can run and hold.
    pub is_forced: bool,
}

/// What the worker has of one.
pub(super) struct GpuSite {
    pub site: Arc<Site<Gpu>>,
}

impl Engine for Gpu {
    type Experts = Resident;

    /// Not an actor's name, since a panic in a driver must not end the node.
    const THREAD: &str = "gpu-compute";

    fn for_model(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self::new(self.device()))
    }

    /// Weights lie side by side in large chunks, so to drop only some would free nothing.
    fn can_keep(Weights { executor, experts, .. }: &Weights<Self>, order: &Assignment) -> bool {
        let held = executor.layers();
        let wanted = &order.layers;
        let share = order.share().map(|(share, _)| &share.experts[..]);
        !held.is_empty()
            && (wanted.start <= held.start && held.end <= wanted.end)
            && experts.as_ref().map(Resident::numbers) == share
            && executor.backend().finish().is_ok()
    }

    fn warm_up(runner: &mut StageRunner<Self>, weights: &Weights<Self>) -> Result<(), Failure> {
        let gpu = weights.executor.backend();
        let (kv, passes) = runner.for_rehearsal();
        let most = weights.executor.limits().max_rows;
        for pass in passes {
            for _ in 0..MAX_REHEARSALS {
                let buffers = gpu.device().counts().buffers;
                // Every row gives logits; all but a few do; and a small batch and a lone token,
                // which have kernels of their own.
                for (rows, unasked) in [(most, 0), (most, 1), (most.min(2), 0), (1, 0)] {
                    let warmed_up = gpu.warm_up(|| warm_up(weights, kv, pass, rows, unasked));
                    warmed_up.map_err(run_failure)?;
                }
                if gpu.device().counts().buffers == buffers {
                    break;
                }
            }
        }
        gpu.check()
    }

    fn check(&self) -> Result<(), Failure> {
        self.finish().map_err(|error| failure(self.device(), &error))
    }

    fn read_routed(
        &self,
        (input, routes): (&Self::Buffer, &Self::Routes),
        choices: &mut Vec<Route>,
        rows: &mut Vec<f32>,
    ) {
        let pending = self.request(input);
        self.collect_routes(&self.request_routes(routes), choices);
        self.collect(&pending, rows);
    }

    fn routes_later(self: &Arc<Self>, routes: &Self::Routes) -> Option<LaterRoutes> {
        let gpu = Arc::clone(self);
        let pending = self.request_routes(routes);
        Some(Box::new(move |choices| gpu.collect_routes(&pending, choices)))
    }
}

/// One step, as a runner would run it. Nothing is computed, so all its spans can have the same page.
fn warm_up(
    Weights { executor, experts, .. }: &Weights<Gpu>,
    kv: &mut KvStore<Gpu>,
    pass: &mut ForwardPass<Gpu>,
    rows: usize,
    unasked: usize,
) -> Result<(), RunError> {
    let tokens = vec![0; rows];
    let activations = vec![0.0; rows * input_width(executor)];
    let tables = &kv.layout().simple_tables(&[0]);
    let spans = tokens.chunks(PAGE_TOKENS).map(|tokens| Span {
        tokens,
        tables,
        readout: covey_model::Readout::score(&tokens[unasked..], 0),
        ..Span::default()
    });
    let step = Step { copies: &[], spans: &spans.collect::<Vec<_>>(), activations: &activations };
    let gpu = executor.backend();
    let layers = Layer::all(executor.spec());
    let mut choices = Vec::new();
    let mut input = Vec::new();
    executor.begin(kv, &step, pass)?;
    while executor.advance(kv, &step, pass, usize::MAX)? != Stop::Through {
        let Some(experts) = experts else {
            gpu.request_routes(pass.routed().1);
            continue;
        };
        let layer = layers[pass.layer()];
        gpu.read_routed(pass.routed(), &mut choices, &mut input);
        experts.warm_up(layer, pass.routed());
        pass.expert_rows().1.resize(input.len() * layer.chosen, 0.0);
    }
    executor.finish(kv, &step, pass).map(drop)
}

fn input_width(executor: &Executor<Gpu>) -> usize {
    match executor.layers().start {
        0 => 0,
        first => executor.spec().width_before(first),
    }
}

pub(super) fn failure(device: &WgpuDevice, error: &GpuError) -> Failure {
    let message = format!("the GPU {} failed: {error}", device.info().name);
    Failure::new(FailureKind::Unavailable, message)
}
