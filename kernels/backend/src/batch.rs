//! Which sequence and position each row of a step belongs to.

use std::ops::Range;

/// The tokens in a KV page. Attention works in tiles of the same size, so a page holds one tile.
pub const PAGE_TOKENS: usize = 128;

/// The most tokens by which a recurrent state may lag behind its sequence. A slot logs the inputs of
/// that many tokens, so that drafts among them can be undone.
pub const MAX_UNDOABLE: usize = 16;

/// The rows of a step, as runs of consecutive tokens. Clear and refill one to avoid allocating.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    spans: Vec<Entry>,
    pages: Vec<u32>,
}

#[derive(Clone, Debug)]
struct Entry {
    rows: Range<usize>,
    position: usize,
    pages: Range<usize>,
    slots: Slots,
}

/// Where a sequence's recurrent state is. At position 0 it starts empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// The slot of the state before the span.
    pub from: u32,
    /// The slot of the state after the span. If it is another slot, `from` is left as it was.
    pub to: u32,
    /// The state in `from` is this many tokens behind the span. The slot has logged their inputs, and
    /// perhaps those of later tokens, which are now undone.
    pub replayed: u32,
    /// The state in `to` stays this many tokens behind the span's end, and the slot logs their inputs.
    pub undoable: u32,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Span<'a> {
    /// The span's rows in the step's buffers.
    pub rows: Range<usize>,
    /// The absolute position of the first row.
    pub position: usize,
    /// The sequence's pages from position 0, so that position `p` is in `pages[p / PAGE_TOKENS]`.
    pub pages: &'a [u32],
    /// Where the sequence's state is in a recurrent layer.
    pub slots: Slots,
}

impl Batch {
    /// Removes every span.
    pub fn clear(&mut self) {
        self.spans.clear();
        self.pages.clear();
    }

    /// Adds `rows` tokens from `position` on. `pages` lists the sequence's pages from position 0.
    ///
    /// # Panics
    ///
    /// If the pages end before the last token.
    pub fn push(&mut self, position: usize, rows: usize, pages: &[u32]) {
        self.push_with(position, rows, pages.iter().copied(), Slots::default());
    }

    /// Adds a span as [`push`](Self::push) does, with its recurrent slots.
    pub fn push_with(
        &mut self,
        position: usize,
        rows: usize,
        pages: impl Iterator<Item = u32>,
        slots: Slots,
    ) {
        let first_row = self.rows();
        let first_page = self.pages.len();
        let needed = (position + rows).div_ceil(PAGE_TOKENS);
        self.pages.extend(pages.take(needed));
        let pages = first_page..self.pages.len();
        assert_eq!(pages.len(), needed, "the pages hold the last token");
        self.spans.push(Entry { rows: first_row..first_row + rows, position, pages, slots });
    }

    /// The rows of all spans together.
    pub fn rows(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    /// The span that was pushed after `index` others.
    pub fn span(&self, index: usize) -> Span<'_> {
        let Entry { rows, position, pages, slots } = self.spans[index].clone();
        Span { rows, position, pages: &self.pages[pages], slots }
    }

    /// The spans, in row order.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Span<'_>> {
        (0..self.spans.len()).map(|index| self.span(index))
    }

    /// The pages whose last token is in a span, in order.
    pub fn filled_pages(&self) -> impl Iterator<Item = u32> {
        self.spans().flat_map(|span| {
            let end = span.position + span.rows.len();
            span.pages[span.position / PAGE_TOKENS..end / PAGE_TOKENS].iter().copied()
        })
    }

    /// Each row's absolute position.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans().flat_map(|span| span.position..span.position + span.rows.len())
    }
}
