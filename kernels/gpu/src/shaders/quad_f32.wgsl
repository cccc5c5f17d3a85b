// Four channels of an f32 cache.

alias Quad = vec4f;

fn widen(quad: Quad) -> vec4f {
    return quad;
}

fn narrow(values: vec4f) -> Quad {
    return values;
}
