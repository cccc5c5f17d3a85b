//! A delta-net layer's slots, and its work shared among threads: the convolution by rows, and the
//! recurrence by heads.

use std::ops::Range;

use covey_backend::{BackendError, Batch, DeltaInputs, DeltaShape, MAX_UNDOABLE, Span};
use memmap2::MmapMut;

use crate::kernels::DeltaHead;
use crate::matrix::{Aligned, Matrix};
use crate::memory::reserve;
use crate::pool::{Bands, Grid};
use crate::products::Workers;

/// One layer's slots. Each has the heads' panels, the inputs of the tokens that the next
/// convolution spans, and then the log of the undoable tokens.
#[derive(Debug)]
pub struct States {
    shape: DeltaShape,
    /// The values of one head's panels.
    head_len: usize,
    lanes: usize,
    bytes: MmapMut,
}

#[derive(Default)]
pub struct Buffers {
    passes: Passes,
    /// A span's replayed tokens and then its own: their inputs, betas and alphas, and their outputs.
    staged: [Matrix; 3],
    outputs: Matrix,
    /// The state with the undoable tokens taken in.
    ahead: Aligned<f32>,
}

#[derive(Default)]
struct Passes {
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
        let held: &[f32] = bytemuck::cast_slice(&self.bytes);
        values.extend(self.places(slot).map(|place| held[place]));
    }

    pub(crate) fn write(&mut self, slot: u32, values: &[f32]) {
        let places = self.places(slot);
        let held: &mut [f32] = bytemuck::cast_slice_mut(&mut self.bytes);
        places.zip(values).for_each(|(place, &value)| held[place] = value);
    }

    /// Where each value of a slot is, in the order of [`covey_backend::Backend::read_slot`].
    fn places(&self, slot: u32) -> impl Iterator<Item = usize> + use<> {
        let Self { shape, head_len, lanes, .. } = *self;
        let DeltaShape { value_heads, key_size, value_size, taps, .. } = shape;
        let memories = (0..value_heads * value_size).flat_map(move |index| {
            let head = index / value_size;
            let element = index % value_size;
            let panel = head * head_len + element / lanes * lanes * key_size;
            (panel + element % lanes..).step_by(lanes).take(key_size)
        });
        let rest = (taps - 1) * shape.channels() + MAX_UNDOABLE * shape.logged_len();
        let history = (value_heads * head_len..).take(rest);
        let start = slot as usize * shape.slot_bytes() as usize / size_of::<f32>();
        memories.chain(history).map(move |place| start + place)
    }

    /// The state that the span starts from and its log, in the slot that it writes.
    fn begin(&mut self, span: &Span<'_>) -> (&mut [f32], &mut [f32]) {
        let (shape, held) = (self.shape, bytemuck::cast_slice_mut::<_, f32>(&mut self.bytes));
        let len = shape.value_heads * self.head_len + (shape.taps - 1) * shape.channels();
        let each = shape.slot_bytes() as usize / size_of::<f32>();
        let from = span.slots.from as usize * each;
        let to = span.slots.to as usize * each;
        if span.position == 0 {
            held[to..to + len].fill(0.0);
        } else if from != to {
            let logged = span.slots.replayed as usize * shape.logged_len();
            held.copy_within(from..from + len + logged, to);
        }
        held[to..to + each].split_at_mut(len)
    }

    pub(crate) fn run(
        &mut self,
        mut workers: Workers<'_>,
        Buffers { passes, staged, outputs, ahead }: &mut Buffers,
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
                passes.advance(&mut workers, shape, state, inputs, span.rows, output);
                continue;
            }
            let all = replayed + span.rows.len();
            let mut first = 0;
            for (staged, own) in staged.iter_mut().zip([inputs.qkv, inputs.betas, inputs.alphas]) {
                let columns = own.columns;
                let part = first..first + own.columns;
                let logged =
                    log.chunks(shape.logged_len()).take(replayed).map(|it| &it[part.clone()]);
                let rows = logged.chain(span.rows.clone().map(|row| own.row(row)));
                let values = staged.reset(all, columns);
                values.chunks_mut(columns).zip(rows).for_each(|(to, row)| to.copy_from_slice(row));
                let kept = values.chunks(columns).skip(all - undoable);
                for (entry, row) in log.chunks_mut(shape.logged_len()).zip(kept) {
                    entry[part.clone()].copy_from_slice(row);
                }
                first += columns;
            }
            let [qkv, betas, alphas] = &*staged;
            let settled = all - undoable;
            let inputs = DeltaInputs { qkv, betas, alphas, ..*inputs };
            let (early, late) = outputs.reset(all, width).split_at_mut(settled * width);
            passes.advance(&mut workers, shape, state, &inputs, 0..settled, early);
            if undoable > 0 {
                ahead.reset(state.len()).copy_from_slice(state);
                passes.advance(&mut workers, shape, ahead, &inputs, settled..all, late);
            }
            output.copy_from_slice(&outputs.values[replayed * width..]);
        }
    }
}

impl Passes {
    /// Takes these rows into a state.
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
        let own = rows.start * channels..rows.end * channels;
        let qkv = &inputs.qkv.values[own.clone()];
        let results = &mut convolved.reset(inputs.qkv.rows, channels)[own];
        workers.each_row(bands, results, channels, |row, output, _| {
            let spanned = &mut history.chunks(channels).chain(qkv.chunks(channels)).skip(row);
            kernels.convolve(shape, &inputs.convolution.values, spanned, output);
        });
        let fresh = rows.len().min(kept) * channels;
        history.copy_within(fresh.., 0);
        history[kept * channels - fresh..].copy_from_slice(&qkv[qkv.len() - fresh..]);

        let head_len = panels.len() / shape.value_heads;
        let width = outputs.len() / rows.len();
        let states = Grid::new(panels, head_len, heads.even(shape.value_heads, 1), head_len);
        let outputs =
            Grid::new(outputs, width, bands.even(rows.len(), rows.len()), shape.value_size);
        workers.pool.run(outputs.items(), &|item, _| {
            let [mut state, mut output] = states.tiles(&outputs, item);
            let head = state.band();
            let rows = rows.clone();
            let work = DeltaHead { shape, inputs, convolved, rows, head };
            kernels.delta_rule(&work, state.row(head), &mut output);
        });
    }
}
