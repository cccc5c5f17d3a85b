//! The blocks in which a stage's layers remember their sequences.

use std::collections::BTreeMap;
use std::ops::Range;

use covey_backend::{Backend, KvType};
use covey_cache::{BlockCopy, BlockRef, CacheLayout};

use super::block_heads::head_ranges;
use super::error::LoadError;
use super::pages::{PackedPool, Pages};
use crate::spec::{BlockFormat, State};

/// The cache of a range of layers. Whoever sends the steps decides which sequence has which block.
pub struct KvStore<B: Backend> {
    layers: Range<usize>,
    ty: KvType,
    layout: CacheLayout,
    states: BTreeMap<usize, LayerState<B>>,
    /// The heads that each of those states has, as they are numbered in the whole model.
    heads: BTreeMap<usize, Range<usize>>,
}

/// The block is not in the store, or the bytes are not those of such a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the KV store has no such block")]
pub struct NoSuchBlock;

/// One layer's pools, in the order of [`Mixer::states`](crate::spec::Mixer::states).
pub(crate) struct LayerState<B: Backend>(Vec<Pool<B>>);

/// The blocks of one [`State`] of one layer, for all sequences.
struct Pool<B: Backend> {
    state: State,
    /// The index of the cache group whose ids address the pool.
    group: usize,
    storage: Storage<B>,
}

enum Storage<B: Backend> {
    Kv(B::Kv),
    Packed(B::PackedKv),
    Recurrent(B::States),
}

impl<B: Backend> Pool<B> {
    fn new(backend: &B, state: State, layout: &CacheLayout) -> Result<Self, LoadError> {
        let group = layout.group_of(state.kind).ok_or(LoadError::NoCacheGroup(state.kind))?;
        let blocks = layout.groups()[group].blocks as usize;
        let storage = match state.format {
            BlockFormat::Kv(shape) => backend.new_kv(shape, blocks).map(Storage::Kv),
            BlockFormat::Packed(shape) => backend.new_packed(shape, blocks).map(Storage::Packed),
            BlockFormat::Recurrent(shape) => {
                backend.new_states(shape, blocks).map(Storage::Recurrent)
            }
        };
        Ok(Self { state, group, storage: storage.map_err(LoadError::Kv)? })
    }

    /// Appends a block in the portable form.
    fn read(&self, backend: &B, block: u32, bytes: &mut Vec<u8>) {
        match &self.storage {
            Storage::Kv(pages) => backend.read_page(pages, block, bytes),
            Storage::Packed(pages) => backend.read_packed(pages, block, bytes),
            Storage::Recurrent(slots) => {
                let mut values = Vec::new();
                backend.read_slot(slots, block, &mut values);
                bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
        }
    }

    /// Replaces a block with what [`read`](Self::read) gave.
    fn write(&mut self, backend: &B, block: u32, bytes: &[u8]) {
        match &mut self.storage {
            Storage::Kv(pages) => backend.write_page(pages, block, bytes),
            Storage::Packed(pages) => backend.write_packed(pages, block, bytes),
            Storage::Recurrent(slots) => {
                let values = bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value));
                backend.write_slot(slots, block, &values.collect::<Vec<_>>());
            }
        }
    }

    fn copy(&mut self, backend: &B, from: u32, to: u32) {
        if let Storage::Kv(pages) = &mut self.storage {
            return backend.copy_page(pages, from, to);
        }
        let mut bytes = Vec::new();
        self.read(backend, from, &mut bytes);
        self.write(backend, to, &bytes);
    }
}

impl<B: Backend> LayerState<B> {
    pub fn new(
        backend: &B,
        states: impl Iterator<Item = State>,
        layout: &CacheLayout,
    ) -> Result<Self, LoadError> {
        states.map(|state| Pool::new(backend, state, layout)).collect::<Result<_, _>>().map(Self)
    }

    /// The pools of an attention layer.
    pub fn pages(&mut self) -> Pages<'_, B> {
        match &mut self.0[..] {
            [Pool { storage: Storage::Kv(exact), group, .. }] => {
                Pages { exact, exact_group: *group, packed: None }
            }
            [
                Pool {
                    storage: Storage::Packed(pages),
                    state: State { format: BlockFormat::Packed(shape), .. },
                    group,
                },
                Pool { storage: Storage::Kv(exact), group: exact_group, .. },
            ] => {
                let packed = Some(PackedPool { pages, shape: *shape, group: *group });
                Pages { exact, exact_group: *exact_group, packed }
            }
            _ => unreachable!("a mixer and its states come from one spec"),
        }
    }

    /// The pool of a recurrent layer, and the index of its cache group.
    pub fn slots(&mut self) -> (&mut B::States, usize) {
        match &mut self.0[..] {
            [Pool { storage: Storage::Recurrent(slots), group, .. }] => (slots, *group),
            _ => unreachable!("a mixer and its states come from one spec"),
        }
    }

    fn states(&self) -> impl Iterator<Item = State> {
        self.0.iter().map(|pool| pool.state)
    }

    fn pools_in(&self, group: u32) -> impl Iterator<Item = &Pool<B>> {
        self.0.iter().filter(move |pool| pool.group == group as usize)
    }

    fn pools_in_mut(&mut self, group: u32) -> impl Iterator<Item = &mut Pool<B>> {
        self.0.iter_mut().filter(move |pool| pool.group == group as usize)
    }
}

impl<B: Backend> KvStore<B> {
    /// `states` lists each state with the index of its layer, and `heads` gives a layer's heads.
    pub(super) fn new(
        backend: &B,
        states: impl Iterator<Item = (usize, State)>,
        heads: impl Fn(usize) -> Range<usize>,
        layers: Range<usize>,
        ty: KvType,
        layout: &CacheLayout,
    ) -> Result<Self, LoadError> {
        let mut store = Self {
            layers,
            ty,
            layout: layout.clone(),
            states: BTreeMap::new(),
            heads: BTreeMap::new(),
        };
        for (layer, state) in states {
            store.heads.insert(layer, heads(layer));
            let pools = store.states.entry(layer).or_insert_with(|| LayerState(Vec::new()));
            pools.0.push(Pool::new(backend, state, layout)?);
        }
        Ok(store)
    }

    /// The groups that the store was made for.
    pub fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    /// The layers whose states the store keeps. They include copies of earlier layers whose KV the
    /// stage's own layers read, and an MTP head, which counts as the layer after the model's last.
    pub fn cache_layers(&self) -> Vec<usize> {
        self.states.keys().copied().collect()
    }

    /// Takes over the pools that `old` has of this store's layers, and returns the layers that start
    /// empty. Nothing is taken from a store with another layout, or of a layer with other heads.
    pub fn inherit(&mut self, mut old: Self) -> Vec<usize> {
        let mut empty_layers = Vec::new();
        for (layer, own) in &mut self.states {
            let is_alike =
                old.layout == self.layout && old.heads.get(layer) == self.heads.get(layer);
            match old.states.remove(layer) {
                Some(kept) if is_alike && kept.states().eq(own.states()) => {
                    *own = kept;
                }
                _ => empty_layers.push(*layer),
            }
        }
        empty_layers
    }

    /// The size of one of a group's blocks in one layer, in the portable form. It is 0 if the layer
    /// has no state in that group.
    pub fn block_bytes(&self, layer: usize, group: u32) -> usize {
        let Some(state) = self.states.get(&layer) else { return 0 };
        state.pools_in(group).map(|pool| pool.state.portable_bytes()).sum()
    }

    /// Appends what one layer holds of a block, in the portable form that every backend reads.
    ///
    /// # Errors
    ///
    /// If the layer has no such block.
    pub fn read_block(
        &self,
        backend: &B,
        layer: usize,
        block: BlockRef,
        bytes: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock> {
        bytes.reserve(self.checked_block_bytes(layer, block)?);
        for pool in self.states[&layer].pools_in(block.group) {
            pool.read(backend, block.block, bytes);
        }
        Ok(())
    }

    /// Replaces what one layer holds of a block with what [`read_block`](Self::read_block) gave.
    ///
    /// # Errors
    ///
    /// If the layer has no such block, or `bytes` has another length. Nothing is then written.
    pub fn write_block(
        &mut self,
        backend: &B,
        layer: usize,
        block: BlockRef,
        mut bytes: &[u8],
    ) -> Result<(), NoSuchBlock> {
        if self.checked_block_bytes(layer, block)? != bytes.len() {
            return Err(NoSuchBlock);
        }
        for pool in self.state(layer).ok_or(NoSuchBlock)?.pools_in_mut(block.group) {
            let (own, rest) = bytes.split_at(pool.state.portable_bytes());
            pool.write(backend, block.block, own);
            bytes = rest;
        }
        Ok(())
    }

    /// The heads that the store has of a layer's state, as they are numbered in the whole model. They
    /// are KV heads, or a delta net's key heads.
    pub fn heads(&self, layer: usize) -> Range<usize> {
        self.heads.get(&layer).cloned().unwrap_or_default()
    }

    /// The size of one head of one of a group's blocks in one layer.
    pub fn head_bytes(&self, layer: usize, group: u32) -> usize {
        self.block_bytes(layer, group) / self.heads(layer).len().max(1)
    }

    /// Appends some heads of a block, one after another, in a form that every backend and every
    /// rank which holds them reads.
    ///
    /// # Errors
    ///
    /// If the layer has no such block, or lacks one of the heads.
    pub fn read_heads(
        &self,
        backend: &B,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock> {
        let ranges = self.ranges_of_heads(layer, block.group, heads)?;
        let mut whole = Vec::new();
        self.read_block(backend, layer, block, &mut whole)?;
        for range in ranges {
            bytes.extend_from_slice(&whole[range]);
        }
        Ok(())
    }

    /// Replaces some heads of a block with what [`read_heads`](Self::read_heads) gave, and leaves
    /// the others.
    ///
    /// # Errors
    ///
    /// If the layer has no such block or heads, or `bytes` has another length. Nothing is then written.
    pub fn write_heads(
        &mut self,
        backend: &B,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        mut bytes: &[u8],
    ) -> Result<(), NoSuchBlock> {
        let ranges = self.ranges_of_heads(layer, block.group, heads)?;
        if ranges.iter().map(Range::len).sum::<usize>() != bytes.len() {
            return Err(NoSuchBlock);
        }
        let mut whole = Vec::new();
        self.read_block(backend, layer, block, &mut whole)?;
        for range in ranges {
            let (own, rest) = bytes.split_at(range.len());
            whole[range].copy_from_slice(own);
            bytes = rest;
        }
        self.write_block(backend, layer, block, &whole)
    }

    /// Lists where some heads lie in what [`read_block`](Self::read_block) gives, head after head.
    fn ranges_of_heads(
        &self,
        layer: usize,
        group: u32,
        heads: Range<usize>,
    ) -> Result<Vec<Range<usize>>, NoSuchBlock> {
        let held = self.heads(layer);
        if heads.is_empty() || heads.start < held.start || heads.end > held.end {
            return Err(NoSuchBlock);
        }
        let mut ranges = Vec::new();
        for head in heads {
            let mut start = 0;
            for Pool { state, .. } in self.states[&layer].pools_in(group) {
                let own = head_ranges(state.format, head - held.start).into_iter();
                ranges.extend(own.map(|range| start + range.start..start + range.end));
                start += state.portable_bytes();
            }
        }
        Ok(ranges)
    }

    fn checked_block_bytes(&self, layer: usize, block: BlockRef) -> Result<usize, NoSuchBlock> {
        let bytes = self.block_bytes(layer, block.group);
        if bytes > 0 && self.layout.contains(block) { Ok(bytes) } else { Err(NoSuchBlock) }
    }

    /// Whether the store is for these layers, with the states that `states_for` gives for its type.
    pub(super) fn suits<I>(
        &self,
        layers: &Range<usize>,
        states_for: impl FnOnce(KvType) -> I,
    ) -> bool
    where
        I: Iterator<Item = (usize, State)>,
    {
        let held = (self.states.iter())
            .flat_map(|(&layer, pools)| pools.states().map(move |state| (layer, state)));
        self.layers == *layers && states_for(self.ty).eq(held)
    }

    /// Does a step's copies in one layer. They have been checked against the layout.
    pub(super) fn copy_blocks(&mut self, backend: &B, layer: usize, copies: &[BlockCopy]) {
        let Some(state) = self.state(layer) else { return };
        for copy in copies.iter().filter(|copy| copy.from != copy.to) {
            for pool in state.pools_in_mut(copy.group) {
                pool.copy(backend, copy.from, copy.to);
            }
        }
    }

    /// A layer's pools, if the stage keeps them.
    pub(super) fn state(&mut self, layer: usize) -> Option<&mut LayerState<B>> {
        self.states.get_mut(&layer)
    }
}
