// Copies a block of activations.

fn make_inputs(row: u32, block: u32) -> Inputs {
    return Inputs(four_values(row, 8u * block), four_values(row, 8u * block + 4u));
}
