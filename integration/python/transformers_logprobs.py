"""Print transformers' float32 log-probabilities for the start of a text, as JSON.

Usage: transformers_logprobs.py MODEL TEXT_FILE POSITIONS
`top[i]` holds the five best [token, log-probability] pairs after `tokens[0..=i]`.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name: str, text_file: str, positions: str) -> None:
    text = Path(text_file).read_text(encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(text, add_special_tokens=False)[: int(positions)]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        best = model(torch.tensor([tokens])).logits[0].log_softmax(-1).topk(5)
    top = [
        list(zip(ids, logprobs, strict=True))
        for ids, logprobs in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    json.dump({"tokens": tokens, "top": top}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
