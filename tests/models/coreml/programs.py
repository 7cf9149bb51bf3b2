"""Compiled models for the tests, written as MIL text by hand. They need no coremltools."""

import struct

HEAD = 'program(1.3)\n[buildInfo = dict<string, string>({{"coremlc-version", "3500.32.1"}})]\n{\n'


def tensor(shape, element="fp16"):
    return f"tensor<{element}, [{', '.join(map(str, shape))}]>"


def blob(shape, offset=64, element="fp16"):
    path = 'string("@model_path/weights/weight.bin")'
    return f"{tensor(shape, element)}(BLOBFILE(path = {path}, offset = uint64({offset})))"


def const(name, shape, offset=64, element="fp16"):
    value = blob(shape, offset, element)
    return f'{tensor(shape, element)} {name} = const()[name = string("{name}"), val = {value}];'


def linear(result, x, weight, shape, element="fp16"):
    call = f'linear(weight = {weight}, x = {x})[name = string("op_{result}")]'
    return f"{tensor(shape, element)} {result} = {call};"


def function(inputs, lines, outputs="y", name="main", attributes=""):
    body = "".join(f"            {line}\n" for line in lines)
    return f"    func {name}<ios18>({inputs}) {attributes}{{\n{body}        }} -> ({outputs});\n"


def dense(inputs, outputs, rows=1, element="fp16", **options):
    """A function of one layer, whose weight is called fc_weight."""
    lines = [
        const("fc_weight", (outputs, inputs), element=element),
        linear("y", "x", "fc_weight", (1, rows, outputs), element),
    ]
    return function(f"{tensor((1, rows, inputs), element)} x", lines, **options)


def flexible(kind, shapes):
    """The attribute of a function whose input x has RangeDims or EnumeratedShapes."""
    if kind == "RangeDims":
        types, entries = "list<tensor<int32, [2]>, ?>", f'{{"x", {shapes}}}'
    else:
        types = "dict<string, tensor<int32, [?]>>"
        entries = ", ".join(f'{{"{n}", {{{{"x", {each}}}}}}}' for n, each in enumerate(shapes))
    return (
        "[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>,"
        f' tuple<string, dict<string, {types}>>>((("DefaultShapes", {{{{"x", [1, 999, 2048]}}}}),'
        f' ("{kind}", {{{entries}}})))] '
    )


def program(*functions):
    return HEAD + "".join(functions) + "}"


def write(folder, *functions, weight_bytes=None):
    """A compiled model. It has a file of weights, with one fp16 blob, only if given its size."""
    folder.mkdir(parents=True)
    (folder / "model.mil").write_text(program(*functions))
    if weight_bytes:
        (folder / "weights").mkdir()
        record = struct.pack("<IIQQ", 0xDEADBEEF, 1, weight_bytes, 128).ljust(64, b"\0")
        header = struct.pack("<II", 1, 2).ljust(64, b"\0")
        (folder / "weights" / "weight.bin").write_bytes(header + record + bytes(weight_bytes))
    return folder
