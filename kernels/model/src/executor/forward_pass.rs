//! One step's way through a stage's layers. It stops at each layer of experts, so that the caller
//! can have them computed elsewhere and run other steps meanwhile.

use std::ops::Range;

use covey_backend::{Backend, Route};

use super::workspace::Workspace;
use super::{Executor, KvStore, Output, RunError, Step};

/// A step under way, with its buffers. One value serves step after step.
pub struct ForwardPass<B: Backend> {
    work: Workspace<B>,
    /// The layer that it is in, or is about to enter.
    layer: usize,
    is_routed: bool,
    /// Whether it has only the rows that give logits.
    is_narrowed: bool,
}

/// Where a forward pass has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Its layer has chosen experts. If they are outside, it needs their results.
    Routed,
    /// It has come to the layer that it may not enter.
    Held,
    /// It has passed every layer.
    Through,
}

impl<B: Backend> ForwardPass<B> {
    /// It takes no memory until it is used.
    pub fn new(backend: &B) -> Self {
        Self { work: Workspace::new(backend), layer: 0, is_routed: false, is_narrowed: false }
    }

    /// The layer that it is in, or is about to enter.
    pub fn layer(&self) -> usize {
        self.layer
    }

    /// The first layer whose state it has yet to read and write. The next step must not enter it.
    pub fn frontier(&self) -> usize {
        self.layer + usize::from(self.is_routed)
    }

    /// The rows that the chosen experts take, and where the results of experts that are outside go:
    /// an unweighted row for each choice.
    pub fn expert_rows(&mut self) -> (&B::Buffer, &mut Vec<f32>) {
        (&self.work.normed, &mut self.work.expert_results)
    }

    /// Those rows, and the experts that each has chosen.
    pub fn routed(&self) -> (&B::Buffer, &B::Routes) {
        (&self.work.normed, &self.work.routes)
    }

    /// The span that each of those rows belongs to.
    pub fn row_spans(&self) -> impl Iterator<Item = usize> {
        let spans = self.work.batches.all.spans().enumerate().filter(|_| !self.is_narrowed);
        let all = spans.flat_map(|(index, span)| span.rows.map(move |_| index));
        all.chain(self.work.asked.iter().filter(|_| self.is_narrowed).map(|&(span, _)| span))
    }
}

impl<B: Backend> Executor<B> {
    /// Runs a whole step through layers whose experts are inside.
    pub fn run<'p>(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &'p mut ForwardPass<B>,
    ) -> Result<Output<'p>, RunError> {
        self.begin(kv, step, pass)?;
        while self.advance(kv, step, pass, usize::MAX)? != Stop::Through {}
        self.finish(kv, step, pass)
    }

    /// Checks a step, and takes in its tokens and activations. This leaves `kv` as it was.
    pub fn begin(
        &self,
        kv: &KvStore<B>,
        step: &Step<'_>,
        pass: &mut ForwardPass<B>,
    ) -> Result<(), RunError> {
        self.check(kv, step)?;
        let Self { backend, source, spec, range, .. } = self;
        let spans = step.spans;
        pass.layer = range.start;
        pass.is_routed = false;
        pass.is_narrowed = false;
        let work = &mut pass.work;
        work.begin(spans);
        if spans.is_empty() {
            return Ok(());
        }
        if spec.layers[range.clone()].iter().any(|layer| layer.per_layer_embedding().is_some()) {
            work.embed(backend, &**source, &spec.embedding, spans, |work| &mut work.embedded)?;
        }
        if range.start == 0 {
            return work
                .embed(backend, &**source, &spec.embedding, spans, |work| &mut work.residual);
        }
        work.enter(backend, step.activations, spec.hidden_size(), &self.crossing[0]);
        Ok(())
    }

    /// Whether a step may enter the layers while an earlier one is still among them. It may not if
    /// a layer reads what the later step would write in an earlier layer.
    pub fn allows_overlap(&self) -> bool {
        self.spec.layers[self.range.clone()].iter().all(|layer| layer.mixer.kv_source().is_none())
    }

    /// Takes a step that has begun to its next stop, and not into the layer `limit`.
    pub fn advance(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &mut ForwardPass<B>,
        limit: usize,
    ) -> Result<Stop, RunError> {
        loop {
            if pass.is_routed {
                self.leave_layer(step, pass)?;
            }
            if pass.layer == self.range.end {
                return Ok(Stop::Through);
            } else if pass.layer >= limit {
                return Ok(Stop::Held);
            } else if !self.enter_layer(kv, step, pass)? {
                pass.layer += 1;
                continue;
            }
            pass.is_routed = true;
            if self.layers[&pass.layer].route(&self.backend, &mut pass.work) {
                return Ok(Stop::Routed);
            }
        }
    }

    /// Guesses the choices of the layer after a routed forward pass's, or else leaves none.
    pub fn guess_next(&self, pass: &mut ForwardPass<B>, choices: &mut Vec<Route>) {
        choices.clear();
        let next = self.layers.get(&(pass.layer + 1));
        if next.is_some_and(|next| next.guess(&self.backend, &mut pass.work)) {
            self.backend.read_routes(&pass.work.guessed, choices);
        }
    }

    /// The output of a step that is through.
    pub fn finish<'p>(
        &self,
        kv: &mut KvStore<B>,
        step: &Step<'_>,
        pass: &'p mut ForwardPass<B>,
    ) -> Result<Output<'p>, RunError> {
        let work = &mut pass.work;
        Ok(match (&self.head, step.spans) {
            (Some(_), []) => Output::Tokens(Vec::new()),
            (None, []) => Output::Activations(&[]),
            (Some(head), spans) => {
                let mut results = head.answer(&self.backend, work, spans);
                self.draft(kv, spans, &mut results, work)?;
                Output::Tokens(results)
            }
            (None, _) => Output::Activations(work.leave(&self.backend, &self.crossing[1])),
        })
    }

    /// In place of [`finish`](Self::finish), on the last stage: the logits of some of the rows that
    /// the step scores.
    pub fn logits<'p>(
        &self,
        pass: &'p mut ForwardPass<B>,
        rows: Range<usize>,
    ) -> Result<&'p [f32], RunError> {
        let head = self.head.as_ref().ok_or(RunError::NotLoaded)?;
        let work = &mut pass.work;
        head.normalise(&self.backend, work, rows.start..rows.end.min(work.asked.len()));
        head.logits(&self.backend, work);
        Ok(&work.host)
    }

    /// Does all that touches a layer's state, and says whether any row needs the rest of the layer.
    fn enter_layer(
        &self,
        kv: &mut KvStore<B>,
        &Step { copies, spans, .. }: &Step<'_>,
        ForwardPass { work, layer: index, is_narrowed, .. }: &mut ForwardPass<B>,
    ) -> Result<bool, RunError> {
        let (backend, index, own) = (&*self.backend, *index, &self.spec.layers[*index]);
        let shared = if index == self.range.start { &self.crossing[0][..] } else { &[] };
        let mtp = (index + 1 == self.spec.layers.len()).then_some(index + 1);
        for layer in shared.iter().map(|&(kv_source, _)| kv_source).chain([index]).chain(mtp) {
            kv.copy_blocks(backend, layer, copies);
        }
        if spans.is_empty() {
            return Ok(false);
        }
        for (kv_source, _) in shared {
            if let Some(state) = kv.state(*kv_source) {
                let [keys, values] = &work.shared_kv[kv_source];
                state.pages().append(backend, &work.batches, keys, values);
            }
        }
        let state = kv.state(own.mixer.kv_source().unwrap_or(index)).ok_or(RunError::ForeignKv)?;
        self.layers[&index].mix(backend, state, work);
        if self.crossing[1].iter().any(|&(kv_source, _)| kv_source == index) {
            work.share_kv(backend, index);
        }
        // After the last mixer, rows that give no logits have no effect on anything.
        *is_narrowed = index + 1 == self.spec.layers.len()
            && own.per_layer_embedding().is_none()
            && self.mtp.is_none();
        Ok(!*is_narrowed || work.keep_asked(backend, spans))
    }

    fn leave_layer(&self, step: &Step<'_>, pass: &mut ForwardPass<B>) -> Result<(), RunError> {
        let backend = &*self.backend;
        let work = &mut pass.work;
        let index = pass.layer;
        if let Some(input) = self.spec.layers[index].per_layer_embedding() {
            let table = &input.embedding;
            work.embed(backend, &*self.source, table, step.spans, |work| &mut work.per_layer_rows)?;
        }
        self.layers[&index].finish(backend, work);
        if index + 1 == self.spec.layers.len() && !pass.is_narrowed {
            if let Some(head) = self.head.as_ref().filter(|_| self.mtp.is_some()) {
                head.norm.apply(backend, &work.residual, &mut work.hidden);
            }
            work.keep_asked(backend, step.spans);
        }
        pass.layer = index + 1;
        pass.is_routed = false;
        Ok(())
    }
}
