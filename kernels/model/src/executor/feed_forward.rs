//! Feed-forward parts on a backend. Each type here is the loaded form of the spec's type of the same
//! name.

use covey_backend::{Activation, Backend, Combine, Projection, Router, RouterVectors};

use super::LoadError;
use super::load::{Loader, Norm, optional};
use super::workspace::Workspace;
use crate::spec;

type Mlp<B> = covey_backend::FeedForward<<B as Backend>::Weight>;

pub(super) enum FeedForward<B: Backend> {
    Dense(Box<Mlp<B>>),
    Experts(Box<Experts<B>>),
    DenseAndExperts(Box<DenseAndExperts<B>>),
}

pub(super) struct Experts<B: Backend> {
    logits: B::Weight,
    router: Router,
    rows: RouterVectors<B::Buffer>,
    /// Empty when they are outside.
    networks: Vec<Mlp<B>>,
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

impl<B: Backend> FeedForward<B> {
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::FeedForward) -> Result<Self, LoadError> {
        Ok(match spec {
            spec::FeedForward::Dense(network) => Self::Dense(loader.network(network)?.into()),
            spec::FeedForward::Experts(spec) => Self::Experts(Experts::load(loader, spec)?.into()),
            spec::FeedForward::DenseAndExperts(spec) => {
                Self::DenseAndExperts(Box::new(DenseAndExperts {
                    dense: loader.network(&spec.dense)?,
                    dense_norm: loader.norm(&spec.dense_norm)?,
                    experts: Experts::load(loader, &spec.experts)?,
                    router_norm: loader.norm(&spec.router_norm)?,
                    input_norm: loader.norm(&spec.input_norm)?,
                    output_norm: loader.norm(&spec.output_norm)?,
                }))
            }
        })
    }

    /// Does what comes before the routed experts, and says whether there are any. It reads the
    /// workspace's `normed`, and leaves the experts' input there.
    pub fn route(&self, backend: &B, work: &mut Workspace<B>) -> bool {
        let Workspace { residual, normed, routes, spare: [first, _, third], .. } = work;
        match self {
            Self::Dense(_) => return false,
            Self::Experts(experts) => experts.route(backend, normed, first, routes),
            Self::DenseAndExperts(both) => {
                backend.feed_forward(normed, &both.dense, Combine::Replace, first);
                both.dense_norm.apply(backend, first, third);
                both.router_norm.apply(backend, residual, normed);
                both.experts.route(backend, normed, first, routes);
                both.input_norm.apply(backend, residual, normed);
            }
        }
        true
    }

    /// Chooses experts for `input` with a router that needs nothing else, if it has one.
    pub fn guess(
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

    /// Does the rest. The result is added to the residual stream, or else replaces `mixed`.
    pub fn finish(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        let Workspace { residual, normed, mixed, routes, expert_results, spare, .. } = work;
        let [first, second, third] = spare;
        let routed = Routed::<B> { input: normed, routes, results: expert_results };
        let (output, scale) = match combine {
            Combine::Replace => (mixed, 1.0),
            Combine::Add { scale } => (residual, scale),
        };
        match self {
            Self::Dense(network) => backend.feed_forward(normed, network, combine, output),
            Self::Experts(experts) => {
                experts.apply(backend, routed, combine, output);
                let Some(shared) = &experts.shared else { return };
                backend.feed_forward(normed, shared, Combine::Replace, second);
                if let Some(gate) = &experts.shared_gate {
                    backend.matmul(normed, &mut [Projection::new(gate, &mut *first)]);
                    backend.gate(Activation::Sigmoid, first, second);
                }
                backend.add(second, scale, 1.0, output);
            }
            Self::DenseAndExperts(both) => {
                both.experts.apply(backend, routed, Combine::Replace, first);
                both.output_norm.apply(backend, first, second);
                backend.add(third, 1.0, 1.0, second);
                match combine {
                    Combine::Replace => std::mem::swap(second, output),
                    Combine::Add { .. } => backend.add(second, scale, 1.0, output),
                }
            }
        }
    }
}

/// Rows whose experts have been chosen.
struct Routed<'a, B: Backend> {
    input: &'a B::Buffer,
    routes: &'a B::Routes,
    /// What experts outside made of them.
    results: &'a [f32],
}

impl<B: Backend> Experts<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::Experts) -> Result<Self, LoadError> {
        let held = if loader.experts == super::Experts::Inside { spec.count() } else { 0 };
        Ok(Self {
            logits: loader.matrix(&spec.logits)?,
            router: spec.router,
            rows: RouterVectors {
                bias: optional(&spec.rows.bias, |bias| loader.vector(bias))?,
                scales: optional(&spec.rows.scales, |scales| loader.vector(scales))?,
            },
            networks: (0..held)
                .map(|index| loader.network(&spec.expert(index)))
                .collect::<Result<_, _>>()?,
            shared: optional(&spec.shared, |shared| loader.network(shared))?,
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
        backend.matmul(input, &mut [Projection::new(&self.logits, &mut *logits)]);
        backend.route(self.router, self.rows.map(|row| row), logits, routes);
    }

    fn apply(&self, backend: &B, routed: Routed<'_, B>, combine: Combine, output: &mut B::Buffer) {
        match &self.networks[..] {
            [] => backend.combine_experts(routed.routes, routed.results, combine, output),
            networks => backend.experts(routed.input, routed.routes, networks, combine, output),
        }
    }
}
