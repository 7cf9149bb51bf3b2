"""Reads assembly text, and writes the program that it describes."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, cast

from tdtools import wording
from tdtools.errors import BuildError, Error, FormatError
from tdtools.extras import needing_extra
from tdtools.files import STDIN, Input, Source, reading, real_path
from tdtools.programs import containers
from tdtools.programs.assembly.conventions import (
    FORMAT_VERSION,
    LABEL,
    OWN_ID,
    usual_strides,
)
from tdtools.programs.assembly.save import Written, save
from tdtools.programs.assembly.syntax import (
    DIRECTIVES,
    MAX_GAP_BYTES,
    Directive,
    items_of,
    lines_of,
    read_directive,
)
from tdtools.programs.assembly.tasks import TaskText, Values, read_packets, read_values
from tdtools.programs.containers.contents import (
    FIRST_TENSOR_SLOT,
    MAX_TASK_BYTES,
    SCRATCH_SLOT,
    UNNAMED_STREAM,
    WEIGHT_SLOT,
    BufferPlace,
    Section,
    Tensor,
    place_of,
)
from tdtools.programs.containers.hwx.structs import ELEMENT_TYPES
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan, extent_of
from tdtools.programs.descriptors.framing import OPENER, ZERO_OPENER
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.operations.operation import weight_source
from tdtools.programs.parts import FileRange
from tdtools.programs.registers.catalog import Overlays, catalog, overlay_paths
from tdtools.programs.registers.fields import WORD_MASK

_NO_VERSION = f"assembly text begins with the line `format_version {FORMAT_VERSION}`"
_NEEDS = {"input": "a name, or ", "output": "a name, or ", "weights": "a file, or ", "scratch": ""}
_OPENERS = {"0": ZERO_OPENER, "1": OPENER, "none": b""}
_SEGMENTS = {"__text": "__TEXT", "__init": "__INIT"}
_ZEROS = ("padding", "gap", "tail")
_TYPES = {name: name for name in ELEMENT_TYPES.values()}


def assemble(source: Source, output: str | os.PathLike[str], *, schema: Overlays = ()) -> Written:
    """Write the program of an assembly text, and return it with its validity findings.

    `source` is the text, or a file of it. The suffix of `output` chooses an .anec, a .hwx or a
    bare stream. Raises FormatError, which names the line, and then writes nothing.
    """
    if isinstance(source, str) and "\n" in source:
        source = source.encode()
    overlays = overlay_paths(schema)
    with ExitStack() as stack:
        reader = Assembler(stack, overlays)
        with reading(source) as file:
            image = reader.read(file)
            try:
                written = save(image, Path(output), [file, *reader.files.values()], overlays)
            except BuildError as error:
                raise FormatError(str(error)) from None
    return replace(written, embedded=tuple(reader.files), lines=reader.lines)


class Assembler:
    """Turns text into an image. `files` are those that it names, and `lines` are its tasks'."""

    def __init__(self, stack: ExitStack, overlays: Overlays = ()) -> None:
        self._stack, self._overlays = stack, overlays
        self.files: dict[Path, Input] = {}
        self.lines: list[int] = []
        self._folder = Path()
        self._line = self._size = 0
        self._has_version = False
        self._image: Image | None = None
        self._streams: list[StreamPlan] = []
        self._latest: dict[str, StreamPlan] = {}
        self._inherits = False
        self._regions: dict[object, Region] = {}
        self._task: TaskText | None = None
        self._tasks: list[bytes] = []
        self._ids: dict[str, int] = {}
        self._spool: IO[bytes] | None = None

    def read(self, file: Input) -> Image:
        """Return the image that a text describes. Raises FormatError."""
        if containers.recognise(file):
            raise FormatError("this is a program; asm takes the text that `tdtools disasm` writes")
        self._folder = Path() if file.name in (STDIN, "<bytes>") else Path(file.name).parent
        parse: Callable[[bytes], Values | Directive | None] = lru_cache(1 << 14)(self._parse)
        try:
            for self._line, line in enumerate(lines_of(file), 1):
                found = parse(line)
                if type(found) is Values:
                    task = self._task or self._current_task()
                    task.draft.update(found.draft)
                    task.references += found.references
                elif isinstance(found, Directive):
                    self._obey(found)
            if not self._streams:
                raise BuildError(
                    "the text ends without a task" if self._has_version else _NO_VERSION
                )
            self._end_stream()
        except Error as error:
            raise FormatError(f"line {self._line}: {error}") from None
        return self.image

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
                self.image.compiler = line.words
            case "layout":
                self.image.layout = {**self.image.layout, **_layout(line)}
            case "procedure":
                self._start_stream(line)
            case "task":
                self._start_task(line)
            case "kernel":
                names = {"kernel": line.words[0], **{key: line.text(key) for key, _ in line.pairs}}
                if self._current_task().kernel:
                    raise BuildError("this task has a kernel already")
                self._current_task().kernel = {key: self._open(name) for key, name in names.items()}
            case "packets":
                self._current_task().packets = read_packets(tuple(line.words))
            case _:
                self._declare(line)

    def _start_stream(self, line: Directive) -> None:
        if self._streams:
            self._end_stream()
        name, earlier = line.words[0], self._latest.get(line.words[0])
        self._tasks, self._ids, self._inherits = [], {}, True
        self._latest[name] = stream = StreamPlan(
            name,
            self._tasks,
            line.choice("segment", _SEGMENTS, "__TEXT"),
            earlier.bindings if earlier else [],
            opener=line.choice("opener", _OPENERS, None),
            gap=line.gap() or 0,
        )
        self._streams.append(stream)
        self._size += stream.gap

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
        if layers := tuple(value for key, value in line.pairs if key == "layer"):
            stream.layers[len(self._tasks)] = layers
        if (gap := line.gap()) is not None:
            stream.gaps[len(self._tasks)] = gap
            self._size += gap
        self._task = TaskText(
            self._line, label, line.choice("last", {"yes": True, "no": False}, True)
        )
        self.lines.append(self._line)

    def _current_task(self) -> TaskText:
        if not self._task:
            raise BuildError("a line that says `task` must come before this one")
        return self._task

    def _end_task(self, ends: bool) -> None:
        if task := self._task:
            line, self._line = self._line, task.line
            task.settle(self._schema, ends, self._ids)
            if task.kernel:
                self._pack_kernel(task)
            self._tasks.append(task.encode(self._schema))
            self._size += len(self._tasks[-1])
            if self._size > MAX_TASK_BYTES:
                raise BuildError(
                    f"the tasks take over {wording.byte_size(MAX_TASK_BYTES)}, the limit"
                )
            self._task, self._line = None, line

    def _pack_kernel(self, task: TaskText) -> None:
        """Add a task's arrays to the weights that it names, or else to the procedure's first."""
        with needing_extra("run", "a kernel line"):
            from tdtools.programs.assembly.kernels import add_kernel

        task.choose_cores(self._schema)
        stream, decoded = self._streams[-1], task.decoded(self._schema)
        if not any(each.region.place == "weights" and each.slot for each in stream.bindings):
            self._inherits = False
            self._declare(Directive("weights", [], [("size", "0")]))
        slot, _ = weight_source(decoded)
        bound = [each for each in stream.bindings if each.region.place == "weights" and each.slot]
        self._spool = self._spool or self._stack.enter_context(TemporaryFile())  # noqa: SIM115
        weights = next((each for each in bound if each.slot == slot), bound[0])
        add_kernel(decoded, task.draft, task.kernel, weights, self._spool)

    def _declare(self, line: Directive) -> None:
        """Bind a slot of the current stream to an input, an output, scratch memory or weights."""
        stream, place = self._current_stream(), line.keyword
        # A procedure's later stream has the slots of its earlier one, unless it declares any.
        earlier, self._inherits = [] if self._inherits else stream.bindings, False
        taken = {binding.slot for binding in earlier}
        free = next(slot for slot in count(FIRST_TENSOR_SLOT) if slot not in taken)
        usual = {"scratch": SCRATCH_SLOT, "weights": WEIGHT_SLOT}.get(place, free)
        slot = None if line.text("slot", "").lower() == "none" else line.number("slot", usual, 0xFF)
        if slot == 0 or (slot and slot in taken):
            raise BuildError(f"slot {slot} is taken already" + ("" if slot else ", by the tasks"))
        tensor = _tensor(line, stream.name) if place in ("input", "output") and line.words else None
        others = (each.tensor for each in earlier if each.tensor and each.tensor != tensor)
        if tensor and any((each.name, each.direction) == (tensor.name, place) for each in others):
            raise BuildError(f"there is another {place} named {tensor.name}")
        content = self._content(line) if place == "weights" and line.words else None
        size = content.size if content else line.number("size", tensor and extent_of(tensor))
        if size is None:
            raise BuildError(f"{place} needs {_NEEDS[place]}size=BYTES")
        names = _section_names(line)
        region = Region(cast(BufferPlace, place), size, content, names)
        # Lines mean one buffer if they name the same bytes, tensor or section, or else one slot.
        key = place, size, names, content or tensor or names or slot
        region = self._regions.setdefault(key, region)
        stream.bindings = [*earlier, Binding(slot, region, line.number("offset", 0, size), tensor)]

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
        path = self._open(line.words[0], start if digest else None)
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


def _tensor(line: Directive, procedure: str) -> Tensor:
    element_type = line.choice("type", _TYPES, "float16")
    if not (shape := line.four("shape", "x")):
        raise BuildError(f"{line.keyword} needs shape=NxCxHxW")
    strides = line.four("strides", ",") or usual_strides(shape, element_type)
    owner = line.text("procedure", procedure)
    return Tensor(line.words[0], owner, line.keyword, element_type, shape, strides)


def _section_names(line: Directive) -> tuple[str, str] | None:
    if (text := line.text("section")) is None:
        return None
    segment, _, name = text.partition(",")
    fits = re.fullmatch(r"\w{1,16},\w{1,16}", text, re.ASCII)
    if not fits or place_of(Section(segment, name, 0, 0, 0)) != line.keyword:
        raise BuildError(
            f"{text} is no section for {line.keyword}, as __KERN_0,__kern_0 is for weights"
        )
    return segment, name
