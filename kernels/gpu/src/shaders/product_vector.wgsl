// One slot by four rows a workgroup. Neighbouring threads read neighbouring blocks of each row.

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let slot = thread.group.y + params.first_y;
    var weight = 0u;
    if params.is_routed != 0u {
        weight = routing[2u * slot];
    }
    let piece = piece_of(weight);
    let first = 4u * (thread.group.z * FOLD + thread.group.x);
    if first >= piece.rows {
        return;
    }
    let rows = vec4(
        row_start(piece, first),
        row_start(piece, first + 1u),
        row_start(piece, first + 2u),
        row_start(piece, first + 3u),
    );
    let start = inputs_start(slot);
    var sums = vec4(0.0);
    for (var block = thread.index; block < params.blocks; block += THREADS) {
        let inputs = prepared[start + block];
        sums += vec4(
            dot_block(load_weights(rows.x, block), inputs),
            dot_block(load_weights(rows.y, block), inputs),
            dot_block(load_weights(rows.z, block), inputs),
            dot_block(load_weights(rows.w, block), inputs),
        );
    }
    let totals = reduce(thread, sums, false);
    if thread.index < 4u {
        store(piece, slot, first + thread.index, totals[thread.index]);
    }
}
