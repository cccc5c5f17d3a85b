// Measures peak arithmetic: int8 dot products of four if IS_INT8, and otherwise f32. A thread does
// ROUNDS rounds of 16 operations that do not wait for each other.

struct Params {
    first_y: u32,
    seed: u32,
}

@group(0) @binding(5) var<storage, read_write> output: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    var words: array<u32, 16>;
    for (var at = 0u; at < 16u; at++) {
        words[at] = params.seed * (id.x + at);
    }
    let factor = bitcast<f32>(params.seed);
    for (var round = 0u; round < ROUNDS; round++) {
        for (var at = 0u; at < 16u; at++) {
            if IS_INT8 != 0u {
                words[at] += bitcast<u32>(dot_word(words[at], params.seed));
            } else {
                words[at] = bitcast<u32>(fma(bitcast<f32>(words[at]), factor, factor));
            }
        }
    }
    var seen = 0u;
    for (var at = 0u; at < 16u; at++) {
        seen ^= words[at];
    }
    // This hardly ever holds, but the compiler cannot know that, and so must do the work.
    if seen == NONE {
        output[0] = seen;
    }
}
