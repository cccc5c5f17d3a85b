// Joins the parts of each query's softmax, and its sink. A thread takes four channels.

struct Params {
    first_y: u32,
    rows: u32,
    heads: u32,
    head_quads: u32,
    parts: u32,
    has_sinks: u32,
}

@group(1) @binding(0) var<storage> partials: array<vec4f>;
@group(2) @binding(0) var<storage> sinks: array<f32>;
@group(4) @binding(0) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = id.x / params.head_quads;
    if head >= params.heads {
        return;
    }
    let query = (id.y + params.first_y) * params.heads + head;
    var highest = LOWEST;
    var sum = 0.0;
    if params.has_sinks != 0u {
        highest = sinks[head];
        sum = 1.0;
    }
    var total = vec4(0.0);
    for (var part = 0u; part < params.parts; part++) {
        let start = (part * params.rows * params.heads + query) * (params.head_quads + 1u);
        let softmax = partials[start + params.head_quads];
        let higher = max(highest, softmax.x);
        let factors = exp(max(vec2(highest, softmax.x) - higher, vec2(-100.0)));
        total = total * factors.x + partials[start + id.x % params.head_quads] * factors.y;
        sum = sum * factors.x + softmax.y * factors.y;
        highest = higher;
    }
    output[query * params.head_quads + id.x % params.head_quads] = total / sum;
}
