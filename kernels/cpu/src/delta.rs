//! A delta-net layer's slots, and its work shared among threads: the convolution by rows, and the
//! recurrence by heads.

use covey_backend::{BackendError, Batch, DeltaInputs, DeltaShape, Span};
use memmap2::MmapMut;

use crate::kernels::DeltaHead;
use crate::matrix::Matrix;
use crate::memory::reserve;
use crate::pool::{Bands, Grid};
use crate::products::Crew;

/// One layer's slots. Each has the heads' panels, and then the inputs of the tokens that the next
/// convolution spans.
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
            let (head, element) = (index / value_size, index % value_size);
            let panel = head * head_len + element / lanes * lanes * key_size;
            (panel + element % lanes..).step_by(lanes).take(key_size)
        });
        let history = (value_heads * head_len..).take((taps - 1) * shape.channels());
        let start = slot as usize * shape.slot_bytes() as usize / size_of::<f32>();
        memories.chain(history).map(move |place| start + place)
    }

    /// The panels and the history that the span starts from, in the slot that it writes.
    fn begin(&mut self, span: &Span<'_>) -> (&mut [f32], &mut [f32]) {
        let len = self.shape.slot_bytes() as usize;
        let (from, to) = (span.slots.from as usize * len, span.slots.to as usize * len);
        if span.position == 0 {
            self.bytes[to..to + len].fill(0);
        } else if from != to {
            self.bytes.copy_within(from..from + len, to);
        }
        let slot = bytemuck::cast_slice_mut(&mut self.bytes[to..to + len]);
        let (panels, rest) = slot.split_at_mut(self.shape.value_heads * self.head_len);
        (panels, &mut rest[..(self.shape.taps - 1) * self.shape.channels()])
    }

    pub(crate) fn run(
        &mut self,
        mut crew: Crew<'_>,
        Buffers { convolved, rows: bands, heads }: &mut Buffers,
        batch: &Batch,
        inputs: &DeltaInputs<'_, Matrix>,
        output: &mut Matrix,
    ) {
        let (shape, head_len, kernels) = (self.shape, self.head_len, crew.kernels);
        let (channels, kept) = (shape.channels(), shape.taps - 1);
        let width = shape.value_heads * shape.value_size;
        assert_eq!((inputs.mixed.rows, inputs.mixed.columns), (batch.rows(), channels));
        convolved.reset(batch.rows(), channels);
        output.reset(batch.rows(), width);
        for span in batch.spans() {
            let ((panels, history), rows) = (self.begin(&span), span.rows);
            let own = rows.start * channels..rows.end * channels;
            let mixed = &inputs.mixed.values[own.clone()];
            crew.each_row(bands, &mut convolved.values[own], channels, |row, output, _| {
                let spanned = &mut history.chunks(channels).chain(mixed.chunks(channels)).skip(row);
                kernels.convolve(shape, &inputs.convolution.values, spanned, output);
            });
            let fresh = rows.len().min(kept) * channels;
            history.copy_within(fresh.., 0);
            history[kept * channels - fresh..].copy_from_slice(&mixed[mixed.len() - fresh..]);

            let states = Grid::new(panels, head_len, heads.even(shape.value_heads, 1), head_len);
            let outputs = &mut output.values[rows.start * width..rows.end * width];
            let outputs =
                Grid::new(outputs, width, bands.even(rows.len(), rows.len()), shape.value_size);
            crew.pool.run(outputs.items(), &|item, _| {
                let [mut state, mut output] = states.tiles(&outputs, item);
                let (head, rows) = (state.band(), rows.clone());
                let work = DeltaHead { shape, inputs, convolved, rows, head };
                kernels.delta_rule(&work, state.row(head), &mut output);
            });
        }
    }
}
