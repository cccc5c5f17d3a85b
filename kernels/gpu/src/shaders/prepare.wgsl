// The code that is shared by the two kernels that bring rows into the blocks which matrix products
// read.

struct Params {
    first_y: u32,
    columns: u32,
    blocks: u32,
    // The kind of activation, or 0 if there are no gates.
    activation: u32,
    limit: f32,
    alpha: f32,
}

fn gated(gate: f32, value: f32) -> f32 {
    return activate(params.activation, params.limit, params.alpha, gate, value);
}
