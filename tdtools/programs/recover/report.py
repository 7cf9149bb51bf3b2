"""The views of `tdtools recover`: text, JSON, and the new fields as a file for --schema."""

import json
from collections.abc import Iterator
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, printable, table
from tdtools.programs.recover.fields import ObjectField
from tdtools.programs.recover.overlay import Overlay
from tdtools.programs.recover.readings import Agreement, Reading, blocks_without_offset
from tdtools.programs.recover.recovery import Recovery, VersionReadings
from tdtools.wording import bit_range

_STYLES = {"agrees": "good", "differs": "error", "new": "note", "unplaced": "dim"}


def recover_text(recovery: Recovery) -> Iterator[Line]:
    """Yield the resolved and the unresolved accessors of each version."""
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
        yield f"  {_summary(version)}"
        yield from paragraph(_advice(version), indent="  ")


def _summary(version: VersionReadings) -> str:
    words = {"agrees": "agree", "differs": "differ"}
    counts = [
        f"{number:,} {verdict if number == 1 else words.get(verdict, verdict)}"
        for verdict, number in version.counts.items()
        if number
    ]
    return f"{wording.count(len(version.readings), 'accessor')}: {', '.join(counts)}"


def recover_json(recovery: Recovery) -> dict[str, Any]:
    """Return the document, with one entry per accessor."""
    return {
        "path": recovery.path,
        "architecture": recovery.architecture,
        "accessors": (_reading_json(v, r) for v in recovery.versions for r in v.readings),
    }


def _resolved_row(reading: Reading, field: ObjectField) -> list[Span]:
    placement = reading.placement
    if reading.verdict is Agreement.AGREES:
        remark = reading.schema_fields[0].name
    elif placement and reading.schema_fields:
        remark = ", ".join(
            f"{value.name} is {bit_range(value.field.lsb, value.field.width)}"
            + ("" if value.word is placement.word else f" at {value.word.address:#06x}")
            for value in reading.schema_fields
        )
    elif placement and placement.extrapolated:
        remark = f"extrapolated past the end of {placement.block.name}"
    elif placement:
        remark = (
            f"in {placement.word.name}"
            if placement.word
            else f"a new register of {placement.block.name}"
        )
    else:
        remark = ""
    return [
        reading.accessor.name,
        f"{field.offset:#05x}",
        bit_range(field.lsb, field.width),
        f"{placement.address:#06x}" if placement else "-",
        Styled(reading.verdict, _STYLES[reading.verdict]),
        remark,
    ]


def _advice(version: VersionReadings) -> str:
    if version.schema is None:
        return (
            f"For addresses, pass --schema a file with td_version = {version.number}"
            " and each block's object_offset."
        )
    missing = blocks_without_offset(version.schema)
    if missing and version.counts[Agreement.UNPLACED]:
        return (
            f"For addresses, pass --schema a file that extends {version.schema.target} with the"
            f" object_offset of {wording.listing(missing)}."
        )
    return ""


def _reading_json(version: VersionReadings, reading: Reading) -> dict[str, Any]:
    field, placement, stop = reading.field, reading.placement, reading.stop
    return {
        "td_version": version.number,
        "target": version.schema and version.schema.target,
        "name": reading.accessor.name,
        "symbol": reading.accessor.symbol,
        "verdict": reading.verdict,
        "object_offset": field and field.offset,
        "lsb": field and field.lsb,
        "width": field and field.width,
        "block": placement and placement.block.name,
        "address": placement and placement.address,
        "extrapolated": bool(placement and placement.extrapolated),
        "schema_fields": [
            {"name": v.name, "address": v.word.address, "lsb": v.field.lsb, "width": v.field.width}
            for v in reading.schema_fields
        ],
        "stopped": stop
        and {
            "at": stop.instruction.address,
            "instruction": stop.instruction.text,
            "reason": stop.reason,
        },
    }


def overlay_toml(overlay: Overlay) -> Iterator[str]:
    """Yield the lines of a schema file that adds the new fields."""
    yield f"# New fields of version {overlay.version.number}, from tdtools recover (experimental)."
    yield f"# {_summary(overlay.version)}."
    for name in overlay.overlapping:
        yield f"# Left out, as its bits overlap another new field's: {name}"
    yield f"extends = {_string(overlay.target)}"
    for addition in overlay.additions:
        yield ""
        yield f"[{addition.block}.{addition.register}]"
        if addition.at is not None:
            yield f"at = {addition.at:#x}"
        for field in addition.fields:
            settings = {
                "bits": bit_range(field.bits.lsb, field.bits.width),
                "evidence": field.evidence,
                "description": f"Recovered from {', '.join(field.accessors)}",
            }
            pairs = ", ".join(f"{key} = {_string(text)}" for key, text in settings.items())
            yield f"{field.name} = {{ {pairs} }}"


def _string(text: str) -> str:
    """Return a TOML string. In printable text, JSON and TOML escape the same characters."""
    return json.dumps(printable(text), ensure_ascii=False)
