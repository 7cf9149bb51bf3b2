"""Short names for the files of a diff."""

from collections.abc import Sequence
from pathlib import PurePath


def file_labels(paths: Sequence[str]) -> list[str]:
    """Their names, if those differ; otherwise the parts of their paths that do."""
    parts = [PurePath(path).parts or (path,) for path in paths]
    for names in ([PurePath(p[-1]).stem for p in parts], [p[-1] for p in parts]):
        if len(set(names)) == len(set(parts)):
            return _numbered(names)
    for end, rest in ((-1, slice(-1)), (0, slice(1, None))):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            parts = [each[rest] for each in parts]
    return _numbered([str(PurePath(*each)) for each in parts])


def _numbered(labels: list[str]) -> list[str]:
    """A file may be given twice."""
    return [f"{x}#{n}" if labels.count(x) > 1 else x for n, x in enumerate(labels, 1)]
