"""transformers' log-probabilities, for the converter's tests.

It saves seeded checkpoints in the folder given, each with its expected.json, and prints their names.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def rope(kind: str, **settings: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 512}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
YARN = {"factor": 8.0, **ORIGINAL}
FACTORS = {
    "short_factor": [1 + i / 16 for i in range(16)],
    "long_factor": [1.0 + i for i in range(16)],
}
LONG_ROPE = {**rope("longrope", **FACTORS, **ORIGINAL), **ORIGINAL}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "num_key_value_heads": 2,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 2,
    **rope("yarn", **YARN, mscale=0.7, mscale_all_dim=1.0),
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 100, "sliding_window": 200}
GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 2, **rope("yarn", **YARN, truncate=False)}
GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
UNIFIED = {
    "head_dim": 32,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
GLM_LITE = {
    **EXPERTS,
    "n_routed_experts": 4,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}

# Each has a model type, its settings, and the number of positions.
SMALL: dict[str, tuple[str, dict[str, Any], int]] = {
    "plain_rope": ("llama", {}, 3000),
    "linear_rope": ("llama", rope("linear", factor=4.0), 3000),
    "llama3_rope": ("llama", LLAMA3, 3000),
    "yarn": ("qwen2", rope("yarn", **YARN), 3000),
    "yarn_settings": ("qwen3", rope("yarn", **YARN, beta_fast=8.0, attention_factor=1.1), 3000),
    "yarn_latent": ("deepseek_v3", LATENT, 3000),
    "yarn_untruncated": ("gpt_oss", GPT_OSS, 3000),
    "proportional": ("gemma4_text", GEMMA4, 3000),
    "long_rope": ("phi3", LONG_ROPE, 3000),
    "short_rope": ("phi3", LONG_ROPE, 400),
    "window": ("mistral", {"sliding_window": 300}, 1000),
    "query_scalar": ("gemma2", GEMMA, 500),
    "unnormalised": ("qwen3_moe", {**EXPERTS, "num_experts": 4, "norm_topk_prob": False}, 40),
    "gemma4_unified": ("gemma4_unified_text", UNIFIED, 100),
    "glm_flash": ("glm4_moe_lite", GLM_LITE, 100),
    "large_epsilon": ("llama", {"rms_norm_eps": 0.1}, 40),
}


def write_answers(model: torch.nn.Module, prompt: list[int], folder: Path) -> None:
    logits = model(torch.tensor([prompt]), use_cache=False).logits[0]
    values, ids = logits.log_softmax(-1).topk(5)
    top = [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
    (folder / "expected.json").write_text(json.dumps({"prompt": prompt, "top_logprobs": top}))


def save_tokenizer(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def save_small(model_type: str, settings: dict[str, Any], positions: int, folder: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(SIZES | settings))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # Large enough that attention has favourites, and so that positions matter.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder, max_shard_size="100KB")
    save_tokenizer(folder)
    write_answers(model, torch.randint(256, (positions,)).tolist(), folder)


def main(folder: Path) -> None:
    torch.set_grad_enabled(False)
    for name, (model_type, settings, positions) in SMALL.items():
        save_small(model_type, settings, positions, folder / name)
        print(name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
