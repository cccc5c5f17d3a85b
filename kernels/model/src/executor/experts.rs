//! Routed experts that are held apart from their layers.

use std::ops::ControlFlow;
use std::sync::Arc;

use covey_backend::{Backend, FeedForward};
use covey_formats::TensorSource;

use super::load::Loader;
use super::{Executor, LoadError};
use crate::footprint::expert_bytes;
use crate::spec;

/// Where an executor's routed experts are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Experts {
    /// It holds and runs them.
    Inside,
    /// Its caller does.
    Outside,
}

/// Reads any one expert of a model, on any thread.
pub struct ExpertSource<B> {
    backend: Arc<B>,
    source: Arc<dyn TensorSource>,
    /// The layers that have experts: the number of the first, and the layer's own.
    layers: Vec<(usize, spec::Experts)>,
}

impl<B: Backend> ExpertSource<B> {
    /// The experts of an executor's model, numbered as [`spec::Spec::expert_counts`] says.
    pub fn of(executor: &Executor<B>) -> Self {
        let Executor { backend, source, spec, .. } = executor;
        let mut layers = Vec::new();
        let mut first = 0;
        for layer in &spec.layers {
            if let Some(experts) = layer.feed_forward.experts() {
                layers.push((first, experts.clone()));
                first += experts.count();
            }
        }
        Self { backend: Arc::clone(backend), source: Arc::clone(source), layers }
    }

    /// For each layer that has experts: how many, and the resident size of one.
    pub fn layers(&self) -> Result<Vec<(usize, u64)>, LoadError> {
        let sized = |it: &spec::Experts| Ok((it.count(), expert_bytes(&*self.backend, Some(it))?));
        self.layers.iter().map(|(_, experts)| sized(experts)).collect()
    }

    /// Has the disk start on an expert.
    pub fn expect(&self, number: usize) {
        self.network(number).matrices().iter().for_each(|matrix| matrix.prefetch(&*self.source));
    }

    /// Loads an expert, in the memory of `old` where that suits.
    ///
    /// # Panics
    ///
    /// If the model has no experts.
    pub fn load(
        &self,
        number: usize,
        old: Option<FeedForward<B::Weight>>,
    ) -> Result<FeedForward<B::Weight>, LoadError> {
        let backend = &*self.backend;
        let source = &*self.source;
        let on_read = &mut |_| ControlFlow::Continue(());
        let mut loader = Loader { backend, source, context: 0, experts: Experts::Inside, on_read };
        loader.network_over(old, &self.network(number))
    }

    fn network(&self, number: usize) -> spec::Mlp {
        let (first, experts) =
            &self.layers[self.layers.partition_point(|(first, ..)| *first <= number) - 1];
        experts.expert(number - first)
    }
}
