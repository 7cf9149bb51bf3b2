"""`tdtools plan`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from tdtools import notch, wording
from tdtools.planning.plans import Advice, Kind, Plan, streaming_us
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table


def plan_text(plans: Sequence[Plan]) -> Iterator[Line]:
    for plan in plans:
        if plan.kinds or not plan.errors:
            yield from _plan(plan)
            yield ""
    kinds = [kind for plan in plans for kind in plan.kinds]
    yield from paragraph(_totals(kinds, any(plan.errors for plan in plans)))
    if kinds:
        yield from paragraph(_gain(plans, kinds))
        yield from paragraph(caveat(kinds) + " To be sure, compile and run `tdtools lint`.")


def _plan(plan: Plan) -> Iterator[Line]:
    if plan.path:
        yield Styled(plan.path, "heading")
    indent = "  " if plan.path else ""
    if plan.kinds:
        titles = "layer", "count", "channels", "bits", "lane", "1 MiB notch", "est. loss", "split"
        yield from table(
            [headings(*titles), *map(_row, plan.kinds)], right=(1, 3, 4, 6), indent=indent
        )
    for name, _, advice in plan.kinds:
        if advice.reason:
            yield from paragraph(f"{name}: {advice.reason}.", indent)
    for note in plan.notes:
        yield from paragraph(note, indent)


def _row(kind: Kind) -> list[Span]:
    advice, standing = kind.advice, kind.advice.standing
    if advice.pieces:
        what = f"{advice.axis}: {wording.pieces(advice.pieces)}"
    else:
        what = "not possible" if advice.reason else "leave it" if standing.in_notch else ""
    return [
        kind.name,
        f"{kind.number:,}",
        channels_text(advice),
        str(_number(advice.layer.bits)),
        hex(standing.lane_bytes),
        _place(standing),
        wording.duration(standing.lost_us) if standing.lost_us else "",
        what,
    ]


def channels_text(advice: Advice) -> str:
    layer = advice.layer
    area = f" ×{layer.kernel_area}" if layer.kernel_area > 1 else ""
    return f"{layer.in_channels}{area} → {layer.out_channels}"


def _place(standing: notch.Standing) -> Span:
    if not standing.severity:
        return "clear"
    place = "on it" if standing.on_notch else f"{standing.distance_lines:+} lines"
    return Styled(f"{standing.severity}: {place}", standing.severity)


def _totals(kinds: Sequence[Kind], is_incomplete: bool) -> str:
    if not kinds:
        if is_incomplete:
            return "Nothing could be checked."
        return "No layer has constant weights that could meet the notch."
    counts: Counter[str | None] = Counter()
    for kind in kinds:
        counts[kind.advice.standing.severity] += kind.number
    found = [
        wording.count(counts[each], each) for each in ("error", "warning", "note") if counts[each]
    ]
    scope = wording.count(counts.total(), "layer")
    if is_incomplete:
        return f"Incomplete. {wording.listing(found) or 'Nothing else was found'} in {scope}."
    return f"{wording.listing(found) or 'No findings'} in {scope}."


def _gain(plans: Sequence[Plan], kinds: Sequence[Kind]) -> str:
    if speed := plans[0].tokens_per_second:
        now, split = (f"{each:#.3g}" if each < 99.95 else f"{each:,.0f}" for each in speed)
        what = "tokens a second on an M3, in fp16"
    else:
        now, split = map(wording.duration, streaming_us(kinds))
        what = "time to read the weights once on an M3"
    if any(kind.advice.pieces for kind in kinds):
        return f"Estimated {what}: {now} now, {split} after the split."
    return f"Estimated {what}: {now}."


def caveat(kinds: Sequence[Kind]) -> str:
    weaker = ""
    if any(kind.advice.layer.bits < 16 for kind in kinds):
        weaker = (
            ", and a weaker one for quantised weights, which the compiler may widen and no one has"
            " timed"
        )
    return f"This is a prediction from shapes{weaker}."


def plan_json(plans: Sequence[Plan]) -> dict[str, Any]:
    speed = plans[0].tokens_per_second
    return {
        "estimates_for": notch.ESTIMATES_FOR,
        "errors": [{"path": p.path, "message": error} for p in plans for error in p.errors],
        "notes": [note for plan in plans for note in plan.notes],
        "layers": (
            {"name": name, "path": plan.path, "count": number, **advice_json(advice)}
            for plan in plans
            for name, number, advice in plan.kinds
        ),
        "tokens_per_second": speed and {k: _three_figures(v) for k, v in speed._asdict().items()},
    }


def advice_json(advice: Advice) -> dict[str, Any]:
    standing = advice.standing
    return {
        **advice.layer._asdict(),
        "bits": _number(advice.layer.bits),
        **standing._asdict(),
        "severity": standing.severity,
        "lost_us": round(standing.lost_us),
        "verdict": advice.verdict,
        "split": advice.pieces and {"axis": advice.axis, "pieces": advice.pieces},
        "reason": advice.reason,
    }


def _number(bits: int | Fraction) -> float:
    return int(bits) if bits == int(bits) else _three_figures(float(bits))


def _three_figures(figure: float) -> float:
    return float(f"{figure:.3g}")
