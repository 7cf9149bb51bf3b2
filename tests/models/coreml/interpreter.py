"""Runs a compiled model in NumPy. It has a parser of its own, so nothing here depends on how
tdtools reads or writes one, and it checks every result against the type that the text declares."""

import re
import struct
from math import prod

import numpy as np

from tests.models.coreml.evaluation import OPERATIONS
from tests.models.coreml.models import noise

_TOKEN = re.compile(r'"[^"]*"|->|-?0x[\da-f.]+p[-+]\d+|-?\w[\w.]*|\S')
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_DTYPES = {"fp16": np.float16, "fp32": np.float32, "bool": bool, "string": str}


def interpret(model, steps=1):
    """Every function's outputs at each step, and its states at the end, by name."""
    results = {}
    for name, inputs, body in _Parser(model).functions():
        states = {}
        for step in range(steps):
            values = {}
            for key, (kind, shape) in inputs:
                start = noise(*(3 if size is None else size for size in shape), seed=step)
                values[key] = states.setdefault(key, [start]) if kind == "state" else start
            for key, value in zip(body[1], _run(body, values), strict=True):
                results[name, step, key] = value
        results |= {(name, "state", key): value for key, (value,) in states.items()}
    return results


class _Parser:
    def __init__(self, model):
        self.model = model
        self.tokens = _TOKEN.findall((model / "model.mil").read_text("utf-8-sig"))[::-1]

    def take(self, *expected):
        for token in expected:
            assert self.tokens.pop() == token

    def items(self, opener, read):
        if self.tokens[-1] != opener:
            return []
        self.take(opener)
        items = []
        while self.tokens[-1] != _CLOSERS[opener]:
            self.take(*"," * bool(items))
            items.append(read())
        self.tokens.pop()
        return items

    def named(self, opener):
        def pair():
            key = self.tokens.pop()
            self.take("=")
            return key, self.binding()

        return dict(self.items(opener, pair))

    def functions(self):
        self.take("program")
        self.items("(", self.tokens.pop)
        self.named("[")
        self.take("{")
        while self.tokens.pop() == "func":
            name, _ = self.tokens.pop(), self.items("<", self.tokens.pop)
            inputs, _ = self.items("(", self.variable), self.named("[")
            yield name, inputs, self.block()
            self.take(";")
        assert not self.tokens

    def block(self):
        self.take("{")
        operations = []
        while self.tokens[-1] != "}":
            outputs = []
            while self.tokens[-2] != "(":
                outputs.append(self.variable())
                assert self.tokens.pop() in ",="
            kind, arguments, blocks = self.tokens.pop(), self.named("(") | self.named("["), []
            while self.tokens[-1] == "(":
                blocks.append((self.items("(", self.variable), self.block()))
            self.take(";")
            arguments.pop("name", None)
            operations.append((outputs, kind, arguments, blocks))
        self.take("}", "->")
        return operations, self.items("(", self.tokens.pop)

    def variable(self):
        kind = self.type()
        return self.tokens.pop(), kind

    def type(self):
        if self.tokens[-1] == "[":
            return [None if size == "?" else int(size) for size in self.items("[", self.tokens.pop)]
        name, inner = self.tokens.pop(), self.items("<", self.type)
        if name == "tensor":
            return inner[0][0], inner[1]
        return name, inner[0][1] if name == "state" else []

    def binding(self):
        if self.tokens[-1] == "(":
            return self.items("(", self.binding)
        if self.tokens[-2] not in "<(":
            return self.tokens.pop()
        element, shape = self.type()
        self.take("(")
        if self.tokens[-1] == "BLOBFILE":
            self.tokens.pop()
            value = self.blob(element, shape, **self.named("("))
        elif element in ("dict", "tuple"):
            value = self.literal(None)
        else:
            value = np.array(self.literal(element), _dtype(element))
            assert list(value.shape) == shape
        self.take(")")
        return value

    def literal(self, element):
        if self.tokens[-1] in _CLOSERS:
            return self.items(self.tokens[-1], lambda: self.literal(element))
        token = self.tokens.pop()
        if element in (None, "string", "bool"):
            return token == "true" if element == "bool" else token.strip('"')
        return int(token) if "int" in element else float.fromhex(token)

    def blob(self, element, shape, path, offset):
        with (self.model / str(path).removeprefix("@model_path/")).open("rb") as file:
            file.seek(int(offset))
            sentinel, _, size, start = struct.unpack("<IIQQ", file.read(24))
            file.seek(start)
            data = np.frombuffer(file.read(size), np.uint8)
        bits = int(re.search(r"\d+", element)[0])
        assert (sentinel, start % 64, size) == (0xDEADBEEF, 0, -(-prod(shape) * bits // 8))
        if bits >= 8:
            return data.view(_dtype(element)).reshape(shape)
        values = _unpacked(data, bits, shape)
        return values if element[0] == "u" else (values << 8 - bits).view(np.int8) >> 8 - bits


def _dtype(element):
    return _DTYPES.get(element) or re.sub(r"int[1-6]$", "int8", element)


def _unpacked(data, bits, shape):
    rows = np.unpackbits(data, count=prod(shape) * bits, bitorder="little").reshape(-1, bits)
    return sum(rows[:, bit] << bit for bit in range(bits)).reshape(shape)


def _run(block, outer):
    values = dict(outer)

    def resolve(binding):
        if isinstance(binding, list):
            return list(map(resolve, binding))
        value = values[binding] if isinstance(binding, str) else binding
        return str(value) if getattr(value, "dtype", np.dtype(int)).kind == "U" else value

    def call(block, arguments):
        names = (name for name, _ in block[0])
        return _run(block[1], values | dict(zip(names, arguments, strict=True)))

    for outputs, kind, bindings, blocks in block[0]:
        arguments = {key: resolve(binding) for key, binding in bindings.items()}
        if kind == "while_loop":
            results = arguments["loop_vars"]
            while call(blocks[0], results)[0]:
                results = call(blocks[1], results)
        else:
            results = (OPERATIONS | _OF_TEXT)[kind](**arguments)
        results = results if isinstance(results, list) else [results]
        for (name, (element, shape)), result in zip(outputs, results, strict=True):
            assert name not in values
            values[name] = np.asarray(result, _dtype(element))
            assert all(a in (None, b) for a, b in zip(shape, values[name].shape, strict=True))
    return [values[name] for name in block[1]]


def _spread(table, shape):
    """Repeat each entry of a table over its block."""
    for axis, size in enumerate(shape):
        assert size % table.shape[axis] == 0
        table = table.repeat(size // table.shape[axis], axis)
    return table


def _affine(quantized_data, scale, zero_point, axis):
    return OPERATIONS["dequantize"](quantized_data, scale, zero_point, axis)


def _blockwise(data, scale, offset=None):
    shift = 0 if offset is None else _spread(offset, data.shape)
    return (data.astype(np.float32) - shift) * _spread(scale, data.shape)


def _palette(indices, lut, shape=None):
    if shape is not None:
        return lut[_unpacked(indices, len(lut).bit_length() - 1, shape.tolist())]
    groups = np.arange(prod(lut.shape[:-2])).reshape(lut.shape[:-2])
    return lut.reshape(groups.size, -1)[_spread(groups, indices.shape), indices]


def _sparse(mask, nonzero_data, shape):
    dense = np.zeros(shape, nonzero_data.dtype)
    dense[_unpacked(mask, 1, shape.tolist()) == 1] = nonzero_data
    return dense


def _write_state(data, input):
    input[0] = data
    return []


_OF_TEXT = {
    "const": lambda val: val,
    "constexpr_affine_dequantize": _affine,
    "constexpr_blockwise_shift_scale": _blockwise,
    "constexpr_lut_to_dense": _palette,
    "constexpr_sparse_to_dense": _sparse,
    "write_state": _write_state,
}
