// Copies rows in any order, and spreads the runs of each along a longer row. It serves both
// gathering rows and concatenating heads.

struct Params {
    first_y: u32,
    columns: u32,
    // The offset of a table with each output row's input row, or NONE to keep the rows in order.
    sources: u32,
    run: u32,
    stride: u32,
    offset: u32,
}

@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.columns {
        return;
    }
    let row = id.y + params.first_y;
    var source = row;
    if params.sources != NONE {
        source = tables[params.sources + row];
    }
    let run = (row * params.columns + id.x) / params.run;
    let place = run * params.stride + params.offset + id.x % params.run;
    output[place] = input[source * params.columns + id.x];
}
