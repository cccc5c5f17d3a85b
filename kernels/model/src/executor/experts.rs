//! Routed experts that are held apart from their layers.

use std::ops::ControlFlow;
use std::sync::Arc;

use covey_backend::{Backend, FeedForward};
use covey_formats::TensorSource;

use super::load::{ExpertLocation, Loader};
use super::weight_bytes::expert_bytes;
use super::{Executor, LoadError};
use crate::spec;

/// Reads any one expert of a model, on any thread.
pub struct ExpertSource<B> {
    backend: Arc<B>,
    source: Arc<dyn TensorSource>,
    /// The experts of each layer that has any, with the number of the layer's first.
    layers: Vec<(usize, spec::Experts)>,
}

impl<B: Backend> ExpertSource<B> {
    /// Makes a source for the experts of an executor's model, numbered as [`spec::Spec::expert_counts`] says.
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

    /// Gives the count of experts and the resident size of one, for each layer that has any.
    pub fn layers(&self) -> Result<Vec<(usize, u64)>, LoadError> {
        let sized =
            |experts: &spec::Experts| Ok((experts.count(), expert_bytes(&*self.backend, experts)?));
        self.layers.iter().map(|(_, experts)| sized(experts)).collect()
    }

    /// Has the disk start to read an expert, and does not wait for it.
    pub fn prefetch(&self, number: usize) {
        for matrix in self.mlp(number).matrices() {
            matrix.prefetch(&*self.source);
        }
    }

    /// Loads an expert, into the memory of `old` where the backend can reuse that.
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
        let mut loader =
            Loader { backend, source, context: 0, experts: ExpertLocation::WithLayer, on_read };
        loader.mlp_over(old, &self.mlp(number))
    }

    fn mlp(&self, number: usize) -> spec::Mlp {
        let (first, experts) =
            &self.layers[self.layers.partition_point(|(first, ..)| *first <= number) - 1];
        experts.expert(number - first)
    }
}
