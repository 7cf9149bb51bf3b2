"""The views of `plan` and `split`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tdtools import notch, wording
from tdtools.models.advice import Advice, BeforeAfter, LayerGroup
from tdtools.models.plan import Plan
from tdtools.models.survey import Unchecked
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.severity import Severity

if TYPE_CHECKING:  # it loads Construct, which a plan does not need
    from tdtools.models.split import Split, SplitLayer

_MAX_CLEAR_ROWS = 20
_KEYWORD = re.compile(
    r"`(axis|bits|copy_shared|dry_run|fail_on|ignore|(?:in|out)_channels|lm_head_\w+|only|rows)"
    r"(?:='(\w+)')?`"
)


def with_flags(message: str) -> str:
    """Return a message of the library with each keyword spelt as its flag."""

    def flag(found: re.Match[str]) -> str:
        name = found[1].removesuffix("_channels").replace("_", "-")
        return f"--{name} {found[2] or ''}".rstrip()

    return _KEYWORD.sub(flag, message)


def plan_text(plan: Plan, everything: bool = False) -> Iterator[Line]:
    sections = [list(layers) for _, layers in groupby(plan.layers, lambda layer: layer.path)]
    clear = sum(map(_is_clear, plan.layers))
    folds = not everything and (clear > _MAX_CLEAR_ROWS or clear == len(plan.layers) > 1)
    for layers in sections:
        notes = plan.notes if len(sections) == 1 else ()
        yield from _section(layers, plan.profile, notes, folds)
        yield ""
    if len(sections) != 1 and plan.notes:
        yield from notes_text(plan.notes)
        yield ""
    yield from paragraph(_totals(plan, len(sections)))
    if plan.layers and plan.streaming_us.now:
        yield from paragraph(f"{_gain(plan)} {plan.profile.caveat}")


def _section(
    layers: Sequence[LayerGroup], profile: notch.Profile, notes: Sequence[str], folds: bool
) -> Iterator[Line]:
    if path := layers[0].path:
        yield Styled(path, "heading")
    indent = "  " if path else ""
    folded = [layer for layer in layers if folds and _is_clear(layer)]
    layers = [layer for layer in layers if not (folds and _is_clear(layer))]
    titles = "layer", "count", "channels", "rows", "bits", "lane", profile.notch_name, "est. loss"
    rows = [headings(*titles, "split"), *(_row(layer, profile) for layer in layers)]
    right = [1, 3, 4, 5, 7]
    if all(layer.rows == 1 for layer in layers):
        rows, right = [row[:3] + row[4:] for row in rows], [1, 3, 4, 6]
    if layers:
        yield from table(rows, right=right, indent=indent)
    if count := sum(layer.count for layer in folded):
        clear = wording.count(count, "other layer" if layers else "layer")
        yield f"{indent}{clear}: clear; --all lists {'them' if count > 1 else 'it'}"
    reasons = [f"{layer.name}: {layer.reason}." for layer in layers if layer.reason]
    yield from notes_text([*reasons, *notes], indent)


def _is_clear(layer: Advice) -> bool:
    return layer.time_us is not None and not (layer.severity or layer.notes or layer.is_fp32)


def notes_text(notes: Sequence[str], indent: str = "") -> Iterator[Line]:
    for note in notes:
        yield from paragraph(with_flags(note), indent)


def _row(layer: LayerGroup, profile: notch.Profile) -> list[Span]:
    if layer.pieces:
        what = pieces_text(layer)
    elif layer.reason:
        what = "not possible"
    else:
        what = "leave it" if layer.severity == "note" else ""
    return [
        layer.name,
        f"{layer.count:,}",
        channels_text(layer),
        "?" if layer.rows is None else f"{layer.rows:,}",
        f"{layer.bits:.3g}",
        hex(layer.lane_bytes),
        _standing(layer, profile),
        wording.duration(layer.lost_us) if layer.lost_us else "",
        what,
    ]


def channels_text(layer: Advice) -> str:
    area = f" ×{layer.kernel_area}" if layer.kernel_area > 1 else ""
    return f"{layer.in_channels}{area} → {layer.out_channels}"


def pieces_text(layer: Advice) -> str:
    return f"{layer.axis}: {wording.pieces(layer.pieces or ())}"


def _standing(layer: Advice, profile: notch.Profile) -> Span:
    if not layer.severity and layer.is_fp32:
        return "fp32: leaves the engine"
    if not layer.severity:
        return "clear" if layer.time_us is not None else "may leave the engine"
    if layer.time_us is None:
        where = "leaves the engine"
    elif not layer.is_certain or abs(layer.distance_lines) >= profile.notch_lines:
        where = "at risk"
    else:
        where = f"{layer.distance_lines:+} lines" if layer.distance_lines else "on it"
    return Styled(f"{layer.severity}: {where}", layer.severity)


def _totals(plan: Plan, models: int) -> str:
    if not plan.layers:
        if plan.errors:
            return "Nothing could be checked."
        if plan.left_out:
            return "No layer is left to check."
        return "No layer has constant weights that could meet the notch."
    severities: tuple[Severity, ...] = "error", "warning", "note"
    found = [wording.count(plan.counts[each], each) for each in severities if each in plan.counts]
    scope = wording.count(sum(plan.counts.values()), "layer")
    if models > 1:
        scope += f" of {models:,} models"
    if plan.errors:
        return f"Incomplete. {wording.listing(found) or 'Nothing else was found'} in {scope}."
    return f"{wording.listing(found) or 'No findings'} in {scope}."


def _gain(plan: Plan) -> str:
    if speed := plan.tokens_per_second:
        now, split = (f"{each:#.3g}" if each < 99.95 else f"{each:,.0f}" for each in speed)
        what = f"tokens per second {plan.profile.estimates_on}, in fp16"
    else:
        now, split = map(wording.duration, plan.streaming_us)
        whose = "the" if all(layer.time_us for layer in plan.layers) else "the other layers'"
        what = f"time to read {whose} weights once {plan.profile.estimates_on}"
    if any(layer.pieces for layer in plan.layers):
        return f"Estimated {what}: {now} now, {split} after the split."
    return f"Estimated {what}: {now}."


def plan_json(plan: Plan) -> dict[str, Any]:
    speed = plan.tokens_per_second
    return {
        "estimates_for": plan.profile.estimates_for,
        "errors": [{"path": path, "message": with_flags(text)} for path, text in plan.errors],
        "notes": notes_json(plan.notes, plan.profile),
        "layers": (
            {
                "name": layer.name,
                "weight": layer.weight,
                "path": layer.path,
                "count": layer.count,
                **advice_json(layer),
            }
            for layer in plan.layers
        ),
        "streaming_us": streaming_json(plan.streaming_us),
        "tokens_per_second": speed
        and {"now": _three_figures(speed.now), "split": _three_figures(speed.split)},
    }


def notes_json(notes: Sequence[str], profile: notch.Profile) -> list[str]:
    return [with_flags(note) for note in (*notes, profile.caveat) if note]


def streaming_json(time: BeforeAfter) -> dict[str, int]:
    return {"now": round(time.now), "split": round(time.split)}


def advice_json(layer: Advice) -> dict[str, Any]:
    return {
        "in_channels": layer.in_channels,
        "out_channels": layer.out_channels,
        "bits": layer.bits if isinstance(layer.bits, int) else _three_figures(layer.bits),
        "kernel_area": layer.kernel_area,
        "rows": layer.rows,
        "lane_bytes": layer.lane_bytes,
        "laps": layer.laps,
        "distance_lines": layer.distance_lines,
        "severity": layer.severity,
        "lost_us": round(layer.lost_us),
        "verdict": layer.verdict,
        "split": layer.pieces and {"axis": layer.axis, "pieces": layer.pieces},
        "reason": layer.reason and with_flags(layer.reason),
        "notes": [with_flags(note) for note in layer.notes],
    }


def _three_figures(figure: float) -> float:
    return float(f"{figure:.3g}")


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
    left = [layer for layer in result.layers if layer.reason]
    for each in left:
        where = f" in {_function(each)}" if each.function else ""
        where += f" of {each.path}" if each.path != result.path else ""
        reason = with_flags(each.reason or "")
        yield [Styled("not rewritten", "warning"), f": {each.label}{where}: {reason}"]
    yield from notes_text(result.notes)
    if cut or left or result.notes:
        yield ""
    yield _summary(result, len(cut), len(left))
    if any(layer.is_copied for layer in cut):
        yield f"Storing shared weights twice adds {wording.byte_size(result.added_bytes)}."
    if cut and result.streaming_us.now:
        now, split = map(wording.duration, result.streaming_us)
        yield from paragraph(
            f"Estimated time to read the weights once {result.profile.estimates_on}:"
            f" {now} before, {split} after. {result.profile.caveat}"
        )


def _function(layer: SplitLayer) -> str:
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
    elif not cut and not result.unchecked:
        done = "No layer needs splitting"
    if result.unchecked:
        done = f"Incomplete. {done}"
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
