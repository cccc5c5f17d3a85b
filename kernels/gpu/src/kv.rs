//! How the KV cache lies in a GPU's memory.
//!
//! A pool is cut into *segments* of whole pages, so that none exceeds the largest buffer. In a
//! float page, each head has its keys, ordered by quad of channels and then by token, and then its
//! values, ordered by token. Either way, attention's neighbouring threads read neighbouring memory.
//! A packed page has the same bytes as on every backend.

use std::sync::Arc;

use covey_backend::{Batch, Codec, KvShape, PAGE_TOKENS, PackedShape};
use covey_device::Unsupported;

use crate::buffer::Buffer;
use crate::command::{Cost, Dispatch, Location, params};
use crate::device::Allocation;
use crate::kernel::{Kernel, MAX_HEAD_SIZE, PageFormat, THREADS};
use crate::recorder::Recorder;
use crate::{GpuError, WgpuDevice};

/// One layer's pool of float pages or of packed pages.
pub struct Pool {
    pub(crate) cache: PageFormat,
    pub(crate) heads: usize,
    pub(crate) head_size: usize,
    pub(crate) page_bytes: u64,
    pages: usize,
    segment_pages: usize,
    segments: Vec<Arc<Allocation>>,
}

/// A run of a pool's pages that lies in one allocation.
pub(crate) struct Segment<'a> {
    pub memory: &'a Arc<Allocation>,
    pub first_page: usize,
    pub pages: usize,
}

/// Checks that there are kernels for float pages of this shape.
pub(crate) fn supports_exact(shape: KvShape) -> Result<(), Unsupported> {
    let KvShape { key_size, value_size, values_in_keys, .. } = shape;
    if values_in_keys || key_size != value_size {
        Err(Unsupported::LatentAttention)
    } else if !key_size.is_multiple_of(4) || key_size > MAX_HEAD_SIZE {
        Err(Unsupported::HeadSize)
    } else {
        Ok(())
    }
}

/// Checks that there are kernels for packed pages of this shape.
pub(crate) fn supports_packed(shape: PackedShape) -> Result<(), Unsupported> {
    let is_q8 = shape.keys.codec == Codec::Q8_0 && shape.values.codec == Codec::Q8_0;
    if is_q8 { Ok(()) } else { Err(Unsupported::KvType) }
}

impl Pool {
    pub(crate) fn exact(
        device: &WgpuDevice,
        shape: KvShape,
        pages: usize,
    ) -> Result<Self, GpuError> {
        supports_exact(shape).map_err(GpuError::Unsupported)?;
        Self::new(device, shape.ty.into(), shape.heads, shape.key_size, shape.page_bytes(), pages)
    }

    pub(crate) fn packed(
        device: &WgpuDevice,
        shape: PackedShape,
        pages: usize,
    ) -> Result<Self, GpuError> {
        supports_packed(shape).map_err(GpuError::Unsupported)?;
        Self::new(device, PageFormat::Q8, shape.heads, shape.keys.size, shape.page_bytes(), pages)
    }

    fn new(
        device: &WgpuDevice,
        cache: PageFormat,
        heads: usize,
        head_size: usize,
        page_bytes: u64,
        pages: usize,
    ) -> Result<Self, GpuError> {
        let segment_pages = (device.options.buffer_bytes / page_bytes).max(1) as usize;
        let segment = |first| device.allocate(segment_pages.min(pages - first) as u64 * page_bytes);
        let segments = (0..pages).step_by(segment_pages).map(segment).collect::<Result<_, _>>()?;
        Ok(Self { cache, heads, head_size, page_bytes, pages, segment_pages, segments })
    }

    pub(crate) fn segments(&self) -> impl ExactSizeIterator<Item = Segment<'_>> {
        self.segments.iter().enumerate().map(|(index, memory)| Segment {
            memory,
            first_page: index * self.segment_pages,
            pages: (memory.buffer.size() / self.page_bytes) as usize,
        })
    }

    /// Returns a page's segment, and the page's index there.
    fn find(&self, page: u32) -> (&Arc<Allocation>, usize) {
        assert!((page as usize) < self.pages, "the page is in the pool");
        (&self.segments[page as usize / self.segment_pages], page as usize % self.segment_pages)
    }

    fn place(&self, page: u32) -> Location {
        let (segment, at) = self.find(page);
        Location::Device(Arc::clone(segment), at as u64 * self.page_bytes)
    }

    /// Returns the size of a quad of four channels, and where each quad of a page's portable form
    /// lies in this layout.
    fn order(&self) -> (usize, Vec<usize>) {
        let heads = self.heads;
        let quads = self.head_size / 4;
        let quad_bytes = match self.cache {
            PageFormat::Q8 => return (self.page_bytes as usize, vec![0]),
            PageFormat::F16 => 8,
            PageFormat::F32 => 16,
        };
        let place = |index: usize| {
            let quad = index % quads;
            let head = index / quads % heads;
            let side = index / quads / heads;
            let token = side / 2;
            let is_value = side % 2 == 1;
            let within = if is_value { token * quads + quad } else { quad * PAGE_TOKENS + token };
            (2 * head + side % 2) * quads * PAGE_TOKENS + within
        };
        (quad_bytes, (0..2 * heads * quads * PAGE_TOKENS).map(place).collect())
    }
}

impl Recorder {
    pub fn append(&mut self, batch: &Batch, keys: &Buffer, values: &Buffer, pool: &Pool) {
        let shape = (batch.rows(), pool.heads * pool.head_size);
        assert_eq!(
            [keys, values].map(|buffer| (buffer.rows, buffer.columns)),
            [shape; 2],
            "shapes differ"
        );
        let places = batch.spans().flat_map(|span| {
            let positions = span.position..span.position + span.rows.len();
            positions.map(|at| [span.pages[at / PAGE_TOKENS], (at % PAGE_TOKENS) as u32])
        });
        let places: Vec<_> = places.inspect(|&[page, _]| _ = pool.find(page)).collect();
        let table = self.table(places.as_flattened());
        let head_quads = pool.head_size / 4;
        let cost = Cost::of_buffers([keys, values]);
        // The first segment's dispatch also does the RoPE launches that came just before it.
        let mut fused = self.take_ropes(keys, pool.head_size);
        for Segment { memory: segment, first_page, pages } in pool.segments() {
            let Some(fused) = fused.take() else {
                self.dispatch(Dispatch {
                    kernel: Kernel::Append(pool.cache),
                    inputs: &[keys.memory(), values.memory()],
                    outputs: &[Some(segment)],
                    params: params![table, first_page, pages, pool.heads, head_quads],
                    workgroups: [(pool.heads * head_quads).div_ceil(THREADS), keys.rows, 1],
                    cost,
                });
                continue;
            };
            let threads = (pool.heads + fused.query_heads) * head_quads / 2;
            self.dispatch(Dispatch {
                kernel: Kernel::RopeAppend(pool.cache),
                inputs: &[fused.cos_sin.as_ref(), values.memory()],
                outputs: &[Some(segment), keys.memory(), Some(&fused.queries)],
                params: params![
                    table,
                    first_page,
                    pages,
                    pool.heads,
                    head_quads,
                    fused.query_heads,
                    fused.pairs / 4,
                    fused.is_interleaved,
                ],
                workgroups: [threads.div_ceil(THREADS), keys.rows, 1],
                cost,
            });
        }
    }

    pub fn pack(&mut self, exact: &Pool, from: u32, packed: &Pool, to: u32) {
        let (source, from) = exact.find(from);
        let (target, to) = packed.find(to);
        self.dispatch(Dispatch {
            kernel: Kernel::Pack,
            inputs: &[Some(source)],
            outputs: &[Some(target)],
            params: params![from * exact.heads, to * exact.heads, exact.head_size / 4],
            workgroups: [exact.head_size / 32, 2 * exact.heads, 1],
            cost: Cost { bytes: exact.page_bytes as usize, multiplications: 0 },
        });
    }

    /// Gives `spare` room for one of a pool's pages.
    pub fn fit_page(&mut self, pool: &Pool, spare: &mut Buffer) {
        self.reshape(spare, 1, pool.page_bytes as usize / size_of::<f32>());
    }

    /// Copies a page through `spare`, since wgpu cannot copy within one buffer.
    pub fn copy_page(&mut self, pool: &Pool, from: u32, to: u32, spare: &mut Buffer) {
        self.fit_page(pool, spare);
        let Some(spare) = spare.memory() else { return };
        self.copy(pool.place(from), Location::Device(Arc::clone(spare), 0), pool.page_bytes);
        self.copy(Location::Device(Arc::clone(spare), 0), pool.place(to), pool.page_bytes);
    }

    /// Appends a page in the portable form. After a fault, the page is all zeros.
    pub fn read_page(&mut self, pool: &Pool, page: u32, bytes: &mut Vec<u8>) {
        let pending = self.download(Some(pool.place(page)), pool.page_bytes);
        let Some(stored) = self.collect(&pending).map(bytemuck::cast_slice::<_, u8>) else {
            return bytes.resize(bytes.len() + pool.page_bytes as usize, 0);
        };
        let (size, order) = pool.order();
        for place in order {
            bytes.extend_from_slice(&stored[place * size..][..size]);
        }
    }

    pub fn write_page(&mut self, pool: &Pool, page: u32, bytes: &[u8]) {
        assert_eq!(bytes.len() as u64, pool.page_bytes, "the bytes are one page");
        let (size, order) = pool.order();
        let mut stored = vec![0; bytes.len()];
        for (place, quad) in order.iter().zip(bytes.chunks(size)) {
            stored[place * size..][..size].copy_from_slice(quad);
        }
        self.upload([&stored[..]], pool.place(page));
    }
}
