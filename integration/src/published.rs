//! The `config.json` settings of large published models, for plans and benchmarks at true sizes.

use covey_model::synthetic::{llama_8b, smollm2_1_7b};
use serde_json::{Value, json};

/// The models that [`published_config`] knows.
pub const PUBLISHED: [&str; 9] = [
    "SmolLM2-360M",
    "SmolLM2-1.7B",
    "Llama-3.1-8B",
    "Llama-3.1-70B",
    "Qwen3-235B-A22B",
    "Kimi-K2",
    "gpt-oss-120b",
    "gpt-oss-20b",
    "Qwen3.6-35B-A3B",
];

/// The settings that fix a model's sizes.
pub fn published_config(name: &str) -> Option<Value> {
    let gpt_oss = |layers, experts| {
        json!({
            "model_type": "gpt_oss", "num_hidden_layers": layers, "hidden_size": 2880,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
            "intermediate_size": 2880, "num_local_experts": experts, "num_experts_per_tok": 4,
            "vocab_size": 201_088, "max_position_embeddings": 131_072, "sliding_window": 128,
            "quantization_config": {"quant_method": "mxfp4"},
        })
    };
    Some(match name {
        "SmolLM2-360M" => json!({
            "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 960,
            "num_attention_heads": 15, "num_key_value_heads": 5, "intermediate_size": 2560,
            "vocab_size": 49_152, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
        }),
        "SmolLM2-1.7B" => smollm2_1_7b(),
        "Llama-3.1-8B" => llama_8b(),
        "Llama-3.1-70B" => json!({
            "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
            "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28_672,
            "vocab_size": 128_256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        }),
        "Qwen3-235B-A22B" => json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096,
            "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128,
            "intermediate_size": 12_288, "moe_intermediate_size": 1536, "num_experts": 128,
            "num_experts_per_tok": 8, "norm_topk_prob": true, "vocab_size": 151_936,
            "max_position_embeddings": 40_960,
        }),
        "Kimi-K2" => json!({
            "model_type": "kimi_k2", "num_hidden_layers": 61, "hidden_size": 7168,
            "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "intermediate_size": 18_432, "moe_intermediate_size": 2048, "n_routed_experts": 384,
            "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 1,
            "vocab_size": 163_840, "max_position_embeddings": 131_072,
        }),
        "gpt-oss-120b" => gpt_oss(36, 128),
        "gpt-oss-20b" => gpt_oss(24, 32),
        "Qwen3.6-35B-A3B" => json!({
            "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048,
            "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
            "vocab_size": 248_320, "max_position_embeddings": 262_144,
        }),
        _ => return None,
    })
}
