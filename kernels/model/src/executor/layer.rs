//! A layer on a backend. Each type here is the loaded form of the spec's type of the same name.

use std::f32::consts::FRAC_1_SQRT_2;

use covey_backend::{Activation, Backend, Combine, Projection};

use super::LoadError;
use super::feed_forward::FeedForward;
use super::kv::LayerState;
use super::load::{Loader, Norm, optional};
use super::mixer::Mixer;
use super::workspace::Workspace;
use crate::spec;

pub(crate) struct Layer<B: Backend> {
    mixer_norm: Norm<B>,
    mixer: Mixer<B>,
    mixer_output: B::Weight,
    feed_forward_norm: Norm<B>,
    feed_forward: FeedForward<B>,
    residual: Residual<B>,
}

enum Residual<B: Backend> {
    Add { scale: f32 },
    PostNorm(Box<PostNorms<B>>),
}

struct PostNorms<B: Backend> {
    mixer: Norm<B>,
    feed_forward: Norm<B>,
    per_layer_embedding: Option<PerLayerEmbedding<B>>,
    scale: f32,
}

struct PerLayerEmbedding<B: Backend> {
    projection: B::Weight,
    projection_norm: Norm<B>,
    gate: B::Weight,
    activation: Activation,
    output: B::Weight,
    norm: Norm<B>,
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Layer) -> Result<Self, LoadError> {
        let (mixer, mixer_output) = Mixer::load(loader, &spec.mixer)?;
        Ok(Self {
            mixer_norm: loader.norm(&spec.mixer_norm)?,
            mixer,
            mixer_output,
            feed_forward_norm: loader.norm(&spec.feed_forward_norm)?,
            feed_forward: FeedForward::load(loader, &spec.feed_forward)?,
            residual: match &spec.residual {
                &spec::Residual::Add { scale } => Residual::Add { scale },
                spec::Residual::PostNorm(spec) => Residual::PostNorm(Box::new(PostNorms {
                    mixer: loader.norm(&spec.mixer)?,
                    feed_forward: loader.norm(&spec.feed_forward)?,
                    per_layer_embedding: optional(&spec.per_layer_embedding, |spec| {
                        PerLayerEmbedding::load(loader, spec)
                    })?,
                    scale: optional(&spec.scale, |scale| Ok(loader.values(scale)?[0]))?
                        .unwrap_or(1.0),
                })),
            },
        })
    }

    /// Adds the mixer's result to the residual stream.
    pub fn mix(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        self.mixer_norm.apply(backend, &work.residual, &mut work.normed);
        self.mixer.run(backend, state, work);
        let Workspace { residual, normed, mixed, .. } = work;
        match &self.residual {
            &Residual::Add { scale } => {
                backend.matmul(
                    mixed,
                    &mut [Projection::residual(&self.mixer_output, scale, residual)],
                );
            }
            Residual::PostNorm(after) => {
                backend.matmul(mixed, &mut [Projection::new(&self.mixer_output, &mut *normed)]);
                after.mixer.apply(backend, normed, mixed);
                backend.add(mixed, 1.0, 1.0, residual);
            }
        }
    }

    /// Goes on from the mixer as far as the routed experts, and says whether there are any.
    pub fn route(&self, backend: &B, work: &mut Workspace<B>) -> bool {
        self.feed_forward_norm.apply(backend, &work.residual, &mut work.normed);
        self.feed_forward.route(backend, work)
    }

    /// The experts that this layer would choose if it got the residual stream as it is now. They
    /// go to the workspace's `guessed`.
    pub fn guess(&self, backend: &B, work: &mut Workspace<B>) -> bool {
        let Workspace { residual, guessed, spare: [first, second, _], .. } = work;
        self.feed_forward_norm.apply(backend, residual, second);
        self.feed_forward.guess(backend, second, first, guessed)
    }

    /// Does the rest of the layer. One with its own embedding needs the workspace's `embedded` and
    /// `per_layer_rows`.
    pub fn finish(&self, backend: &B, work: &mut Workspace<B>) {
        match &self.residual {
            &Residual::Add { scale } => {
                self.feed_forward.finish(backend, Combine::Add { scale }, work)
            }
            Residual::PostNorm(after) => {
                self.feed_forward.finish(backend, Combine::Replace, work);
                after.feed_forward.apply(backend, &work.mixed, &mut work.normed);
                if let Some(per_layer_embedding) = &after.per_layer_embedding {
                    backend.add(&work.normed, 1.0, 1.0, &mut work.residual);
                    per_layer_embedding.run(backend, work);
                }
                backend.add(&work.normed, 1.0, after.scale, &mut work.residual);
            }
        }
    }
}

impl<B: Backend> PerLayerEmbedding<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::PerLayerEmbedding) -> Result<Self, LoadError> {
        Ok(Self {
            projection: loader.matrix(&spec.projection)?,
            projection_norm: loader.norm(&spec.projection_norm)?,
            gate: loader.matrix(&spec.gate)?,
            activation: spec.activation,
            output: loader.matrix(&spec.output)?,
            norm: loader.norm(&spec.norm)?,
        })
    }

    /// Leaves its result in the workspace's `normed`.
    fn run(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace {
            residual, normed, embedded, per_layer_rows, spare: [first, second, _], ..
        } = work;
        backend.matmul(embedded, &mut [Projection::new(&self.projection, &mut *first)]);
        self.projection_norm.apply(backend, first, second);
        backend.add(second, 1.0, FRAC_1_SQRT_2, per_layer_rows);
        backend.matmul(residual, &mut [Projection::new(&self.gate, &mut *first)]);
        backend.gate(self.activation, first, per_layer_rows);
        backend.matmul(per_layer_rows, &mut [Projection::new(&self.output, &mut *first)]);
        self.norm.apply(backend, first, normed);
    }
}
