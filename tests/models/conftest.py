import json
from math import prod

import pytest


@pytest.fixture
def header():
    """Returns the start of a .safetensors file. Each tensor is a shape, or a type and a shape."""

    def build(tensors, framework="pt"):
        entries, offset = {"__metadata__": {"format": framework}}, 0
        for name, tensor in tensors.items():
            dtype, shape = tensor if isinstance(tensor, tuple) else ("F16", tensor)
            end = offset + 2 * prod(shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
            offset = end
        text = json.dumps(entries).encode()
        return len(text).to_bytes(8, "little") + text

    return build
