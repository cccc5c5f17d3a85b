// Measures memory bandwidth. Each y reads a stretch of THREADS * ROUNDS quads.

struct Params {
    first_y: u32,
}

@group(0) @binding(1) var<storage> input: array<vec4u>;
@group(0) @binding(5) var<storage, read_write> output: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let start = (id.y + params.first_y) * THREADS * ROUNDS + id.x;
    var seen = vec4(0u);
    for (var at = 0u; at < ROUNDS; at++) {
        seen |= input[start + at * THREADS];
    }
    // This never holds, but the compiler cannot know that, and so must do the reads.
    if all(seen == vec4(NONE)) {
        output[0] = seen;
    }
}
