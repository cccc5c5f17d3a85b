// Rounds rows to the int8 blocks that `inputs_int8.wgsl` reads, as a CPU does. The kernel that makes a
// row does this as its last step. A thread has four values, so eight neighbours have a block.

@group(0) @binding(5) var<storage, read_write> codes: array<u32>;

var<workgroup> exchanged: array<u32, THREADS>;

// Gives the word of the thread whose index differs in the bit `span`.
fn exchange(index: u32, word: u32, span: u32) -> u32 {
    if span < MIN_SUBGROUP {
        return shuffle_xor(vec4(word), span).x;
    }
    workgroupBarrier();
    exchanged[index] = word;
    workgroupBarrier();
    return exchanged[index ^ span];
}

// Quantizes and stores a thread's four values. Every thread of the workgroup must call this. Quads
// beyond the row's blocks are not stored.
fn store_codes(index: u32, row: u32, blocks: u32, quad: u32, values: vec4f) {
    // Compared as bits, a NaN is the largest, and so reaches the step.
    let peaks = bitcast<vec4u>(values) & vec4(0x7fffffffu);
    var peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    peak = max(peak, exchange(index, peak, 1u));
    peak = max(peak, exchange(index, peak, 2u));
    peak = max(peak, exchange(index, peak, 4u));
    let largest = bitcast<f32>(peak);
    let factor = select(0.0, 127.0 / largest, largest >= 1e-30);
    let levels = bitcast<vec4u>(vec4i(round(values * factor)));

    var own_half = levels.x + levels.y + levels.z + levels.w;
    own_half += exchange(index, own_half, 1u);
    own_half += exchange(index, own_half, 2u);
    let other_half = exchange(index, own_half, 4u);

    let block = quad / 8u;
    if block >= blocks {
        return;
    }
    let plane = 4u * blocks;
    let start = 3u * row * plane + 4u * block;
    codes[start + quad / 4u % 2u * plane + quad % 4u] = pack_bytes(levels);
    if quad % 8u == 0u {
        let step = largest / 127.0;
        let factors = start + 2u * plane;
        codes[factors] = bitcast<u32>(step);
        codes[factors + 1u] = bitcast<u32>(step * f32(bitcast<i32>(own_half + other_half)));
        codes[factors + 2u] = own_half;
        codes[factors + 3u] = other_half;
    }
}
