// Reads float pages. `head` counts heads from the start of the segment.

@group(0) @binding(2) var<storage> cache: array<Quad>;

const IS_PACKED = false;

fn key_quad(head: u32, token: u32, quad: u32) -> vec4f {
    return widen(cache[(2u * head * HEAD_QUADS + quad) * PAGE_TOKENS + token]);
}

fn value_quad(head: u32, token: u32, quad: u32) -> vec4f {
    return widen(cache[((2u * head + 1u) * PAGE_TOKENS + token) * HEAD_QUADS + quad]);
}
