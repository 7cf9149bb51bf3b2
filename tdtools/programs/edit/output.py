"""What the copy of a program may be called."""

from pathlib import Path

from tdtools.errors import UsageError
from tdtools.files import Input
from tdtools.programs import containers


def check_suffix(file: Input, output: Path) -> None:
    """Raise UsageError if `output` is named as a kind of container that `file` is not."""
    own = containers.recognise(file)
    if containers.named(output) in (own, None):
        return
    if own is None:
        raise UsageError(f"{output}: the copy is a bare stream too; name it as one, say *.bin")
    raise UsageError(
        f"{output}: the copy keeps the input's container, so name it *{own.SUFFIXES[0]};"
        " `tdtools convert` makes an .anec of a .hwx"
    )
