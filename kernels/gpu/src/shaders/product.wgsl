// What the two product kernels share. A slot is a row of output: a token, or one of its chosen experts.

struct Params {
    first_y: u32,
    // A table of each weight's `Piece` in this chunk.
    pieces: u32,
    blocks: u32,
    row_quads: u32,
    slots: u32,
    slots_per_input: u32,
    output_columns: u32,
    // If not, there is one weight.
    is_routed: u32,
    adds: u32,
    scale: f32,
}

// Some rows of a weight, which may be none. Their biases follow them.
struct Piece {
    start: u32,
    first_row: u32,
    rows: u32,
}

@group(1) @binding(0) var<storage> chunk: array<vec4u>;
@group(2) @binding(0) var<storage> prepared: array<Inputs>;
// The routes for the vector kernel, and the groups for the tile kernel.
@group(3) @binding(0) var<storage> routing: array<u32>;
@group(4) @binding(0) var<storage, read_write> output: array<f32>;

fn word_at(quad: u32, word: u32) -> u32 {
    return chunk[quad + word / 4u][word % 4u];
}

fn piece_of(weight: u32) -> Piece {
    let at = params.pieces + 3u * weight;
    return Piece(tables[at], tables[at + 1u], tables[at + 2u]);
}

// Rows beyond the piece repeat its last, and are not stored.
fn row_start(piece: Piece, row: u32) -> u32 {
    return piece.start + min(row, piece.rows - 1u) * params.row_quads;
}

fn inputs_start(slot: u32) -> u32 {
    return slot / params.slots_per_input * params.blocks;
}

fn store(piece: Piece, slot: u32, row: u32, sum: f32) {
    if row >= piece.rows {
        return;
    }
    let at = slot * params.output_columns + piece.first_row + row;
    var result = sum + bitcast<f32>(word_at(piece.start + piece.rows * params.row_quads, row));
    if params.adds != 0u {
        result = fma(result, params.scale, output[at]);
    }
    output[at] = result;
}
