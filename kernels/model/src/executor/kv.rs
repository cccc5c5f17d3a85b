//! What a stage remembers of its sequences.

use std::collections::BTreeMap;
use std::ops::Range;

use covey_backend::{Backend, KvType};

use super::{LoadError, PageCopy};
use crate::spec::{Pools, Spec, State};

/// The KV pages and recurrent slots of a range of layers. Whoever sends the steps decides which
/// sequence has which.
pub struct KvStore<B: Backend> {
    layers: Range<usize>,
    ty: KvType,
    pools: Pools,
    states: BTreeMap<usize, (State, LayerState<B>)>,
}

/// One layer's [`State`], for all sequences.
pub(crate) enum LayerState<B: Backend> {
    Paged {
        pages: B::Kv,
        /// Whether these are a span's window pages.
        is_windowed: bool,
    },
    Recurrent(B::States),
}

impl<B: Backend> LayerState<B> {
    pub fn new(backend: &B, kind: State, pools: Pools) -> Result<Self, LoadError> {
        let (units, is_windowed) = (kind.units(pools), kind.is_in_window_pages(pools));
        let state = match kind {
            State::Paged { shape, .. } => {
                backend.new_kv(shape, units).map(|pages| Self::Paged { pages, is_windowed })
            }
            State::Recurrent(shape) => backend.new_states(shape, units).map(Self::Recurrent),
        };
        state.map_err(LoadError::Kv)
    }
}

impl<B: Backend> KvStore<B> {
    pub(super) fn new(
        backend: &B,
        spec: &Spec,
        layers: Range<usize>,
        ty: KvType,
        pools: Pools,
    ) -> Result<Self, LoadError> {
        let state = |(index, kind)| Ok((index, (kind, LayerState::new(backend, kind, pools)?)));
        let states =
            spec.states(layers.clone(), ty).map(state).collect::<Result<_, LoadError>>()?;
        Ok(Self { layers, ty, pools, states })
    }

    /// What it has room for.
    pub fn pools(&self) -> Pools {
        self.pools
    }

    /// The memory that it takes once every page and slot has been written.
    pub fn full_bytes(&self) -> u64 {
        self.states.values().map(|(kind, _)| kind.bytes(self.pools)).sum()
    }

    pub(super) fn suits(&self, spec: &Spec, layers: &Range<usize>) -> bool {
        let held = self.states.iter().map(|(&index, &(kind, _))| (index, kind));
        self.layers == *layers && spec.states(layers.clone(), self.ty).eq(held)
    }

    pub(super) fn has_slots(&self) -> bool {
        self.states.values().any(|(kind, _)| matches!(kind, State::Recurrent(_)))
    }

    /// Copies pages in one layer's own state.
    pub(super) fn copy_pages(&mut self, backend: &B, layer: usize, copies: &[PageCopy]) {
        let Some(LayerState::Paged { pages, is_windowed: false }) = self.state(layer) else {
            return;
        };
        for copy in copies.iter().filter(|copy| copy.from != copy.to) {
            backend.copy_page(pages, copy.from, copy.to);
        }
    }

    /// A layer's, if the stage keeps it.
    pub(super) fn state(&mut self, layer: usize) -> Option<&mut LayerState<B>> {
        self.states.get_mut(&layer).map(|(_, state)| state)
    }
}
