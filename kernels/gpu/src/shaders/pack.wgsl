// Packs an f16 page as Q8_0, in the layout that every backend shares. A workgroup takes 32 channels of
// one head's keys or values: a scale for each token, and then the codes.

struct Params {
    first_y: u32,
    // The two pages' first heads, counted from the start of their segments.
    source: u32,
    destination: u32,
    head_quads: u32,
}

@group(0) @binding(1) var<storage> cache: array<Quad>;
@group(0) @binding(5) var<storage, read_write> output: array<u32>;

const SCALE_WORDS = PAGE_TOKENS / 2u;
const BLOCK_WORDS = SCALE_WORDS + 8u * PAGE_TOKENS;

var<workgroup> scales: array<u32, PAGE_TOKENS>;

// An even side is a head's keys, and an odd side is its values.
fn quad_at(side: u32, token: u32, quad: u32) -> vec4f {
    let within = select(token * params.head_quads + quad, quad * PAGE_TOKENS + token, side % 2u == 0u);
    let quads = widen(cache[(2u * params.source + side) * PAGE_TOKENS * params.head_quads + within]);
    return clamp(quads, vec4(-65504.0), vec4(65504.0));
}

fn codes_at(side: u32, token: u32, quad: u32) -> vec4u {
    let scale = unpack2x16float(scales[token]).x;
    let levels = quad_at(side, token, quad) * select(0.0, 1.0 / scale, scale > 0.0) + 128.0;
    return vec4u(round(clamp(levels, vec4(0.0), vec4(255.0))));
}

@compute @workgroup_size(PAGE_TOKENS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let side = group.y + params.first_y;
    let first_quad = 8u * group.x;
    let start = ((2u * params.destination + side) * params.head_quads / 8u + group.x) * BLOCK_WORDS;
    var peaks = vec4(0.0);
    for (var quad = first_quad; quad < first_quad + 8u; quad++) {
        peaks = max(peaks, abs(quad_at(side, index, quad)));
    }
    scales[index] = half_bits(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)) / 127.0);
    workgroupBarrier();
    if index < SCALE_WORDS {
        output[start + index] = scales[2u * index] | (scales[2u * index + 1u] << 16u);
    }
    for (var word = index; word < 8u * PAGE_TOKENS; word += PAGE_TOKENS) {
        let lane = word % 32u;
        var codes: vec4u;
        if side % 2u == 0u {
            codes = codes_at(side, word / 256u * 32u + lane, first_quad + word / 32u % 8u);
        } else {
            // DirectX's older compiler refuses a loop that writes a vector's elements.
            let token = word / 32u * 4u;
            let quad = first_quad + lane / 4u;
            codes = vec4(
                codes_at(side, token, quad)[lane % 4u],
                codes_at(side, token + 1u, quad)[lane % 4u],
                codes_at(side, token + 2u, quad)[lane % 4u],
                codes_at(side, token + 3u, quad)[lane % 4u],
            );
        }
        output[start + SCALE_WORDS + word] = pack_bytes(codes);
    }
}
