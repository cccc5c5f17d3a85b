//! One layer's packed KV pages, and their packing, shared among threads by heads.

use covey_backend::{BackendError, PAGE_TOKENS, PackedShape};
use memmap2::MmapMut;

use crate::kv::Pages;
use crate::memory::reserve;
use crate::pool::{Bands, Grid};
use crate::products::Workers;

/// One layer's packed KV pages.
#[derive(Debug)]
pub struct PackedPages {
    pub(crate) shape: PackedShape,
    bytes: MmapMut,
}

impl PackedPages {
    pub(crate) fn new(shape: PackedShape, pages: usize) -> Result<Self, BackendError> {
        Ok(Self { shape, bytes: reserve(shape.page_bytes().saturating_mul(pages.max(1) as u64))? })
    }

    pub(crate) fn page(&self, page: u32) -> &[u8] {
        let len = self.shape.page_bytes() as usize;
        &self.bytes[page as usize * len..][..len]
    }

    pub(crate) fn page_mut(&mut self, page: u32) -> &mut [u8] {
        let len = self.shape.page_bytes() as usize;
        &mut self.bytes[page as usize * len..][..len]
    }

    /// A head's keys and its values.
    pub(crate) fn head(&self, page: u32, head: usize) -> (&[u8], &[u8]) {
        let len = self.shape.head_bytes();
        self.page(page)[head * len..][..len].split_at(self.shape.keys.bytes())
    }

    pub(crate) fn pack(
        &mut self,
        workers: &mut Workers<'_>,
        bands: &mut Bands,
        kv: &Pages,
        [from, to]: [u32; 2],
    ) {
        let shape = self.shape;
        let kernels = workers.kernels;
        let len = shape.head_bytes();
        let bands = bands.even(shape.heads, 1);
        let grid = Grid::new(self.page_mut(to), len, bands, len);
        workers.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let head = tile.band();
            let (keys, values) = tile.row(head).split_at_mut(shape.keys.bytes());
            for (side, bytes) in [(shape.keys, keys), (shape.values, values)] {
                let len = side.run * PAGE_TOKENS;
                let (matrix, turned) = scratch.values.reset(2 * len).split_at_mut(len);
                for (index, block) in bytes.chunks_mut(side.block_bytes()).enumerate() {
                    kv.block((from, head), side, index * side.run, matrix);
                    kernels.pack_block(side, matrix, turned, block);
                }
            }
        });
    }
}
