//! The `config.json` settings that fix the sizes of two well-known dense models, for benchmarks.

use serde_json::{Value, json};

/// The sizes of SmolLM2-1.7B.
pub fn smollm2_1_7b() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 24, "hidden_size": 2048,
        "num_attention_heads": 32, "num_key_value_heads": 32, "intermediate_size": 8192,
        "vocab_size": 49_152, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
    })
}

/// The sizes of Llama 3.1 8B.
pub fn llama_8b() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14_336,
        "vocab_size": 128_256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
    })
}
