"""Write GGUF vocabularies from the ones that makers publish, with their tokenizers' answers.

Usage: vocabularies.py FOLDER
It prints a JSON list of {"file", "text", "tokens"}.
"""

import base64
import json
import re
import sys
import unicodedata
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import sentencepiece
import tiktoken
from transformers.convert_slow_tokenizer import bytes_to_unicode

Ranks = dict[bytes, int]

TEXT = topics["strings"][:6000] + (
    "I'LL say it's 1234567.89, they'd\u2019ve   won't\r\n\r\n\t\tdef f(x):\n    return x**2  \n\n"
    "Stra\u00dfe cafe\u0301 CamelCaseWord \u041f\u0440\u0438\u0432\u0435\u0442, \u4f60\u597d"
    "\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \uc548\ub155 \u0928\u092e\u0938\u094d\u0924"
    "\u0947 \u0645\u0631\u062d\u0628\u0627 \U0001f469\u200d\U0001f4bb \u00bd\u00a0a/b/\n!!!\n "
)


def packaged(package: str, path: str) -> Path:
    """Finds a package's file without importing it, and so without its dependencies."""
    return Path(str(distribution(package).locate_file(f"{package}/{path}")))


def pattern_in(source: Path, name: str) -> str:
    found = re.search(rf'{name} = r("{{3}}|")(.*)\1', source.read_text(encoding="utf-8"))
    assert found, source
    return found[2]


def ranks_in(path: Path) -> Ranks:
    lines = (line.split() for line in path.read_bytes().splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in lines}


def write(path: Path, model: str, add: Callable[[gguf.GGUFWriter], None]) -> str:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    add(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return str(path)


def write_ranks(path: Path, pre: str, ranks: Ranks) -> str:
    letters = bytes_to_unicode()

    def spell(token: bytes) -> str:
        return "".join(letters[byte] for byte in token)

    tokens = sorted(ranks, key=ranks.__getitem__)
    cuts = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    merges = [(a, b) for a, b in cuts if a in ranks and b in ranks]
    merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))

    def add(writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([spell(token) for token in tokens])
        writer.add_token_merges([f"{spell(a)} {spell(b)}" for a, b in merges])

    return write(path, "gpt2", add)


def byte_level(folder: Path, pre: str, ranks: Ranks, pattern: str, text: str) -> dict[str, object]:
    theirs = tiktoken.Encoding(pre, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    file = write_ranks(folder / f"{pre}.gguf", pre, ranks)
    return {"file": file, "text": TEXT, "tokens": theirs.encode(text)}


def pieces(folder: Path, source: Path) -> dict[str, object]:
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(source))
    ids = range(theirs.vocab_size())
    kinds = {2: theirs.is_unknown, 3: theirs.is_control, 6: theirs.is_byte}

    def add(writer: gguf.GGUFWriter) -> None:
        writer.add_token_list([theirs.id_to_piece(i) for i in ids])
        writer.add_token_scores([theirs.get_score(i) for i in ids])
        writer.add_token_types([next((k for k, of in kinds.items() if of(i)), 1) for i in ids])

    file = write(folder / f"{source.name}.gguf", "llama", add)
    return {"file": file, "text": TEXT, "tokens": theirs.encode(TEXT)}


def main(folder: Path) -> None:
    cases = [pieces(folder, packaged("mistral_common", "data/tokenizer.model.v1"))]
    for pre, name, constant in [
        ("llama-bpe", "llama3", "pat_str"),
        ("llama4", "llama4", "O200K_PATTERN"),
    ]:
        ranks = ranks_in(packaged("llama_models", f"{name}/tokenizer.model"))
        pattern = pattern_in(packaged("llama_models", f"{name}/tokenizer.py"), constant)
        cases.append(byte_level(folder, pre, ranks, pattern, TEXT))

    ranks = ranks_in(packaged("dashscope", "resources/qwen.tiktoken"))
    pattern = pattern_in(packaged("dashscope", "tokenizers/qwen_tokenizer.py"), "PAT_STR")
    cases.append(byte_level(folder, "qwen2", ranks, pattern, unicodedata.normalize("NFC", TEXT)))

    tekken = json.loads(packaged("mistral_common", "data/tekken_240911.json").read_bytes())
    ranks = {base64.b64decode(it["token_bytes"]): it["rank"] for it in tekken["vocab"]}
    cases.append(byte_level(folder, "tekken", ranks, tekken["config"]["pattern"], TEXT))
    json.dump(cases, sys.stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
