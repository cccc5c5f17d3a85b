"""transformers' log-probabilities, for the converter's tests.

`small FOLDER` saves seeded checkpoints there, each with its expected.json, and prints their names.
`OWNER/REPO FOLDER` writes expected.json there for a real model, and prints the model's folder.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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


def rope(kind: str, **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 512}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)

# Each has a model type, its settings, and the number of positions.
SMALL: dict[str, tuple[str, dict[str, Any], int]] = {
    "plain_rope": ("llama", {}, 3000),
    "linear_rope": ("llama", rope("linear", factor=4.0), 3000),
    "llama3_rope": ("llama", LLAMA3, 3000),
    "large_epsilon": ("llama", {"rms_norm_eps": 0.1}, 40),
}


def write_answers(model: Any, prompt: list[int], folder: Path) -> None:
    logits = model(torch.tensor([prompt]), use_cache=False).logits[0]
    values, ids = logits.log_softmax(-1).topk(5)
    top = [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
    (folder / "expected.json").write_text(json.dumps({"prompt": prompt, "top_logprobs": top}))


def save_small(model_type: str, settings: dict[str, Any], positions: int, folder: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(SIZES | settings))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # Large enough that attention has favourites, and so that positions matter.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder, max_shard_size="100KB")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_answers(model, torch.randint(256, (positions,)).tolist(), folder)


def answer_real(repository: str, folder: Path) -> str:
    path = snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    # Ordinary English that every Python has: its manual on the execution model and on exceptions.
    text = topics["execmodel"] + topics["exceptions"]
    prompt = AutoTokenizer.from_pretrained(path)(text).input_ids[:1000]
    write_answers(AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), prompt, folder)
    return str(path)


def main(task: str, folder: Path) -> None:
    torch.set_grad_enabled(False)
    if task != "small":
        print(answer_real(task, folder))
        return
    for name, (model_type, settings, positions) in SMALL.items():
        save_small(model_type, settings, positions, folder / name)
        print(name)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
