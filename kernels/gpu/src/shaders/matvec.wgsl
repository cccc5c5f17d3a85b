// The matrix-vector product, for up to SLOTS slots that take one weight. A team of threads takes
// four rows, and its members read neighbouring blocks of each. Large teams put more of a small
// weight's loads in flight at once.

// This many neighbouring threads add their sums without shared memory. No team is smaller.
const NEIGHBOURS = min(MIN_SUBGROUP, MIN_TEAM);

// The first four members of a team each get the total of one row.
fn team_total(index: u32, member: u32, own: vec4f) -> f32 {
    var sums = own;
    for (var span = 1u; span < NEIGHBOURS; span *= 2u) {
        sums += bitcast<vec4f>(shuffle_xor(bitcast<vec4u>(sums), span));
    }
    if index % NEIGHBOURS == 0u {
        shares[index / NEIGHBOURS] = sums;
    }
    workgroupBarrier();
    var total = 0.0;
    if member < 4u {
        let first = (index - member) / NEIGHBOURS;
        for (var at = 0u; at < (1u << params.team_bits) / NEIGHBOURS; at++) {
            total += shares[first + at][member];
        }
    }
    if SLOTS > 1u {
        workgroupBarrier();
    }
    return total;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let first_slot = (thread.group.y + params.first_y) * SLOTS;
    let slots = min(SLOTS, params.slots - first_slot);
    var weight = 0u;
    var input = first_slot;
    if params.is_routed != 0u {
        weight = routing[2u * first_slot];
        input = first_slot / params.slots_per_input;
    }
    let piece = piece_of(thread.group.z, weight);
    if 4u * ((thread.group.x * THREADS) >> params.team_bits) >= piece.rows {
        return;
    }
    let team_size = 1u << params.team_bits;
    let member = thread.index & (team_size - 1u);
    let first = 4u * ((thread.group.x * THREADS + thread.index) >> params.team_bits);
    let rows = vec4(
        row_start(piece, first),
        row_start(piece, first + 1u),
        row_start(piece, first + 2u),
        row_start(piece, first + 3u),
    );
    let bias = bias_of(piece, first + member % 4u);
    fill_levels(thread.index);

    var sums: array<vec4f, SLOTS>;
    for (var block = member; block < params.blocks; block += team_size) {
        let a = unpack_weights(fetch_weights(rows.x, block));
        let b = unpack_weights(fetch_weights(rows.y, block));
        let c = unpack_weights(fetch_weights(rows.z, block));
        let d = unpack_weights(fetch_weights(rows.w, block));
        for (var slot = 0u; slot < SLOTS; slot++) {
            if slot == 0u || slot < slots {
                let inputs = load_inputs(input + slot, block);
                sums[slot] = vec4(
                    accumulate(sums[slot].x, a, inputs),
                    accumulate(sums[slot].y, b, inputs),
                    accumulate(sums[slot].z, c, inputs),
                    accumulate(sums[slot].w, d, inputs),
                );
            }
        }
    }
    for (var slot = 0u; slot < SLOTS; slot++) {
        if slot == 0u || slot < slots {
            let total = team_total(thread.index, member, sums[slot]);
            if member < 4u && first + member < piece.rows {
                store(thread.group.z, first_slot + slot, piece.first_row + first + member, total + bias);
            }
        }
    }
}
