// A block of activations for float weights.

struct Inputs {
    low: vec4f,
    high: vec4f,
}
