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

    /// Takes over the states that `old` has of its layers, and gives the layers that it had not.
    /// Nothing is taken from a store of other sizes.
    pub fn inherit(&mut self, mut old: Self) -> Vec<(usize, State)> {
        let is_alike = old.pools == self.pools;
        let take = |(layer, own): (&usize, &mut (State, LayerState<B>))| {
            let kept = old.states.remove(layer).filter(|(kind, _)| is_alike && *kind == own.0);
            kept.map(|kept| *own = kept).is_none().then_some((*layer, own.0))
        };
        self.states.iter_mut().filter_map(take).collect()
    }

    /// The layers whose states it keeps.
    pub fn kinds(&self) -> Vec<(usize, State)> {
        self.states.iter().map(|(&layer, &(kind, _))| (layer, kind)).collect()
    }

    /// Some pages or slots of a layer, if it has them, in the form that every backend reads.
    pub fn read(&self, backend: &B, layer: usize, units: Range<u32>) -> Option<Vec<u8>> {
        let (kind, state) = self.states.get(&layer)?;
        if units.end as usize > kind.units(self.pools) {
            return None;
        }
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        units.for_each(|unit| match state {
            LayerState::Paged { pages, .. } => backend.read_page(pages, unit, &mut bytes),
            LayerState::Recurrent(states) => backend.read_slot(states, unit, &mut values),
        });
        bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        Some(bytes)
    }

    /// Replaces some pages or slots with what [`read`](Self::read) gave. It does nothing, and gives
    /// nothing, if `bytes` are not those.
    pub fn write(
        &mut self,
        backend: &B,
        layer: usize,
        units: Range<u32>,
        bytes: &[u8],
    ) -> Option<()> {
        let (kind, state) = self.states.get_mut(&layer)?;
        let each = kind.unit_bytes();
        if units.end as usize > kind.units(self.pools) || bytes.len() != units.len() * each {
            return None;
        }
        units.zip(bytes.chunks(each)).for_each(|(unit, bytes)| match state {
            LayerState::Paged { pages, .. } => backend.write_page(pages, unit, bytes),
            LayerState::Recurrent(states) => {
                let values = bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value));
                backend.write_slot(states, unit, &values.collect::<Vec<_>>());
            }
        });
        Some(())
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
