//! Feed-forward blocks on a backend. Each type here is the loaded form of the spec's type of the same
//! name, and each method that runs is one phase of a layer.

use covey_backend::{Activation, Backend, Combine, Projection, Router, RouterVectors};

use super::error::LoadError;
use super::load::{ExpertLocation, Loader, Norm, optional};
use super::workspace::Workspace;
use crate::spec;

type Mlp<B> = covey_backend::FeedForward<<B as Backend>::Weight>;

pub(super) enum FeedForward<B: Backend> {
    Dense(Box<Mlp<B>>),
    Experts(Box<Experts<B>>),
    DenseAndExperts(Box<DenseAndExperts<B>>),
}

pub(super) struct Experts<B: Backend> {
    router_weight: B::Weight,
    router: Router,
    router_vectors: RouterVectors<B::Buffer>,
    /// The routed experts. There are none here if they are held apart from their layer.
    routed: Vec<Mlp<B>>,
    shared: Option<Mlp<B>>,
    shared_gate: Option<B::Weight>,
}

pub(super) struct DenseAndExperts<B: Backend> {
    dense: Mlp<B>,
    dense_norm: Norm<B>,
    experts: Experts<B>,
    router_norm: Norm<B>,
    input_norm: Norm<B>,
    output_norm: Norm<B>,
}

/// Where the weighted sum of the routed experts' results goes.
pub struct ExpertOutput<'a, B: Backend> {
    /// The experts that each row has chosen, with their weights.
    pub routes: &'a B::Routes,
    /// How the sum reaches `output`.
    pub combine: Combine,
    /// The buffer that takes the sum.
    pub output: &'a mut B::Buffer,
}

/// A block's result is added to the residual stream, or else replaces the workspace's `block_output`.
fn destination<'a, T>(combine: Combine, residual: &'a mut T, block_output: &'a mut T) -> &'a mut T {
    match combine {
        Combine::Add { .. } => residual,
        Combine::Replace => block_output,
    }
}

impl<B: Backend> FeedForward<B> {
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::FeedForward) -> Result<Self, LoadError> {
        Ok(match spec {
            spec::FeedForward::Dense(mlp) => Self::Dense(loader.mlp(mlp)?.into()),
            spec::FeedForward::Experts(spec) => Self::Experts(Experts::load(loader, spec)?.into()),
            spec::FeedForward::DenseAndExperts(spec) => {
                Self::DenseAndExperts(Box::new(DenseAndExperts {
                    dense: loader.mlp(&spec.dense)?,
                    dense_norm: loader.norm(&spec.dense_norm)?,
                    experts: Experts::load(loader, &spec.experts)?,
                    router_norm: loader.norm(&spec.router_norm)?,
                    input_norm: loader.norm(&spec.input_norm)?,
                    output_norm: loader.norm(&spec.output_norm)?,
                }))
            }
        })
    }

    /// Chooses each row's experts from the workspace's `normed`, and leaves the experts' input there.
    /// A dense MLP beside the experts runs first, since that overwrites its input.
    pub fn route(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { residual, normed, dense_output, routes, temporaries, .. } = work;
        let [temporary, ..] = temporaries;
        match self {
            Self::Dense(_) => {}
            Self::Experts(experts) => experts.route(backend, normed, temporary, routes),
            Self::DenseAndExperts(block) => {
                backend.feed_forward(normed, &block.dense, Combine::Replace, temporary);
                block.dense_norm.apply(backend, temporary, dense_output);
                block.router_norm.apply(backend, residual, normed);
                block.experts.route(backend, normed, temporary, routes);
                block.input_norm.apply(backend, residual, normed);
            }
        }
    }

    /// Chooses experts for `input` if the router needs nothing else, and says whether it did.
    pub fn predict_routes(
        &self,
        backend: &B,
        input: &B::Buffer,
        logits: &mut B::Buffer,
        routes: &mut B::Routes,
    ) -> bool {
        let Self::Experts(experts) = self else { return false };
        experts.route(backend, input, logits, routes);
        true
    }

    /// Runs the routed experts that this block holds.
    pub fn run_experts(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        let experts = match self {
            Self::Dense(_) => return,
            Self::Experts(experts) => &experts.routed,
            Self::DenseAndExperts(block) => &block.experts.routed,
        };
        let (input, ExpertOutput { routes, combine, output }) = self.expert_io(combine, work);
        backend.experts(input, routes, experts, combine, output);
    }

    /// The routed experts' input, and where their sum goes, for a block that combines as given.
    pub fn expert_io<'a>(
        &self,
        combine: Combine,
        work: &'a mut Workspace<B>,
    ) -> (&'a B::Buffer, ExpertOutput<'a, B>) {
        let Workspace { residual, normed, block_output, routes, .. } = work;
        // Beside a dense MLP, the sum passes a norm of its own before it joins anything.
        let combine = match self {
            Self::DenseAndExperts(_) => Combine::Replace,
            _ => combine,
        };
        let output = destination(combine, residual, block_output);
        (normed, ExpertOutput { routes, combine, output })
    }

    /// Adds in the MLP that every token passes: the dense one, or the shared expert if there is one.
    pub fn run_dense(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        let Workspace { residual, normed, block_output, dense_output, temporaries, .. } = work;
        let [gate_logits, result, _] = temporaries;
        let scale = match combine {
            Combine::Add { scale } => scale,
            Combine::Replace => 1.0,
        };
        match self {
            Self::Dense(mlp) => {
                let output = destination(combine, residual, block_output);
                backend.feed_forward(normed, mlp, combine, output);
            }
            Self::Experts(experts) => {
                let Some(shared) = &experts.shared else { return };
                backend.feed_forward(normed, shared, Combine::Replace, result);
                if let Some(gate) = &experts.shared_gate {
                    backend.matmul(normed, &mut [Projection::new(gate, &mut *gate_logits)]);
                    backend.gate(Activation::Sigmoid, gate_logits, result);
                }
                backend.add(result, scale, 1.0, destination(combine, residual, block_output));
            }
            Self::DenseAndExperts(block) => {
                block.output_norm.apply(backend, block_output, result);
                backend.add(dense_output, 1.0, 1.0, result);
                match combine {
                    Combine::Replace => std::mem::swap(result, block_output),
                    Combine::Add { .. } => backend.add(result, scale, 1.0, residual),
                }
            }
        }
    }
}

impl<B: Backend> Experts<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::Experts) -> Result<Self, LoadError> {
        let held = if loader.experts == ExpertLocation::WithLayer { spec.count() } else { 0 };
        Ok(Self {
            router_weight: loader.matrix(&spec.logits)?,
            router: spec.router,
            router_vectors: RouterVectors {
                bias: optional(&spec.rows.bias, |bias| loader.vector(bias))?,
                scales: optional(&spec.rows.scales, |scales| loader.vector(scales))?,
            },
            routed: (0..held)
                .map(|index| loader.mlp(&spec.expert(index)))
                .collect::<Result<_, _>>()?,
            shared: optional(&spec.shared, |shared| loader.mlp(shared))?,
            shared_gate: optional(&spec.shared_gate, |gate| loader.matrix(gate))?,
        })
    }

    fn route(
        &self,
        backend: &B,
        input: &B::Buffer,
        logits: &mut B::Buffer,
        routes: &mut B::Routes,
    ) {
        backend.matmul(input, &mut [Projection::new(&self.router_weight, &mut *logits)]);
        backend.route(self.router, self.router_vectors.map(|vector| vector), logits, routes);
    }
}
