// The tiled matrix product. A workgroup takes SLOTS slots by TILE_ROWS rows. Each round unpacks
// DEPTH blocks of both into shared memory, and a thread then multiplies OWN_SLOTS slots by four
// rows while the next round's loads are in flight.

const DEPTH = THREADS / TILE_ROWS;
// A thread's rows are this far apart, so that its neighbours read other banks.
const APART = TILE_ROWS / 4u;
const OWN_SLOTS = SLOTS * APART / THREADS;

// Some slots that take one weight, by their places in the order that `group_by_expert.wgsl` makes.
struct Tile {
    weight: u32,
    first: u32,
    count: u32,
}

var<workgroup> tile_weights: array<Weights, TILE_ROWS * DEPTH>;
var<workgroup> tile_inputs: array<Inputs, SLOTS * DEPTH>;

fn tile_of(index: u32) -> Tile {
    if params.is_routed == 0u {
        return Tile(0u, index * SLOTS, min(SLOTS, params.slots - index * SLOTS));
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

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let tile = tile_of(group.y + params.first_y);
    let piece = piece_of(group.z, tile.weight);
    let first_row = group.x * TILE_ROWS;
    if tile.count == 0u || first_row >= piece.rows {
        return;
    }
    // These say what this thread fetches, and what it computes.
    let fetched = index / DEPTH;
    let level = index % DEPTH;
    let weights_from = row_start(piece, first_row + fetched);
    let input = slot_of(tile, fetched) / params.slots_per_input;
    let row = index % APART;
    let member = index / APART * OWN_SLOTS;
    fill_levels(index);

    // Each slot has a sum for each of the four rows.
    var sums: array<vec4f, OWN_SLOTS>;
    var next_weights = fetch_weights(weights_from, min(level, params.blocks - 1u));
    var next_inputs = load_inputs(input, min(level, params.blocks - 1u));
    for (var block = 0u; block < params.blocks; block += DEPTH) {
        tile_weights[level * TILE_ROWS + fetched] = unpack_weights(next_weights);
        if fetched < SLOTS {
            tile_inputs[level * SLOTS + fetched] = next_inputs;
        }
        workgroupBarrier();
        let next = min(block + DEPTH + level, params.blocks - 1u);
        next_weights = fetch_weights(weights_from, next);
        next_inputs = load_inputs(input, next);

        let depth = select(0u, min(DEPTH, params.blocks - block), member < tile.count);
        for (var at = 0u; at < depth; at++) {
            let a = tile_weights[at * TILE_ROWS + row];
            let b = tile_weights[at * TILE_ROWS + row + APART];
            let c = tile_weights[at * TILE_ROWS + row + 2u * APART];
            let d = tile_weights[at * TILE_ROWS + row + 3u * APART];
            for (var slot = 0u; slot < OWN_SLOTS; slot++) {
                let inputs = tile_inputs[at * SLOTS + member + slot];
                sums[slot] = vec4(
                    accumulate(sums[slot].x, a, inputs),
                    accumulate(sums[slot].y, b, inputs),
                    accumulate(sums[slot].z, c, inputs),
                    accumulate(sums[slot].w, d, inputs),
                );
            }
        }
        workgroupBarrier();
    }

    let rows = first_row + row + APART * vec4(0u, 1u, 2u, 3u);
    let biases = vec4(bias_of(piece, rows.x), bias_of(piece, rows.y), bias_of(piece, rows.z), bias_of(piece, rows.w));
    for (var own = 0u; own < OWN_SLOTS; own++) {
        if member + own < tile.count {
            let slot = slot_of(tile, member + own);
            let results = sums[own] + biases;
            for (var at = 0u; at < 4u; at++) {
                if rows[at] < piece.rows {
                    store(group.z, slot, piece.first_row + rows[at], results[at]);
                }
            }
        }
    }
}
