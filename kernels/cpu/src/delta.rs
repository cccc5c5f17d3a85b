//! A Gated DeltaNet layer's recurrent states, and its work on the thread pool. The convolution is
//! split by rows, and the recurrence by heads.

use std::ops::Range;

use covey_backend::{BackendError, Batch, DeltaInputs, DeltaShape, MAX_UNDOABLE, Span};
use memmap2::MmapMut;

use crate::kernels::DeltaHead;
use crate::matrix::{Aligned, Matrix};
use crate::memory::reserve;
use crate::pool::{Bands, Grid};
use crate::workers::Workers;

/// One layer's pool of recurrent states. A slot holds the heads' matrices as panels, then the
/// inputs that the next convolution spans, and then the undo log.
#[derive(Debug)]
pub struct States {
    shape: DeltaShape,
    /// The number of values in one head's panels.
    head_len: usize,
    lanes: usize,
    bytes: MmapMut,
}

/// The scratch space that the recurrence reuses from call to call.
#[derive(Default)]
pub struct Buffers {
    scratch: Scratch,
    /// The inputs, betas and alphas of a span's replayed tokens, followed by those of its new
    /// tokens.
    staged: [Matrix; 3],
    /// The outputs of the staged tokens.
    outputs: Matrix,
    /// A copy of the state that is advanced through the undoable tokens, and then thrown away.
    ahead: Aligned<f32>,
}

#[derive(Default)]
struct Scratch {
    convolved: Matrix,
    rows: Bands,
    heads: Bands,
}

impl States {
    pub(crate) fn new(shape: DeltaShape, slots: usize, lanes: usize) -> Result<Self, BackendError> {
        let head_len = shape.key_size * shape.value_size.next_multiple_of(lanes);
        Ok(Self {
            shape,
            head_len,
            lanes,
            bytes: reserve(shape.slot_bytes().saturating_mul(slots as u64))?,
        })
    }

    pub(crate) fn read(&self, slot: u32, values: &mut Vec<f32>) {
        let pool: &[f32] = bytemuck::cast_slice(&self.bytes);
        values.extend(self.indices(slot).map(|index| pool[index]));
    }

    pub(crate) fn write(&mut self, slot: u32, values: &[f32]) {
        let indices = self.indices(slot);
        let pool: &mut [f32] = bytemuck::cast_slice_mut(&mut self.bytes);
        for (index, &value) in indices.zip(values) {
            pool[index] = value;
        }
    }

    /// Returns the index in the pool of each value of a slot, in the portable order in which slots
    /// are read and written.
    fn indices(&self, slot: u32) -> impl Iterator<Item = usize> + use<> {
        let Self { shape, head_len, lanes, .. } = *self;
        let DeltaShape { value_heads, key_size, value_size, taps, .. } = shape;
        let matrices = (0..value_heads * value_size).flat_map(move |index| {
            let head = index / value_size;
            let element = index % value_size;
            let panel = head * head_len + element / lanes * lanes * key_size;
            (panel + element % lanes..).step_by(lanes).take(key_size)
        });
        let rest = (taps - 1) * shape.channels() + MAX_UNDOABLE * shape.logged_len();
        let history = (value_heads * head_len..).take(rest);
        let start = slot as usize * shape.slot_bytes() as usize / size_of::<f32>();
        matrices.chain(history).map(move |index| start + index)
    }

    /// Copies the span's starting state into the slot that the span writes, and returns that slot's
    /// state and its undo log.
    fn begin(&mut self, span: &Span<'_>) -> (&mut [f32], &mut [f32]) {
        let shape = self.shape;
        let pool: &mut [f32] = bytemuck::cast_slice_mut(&mut self.bytes);
        let len = shape.value_heads * self.head_len + (shape.taps - 1) * shape.channels();
        let slot_len = shape.slot_bytes() as usize / size_of::<f32>();
        let from = span.slots.from as usize * slot_len;
        let to = span.slots.to as usize * slot_len;
        if span.position == 0 {
            pool[to..to + len].fill(0.0);
        } else if from != to {
            let logged = span.slots.replayed as usize * shape.logged_len();
            pool.copy_within(from..from + len + logged, to);
        }
        pool[to..to + slot_len].split_at_mut(len)
    }

    pub(crate) fn run(
        &mut self,
        mut workers: Workers<'_>,
        Buffers { scratch, staged, outputs, ahead }: &mut Buffers,
        batch: &Batch,
        inputs: &DeltaInputs<'_, Matrix>,
        output: &mut Matrix,
    ) {
        let shape = self.shape;
        let width = self.shape.value_heads * self.shape.value_size;
        assert_eq!((inputs.qkv.rows, inputs.qkv.columns), (batch.rows(), shape.channels()));
        output.reset(batch.rows(), width);
        for span in batch.spans() {
            let (state, log) = self.begin(&span);
            let output = &mut output.values[span.rows.start * width..span.rows.end * width];
            let replayed = span.slots.replayed as usize;
            let undoable = span.slots.undoable as usize;
            if replayed + undoable == 0 {
                scratch.advance(&mut workers, shape, state, inputs, span.rows, output);
                continue;
            }
            // Tokens that may be undone stay out of the stored state. They go to the log, from
            // which the next span replays those that were accepted.
            let total = replayed + span.rows.len();
            let mut first = 0;
            for (staged, input) in staged.iter_mut().zip([inputs.qkv, inputs.betas, inputs.alphas])
            {
                let columns = input.columns;
                let part = first..first + input.columns;
                let logged =
                    log.chunks(shape.logged_len()).take(replayed).map(|entry| &entry[part.clone()]);
                let rows = logged.chain(span.rows.clone().map(|row| input.row(row)));
                let values = staged.reset(total, columns);
                for (to, row) in values.chunks_mut(columns).zip(rows) {
                    to.copy_from_slice(row);
                }
                let kept = values.chunks(columns).skip(total - undoable);
                for (entry, row) in log.chunks_mut(shape.logged_len()).zip(kept) {
                    entry[part.clone()].copy_from_slice(row);
                }
                first += columns;
            }
            let [qkv, betas, alphas] = &*staged;
            let committed = total - undoable;
            let inputs = DeltaInputs { qkv, betas, alphas, ..*inputs };
            let (committed_outputs, undoable_outputs) =
                outputs.reset(total, width).split_at_mut(committed * width);
            scratch.advance(&mut workers, shape, state, &inputs, 0..committed, committed_outputs);
            if undoable > 0 {
                ahead.reset(state.len()).copy_from_slice(state);
                scratch.advance(
                    &mut workers,
                    shape,
                    ahead,
                    &inputs,
                    committed..total,
                    undoable_outputs,
                );
            }
            output.copy_from_slice(&outputs.values[replayed * width..]);
        }
    }
}

impl Scratch {
    /// Advances a state through these rows of the inputs.
    fn advance(
        &mut self,
        workers: &mut Workers<'_>,
        shape: DeltaShape,
        state: &mut [f32],
        inputs: &DeltaInputs<'_, Matrix>,
        rows: Range<usize>,
        outputs: &mut [f32],
    ) {
        if rows.is_empty() {
            return;
        }
        let Self { convolved, rows: bands, heads } = self;
        let kernels = workers.kernels;
        let channels = shape.channels();
        let kept = shape.taps - 1;
        let (panels, history) = state.split_at_mut(state.len() - kept * channels);
        let range = rows.start * channels..rows.end * channels;
        let qkv = &inputs.qkv.values[range.clone()];
        let results = &mut convolved.reset(inputs.qkv.rows, channels)[range];
        workers.each_row(bands, results, channels, |row, output, _| {
            let spanned = &mut history.chunks(channels).chain(qkv.chunks(channels)).skip(row);
            kernels.causal_conv(shape, &inputs.convolution.values, spanned, output);
        });
        let fresh = rows.len().min(kept) * channels;
        history.copy_within(fresh.., 0);
        history[kept * channels - fresh..].copy_from_slice(&qkv[qkv.len() - fresh..]);

        let head_len = panels.len() / shape.value_heads;
        let width = outputs.len() / rows.len();
        let states = Grid::new(panels, head_len, heads.even(shape.value_heads, 1), head_len);
        let outputs =
            Grid::new(outputs, width, bands.even(rows.len(), rows.len()), shape.value_size);
        workers.pool.run(outputs.items(), &|item, scratch| {
            let [mut state, mut output] = states.tiles(&outputs, item);
            let head = state.band();
            let rows = rows.clone();
            let work = DeltaHead { shape, inputs, convolved, rows, head };
            kernels.delta_rule(&work, state.row(head), &mut output, &mut scratch.values);
        });
    }
}
