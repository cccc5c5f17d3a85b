//! An output matrix that is cut into tiles, which the items of a job write in parallel.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::Item;

/// A partition of a matrix's rows into consecutive ranges, which are called bands.
#[derive(Debug, Default)]
pub struct Bands {
    ends: Vec<usize>,
}

impl Bands {
    pub fn clear(&mut self) {
        self.ends.clear();
    }

    /// Appends `rows` rows, in bands of `max_rows` and a shorter last one.
    pub fn push(&mut self, rows: usize, max_rows: usize) {
        let start = self.rows();
        self.ends
            .extend((1..=rows.div_ceil(max_rows)).map(|band| start + rows.min(band * max_rows)));
    }

    /// Replaces the bands with those of one [`push`](Self::push).
    pub fn even(&mut self, rows: usize, max_rows: usize) -> &Self {
        self.clear();
        self.push(rows, max_rows);
        self
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn band(&self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]
    }
}

/// Gives each work item a tile of a matrix. The items run across the first band, then across the
/// next, and so on. A grid serves one job at a time.
pub struct Grid<'a, T> {
    start: *mut T,
    columns: usize,
    tile_columns: usize,
    bands: &'a Bands,
    items: Range<usize>,
    values: PhantomData<&'a mut [T]>,
}

// SAFETY: threads get disjoint parts of a `&mut [T]`.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(values: &'a mut [T], columns: usize, bands: &'a Bands, tile_columns: usize) -> Self {
        assert_eq!(Some(values.len()), bands.rows().checked_mul(columns));
        let items = 0..bands.len() * columns.div_ceil(tile_columns.max(1));
        let start = values.as_mut_ptr();
        Self { start, columns, tile_columns, bands, items, values: PhantomData }
    }

    /// Shifts this grid's items, leaving the job's first `items` to other grids.
    pub fn after(self, items: usize) -> Self {
        Self { items: items..items + self.items.len(), ..self }
    }

    /// The number of items that a job needs to reach every tile.
    pub fn items(&self) -> usize {
        self.items.end
    }

    pub fn has(&self, item: &Item) -> bool {
        self.items.contains(&item.0)
    }

    pub fn tile<'t>(&'t self, item: &'t mut Item) -> Tile<'t, T> {
        self.tile_of(item)
    }

    /// Returns the item's tile in this grid and its tile in another.
    pub fn tiles<'t>(&'t self, other: &'t Grid<'_, T>, item: &'t mut Item) -> [Tile<'t, T>; 2] {
        assert_ne!(self.start, other.start);
        [self.tile_of(item), other.tile_of(item)]
    }

    /// The caller makes sure that no other tile of this grid and item is alive.
    fn tile_of<'t>(&'t self, item: &'t Item) -> Tile<'t, T> {
        assert!(self.has(item));
        let index = item.0 - self.items.start;
        let across = self.columns.div_ceil(self.tile_columns);
        let band = index / across;
        let first = index % across * self.tile_columns;
        let rows = self.bands.band(band);
        let columns = first..self.columns.min(first + self.tile_columns);
        // SAFETY: a band is not empty, so the tile's first element is within the matrix.
        let start = unsafe { self.start.add(rows.start * self.columns + first) };
        Tile { start, stride: self.columns, band, rows, columns, values: PhantomData }
    }
}

/// A rectangle of a matrix, which only its holder may write.
pub struct Tile<'t, T> {
    start: *mut T,
    stride: usize,
    band: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    values: PhantomData<&'t mut [T]>,
}

impl<T> Tile<'_, T> {
    pub fn band(&self) -> usize {
        self.band
    }

    #[inline(always)]
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    #[inline(always)]
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// Returns the tile's part of a row. `row` counts from the top of the whole matrix.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let offset = (row - self.rows.start) * self.stride;
        // SAFETY: the row is within the tile. Tiles do not overlap, and each borrows the only `Item`
        // with its index.
        unsafe { slice::from_raw_parts_mut(self.start.add(offset), self.columns.len()) }
    }
}
