use covey_backend::{Attention, Batch, KvShape, KvType};

use super::*;

/// Two sequences, of which the second starts as a copy of the first's first page.
#[derive(Debug)]
struct Conversation {
    shape: KvShape,
    group: usize,
}

impl Trial for Conversation {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let KvShape { heads, key_size, value_size, .. } = self.shape;
        let (mut kv, mut outputs) = (backend.new_kv(self.shape, 7).unwrap(), Vec::new());
        let pages = [[6, 0, 3, 2], [1, 5, 4, 4]];
        // The sequence, position and length of each span.
        let steps: [&[(usize, usize, usize)]; 6] = [
            &[(0, 0, 1)],
            &[(0, 1, 140)],
            &[(0, 141, 243), (1, 100, 29)],
            &[(0, 384, 1)],
            &[(1, 129, 1), (0, 385, 1)],
            &[(0, 250, 9)],
        ];
        for (seed, spans) in (0..).step_by(3).zip(steps) {
            let (mut batch, mut output) = (Batch::default(), backend.new_buffer());
            for &(sequence, position, rows) in spans {
                batch.push(position, rows, &pages[sequence]);
                if position == 100 {
                    backend.copy_page(&mut kv, 6, 1);
                }
            }
            let rows = |seed, columns| noise(seed, batch.rows() * columns);
            let mut values = rows(seed, heads * value_size);
            if batch.rows() == 9 {
                // It must not reach the rows before its own.
                *values.last_mut().unwrap() = f32::INFINITY;
            }
            let values = buffer(backend, &values, heads * value_size);
            let keys = buffer(backend, &rows(seed + 1, heads * key_size), heads * key_size);
            let columns = self.group * heads * key_size;
            let queries = buffer(backend, &rows(seed + 2, columns), columns);
            backend.append_kv(&batch, &keys, &values, &mut kv);
            let attention = Attention { heads: self.group * heads, scale: 9.0 };
            backend.attention(attention, &batch, &queries, &kv, &mut output);
            outputs.extend(read(backend, &output));
        }
        outputs
    }
}

#[test]
fn attention_is_the_same_in_any_chunks_groups_and_head_sizes() {
    for (ty, heads, key_size, value_size, group) in [
        (KvType::F16, 2, 64, 64, 3),
        (KvType::F16, 1, 5, 41, 1),
        (KvType::F32, 2, 24, 3, 2),
        (KvType::F16, 1, 8, 16, 9),
    ] {
        assert_same_bits(&Conversation {
            shape: KvShape { ty, heads, key_size, value_size },
            group,
        });
    }
}
