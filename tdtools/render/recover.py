"""`tdtools recover`, as text and JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tdtools import wording
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.render.values import bit_range

if TYPE_CHECKING:
    from tdtools.recovering.fields import ObjectField
    from tdtools.recovering.recovery import Recovery, Version
    from tdtools.recovering.verdicts import Reading

_STYLES = {"agrees": "good", "differs": "error", "new": "note", "unplaced": "dim"}


def recover_text(recovery: Recovery) -> Iterator[Line]:
    yield f"{recovery.path} ({recovery.architecture})"
    for version in recovery.versions:
        yield ""
        target = version.schema.target if version.schema else "no schema"
        yield Styled(f"version {version.number} ({target})", "heading")
        if rows := [_resolved_row(r, r.field) for r in version.readings if r.field]:
            titles = headings("accessor", "offset", "bits", "address", "verdict", "schema")
            yield from table([titles, *rows], indent="  ")
            yield ""
        if rows := [
            [r.accessor.name, f"{stop.instruction.address:#x}", stop.instruction.text, stop.reason]
            for r in version.readings
            if (stop := r.stop)
        ]:
            yield from table(
                [headings("unresolved", "at", "instruction", "why"), *rows], indent="  "
            )
            yield ""
        yield f"  {summary(version)}"
        yield from paragraph(_advice(version), indent="  ")


def summary(version: Version) -> str:
    words = {"agrees": "agree", "differs": "differ"}
    counts = [
        f"{number:,} {verdict if number == 1 else words.get(verdict, verdict)}"
        for verdict, number in version.counts.items()
        if number
    ]
    return f"{wording.count(len(version.readings), 'accessor')}: {', '.join(counts)}"


def recover_json(recovery: Recovery) -> dict[str, Any]:
    return {
        "path": recovery.path,
        "architecture": recovery.architecture,
        "accessors": (_reading_json(v, r) for v in recovery.versions for r in v.readings),
    }


def _resolved_row(reading: Reading, field: ObjectField) -> list[Span]:
    place = reading.place
    if reading.verdict == "agrees":
        remark = reading.ours[0].name
    elif place and reading.ours:
        remark = ", ".join(
            f"{value.name} is {bit_range(value.field.lsb, value.field.width)}"
            + ("" if value.word is place.word else f" at {value.word.address:#06x}")
            for value in reading.ours
        )
    elif place and place.extrapolated:
        remark = f"extrapolated past the end of {place.block.name}"
    elif place:
        remark = f"in {place.word.name}" if place.word else f"a new register of {place.block.name}"
    else:
        remark = ""
    return [
        reading.accessor.name,
        f"{field.offset:#05x}",
        bit_range(field.lsb, field.width),
        f"{place.address:#06x}" if place else "-",
        Styled(reading.verdict, _STYLES[reading.verdict]),
        remark,
    ]


def _advice(version: Version) -> str:
    if version.schema is None:
        return (
            f"For addresses, pass --schema a file with td_version = {version.number}"
            " and each block's object_offset."
        )
    if version.missing_offsets and any(r.verdict == "unplaced" for r in version.readings):
        return (
            f"For addresses, pass --schema a file that extends {version.schema.target} with the"
            f" object_offset of {wording.listing(version.missing_offsets)}."
        )
    return ""


def _reading_json(version: Version, reading: Reading) -> dict[str, Any]:
    field, place, stop = reading.field, reading.place, reading.stop
    return {
        "td_version": version.number,
        "target": version.schema and version.schema.target,
        "name": reading.accessor.name,
        "symbol": reading.accessor.symbol,
        "verdict": reading.verdict,
        "object_offset": field and field.offset,
        "lsb": field and field.lsb,
        "width": field and field.width,
        "block": place and place.block.name,
        "address": place and place.address,
        "extrapolated": bool(place and place.extrapolated),
        "schema_fields": [
            {"name": v.name, "address": v.word.address, "lsb": v.field.lsb, "width": v.field.width}
            for v in reading.ours
        ],
        "stopped": stop
        and {
            "at": stop.instruction.address,
            "instruction": stop.instruction.text,
            "reason": stop.reason,
        },
    }
