// Merges the parts of each query's softmax, and its sink. The result is also quantized for the
// product that follows. A thread takes four channels.

struct Params {
    first_y: u32,
    rows: u32,
    heads: u32,
    head_quads: u32,
    parts: u32,
    has_sinks: u32,
    // The number of int8 blocks in a row, or 0 if a row is not whole blocks.
    blocks: u32,
}

@group(0) @binding(1) var<storage> partials: array<vec4f>;
@group(0) @binding(2) var<storage> sinks: array<f32>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;

// The number of parts whose loads are in flight together.
const AHEAD = 8u;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y + params.first_y;
    let row_quads = params.heads * params.head_quads;
    let quad = thread.group.x * THREADS + thread.index;
    let head = min(quad, row_quads - 1u) / params.head_quads;
    let part_quads = params.rows * params.heads * (params.head_quads + 1u);
    let start = (row * params.heads + head) * (params.head_quads + 1u);
    var highest = LOWEST;
    var sum = 0.0;
    if params.has_sinks != 0u {
        highest = sinks[head];
        sum = 1.0;
    }
    var total = vec4(0.0);
    for (var first = 0u; first < params.parts; first += AHEAD) {
        var softmaxes: array<vec2f, AHEAD>;
        var values: array<vec4f, AHEAD>;
        for (var at = 0u; at < AHEAD; at++) {
            let part = start + min(first + at, params.parts - 1u) * part_quads;
            softmaxes[at] = partials[part + params.head_quads].xy;
            values[at] = partials[part + quad % params.head_quads];
        }
        var higher = highest;
        for (var at = 0u; at < AHEAD; at++) {
            higher = max(higher, softmaxes[at].x);
        }
        let shrink = exp(max(highest - higher, -100.0));
        total *= shrink;
        sum *= shrink;
        highest = higher;
        for (var at = 0u; at < AHEAD; at++) {
            let factor = select(0.0, exp(max(softmaxes[at].x - highest, -100.0)), first + at < params.parts);
            total += values[at] * factor;
            sum += softmaxes[at].y * factor;
        }
    }
    total /= sum;
    if quad < row_quads {
        output[row * row_quads + quad] = total;
    }
    store_codes(thread.index, row, params.blocks, quad, total);
}
