// Applies RoPE to heads in place. A thread takes one pair.

struct Params {
    first_y: u32,
    heads: u32,
    head_size: u32,
    pairs: u32,
    is_interleaved: u32,
}

@group(0) @binding(1) var<storage> cos_sin: array<f32>;
@group(0) @binding(5) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y + params.first_y;
    let head = id.x / params.pairs;
    let pair = id.x % params.pairs;
    if head >= params.heads {
        return;
    }
    let cosine = cos_sin[2u * row * params.pairs + pair];
    let sine = cos_sin[(2u * row + 1u) * params.pairs + pair];
    let within = select(vec2(pair, pair + params.pairs), 2u * pair + vec2(0u, 1u), params.is_interleaved != 0u);
    let at = (row * params.heads + head) * params.head_size + within;
    let old = vec2(values[at.x], values[at.y]);
    values[at.x] = old.x * cosine - old.y * sine;
    values[at.y] = old.x * sine + old.y * cosine;
}
