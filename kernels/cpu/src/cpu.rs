//! The CPU as a [`Backend`].

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use covey_backend::{
    Activation, Attention, Backend, BackendError, Batch, Combine, DeltaInputs, DeltaShape,
    FeedForward, GroupedRows, KvShape, Packed, PackedShape, Projection, Rope, Route, Router,
    RouterVectors, RowReader, WeightLayout, WeightShape,
};

use crate::delta::{self, States};
use crate::kernels::{Kernels, Scratch};
use crate::kv::Pages;
use crate::matrix::Matrix;
use crate::packed::PackedPages;
use crate::pool::{Bands, Pool};

use crate::routes::Routes;
use crate::weight::Weight;
use crate::workers::Workers;
use crate::{Isa, IsaError, attention, feed_forward, matmul, shard};

/// Why a [`Cpu`] could not start.
#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    /// The instruction set cannot be used.
    #[error(transparent)]
    Isa(#[from] IsaError),
    /// The system refused to start a thread.
    #[error("cannot start {threads} compute threads ({source}); ask for fewer")]
    Threads {
        /// The number of threads that were asked for.
        threads: usize,
        /// The system's error.
        source: std::io::Error,
    },
}

/// The CPU as a [`Backend`]. Operations are never deferred: they run one at a time, each on all of
/// the compute threads.
pub struct Cpu {
    threads: usize,
    isa: Isa,
    layout: WeightLayout,
    pub(crate) kernels: Arc<dyn Kernels>,
    state: Arc<Mutex<State>>,
}

/// The threads and scratch space, which the running operation has to itself.
pub(crate) struct State {
    pub pool: Pool<Scratch>,
    buffers: Buffers,
}

#[derive(Default)]
struct Buffers {
    passes: Bands,
    matmul: matmul::Buffers,
    feed_forward: feed_forward::Buffers,
    attention: attention::Buffers,
    delta: delta::Buffers,
    shard: shard::Buffers,
}

impl Cpu {
    /// Starts a backend on `threads` compute threads, of which the caller's thread is one.
    pub fn new(threads: usize, isa: Isa) -> Result<Self, CpuError> {
        let kernels = isa.kernels().ok_or(IsaError::Unavailable(isa))?.into();
        let threads = threads.max(1);
        let pool = Pool::new(threads).map_err(|source| CpuError::Threads { threads, source })?;
        let state = Arc::new(Mutex::new(State { pool, buffers: Buffers::default() }));
        let layout = WeightLayout::default();
        Ok(Self { threads, isa, layout, kernels, state })
    }

    /// Returns a backend on the same threads, which sizes and loads weights in `layout`.
    /// Either backend can multiply the other's weights.
    pub fn with_layout(&self, layout: WeightLayout) -> Self {
        Self {
            threads: self.threads,
            isa: self.isa,
            layout,
            kernels: Arc::clone(&self.kernels),
            state: Arc::clone(&self.state),
        }
    }

    /// The layout in which this backend loads weights.
    pub fn layout(&self) -> WeightLayout {
        self.layout
    }

    /// Keeps the compute threads from sleeping for another half a millisecond or more, unless they
    /// sleep already. A caller that waits for its next input calls this as it waits.
    pub fn keep_awake(&self) {
        // A thread that has the state is computing, which keeps them awake too.
        if let Ok(state) = self.state.try_lock() {
            state.pool.keep_awake();
        }
    }

    /// Locks the state. A poisoned lock is harmless, since no operation reads anything that an
    /// earlier one left in the state.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_workers(&self, work: impl FnOnce(Workers<'_>, &mut Buffers)) {
        let State { pool, buffers } = &mut *self.state();
        work(Workers { kernels: &*self.kernels, pool }, buffers);
    }

    /// Calls `work` with each row's index and values, on the thread pool.
    fn each_row(&self, matrix: &mut Matrix, work: impl Fn(usize, &mut [f32]) + Sync) {
        self.with_workers(|mut workers, buffers| {
            let work = |row, values: &mut [f32], _: &mut _| work(row, values);
            workers.each_row(&mut buffers.passes, &mut matrix.values, matrix.columns, work);
        });
    }

    /// The number of compute threads.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The instruction set that the kernels use.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cpu").field("threads", &self.threads).field("isa", &self.isa).finish()
    }
}

impl Backend for Cpu {
    type Buffer = Matrix;
    type Weight = Weight;
    type Kv = Pages;
    type PackedKv = PackedPages;
    type States = States;
    type Routes = Routes;

    fn weight_bytes(&self, shape: WeightShape) -> Result<u64, BackendError> {
        Weight::resident_bytes(shape, self.layout, self.kernels.lanes()).map(|bytes| bytes as u64)
    }

    fn load_weight(
        &self,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Weight, BackendError> {
        Weight::load(shape, self.layout, self.kernels.lanes(), None, read)
    }

    fn load_weight_over(
        &self,
        old: Weight,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Weight, BackendError> {
        Weight::load(shape, self.layout, self.kernels.lanes(), Some(old), read)
    }

    fn load_threads(&self) -> usize {
        self.threads
    }

    fn set_bias(&self, weight: &mut Weight, bias: Vec<f32>) {
        weight.set_bias(bias);
    }

    fn new_states(&self, shape: DeltaShape, slots: usize) -> Result<States, BackendError> {
        States::new(shape, slots, self.kernels.lanes())
    }

    fn new_kv(&self, shape: KvShape, pages: usize) -> Result<Pages, BackendError> {
        Pages::new(shape, pages)
    }

    fn new_packed(&self, shape: PackedShape, pages: usize) -> Result<PackedPages, BackendError> {
        PackedPages::new(shape, pages)
    }

    fn new_buffer(&self) -> Matrix {
        Matrix::default()
    }

    fn upload(&self, values: &[f32], columns: usize, output: &mut Matrix) {
        output.reset(values.len() / columns, columns).copy_from_slice(values);
    }

    fn read(&self, input: &Matrix, values: &mut Vec<f32>) {
        values.clear();
        values.extend_from_slice(&input.values);
    }

    fn view(&self, input: &Matrix, visit: impl FnOnce(&[f32])) {
        visit(&input.values);
    }

    fn edit(
        &self,
        buffer: &mut Matrix,
        rows: usize,
        columns: usize,
        visit: impl FnOnce(&mut [f32]),
    ) {
        visit(buffer.reset(rows, columns));
    }

    fn matmul_groups(&self, input: &Matrix, rows: GroupedRows<'_, Weight>, output: &mut Matrix) {
        self.with_workers(|mut workers, buffers| {
            workers.matmul_groups(&mut buffers.matmul, &mut buffers.shard, input, rows, output);
        });
    }

    fn prefetch(&self, weight: &Weight, piece: usize) -> bool {
        shard::prefetch(weight, piece)
    }

    fn gather(&self, input: &Matrix, rows: &[u32], output: &mut Matrix) {
        let outputs = output.reset(rows.len(), input.columns).chunks_mut(input.columns);
        for (output, &row) in outputs.zip(rows) {
            output.copy_from_slice(input.row(row as usize));
        }
    }

    fn concat_heads(&self, heads: usize, inputs: [&Matrix; 2], output: &mut Matrix) {
        let sizes = inputs.map(|input| input.columns / heads);
        output.reset(inputs[0].rows, heads * (sizes[0] + sizes[1]));
        self.each_row(output, |row, output| {
            for (head, output) in output.chunks_mut(sizes[0] + sizes[1]).enumerate() {
                let (first, second) = output.split_at_mut(sizes[0]);
                first.copy_from_slice(&inputs[0].row(row)[head * sizes[0]..][..sizes[0]]);
                second.copy_from_slice(&inputs[1].row(row)[head * sizes[1]..][..sizes[1]]);
            }
        });
    }

    fn add(&self, input: &Matrix, scale: f32, then: f32, output: &mut Matrix) {
        let combine = Combine::Add { scale };
        output.prepare(combine, input.rows, input.columns);
        self.each_row(output, |row, output| {
            self.kernels.combine(combine, input.row(row), output);
            for value in output {
                *value *= then;
            }
        });
    }

    fn gate(&self, activation: Activation, gates: &Matrix, values: &mut Matrix) {
        assert!([1, values.columns].contains(&gates.columns), "the gates fit the values");
        self.each_row(values, |row, values| self.kernels.gate(activation, gates.row(row), values));
    }

    fn soft_cap(&self, cap: f32, values: &mut Matrix) {
        self.each_row(values, |_, values| self.kernels.soft_cap(cap, values));
    }

    fn rms_norm(&self, input: &Matrix, gain: &Matrix, epsilon: f32, output: &mut Matrix) {
        assert!(input.columns.is_multiple_of(gain.columns), "a row is whole runs of the gain");
        output.reset(input.rows, input.columns);
        self.each_row(output, |row, output| {
            self.kernels.rms_norm(input.row(row), gain.row(0), epsilon, output);
        });
    }

    fn matmul_heads(&self, input: &Matrix, weights: &[Weight], output: &mut Matrix) {
        self.with_workers(|mut workers, buffers| {
            workers.matmul_heads(&mut buffers.matmul, input, weights, output)
        });
    }

    fn matmul(&self, input: &Matrix, projections: &mut [Projection<'_, Weight, Matrix>]) {
        self.with_workers(|mut workers, buffers| {
            workers.matmul(&mut buffers.matmul, input, projections)
        });
    }

    fn feed_forward(
        &self,
        input: &Matrix,
        mlp: &FeedForward<Weight>,
        combine: Combine,
        output: &mut Matrix,
    ) {
        self.with_workers(|mut workers, buffers| {
            workers.feed_forward(
                &mut buffers.matmul,
                &mut buffers.feed_forward,
                input,
                mlp,
                combine,
                output,
            );
        });
    }

    fn rope(&self, rope: &Rope, cos_sin: &Matrix, heads: &mut Matrix) {
        assert_eq!(cos_sin.rows, heads.rows, "each row has its cosines and sines");
        self.each_row(heads, |row, heads| self.kernels.apply_rope(rope, cos_sin.row(row), heads));
    }

    fn append_kv(&self, batch: &Batch, keys: &Matrix, values: &Matrix, kv: &mut Pages) {
        for span in batch.spans() {
            for (position, row) in (span.position..).zip(span.rows) {
                kv.store(span.pages, position, keys.row(row), values.row(row));
            }
        }
    }

    fn pack_kv(&self, batch: &Batch, kv: &Pages, packed: Packed<'_, &mut PackedPages>) {
        self.with_workers(|mut workers, buffers| {
            for (from, to) in batch.filled_pages().zip(packed.batch.filled_pages()) {
                attention::pack_page(&mut workers, &mut buffers.passes, kv, from, packed.pages, to);
            }
        });
    }

    fn hadamard(&self, size: usize, values: &mut Matrix) {
        self.each_row(values, |_, row| self.kernels.hadamard(size, row));
    }

    fn attention(
        &self,
        attention: Attention,
        batch: &Batch,
        queries: &Matrix,
        (kv, packed): (&Pages, Option<Packed<'_, &PackedPages>>),
        sinks: Option<&Matrix>,
        output: &mut Matrix,
    ) {
        let call = attention::Call {
            attention,
            batch,
            queries,
            kv,
            packed: packed.as_ref(),
            sinks: sinks.map(|sinks| sinks.row(0)),
        };
        self.with_workers(|workers, buffers| call.run(workers, &mut buffers.attention, output));
    }

    fn delta_net(
        &self,
        batch: &Batch,
        inputs: &DeltaInputs<'_, Matrix>,
        states: &mut States,
        output: &mut Matrix,
    ) {
        self.with_workers(|workers, buffers| {
            states.run(workers, &mut buffers.delta, batch, inputs, output)
        });
    }

    fn copy_page(&self, kv: &mut Pages, from: u32, to: u32) {
        kv.copy(from, to);
    }

    fn read_page(&self, kv: &Pages, page: u32, bytes: &mut Vec<u8>) {
        kv.read(page, bytes);
    }

    fn write_page(&self, kv: &mut Pages, page: u32, bytes: &[u8]) {
        kv.write(page, bytes);
    }

    fn read_packed(&self, kv: &PackedPages, page: u32, bytes: &mut Vec<u8>) {
        bytes.extend(kv.page(page));
    }

    fn write_packed(&self, kv: &mut PackedPages, page: u32, bytes: &[u8]) {
        kv.page_mut(page).copy_from_slice(bytes);
    }

    fn read_slot(&self, states: &States, slot: u32, values: &mut Vec<f32>) {
        states.read(slot, values);
    }

    fn write_slot(&self, states: &mut States, slot: u32, values: &[f32]) {
        states.write(slot, values);
    }

    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&Matrix>,
        logits: &Matrix,
        routes: &mut Routes,
    ) {
        routes.top_k = router.top_k;
        routes.choices.clear();
        let rows = rows.map(|row| row.row(0));
        for row in 0..logits.rows {
            self.kernels.route(router, rows, logits.row(row), routes);
        }
    }

    fn read_routes(&self, routes: &Routes, choices: &mut Vec<Route>) {
        choices.clone_from(&routes.choices);
    }

    fn experts(
        &self,
        input: &Matrix,
        routes: &Routes,
        experts: &[FeedForward<Weight>],
        combine: Combine,
        output: &mut Matrix,
    ) {
        self.with_workers(|mut workers, buffers| {
            workers.experts(
                &mut buffers.matmul,
                &mut buffers.feed_forward,
                input,
                feed_forward::RoutedExperts { routes, experts },
                combine,
                output,
            );
        });
    }

    fn combine_experts(
        &self,
        routes: &Routes,
        results: &[f32],
        combine: Combine,
        output: &mut Matrix,
    ) {
        let columns = results.len() / routes.choices.len();
        let result = |choice: usize| &results[choice * columns..][..columns];
        self.with_workers(|mut workers, buffers| {
            workers.combine_experts(&mut buffers.passes, routes, result, combine, output);
        });
    }
}
