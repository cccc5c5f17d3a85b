//! One step's forward pass through a stage's layers.
//!
//! A layer is a short list of [`Phase`]s, and a pass is a program counter over them, with its
//! buffers. [`Executor::advance`] runs phases until one needs something that only the caller can
//! get, and yields that request. The caller can run other passes while it waits for the answer.

use std::ops::Range;

use covey_backend::{Backend, Route};
use covey_cache::BlockCopy;

use super::feed_forward::ExpertOutput;
use super::gather::{Outgoing, RankSet};
use super::mtp::Drafting;
use super::program::Phase;
use super::workspace::{Workspace, columns_of};
use super::{Executor, ExpertLocation, KvStore, Output, RunError, SpanResult, Step};
use crate::sampler::SampleError;

/// A step in progress, with its buffers. One value serves step after step.
pub struct ForwardPass<B: Backend> {
    pub(super) work: Workspace<B>,
    /// The step's block copies, which each layer makes as the pass enters it.
    copies: Vec<BlockCopy>,
    /// The layer that the pass is in, or is about to enter.
    pub(super) layer: usize,
    /// The index of the next phase of that layer.
    pub(super) phase: usize,
    /// Whether the mixer of that layer has run.
    has_mixed: bool,
    /// The layer that tends the MTP head's KV, until the pass has drafted.
    mtp_layer: Option<usize>,
    /// The head's results, once it has them all.
    results: Option<Vec<Result<SpanResult, SampleError>>>,
    drafting: Drafting,
    pub(super) prefetched: Prefetched,
}

/// How much of the next weights has been read into the cache during the open gather.
#[derive(Clone, Copy, Default)]
pub(super) struct Prefetched {
    /// The number of weights that have been read to their end.
    pub weights: usize,
    /// The number of pieces that have been read of the next one.
    pub pieces: usize,
    /// The number of pieces that have been read in all.
    pub total: usize,
}

/// Why a forward pass has returned to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yield {
    /// A layer has routed its rows to experts that the executor does not hold. The pass goes on
    /// once it has been given their results.
    NeedsExperts,
    /// The pass has a part to send to the other ranks of its tensor group, and goes on once it has
    /// received theirs. Every rank yields the same gathers in the same order.
    Gather,
    /// The pass has come to a layer that it may not enter yet.
    Blocked,
    /// The pass has been through every layer, and can be finished.
    Done,
}

/// The rows of a pass for which a layer's router has just chosen experts.
pub struct RoutedRows<'a, B: Backend> {
    /// The index of the layer.
    pub layer: usize,
    /// The experts' input.
    pub input: &'a B::Buffer,
    /// The experts that each row has chosen, with their weights.
    pub routes: &'a B::Routes,
    work: &'a Workspace<B>,
}

impl<B: Backend> RoutedRows<'_, B> {
    /// The index of the span that each row belongs to.
    pub fn spans(&self) -> impl Iterator<Item = usize> {
        self.work.row_spans()
    }
}

impl<B: Backend> ForwardPass<B> {
    /// Makes a pass, which takes no memory until it is used.
    pub fn new(backend: &B) -> Self {
        Self {
            work: Workspace::new(backend),
            copies: Vec::new(),
            layer: 0,
            phase: 0,
            has_mixed: false,
            mtp_layer: None,
            results: None,
            drafting: Drafting::default(),
            prefetched: Prefetched::default(),
        }
    }

    /// The first layer whose state this pass has yet to read and write. A later step must not enter
    /// that layer, or it would see KV with a gap in it.
    pub fn frontier(&self) -> usize {
        (self.layer + usize::from(self.has_mixed)).min(self.mtp_layer.unwrap_or(usize::MAX))
    }

    /// This rank's part of the open gather, if one is open.
    pub fn outgoing(&self) -> Option<Outgoing<'_>> {
        self.work.exchange.outgoing()
    }

    /// The ranks whose parts the open gather still lacks.
    pub fn awaited(&self) -> RankSet {
        self.work.exchange.awaited()
    }

    /// The request of a pass that has yielded [`Yield::NeedsExperts`].
    pub fn routed_rows(&self) -> RoutedRows<'_, B> {
        let work = &self.work;
        RoutedRows { layer: self.layer, input: &work.normed, routes: &work.routes, work }
    }

    fn leave_layer(&mut self) {
        self.enter_layer(self.layer + 1);
    }

    fn enter_layer(&mut self, layer: usize) {
        self.layer = layer;
        self.phase = 0;
        self.has_mixed = false;
    }
}

impl<B: Backend> Executor<B> {
    /// Runs a whole step.
    ///
    /// # Errors
    ///
    /// If the step is malformed, or needs experts or ranks that the executor does not have.
    pub fn run<'p>(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &'p mut ForwardPass<B>,
    ) -> Result<Output<'p>, RunError> {
        self.run_layers(kv, step, pass)?;
        self.finish(kv, step, pass)
    }

    /// Takes a step through every layer, but does not finish it.
    pub(crate) fn run_layers(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &mut ForwardPass<B>,
    ) -> Result<(), RunError> {
        self.begin(kv, step, pass)?;
        match self.advance(kv, pass, usize::MAX, |_| ())? {
            Yield::Done => Ok(()),
            Yield::Gather => Err(RunError::NeedsRanks),
            Yield::NeedsExperts | Yield::Blocked => Err(RunError::NotLoaded),
        }
    }

    /// Checks a step, and takes in all that the layers need of it. This leaves `kv` as it was.
    pub fn begin(
        &self,
        kv: &KvStore<B>,
        step: &Step<'_>,
        pass: &mut ForwardPass<B>,
    ) -> Result<(), RunError> {
        pass.enter_layer(self.range.start);
        pass.mtp_layer = self.mtp.as_ref().map(|_| self.spec.layers.len() - 1);
        pass.results = None;
        pass.drafting = Drafting::default();
        pass.work.exchange.reset();
        self.check(kv, step)?;
        let Self { backend, source, spec, range, .. } = self;
        step.copies.clone_into(&mut pass.copies);
        let work = &mut pass.work;
        work.begin(step.spans);
        if step.spans.is_empty() {
            return Ok(());
        }
        if spec.layers[range.clone()].iter().any(|layer| layer.per_layer_embedding().is_some()) {
            work.embed(backend, &**source, &spec.embedding, |work| &mut work.embedded)?;
        }
        if range.start == 0 {
            return work.embed(backend, &**source, &spec.embedding, |work| &mut work.residual);
        }
        work.upload_activations(backend, step.activations, spec.hidden_size(), &self.kv_inputs);
        Ok(())
    }

    /// Whether a step may enter the layers while an earlier one is still among them. It may not if
    /// a layer reads what the later step would write in an earlier layer.
    pub fn allows_overlap(&self) -> bool {
        self.spec.layers[self.range.clone()].iter().all(|layer| layer.mixer.kv_source().is_none())
    }

    /// Runs the phases of a pass that has begun, until it must yield. It does not enter the layer
    /// `layer_limit`.
    ///
    /// `observe` sees the choices of each layer whose experts the executor holds itself.
    pub fn advance(
        &self,
        kv: &mut KvStore<B>,
        pass: &mut ForwardPass<B>,
        layer_limit: usize,
        mut observe: impl FnMut(RoutedRows<'_, B>),
    ) -> Result<Yield, RunError> {
        let backend = &*self.backend;
        while pass.layer < self.range.end {
            if pass.phase == 0 {
                if pass.layer >= layer_limit {
                    return Ok(Yield::Blocked);
                }
                self.prepare_state(kv, pass);
            }
            let index = pass.layer;
            let layer = &self.layers[&index];
            let state = kv.state(self.state_layer(index)).ok_or(RunError::ForeignKv)?;
            // A step may have no rows, and only copy blocks.
            while pass.work.has_rows()
                && let Some(&phase) = layer.phases().get(pass.phase)
            {
                match phase {
                    Phase::RoutedExperts if self.config.experts == ExpertLocation::Apart => {
                        return Ok(Yield::NeedsExperts);
                    }
                    Phase::RoutedExperts | Phase::ExpertsUp => observe(pass.routed_rows()),
                    Phase::PerLayerInput => self.embed_for_layer(index, &mut pass.work)?,
                    Phase::SendKv(_) if !self.sends_kv_of(index) => {
                        pass.phase += 1;
                        continue;
                    }
                    Phase::Send(_) | Phase::SendKv(_) => pass.prefetched = Prefetched::default(),
                    _ => {}
                }
                if !layer.run_phase(&mut pass.phase, backend, state, &mut pass.work) {
                    return Ok(Yield::Gather);
                }
                match phase {
                    Phase::Mixer => pass.has_mixed = true,
                    Phase::MixerResidual => self.after_mixer(index, &mut pass.work),
                    _ => {}
                }
            }
            if self.is_last_layer(index) {
                self.after_last_layer(&mut pass.work);
            }
            pass.leave_layer();
        }
        Ok(Yield::Done)
    }

    /// Answers [`Yield::NeedsExperts`]: `combine` must put the weighted sum of the experts' results
    /// where its argument says, as [`Backend::combine_experts`] does.
    pub fn supply_experts(
        &self,
        pass: &mut ForwardPass<B>,
        combine: impl FnOnce(ExpertOutput<'_, B>),
    ) {
        let layer = &self.layers[&pass.layer];
        assert_eq!(layer.phases()[pass.phase], Phase::RoutedExperts, "the pass waits for experts");
        combine(layer.expert_output(&mut pass.work));
        pass.phase += 1;
    }

    /// Predicts which experts the next layer will choose for a pass that waits for experts, so that
    /// they can be read from disk early. `choices` is left empty if that layer allows no prediction.
    pub fn predict_next_experts(&self, pass: &mut ForwardPass<B>, choices: &mut Vec<Route>) {
        choices.clear();
        if let Some(next) = self.layers.get(&(pass.layer + 1))
            && next.predict_routes(&self.backend, &mut pass.work)
        {
            self.backend.read_routes(&pass.work.predicted_routes, choices);
        }
    }

    /// Runs the LM head and the MTP head for a pass that has been through every layer, until it
    /// yields [`Yield::Gather`] or [`Yield::Done`]. `step` is the one that the pass began with,
    /// though its activations are not read again.
    pub fn read_out(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &mut ForwardPass<B>,
    ) -> Result<Yield, RunError> {
        let ForwardPass { work, results, drafting, .. } = pass;
        if let Some(head) = &self.head
            && !step.spans.is_empty()
        {
            if results.is_none() {
                *results = head.answer(&self.backend, work, step.spans);
            }
            let Some(results) = results else { return Ok(Yield::Gather) };
            if !self.draft(kv, step.spans, results, drafting, work)? {
                return Ok(Yield::Gather);
            }
        }
        pass.mtp_layer = None;
        Ok(Yield::Done)
    }

    /// Gives the output of a pass that has yielded [`Yield::Done`], after doing what is left of
    /// [`read_out`](Self::read_out). Of a tensor group's last stage, only rank 0 has any results.
    pub fn finish<'p>(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &'p mut ForwardPass<B>,
    ) -> Result<Output<'p>, RunError> {
        if self.read_out(kv, step, pass)? != Yield::Done {
            return Err(RunError::NeedsRanks);
        }
        Ok(match (&self.head, step.spans) {
            (Some(_), _) => Output::Tokens(pass.results.take().unwrap_or_default()),
            (None, []) => Output::Activations(&[]),
            (None, _) => {
                Output::Activations(pass.work.read_activations(&self.backend, &self.kv_outputs))
            }
        })
    }

    /// Gives the logits of some of the rows that a step scores. On the last stage, this can take the
    /// place of [`finish`](Self::finish).
    pub fn logits<'p>(
        &self,
        pass: &'p mut ForwardPass<B>,
        rows: Range<usize>,
    ) -> Result<&'p [f32], RunError> {
        let head = self.head.as_ref().ok_or(RunError::NotLoaded)?;
        let work = &mut pass.work;
        head.normalise(&self.backend, work, rows.start..rows.end.min(work.output_rows.len()));
        if head.project(&self.backend, work) {
            return Err(RunError::NeedsRanks);
        }
        head.read_logits(&self.backend, work);
        Ok(&work.host)
    }

    /// The layer whose state the layer at `index` reads.
    pub(super) fn state_layer(&self, index: usize) -> usize {
        self.spec.layers[index].mixer.kv_source().unwrap_or(index)
    }

    /// Whether a later stage needs the keys and values of the layer at `index`.
    fn sends_kv_of(&self, index: usize) -> bool {
        self.kv_outputs.iter().any(|output| output.layer == index)
    }

    fn is_last_layer(&self, index: usize) -> bool {
        index + 1 == self.spec.layers.len()
    }

    /// Brings the state that a layer reads up to date, before its mixer runs.
    ///
    /// The stage's first layer also tends the stage's copies of earlier layers' shared KV, and the
    /// model's last layer tends the KV of the MTP head.
    fn prepare_state(&self, kv: &mut KvStore<B>, pass: &mut ForwardPass<B>) {
        let backend = &*self.backend;
        let index = pass.layer;
        let inputs = if index == self.range.start { &self.kv_inputs[..] } else { &[] };
        let mtp = self.is_last_layer(index).then_some(index + 1);
        for layer in inputs.iter().map(|input| input.layer).chain([index]).chain(mtp) {
            kv.copy_blocks(backend, layer, &pass.copies);
        }
        if !pass.work.has_rows() {
            return;
        }
        let Workspace { shared_kv, batches, keys, values, host, .. } = &mut pass.work;
        for (input, columns) in inputs.iter().zip(&self.kv_input_columns) {
            let Some(state) = kv.state(input.layer) else { continue };
            let shared = &shared_kv[&input.layer];
            let [keys, values] = [(&shared.keys, &mut *keys), (&shared.values, &mut *values)]
                .map(|(all, own)| columns_of(backend, columns, all, own, host));
            state.pages().append(backend, batches, keys, values);
        }
    }

    fn after_mixer(&self, index: usize, work: &mut Workspace<B>) {
        if self.sends_kv_of(index) {
            work.share_kv(&self.backend, index);
        }
        // After the last mixer, a row that gives no logits affects nothing, unless a per-layer
        // embedding or the MTP head still reads every row.
        if self.is_last_layer(index)
            && self.spec.layers[index].per_layer_embedding().is_none()
            && self.mtp.is_none()
        {
            work.keep_output_rows(&self.backend);
        }
    }

    fn after_last_layer(&self, work: &mut Workspace<B>) {
        if work.is_narrowed || !work.has_rows() {
            return;
        }
        if let Some(head) = &self.head
            && self.mtp.is_some()
        {
            head.norm.apply(&self.backend, &work.residual, &mut work.hidden);
        }
        work.keep_output_rows(&self.backend);
    }

    /// Looks the step's tokens up in a layer's own embedding table, if it has one.
    fn embed_for_layer(&self, index: usize, work: &mut Workspace<B>) -> Result<(), RunError> {
        let Some(own) = self.spec.layers[index].per_layer_embedding() else { return Ok(()) };
        work.embed(&self.backend, &*self.source, &own.embedding, |work| &mut work.per_layer_rows)
    }
}
