// A block of 32 activations for quantized weights. A row is three planes with a quad for each block, so
// that neighbouring threads read neighbouring memory.

struct Inputs {
    // The codes, as signed bytes.
    low: vec4u,
    high: vec4u,
    // The step between codes, and the step times the codes' sum.
    factors: vec2f,
    // The sum of each half's codes.
    sums: vec2i,
}

@group(0) @binding(2) var<storage> prepared: array<vec4u>;

fn load_inputs(row: u32, block: u32) -> Inputs {
    let at = 3u * row * params.blocks + block;
    let rest = prepared[at + 2u * params.blocks];
    return Inputs(prepared[at], prepared[at + params.blocks], bitcast<vec2f>(rest.xy), bitcast<vec2i>(rest.zw));
}
