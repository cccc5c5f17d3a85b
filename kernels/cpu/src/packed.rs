//! One layer's pool of packed KV pages, in the layout of [`PackedShape`].

use covey_backend::{BackendError, PackedShape};
use memmap2::MmapMut;

use crate::memory::reserve;

/// One layer's packed KV pages.
#[derive(Debug)]
pub struct PackedPages {
    pub(crate) shape: PackedShape,
    head_bytes: usize,
    bytes: MmapMut,
}

impl PackedPages {
    pub(crate) fn new(shape: PackedShape, pages: usize) -> Result<Self, BackendError> {
        let bytes = reserve(shape.page_bytes().saturating_mul(pages.max(1) as u64))?;
        Ok(Self { shape, head_bytes: shape.head_bytes(), bytes })
    }

    pub(crate) fn page(&self, page: u32) -> &[u8] {
        let len = self.shape.page_bytes() as usize;
        &self.bytes[page as usize * len..][..len]
    }

    pub(crate) fn page_mut(&mut self, page: u32) -> &mut [u8] {
        let len = self.shape.page_bytes() as usize;
        &mut self.bytes[page as usize * len..][..len]
    }

    /// Returns a head's keys, followed by its values.
    pub(crate) fn head(&self, page: u32, head: usize) -> &[u8] {
        &self.bytes[(page as usize * self.shape.heads + head) * self.head_bytes..]
            [..self.head_bytes]
    }
}
