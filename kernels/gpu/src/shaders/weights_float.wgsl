// A block of eight float weights. FLOAT says which of the three types they have.

struct Weights {
    low: vec4f,
    high: vec4f,
}

fn widen(words: vec2u) -> vec4f {
    if FLOAT == BF16 {
        return bitcast<vec4f>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    }
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn load_weights(row: u32, block: u32) -> Weights {
    if FLOAT == F32 {
        let at = row + 2u * block;
        return Weights(bitcast<vec4f>(chunk[at]), bitcast<vec4f>(chunk[at + 1u]));
    }
    let words = chunk[row + block];
    return Weights(widen(words.xy), widen(words.zw));
}

fn dot_block(weights: Weights, inputs: Inputs) -> f32 {
    return dot(weights.low, inputs.low) + dot(weights.high, inputs.high);
}
