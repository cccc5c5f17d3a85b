// Does what `rope.wgsl` does to queries and to keys, and then what `append.wgsl` does. A thread takes
// two quads of one head, which hold four whole pairs if they are rotated.

struct Params {
    first_y: u32,
    // The offset of a table with each row's page, and its token in that page.
    places: u32,
    first_page: u32,
    pages: u32,
    kv_heads: u32,
    head_quads: u32,
    query_heads: u32,
    // The rotated pairs of a head, in fours.
    pair_quads: u32,
    is_interleaved: u32,
}

@group(0) @binding(1) var<storage> cos_sin: array<vec4f>;
@group(0) @binding(2) var<storage> values: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> cache: array<Quad>;
@group(0) @binding(6) var<storage, read_write> keys: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> queries: array<vec4f>;

fn rotate(row: u32, member: u32, quads: mat2x4f) -> mat2x4f {
    if member >= params.pair_quads {
        return quads;
    }
    let cosines = cos_sin[2u * row * params.pair_quads + member];
    let sines = cos_sin[(2u * row + 1u) * params.pair_quads + member];
    let is_interleaved = params.is_interleaved != 0u;
    let firsts = select(quads[0], vec4(quads[0].xz, quads[1].xz), is_interleaved);
    let seconds = select(quads[1], vec4(quads[0].yw, quads[1].yw), is_interleaved);
    let x = firsts * cosines - seconds * sines;
    let y = firsts * sines + seconds * cosines;
    if is_interleaved {
        return mat2x4(vec4(x.x, y.x, x.y, y.y), vec4(x.z, y.z, x.w, y.w));
    }
    return mat2x4(x, y);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y + params.first_y;
    // The heads of the keys come first, and then those of the queries.
    let head = id.x / (params.head_quads / 2u);
    let member = id.x % (params.head_quads / 2u);
    let is_apart = params.is_interleaved == 0u && member < params.pair_quads;
    let quads = select(2u * member + vec2(0u, 1u), member + vec2(0u, params.pair_quads), is_apart);
    if head >= params.kv_heads + params.query_heads {
        return;
    }
    if head >= params.kv_heads {
        let at = (row * params.query_heads + head - params.kv_heads) * params.head_quads + quads;
        let query = rotate(row, member, mat2x4(queries[at.x], queries[at.y]));
        queries[at.x] = query[0];
        queries[at.y] = query[1];
        return;
    }

    let page = tables[params.places + 2u * row] - params.first_page;
    let token = tables[params.places + 2u * row + 1u];
    let at = (row * params.kv_heads + head) * params.head_quads + quads;
    let value = mat2x4(values[at.x], values[at.y]);
    let key = rotate(row, member, mat2x4(keys[at.x], keys[at.y]));
    keys[at.x] = key[0];
    keys[at.y] = key[1];
    if page >= params.pages {
        return;
    }
    let side = PAGE_TOKENS * params.head_quads;
    let start = (page * params.kv_heads + head) * 2u * side;
    let key_places = start + quads * PAGE_TOKENS + token;
    let value_places = start + side + token * params.head_quads + quads;
    cache[key_places.x] = narrow(key[0]);
    cache[key_places.y] = narrow(key[1]);
    cache[value_places.x] = narrow(value[0]);
    cache[value_places.y] = narrow(value[1]);
}
