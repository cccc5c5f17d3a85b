// A block of eight activations for float weights.

struct Inputs {
    low: vec4f,
    high: vec4f,
}

@group(0) @binding(2) var<storage> prepared: array<Inputs>;

fn load_inputs(row: u32, block: u32) -> Inputs {
    return prepared[row * params.blocks + block];
}
