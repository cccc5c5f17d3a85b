//! How a step names blocks.

use std::{iter, ops::Range};

use crate::{CacheGroup, CacheKind, CacheLayout, MAX_UNDOABLE, PAGE_TOKENS, Slots};

/// One block of one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockRef {
    /// The group's index in the layout.
    pub group: u32,
    /// The block's id in that group.
    pub block: u32,
}

/// One whole block written over another of the same group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCopy {
    /// The group's index in the layout.
    pub group: u32,
    /// The block that is read.
    pub from: u32,
    /// The block that is written.
    pub to: u32,
}

/// The blocks that a span reads and writes in one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockTable<'a> {
    /// The table of a group of pages.
    Pages(PageTable<'a>),
    /// The table of a group of slots.
    Slots(Slots),
}

/// The page that holds each tile of a sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageTable<'a> {
    /// How many tiles come before those of `pages`. They have slid out of the window.
    pub skipped: u32,
    /// The page of tile 0, which an exact tail reads even when it is among the skipped.
    pub sink: u32,
    /// The pages of the other tiles, through that of the span's last token or beyond.
    pub pages: &'a [u32],
}

/// Why a table cannot serve its span. The text continues "span 3 of the step".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TableError {
    /// The tables are not one for each group, of that group's kind.
    #[error("does not have a table for each cache group")]
    Mismatched,
    /// An id is beyond its group.
    #[error("names block {block} of a cache group that has {blocks}")]
    UnknownBlock {
        /// The id.
        block: u32,
        /// The size of the group.
        blocks: u32,
    },
    /// The table is longer than its group.
    #[error("lists more pages than their cache group has")]
    TooLong,
    /// The table ends before the span does.
    #[error("runs past the end of its pages")]
    EndsEarly,
    /// The table skips a tile that the span reads.
    #[error("lacks pages that its first token reads")]
    StartsLate,
    /// The slots are asked for more history than they keep.
    #[error("replays or leaves undoable more tokens than a slot keeps")]
    LogTooLong,
}

impl PageTable<'_> {
    /// The page of each tile from 0 on. The skipped tiles after the first are never read.
    pub fn by_tile(&self) -> impl Iterator<Item = u32> {
        iter::repeat_n(self.sink, self.skipped as usize).chain(self.pages.iter().copied())
    }

    /// The first position for which the table has no page.
    pub fn end(&self) -> u64 {
        (u64::from(self.skipped) + self.pages.len() as u64) * PAGE_TOKENS as u64
    }
}

impl<'a> BlockTable<'a> {
    /// A table that lists a page for every tile.
    pub fn pages(pages: &'a [u32]) -> Self {
        Self::Pages(PageTable { pages, ..PageTable::default() })
    }

    /// The blocks that a span which starts at `position` may write.
    pub fn written(&self, position: u32) -> &[u32] {
        match self {
            Self::Pages(table) => {
                let first = (position / PAGE_TOKENS as u32).saturating_sub(table.skipped);
                table.pages.get(first as usize..).unwrap_or_default()
            }
            Self::Slots(slots) => std::slice::from_ref(&slots.to),
        }
    }

    fn check(&self, group: CacheGroup, positions: &Range<u64>) -> Result<(), TableError> {
        match (self, group.kind == CacheKind::Slot) {
            (Self::Pages(table), false) => {
                group.check_ids(table.pages)?;
                group.check_ids(&[table.sink])?;
                if table.pages.len() > group.blocks as usize {
                    Err(TableError::TooLong)
                } else if positions.end > table.end().min(u32::MAX.into()) {
                    Err(TableError::EndsEarly)
                } else if table.skipped as usize
                    > group.kind.first_tile_read(positions.start as usize)
                {
                    Err(TableError::StartsLate)
                } else {
                    Ok(())
                }
            }
            (Self::Slots(slots), true) => {
                group.check_ids(&[slots.from, slots.to])?;
                let replayed = u64::from(slots.replayed);
                let logged = replayed + (positions.end - positions.start);
                let is_kept = replayed <= positions.start.min(MAX_UNDOABLE as u64)
                    && u64::from(slots.undoable) <= logged.min(MAX_UNDOABLE as u64);
                if is_kept { Ok(()) } else { Err(TableError::LogTooLong) }
            }
            _ => Err(TableError::Mismatched),
        }
    }
}

impl CacheGroup {
    fn check_ids(self, ids: &[u32]) -> Result<(), TableError> {
        match ids.iter().find(|&&id| id >= self.blocks) {
            Some(&block) => Err(TableError::UnknownBlock { block, blocks: self.blocks }),
            None => Ok(()),
        }
    }
}

impl CacheLayout {
    /// Whether the layout has this block.
    pub fn contains(&self, BlockRef { group, block }: BlockRef) -> bool {
        self.groups().get(group as usize).is_some_and(|group| block < group.blocks)
    }

    /// Checks the tables of a span of `rows` tokens from `position` on. A backend trusts them.
    ///
    /// # Errors
    ///
    /// The first fault that was found.
    pub fn check_tables(
        &self,
        tables: &[BlockTable<'_>],
        position: u32,
        rows: usize,
    ) -> Result<(), TableError> {
        if tables.len() != self.groups().len() {
            return Err(TableError::Mismatched);
        }
        let positions = u64::from(position)..u64::from(position) + rows as u64;
        let mut pairs = tables.iter().zip(self.groups());
        pairs.try_for_each(|(table, &group)| table.check(group, &positions))
    }

    /// The tables of a sequence that has the same `pages` in every group of pages, and slot 0.
    pub fn simple_tables<'a>(&self, pages: &'a [u32]) -> Vec<BlockTable<'a>> {
        let table = |group: &CacheGroup| match group.kind {
            CacheKind::Slot => BlockTable::Slots(Slots::default()),
            _ => BlockTable::pages(pages),
        };
        self.groups().iter().map(table).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_must_cover_all_that_its_span_reads_and_writes() {
        let window = CacheKind::Window { tokens: 128 };
        let layout = CacheLayout::plan([window, CacheKind::Slot], 100, 1);
        let check = |skipped, pages: &[u32], slots| {
            let window = BlockTable::Pages(PageTable { skipped, sink: 0, pages });
            let tables = [BlockTable::pages(&[0, 1, 2]), window, BlockTable::Slots(slots)];
            layout.check_tables(&tables, 300, 2)
        };
        let slots = Slots::default();
        assert_eq!(check(1, &[7, 8], slots), Ok(()));
        assert_eq!(check(2, &[8], slots), Err(TableError::StartsLate));
        assert_eq!(check(1, &[7], slots), Err(TableError::EndsEarly));
        assert_eq!(
            check(1, &[7, 15], slots),
            Err(TableError::UnknownBlock { block: 15, blocks: 15 })
        );
        assert_eq!(check(1, &[7, 8], Slots { undoable: 3, ..slots }), Err(TableError::LogTooLong));
        assert_eq!(layout.check_tables(&[], 0, 1), Err(TableError::Mismatched));
    }
}
