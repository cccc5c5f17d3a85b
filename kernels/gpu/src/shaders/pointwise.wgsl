// Changes each value by itself: it adds to the value, soft-caps it, or applies a gate to it.

struct Params {
    first_y: u32,
    columns: u32,
    input_columns: u32,
    // ADD, SOFT_CAP or a kind of activation.
    operation: u32,
    first: f32,
    second: f32,
}

@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.columns {
        return;
    }
    let row = id.y + params.first_y;
    let place = row * params.columns + id.x;
    if params.operation == SOFT_CAP {
        output[place] = soft_cap(params.first, vec4(output[place])).x;
        return;
    }
    let other = input[row * params.input_columns + id.x % params.input_columns];
    if params.operation == ADD {
        output[place] = fma(other, params.first, output[place]) * params.second;
    } else {
        output[place] = activate(params.operation, params.first, params.second, other, output[place]);
    }
}
