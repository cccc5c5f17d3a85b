//! The GPU as a [`Backend`].

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use covey_backend::{
    Activation, Attention, Backend, BackendError, Batch, Combine, DeltaInputs, DeltaShape,
    FeedForward, KvShape, Packed, PackedShape, Projection, Rope, Route, Router, RouterVectors,
    RowReader, WeightShape,
};
use covey_device::Unsupported;
use covey_formats::BlockType;

use crate::attention::Sources;
use crate::buffer::Buffer;
use crate::experts::Routes;
use crate::format::Format;
use crate::kv::Pool;
use crate::matmul::Scratch;
use crate::profile::Profiler;
use crate::recorder::Recorder;

use crate::weight::{Arena, Weight};
use crate::{GpuError, KernelTime, Pending, PendingRoutes, WgpuDevice};

/// One user's backend on a [`WgpuDevice`]. Its weights share no allocation with another backend's,
/// and a refusal of memory to one backend does not stop the others.
///
/// Operations are recorded, and run when something is read. After a fault they do nothing and reads
/// give NaNs, so ask [`finish`](Self::finish) before trusting a result. Pools take all their memory
/// at once.
///
/// [`GpuDevice`](crate::GpuDevice) says which layers there are kernels for. To make the state of any
/// other layer is an error, and to run one is a fault.
pub struct Gpu {
    device: Arc<WgpuDevice>,
    arena: Arena,
    state: Mutex<State>,
}

struct State {
    recorder: Recorder,
    scratch: Scratch,
    /// Scratch space for attention's partial results, and for a page that is being copied.
    spare: Buffer,
}

impl Gpu {
    /// Makes a backend, which takes no memory until it is used.
    pub fn new(device: &Arc<WgpuDevice>) -> Self {
        Self::with_chunks(device, device.chunk_bytes())
    }

    pub(crate) fn with_chunks(device: &Arc<WgpuDevice>, chunk_bytes: u64) -> Self {
        let recorder = Recorder::new(Arc::clone(device));
        let device = Arc::clone(device);
        let state = State { recorder, scratch: Scratch::default(), spare: Buffer::default() };
        Self { device, arena: Arena::new(chunk_bytes), state: Mutex::new(state) }
    }

    /// The device that the backend runs on.
    pub fn device(&self) -> &Arc<WgpuDevice> {
        &self.device
    }

    /// Whether there are kernels for weights of this type.
    pub fn has_kernels_for(ty: BlockType) -> bool {
        Format::of(ty).is_some()
    }

    /// Waits for the operations so far, unless a read just has.
    ///
    /// # Errors
    ///
    /// Fails if any operation has ever failed.
    pub fn finish(&self) -> Result<(), GpuError> {
        let recorder = &mut self.state().recorder;
        recorder.finish();
        self.device.status().and(recorder.fault.clone().map_or(Ok(()), Err))
    }

    /// Has `work` make the buffers and pipelines that its operations need, and runs none of them.
    /// Its reads give NaNs.
    pub fn warm_up<T>(&self, work: impl FnOnce() -> T) -> T {
        let switch = |is_warming_up| {
            let recorder = &mut self.state().recorder;
            recorder.finish();
            recorder.is_warming_up = is_warming_up;
        };
        switch(true);
        let outcome = work();
        switch(false);
        outcome
    }

    /// Runs `work`, and gives the time of each kernel among its first 2,048 dispatches. There are
    /// none if the device has no clock. The timing itself slows `work` down.
    ///
    /// # Errors
    ///
    /// Fails as [`finish`](Self::finish) does.
    pub fn profile(&self, work: impl FnOnce()) -> Result<Vec<KernelTime>, GpuError> {
        self.finish()?;
        self.state().recorder.submitter.profiler = Profiler::new(&self.device);
        work();
        self.finish()?;
        let profiler = self.state().recorder.submitter.profiler.take();
        profiler.map_or(Ok(Vec::new()), |profiler| profiler.report(&self.device))
    }

    /// Starts a [`read`](Backend::read) without waiting for it.
    pub fn request(&self, input: &Buffer) -> Pending {
        self.state().recorder.request(input)
    }

    /// Finishes a [`request`](Self::request). It waits only if nothing has waited since the
    /// request.
    pub fn collect(&self, pending: &Pending, values: &mut Vec<f32>) {
        let words = self.state().recorder.collect(pending).unwrap_or_default();
        values.clear();
        values.extend_from_slice(bytemuck::cast_slice(words));
        values.resize(pending.len, f32::NAN);
    }

    /// Starts to read routes, as [`request`](Self::request) does for a buffer.
    pub fn request_routes(&self, routes: &Routes) -> PendingRoutes {
        self.state().recorder.request_routes(routes)
    }

    /// Finishes a [`request_routes`](Self::request_routes), as [`collect`](Self::collect) does for
    /// a buffer.
    pub fn collect_routes(&self, pending: &PendingRoutes, choices: &mut Vec<Route>) {
        self.state().recorder.collect_routes(pending, choices);
    }

    /// Starts on the choices of those experts that are given. Their results stay on the device, for
    /// [`combine_started_experts`](Self::combine_started_experts).
    pub fn start_experts(
        &self,
        input: &Buffer,
        routes: &Routes,
        experts: &[Option<&FeedForward<Weight>>],
    ) {
        let mut state = self.state();
        state.run_experts(input, routes, experts);
        state.recorder.start();
    }

    /// Does what [`Backend::combine_experts`] does, but takes the results of `started_slots` from
    /// [`start_experts`](Self::start_experts), and does not read those rows of `results`.
    pub fn combine_started_experts(
        &self,
        routes: &Routes,
        started_slots: &[u32],
        results: &[f32],
        combine: Combine,
        output: &mut Buffer,
    ) {
        self.state().recorder.combine_experts(routes, started_slots, results, combine, output);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.recorder.begin();
        state
    }

    /// Records a fault in place of an operation that has no kernels.
    fn refuse(&self, what: Unsupported) {
        self.state().recorder.fault.get_or_insert(GpuError::Unsupported(what));
    }

    /// Records a refused allocation as a fault too, so that [`finish`](Self::finish) alone tells a
    /// caller of every failure.
    fn record_refusal<T>(&self, outcome: Result<T, BackendError>) -> Result<T, BackendError> {
        if let Err(BackendError::OutOfMemory { bytes }) = outcome {
            self.state().recorder.fault.get_or_insert(GpuError::OutOfMemory { bytes });
        }
        outcome
    }
}

impl State {
    fn run_experts(
        &mut self,
        input: &Buffer,
        routes: &Routes,
        experts: &[Option<&FeedForward<Weight>>],
    ) {
        routes.assert_fits(input, experts.len());
        let routing = Some(routes.routing());
        let results = &mut routes.results().own;
        self.recorder.feed_forward(
            &mut self.scratch,
            input,
            experts,
            routing,
            Combine::Replace,
            results,
        );
    }
}

impl Backend for Gpu {
    type Buffer = Buffer;
    type Weight = Weight;
    type Kv = Pool;
    type PackedKv = Pool;
    type States = Infallible;
    type Routes = Routes;

    fn weight_bytes(&self, shape: WeightShape) -> Result<u64, BackendError> {
        Weight::resident_bytes(shape)
    }

    fn load_weight(
        &self,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Weight, BackendError> {
        self.record_refusal(Weight::load(&self.device, &self.arena, shape, read))
    }

    fn set_bias(&self, weight: &mut Weight, bias: Vec<f32>) {
        weight.set_bias(&self.device, &bias);
    }

    fn new_states(&self, _: DeltaShape, _: usize) -> Result<Infallible, BackendError> {
        Err(GpuError::Unsupported(Unsupported::RecurrentLayers).into())
    }

    fn new_kv(&self, shape: KvShape, pages: usize) -> Result<Pool, BackendError> {
        let pool =
            self.record_refusal(Pool::exact(&self.device, shape, pages).map_err(Into::into))?;
        let State { recorder, spare, .. } = &mut *self.state();
        recorder.fit_page(&pool, spare);
        Ok(pool)
    }

    fn new_packed(&self, shape: PackedShape, pages: usize) -> Result<Pool, BackendError> {
        self.record_refusal(Pool::packed(&self.device, shape, pages).map_err(Into::into))
    }

    fn new_buffer(&self) -> Buffer {
        Buffer::default()
    }

    fn upload(&self, values: &[f32], columns: usize, output: &mut Buffer) {
        self.state().recorder.fill(values, columns, output);
    }

    fn read(&self, input: &Buffer, values: &mut Vec<f32>) {
        self.collect(&self.request(input), values);
    }

    fn gather(&self, input: &Buffer, rows: &[u32], output: &mut Buffer) {
        self.state().recorder.gather(input, rows, output);
    }

    fn concat_heads(&self, heads: usize, inputs: [&Buffer; 2], output: &mut Buffer) {
        self.state().recorder.concat_heads(heads, inputs, output);
    }

    fn add(&self, input: &Buffer, scale: f32, then: f32, output: &mut Buffer) {
        self.state().recorder.add(input, scale, then, output);
    }

    fn gate(&self, activation: Activation, gates: &Buffer, values: &mut Buffer) {
        self.state().recorder.pointwise(activation.into(), gates, values);
    }

    fn soft_cap(&self, cap: f32, values: &mut Buffer) {
        self.state().recorder.soft_cap(cap, values);
    }

    fn rms_norm(&self, input: &Buffer, gain: &Buffer, epsilon: f32, output: &mut Buffer) {
        self.state().recorder.rms_norm(input, gain, epsilon, output);
    }

    fn matmul(&self, input: &Buffer, projections: &mut [Projection<'_, Weight, Buffer>]) {
        self.state().recorder.matmul(input, projections);
    }

    fn matmul_heads(&self, _: &Buffer, _: &[Weight], _: &mut Buffer) {
        self.refuse(Unsupported::LatentAttention);
    }

    fn feed_forward(
        &self,
        input: &Buffer,
        mlp: &FeedForward<Weight>,
        combine: Combine,
        output: &mut Buffer,
    ) {
        let State { recorder, scratch, .. } = &mut *self.state();
        recorder.feed_forward(scratch, input, &[Some(mlp)], None, combine, output);
    }

    fn rope(&self, rope: &Rope, cos_sin: &Buffer, heads: &mut Buffer) {
        self.state().recorder.rope(rope, cos_sin, heads);
    }

    fn append_kv(&self, batch: &Batch, keys: &Buffer, values: &Buffer, kv: &mut Pool) {
        self.state().recorder.append(batch, keys, values, kv);
    }

    fn pack_kv(&self, batch: &Batch, kv: &Pool, packed: Packed<'_, &mut Pool>) {
        for (from, to) in batch.filled_pages().zip(packed.batch.filled_pages()) {
            self.state().recorder.pack(kv, from, packed.pages, to);
        }
    }

    fn hadamard(&self, _: usize, _: &mut Buffer) {
        self.refuse(Unsupported::KvType);
    }

    fn attention(
        &self,
        attention: Attention,
        batch: &Batch,
        queries: &Buffer,
        (exact, packed): (&Pool, Option<Packed<'_, &Pool>>),
        sinks: Option<&Buffer>,
        output: &mut Buffer,
    ) {
        let State { recorder, spare, .. } = &mut *self.state();
        let sources = Sources { batch, queries, exact, packed, sinks };
        recorder.attention(attention, &sources, spare, output);
    }

    fn delta_net(
        &self,
        _: &Batch,
        _: &DeltaInputs<'_, Buffer>,
        states: &mut Infallible,
        _: &mut Buffer,
    ) {
        match *states {}
    }

    fn copy_page(&self, kv: &mut Pool, from: u32, to: u32) {
        let State { recorder, spare, .. } = &mut *self.state();
        recorder.copy_page(kv, from, to, spare);
    }

    fn read_page(&self, kv: &Pool, page: u32, bytes: &mut Vec<u8>) {
        self.state().recorder.read_page(kv, page, bytes);
    }

    fn write_page(&self, kv: &mut Pool, page: u32, bytes: &[u8]) {
        self.state().recorder.write_page(kv, page, bytes);
    }

    fn read_packed(&self, kv: &Pool, page: u32, bytes: &mut Vec<u8>) {
        self.read_page(kv, page, bytes);
    }

    fn write_packed(&self, kv: &mut Pool, page: u32, bytes: &[u8]) {
        self.write_page(kv, page, bytes);
    }

    fn read_slot(&self, states: &Infallible, _: u32, _: &mut Vec<f32>) {
        match *states {}
    }

    fn write_slot(&self, states: &mut Infallible, _: u32, _: &[f32]) {
        match *states {}
    }

    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&Buffer>,
        logits: &Buffer,
        routes: &mut Routes,
    ) {
        self.state().recorder.route(router, rows, logits, routes);
    }

    fn read_routes(&self, routes: &Routes, choices: &mut Vec<Route>) {
        self.collect_routes(&self.request_routes(routes), choices);
    }

    fn experts(
        &self,
        input: &Buffer,
        routes: &Routes,
        experts: &[FeedForward<Weight>],
        combine: Combine,
        output: &mut Buffer,
    ) {
        let mut state = self.state();
        state.run_experts(input, routes, &experts.iter().map(Some).collect::<Vec<_>>());
        state.recorder.combine_own_experts(routes, combine, output);
    }

    fn combine_experts(
        &self,
        routes: &Routes,
        results: &[f32],
        combine: Combine,
        output: &mut Buffer,
    ) {
        self.state().recorder.combine_experts(routes, &[], results, combine, output);
    }
}
