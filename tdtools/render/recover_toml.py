"""`tdtools recover --format toml`: the new fields as a file for --schema."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tdtools.render.recover import summary
from tdtools.render.terminal import printable
from tdtools.render.values import bit_range

if TYPE_CHECKING:
    from tdtools.recovering.overlay import Overlay


def overlay_toml(overlay: Overlay) -> Iterator[str]:
    yield f"# New fields of version {overlay.version.number}, from tdtools recover (experimental)."
    yield f"# {summary(overlay.version)}."
    for name in overlay.contested:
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
    """Of printable text, JSON and TOML escape the same characters."""
    return json.dumps(printable(text), ensure_ascii=False)
