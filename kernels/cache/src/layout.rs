//! The cache groups of a plan, their sizes, and the memory that they take.

use crate::{EXACT_TOKENS, MAX_UNDOABLE, PAGE_TOKENS};

/// The window group has room for this many windows beyond those of the running sequences. They keep
/// the prefix cache useful while every place is taken.
const CACHED_WINDOWS: u32 = 4;

/// A layout from a peer with more groups than this is refused.
const MAX_GROUPS: usize = 16;

/// What a layer keeps of a sequence. It decides which blocks the sequence must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CacheKind {
    /// A page for every tile of the sequence.
    Full,
    /// The pages that sliding-window attention still sees.
    Window {
        /// The tokens that one token sees, itself included.
        tokens: u32,
    },
    /// The unpacked pages of a layer with a packed KV type: the first tile and the latest two.
    ExactTail,
    /// One slot of recurrent state.
    Slot,
}

impl CacheKind {
    /// The first tile that the token at `position` reads. An exact tail also reads tile 0.
    pub fn first_tile_read(self, position: usize) -> usize {
        let window = match self {
            Self::Full | Self::Slot => return 0,
            Self::Window { tokens } => tokens.max(1) as usize,
            Self::ExactTail => EXACT_TOKENS,
        };
        (position + 1).saturating_sub(window) / PAGE_TOKENS
    }

    /// Whether a group of this kind keeps all that a state of the kind `state` reads.
    fn covers(self, state: Self) -> bool {
        match (self, state) {
            (Self::Full, Self::Window { .. }) => true,
            (Self::Window { tokens }, Self::Window { tokens: needed }) => tokens >= needed,
            _ => self == state,
        }
    }

    /// The size of a group that `parallel` running sequences can never exhaust, or `None` for the
    /// full group, whose size is the planner's choice. The scheduler's allocator relies on these.
    fn blocks_for(self, parallel: u32) -> Option<u32> {
        let (sequences, blocks_each) = match self {
            Self::Full => return None,
            // A window seldom starts at a page's edge, and drafts may run a page beyond its end. The
            // cached windows also cover the one prefill chunk that a step carries.
            Self::Window { tokens } => {
                (parallel.saturating_add(CACHED_WINDOWS), tokens.div_ceil(PAGE_TOKENS as u32) + 2)
            }
            // A sequence holds its first tile, the two that its newest token reads, and one for
            // drafts. The extra sequence's four pages cover the longest step, of 512 tokens.
            Self::ExactTail => (parallel.saturating_add(1), 4),
            // In one step, every sequence may leave a snapshot behind and go on in a second slot.
            Self::Slot => (parallel.saturating_add(1), 2),
        };
        Some(sequences.saturating_mul(blocks_each))
    }
}

/// A range of block ids that all layers with one kind of state share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    /// Which blocks a sequence holds in the group.
    pub kind: CacheKind,
    /// Block ids are below this number.
    pub blocks: u32,
}

/// The size of one of a layer's states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSize {
    /// What the layer needs of a sequence.
    pub kind: CacheKind,
    /// The memory that one block takes in this layer.
    pub block_bytes: u64,
}

impl StateSize {
    /// How much the state grows with each token that the layer attends to.
    pub fn bytes_per_token(self) -> u64 {
        match self.kind {
            CacheKind::Full | CacheKind::Window { .. } => {
                self.block_bytes.div_ceil(PAGE_TOKENS as u64)
            }
            CacheKind::ExactTail | CacheKind::Slot => 0,
        }
    }
}

/// The cache groups of a plan. The first is always the full group, even if no layer uses it, because
/// its pages are what the scheduler admits sequences by and what the prefix cache files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    groups: Vec<CacheGroup>,
}

/// A list of groups that is not a [`CacheLayout`].
#[derive(Debug, thiserror::Error)]
#[error("a plan's cache groups must be distinct and few, and begin with the full group")]
pub struct InvalidLayout;

impl CacheLayout {
    /// The layout for a model whose layers have states of these `kinds`, with `kv_pages` pages in the
    /// full group and up to `parallel` running sequences.
    ///
    /// All windowed layers share one group, sized for the longest window. If that would be no
    /// smaller than the full group, they use the full group instead.
    pub fn plan(kinds: impl IntoIterator<Item = CacheKind>, kv_pages: u32, parallel: u32) -> Self {
        let mut kinds: Vec<_> = kinds.into_iter().collect();
        kinds.sort_unstable();
        let mut groups = vec![CacheGroup { kind: CacheKind::Full, blocks: kv_pages }];
        for (index, &kind) in kinds.iter().enumerate() {
            let is_covered_later = kinds[index + 1..].iter().any(|later| later.covers(kind));
            if let Some(blocks) = kind.blocks_for(parallel)
                && !is_covered_later
                && (blocks < kv_pages || !CacheKind::Full.covers(kind))
            {
                groups.push(CacheGroup { kind, blocks });
            }
        }
        Self { groups }
    }

    /// A layout that suits any model and KV type, for a tool that runs one sequence of up to `pages`
    /// pages with no scheduler. [`simple_tables`](Self::simple_tables) addresses it.
    pub fn simple(pages: u32) -> Self {
        let groups = vec![
            CacheGroup { kind: CacheKind::Full, blocks: pages },
            CacheGroup { kind: CacheKind::ExactTail, blocks: pages },
            CacheGroup { kind: CacheKind::Slot, blocks: 1 },
        ];
        Self { groups }
    }

    /// The layout with exactly these groups.
    ///
    /// # Errors
    ///
    /// If the first group is not the full one, a kind occurs twice, or there are too many.
    pub fn new(groups: Vec<CacheGroup>) -> Result<Self, InvalidLayout> {
        let is_repeated = |(index, group): (usize, &CacheGroup)| {
            groups[..index].iter().any(|earlier| earlier.kind == group.kind)
        };
        let is_valid = groups.len() <= MAX_GROUPS
            && groups.first().is_some_and(|first| first.kind == CacheKind::Full)
            && !groups.iter().enumerate().any(is_repeated);
        if is_valid { Ok(Self { groups }) } else { Err(InvalidLayout) }
    }

    /// The groups, in the order in which a span lists its tables.
    pub fn groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    /// The size of the full group.
    pub fn kv_pages(&self) -> u32 {
        self.groups[0].blocks
    }

    /// Whether this is the layout that [`plan`](Self::plan) gives for `parallel` sequences, so that
    /// a scheduler which runs that many cannot exhaust a group.
    pub fn is_planned_for(&self, parallel: u32) -> bool {
        *self == Self::plan(self.groups.iter().map(|group| group.kind), self.kv_pages(), parallel)
    }

    /// The index of the group that holds a state of this kind, if any can.
    pub fn group_of(&self, kind: CacheKind) -> Option<usize> {
        // The full group comes first, and is the last resort of a windowed layer.
        self.groups.iter().rposition(|group| group.kind.covers(kind))
    }

    /// The memory that one of a layer's states takes once every block of its group has been written.
    pub fn bytes(&self, state: StateSize) -> u64 {
        let blocks = self.group_of(state.kind).map_or(0, |group| self.groups[group].blocks);
        state.block_bytes.saturating_mul(blocks.into())
    }

    /// What each page of the full group adds to [`bytes`](Self::bytes).
    pub fn bytes_per_kv_page(&self, state: StateSize) -> u64 {
        if self.group_of(state.kind) == Some(0) { state.block_bytes } else { 0 }
    }

    /// The most rows that a sequence may have in flight beyond those that are committed. The groups'
    /// sizes allow for one page of them, and a slot keeps the inputs of fewer.
    pub fn max_draft_rows(&self) -> usize {
        if self.group_of(CacheKind::Slot).is_some() { MAX_UNDOABLE } else { PAGE_TOKENS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: CacheKind = CacheKind::Window { tokens: 128 };
    const LONG: CacheKind = CacheKind::Window { tokens: 300 };

    #[test]
    fn windowed_layers_share_one_group_unless_the_full_group_is_as_small() {
        let kinds = [LONG, CacheKind::Full, SHORT, LONG];
        let roomy = CacheLayout::plan(kinds, 31, 2);
        assert_eq!(roomy.groups()[1..], [CacheGroup { kind: LONG, blocks: 30 }]);
        assert_eq!(kinds.map(|kind| roomy.group_of(kind)), [1, 0, 1, 1].map(Some));

        let tight = CacheLayout::plan(kinds, 30, 2);
        assert_eq!(kinds.map(|kind| tight.group_of(kind)), [Some(0); 4]);
        assert_eq!(tight.group_of(CacheKind::Slot), None);
    }

    #[test]
    fn tails_and_slots_get_their_groups_however_small_the_full_group_is() {
        let layout = CacheLayout::plan([CacheKind::Slot, CacheKind::ExactTail], 1, 3);
        let bytes = |kind| layout.bytes(StateSize { kind, block_bytes: 10 });
        assert_eq!([CacheKind::ExactTail, CacheKind::Slot].map(bytes), [160, 80]);
        assert!(layout.is_planned_for(3) && !layout.is_planned_for(4));
    }

    #[test]
    fn a_list_without_one_leading_full_group_is_refused() {
        let full = CacheGroup { kind: CacheKind::Full, blocks: 1 };
        let slot = CacheGroup { kind: CacheKind::Slot, blocks: 1 };
        assert!(CacheLayout::new(vec![full, slot]).is_ok());
        for groups in [vec![], vec![slot, full], vec![full, full]] {
            assert!(CacheLayout::new(groups).is_err());
        }
    }
}
