// Quantizes rows, after any gates have acted on them. A thread takes four values.

@group(0) @binding(1) var<storage> input: array<vec4f>;
@group(0) @binding(2) var<storage> gates: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y + params.first_y;
    let row_quads = params.columns / 4u;
    let quad = thread.group.x * THREADS + thread.index;
    let at = row * row_quads + min(quad, row_quads - 1u);
    var values = input[at];
    if params.activation != 0u {
        let own = gates[at];
        values = vec4(gated(own.x, values.x), gated(own.y, values.y), gated(own.z, values.z), gated(own.w, values.w));
    }
    store_codes(thread.index, row, params.blocks, quad, values);
}
