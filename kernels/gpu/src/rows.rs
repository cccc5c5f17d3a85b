//! The operations on rows of activations that need no weights.

use std::sync::Arc;

use covey_backend::arithmetic::BLOCK;
use covey_backend::{Rope, RopeStyle};

use crate::buffer::Buffer;
use crate::command::{Command, Cost, Dispatch, Launch, params};
use crate::device::Allocation;
use crate::kernel::{ADD, Kernel, NONE, NORM_THREADS, Pointwise, SOFT_CAP, THREADS};
use crate::recorder::Recorder;

/// A row that needs more rounds than this does not fit in the registers of the threads that
/// normalise it.
const MAX_NORM_ROUNDS: usize = 8;

/// The RoPE launches of queries and keys, which were recorded and then taken back to be fused into
/// the KV append.
pub(crate) struct FusedRope {
    pub cos_sin: Option<Arc<Allocation>>,
    pub queries: Arc<Allocation>,
    pub query_heads: usize,
    pub pairs: usize,
    pub is_interleaved: bool,
}

impl Recorder {
    /// Runs a kernel that takes `threads` threads for each row of its output.
    pub fn by_rows<const N: usize>(
        &mut self,
        kernel: Kernel,
        inputs: [&Buffer; N],
        output: &Buffer,
        threads: usize,
        params: &[u32],
    ) {
        self.dispatch(Dispatch {
            kernel,
            inputs: &inputs.map(Buffer::memory),
            outputs: &[output.memory()],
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
        self.by_rows(Kernel::Gather, [input], output, columns, params);
    }

    pub fn concat_heads(
        &mut self,
        heads: usize,
        [first, second]: [&Buffer; 2],
        output: &mut Buffer,
    ) {
        assert_eq!(first.rows, second.rows, "shapes differ");
        self.reshape(output, first.rows, first.columns + second.columns);
        for (input, offset) in [(first, 0), (second, first.columns / heads)] {
            let columns = input.columns;
            let stride = output.columns / heads;
            let params = params![columns, NONE, columns / heads, stride, offset];
            self.by_rows(Kernel::Gather, [input], output, columns, params);
        }
    }

    pub fn add(&mut self, input: &Buffer, scale: f32, then: f32, output: &Buffer) {
        assert_eq!(input.columns, output.columns, "shapes differ");
        self.pointwise(Pointwise { operation: ADD, first: scale, second: then }, input, output);
    }

    pub fn soft_cap(&mut self, cap: f32, values: &Buffer) {
        let unread = Buffer { rows: values.rows, ..Buffer::default() };
        self.pointwise(Pointwise { operation: SOFT_CAP, first: cap, second: 0.0 }, &unread, values);
    }

    pub fn pointwise(&mut self, op: Pointwise, input: &Buffer, output: &Buffer) {
        assert_eq!(input.rows, output.rows, "shapes differ");
        let params = params![output.columns, input.columns, op.operation, op.first, op.second];
        self.by_rows(Kernel::Pointwise, [input], output, output.columns, params);
    }

    pub fn rms_norm(&mut self, input: &Buffer, gain: &Buffer, epsilon: f32, output: &mut Buffer) {
        let columns = input.columns;
        let run = gain.columns;
        assert!(columns.is_multiple_of(run), "a row is whole runs of the gain");
        self.reshape(output, input.rows, columns);
        let inputs = &[input.memory(), gain.memory()];
        let cost = Cost::of_buffers([input, gain, output]);
        let rounds = columns.div_ceil(4 * NORM_THREADS);
        if run < columns || !columns.is_multiple_of(BLOCK) || rounds > MAX_NORM_ROUNDS {
            return self.dispatch(Dispatch {
                kernel: Kernel::Norm,
                inputs,
                outputs: &[output.memory()],
                params: params![columns, run, epsilon],
                workgroups: [columns / run, input.rows, 1],
                cost,
            });
        }
        self.with_codes(output, |recorder, codes, blocks| {
            recorder.dispatch(Dispatch {
                kernel: Kernel::NormRow { rounds },
                inputs,
                outputs: &[codes, output.memory()],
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
        self.by_rows(Kernel::Rope, [cos_sin], values, heads * pairs, params);
    }

    /// Takes back the last two commands, if they apply the same RoPE to some queries and then to
    /// `keys`, in a shape that `rope_append.wgsl` can handle.
    pub fn take_ropes(&mut self, keys: &Buffer, head_size: usize) -> Option<FusedRope> {
        let [.., Command::Launch(first), Command::Launch(second)] = &self.batch.commands[..] else {
            return None;
        };
        // These are the words that `rope` gives, after `first_y`.
        let [_, query_heads, size, pairs, is_interleaved, ..] =
            first.params.map(|word| word as usize);
        let cos_sin = |run: &Launch| run.inputs[0].as_ref().map(|memory| memory.id);
        let are_alike = [first.kernel, second.kernel] == [Kernel::Rope; 2]
            && first.params[2..] == second.params[2..]
            && cos_sin(first) == cos_sin(second);
        let keys = keys.memory()?.id;
        let are_apart = first.outputs[0].id != keys && second.outputs[0].id == keys;
        let is_whole_quads = size == head_size && size.is_multiple_of(8) && pairs.is_multiple_of(4);
        if !(are_alike && are_apart && is_whole_quads) {
            return None;
        }
        let fused = FusedRope {
            cos_sin: first.inputs[0].clone(),
            queries: Arc::clone(&first.outputs[0]),
            query_heads,
            pairs,
            is_interleaved: is_interleaved != 0,
        };
        self.batch.commands.truncate(self.batch.commands.len() - 2);
        Some(fused)
    }
}
