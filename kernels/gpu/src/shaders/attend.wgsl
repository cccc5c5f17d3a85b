// Attention of up to eight queries that share a sequence and a KV head, over some of the pages in one
// shard. A page is read once for all eight: a thread a token for the keys, and then a team of threads
// a token for the values. `merge.wgsl` finishes the softmax.
//
// x is the KV head, y the bundle of queries, and z says which pages.

struct Params {
    first_y: u32,
    // A table of each `Bundle`.
    bundles: u32,
    first_page: u32,
    pages: u32,
    kv_heads: u32,
    heads: u32,
    rows: u32,
    first_part: u32,
    splits: u32,
    window: u32,
    has_packed: u32,
    scale: f32,
    // 0 for none.
    cap: f32,
}

// A span's queries are numbered through the heads of a row that share a KV head, and then the rows.
struct Bundle {
    first_row: u32,
    position: u32,
    first_query: u32,
    count: u32,
    // A table of the span's pages.
    pages: u32,
}

// A value for each query.
alias Eight = mat2x4f;

@group(1) @binding(0) var<storage> queries: array<vec4f>;
// By part, row and head: the weighted values, and then the highest score and the sum of the weights.
@group(4) @binding(0) var<storage, read_write> partials: array<vec4f>;

const TEAMS = THREADS / HEAD_QUADS;

// For each quad of channels, two matrices with a column a query.
var<workgroup> own_queries: array<mat4x4f, 2u * HEAD_QUADS>;
var<workgroup> weights: array<Eight, PAGE_TOKENS>;

fn bundle_of(index: u32) -> Bundle {
    let at = params.bundles + 6u * index;
    let pages = tables[at + 4u + u32(IS_PACKED)];
    return Bundle(tables[at], tables[at + 1u], tables[at + 2u], tables[at + 3u], pages);
}

fn group_size() -> u32 {
    return params.heads / params.kv_heads;
}

// Members beyond the count repeat the last, and are not stored.
fn numbers_of(bundle: Bundle, members: vec4u) -> vec4u {
    return bundle.first_query + min(members, vec4(bundle.count - 1u));
}

// Counted in heads, from the first row's.
fn places_of(bundle: Bundle, kv_head: u32, members: vec4u) -> vec4u {
    let numbers = numbers_of(bundle, members);
    let rows = bundle.first_row + numbers / group_size();
    return rows * params.heads + kv_head * group_size() + numbers % group_size();
}

// Whether each of four positions reads a tile from this pool. See `packed_from`.
fn reads_tile(positions: vec4u, tile: u32) -> vec4<bool> {
    let packed_from = select(NONE, (tile + 2u) * PAGE_TOKENS, params.has_packed != 0u && tile > 0u);
    return (positions >= vec4(packed_from)) == vec4(IS_PACKED);
}

fn masked(products: vec4f, positions: vec4u, token: u32) -> vec4f {
    var scores = products * params.scale;
    if params.cap > 0.0 {
        scores = soft_cap(params.cap, scores);
    }
    let is_seen = (positions >= vec4(token)) & (positions - token < vec4(params.window));
    return select(vec4(LOWEST), scores, is_seen & reads_tile(positions, token / PAGE_TOKENS));
}

fn products_with(head: u32, token: u32) -> Eight {
    var products = Eight();
    for (var quad = 0u; quad < HEAD_QUADS; quad++) {
        let key = key_quad(head, token, quad);
        products += Eight(key * own_queries[2u * quad], key * own_queries[2u * quad + 1u]);
    }
    return products;
}

fn weight_under(highest: vec4f, scores: vec4f) -> vec4f {
    return select(exp(max(scores - highest, vec4(-100.0))), vec4(0.0), scores == vec4(LOWEST));
}

fn scaled(columns: mat4x4f, by: vec4f) -> mat4x4f {
    return mat4x4(columns[0] * by.x, columns[1] * by.y, columns[2] * by.z, columns[3] * by.w);
}

fn outer(value: vec4f, by: vec4f) -> mat4x4f {
    return mat4x4(value * by.x, value * by.y, value * by.z, value * by.w);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let bundle = bundle_of(thread.group.y + params.first_y);
    let kv_head = thread.group.x;
    let members = vec4(0u, 1u, 2u, 3u);
    for (var at = thread.index; at < 2u * HEAD_QUADS; at += THREADS) {
        let starts = places_of(bundle, kv_head, members + at % 2u * 4u) * HEAD_QUADS + at / 2u;
        own_queries[at] = mat4x4(queries[starts.x], queries[starts.y], queries[starts.z], queries[starts.w]);
    }
    workgroupBarrier();

    let early = bundle.position + numbers_of(bundle, members) / group_size();
    let late = bundle.position + numbers_of(bundle, members + 4u) / group_size();
    let first_token = early.x + 1u - min(params.window, early.x + 1u);
    let team = thread.index / HEAD_QUADS;
    let quad = thread.index % HEAD_QUADS;
    var highest = Eight(vec4(LOWEST), vec4(LOWEST));
    var sums = Eight();
    var totals = array<mat4x4f, 2>();
    let last_tile = late.w / PAGE_TOKENS;
    for (var tile = first_token / PAGE_TOKENS + thread.group.z; tile <= last_tile; tile += params.splits) {
        let page = tables[bundle.pages + tile] - params.first_page;
        if page >= params.pages || !any(reads_tile(early, tile) | reads_tile(late, tile)) {
            continue;
        }
        let head = page * params.kv_heads + kv_head;
        let start = tile * PAGE_TOKENS;
        // Other tokens may be stale, and not even finite.
        let seen = vec2(max(first_token, start), min(late.w + 1u, start + PAGE_TOKENS)) - start;

        var scores = Eight(vec4(LOWEST), vec4(LOWEST));
        if thread.index >= seen.x && thread.index < seen.y {
            let products = products_with(head, thread.index);
            let token = start + thread.index;
            scores = Eight(masked(products[0], early, token), masked(products[1], late, token));
        }
        let old = highest;
        highest = Eight(reduce(thread, max(old[0], scores[0]), true), reduce(thread, max(old[1], scores[1]), true));
        let shrink = Eight(weight_under(highest[0], old[0]), weight_under(highest[1], old[1]));
        let own = Eight(weight_under(highest[0], scores[0]), weight_under(highest[1], scores[1]));
        sums = Eight(sums[0] * shrink[0], sums[1] * shrink[1]) + own;
        weights[thread.index] = own;
        workgroupBarrier();

        totals = array(scaled(totals[0], shrink[0]), scaled(totals[1], shrink[1]));
        for (var token = seen.x + team; team < TEAMS && token < seen.y; token += TEAMS) {
            let value = value_quad(head, token, quad);
            totals[0] += outer(value, weights[token][0]);
            totals[1] += outer(value, weights[token][1]);
        }
        workgroupBarrier();
    }

    var softmax = array(highest, Eight(reduce(thread, sums[0], false), reduce(thread, sums[1], false)));
    var results = totals;
    let part = (params.first_part + thread.group.z) * params.rows * params.heads;
    for (var member = 0u; member < bundle.count; member++) {
        let four = member / 4u;
        let start = (part + places_of(bundle, kv_head, vec4(member)).x) * (HEAD_QUADS + 1u);
        shares[thread.index] = results[four][member % 4u];
        workgroupBarrier();
        if team == 0u {
            var total = vec4(0.0);
            for (var other = 0u; other < TEAMS; other++) {
                total += shares[other * HEAD_QUADS + quad];
            }
            partials[start + quad] = total;
        }
        if thread.index == 0u {
            partials[start + HEAD_QUADS] = vec4(softmax[0][four][member % 4u], softmax[1][four][member % 4u], 0.0, 0.0);
        }
        workgroupBarrier();
    }
}
