//! The phases of a layer, in order, with the all-gathers that a tensor group needs between them.
//!
//! A rank's matrices have only some output rows, so a phase leaves only some columns in its buffer.
//! A gather then makes the buffer whole for the phase that reads it. A rank that is alone has no
//! gathers, and runs each MLP as one fused operation.

use covey_backend::Transfer;
use covey_backend::arithmetic::Encoding;

use crate::spec::{self, Axis, KeyValues, Matrix, Norm};

/// One stretch of a layer's work. A forward pass can yield between any two phases, since all that
/// one leaves for the next is in named buffers of the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Norms the residual stream, and makes the projections that may need a gather. This is first.
    MixerInput,
    /// Runs attention or a recurrence. This alone touches the layer's state.
    Mixer,
    /// Projects the heads' results to the hidden size.
    MixerOutput,
    /// Norms that projection and adds it to the residual stream, unless it is there already.
    MixerResidual,
    /// Norms the residual stream for the feed-forward block.
    FeedForwardNorm,
    /// Scores each row's experts.
    RouterLogits,
    /// Chooses each row's experts.
    Router,
    /// Runs the chosen experts, and sums their weighted results.
    RoutedExperts,
    /// Runs the first half of the chosen experts, up to their activation.
    ExpertsUp,
    /// Runs their second half, and sums their weighted results.
    ExpertsDown,
    /// Adds in the MLP that every token passes: the dense one, or the shared expert.
    DenseMlp,
    /// Runs the first half of that MLP.
    DenseUp,
    /// Adds in its second half.
    DenseDown,
    /// Norms and sums the results of a dense MLP and of the experts beside it.
    JoinExperts,
    /// Norms the feed-forward block's result, and adds it to the residual stream.
    PostNorm,
    /// Projects the workspace's `embedded` and the residual stream for a per-layer embedding.
    PerLayerInput,
    /// Gates the workspace's `per_layer_rows`, and projects them to the hidden size.
    PerLayerOutput,
    /// Norms that projection, and adds it to the residual stream.
    PerLayerResidual,
    /// Keeps only the rank's own columns of the residual stream, for its products to be added to.
    NarrowResidual,
    /// Opens the gather with this index. The phases up to the next `Wait` do not depend on it.
    Send(usize),
    /// Opens the gather of the layer's keys and values, if a later stage needs them.
    SendKv(usize),
    /// Waits until the open gather, if there is one, is complete.
    Wait,
}

/// The buffers of the workspace that can be gathered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BufferId {
    Residual,
    Normed,
    Queries,
    Keys,
    Values,
    BlockOutput,
    DenseOutput,
    DenseHidden,
    ExpertHidden,
    RouterLogits,
    Logits,
}

/// One buffer of a gather.
#[derive(Clone, Debug)]
pub(crate) struct Plane {
    pub buffer: BufferId,
    pub axis: Axis,
    pub rows_per_token: usize,
    pub transfer: Transfer,
}

/// A layer's phases, and the buffers of each of its gathers.
pub(crate) struct Program {
    pub phases: Vec<Phase>,
    pub gathers: Vec<Vec<Plane>>,
    is_split: bool,
}

impl Plane {
    pub fn exact(buffer: BufferId, axis: Axis) -> Self {
        Self { buffer, axis, rows_per_token: 1, transfer: Transfer::F32 }
    }

    /// A buffer that holds the product of a matrix which is cut in blocks.
    pub fn product(buffer: BufferId, matrix: &Matrix) -> Self {
        Self::exact(buffer, Axis::rows(matrix))
    }

    /// A buffer that only `consumer` reads. It travels as int8 if `consumer` would quantize it.
    fn input_of(buffer: BufferId, axis: Axis, consumer: &Matrix) -> Self {
        let is_quantized = matches!(Encoding::of(consumer.shape), Ok(Encoding::Quantized(_)));
        let is_int8 = is_quantized && axis.is_in_blocks();
        let transfer = if is_int8 { Transfer::Int8 } else { Transfer::F32 };
        Self { transfer, ..Self::exact(buffer, axis) }
    }

    fn hidden_of(buffer: BufferId, mlp: &spec::Mlp) -> Self {
        Self::input_of(buffer, Axis::rows(&mlp.up), &mlp.down)
    }
}

/// Lists the gathers that a tensor group makes in a layer, each as the bytes of all ranks' parts
/// together for one token.
pub fn gather_row_bytes(layer: &spec::Layer) -> Vec<u64> {
    let program = Program::new(layer, true);
    let bytes = |plane: &Plane| plane.rows_per_token * plane.transfer.bytes(plane.axis.width());
    let gather = |phase: &Phase| match *phase {
        Phase::Send(index) => Some(program.gathers[index].iter().map(bytes).sum::<usize>() as u64),
        _ => None,
    };
    program.phases.iter().filter_map(gather).collect()
}

/// Whether a norm spans more than a head, so that a rank needs the other ranks' heads for it.
pub(crate) fn spans_heads(norm: &Option<Norm>, head_size: usize) -> bool {
    matches!(norm, Some(Norm::Rms { size, .. }) if *size > head_size)
}

impl Program {
    /// Lists the phases of a whole layer, for a group of several ranks if `is_split`.
    pub fn new(layer: &spec::Layer, is_split: bool) -> Self {
        let mut program = Self { phases: Vec::new(), gathers: Vec::new(), is_split };
        program.mixer(layer);
        program.phases.push(Phase::FeedForwardNorm);
        if is_split {
            program.split_feed_forward(layer);
        } else {
            program.fused_feed_forward(&layer.feed_forward);
        }
        if matches!(layer.feed_forward, spec::FeedForward::DenseAndExperts(_)) {
            program.phases.push(Phase::JoinExperts);
        }
        if matches!(layer.residual, spec::Residual::PostNorm(_)) {
            program.phases.push(Phase::PostNorm);
        }
        program.per_layer_embedding(layer);
        program
    }

    /// Adds a gather of `planes`, and the phases that run while it is under way.
    fn gather(&mut self, planes: impl IntoIterator<Item = Plane>, meanwhile: Option<Phase>) {
        self.gather_by(Phase::Send, planes.into_iter().collect(), meanwhile);
    }

    fn gather_by(
        &mut self,
        send: fn(usize) -> Phase,
        planes: Vec<Plane>,
        meanwhile: Option<Phase>,
    ) {
        if !self.is_split {
            return;
        }
        if planes.is_empty() {
            return self.phases.extend(meanwhile);
        }
        self.phases.push(send(self.gathers.len()));
        self.phases.extend(meanwhile);
        self.phases.push(Phase::Wait);
        self.gathers.push(planes);
    }

    fn mixer(&mut self, layer: &spec::Layer) {
        self.phases.push(Phase::MixerInput);
        self.gather(mixer_inputs(layer), None);
        self.phases.push(Phase::Mixer);
        if let spec::Mixer::GroupedQuery(mixer) = &layer.mixer {
            let plane = |buffer| Plane::exact(buffer, mixer.kv_axis());
            self.gather_by(
                Phase::SendKv,
                [BufferId::Keys, BufferId::Values].map(plane).into(),
                None,
            );
        }
        let output = layer.mixer.output();
        let adds = matches!(layer.residual, spec::Residual::Add { .. });
        let results = Plane::input_of(BufferId::BlockOutput, layer.mixer.result_axis(), output);
        self.gather([results], adds.then_some(Phase::NarrowResidual));
        self.phases.push(Phase::MixerOutput);
        let projected = if adds { BufferId::Residual } else { BufferId::Normed };
        self.gather([Plane::product(projected, output)], None);
        self.phases.push(Phase::MixerResidual);
    }

    fn fused_feed_forward(&mut self, block: &spec::FeedForward) {
        let experts = [Phase::RouterLogits, Phase::Router, Phase::RoutedExperts].into_iter();
        let dense = block.dense().map(|_| Phase::DenseMlp).into_iter();
        match block {
            spec::FeedForward::Dense(_) => self.phases.extend(dense),
            spec::FeedForward::Experts(_) => self.phases.extend(experts.chain(dense)),
            // Here the router overwrites the dense MLP's input.
            spec::FeedForward::DenseAndExperts(_) => self.phases.extend(dense.chain(experts)),
        }
    }

    /// The routed experts and the MLP that every token passes share their two gathers.
    fn split_feed_forward(&mut self, layer: &spec::Layer) {
        let dense = layer.feed_forward.dense();
        let experts = layer.feed_forward.experts();
        let mut hidden =
            Vec::from_iter(dense.map(|mlp| Plane::hidden_of(BufferId::DenseHidden, mlp)));
        let dense_up = dense.map(|_| Phase::DenseUp);
        if let Some(experts) = experts {
            self.phases.push(Phase::RouterLogits);
            let logits = Plane::product(BufferId::RouterLogits, &experts.logits);
            self.gather(layer.small_splits().router.then_some(logits), dense_up);
            self.phases.extend([Phase::Router, Phase::ExpertsUp]);
            let plane = Plane::hidden_of(BufferId::ExpertHidden, &experts.first);
            hidden.push(Plane { rows_per_token: experts.router.top_k, ..plane });
        } else {
            self.phases.extend(dense_up);
        }
        let results: &[_] = match (&layer.feed_forward, &layer.residual) {
            (spec::FeedForward::DenseAndExperts(_), _) => {
                &[BufferId::DenseOutput, BufferId::BlockOutput]
            }
            (_, spec::Residual::PostNorm(_)) => &[BufferId::BlockOutput],
            (_, spec::Residual::Add { .. }) => &[BufferId::Residual],
        };
        self.gather(hidden, (results == [BufferId::Residual]).then_some(Phase::NarrowResidual));
        self.phases.extend(experts.map(|_| Phase::ExpertsDown));
        self.phases.extend(dense.map(|_| Phase::DenseDown));
        // All matrices that project to the hidden size are cut alike.
        self.gather(
            results.iter().map(|&buffer| Plane::product(buffer, layer.mixer.output())),
            None,
        );
    }

    fn per_layer_embedding(&mut self, layer: &spec::Layer) {
        let Some(embedding) = layer.per_layer_embedding() else { return };
        let small = layer.small_splits();
        let inputs = [
            Plane::product(BufferId::Keys, &embedding.projection),
            Plane::product(BufferId::Queries, &embedding.gate),
        ];
        let output = Plane::product(BufferId::BlockOutput, &embedding.output);
        self.phases.push(Phase::PerLayerInput);
        self.gather(inputs.into_iter().filter(|_| small.per_layer_inputs), None);
        self.phases.push(Phase::PerLayerOutput);
        self.gather(small.per_layer_output.then_some(output), None);
        self.phases.push(Phase::PerLayerResidual);
    }
}

/// The products of [`Phase::MixerInput`] that a rank needs whole.
fn mixer_inputs(layer: &spec::Layer) -> Vec<Plane> {
    match &layer.mixer {
        spec::Mixer::GroupedQuery(mixer) => {
            let mut normed = vec![(&mixer.query_norm, BufferId::Queries, mixer.query_axis())];
            if let KeyValues::Own(own) = &mixer.keys {
                normed.push((&own.key_norm, BufferId::Keys, mixer.kv_axis()));
                normed.push((&own.value_norm, BufferId::Values, mixer.kv_axis()));
            }
            normed.retain(|(norm, ..)| spans_heads(norm, mixer.head_size));
            normed.into_iter().map(|(_, buffer, axis)| Plane::exact(buffer, axis)).collect()
        }
        spec::Mixer::Latent(mixer) if layer.small_splits().latent_inputs => {
            let buffers = [BufferId::Values, BufferId::BlockOutput, BufferId::Queries].into_iter();
            buffers.zip(mixer.inputs()).map(|(id, matrix)| Plane::product(id, matrix)).collect()
        }
        spec::Mixer::Latent(_) | spec::Mixer::DeltaNet(_) => Vec::new(),
    }
}
