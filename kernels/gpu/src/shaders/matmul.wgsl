// The code that the two matrix product kernels share. A slot is a row of output: a token, or one of
// its selected experts. z is the projection: up to three read the same input, and each has an
// output of its own.

struct Params {
    first_y: u32,
    // The offset of a table with each weight's `Piece` in this chunk, projection by projection.
    pieces: u32,
    // The number of weights of each projection. With more than one, `routing` says which a slot
    // takes.
    weights: u32,
    is_routed: u32,
    blocks: u32,
    row_quads: u32,
    slots: u32,
    slots_per_input: u32,
    adds: u32,
    scale: f32,
    // For the matrix-vector kernel, the base 2 logarithm of the number of threads that share four
    // rows.
    team_bits: u32,
    first_columns: u32,
    second_columns: u32,
    third_columns: u32,
}

// Some rows of a weight, which may be none. Their biases follow them.
struct Piece {
    start: u32,
    first_row: u32,
    rows: u32,
}

@group(0) @binding(1) var<storage> chunk: array<vec4u>;
// The routes for the matrix-vector kernel, or the slots grouped by expert for the tiled kernel.
@group(0) @binding(3) var<storage> routing: array<u32>;
@group(0) @binding(5) var<storage, read_write> first_output: array<f32>;
@group(0) @binding(6) var<storage, read_write> second_output: array<f32>;
@group(0) @binding(7) var<storage, read_write> third_output: array<f32>;

fn word_at(quad: u32, word: u32) -> u32 {
    return chunk[quad + word / 4u][word % 4u];
}

fn piece_of(projection: u32, weight: u32) -> Piece {
    let at = params.pieces + 3u * (projection * params.weights + weight);
    return Piece(tables[at], tables[at + 1u], tables[at + 2u]);
}

// Rows beyond the piece repeat its last, and are not stored.
fn row_start(piece: Piece, row: u32) -> u32 {
    return piece.start + min(row, piece.rows - 1u) * params.row_quads;
}

fn bias_of(piece: Piece, row: u32) -> f32 {
    return bitcast<f32>(word_at(piece.start + piece.rows * params.row_quads, min(row, piece.rows - 1u)));
}

// Only the first projection of a dispatch may add to its output.
fn store(projection: u32, slot: u32, column: u32, result: f32) {
    if projection == 2u {
        third_output[slot * params.third_columns + column] = result;
    } else if projection == 1u {
        second_output[slot * params.second_columns + column] = result;
    } else if params.adds == 0u {
        first_output[slot * params.first_columns + column] = result;
    } else {
        let at = slot * params.first_columns + column;
        first_output[at] = fma(result, params.scale, first_output[at]);
    }
}
