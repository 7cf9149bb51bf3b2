"""Writes the one JSON object of a command."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

from tdtools.linting.rules import Finding
from tdtools.notch import Exposure, Standing
from tdtools.program import Program

FORMAT_VERSION = 1


class Encoded(str):
    """An item of a streamed array that a view has already encoded as JSON, to save time."""


def write_json(document: Mapping[str, Any], stream: TextIO) -> None:
    """Write a document. An iterator becomes an array with one item per line, and is streamed."""
    stream.write(f'{{"format_version": {FORMAT_VERSION}')
    for key, value in document.items():
        stream.write(f",\n {json.dumps(key)}: ")
        if isinstance(value, Iterator):
            stream.write("[")
            for position, item in enumerate(value):
                text = item if isinstance(item, Encoded) else json.dumps(item)
                stream.write(f"{',' if position else ''}\n  {text}")
            stream.write("]")
        else:
            stream.write(json.dumps(value))
    stream.write("}\n")


def errors_json(programs: Iterable[Program]) -> list[dict[str, str]]:
    return [{"path": p.path, "message": error.message} for p in programs for error in p.errors]


def exposure_json(exposure: Exposure) -> dict[str, int]:
    return {
        "tasks_on_notch": exposure.tasks_on_notch,
        "tasks_near_notch": exposure.tasks_near_notch,
        "streamed_bytes": exposure.streamed_bytes,
        "affected_bytes": exposure.affected_bytes,
        "time_us": round(exposure.time_us),
        "lost_us": round(exposure.lost_us),
    }


def standing_json(standing: Standing) -> dict[str, int]:
    return {
        "lane_bytes": standing.lane_bytes,
        "laps": standing.laps,
        "distance_lines": standing.distance_lines,
    }


def finding_json(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "path": finding.path,
        "procedure": finding.procedure,
        "task": finding.task,
        "layers": finding.layers,
        "message": finding.message,
        "data": finding.data,
    }
