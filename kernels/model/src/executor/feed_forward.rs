//! Feed-forward blocks on a backend. Each type here is the loaded form of the spec's type of the same
//! name, and each method that runs is one phase of a layer.

use covey_backend::{Activation, Backend, Combine, GroupedRows, Projection, Router, RouterVectors};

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

    fn experts(&self) -> Option<&Experts<B>> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts),
            Self::DenseAndExperts(block) => Some(&block.experts),
        }
    }

    /// The routed experts that this block holds.
    pub fn routed(&self) -> &[Mlp<B>] {
        self.experts().map_or(&[], |experts| &experts.routed)
    }

    pub fn router_weight(&self) -> Option<&B::Weight> {
        self.experts().map(|experts| &experts.router_weight)
    }

    /// The MLP that every token passes: the dense one, or the shared expert if there is one.
    pub fn dense(&self) -> Option<&Mlp<B>> {
        match self {
            Self::Dense(mlp) => Some(mlp),
            Self::Experts(experts) => experts.shared.as_ref(),
            Self::DenseAndExperts(block) => Some(&block.dense),
        }
    }

    /// Fills the workspace's `router_logits`.
    pub fn score_experts(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { residual, normed, router_logits, temporaries: [input, ..], .. } = work;
        match self {
            Self::Dense(_) => {}
            Self::Experts(experts) => experts.score(backend, normed, router_logits),
            Self::DenseAndExperts(block) => {
                block.router_norm.apply(backend, residual, input);
                block.experts.score(backend, input, router_logits);
            }
        }
    }

    /// Chooses each row's experts, and leaves the experts' input in the workspace's `normed`.
    pub fn route(&self, backend: &B, work: &mut Workspace<B>) {
        if let Some(experts) = self.experts() {
            experts.route(backend, &work.router_logits, &mut work.routes);
        }
        if let Self::DenseAndExperts(block) = self {
            block.input_norm.apply(backend, &work.residual, &mut work.normed);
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
        experts.score(backend, input, logits);
        experts.route(backend, logits, routes);
        true
    }

    /// Runs the routed experts that this block holds.
    pub fn run_experts(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        let (input, ExpertOutput { routes, combine, output }) = self.expert_io(combine, work);
        backend.experts(input, routes, self.routed(), combine, output);
    }

    /// Fills the workspace's `expert_hidden` with the chosen experts' activations.
    pub fn experts_up(&self, backend: &B, work: &mut Workspace<B>) {
        let Some(Experts { routed, router, .. }) = self.experts() else { return };
        let Workspace { normed, expert_hidden, expert_rows, temporaries: [gates, ..], .. } = work;
        expert_rows.sort(backend, &work.routes, router.top_k);
        let sources = Some(&expert_rows.sources[..]);
        let groups = &expert_rows.groups[..];
        let weight = &|expert: usize| &routed[expert].gate;
        backend.matmul_groups(normed, GroupedRows { sources, groups, weight }, gates);
        let weight = &|expert: usize| &routed[expert].up;
        backend.matmul_groups(normed, GroupedRows { sources, groups, weight }, expert_hidden);
        backend.gate(routed[0].activation, gates, expert_hidden);
    }

    /// Takes the workspace's `expert_hidden` through the rest of the experts, and sums the results.
    pub fn experts_down(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        let Workspace { residual, block_output, expert_hidden, expert_rows, routes, .. } = work;
        let [sorted, results, _] = &mut work.temporaries;
        let weight = &|expert: usize| &self.routed()[expert].down;
        let rows = GroupedRows { sources: None, groups: &expert_rows.groups, weight };
        backend.matmul_groups(expert_hidden, rows, sorted);
        backend.gather(sorted, &expert_rows.sorted_rows, results);
        let combine = self.combine_of_experts(combine);
        let output = destination(combine, residual, block_output);
        backend.view(results, |results| backend.combine_experts(routes, results, combine, output));
    }

    /// Beside a dense MLP, the experts' sum passes a norm of its own before it joins anything.
    fn combine_of_experts(&self, combine: Combine) -> Combine {
        if matches!(self, Self::DenseAndExperts(_)) { Combine::Replace } else { combine }
    }

    /// The routed experts' input, and where their sum goes, for a block that combines as given.
    pub fn expert_io<'a>(
        &self,
        combine: Combine,
        work: &'a mut Workspace<B>,
    ) -> (&'a B::Buffer, ExpertOutput<'a, B>) {
        let Workspace { residual, normed, block_output, routes, .. } = work;
        let combine = self.combine_of_experts(combine);
        let output = destination(combine, residual, block_output);
        (normed, ExpertOutput { routes, combine, output })
    }

    /// Adds in the MLP that every token passes, as one operation.
    pub fn run_dense(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        self.add_dense(backend, combine, work, |mlp, input, _, combine, output| {
            backend.feed_forward(input, mlp, combine, output);
        });
    }

    /// Fills the workspace's `dense_hidden` with the activations of that MLP.
    pub fn dense_up(&self, backend: &B, work: &mut Workspace<B>) {
        let Some(mlp) = self.dense() else { return };
        let Workspace { normed, dense_hidden, temporaries: [gates, ..], .. } = work;
        let up = Projection::new(&mlp.up, &mut *dense_hidden);
        backend.matmul(normed, &mut [Projection::new(&mlp.gate, &mut *gates), up]);
        backend.gate(mlp.activation, gates, dense_hidden);
    }

    /// Adds in that MLP, from the workspace's `dense_hidden`.
    pub fn dense_down(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        self.add_dense(backend, combine, work, |mlp, _, hidden, combine, output| {
            backend.matmul(hidden, &mut [Projection { weight: &mlp.down, combine, output }]);
        });
    }

    /// `run` gets the MLP, its input, its activations if they are known, and where its result goes.
    fn add_dense(
        &self,
        backend: &B,
        combine: Combine,
        work: &mut Workspace<B>,
        run: impl FnOnce(&Mlp<B>, &B::Buffer, &B::Buffer, Combine, &mut B::Buffer),
    ) {
        let Some(mlp) = self.dense() else { return };
        let Workspace { residual, normed, block_output, dense_output, dense_hidden, .. } = work;
        let [gate_logits, result, _] = &mut work.temporaries;
        let output = destination(combine, residual, block_output);
        match self {
            Self::Dense(_) => run(mlp, normed, dense_hidden, combine, output),
            Self::Experts(experts) => {
                run(mlp, normed, dense_hidden, Combine::Replace, result);
                if let Some(gate) = &experts.shared_gate {
                    backend.matmul(normed, &mut [Projection::new(gate, &mut *gate_logits)]);
                    backend.gate(Activation::Sigmoid, gate_logits, result);
                }
                let scale = match combine {
                    Combine::Add { scale } => scale,
                    Combine::Replace => 1.0,
                };
                backend.add(result, scale, 1.0, output);
            }
            Self::DenseAndExperts(_) => {
                run(mlp, normed, dense_hidden, Combine::Replace, dense_output)
            }
        }
    }

    /// Norms and sums the results of a dense MLP and of the experts beside it.
    pub fn join_experts(&self, backend: &B, combine: Combine, work: &mut Workspace<B>) {
        let Self::DenseAndExperts(block) = self else { return };
        let Workspace { residual, block_output, dense_output, temporaries, .. } = work;
        let [dense_normed, result, _] = temporaries;
        block.dense_norm.apply(backend, dense_output, dense_normed);
        block.output_norm.apply(backend, block_output, result);
        backend.add(dense_normed, 1.0, 1.0, result);
        match combine {
            Combine::Replace => std::mem::swap(result, block_output),
            Combine::Add { scale } => backend.add(result, scale, 1.0, residual),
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

    fn score(&self, backend: &B, input: &B::Buffer, logits: &mut B::Buffer) {
        backend.matmul(input, &mut [Projection::new(&self.router_weight, logits)]);
    }

    fn route(&self, backend: &B, logits: &B::Buffer, routes: &mut B::Routes) {
        backend.route(self.router, self.router_vectors.map(|vector| vector), logits, routes);
    }
}
