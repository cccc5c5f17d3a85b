// Computes RMSNorm over whole rows, which are also quantized for the product that follows. A
// workgroup takes one row, and a thread keeps its ROUNDS quads in registers, so that it waits for
// memory only once.

struct Params {
    first_y: u32,
    blocks: u32,
    epsilon: f32,
}

@group(0) @binding(1) var<storage> input: array<vec4f>;
@group(0) @binding(2) var<storage> gain: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y + params.first_y;
    let row_quads = 8u * params.blocks;
    var values: array<vec4f, ROUNDS>;
    var gains: array<vec4f, ROUNDS>;
    for (var round = 0u; round < ROUNDS; round++) {
        let quad = min(round * THREADS + thread.index, row_quads - 1u);
        values[round] = input[row * row_quads + quad];
        gains[round] = gain[quad];
    }
    var squares = 0.0;
    for (var round = 0u; round < ROUNDS; round++) {
        squares += select(0.0, dot(values[round], values[round]), round * THREADS + thread.index < row_quads);
    }
    let mean = reduce(thread, vec4(squares), false).x / f32(4u * row_quads);
    let factor = 1.0 / sqrt(mean + params.epsilon);
    for (var round = 0u; round < ROUNDS; round++) {
        let quad = round * THREADS + thread.index;
        let normed = values[round] * factor * gains[round];
        if quad < row_quads {
            output[row * row_quads + quad] = normed;
        }
        store_codes(thread.index, row, params.blocks, quad, normed);
    }
}
