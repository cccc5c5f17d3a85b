// A block of 32 quantized weights, unpacked in registers. `format.rs` describes a row, and gives
// BITS, ZERO, LEVELS and SCALES.

struct Weights {
    // Signed bytes.
    low: vec4u,
    high: vec4u,
    // The step of each half, and what is added to every weight.
    factors: vec3f,
}

const ONES = vec4(0x01010101u);

fn look_up(word: u32) -> u32 {
    let codes = unpack_bytes(word);
    let is_odd = (codes & vec4(4u)) != vec4(0u);
    let early = select(LEVELS.xxxx, LEVELS.yyyy, is_odd);
    let late = select(LEVELS.zzzz, LEVELS.wwww, is_odd);
    return pack_bytes(select(early, late, codes >= vec4(8u)) >> ((codes & vec4(3u)) * 8u));
}

fn levels_of(codes: vec4u) -> vec4u {
    if LEVELS.w != 0u {
        return vec4(look_up(codes.x), look_up(codes.y), look_up(codes.z), look_up(codes.w));
    }
    // The top bit of each byte keeps a borrow from reaching the next.
    return ((codes | (ONES * 128u)) - ONES * ZERO) ^ (ONES * 128u);
}

fn load_factors(row: u32, block: u32) -> vec3f {
    let start = BITS * params.blocks;
    if SCALES == HALF_AND_OFFSET {
        return unpack2x16float(word_at(row, start + block)).xxy;
    }
    let own = word_at(row, start + block / 2u) >> (block % 2u * 16u);
    if SCALES == HALF {
        return vec3(unpack2x16float(own).xx, 0.0);
    }
    if SCALES == POWER {
        return vec3(vec2(bitcast<f32>(own << 16u)), 0.0);
    }
    let bytes = vec2f(signed_bytes(own).xy);
    let halves = unpack2x16float(word_at(row, start + params.blocks / 2u + block / 8u));
    if SCALES == TWO_FACTORS {
        return vec3(halves.x * bytes, 0.0);
    }
    return (halves * bytes).xxy;
}

fn load_weights(row: u32, block: u32) -> Weights {
    let factors = load_factors(row, block);
    if BITS == 8u {
        return Weights(chunk[row + 2u * block], chunk[row + 2u * block + 1u], factors);
    }
    let nibbles = chunk[row + block];
    var low = nibbles & (ONES * 15u);
    var high = (nibbles >> vec4(4u)) & (ONES * 15u);
    if BITS > 4u {
        let plane = vec4(word_at(row, 4u * params.blocks + block));
        low |= (plane << vec4(4u, 3u, 2u, 1u)) & (ONES * 16u);
        high |= (plane >> vec4(0u, 1u, 2u, 3u)) & (ONES * 16u);
    }
    if BITS > 5u {
        let plane = vec4(word_at(row, 5u * params.blocks + block));
        low |= (plane << vec4(5u, 4u, 3u, 2u)) & (ONES * 32u);
        high |= ((plane >> vec4(0u, 1u, 2u, 3u)) & (ONES * 16u)) << vec4(1u);
    }
    return Weights(levels_of(low), levels_of(high), factors);
}

fn dot_word(a: u32, b: u32) -> i32 {
    if HAS_PACKED_DOT {
        return dot4I8Packed(a, b);
    }
    return dot(signed_bytes(a), signed_bytes(b));
}

fn dot_half(a: vec4u, b: vec4u) -> i32 {
    return dot_word(a.x, b.x) + dot_word(a.y, b.y) + dot_word(a.z, b.z) + dot_word(a.w, b.w);
}

fn dot_block(weights: Weights, inputs: Inputs) -> f32 {
    let low = dot_half(weights.low, inputs.low);
    let high = dot_half(weights.high, inputs.high);
    if SCALES == TWO_FACTORS {
        return dot(vec2(f32(low), f32(high)), weights.factors.xy) * inputs.factors.x;
    }
    let product = f32(low + high) * (weights.factors.x * inputs.factors.x);
    if SCALES == HALF_AND_OFFSET || SCALES == FACTOR_AND_OFFSET {
        return fma(weights.factors.z, inputs.factors.y, product);
    }
    return product;
}
