// The prelude of every kernel. Binding 0 holds the tables, bindings 1 to 4 are read, and 5 to 7 are
// written. A kernel's `Params` begin with `first_y`, which it adds to its y, because a long
// dispatch is cut along y.

@group(0) @binding(0) var<storage> tables: array<u32>;
var<immediate> params: Params;

const NONE = 0xffffffffu;
const PAGE_TOKENS = 128u;
const LOWEST = -3e38;

// The clamp keeps sums with the result, and quotients by it, within what WGSL defines.
fn bounded_exp(x: f32) -> f32 {
    return exp(clamp(x, -80.0, 80.0));
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + bounded_exp(-x));
}

fn soft_cap(cap: f32, x: vec4f) -> vec4f {
    return cap - 2.0 * cap / (exp(clamp(x * (2.0 / cap), vec4(-80.0), vec4(80.0))) + 1.0);
}

// Applies a gated activation. The kinds are numbered by `Pointwise` in `kernel.rs`.
fn activate(kind: u32, limit: f32, alpha: f32, gate: f32, value: f32) -> f32 {
    switch kind {
        case 1u: { return gate * sigmoid(gate) * value; }
        case 2u: { return gate * sigmoid(1.5957692 * gate * fma(gate * gate, 0.044715, 1.0)) * value; }
        case 3u: { return sigmoid(gate) * value; }
        default: {
            let low = min(gate, limit);
            return low * sigmoid(alpha * low) * (clamp(value, -limit, limit) + 1.0);
        }
    }
}

// Returns the bits of the nearest f16, with ties to even. `pack2x16float` may round another way.
fn half_bits(value: f32) -> u32 {
    let sign = (bitcast<u32>(value) >> 16u) & 0x8000u;
    let bits = bitcast<u32>(value) & 0x7fffffffu;
    if bits > 0x7f800000u {
        return 0x7e00u;
    }
    if bits < 0x38800000u {
        return sign | u32(round(abs(value) * 16777216.0));
    }
    return sign | min((bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u, 0x7c00u);
}

fn pack_bytes(bytes: vec4u) -> u32 {
    let placed = (bytes & vec4(255u)) << vec4(0u, 8u, 16u, 24u);
    return placed.x | placed.y | placed.z | placed.w;
}

fn unpack_bytes(word: u32) -> vec4u {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
}

fn signed_bytes(word: u32) -> vec4i {
    return bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
}

fn dot_word(a: u32, b: u32) -> i32 {
    if HAS_PACKED_DOT {
        return dot4I8Packed(a, b);
    }
    return dot(signed_bytes(a), signed_bytes(b));
}
