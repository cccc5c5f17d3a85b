//! What a stage remembers of its sequences.

use std::collections::BTreeMap;
use std::ops::Range;

use covey_backend::{Backend, KvType};

use super::pages::Pages;
use super::{LoadError, PageCopy};
use crate::spec::{Pools, State};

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
    Paged(Pages<B>),
    Recurrent(B::States),
}

impl<B: Backend> LayerState<B> {
    pub fn new(backend: &B, kind: State, pools: Pools) -> Result<Self, LoadError> {
        let units = kind.units(pools);
        let is_windowed = kind.is_in_window_pages(pools);
        let new = || match kind {
            State::Paged { shape, packed: None, .. } => Ok(Self::Paged(Pages {
                exact: backend.new_kv(shape, units)?,
                packed: None,
                is_windowed,
            })),
            State::Paged { shape, packed: Some(packed), .. } => {
                let packed = Some((backend.new_packed(packed, units)?, packed));
                Ok(Self::Paged(Pages {
                    exact: backend.new_kv(shape, pools.tail_pages)?,
                    packed,
                    is_windowed,
                }))
            }
            State::Recurrent(shape) => backend.new_states(shape, units).map(Self::Recurrent),
        };
        new().map_err(LoadError::Kv)
    }
}

/// Some pages or slots of one layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Units {
    /// An MTP head's is one beyond the last.
    pub layer: usize,
    /// Whether they are of its exact tail.
    pub is_tail: bool,
    /// Their ids.
    pub ids: Range<u32>,
}

impl<B: Backend> KvStore<B> {
    pub(super) fn new(
        backend: &B,
        kinds: impl Iterator<Item = (usize, State)>,
        layers: Range<usize>,
        ty: KvType,
        pools: Pools,
    ) -> Result<Self, LoadError> {
        let state = |(index, kind)| Ok((index, (kind, LayerState::new(backend, kind, pools)?)));
        Ok(Self { layers, ty, pools, states: kinds.map(state).collect::<Result<_, LoadError>>()? })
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

    /// The size of some pages or slots, if it has them, in the form that every backend reads.
    pub fn bytes_of(&self, Units { layer, is_tail, ids }: &Units) -> Option<usize> {
        let &(kind, _) = self.states.get(layer)?;
        let (count, each) = match is_tail {
            true => (self.pools.tail_pages, kind.tail_bytes()),
            false => (kind.units(self.pools), kind.unit_bytes()),
        };
        (ids.end as usize <= count && each > 0).then(|| ids.len() * each)
    }

    /// Those pages or slots.
    pub fn read(&self, backend: &B, units: &Units) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.bytes_of(units)?);
        let mut values = Vec::new();
        units.ids.clone().for_each(|id| match &self.states[&units.layer].1 {
            LayerState::Paged(Pages { packed: Some((pages, _)), .. }) if !units.is_tail => {
                backend.read_packed(pages, id, &mut bytes);
            }
            LayerState::Paged(pages) => backend.read_page(&pages.exact, id, &mut bytes),
            LayerState::Recurrent(states) => backend.read_slot(states, id, &mut values),
        });
        bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        Some(bytes)
    }

    /// Replaces some pages or slots with what [`read`](Self::read) gave. It does nothing, and gives
    /// nothing, if `bytes` are not those.
    pub fn write(&mut self, backend: &B, units: &Units, bytes: &[u8]) -> Option<()> {
        let each =
            self.bytes_of(units).filter(|&all| all == bytes.len())?.checked_div(units.ids.len())?;
        let state = self.state(units.layer)?;
        units.ids.clone().zip(bytes.chunks(each)).for_each(|(id, bytes)| match state {
            LayerState::Paged(Pages { packed: Some((pages, _)), .. }) if !units.is_tail => {
                backend.write_packed(pages, id, bytes);
            }
            LayerState::Paged(pages) => backend.write_page(&mut pages.exact, id, bytes),
            LayerState::Recurrent(states) => {
                let values = bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value));
                backend.write_slot(states, id, &values.collect::<Vec<_>>());
            }
        });
        Some(())
    }

    /// Whether it is for these layers, which keep the states that `kinds` gives for a type.
    pub(super) fn suits<I>(&self, layers: &Range<usize>, kinds: impl FnOnce(KvType) -> I) -> bool
    where
        I: Iterator<Item = (usize, State)>,
    {
        let held = self.states.iter().map(|(&index, &(kind, _))| (index, kind));
        self.layers == *layers && kinds(self.ty).eq(held)
    }

    pub(super) fn has_tails(&self) -> bool {
        self.states.values().any(|(kind, _)| kind.tail_bytes() > 0)
    }

    pub(super) fn has_slots(&self) -> bool {
        self.states.values().any(|(kind, _)| matches!(kind, State::Recurrent(_)))
    }

    /// Copies pages in one layer's own state.
    pub(super) fn copy_pages(&mut self, backend: &B, layer: usize, copies: &[PageCopy]) {
        let Some(LayerState::Paged(Pages { exact: pages, packed: None, is_windowed: false })) =
            self.state(layer)
        else {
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
