// Four channels of an f16 cache, as two words.

alias Quad = vec2u;

fn widen(quad: Quad) -> vec4f {
    return vec4(unpack2x16float(quad.x), unpack2x16float(quad.y));
}

fn narrow(values: vec4f) -> Quad {
    let low = vec2(half_bits(values.x), half_bits(values.z));
    return low | (vec2(half_bits(values.y), half_bits(values.w)) << vec2(16u));
}
