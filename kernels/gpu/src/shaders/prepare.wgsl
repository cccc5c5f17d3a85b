// Brings rows into the blocks that products read, after any gates have acted on them.

struct Params {
    first_y: u32,
    columns: u32,
    blocks: u32,
    // 0 if there are no gates.
    activation: u32,
    limit: f32,
    alpha: f32,
}

@group(1) @binding(0) var<storage> input: array<f32>;
@group(2) @binding(0) var<storage> gates: array<f32>;
@group(4) @binding(0) var<storage, read_write> output: array<Inputs>;

fn one_value(row: u32, column: u32) -> f32 {
    if column >= params.columns {
        return 0.0;
    }
    let at = row * params.columns + column;
    if params.activation == 0u {
        return input[at];
    }
    return activate(params.activation, params.limit, params.alpha, gates[at], input[at]);
}

fn four_values(row: u32, first: u32) -> vec4f {
    var values: vec4f;
    for (var at = 0u; at < 4u; at++) {
        values[at] = one_value(row, first + at);
    }
    return values;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y + params.first_y;
    if id.x < params.blocks {
        output[row * params.blocks + id.x] = make_inputs(row, id.x);
    }
}
