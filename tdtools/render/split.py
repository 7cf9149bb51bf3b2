"""The views of `tdtools split`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tdtools import wording
from tdtools.planning import Split
from tdtools.planning.splitting import SplitLayer
from tdtools.planning.surveys import Unchecked
from tdtools.render.plan import (
    advice_json,
    caveat,
    channels_text,
    notes_json,
    notes_text,
    pieces_text,
    streaming_json,
    with_flags,
)
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table


def split_text(result: Split) -> Iterator[Line]:
    cut = [layer for layer in result.layers if layer.pieces]
    for path, layers in groupby(cut, lambda layer: layer.path):
        if path != result.path:
            yield Styled(path, "heading")
        rows: list[list[Span]] = [
            [_function(layer), layer.label, channels_text(layer), pieces_text(layer)]
            for layer in layers
        ]
        titles = headings("function", "layer", "channels", "pieces")
        yield from table([titles, *rows], indent="" if path == result.path else "  ")
    left: list[tuple[str, SplitLayer | Unchecked]]
    left = [(layer.label, layer) for layer in result.layers if layer.reason]
    left += [(each.name, each) for each in result.unchecked]
    for name, each in left:
        where = f" in {_function(each)}" if each.function else ""
        where += f" of {each.path}" if each.path != result.path else ""
        reason = with_flags(each.reason or "")
        yield [Styled("not rewritten", "warning"), f": {name}{where}: {reason}"]
    yield from notes_text(result.notes)
    if cut or left or result.notes:
        yield ""
    yield from paragraph(_summary(result, len(cut), len(left)))
    if any(layer.is_copied for layer in cut):
        yield f"Storing shared weights twice adds {wording.byte_size(result.added_bytes)}."
    if cut:
        now, split = map(wording.duration, result.streaming_us)
        if result.streaming_us.now:
            yield from paragraph(
                f"Estimated time to read the weights once {result.profile.estimates_on}:"
                f" {now} before, {split} after. {result.profile.caveat}"
            )
        yield from paragraph(f"{caveat(cut)} To confirm it, run `tdtools bench` on both, on a Mac.")


def _function(layer: SplitLayer | Unchecked) -> str:
    return "/".join(filter(None, [layer.stage, layer.function]))


def _summary(result: Split, cut: int, left: int) -> str:
    layers = f"{cut:,} of {wording.count(result.layer_count, 'layer')}"
    if result.function_count > 1:
        layers += f" in {result.function_count:,} functions"
    if result.model_count > 1:
        layers += f" of {result.model_count:,} models"
    done = f"{'Would split' if result.output_bytes is None else 'Split'} {layers}"
    if left:
        done += f"; {left:,} cannot be rewritten"
    elif not cut:
        done = "No layer needs splitting"
    if result.output_bytes is None or not result.input_bytes:
        return f"{done}. Nothing was written."
    if not result.written:
        return f"{done}. {result.output} is up to date."
    growth = f"{result.output_bytes / result.input_bytes - 1:+.2%}" if cut else "an exact copy"
    return f"{done}. Wrote {result.output}: {wording.byte_size(result.output_bytes)} ({growth})."


def split_json(result: Split) -> dict[str, Any]:
    return {
        "path": result.path,
        "output": result.output and str(result.output),
        "written": result.written,
        "estimates_for": result.profile.estimates_for,
        "notes": notes_json(result.notes, result.profile),
        "added_bytes": result.added_bytes,
        "streaming_us": streaming_json(result.streaming_us),
        "layers": (
            {
                **_where_json(layer),
                "weight": layer.weight,
                **advice_json(layer),
                "piece_names": layer.piece_names,
            }
            for layer in result.layers
        ),
        "unchecked": ({**_where_json(each), "reason": each.reason} for each in result.unchecked),
    }


def _where_json(each: SplitLayer | Unchecked) -> dict[str, Any]:
    return {"name": each.name, "path": each.path, "stage": each.stage, "function": each.function}
