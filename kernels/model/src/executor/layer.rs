//! A layer on a backend, as a list of phases. Each struct here is the loaded form of the spec's type of
//! the same name.

use std::f32::consts::FRAC_1_SQRT_2;

use covey_backend::{Activation, Backend, Combine, Projection};

use super::error::LoadError;
use super::feed_forward::{ExpertOutput, FeedForward};
use super::kv::LayerState;
use super::load::{Loader, Norm, optional};
use super::mixer::Mixer;
use super::workspace::Workspace;
use crate::spec;

/// One stretch of a layer's work. A forward pass can yield between any two phases, since all that
/// one leaves for the next is in named buffers of the [`Workspace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Runs attention or a recurrence. This is always first, and alone touches the layer's state.
    Mixer,
    /// Projects the heads' results, and adds them to the residual stream.
    MixerOutput,
    /// Norms the residual stream for the feed-forward block.
    FeedForwardNorm,
    /// Chooses each row's experts.
    Router,
    /// Runs the chosen experts, and sums their weighted results.
    RoutedExperts,
    /// Adds in the MLP that every token passes: the dense one, or the shared expert.
    DenseMlp,
    /// Norms the feed-forward block's result, and adds it to the residual stream. A layer that has a
    /// per-layer embedding needs the workspace's `embedded` and `per_layer_rows` here.
    PostNorm,
}

pub(crate) struct Layer<B: Backend> {
    phases: Vec<Phase>,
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

fn phases_of(spec: &spec::Layer) -> Vec<Phase> {
    let mut phases = vec![Phase::Mixer, Phase::MixerOutput, Phase::FeedForwardNorm];
    if spec.feed_forward.experts().is_some() {
        phases.extend([Phase::Router, Phase::RoutedExperts]);
    }
    phases.push(Phase::DenseMlp);
    if matches!(spec.residual, spec::Residual::PostNorm(_)) {
        phases.push(Phase::PostNorm);
    }
    phases
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Layer) -> Result<Self, LoadError> {
        let (mixer, mixer_output) = Mixer::load(loader, &spec.mixer)?;
        Ok(Self {
            phases: phases_of(spec),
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

    /// The layer's phases, in order.
    pub fn phases(&self) -> &[Phase] {
        &self.phases
    }

    /// Runs the whole of a layer that holds its own experts.
    pub fn run(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        for &phase in &self.phases {
            self.run_phase(phase, backend, state, work);
        }
    }

    pub fn run_phase(
        &self,
        phase: Phase,
        backend: &B,
        state: &mut LayerState<B>,
        work: &mut Workspace<B>,
    ) {
        match phase {
            Phase::Mixer => {
                self.mixer_norm.apply(backend, &work.residual, &mut work.normed);
                self.mixer.run(backend, state, work);
            }
            Phase::MixerOutput => self.project_mixer_output(backend, work),
            Phase::FeedForwardNorm => {
                self.feed_forward_norm.apply(backend, &work.residual, &mut work.normed);
            }
            Phase::Router => self.feed_forward.route(backend, work),
            Phase::RoutedExperts => self.feed_forward.run_experts(backend, self.combine(), work),
            Phase::DenseMlp => self.feed_forward.run_dense(backend, self.combine(), work),
            Phase::PostNorm => self.post_norm(backend, work),
        }
    }

    /// Where [`Phase::RoutedExperts`] puts its result.
    pub fn expert_output<'a>(&self, work: &'a mut Workspace<B>) -> ExpertOutput<'a, B> {
        self.feed_forward.expert_io(self.combine(), work).1
    }

    /// Fills the workspace's `predicted_routes` with the experts that this layer would choose for the
    /// residual stream as it is now, and says whether it could.
    pub fn predict_routes(&self, backend: &B, work: &mut Workspace<B>) -> bool {
        let Workspace { residual, predicted_routes, temporaries: [logits, input, _], .. } = work;
        self.feed_forward_norm.apply(backend, residual, input);
        self.feed_forward.predict_routes(backend, input, logits, predicted_routes)
    }

    /// How the feed-forward block's result leaves it. Before a post-norm, it must stand alone.
    fn combine(&self) -> Combine {
        match self.residual {
            Residual::Add { scale } => Combine::Add { scale },
            Residual::PostNorm(_) => Combine::Replace,
        }
    }

    fn project_mixer_output(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { residual, normed, block_output, .. } = work;
        let weight = &self.mixer_output;
        match &self.residual {
            &Residual::Add { scale } => {
                backend.matmul(block_output, &mut [Projection::residual(weight, scale, residual)]);
            }
            Residual::PostNorm(norms) => {
                backend.matmul(block_output, &mut [Projection::new(weight, &mut *normed)]);
                norms.mixer.apply(backend, normed, block_output);
                backend.add(block_output, 1.0, 1.0, residual);
            }
        }
    }

    fn post_norm(&self, backend: &B, work: &mut Workspace<B>) {
        let Residual::PostNorm(norms) = &self.residual else { return };
        norms.feed_forward.apply(backend, &work.block_output, &mut work.normed);
        if let Some(per_layer_embedding) = &norms.per_layer_embedding {
            backend.add(&work.normed, 1.0, 1.0, &mut work.residual);
            per_layer_embedding.run(backend, work);
        }
        backend.add(&work.normed, 1.0, norms.scale, &mut work.residual);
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

    /// Leaves what the embedding adds to the residual stream in the workspace's `normed`.
    fn run(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { residual, normed, embedded, per_layer_rows, temporaries, .. } = work;
        let [projected, projection_normed, _] = temporaries;
        backend.matmul(embedded, &mut [Projection::new(&self.projection, &mut *projected)]);
        self.projection_norm.apply(backend, projected, projection_normed);
        backend.add(projection_normed, 1.0, FRAC_1_SQRT_2, per_layer_rows);
        backend.matmul(residual, &mut [Projection::new(&self.gate, &mut *projected)]);
        backend.gate(self.activation, projected, per_layer_rows);
        backend.matmul(per_layer_rows, &mut [Projection::new(&self.output, &mut *projected)]);
        self.norm.apply(backend, projected, normed);
    }
}
