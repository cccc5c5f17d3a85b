// Pads rows to whole blocks of eight, after any gates have acted on them. A thread takes one value.

@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage> gates: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

fn value_at(row: u32, column: u32) -> f32 {
    if column >= params.columns {
        return 0.0;
    }
    let at = row * params.columns + column;
    if params.activation == 0u {
        return input[at];
    }
    return gated(gates[at], input[at]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y + params.first_y;
    if id.x < 8u * params.blocks {
        output[8u * row * params.blocks + id.x] = value_at(row, id.x);
    }
}
