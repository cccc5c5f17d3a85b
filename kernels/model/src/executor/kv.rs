//! What a stage remembers of its sequences.

use std::ops::Range;

use covey_backend::{Backend, KvType};

use super::{LoadError, PageCopy};
use crate::spec::{Spec, State};

/// The KV pages of a range of layers. Whoever sends the steps decides which sequence has which page.
pub struct KvStore<B: Backend> {
    layers: Range<usize>,
    ty: KvType,
    pages: usize,
    states: Vec<LayerState<B>>,
}

/// One layer's [`State`], for all sequences.
pub(crate) struct LayerState<B: Backend> {
    kind: State,
    pub pages: B::Kv,
}

impl<B: Backend> LayerState<B> {
    pub fn new(backend: &B, kind: State, pages: usize) -> Result<Self, LoadError> {
        match kind {
            State::Paged(shape) => {
                Ok(Self { kind, pages: backend.new_kv(shape, pages).map_err(LoadError::Kv)? })
            }
        }
    }
}

impl<B: Backend> KvStore<B> {
    pub(super) fn new(
        backend: &B,
        spec: &Spec,
        layers: Range<usize>,
        ty: KvType,
        pages: usize,
    ) -> Result<Self, LoadError> {
        let states = spec.layers[layers.clone()].iter();
        let states = states.map(|layer| LayerState::new(backend, layer.state(ty), pages));
        Ok(Self { layers, ty, pages, states: states.collect::<Result<_, _>>()? })
    }

    /// The size of the pool. Page ids are below it.
    pub fn pages(&self) -> usize {
        self.pages
    }

    /// The memory that it takes once every page has been written.
    pub fn full_bytes(&self) -> u64 {
        let page_bytes = self.states.iter().map(|state| match state.kind {
            State::Paged(shape) => shape.page_bytes(),
        });
        page_bytes.sum::<u64>() * self.pages as u64
    }

    pub(super) fn suits(&self, spec: &Spec, layers: &Range<usize>) -> bool {
        let wanted = spec.layers[layers.clone()].iter().map(|layer| layer.state(self.ty));
        self.layers == *layers && wanted.eq(self.states.iter().map(|state| state.kind))
    }

    pub(super) fn copy_pages(&mut self, backend: &B, copies: &[PageCopy]) {
        for state in &mut self.states {
            for copy in copies.iter().filter(|copy| copy.from != copy.to) {
                backend.copy_page(&mut state.pages, copy.from, copy.to);
            }
        }
    }

    pub(super) fn states(&mut self) -> &mut [LayerState<B>] {
        &mut self.states
    }
}
