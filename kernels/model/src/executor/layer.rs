//! A layer on a backend, as a list of phases. Each struct here is the loaded form of the spec's type of
//! the same name.

use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use covey_backend::{Activation, Backend, Combine, Projection};

use super::error::LoadError;
use super::feed_forward::{ExpertOutput, FeedForward};
use super::gather::{Gather, Recipients};
use super::kv::LayerState;
use super::load::{Loader, Norm, optional};
use super::mixer::Mixer;
use super::program::{Phase, Program};
use super::workspace::{Workspace, keep_columns};
use crate::spec::{self, Axis, Columns, Rank};

pub(crate) struct Layer<B: Backend> {
    phases: Vec<Phase>,
    gathers: Vec<Arc<Gather>>,
    /// The columns of the residual stream that this rank adds to.
    residual_columns: Columns,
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
    /// Loads the whole of a layer.
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Layer) -> Result<Self, LoadError> {
        Self::load_share(loader, spec, &Rank::default())
    }

    /// Loads what one rank holds of a layer.
    pub fn load_share(
        loader: &mut Loader<'_, B>,
        whole: &spec::Layer,
        rank: &Rank,
    ) -> Result<Self, LoadError> {
        let spec = &whole.shard(rank);
        let Program { phases, gathers, .. } = Program::new(whole, !rank.is_alone());
        Ok(Self {
            phases,
            gathers: gathers.iter().map(|all| Gather::new(all, Recipients::All, rank)).collect(),
            residual_columns: Axis::rows(whole.mixer.output()).held(rank),
            mixer: Mixer::load(loader, &spec.mixer, &whole.mixer, rank)?,
            mixer_output: loader.matrix(spec.mixer.output())?,
            mixer_norm: loader.norm(&spec.mixer_norm)?,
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

    /// Runs the whole of a layer that holds its own experts and has no gathers.
    pub fn run(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        self.run_until(self.phases.len(), &mut 0, backend, state, work);
    }

    /// Runs the phases from `next` up to `end`, and says whether it got there. If not, the pass
    /// must yield for a gather. The layer's KV is not gathered for a later stage.
    pub fn run_until(
        &self,
        end: usize,
        next: &mut usize,
        backend: &B,
        state: &mut LayerState<B>,
        work: &mut Workspace<B>,
    ) -> bool {
        while *next < end {
            if matches!(self.phases[*next], Phase::SendKv(_)) {
                *next += 1;
            } else if !self.run_phase(next, backend, state, work) {
                return false;
            }
        }
        true
    }

    /// Runs the phase with the index `next`, and moves that on unless the phase has to wait. It
    /// says whether the pass may go on, and need not yield for a gather.
    pub fn run_phase(
        &self,
        next: &mut usize,
        backend: &B,
        state: &mut LayerState<B>,
        work: &mut Workspace<B>,
    ) -> bool {
        let block = &self.feed_forward;
        let combine = self.combine();
        match self.phases[*next] {
            Phase::Send(gather) | Phase::SendKv(gather) => {
                *next += 1;
                return !work.send(backend, &self.gathers[gather]);
            }
            Phase::Wait => {
                if !work.exchange.close() {
                    return false;
                }
            }
            Phase::NarrowResidual => {
                keep_columns(backend, &self.residual_columns, &mut work.residual, &mut work.host);
            }
            Phase::MixerInput => {
                self.mixer_norm.apply(backend, &work.residual, &mut work.normed);
                self.mixer.project(backend, work);
            }
            Phase::Mixer => self.mixer.run(backend, state, work),
            Phase::MixerOutput => self.project_mixer_output(backend, work),
            Phase::MixerResidual => self.norm_mixer_output(backend, work),
            Phase::FeedForwardNorm => {
                self.feed_forward_norm.apply(backend, &work.residual, &mut work.normed);
            }
            Phase::RouterLogits => block.score_experts(backend, work),
            Phase::Router => block.route(backend, work),
            Phase::RoutedExperts => block.run_experts(backend, combine, work),
            Phase::ExpertsUp => block.experts_up(backend, work),
            Phase::ExpertsDown => block.experts_down(backend, combine, work),
            Phase::DenseMlp => block.run_dense(backend, combine, work),
            Phase::DenseUp => block.dense_up(backend, work),
            Phase::DenseDown => block.dense_down(backend, combine, work),
            Phase::JoinExperts => block.join_experts(backend, combine, work),
            Phase::PostNorm => self.post_norm(backend, work),
            phase @ (Phase::PerLayerInput | Phase::PerLayerOutput | Phase::PerLayerResidual) => {
                if let Residual::PostNorm(norms) = &self.residual
                    && let Some(embedding) = &norms.per_layer_embedding
                {
                    embedding.run_phase(phase, norms.scale, backend, work);
                }
            }
        }
        *next += 1;
        true
    }

    /// Lists the weights that the phases from `next` on will read first. The list ends where that
    /// depends on a router's choices which have yet to be made.
    pub fn next_weights<'a>(
        &'a self,
        next: usize,
        work: &'a Workspace<B>,
    ) -> impl Iterator<Item = &'a B::Weight> {
        let block = &self.feed_forward;
        let known = self.phases[next..].iter().take_while(|&&phase| phase != Phase::Router);
        known.flat_map(move |&phase| {
            let first = match phase {
                Phase::MixerInput => Some(self.mixer.first_weight()),
                Phase::MixerOutput => Some(&self.mixer_output),
                Phase::RouterLogits => block.router_weight(),
                Phase::DenseUp => block.dense().map(|mlp| &mlp.gate),
                Phase::DenseDown => block.dense().map(|mlp| &mlp.down),
                _ => None,
            };
            let chosen =
                if phase == Phase::ExpertsDown { &work.expert_rows.groups[..] } else { &[] };
            first.into_iter().chain(chosen.iter().map(|group| &block.routed()[group.weight].down))
        })
    }

    /// Whether the phases from `next` on include a router's choice.
    pub fn has_yet_to_route(&self, next: usize) -> bool {
        self.phases[next..].contains(&Phase::Router)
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
        let projection = match self.residual {
            Residual::Add { scale } => Projection::residual(&self.mixer_output, scale, residual),
            Residual::PostNorm(_) => Projection::new(&self.mixer_output, normed),
        };
        backend.matmul(block_output, &mut [projection]);
    }

    fn norm_mixer_output(&self, backend: &B, work: &mut Workspace<B>) {
        let Residual::PostNorm(norms) = &self.residual else { return };
        norms.mixer.apply(backend, &work.normed, &mut work.block_output);
        backend.add(&work.block_output, 1.0, 1.0, &mut work.residual);
    }

    fn post_norm(&self, backend: &B, work: &mut Workspace<B>) {
        let Residual::PostNorm(norms) = &self.residual else { return };
        norms.feed_forward.apply(backend, &work.block_output, &mut work.normed);
        // The layer's scale comes after its last part.
        let scale = if norms.per_layer_embedding.is_some() { 1.0 } else { norms.scale };
        backend.add(&work.normed, 1.0, scale, &mut work.residual);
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

    /// Runs one of the embedding's three phases. The mixer is done, so its buffers hold the
    /// projections between them. `scale` multiplies the residual stream at the end.
    fn run_phase(&self, phase: Phase, scale: f32, backend: &B, work: &mut Workspace<B>) {
        let Workspace { residual, normed, embedded, per_layer_rows, block_output, .. } = work;
        let projected = &mut work.keys;
        let gates = &mut work.queries;
        match phase {
            Phase::PerLayerInput => {
                backend.matmul(embedded, &mut [Projection::new(&self.projection, projected)]);
                backend.matmul(residual, &mut [Projection::new(&self.gate, gates)]);
            }
            Phase::PerLayerOutput => {
                self.projection_norm.apply(backend, projected, normed);
                backend.add(normed, 1.0, FRAC_1_SQRT_2, per_layer_rows);
                backend.gate(self.activation, gates, per_layer_rows);
                backend.matmul(per_layer_rows, &mut [Projection::new(&self.output, block_output)]);
            }
            _ => {
                self.norm.apply(backend, block_output, normed);
                backend.add(normed, 1.0, scale, residual);
            }
        }
    }
}
