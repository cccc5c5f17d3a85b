// Sums each row's weighted expert outputs, in the router's order.

struct Params {
    first_y: u32,
    columns: u32,
    top_k: u32,
    // The offset of a table with each slot's row in `from_host`, or NONE for a slot that is in
    // `own`. The offset itself is NONE if all slots are.
    places: u32,
    adds: u32,
    scale: f32,
}

@group(0) @binding(1) var<storage> routes: array<vec2u>;
@group(0) @binding(2) var<storage> own: array<f32>;
@group(0) @binding(3) var<storage> from_host: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

fn result_of(slot: u32, column: u32) -> f32 {
    if params.places != NONE && tables[params.places + slot] != NONE {
        return from_host[tables[params.places + slot] * params.columns + column];
    }
    return own[slot * params.columns + column];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.columns {
        return;
    }
    let row = id.y + params.first_y;
    var sum = 0.0;
    for (var slot = row * params.top_k; slot < (row + 1u) * params.top_k; slot++) {
        sum = fma(result_of(slot, id.x), bitcast<f32>(routes[slot].y), sum);
    }
    let at = row * params.columns + id.x;
    if params.adds != 0u {
        sum = fma(sum, params.scale, output[at]);
    }
    output[at] = sum;
}
