//! Operations on rows of activations that need no weights.

use std::sync::Arc;

use covey_backend::arithmetic::BLOCK;
use covey_backend::{Activation, Rope, RopeStyle};

use crate::buffer::Buffer;
use crate::device::Block;
use crate::kernel::{ADD, Kernel, NONE, NORM_THREADS, SOFT_CAP, THREADS};
use crate::recorder::{Command, Cost, Dispatch, Recorder, Run, params};

/// A longer row does not fit the registers of the threads that normalise it.
const MAX_NORM_ROUNDS: usize = 8;

/// Ropes of queries and keys that have been recorded, and taken back to be part of another dispatch.
pub(crate) struct Rotation {
    pub cos_sin: Option<Arc<Block>>,
    pub queries: Arc<Block>,
    pub query_heads: usize,
    pub pairs: usize,
    pub is_adjacent: bool,
}

/// An activation's kind and its two settings, as kernels take them.
pub(crate) fn activation_words(activation: Activation) -> (u32, f32, f32) {
    match activation {
        Activation::Silu => (1, 0.0, 0.0),
        Activation::Gelu => (2, 0.0, 0.0),
        Activation::Sigmoid => (3, 0.0, 0.0),
        Activation::ClampedSwish { limit, alpha } => (4, limit, alpha),
    }
}

impl Recorder {
    /// Runs a kernel that takes `threads` threads for each row of its output.
    pub fn by_rows<const N: usize>(
        &mut self,
        kernel: Kernel,
        (inputs, output): ([&Buffer; N], &Buffer),
        threads: usize,
        params: &[u32],
    ) {
        self.dispatch(Dispatch {
            kernel,
            inputs: &inputs.map(Buffer::block),
            outputs: &[output.block()],
            params,
            workgroups: [threads.div_ceil(THREADS), output.rows, 1],
            cost: Cost::of_buffers(inputs.into_iter().chain([output])),
        });
    }

    pub fn gather(&mut self, input: &Buffer, rows: &[u32], output: &mut Buffer) {
        assert!(rows.iter().all(|&row| (row as usize) < input.rows), "the rows are the input's");
        let columns = input.columns;
        let sources = self.table(rows);
        self.reshape(output, rows.len(), columns);
        let params = params![columns, sources, columns, columns, 0_u32];
        self.by_rows(Kernel::Place, ([input], output), columns, params);
    }

    pub fn join(&mut self, heads: usize, [first, second]: [&Buffer; 2], output: &mut Buffer) {
        assert_eq!(first.rows, second.rows, "shapes differ");
        self.reshape(output, first.rows, first.columns + second.columns);
        for (input, offset) in [(first, 0), (second, first.columns / heads)] {
            let columns = input.columns;
            let stride = output.columns / heads;
            let params = params![columns, NONE, columns / heads, stride, offset];
            self.by_rows(Kernel::Place, ([input], output), columns, params);
        }
    }

    pub fn add(&mut self, input: &Buffer, scale: f32, then: f32, output: &Buffer) {
        assert_eq!(input.columns, output.columns, "shapes differ");
        self.pointwise((ADD, scale, then), input, output);
    }

    pub fn soft_cap(&mut self, cap: f32, values: &Buffer) {
        let unread = Buffer { rows: values.rows, ..Buffer::default() };
        self.pointwise((SOFT_CAP, cap, 0.0), &unread, values);
    }

    pub fn pointwise(&mut self, how: (u32, f32, f32), input: &Buffer, output: &Buffer) {
        assert_eq!(input.rows, output.rows, "shapes differ");
        let params = params![output.columns, input.columns, how.0, how.1, how.2];
        self.by_rows(Kernel::Pointwise, ([input], output), output.columns, params);
    }

    pub fn rms_norm(&mut self, input: &Buffer, gain: &Buffer, epsilon: f32, output: &mut Buffer) {
        let columns = input.columns;
        let run = gain.columns;
        assert!(columns.is_multiple_of(run), "a row is whole runs of the gain");
        self.reshape(output, input.rows, columns);
        let inputs = &[input.block(), gain.block()];
        let cost = Cost::of_buffers([input, gain, output]);
        let rounds = columns.div_ceil(4 * NORM_THREADS);
        if run < columns || !columns.is_multiple_of(BLOCK) || rounds > MAX_NORM_ROUNDS {
            return self.dispatch(Dispatch {
                kernel: Kernel::Norm,
                inputs,
                outputs: &[output.block()],
                params: params![columns, run, epsilon],
                workgroups: [columns / run, input.rows, 1],
                cost,
            });
        }
        self.with_codes(output, |recorder, codes, blocks| {
            recorder.dispatch(Dispatch {
                kernel: Kernel::NormRow { rounds },
                inputs,
                outputs: &[codes, output.block()],
                params: params![blocks, epsilon],
                workgroups: [1, input.rows, 1],
                cost,
            });
        });
    }

    pub fn rope(&mut self, rope: &Rope, cos_sin: &Buffer, values: &Buffer) {
        assert_eq!(cos_sin.rows, values.rows, "each row has its cosines and sines");
        let heads = values.columns / rope.head_size;
        let pairs = rope.frequencies.len();
        let params = params![heads, rope.head_size, pairs, rope.style == RopeStyle::Interleaved];
        self.by_rows(Kernel::Rope, ([cos_sin], values), heads * pairs, params);
    }

    /// Takes back the last two commands, if they are the same rope of some queries and then of `keys`,
    /// in a shape that `rope_append.wgsl` can do.
    pub fn take_rotation(&mut self, keys: &Buffer, head_size: usize) -> Option<Rotation> {
        let [.., Command::Run(first), Command::Run(second)] = &self.parcel.commands[..] else {
            return None;
        };
        // These are the words that `rope` gives, after `first_y`.
        let [_, query_heads, size, pairs, is_adjacent, ..] = first.params.map(|word| word as usize);
        let cos_sin = |run: &Run| run.inputs[0].as_ref().map(|block| block.id);
        let are_alike = [first.kernel, second.kernel] == [Kernel::Rope; 2]
            && first.params[2..] == second.params[2..]
            && cos_sin(first) == cos_sin(second);
        let keys = keys.block()?.id;
        let are_apart = first.outputs[0].id != keys && second.outputs[0].id == keys;
        let is_whole_quads = size == head_size && size.is_multiple_of(8) && pairs.is_multiple_of(4);
        if !(are_alike && are_apart && is_whole_quads) {
            return None;
        }
        let rotation = Rotation {
            cos_sin: first.inputs[0].clone(),
            queries: Arc::clone(&first.outputs[0]),
            query_heads,
            pairs,
            is_adjacent: is_adjacent != 0,
        };
        self.parcel.commands.truncate(self.parcel.commands.len() - 2);
        Some(rotation)
    }
}
