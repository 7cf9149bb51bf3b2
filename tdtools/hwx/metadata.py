"""What a container says besides its tasks: the compiler, and the tensors."""

from dataclasses import dataclass

from tdtools.files import Input
from tdtools.hwx import macho
from tdtools.hwx.container import Container
from tdtools.hwx.strings import element_types


@dataclass(frozen=True)
class Tensor:
    """An input or output. `shape` is N, C, H, W, and `strides` are theirs, in bytes."""

    name: str
    procedure: str
    direction: str
    element_type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_tensors(container: Container, file: Input) -> tuple[Tensor, ...]:
    commands = container.threads.get(macho.TENSOR_FLAVOR, [])
    parsed = [command.parse_thread(macho.TENSOR) for command in commands]
    types = macho.ELEMENT_TYPES
    if any(tensor.element_type not in types for tensor in parsed):
        types = element_types(container, file) | types
    return tuple(
        Tensor(
            name=command.string(tensor.name_offset),
            procedure=command.string(tensor.procedure_offset),
            direction=macho.DIRECTIONS.get(tensor.direction, f"direction {tensor.direction}"),
            element_type=types.get(tensor.element_type, f"type {tensor.element_type}"),
            shape=tuple(tensor.shape),
            strides=tuple(tensor.strides),
        )
        for command, tensor in zip(commands, parsed, strict=True)
    )


def read_compiler(container: Container) -> tuple[str | None, tuple[str, ...]]:
    """The compiler's name and version, and its flags."""
    lines = [line for line in map(str.strip, container.identity.splitlines()) if line]
    flags = tuple(line for line in lines if line.startswith("-"))
    compiler = next((line for line in lines if not line.startswith(("ANEC v", "-"))), None)
    return compiler, flags
