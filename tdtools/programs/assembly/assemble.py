"""Reads assembly text, and writes the program that it describes."""

import io
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING, Any

from tdtools import wording
from tdtools.errors import BuildError, Error, FormatError
from tdtools.extras import needing_extra
from tdtools.files import CHUNK, STDIN, UNNAMED, Input, Source, reading, real_path
from tdtools.programs import containers
from tdtools.programs.assembly import constants
from tdtools.programs.assembly.activations import TABLES
from tdtools.programs.assembly.buffers import Buffers
from tdtools.programs.assembly.conventions import FORMAT_VERSION, LABEL, OWN_ID
from tdtools.programs.assembly.lowering import derive_operation
from tdtools.programs.assembly.syntax import (
    DIRECTIVES,
    MAX_GAP_BYTES,
    Directive,
    items_of,
    lines_of,
    read_directive,
)
from tdtools.programs.assembly.tasks import LineError, TaskText, Values, read_packets, read_values
from tdtools.programs.assembly.transfers import derive_transfers
from tdtools.programs.containers.contents import MAX_TASK_BYTES, UNNAMED_STREAM, Tensor
from tdtools.programs.containers.image import Image, Region, StreamPlan
from tdtools.programs.descriptors.framing import OPENER, ZERO_OPENER
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.descriptors.positions import FRAMING_FIELDS
from tdtools.programs.operations.operation import weight_source
from tdtools.programs.operations.ports import PORTS
from tdtools.programs.parts import FileRange
from tdtools.programs.program import Program
from tdtools.programs.registers.catalog import Overlays, catalog, overlay_paths
from tdtools.programs.registers.fields import WORD_MASK
from tdtools.programs.writing.output import ContainerName, Output, chosen_container
from tdtools.programs.writing.save import LostTensorError, Written, save

if TYPE_CHECKING:
    from tdtools.programs.assembly.kernels import NamedArray

_NO_VERSION = f"assembly text begins with the line `format_version {FORMAT_VERSION}`"
_OPENERS = {"0": ZERO_OPENER, "1": OPENER, "none": b""}
_SEGMENTS = {"__text": "__TEXT", "__init": "__INIT"}
_ZEROS = ("padding", "gap", "tail")


def assemble(
    source: Source,
    output: Output = None,
    *,
    arrays: Mapping[str, Any] | None = None,
    container: ContainerName | None = None,
    schema: Overlays = (),
) -> Written:
    """Write the program of an assembly text, and return it with its validity findings.

    `source` is the text, or a file of it. `arrays` stand in for the files of those names. Raises
    FormatError, which names the line, and then writes nothing.
    """
    if isinstance(source, str) and "\n" in source:
        source = source.encode()
    chosen = chosen_container(output, container)
    with ExitStack() as stack:
        reader = Assembler(stack, overlay_paths(schema), arrays or {})
        with reading(source) as file:
            image = reader.read(file)
            inputs = [file, *reader.files.values()]
            try:
                written = save(image, output, chosen, inputs, reader.check_framing)
            except LostTensorError as error:
                raise FormatError(f"line {reader.tensor_lines[error.tensor]}: {error}") from None
            except BuildError as error:
                raise FormatError(str(error)) from None
    warnings = (*reader.warnings, *written.warnings)
    return replace(written, warnings=warnings, embedded=tuple(reader.files), lines=reader.lines)


class Assembler:
    """Turns text into an image, and keeps the `files` that it names and each task's line."""

    def __init__(self, stack: ExitStack, overlays: Overlays, arrays: Mapping[str, Any]) -> None:
        self._stack, self._overlays, self._arrays = stack, overlays, arrays
        self.files: dict[Path, Input] = {}
        self.lines: list[int] = []
        self.tensor_lines: dict[Tensor | None, int] = {}
        self.warnings: list[str] = []
        self._folder = Path()
        self._line = self._size = 0
        self._has_version = self._is_renumbered = False
        self._image: Image | None = None
        self._streams: list[StreamPlan] = []
        self._buffers: dict[str, Buffers] = {}  # those of each procedure's latest stream
        self._regions: dict[object, Region] = {}
        self._task: TaskText | None = None
        self._tasks: list[bytes] = []
        self._ids: dict[str, int] = {}
        self._framing: list[tuple[int, int, str, int]] = []
        self._spool: IO[bytes] | None = None

    def read(self, file: Input) -> Image:
        """Return the image that a text describes. Raises FormatError."""
        if containers.recognise(file):
            raise FormatError("this is a program; asm takes the text that `tdtools disasm` writes")
        self._folder = Path() if file.name in (STDIN, UNNAMED) else Path(file.name).parent
        parse: Callable[[bytes], Values | Directive | None] = lru_cache(1 << 14)(self._parse)
        try:
            for self._line, line in enumerate(lines_of(file), 1):
                found = parse(line)
                if type(found) is Values:
                    (self._task or self._current_task()).add(self._line, found)
                elif isinstance(found, Directive):
                    self._obey(found)
            if not self._streams:
                raise BuildError(
                    "the text ends without a task" if self._has_version else _NO_VERSION
                )
            self._end_stream()
        except Error as error:
            number = error.line if isinstance(error, LineError) else self._line
            raise FormatError(f"line {number}: {error}") from None
        return self.image

    def check_framing(self, program: Program, _: object) -> None:
        """Raise BuildError if a typed size or link is not the one that was written."""
        for line, index, name, typed in self._framing:
            if (actual := program.tasks[index][name]) != typed:
                cause = f"{name} must be {actual:#x}, not {typed:#x}; leave it out"
                raise BuildError(f"line {line}: {cause}")

    @property
    def image(self) -> Image:
        if self._image is None:
            raise BuildError("a line such as `target h13` must come before this one")
        return self._image

    @property
    def _schema(self) -> Schema:
        return self.image.schema

    def _parse(self, line: bytes) -> Values | Directive | None:
        if not (items := items_of(line)):
            return None
        name, is_value, _ = items[0].lower().partition("=")
        if not self._has_version and name != "format_version":
            raise BuildError(_NO_VERSION)
        return (
            read_values(self._schema, items)
            if is_value and name not in DIRECTIVES
            else read_directive(items)
        )

    def _obey(self, line: Directive) -> None:
        match line.keyword:
            case "format_version":
                if (version := line.words[0]) != str(FORMAT_VERSION):
                    later = f"format_version {version} needs a later tdtools"
                    raise BuildError(later if re.fullmatch(r"[1-9]\d*", version) else _NO_VERSION)
                self._has_version = True
            case "target":
                chosen = schema(line.words[0], self._overlays)
                self._image = self._image or Image(chosen, self._streams)
                if chosen is not self._schema:
                    raise BuildError(f"the target is {self._schema.target} already")
            case "compiler":
                _check_once(self.image.compiler, "the text has a compiler line")
                self.image.compiler = line.words
            case "layout":
                for key, number in _layout(line).items():
                    _check_once(key in self.image.layout, f"layout has {key}")
                    self.image.layout = {**self.image.layout, key: number}
            case "procedure":
                self._start_stream(line)
            case "task":
                self._start_task(line)
            case "kernel" | "table":
                arrays = self._current_task().arrays
                for key, name in [(line.keyword, line.words[0]), *line.pairs]:
                    _check_once(key in arrays, f"this task has a {key}")
                    arrays[key] = self._array_name(key, name)
            case "packets":
                _check_once(self._current_task().packets, "this task has a packets line")
                self._current_task().packets = read_packets(tuple(line.words))
            case "tensor":
                self._current_buffers().add_tensor(line)
            case _:
                content = self._content(line) if line.keyword == "weights" and line.words else None
                self.tensor_lines[self._current_buffers().declare(line, content).tensor] = (
                    self._line
                )

    def _start_stream(self, line: Directive) -> None:
        if self._streams:
            self._end_stream()
        name, self._tasks, self._ids = line.words[0], [], {}
        stream = StreamPlan(
            name,
            self._tasks,
            line.choice("segment", _SEGMENTS, "__TEXT"),
            opener=line.choice("opener", _OPENERS, None),
            gap=line.gap() or 0,
        )
        self._buffers[name] = Buffers(stream, self._regions, self._buffers.get(name))
        self._streams.append(stream)
        self._size += stream.gap

    def _current_buffers(self) -> Buffers:
        return self._buffers[self._current_stream().name]

    def _current_stream(self) -> StreamPlan:
        if not self._streams:
            self._start_stream(Directive("procedure", [UNNAMED_STREAM], []))
        return self._streams[-1]

    def _end_stream(self) -> None:
        if not self._task:
            raise BuildError(f"procedure {self._streams[-1].name} has no task")
        self._end_task(ends=True)

    def _start_task(self, line: Directive) -> None:
        stream, label = self._current_stream(), "".join(line.words).lower().removesuffix(":")
        self._end_task(ends=False)
        if label == OWN_ID or not (LABEL.fullmatch(label) or label.isdecimal() or not label):
            raise BuildError(f"a label is a word other than {OWN_ID}, not {label}")
        _check_once(label in self._ids and not label.isdecimal(), f"a task has the label {label}")
        if layers := tuple(value for key, value in line.pairs if key == "layer"):
            stream.layers[len(self._tasks)] = layers
        if (gap := line.gap()) is not None:
            stream.gaps[len(self._tasks)] = gap
            self._size += gap
        is_last = line.choice("last", {"yes": True, "no": False}, True)
        self._task = TaskText(self._schema, self._line, label, is_last)
        self._task.tensors = {port: name for port in PORTS if (name := line.text(port)) is not None}
        if self._task.tensors and not self._tasks:
            self._is_renumbered = self._current_buffers().put_outputs_first()
        elif self._is_renumbered and not self._task.tensors:
            self._is_renumbered = False
            cause = "the first task names its tensors, so the outputs have the first slots"
            self.warnings.append(f"line {self._line}: {cause}; check those that this task names")
        self.lines.append(self._line)

    def _current_task(self) -> TaskText:
        if not self._task:
            raise BuildError("a line that says `task` must come before this one")
        return self._task

    def _end_task(self, ends: bool) -> None:
        if task := self._task:
            line, self._line = self._line, task.line
            for name in filter(task.is_typed, FRAMING_FIELDS):
                self._framing.append(
                    (task.line_of(name), len(self.lines) - 1, name, task.get(name))
                )
            task.settle(ends, self._ids)
            if task.tensors or task.arrays:
                self._complete(task, ends)
            self._tasks.append(task.encode())
            self._size += len(self._tasks[-1])
            if self._size > MAX_TASK_BYTES:
                raise BuildError(
                    f"the tasks take over {wording.byte_size(MAX_TASK_BYTES)}, the limit"
                )
            self._task, self._line = None, line

    def _complete(self, task: TaskText, ends: bool) -> None:
        """Derive what follows from a task's tensors, and pack its constants."""
        buffers, names = self._current_buffers(), task.arrays
        arrays = {key: self._array(name) for key, name in names.items() if name not in TABLES}
        if not task.tensors:
            self._pack(task, arrays)
            return
        ports = {port: buffers.placed(name, port) for port, name in task.tensors.items()}
        kernel = arrays["kernel"].kernel_shape if "kernel" in arrays else None
        derive_operation(
            task, {k: each.tensor for k, each in ports.items()}, kernel, names.get("table")
        )
        if names:
            self._pack(task, arrays)
        elif task.operation().lookup and not task.is_typed("kernel_dma.master_enable"):
            raise BuildError("its activation needs a line such as `table gelu`")
        derive_transfers(task, ports, not self._tasks, ends and task.is_last)

    def _pack(self, task: TaskText, arrays: dict[str, "NamedArray"]) -> None:
        """Add a task's constants to the weights that it names, or else to the procedure's first."""
        weights = self._current_buffers().growable("weights", weight_source(task.decoded())[0])
        self._spool = self._spool or self._stack.enter_context(SpooledTemporaryFile(CHUNK << 6))  # noqa: SIM115
        if replaced := constants.add(task, arrays, weights, self._spool):
            cause = f"{replaced[0]} is typed, but asm decides where it packs this task's constants"
            if task.tensors:
                raise task.error_at(replaced[0], f"{cause}; delete it")
            # This is how the weights of a disassembled task are replaced.
            self.warnings.append(f"line {task.line_of(replaced[0])}: {cause}, so it was replaced")

    def _array_name(self, key: str, name: str) -> str:
        """Return the name of an activation, or else that of a file which can be opened."""
        if key == "table" and name.lower() in TABLES:
            return name.lower()
        if name in self._arrays:
            return name
        if key == "table" and not Path(name).suffix and not os.path.lexists(self._folder / name):
            hint = "; ReLU is ne.nonlinear_mode=relu" if "relu" in name.lower() else ""
            raise BuildError(f"table takes {', '.join(TABLES)} or a file, not {name}{hint}")
        self._open(name)
        return f"./{name}" if name in TABLES else name

    def _array(self, name: str) -> "NamedArray":
        with needing_extra("run", "an array in assembly text"):
            from tdtools.programs.assembly.kernels import NamedArray
            from tdtools.programs.simulator.arrays import load_array
            from tdtools.programs.simulator.memory import as_array

        if name in self._arrays:
            return NamedArray(name, as_array(self._arrays[name]))
        path = self._open(name)
        return NamedArray(str(path), load_array(path, takes_bytes=path.suffix == ".bin"))

    def _open(self, name: str, start: int | None = None) -> Path:
        """Open a file that the text names. A stranger's text must not pull in private files.

        Bytes whose hash the text gives may lie in any program, and `start` is where they begin.
        """
        path, folder = self._folder / name, real_path(self._folder)
        real = real_path(path)
        is_own = folder in real.parents and not any(
            part.startswith(".") for part in real.relative_to(folder).parts
        )
        if not is_own and (start is None or not self._is_program(path, start)):
            raise BuildError(
                f"{name} is outside the text's folder, or hidden; copy it beside the text"
            )
        if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (never raises)
            raise BuildError(f"{path} is not a regular file")
        if path not in self.files:
            self.files[path] = self._stack.enter_context(reading(path.absolute()))
        return path

    def _is_program(self, path: Path, start: int) -> bool:
        if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (never raises)
            return False
        with reading(path.absolute()) as file:
            known = catalog(self._overlays)
            return bool(containers.recognise(file)) or containers.bare.resembles(file, known, start)

    def _content(self, line: Directive) -> FileRange:
        """Return the bytes that a `weights` line names."""
        digest, start = line.text("sha256", "").lower(), line.number("start", 0)
        if (name := line.words[0]) in self._arrays:
            path, file = (
                Path(name),
                Input(name, io.BytesIO(bytes(memoryview(self._arrays[name]))), None),
            )
        else:
            path = self._open(name, start if digest else None)
            file = self.files[path]
        content = FileRange(file, start, line.number("size", max(file.size() - start, 0)))
        if start + content.size > file.size():
            raise BuildError(f"{path} has only {file.size():#x} bytes")
        if digest and content.sha256() != digest:
            raise BuildError(
                f"these bytes of {path} do not have that sha256; has the file changed?"
                " To use new weights, put them beside the text and delete sha256="
            )
        return content


def _layout(line: Directive) -> dict[str, int]:
    """Return a `layout` line's settings. Runs of zeros are limited, since they are written out."""
    return {
        key: line.number(key, most=MAX_GAP_BYTES << 4 if key in _ZEROS else WORD_MASK)
        for key, _ in line.pairs
    }


def _check_once(is_given: object, what: str) -> None:
    if is_given:
        raise BuildError(f"{what} already")
