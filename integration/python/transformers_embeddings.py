"""Print transformers' final hidden states for a text, pooled each way, as JSON.

Usage: transformers_embeddings.py MODEL TEXT
"""

import json
import sys

import torch
from transformers import AutoModel, AutoTokenizer


def main(name: str, text: str) -> None:
    tokens = AutoTokenizer.from_pretrained(name).encode(text, add_special_tokens=False)
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([tokens])).last_hidden_state[0]
    pooled = {"mean": rows.mean(0), "first": rows[0], "last": rows[-1]}
    json.dump({way: (row / row.norm()).tolist() for way, row in pooled.items()}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
