// Computes RMSNorm. A workgroup takes one run (a head, or all) of one row.

struct Params {
    first_y: u32,
    columns: u32,
    run: u32,
    epsilon: f32,
}

@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage> gain: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let start = (thread.group.y + params.first_y) * params.columns + thread.group.x * params.run;
    var squares = 0.0;
    for (var at = thread.index; at < params.run; at += THREADS) {
        let value = input[start + at];
        squares = fma(value, value, squares);
    }
    let mean = reduce(thread, vec4(squares), false).x / f32(params.run);
    let factor = 1.0 / sqrt(mean + params.epsilon);
    for (var at = thread.index; at < params.run; at += THREADS) {
        output[start + at] = input[start + at] * factor * gain[at];
    }
}
