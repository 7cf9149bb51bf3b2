"""`tdtools split`."""

from collections.abc import Iterator
from typing import Any

from tdtools import notch, wording
from tdtools.planning.plans import streaming_us
from tdtools.planning.splitting import Outcome
from tdtools.planning.summaries import kinds_of
from tdtools.render.plan import advice_json, caveat, channels_text
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table


def split_text(outcome: Outcome) -> Iterator[Line]:
    rows: list[list[Span]] = [
        [
            site.function,
            site.name,
            channels_text(advice),
            f"{advice.axis}: {wording.pieces(pieces)}",
        ]
        for site in outcome.sites
        if (pieces := (advice := site.advice).pieces)
    ]
    left = [
        (site.name, site.function, site.advice.reason)
        for site in outcome.sites
        if site.advice.reason
    ]
    left += outcome.unsized
    if rows:
        yield from table([headings("function", "layer", "channels", "pieces"), *rows])
    for name, function, reason in left:
        yield [Styled("not rewritten", "warning"), f": {name} in {function}: {reason}"]
    if rows or left:
        yield ""
    yield from paragraph(_summary(outcome, len(rows), len(left)))
    if rows:
        kinds = kinds_of(outcome.sites)
        now, split = map(wording.duration, streaming_us(kinds))
        yield from paragraph(
            f"Estimated time to read the weights once on an M3: {now} before, {split} after."
            f" {caveat(kinds)} To confirm it, compile, run `tdtools lint`, and time the model."
        )


def _summary(outcome: Outcome, split: int, left: int) -> str:
    layers = f"{split:,} of {wording.count(len(outcome.sites) + len(outcome.unsized), 'layer')}"
    if (functions := len({site.function for site in outcome.sites})) > 1:
        layers += f" in {functions} functions"
    done = f"{'Would split' if outcome.output_bytes is None else 'Split'} {layers}"
    if left:
        done += f"; {left:,} cannot be rewritten"
    elif not split:
        done = "No layer needs splitting"
    if outcome.output_bytes is None:
        return f"{done}. Nothing was written."
    if not outcome.is_written:
        return f"{done}. {outcome.output} is up to date."
    growth = f"{outcome.output_bytes / outcome.input_bytes - 1:+.2%}" if split else "an exact copy"
    return f"{done}. Wrote {outcome.output}: {wording.byte_size(outcome.output_bytes)} ({growth})."


def split_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "path": outcome.path,
        "output": outcome.output and str(outcome.output),
        "written": outcome.is_written,
        "estimates_for": notch.ESTIMATES_FOR,
        "layers": (
            {"name": site.name, "function": site.function, **advice_json(site.advice)}
            for site in outcome.sites
            if site.advice.verdict != "clear"
        ),
        "unchecked": (each._asdict() for each in outcome.unsized),
    }
