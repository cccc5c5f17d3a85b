"""An MTP head's log-probabilities, by transformers' own layers, for the converter's tests.

It saves seeded checkpoints with such a head in the folder given, each with its drafts.json, and prints
their names.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import MtpLayer
from transformers_answers import EXPERTS, LATENT, SIZES, save_tokenizer

POSITIONS = 150
DRAFTS = 3

ROUTED = {**EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
HEAD = {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
QWEN = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "mtp_num_hidden_layers": 1,
}
SMALL: dict[str, dict[str, Any]] = {
    "deepseek_v3": LATENT | ROUTED | HEAD,
    "glm4_moe": ROUTED | HEAD | {"head_dim": 32},
    "qwen3_5_text": QWEN,
}

# The start of each of an MtpLayer's names, and what the two layouts of checkpoints have for it.
NAMES = {
    "mtp_block.": ("", "layers.0."),
    "enorm.": ("enorm.", "pre_fc_norm_embedding."),
    "hnorm.": ("hnorm.", "pre_fc_norm_hidden."),
    "eh_proj.": ("eh_proj.", "fc."),
    "post_norm.": ("shared_head.norm.", "norm."),
}


def stored_name(name: str, is_apart: bool) -> str:
    start = next(start for start in NAMES if name.startswith(start))
    prefix = "mtp." if is_apart else f"model.layers.{SIZES['num_hidden_layers']}."
    return prefix + NAMES[start][is_apart] + name.removeprefix(start)


def drafts(
    model: PreTrainedModel, head: MtpLayer, prompt: list[int]
) -> list[list[tuple[int, float]]]:
    """The likeliest tokens of each draft after the model's own best token."""
    decoder = model.get_decoder()
    hidden = decoder(torch.tensor([prompt]), use_cache=False).last_hidden_state
    following = [*prompt[1:], int(model.lm_head(hidden)[0, -1].argmax())]
    answers = []
    for _ in range(DRAFTS):
        embedded = decoder.embed_tokens(torch.tensor([following]))
        positions = torch.arange(1, len(following) + 1)[None]
        mask = torch.full((len(following),) * 2, -torch.inf).triu(1)[None, None]
        axes = positions.expand(3, 1, -1) if "qwen" in model.config.model_type else positions
        state = head(embedded, hidden, decoder.rotary_emb(embedded, axes), mask, positions, None)
        values, ids = model.lm_head(state)[0, -1].log_softmax(-1).topk(5)
        answers.append(list(zip(ids.tolist(), values.tolist(), strict=True)))
        following.append(int(ids[0]))
        hidden = torch.cat([hidden, state[:, -1:]], dim=1)
    return answers


def save(model_type: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(SIZES | SMALL[model_type]))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    decoder = model.get_decoder()
    head = MtpLayer(model.config, type(decoder.layers[-1]), type(decoder.norm), 1).eval()
    head.mtp_block.load_state_dict(decoder.layers[-1].state_dict())
    for parameter in [*model.parameters(), *head.parameters()]:
        parameter.add_(torch.randn_like(parameter) * 0.15)
    is_apart = "qwen" in model_type
    own = {stored_name(name, is_apart): value for name, value in head.state_dict().items()}
    config.save_pretrained(folder)
    written = json.loads((folder / "config.json").read_text())
    counts = {key: value for key, value in SMALL[model_type].items() if "_layers" in key}
    (folder / "config.json").write_text(json.dumps(written | counts))
    save_file(model.state_dict() | own, folder / "model.safetensors")
    save_tokenizer(folder)
    prompt = torch.randint(256, (POSITIONS,)).tolist()
    answers = {"prompt": prompt, "top_logprobs": drafts(model, head, prompt)}
    (folder / "drafts.json").write_text(json.dumps(answers))


def main(folder: Path) -> None:
    torch.set_grad_enabled(False)
    for model_type in SMALL:
        save(model_type, folder / model_type)
        print(model_type)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
