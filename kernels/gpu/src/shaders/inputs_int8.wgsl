// A block of 32 activations for quantized weights, rounded as on a CPU.

struct Inputs {
    // Signed bytes.
    low: vec4u,
    high: vec4u,
    // The step between codes, and that times their sum.
    factors: vec2f,
}
