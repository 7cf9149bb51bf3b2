"""The corpus's programs whose function is known."""

import importlib.util
import struct
import sys
from functools import cache

import tdtools


@cache
def layers_of(corpus):
    """Return the corpus's own module that loads its layers and computes their right answers."""
    spec = importlib.util.spec_from_file_location("layers", corpus / "layers/layers.py")
    module = importlib.util.module_from_spec(spec)
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    spec.loader.exec_module(module)
    sys.dont_write_bytecode = before
    return module


def layer_programs(corpus):
    """Yield the name, the entry and the bare program of each of those layers."""
    for name, entry in layers_of(corpus).entries().items():
        words = [int(word, 16) for word in entry["words"].split()]
        yield name, entry, tdtools.load(struct.pack(f"<{len(words)}I", *words), raw=entry["target"])
