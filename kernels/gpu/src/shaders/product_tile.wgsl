// TILE_SLOTS slots by TILE_ROWS rows a workgroup. Each round unpacks DEPTH blocks of both into shared
// memory, and a thread then multiplies four slots by four rows.

const DEPTH = THREADS / TILE_ROWS;
// A thread's rows are this far apart, so that its neighbours read other banks.
const APART = TILE_ROWS / 4u;

// Slots of one weight, by their places in the order that `group.wgsl` makes.
struct Tile {
    weight: u32,
    first: u32,
    count: u32,
}

var<workgroup> tile_weights: array<Weights, TILE_ROWS * DEPTH>;
var<workgroup> tile_inputs: array<Inputs, TILE_SLOTS * DEPTH>;

fn tile_of(index: u32) -> Tile {
    if params.is_routed == 0u {
        return Tile(0u, index * TILE_SLOTS, min(TILE_SLOTS, params.slots - index * TILE_SLOTS));
    }
    let at = params.slots + 3u * index;
    return Tile(routing[at], routing[at + 1u], routing[at + 2u]);
}

fn slot_of(tile: Tile, member: u32) -> u32 {
    let place = tile.first + min(member, tile.count - 1u);
    if params.is_routed == 0u {
        return place;
    }
    return routing[place];
}

fn dot_slots(weights: Weights, a: Inputs, b: Inputs, c: Inputs, d: Inputs) -> vec4f {
    return vec4(dot_block(weights, a), dot_block(weights, b), dot_block(weights, c), dot_block(weights, d));
}

// A column for each row, with an element for each slot.
fn multiply(row: u32, member: u32) -> mat4x4f {
    let a = tile_inputs[member];
    let b = tile_inputs[member + 1u];
    let c = tile_inputs[member + 2u];
    let d = tile_inputs[member + 3u];
    return mat4x4(
        dot_slots(tile_weights[row], a, b, c, d),
        dot_slots(tile_weights[row + APART], a, b, c, d),
        dot_slots(tile_weights[row + 2u * APART], a, b, c, d),
        dot_slots(tile_weights[row + 3u * APART], a, b, c, d),
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let tile = tile_of(group.y + params.first_y);
    let piece = piece_of(tile.weight);
    let first_row = (group.z * FOLD + group.x) * TILE_ROWS;
    if tile.count == 0u || first_row >= piece.rows {
        return;
    }
    // What this thread fetches, and what it computes.
    let fetched = index / DEPTH;
    let level = index % DEPTH;
    let weights_from = row_start(piece, first_row + fetched);
    let inputs_from = inputs_start(slot_of(tile, fetched));
    let row = index % APART;
    let member = index / APART * 4u;

    var sums = mat4x4f();
    for (var block = 0u; block < params.blocks; block += DEPTH) {
        let own = min(block + level, params.blocks - 1u);
        tile_weights[level * TILE_ROWS + fetched] = load_weights(weights_from, own);
        if fetched < TILE_SLOTS {
            tile_inputs[level * TILE_SLOTS + fetched] = prepared[inputs_from + own];
        }
        workgroupBarrier();
        let depth = select(0u, min(DEPTH, params.blocks - block), member < tile.count);
        for (var at = 0u; at < depth; at++) {
            sums += multiply(at * TILE_ROWS + row, at * TILE_SLOTS + member);
        }
        workgroupBarrier();
    }

    var results = sums;
    for (var at = 0u; at < 16u && member + at / 4u < tile.count; at++) {
        let slot = slot_of(tile, member + at / 4u);
        store(piece, slot, first_row + row + at % 4u * APART, results[at % 4u][at / 4u]);
    }
}
