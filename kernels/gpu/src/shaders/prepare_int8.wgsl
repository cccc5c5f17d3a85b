// Quantizes a block of activations.

fn make_inputs(row: u32, block: u32) -> Inputs {
    var values: array<vec4f, 8>;
    // Compared as bits, a NaN is the largest, and so reaches the step.
    var peaks = vec4(0u);
    for (var at = 0u; at < 8u; at++) {
        values[at] = four_values(row, 32u * block + 4u * at);
        peaks = max(peaks, bitcast<vec4u>(values[at]) & vec4(0x7fffffffu));
    }
    let largest = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
    let factor = select(0.0, 127.0 / largest, largest >= 1e-30);
    var words: array<u32, 8>;
    var sums = vec4(0);
    for (var at = 0u; at < 8u; at++) {
        let codes = vec4i(round(values[at] * factor));
        words[at] = pack_bytes(bitcast<vec4u>(codes));
        sums += codes;
    }
    let scale = largest / 127.0;
    return Inputs(
        vec4(words[0], words[1], words[2], words[3]),
        vec4(words[4], words[5], words[6], words[7]),
        vec2(scale, scale * f32(sums.x + sums.y + sums.z + sums.w)),
    );
}
