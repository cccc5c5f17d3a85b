//! The operations that a device offers to the executor.

use std::ops::Range;

use crate::{
    Activation, Attention, BackendError, Batch, Combine, DeltaInputs, DeltaShape, FeedForward,
    GroupedRows, KvShape, Packed, PackedShape, Projection, ReadError, Rope, Route, Router,
    RouterVectors, WeightShape,
};

/// Fills the slice with the given rows of a weight, as the file stores them.
pub type RowReader<'a> = dyn FnMut(Range<usize>, &mut [u8]) -> Result<(), ReadError> + 'a;

/// A device that runs the operations of a transformer.
///
/// Operations take effect in the order called, but may be deferred: only [`read`](Self::read) and
/// [`read_routes`](Self::read_routes) wait. An operation gives its output buffer the shape that it
/// needs, and takes memory only when a buffer or its own scratch must grow. A row of output depends
/// on its own row of input alone (and, for attention, on the cache), never on the rest of the batch.
///
/// # Panics
///
/// Shapes that disagree, and page ids beyond the cache, are the caller's bugs and panic. The caller
/// checks whatever comes from a file or a peer first.
pub trait Backend: Send + Sync + 'static {
    /// A matrix of f32 activations, one row a token. Norm gains are buffers of one row.
    type Buffer: Send + Sync;
    /// A matrix of weights, one row an output, in the device's own layout.
    type Weight: Send + Sync;
    /// One layer's pool of KV pages.
    type Kv: Send + Sync;
    /// One layer's pool of packed KV pages.
    type PackedKv: Send + Sync;
    /// One recurrent layer's pool of slots.
    type States: Send + Sync;
    /// The experts chosen for each row, with their weights.
    type Routes: Send + Sync + Default;

    /// The bytes that a weight keeps resident once loaded.
    ///
    /// # Errors
    ///
    /// If this backend could not load such a weight.
    fn weight_bytes(&self, shape: WeightShape) -> Result<u64, BackendError>;

    /// Loads a weight, a few rows at a time. Dropping it frees its memory. Loading does not hold up
    /// operations on other threads.
    ///
    /// # Errors
    ///
    /// If the type has no kernel, the shape is impossible, memory is refused or `read` fails.
    fn load_weight(
        &self,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Self::Weight, BackendError>;

    /// Loads a weight as [`load_weight`](Self::load_weight) does, and reuses the memory of `old` if
    /// that suits.
    ///
    /// # Errors
    ///
    /// As [`load_weight`](Self::load_weight).
    fn load_weight_over(
        &self,
        old: Self::Weight,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Self::Weight, BackendError> {
        drop(old);
        self.load_weight(shape, read)
    }

    /// The number of threads that should load weights at once.
    fn load_threads(&self) -> usize {
        1
    }

    /// Gives a weight a value for each row, which is added to that row's products before anything
    /// else is done with them.
    fn set_bias(&self, weight: &mut Self::Weight, bias: Vec<f32>);

    /// Reserves `slots` slots of [`DeltaShape::slot_bytes`] each. A slot takes memory only once
    /// written.
    ///
    /// # Errors
    ///
    /// If the address space is refused.
    fn new_states(&self, shape: DeltaShape, slots: usize) -> Result<Self::States, BackendError>;

    /// Reserves `pages` pages of [`KvShape::page_bytes`] each. A page takes memory only once written.
    ///
    /// # Errors
    ///
    /// If the address space is refused.
    fn new_kv(&self, shape: KvShape, pages: usize) -> Result<Self::Kv, BackendError>;

    /// Reserves `pages` pages of [`PackedShape::page_bytes`] each. A page takes memory only once
    /// written.
    ///
    /// # Errors
    ///
    /// If the address space is refused.
    fn new_packed(&self, shape: PackedShape, pages: usize) -> Result<Self::PackedKv, BackendError>;

    /// Makes an empty buffer.
    fn new_buffer(&self) -> Self::Buffer;

    /// Makes `output` hold `values`, as rows of `columns`.
    fn upload(&self, values: &[f32], columns: usize, output: &mut Self::Buffer);

    /// Waits for `input`, and replaces the contents of `values` with its rows.
    fn read(&self, input: &Self::Buffer, values: &mut Vec<f32>);

    /// Waits for `input`, and lends its rows to `visit`.
    fn view(&self, input: &Self::Buffer, visit: impl FnOnce(&[f32])) {
        let mut values = Vec::new();
        self.read(input, &mut values);
        visit(&values);
    }

    /// Gives `buffer` a shape, and lets `visit` change its values. They are unspecified unless it
    /// had that shape already.
    fn edit(
        &self,
        buffer: &mut Self::Buffer,
        rows: usize,
        columns: usize,
        visit: impl FnOnce(&mut [f32]),
    ) {
        let mut values = Vec::new();
        self.read(buffer, &mut values);
        values.resize(rows * columns, 0.0);
        visit(&mut values);
        self.upload(&values, columns, buffer);
    }

    /// Copies the listed rows of `input`, in the order listed.
    fn gather(&self, input: &Self::Buffer, rows: &[u32], output: &mut Self::Buffer);

    /// Cuts each row of both inputs into `heads` equal runs, and lays them out in turn.
    fn concat_heads(&self, heads: usize, inputs: [&Self::Buffer; 2], output: &mut Self::Buffer);

    /// Makes `output` hold `(input * scale + output) * then`.
    fn add(&self, input: &Self::Buffer, scale: f32, then: f32, output: &mut Self::Buffer);

    /// Multiplies `values` by the activation of `gates`. Gates of one column apply to whole rows.
    fn gate(&self, activation: Activation, gates: &Self::Buffer, values: &mut Self::Buffer);

    /// Makes each value `cap * tanh(value / cap)`.
    fn soft_cap(&self, cap: f32, values: &mut Self::Buffer);

    /// Divides each run of `gain`'s length by its root mean square, and multiplies it by `gain`.
    /// A gain as long as a row normalises rows, and a shorter one normalises heads.
    fn rms_norm(
        &self,
        input: &Self::Buffer,
        gain: &Self::Buffer,
        epsilon: f32,
        output: &mut Self::Buffer,
    );

    /// Multiplies `input` by each weight. The weights may differ in type, and share the work of
    /// quantizing the input, so Q, K and V belong in one call.
    fn matmul(
        &self,
        input: &Self::Buffer,
        projections: &mut [Projection<'_, Self::Weight, Self::Buffer>],
    );

    /// Cuts each row into a run for each weight, multiplies each by its own, and lays the products
    /// side by side. The weights have one type and shape.
    fn matmul_heads(
        &self,
        input: &Self::Buffer,
        weights: &[Self::Weight],
        output: &mut Self::Buffer,
    );

    /// Multiplies each group of rows by its own weight (a grouped GEMM).
    fn matmul_groups(
        &self,
        input: &Self::Buffer,
        rows: GroupedRows<'_, Self::Weight>,
        output: &mut Self::Buffer,
    ) {
        let mut picked = self.new_buffer();
        let mut products = Vec::new();
        let mut first = 0;
        for group in rows.groups {
            let source = |row: usize| rows.sources.map_or(row as u32, |sources| sources[row]);
            let sources: Vec<_> = (first..first + group.rows).map(source).collect();
            self.gather(input, &sources, &mut picked);
            self.matmul(&picked, &mut [Projection::new((rows.weight)(group.weight), &mut *output)]);
            self.view(output, |values| products.extend_from_slice(values));
            first += group.rows;
        }
        self.upload(&products, products.len() / first, output);
    }

    /// Brings one piece of a weight nearer to the processor, in a few microseconds, and says
    /// whether the weight has such a piece. Pieces are numbered in the order in which they are used.
    fn prefetch(&self, _weight: &Self::Weight, _piece: usize) -> bool {
        false
    }

    /// Computes `down(activation(gate(input)) * up(input))`.
    fn feed_forward(
        &self,
        input: &Self::Buffer,
        network: &FeedForward<Self::Weight>,
        combine: Combine,
        output: &mut Self::Buffer,
    );

    /// Rotates every head of `heads` in place. `cos_sin` is [`Rope::cos_sin`] of the rows' positions,
    /// uploaded with [`Rope::rotated_size`] columns; one upload serves all layers of a step.
    fn rope(&self, rope: &Rope, cos_sin: &Self::Buffer, heads: &mut Self::Buffer);

    /// Stores each row's keys and values at its position, over whatever was there. `values` is not
    /// read if the keys hold them.
    fn append_kv(
        &self,
        batch: &Batch,
        keys: &Self::Buffer,
        values: &Self::Buffer,
        kv: &mut Self::Kv,
    );

    /// Packs each page of `kv` whose last token is in the batch, and has been appended.
    fn pack_kv(&self, batch: &Batch, kv: &Self::Kv, packed: Packed<'_, &mut Self::PackedKv>);

    /// Applies [`hadamard`](crate::arithmetic::hadamard) to each row.
    fn hadamard(&self, size: usize, values: &mut Self::Buffer);

    /// Computes causal attention (GQA or MLA) of each row over its sequence's cache, up to and including its
    /// own position, which must have been appended. Pages behind the window are not read. `sinks`
    /// has one more score for each head, whose value is zero. With packed pages, each tile is read
    /// from those [from a fixed position on](crate::packed_from).
    fn attention(
        &self,
        attention: Attention,
        batch: &Batch,
        queries: &Self::Buffer,
        kv: (&Self::Kv, Option<Packed<'_, &Self::PackedKv>>),
        sinks: Option<&Self::Buffer>,
        output: &mut Self::Buffer,
    );

    /// Runs each span through a causal convolution and the gated delta rule, a token at a time.
    /// The output has a column for each element of each value head.
    fn delta_net(
        &self,
        batch: &Batch,
        inputs: &DeltaInputs<'_, Self::Buffer>,
        states: &mut Self::States,
        output: &mut Self::Buffer,
    );

    /// Copies one whole page over another.
    fn copy_page(&self, kv: &mut Self::Kv, from: u32, to: u32);

    /// Appends a page of [`KvShape::page_bytes`] in the form that every backend reads: each token in
    /// turn, with all heads' keys and then their values, as little-endian floats of the cache's type.
    fn read_page(&self, kv: &Self::Kv, page: u32, bytes: &mut Vec<u8>);

    /// Replaces a page with one that [`read_page`](Self::read_page) gave.
    fn write_page(&self, kv: &mut Self::Kv, page: u32, bytes: &[u8]);

    /// Appends a packed page to `bytes`. It has the same form on every backend.
    fn read_packed(&self, kv: &Self::PackedKv, page: u32, bytes: &mut Vec<u8>);

    /// Replaces a packed page with one that [`read_packed`](Self::read_packed) gave.
    fn write_packed(&self, kv: &mut Self::PackedKv, page: u32, bytes: &[u8]);

    /// Appends a slot of [`DeltaShape::state_len`] values: for each element of each value head a
    /// weight for each element of a key, then the inputs that the next convolution spans, and
    /// last the undoable tokens' inputs, betas and alphas.
    fn read_slot(&self, states: &Self::States, slot: u32, values: &mut Vec<f32>);

    /// Replaces a slot with one that [`read_slot`](Self::read_slot) gave.
    fn write_slot(&self, states: &mut Self::States, slot: u32, values: &[f32]);

    /// Chooses experts for each row of `logits`, which has one column an expert.
    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&Self::Buffer>,
        logits: &Self::Buffer,
        routes: &mut Self::Routes,
    );

    /// Waits for `routes`, and replaces the contents of `choices` with each row's, best first.
    fn read_routes(&self, routes: &Self::Routes, choices: &mut Vec<Route>);

    /// Runs each row through its chosen experts, and adds their weighted results in router order.
    /// All experts have the same shapes and activation.
    fn experts(
        &self,
        input: &Self::Buffer,
        routes: &Self::Routes,
        experts: &[FeedForward<Self::Weight>],
        combine: Combine,
        output: &mut Self::Buffer,
    );

    /// Does the second half of [`experts`](Self::experts), for experts that ran elsewhere. `results` has
    /// an unweighted row for each choice, in the order of [`read_routes`](Self::read_routes).
    fn combine_experts(
        &self,
        routes: &Self::Routes,
        results: &[f32],
        combine: Combine,
        output: &mut Self::Buffer,
    );
}
