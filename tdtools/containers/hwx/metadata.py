"""What a container says besides its tasks: the compiler, and the tensors."""

from collections.abc import Callable
from functools import cache

from tdtools.containers.buffers import Tensor
from tdtools.containers.hwx import macho
from tdtools.containers.hwx.commands import Container
from tdtools.containers.hwx.strings import element_types
from tdtools.errors import FormatError
from tdtools.files import Input


def read_tensors(
    container: Container, file: Input, warn: Callable[[str], None]
) -> tuple[Tensor, ...]:
    """No task depends on them, so one that cannot be read is only a warning."""
    named_types = cache(lambda: element_types(container, file))
    tensors = []
    for command in container.threads.get(macho.TENSOR_FLAVOR, []):
        try:
            raw = command.parse_thread(macho.TENSOR)
            names = command.string(raw.name_offset), command.string(raw.procedure_offset)
        except FormatError as error:
            warn(f"a tensor is left out: {error.message}")
            continue
        direction = macho.DIRECTIONS.get(raw.direction, f"direction {raw.direction}")
        types = macho.ELEMENT_TYPES if raw.element_type in macho.ELEMENT_TYPES else named_types()
        kind = types.get(raw.element_type, f"type {raw.element_type}")
        tensors.append(Tensor(*names, direction, kind, tuple(raw.shape), tuple(raw.strides)))
    return tuple(tensors)


def read_compiler(container: Container) -> tuple[str | None, tuple[str, ...]]:
    """The compiler's name and version, and its flags."""
    lines = [line for line in map(str.strip, container.identity.splitlines()) if line]
    flags = tuple(line for line in lines if line.startswith("-"))
    compiler = next((line for line in lines if not line.startswith(("ANEC v", "-"))), None)
    return compiler, flags
