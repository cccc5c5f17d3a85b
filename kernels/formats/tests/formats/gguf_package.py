"""Checks the file that gguf_package.rs writes, with the gguf package alone."""

import sys

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.gguf_reader import GGUFReader
from gguf.quants import dequantize, quantize


def main(path: str) -> None:
    reader = GGUFReader(path)
    assert reader.fields["tokens"].contents() == ["", "é", "a b"]
    assert reader.fields["scores"].contents() == [1.5, -2.0]
    assert reader.fields["negative"].contents() == -3

    for key, field in reader.fields.items():
        # The package still gives Q8_1 the size that it had with f32 scales. No file holds it.
        if key.startswith("type.") and key != "type.Q8_1":
            kind = GGMLQuantizationType[key.removeprefix("type.")]
            assert field.contents() == [kind.value, *GGML_QUANT_SIZES[kind]], key

    data = {tensor.name: tensor.data for tensor in reader.tensors}
    for tensor in reader.tensors:
        role, _, name = tensor.name.partition(".")
        if role == "quantized":
            theirs = quantize(data["values"], tensor.tensor_type)
            assert theirs.tobytes() == tensor.data.tobytes(), tensor.name
        elif role == "blocks":
            theirs = dequantize(tensor.data, tensor.tensor_type)
            ours = data[f"dequantized.{name}"]
            assert theirs.tobytes() == ours.tobytes(), tensor.name


if __name__ == "__main__":
    main(sys.argv[1])
