"""The kinds of file that hold task streams, and how to tell which kind a file is."""

from pathlib import Path
from typing import IO, Protocol

from construct import ConstructError

from tdtools import filetypes
from tdtools.errors import BuildError, FormatError
from tdtools.files import Input
from tdtools.programs.containers import anec, bare, hwx
from tdtools.programs.containers.contents import Contents
from tdtools.programs.containers.image import Image
from tdtools.programs.registers.catalog import Catalog
from tdtools.saving import OutputKind


class Container(Protocol):
    """The module of one kind of container. The first of its suffixes names it in messages."""

    SUFFIXES: tuple[str, ...]

    def recognises(self, file: Input) -> bool: ...

    def read(self, file: Input, known: Catalog, target: str | None) -> Contents:
        """Decode a file. `target` is its generation, unless the file names one."""

    def copy_without_weights(self, file: Input, output: IO[bytes]) -> None: ...

    def write(self, image: Image, output: IO[bytes]) -> None: ...


# A bare stream is not among them: nothing in its bytes says what it is.
CONTAINERS: tuple[Container, ...] = (hwx, anec)


def recognise(file: Input) -> Container | None:
    """Return the container that a file's bytes show it to be, if any."""
    return next((container for container in CONTAINERS if container.recognises(file)), None)


def container_of(file: Input) -> Container:
    """Return the container to read a file as, or raise an error that says what else it is."""
    if container := recognise(file):
        return container
    # The container that the file is named after can best say what is wrong with it.
    if not filetypes.by_content(file) and (container := named(Path(file.name))):
        return container
    raise filetypes.not_a_program(file)


def named(path: Path) -> Container | None:
    """Return the container that a file's suffix stands for, if any."""
    return next((each for each in CONTAINERS if path.suffix.lower() in each.SUFFIXES), None)


def output_kind(container: Container | None, known: Catalog) -> OutputKind:
    """Return the kind of a container's files, or else that of bare streams."""
    if container is None:
        return OutputKind("a bare stream", ".bin", lambda file: bare.resembles(file, known))
    suffix, hint = container.SUFFIXES[0], " (`tdtools convert` makes an .anec of a .hwx)"
    return OutputKind(f"in the {suffix} format", suffix, container.recognises, hint)


def write(image: Image, container: Container | None, output: IO[bytes]) -> None:
    """Write an image as a container, or else as a bare stream. Raises BuildError unless it fits."""
    try:
        (container or bare).write(image, output)
    except ConstructError as error:
        cause = str(error).replace("\n", ": ")
        raise BuildError(f"a tensor or size does not fit the container: {cause}") from error


def read(
    file: Input, known: Catalog, raw: str | None = None, target: str | None = None
) -> Contents:
    """Decode a container, or a bare stream of the target that `raw` names.

    `target` settles the generation of an .anec, and any other file must agree with it.
    """
    target = None if target is None else known.resolve(target)
    if raw is None:
        contents = container_of(file).read(file, known, target)
    elif container := recognise(file):
        cause = f"this is a whole {container.SUFFIXES[0]} file, not a bare stream; leave out --raw"
        raise FormatError(cause, 0)
    else:
        contents = bare.read(file, known, raw)
    if target not in (None, found := contents.schema.target):
        source = "--raw names" if raw else "it is for"
        raise FormatError(f"{source} {found}, not {target}; leave out --target")
    return contents
