// Computes attention for up to 4 * FOURS queries that share a sequence and a KV head, over some of
// the pages in one segment. A page is read once for all of the queries. For the keys each thread
// takes a token, and for the values each team of threads does. `attention_merge.wgsl` finishes the
// softmax.
//
// x is the KV head, y the bundle of queries, and z says which pages.

struct Params {
    first_y: u32,
    // The offset of the table of `Bundle`s.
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
    // The soft cap on the scores, or 0 for none.
    cap: f32,
}

// A span's queries are numbered through the heads of a row that share a KV head, and then the rows.
struct Bundle {
    first_row: u32,
    position: u32,
    first_query: u32,
    count: u32,
    // The offset of the span's page table.
    pages: u32,
}

// One value for each query of the bundle.
alias PerQuery = array<vec4f, FOURS>;

@group(0) @binding(1) var<storage> queries: array<vec4f>;
// The partial results, by part, row and head. Each has the weighted values, and then the highest
// score and the sum of the weights.
@group(0) @binding(5) var<storage, read_write> partials: array<vec4f>;

const TEAMS = THREADS / HEAD_QUADS;

// The queries, ordered by quad of channels. At the end this holds each thread's totals instead.
var<workgroup> staged: array<vec4f, 4u * max(FOURS * HEAD_QUADS, THREADS)>;
var<workgroup> weights: array<PerQuery, PAGE_TOKENS>;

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

// Returns the index of a bundle member's head, counted from the first head of row 0.
fn place_of(bundle: Bundle, kv_head: u32, member: u32) -> u32 {
    let number = numbers_of(bundle, vec4(member)).x;
    let row = bundle.first_row + number / group_size();
    return row * params.heads + kv_head * group_size() + number % group_size();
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

fn add_product(sum: f32, key: vec4f, at: u32) -> f32 {
    let query = staged[at];
    return fma(key.w, query.w, fma(key.z, query.z, fma(key.y, query.y, fma(key.x, query.x, sum))));
}

fn products_with(head: u32, token: u32) -> PerQuery {
    var products = PerQuery();
    for (var first = 0u; first < HEAD_QUADS; first += AHEAD) {
        var keys: array<vec4f, AHEAD>;
        for (var at = 0u; at < AHEAD; at++) {
            keys[at] = key_quad(head, token, min(first + at, HEAD_QUADS - 1u));
        }
        for (var at = 0u; at < AHEAD; at++) {
            if HEAD_QUADS % AHEAD == 0u || first + at < HEAD_QUADS {
                for (var four = 0u; four < FOURS; four++) {
                    let start = 4u * ((first + at) * FOURS + four);
                    products[four] = vec4(
                        add_product(products[four].x, keys[at], start),
                        add_product(products[four].y, keys[at], start + 1u),
                        add_product(products[four].z, keys[at], start + 2u),
                        add_product(products[four].w, keys[at], start + 3u),
                    );
                }
            }
        }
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
    let team = thread.index / HEAD_QUADS;
    let quad = thread.index % HEAD_QUADS;
    for (var at = thread.index; at < 4u * FOURS * HEAD_QUADS; at += THREADS) {
        staged[at] = queries[place_of(bundle, kv_head, at % (4u * FOURS)) * HEAD_QUADS + at / (4u * FOURS)];
    }
    var positions: array<vec4u, FOURS>;
    var highest: PerQuery;
    for (var four = 0u; four < FOURS; four++) {
        positions[four] = bundle.position + numbers_of(bundle, 4u * four + vec4(0u, 1u, 2u, 3u)) / group_size();
        highest[four] = vec4(LOWEST);
    }
    workgroupBarrier();

    let earliest = positions[0].x;
    let latest = positions[FOURS - 1u].w;
    let first_token = earliest + 1u - min(params.window, earliest + 1u);
    var sums = PerQuery();
    var totals = array<mat4x4f, FOURS>();
    for (var tile = first_token / PAGE_TOKENS + thread.group.z; tile <= latest / PAGE_TOKENS; tile += params.splits) {
        let page = tables[bundle.pages + tile] - params.first_page;
        if page >= params.pages || !any(reads_tile(vec4(earliest, vec3(latest)), tile)) {
            continue;
        }
        let head = page * params.kv_heads + kv_head;
        let start = tile * PAGE_TOKENS;
        // Other tokens may be stale, and not even finite, so a thread reads the nearest token that
        // is seen.
        let first_seen = max(first_token, start) - start;
        let last_seen = min(latest - start, PAGE_TOKENS - 1u);

        let products = products_with(head, clamp(thread.index, first_seen, last_seen));
        for (var four = 0u; four < FOURS; four++) {
            let scores = masked(products[four], positions[four], start + thread.index);
            let higher = reduce(thread, max(highest[four], scores), true);
            let shrink = weight_under(higher, highest[four]);
            let own = weight_under(higher, scores);
            highest[four] = higher;
            sums[four] = sums[four] * shrink + own;
            totals[four] = scaled(totals[four], shrink);
            weights[thread.index][four] = own;
        }
        workgroupBarrier();

        for (var first = first_seen + team; team < TEAMS && first <= last_seen; first += AHEAD * TEAMS) {
            var values: array<vec4f, AHEAD>;
            for (var at = 0u; at < AHEAD; at++) {
                values[at] = value_quad(head, min(first + at * TEAMS, last_seen), quad);
            }
            for (var at = 0u; at < AHEAD; at++) {
                let token = first + at * TEAMS;
                if token <= last_seen {
                    for (var four = 0u; four < FOURS; four++) {
                        totals[four] += outer(values[at], weights[token][four]);
                    }
                }
            }
        }
        workgroupBarrier();
    }

    // The teams' totals are added four queries at a time, each by the teams that come first.
    let part = (params.first_part + thread.group.z) * params.rows * params.heads;
    for (var four = 0u; four < FOURS; four++) {
        let sum = reduce(thread, sums[four], false);
        workgroupBarrier();
        for (var member = 0u; member < 4u; member++) {
            staged[member * THREADS + thread.index] = totals[four][member];
        }
        workgroupBarrier();
        for (var member = team; team < TEAMS && member < 4u && 4u * four + member < bundle.count; member += TEAMS) {
            var total = vec4(0.0);
            for (var other = 0u; other < TEAMS; other++) {
                total += staged[member * THREADS + other * HEAD_QUADS + quad];
            }
            let start = (part + place_of(bundle, kv_head, 4u * four + member)) * (HEAD_QUADS + 1u);
            partials[start + quad] = total;
            if quad == 0u {
                partials[start + HEAD_QUADS] = vec4(highest[four][member], sum[member], 0.0, 0.0);
            }
        }
    }
}
