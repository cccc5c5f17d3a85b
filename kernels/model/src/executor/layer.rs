//! A layer on a backend. Each enum here is the loaded form of the spec's enum of the same name.

use covey_backend::{Attention, Backend, Combine, Projection, Rope, Router};

use super::LoadError;
use super::kv::LayerState;
use super::load::Loader;
use super::workspace::Workspace;
use crate::spec::{self, Residual};

type Network<B> = covey_backend::FeedForward<<B as Backend>::Weight>;

pub(crate) struct Layer<B: Backend> {
    mixer_norm: Norm<B>,
    mixer: Mixer<B>,
    feed_forward_norm: Norm<B>,
    feed_forward: FeedForward<B>,
    residual: Residual,
}

pub(super) enum Norm<B: Backend> {
    Rms { gain: B::Buffer, epsilon: f32 },
}

enum Mixer<B: Backend> {
    GroupedQuery(GroupedQuery<B>),
}

struct GroupedQuery<B: Backend> {
    query: B::Weight,
    key: B::Weight,
    value: B::Weight,
    output: B::Weight,
    attention: Attention,
    rope: Rope,
}

enum FeedForward<B: Backend> {
    Dense(Network<B>),
    Experts { logits: B::Weight, router: Router, experts: Vec<Network<B>> },
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Layer) -> Result<Self, LoadError> {
        Ok(Self {
            mixer_norm: Norm::load(loader, &spec.mixer_norm)?,
            mixer: match &spec.mixer {
                spec::Mixer::GroupedQuery(spec) => {
                    Mixer::GroupedQuery(GroupedQuery::load(loader, spec)?)
                }
            },
            feed_forward_norm: Norm::load(loader, &spec.feed_forward_norm)?,
            feed_forward: FeedForward::load(loader, &spec.feed_forward)?,
            residual: spec.residual,
        })
    }

    /// Adds the mixer's result to the residual stream.
    pub fn mix(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        self.mixer_norm.apply(backend, &work.residual, &mut work.normed);
        match &self.mixer {
            Mixer::GroupedQuery(mixer) => {
                mixer.run(backend, &mut state.pages, self.combine(), work)
            }
        }
    }

    /// Adds the feed-forward part's result to the residual stream.
    pub fn feed_forward(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { residual, normed, router_logits, routes, .. } = work;
        self.feed_forward_norm.apply(backend, residual, normed);
        match &self.feed_forward {
            FeedForward::Dense(network) => {
                backend.feed_forward(normed, network, self.combine(), residual);
            }
            FeedForward::Experts { logits, router, experts } => {
                backend.matmul(normed, &mut [Projection::new(logits, router_logits)]);
                backend.route(*router, router_logits, routes);
                backend.experts(normed, routes, experts, self.combine(), residual);
            }
        }
    }

    fn combine(&self) -> Combine {
        match self.residual {
            Residual::Add { scale } => Combine::Add { scale },
        }
    }
}

impl<B: Backend> Norm<B> {
    pub fn load(loader: &Loader<'_, B>, spec: &spec::Norm) -> Result<Self, LoadError> {
        match spec {
            spec::Norm::Rms { gain, epsilon } => {
                Ok(Self::Rms { gain: loader.vector(gain)?, epsilon: *epsilon })
            }
        }
    }

    pub fn apply(&self, backend: &B, input: &B::Buffer, output: &mut B::Buffer) {
        match self {
            Self::Rms { gain, epsilon } => backend.rms_norm(input, gain, *epsilon, output),
        }
    }
}

impl<B: Backend> GroupedQuery<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::GroupedQuery) -> Result<Self, LoadError> {
        let divisors = spec.rope.divisors.as_ref().map(|tensor| loader.values(tensor));
        let rope = spec.rope.resolve(spec.head_size, divisors.transpose()?.as_deref());
        if !rope.frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(LoadError::Rope);
        }
        Ok(Self {
            rope,
            query: loader.matrix(&spec.query)?,
            key: loader.matrix(&spec.key)?,
            value: loader.matrix(&spec.value)?,
            output: loader.matrix(&spec.output)?,
            attention: spec.attention,
        })
    }

    fn run(&self, backend: &B, kv: &mut B::Kv, combine: Combine, work: &mut Workspace<B>) {
        let Workspace { batch, turns, residual, normed, queries, keys, values, mixed, .. } = work;
        let mut projections = [
            Projection::new(&self.query, &mut *queries),
            Projection::new(&self.key, &mut *keys),
            Projection::new(&self.value, &mut *values),
        ];
        backend.matmul(normed, &mut projections);
        let turns = turns.of(backend, &self.rope, batch);
        backend.rope(&self.rope, turns, queries);
        backend.rope(&self.rope, turns, keys);
        backend.append_kv(batch, keys, values, kv);
        backend.attention(self.attention, batch, queries, kv, mixed);
        backend
            .matmul(mixed, &mut [Projection { weight: &self.output, combine, output: residual }]);
    }
}

impl<B: Backend> FeedForward<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::FeedForward) -> Result<Self, LoadError> {
        Ok(match spec {
            spec::FeedForward::Dense(network) => Self::Dense(loader.network(network)?),
            spec::FeedForward::Experts(spec) => Self::Experts {
                logits: loader.matrix(&spec.logits)?,
                router: spec.router,
                experts: (0..spec.count())
                    .map(|index| loader.network(&spec.expert(index)))
                    .collect::<Result<_, _>>()?,
            },
        })
    }
}
