//! How cached tokens lie in a GPU's memory.
//!
//! A pool is cut into *shards* of whole pages, so that none passes the largest buffer. In a float
//! page each head has its keys, by four channels and then by token, and then its values, by token.
//! Either way, attention's neighbouring threads read neighbouring memory. A packed page is the same
//! bytes as on every backend.

use std::sync::Arc;

use covey_backend::{Batch, Codec, KvShape, PAGE_TOKENS, PackedShape};
use covey_device::Unsupported;

use crate::buffer::Buffer;
use crate::device::Block;
use crate::kernel::{Cache, Kernel, MAX_HEAD_SIZE, THREADS};
use crate::recorder::{Cost, Dispatch, Place, Recorder, params};
use crate::{GpuError, WgpuDevice};

/// One layer's pages, of floats or packed.
pub struct Pool {
    pub(crate) cache: Cache,
    pub(crate) heads: usize,
    pub(crate) head_size: usize,
    pub(crate) page_bytes: u64,
    pages: usize,
    shard_pages: usize,
    shards: Vec<Arc<Block>>,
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
        Self::new(device, shape.ty.into(), (shape.heads, shape.key_size), shape.page_bytes(), pages)
    }

    pub(crate) fn packed(
        device: &WgpuDevice,
        shape: PackedShape,
        pages: usize,
    ) -> Result<Self, GpuError> {
        supports_packed(shape).map_err(GpuError::Unsupported)?;
        Self::new(device, Cache::Q8, (shape.heads, shape.keys.size), shape.page_bytes(), pages)
    }

    fn new(
        device: &WgpuDevice,
        cache: Cache,
        (heads, head_size): (usize, usize),
        page_bytes: u64,
        pages: usize,
    ) -> Result<Self, GpuError> {
        let shard_pages = (device.options.buffer_bytes / page_bytes).max(1) as usize;
        let shard = |first| device.allocate(shard_pages.min(pages - first) as u64 * page_bytes);
        let shards = (0..pages).step_by(shard_pages).map(shard).collect::<Result<_, _>>()?;
        Ok(Self { cache, heads, head_size, page_bytes, pages, shard_pages, shards })
    }

    /// Each shard, with its first page and its number of pages.
    pub(crate) fn shards(&self) -> impl ExactSizeIterator<Item = (&Arc<Block>, usize, usize)> {
        self.shards.iter().enumerate().map(|(index, shard)| {
            (shard, index * self.shard_pages, (shard.buffer.size() / self.page_bytes) as usize)
        })
    }

    /// A page's shard, and its place there.
    fn find(&self, page: u32) -> (&Arc<Block>, usize) {
        assert!((page as usize) < self.pages, "the page is in the pool");
        (&self.shards[page as usize / self.shard_pages], page as usize % self.shard_pages)
    }

    fn place(&self, page: u32) -> Place {
        let (shard, at) = self.find(page);
        Place::Block(Arc::clone(shard), at as u64 * self.page_bytes)
    }

    /// The bytes of four channels, and where each such quad of a page's portable form lies here.
    fn order(&self) -> (usize, Vec<usize>) {
        let heads = self.heads;
        let quads = self.head_size / 4;
        let quad_bytes = match self.cache {
            Cache::Q8 => return (self.page_bytes as usize, vec![0]),
            Cache::F16 => 8,
            Cache::F32 => 16,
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
        assert_eq!([keys, values].map(|it| (it.rows, it.columns)), [shape; 2], "shapes differ");
        let places = batch.spans().flat_map(|span| {
            let positions = span.position..span.position + span.rows.len();
            positions.map(|at| [span.pages[at / PAGE_TOKENS], (at % PAGE_TOKENS) as u32])
        });
        let places: Vec<_> = places.inspect(|&[page, _]| _ = pool.find(page)).collect();
        let table = self.table(places.as_flattened());
        let head_quads = pool.head_size / 4;
        let cost = Cost::of_buffers([keys, values]);
        // The first shard's dispatch also does the ropes that came just before.
        let mut rotation = self.take_rotation(keys, pool.head_size);
        for (shard, first_page, pages) in pool.shards() {
            let Some(rotation) = rotation.take() else {
                self.dispatch(Dispatch {
                    kernel: Kernel::Append(pool.cache),
                    inputs: &[keys.block(), values.block()],
                    outputs: &[Some(shard)],
                    params: params![table, first_page, pages, pool.heads, head_quads],
                    workgroups: [(pool.heads * head_quads).div_ceil(THREADS), keys.rows, 1],
                    cost,
                });
                continue;
            };
            let threads = (pool.heads + rotation.query_heads) * head_quads / 2;
            self.dispatch(Dispatch {
                kernel: Kernel::RopeAppend(pool.cache),
                inputs: &[rotation.cos_sin.as_ref(), values.block()],
                outputs: &[Some(shard), keys.block(), Some(&rotation.queries)],
                params: params![
                    table,
                    first_page,
                    pages,
                    pool.heads,
                    head_quads,
                    rotation.query_heads,
                    rotation.pairs / 4,
                    rotation.is_adjacent,
                ],
                workgroups: [threads.div_ceil(THREADS), keys.rows, 1],
                cost,
            });
        }
    }

    pub fn pack(&mut self, (exact, from): (&Pool, u32), (packed, to): (&Pool, u32)) {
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

    /// It goes through `spare`, since wgpu copies nothing within one buffer.
    pub fn copy_page(&mut self, pool: &Pool, [from, to]: [u32; 2], spare: &mut Buffer) {
        self.fit_page(pool, spare);
        let Some(spare) = spare.block() else { return };
        self.copy(pool.place(from), Place::Block(Arc::clone(spare), 0), pool.page_bytes);
        self.copy(Place::Block(Arc::clone(spare), 0), pool.place(to), pool.page_bytes);
    }

    /// After a fault it gives zeros.
    pub fn read_page(&mut self, pool: &Pool, page: u32, bytes: &mut Vec<u8>) {
        let pending = self.download(Some(pool.place(page)), pool.page_bytes);
        let Some(own) = self.collect(&pending).map(bytemuck::cast_slice::<_, u8>) else {
            return bytes.resize(bytes.len() + pool.page_bytes as usize, 0);
        };
        let (size, order) = pool.order();
        order.iter().for_each(|place| bytes.extend_from_slice(&own[place * size..][..size]));
    }

    pub fn write_page(&mut self, pool: &Pool, page: u32, bytes: &[u8]) {
        assert_eq!(bytes.len() as u64, pool.page_bytes, "the bytes are one page");
        let (size, order) = pool.order();
        let mut own = vec![0; bytes.len()];
        for (place, quad) in order.iter().zip(bytes.chunks(size)) {
            own[place * size..][..size].copy_from_slice(quad);
        }
        self.upload([&own[..]], pool.place(page));
    }
}
