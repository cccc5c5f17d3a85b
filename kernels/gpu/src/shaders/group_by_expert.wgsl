// Sorts slots by expert, in one workgroup. It writes their order, and then for each tile its expert,
// its first place in that order and its count. Tiles that are left over are empty.

struct Params {
    first_y: u32,
    slots: u32,
    experts: u32,
    tiles: u32,
}

@group(0) @binding(1) var<storage> routes: array<vec2u>;
@group(0) @binding(5) var<storage, read_write> groups: array<u32>;

// The number of each expert's slots, and later the next place for one of them.
var<workgroup> counts: array<atomic<u32>, MAX_EXPERTS>;

fn put_tile(tile: u32, expert: u32, first: u32, count: u32) {
    let at = params.slots + 3u * tile;
    groups[at] = expert;
    groups[at + 1u] = first;
    groups[at + 2u] = count;
}

fn lay_tiles() {
    var tile = 0u;
    var place = 0u;
    for (var expert = 0u; expert < params.experts; expert++) {
        let end = place + atomicExchange(&counts[expert], place);
        for (; place < end; tile++) {
            let count = min(SLOTS, end - place);
            put_tile(tile, expert, place, count);
            place += count;
        }
    }
    for (; tile < params.tiles; tile++) {
        put_tile(tile, 0u, 0u, 0u);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32) {
    for (var expert = index; expert < params.experts; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var slot = index; slot < params.slots; slot += THREADS) {
        atomicAdd(&counts[routes[slot].x], 1u);
    }
    workgroupBarrier();
    if index == 0u {
        lay_tiles();
    }
    workgroupBarrier();
    for (var slot = index; slot < params.slots; slot += THREADS) {
        groups[atomicAdd(&counts[routes[slot].x], 1u)] = slot;
    }
}
