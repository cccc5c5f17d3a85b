// A block of 32 quantized weights, unpacked in registers. `format.rs` describes a row, and gives
// BITS, ZERO, LEVELS and SCALES.

// The block as it lies in memory.
struct Fetched {
    codes: vec4u,
    // The second half of 8-bit codes, or else a word for each bit beyond four.
    more: vec4u,
    // The block's own scales, in the low bits, and the two halves that its factors multiply.
    scales: vec2u,
}

struct Weights {
    // The codes, as signed bytes that are each ZERO above their level.
    low: vec4u,
    high: vec4u,
    // The step of each half, and what is added to every weight.
    factors: vec3f,
}

const ONES = vec4(0x01010101u);
const HAS_LEVELS = LEVELS.w != 0u;

// The two levels that a byte of codes stands for.
var<workgroup> level_pairs: array<u32, select(1u, 256u, HAS_LEVELS)>;

fn level_of(code: u32) -> u32 {
    let words = select(LEVELS.xy, LEVELS.zw, code >= 8u);
    return (select(words.x, words.y, (code & 4u) != 0u) >> (code % 4u * 8u)) & 255u;
}

// Fills the table of levels. Every thread of the workgroup must call this before it unpacks any
// weights.
fn fill_levels(index: u32) {
    if HAS_LEVELS {
        for (var byte = index; byte < 256u; byte += THREADS) {
            level_pairs[byte] = level_of(byte % 16u) | (level_of(byte / 16u) << 8u);
        }
        workgroupBarrier();
    }
}

// Returns the eight levels that a word of codes stands for.
fn look_up(word: u32) -> vec2u {
    let bytes = unpack_bytes(word);
    let firsts = vec2(level_pairs[bytes.x], level_pairs[bytes.z]);
    return firsts | (vec2(level_pairs[bytes.y], level_pairs[bytes.w]) << vec2(16u));
}

fn fetch_weights(row: u32, block: u32) -> Fetched {
    var more = vec4(0u);
    if BITS == 8u {
        more = chunk[row + params.blocks + block];
    } else if BITS > 4u {
        more.x = word_at(row, 4u * params.blocks + block);
    }
    if BITS == 6u {
        more.y = word_at(row, 5u * params.blocks + block);
    }
    let start = BITS * params.blocks;
    var scales = vec2(0u);
    if SCALES == HALF_AND_OFFSET {
        scales.x = word_at(row, start + block);
    } else {
        scales.x = word_at(row, start + block / 2u) >> (block % 2u * 16u);
    }
    if SCALES == FACTOR_AND_OFFSET || SCALES == TWO_FACTORS {
        scales.y = word_at(row, start + params.blocks / 2u + block / 8u);
    }
    return Fetched(chunk[row + block], more, scales);
}

fn unpack_factors(scales: vec2u) -> vec3f {
    if SCALES == HALF_AND_OFFSET {
        return unpack2x16float(scales.x).xxy;
    }
    if SCALES == HALF {
        return vec3(unpack2x16float(scales.x).xx, 0.0);
    }
    if SCALES == POWER {
        return vec3(vec2(bitcast<f32>(scales.x << 16u)), 0.0);
    }
    let bytes = vec2f(signed_bytes(scales.x).xy);
    let halves = unpack2x16float(scales.y);
    if SCALES == TWO_FACTORS {
        return vec3(halves.x * bytes, 0.0);
    }
    return (halves * bytes).xxy;
}

fn unpack_weights(fetched: Fetched) -> Weights {
    let factors = unpack_factors(fetched.scales);
    let codes = fetched.codes;
    if BITS == 8u {
        return Weights(codes, fetched.more, factors);
    }
    if HAS_LEVELS {
        return Weights(vec4(look_up(codes.x), look_up(codes.y)), vec4(look_up(codes.z), look_up(codes.w)), factors);
    }
    var low = codes & (ONES * 15u);
    var high = (codes >> vec4(4u)) & (ONES * 15u);
    if BITS > 4u {
        let plane = vec4(fetched.more.x);
        low |= (plane << vec4(4u, 3u, 2u, 1u)) & (ONES * 16u);
        high |= (plane >> vec4(0u, 1u, 2u, 3u)) & (ONES * 16u);
    }
    if BITS > 5u {
        let plane = vec4(fetched.more.y);
        low |= (plane << vec4(5u, 4u, 3u, 2u)) & (ONES * 32u);
        high |= vec4(plane.x << 1u, plane.yzw >> vec3(0u, 1u, 2u)) & (ONES * 32u);
    }
    return Weights(low, high, factors);
}

fn add_products(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot_word(a.x, b.x) + dot_word(a.y, b.y) + dot_word(a.z, b.z) + dot_word(a.w, b.w);
}

fn accumulate(sum: f32, weights: Weights, inputs: Inputs) -> f32 {
    let starts = -i32(ZERO) * inputs.sums;
    if SCALES == TWO_FACTORS {
        let low = add_products(starts.x, weights.low, inputs.low);
        let high = add_products(starts.y, weights.high, inputs.high);
        return fma(dot(vec2(f32(low), f32(high)), weights.factors.xy), inputs.factors.x, sum);
    }
    let low = add_products(starts.x + starts.y, weights.low, inputs.low);
    let both = add_products(low, weights.high, inputs.high);
    let total = fma(f32(both), weights.factors.x * inputs.factors.x, sum);
    if SCALES == HALF_AND_OFFSET || SCALES == FACTOR_AND_OFFSET {
        return fma(weights.factors.z, inputs.factors.y, total);
    }
    return total;
}
