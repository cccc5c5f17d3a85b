// Four channels of an f16 cache, on an adapter that has the type.

alias Quad = vec4<f16>;

fn widen(quad: Quad) -> vec4f {
    return vec4f(quad);
}
