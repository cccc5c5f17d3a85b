// Reads the pages that `pack.wgsl` writes. `head` counts heads from the start of the segment.

@group(0) @binding(2) var<storage> cache: array<vec4u>;

const IS_PACKED = true;
const SCALE_QUADS = PAGE_TOKENS / 8u;
const BLOCK_QUADS = SCALE_QUADS + 2u * PAGE_TOKENS;

fn block_start(side: u32, quad: u32) -> u32 {
    return (side * (HEAD_QUADS / 8u) + quad / 8u) * BLOCK_QUADS;
}

fn dequantize(start: u32, token: u32, codes: vec4u) -> vec4f {
    let scales = cache[start + token / 8u][token / 2u % 4u];
    return (vec4f(codes) - 128.0) * unpack2x16float(scales >> (token % 2u * 16u)).x;
}

// A word has four channels of one token.
fn key_quad(head: u32, token: u32, quad: u32) -> vec4f {
    let start = block_start(2u * head, quad);
    let at = start + SCALE_QUADS + token / 32u * 64u + quad % 8u * 8u + token % 32u / 4u;
    return dequantize(start, token, unpack_bytes(cache[at][token % 4u]));
}

// A word has four tokens of one channel.
fn value_quad(head: u32, token: u32, quad: u32) -> vec4f {
    let start = block_start(2u * head + 1u, quad);
    let words = cache[start + SCALE_QUADS + token / 4u * 8u + quad % 8u];
    return dequantize(start, token, (words >> vec4(token % 4u * 8u)) & vec4(255u));
}
