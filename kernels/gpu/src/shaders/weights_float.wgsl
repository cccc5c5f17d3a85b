// A block of eight float weights. FLOAT says which of the three types they have.

// The block as it lies in memory. Only F32 has a second quad.
struct Fetched {
    first: vec4u,
    second: vec4u,
}

struct Weights {
    low: vec4f,
    high: vec4f,
}

// Floats have no table of levels.
fn fill_levels(index: u32) {}

fn fetch_weights(row: u32, block: u32) -> Fetched {
    if FLOAT == F32 {
        return Fetched(chunk[row + 2u * block], chunk[row + 2u * block + 1u]);
    }
    return Fetched(chunk[row + block], vec4(0u));
}

fn widen(words: vec2u) -> vec4f {
    if FLOAT == BF16 {
        return bitcast<vec4f>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    }
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn unpack_weights(fetched: Fetched) -> Weights {
    if FLOAT == F32 {
        return Weights(bitcast<vec4f>(fetched.first), bitcast<vec4f>(fetched.second));
    }
    return Weights(widen(fetched.first.xy), widen(fetched.first.zw));
}

fn add_products(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn accumulate(sum: f32, weights: Weights, inputs: Inputs) -> f32 {
    return add_products(add_products(sum, weights.low, inputs.low), weights.high, inputs.high);
}
