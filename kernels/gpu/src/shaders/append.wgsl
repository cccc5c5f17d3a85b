// Stores rows of keys and values in the pages of one segment of a pool. `kv.rs` describes a page.

struct Params {
    first_y: u32,
    // The offset of a table with each row's page, and its token in that page.
    places: u32,
    first_page: u32,
    pages: u32,
    heads: u32,
    head_quads: u32,
}

@group(0) @binding(1) var<storage> keys: array<vec4f>;
@group(0) @binding(2) var<storage> values: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> cache: array<Quad>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y + params.first_y;
    let page = tables[params.places + 2u * row] - params.first_page;
    let token = tables[params.places + 2u * row + 1u];
    let row_quads = params.heads * params.head_quads;
    if id.x >= row_quads || page >= params.pages {
        return;
    }
    let quad = id.x % params.head_quads;
    let side = PAGE_TOKENS * params.head_quads;
    let start = (page * params.heads + id.x / params.head_quads) * 2u * side;
    cache[start + quad * PAGE_TOKENS + token] = narrow(keys[row * row_quads + id.x]);
    cache[start + side + token * params.head_quads + quad] = narrow(values[row * row_quads + id.x]);
}
