//! The CPU as a [`Backend`].

use covey_backend::*;

use crate::{Isa, IsaError};

/// Why a [`Cpu`] could not start.
#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    /// The instruction set cannot be used.
    #[error(transparent)]
    Isa(#[from] IsaError),
    /// The system gave no thread.
    #[error("cannot start {threads} compute threads ({source}); ask for fewer")]
    Threads {
        /// The number asked for.
        threads: usize,
        /// The system's answer.
        source: std::io::Error,
    },
}

/// The CPU as a [`Backend`].
#[derive(Debug)]
pub struct Cpu {
    threads: usize,
    isa: Isa,
}

impl Cpu {
    /// A backend on `threads` compute threads, the caller's included.
    pub fn new(threads: usize, isa: Isa) -> Result<Self, CpuError> {
        if !isa.is_available() {
            return Err(IsaError::Unavailable(isa).into());
        }
        Ok(Self { threads: threads.max(1), isa })
    }

    /// Its compute threads.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Its instruction set.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

impl Backend for Cpu {
    type Buffer = <Scalar as Backend>::Buffer;
    type Weight = <Scalar as Backend>::Weight;
    type Kv = <Scalar as Backend>::Kv;
    type Routes = <Scalar as Backend>::Routes;

    fn weight_bytes(&self, shape: WeightShape) -> Result<u64, BackendError> {
        Scalar.weight_bytes(shape)
    }

    fn load_weight(
        &self,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Self::Weight, BackendError> {
        Scalar.load_weight(shape, read)
    }

    fn new_kv(&self, shape: KvShape, pages: usize) -> Result<Self::Kv, BackendError> {
        Scalar.new_kv(shape, pages)
    }

    fn new_buffer(&self) -> Self::Buffer {
        Scalar.new_buffer()
    }

    fn upload(&self, values: &[f32], columns: usize, output: &mut Self::Buffer) {
        Scalar.upload(values, columns, output)
    }

    fn read(&self, input: &Self::Buffer, values: &mut Vec<f32>) {
        Scalar.read(input, values)
    }

    fn gather(&self, input: &Self::Buffer, rows: &[u32], output: &mut Self::Buffer) {
        Scalar.gather(input, rows, output)
    }

    fn rms_norm(
        &self,
        input: &Self::Buffer,
        gain: &Self::Buffer,
        epsilon: f32,
        output: &mut Self::Buffer,
    ) {
        Scalar.rms_norm(input, gain, epsilon, output)
    }

    fn matmul(
        &self,
        input: &Self::Buffer,
        projections: &mut [Projection<'_, Self::Weight, Self::Buffer>],
    ) {
        Scalar.matmul(input, projections)
    }

    fn feed_forward(
        &self,
        input: &Self::Buffer,
        network: &FeedForward<Self::Weight>,
        combine: Combine,
        output: &mut Self::Buffer,
    ) {
        Scalar.feed_forward(input, network, combine, output)
    }

    fn rope(&self, rope: &Rope, turns: &Self::Buffer, heads: &mut Self::Buffer) {
        Scalar.rope(rope, turns, heads)
    }

    fn append_kv(
        &self,
        batch: &Batch,
        keys: &Self::Buffer,
        values: &Self::Buffer,
        kv: &mut Self::Kv,
    ) {
        Scalar.append_kv(batch, keys, values, kv)
    }

    fn attention(
        &self,
        attention: Attention,
        batch: &Batch,
        queries: &Self::Buffer,
        kv: &Self::Kv,
        output: &mut Self::Buffer,
    ) {
        Scalar.attention(attention, batch, queries, kv, output)
    }

    fn copy_page(&self, kv: &mut Self::Kv, from: u32, to: u32) {
        Scalar.copy_page(kv, from, to)
    }

    fn route(&self, router: Router, logits: &Self::Buffer, routes: &mut Self::Routes) {
        Scalar.route(router, logits, routes)
    }

    fn read_routes(&self, routes: &Self::Routes, choices: &mut Vec<Route>) {
        Scalar.read_routes(routes, choices)
    }

    fn experts(
        &self,
        input: &Self::Buffer,
        routes: &Self::Routes,
        experts: &[FeedForward<Self::Weight>],
        combine: Combine,
        output: &mut Self::Buffer,
    ) {
        Scalar.experts(input, routes, experts, combine, output)
    }
}
