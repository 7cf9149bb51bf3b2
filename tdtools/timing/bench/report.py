"""`tdtools bench A B` and `tdtools bench --build-only`. A sweep ends with the views of `fit`."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, Span, Styled, paragraph, table
from tdtools.timing.bench.compare import Comparison, FunctionComparison, Side
from tdtools.timing.table import ENGINE, UNKNOWN_DEVICE

_MAX_MOVES = 8
_PLACES = {
    ENGINE: "on the Neural Engine",
    "cpu": "on the CPU",
    "gpu": "on the GPU",
    UNKNOWN_DEVICE: "on an unknown device",
}
_YES, _NO, _UNKNOWN = Styled("yes", "good"), Styled("no", "error"), Styled("unknown", "warning")
_CONCLUSIONS = {
    "better": "B is faster, and nothing that could be checked is worse.",
    "not better": "B falls short: it should be faster, keep the outputs and stay on the engine.",
    "unknown": "This run cannot tell whether B is better on the Neural Engine.",
}


def comparison_text(comparison: Comparison) -> Iterator[Line]:
    yield f"A: {comparison.a}"
    yield f"B: {comparison.b}"
    yield f"{', '.join(comparison.mac)}; medians of {wording.count(comparison.rounds, 'round')}"
    for function in comparison.functions:
        yield ""
        yield Styled(function.name, "heading")
        sides = [_side("A", function.a), _side("B", function.b)]
        yield from table(sides, right={1}, indent="  ")
        answers: list[list[Span]] = [
            ["Is B faster?", *_speed(function)],
            ["Are its outputs the same?", *_outputs(function)],
            ["Did its layers stay on the engine?", *_stayed(function)],
        ]
        yield from table(answers, indent="  ")
        for layer, operation, device in function.moves[:_MAX_MOVES]:
            whole = f", a part of {layer}," if layer != operation else ""
            yield f"    {operation}{whole} runs {_PLACES[device]}"
        if len(function.moves) > _MAX_MOVES:
            yield f"    and {len(function.moves) - _MAX_MOVES:,} more; --format json has them"
    yield from ["", _CONCLUSIONS[comparison.verdict]]


def _side(name: str, side: Side) -> list[Span]:
    places = [f"{wording.count(n, 'layer')} {_PLACES[each]}" for each, n in side.layers.items()]
    return [name, wording.duration(side.time_us), wording.listing(places) or "no layers"]


def _speed(function: FunctionComparison) -> list[Span]:
    low, high = function.interval
    ratio = f"{function.speedup:.2f} times as fast (95% interval {low:.2f} to {high:.2f})"
    if function.moves or {function.a.device, function.b.device} & {"cpu", "gpu", "mixed"}:
        ratio += ", not all on the engine"
    return [_YES if function.speed == "faster" else _NO, ratio]


def _outputs(function: FunctionComparison) -> list[Span]:
    if function.outputs == "identical":
        return [_YES, "identical"]
    if function.outputs == "unknown":
        return [_UNKNOWN, "random inputs gave only zeros or overflows"]
    if function.difference is None:
        return [_NO, f"{function.worst_output} differs"]
    amount = f"{function.worst_output} differs by {100 * function.difference:.2g}% of its peak"
    return [_YES, f"but for rounding: {amount}"] if function.outputs == "close" else [_NO, amount]


def _stayed(function: FunctionComparison) -> list[Span]:
    if function.stayed is not None:
        return [_YES if function.stayed else _NO]
    if UNKNOWN_DEVICE in function.a.layers or UNKNOWN_DEVICE in function.b.layers:
        return [_UNKNOWN, "Core ML gives the devices of the default function only"]
    if ENGINE in function.a.layers:
        return [_UNKNOWN, "B's layers could not be matched with A's"]
    return [_UNKNOWN, "no layer of A runs there"]


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "a": comparison.a,
        "b": comparison.b,
        "chip": comparison.mac.chip,
        "system": comparison.mac.system,
        "rounds": comparison.rounds,
        "verdict": comparison.verdict,
        "functions": map(_function_json, comparison.functions),
    }


def _function_json(function: FunctionComparison) -> dict[str, Any]:
    def side_json(side: Side) -> dict[str, Any]:
        return {"time_us": round(side.time_us, 1), "device": side.device, "layers": side.layers}

    return {
        "name": function.name,
        "a": side_json(function.a),
        "b": side_json(function.b),
        "speed": function.speed,
        "speedup": round(function.speedup, 3),
        "interval": [round(end, 3) for end in function.interval],
        "outputs": function.outputs,
        "worst_output": function.worst_output,
        "difference": function.difference,
        "stayed": function.stayed,
        "moved": [move._asdict() for move in function.moves],
    }


def packages_text(paths: Sequence[Path]) -> Iterator[Line]:
    folder = paths[0].parent
    names = " to ".join(dict.fromkeys([paths[0].name, paths[-1].name]))
    yield from paragraph(
        f"Wrote {wording.count(len(paths), 'package')} to {folder}: {names}. Nothing was timed."
        " To compare their programs, compile each to a .hwx on a Mac, and run:"
    )
    yield f"  tdtools diff --sweep common.in_channels {shlex.quote(str(folder))}/*.hwx"


def packages_json(paths: Sequence[Path]) -> dict[str, Any]:
    return {"packages": list(map(str, paths))}
