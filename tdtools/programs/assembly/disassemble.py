"""Writes a program as assembly text."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, cast
from warnings import warn

from tdtools.errors import UsageError
from tdtools.files import CHUNK, STDIN, Input, Source
from tdtools.programs import containers
from tdtools.programs.assembly.conventions import FORMAT_VERSION, quoted, usual_strides
from tdtools.programs.assembly.printer import TaskPrinter
from tdtools.programs.containers.anec.header import Anec, tiles_for
from tdtools.programs.containers.anec.write import lasting_habits, layout_of
from tdtools.programs.containers.contents import SECTION_NAMES
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan, extent_of
from tdtools.programs.descriptors.encoding import with_values
from tdtools.programs.descriptors.framing import OPENER
from tdtools.programs.descriptors.positions import CLOSING_EVENTS, last_flag
from tdtools.programs.load import opened
from tdtools.programs.parts import FileRange, losses, take_apart
from tdtools.programs.program import Program, Task, descriptor_of, with_descriptor
from tdtools.programs.registers.catalog import Overlays, overlay_paths
from tdtools.programs.selection import tasks_in
from tdtools.programs.writing.output import Output
from tdtools.saving import OutputKind, write_stream, writing

_FIRST_LINE = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\r\n]*+)*+format_version\s+\d", re.IGNORECASE)
_TEXT = OutputKind(
    "assembly text", ".tds", lambda file: bool(_FIRST_LINE.match(file.read(0, CHUNK)))
)


class Disassembly(NamedTuple):
    """A program and its text, a task at a time. `files` are those that will hold its constants."""

    program: Program
    file: Input
    task_count: int
    text: Iterator[str]
    files: Sequence[Path]
    warnings: Sequence[str]


def disassemble(
    source: Source | Program,
    output: Output = None,
    *,
    arrays: MutableMapping[str, Any] | None = None,
    tasks: str | None = None,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> str:
    """Return a program's assembly text, and also write it to `output`.

    The constants are saved beside an `output` that is a path. Otherwise they are added to `arrays`,
    as `assemble` takes them, or else the text refers to the program's own file. Whatever the text
    leaves out gives a RuntimeWarning. `tasks` chooses some, as in "0-5".
    """
    path = Path(output) if isinstance(output, str | os.PathLike) else None
    ranges, options = [tasks] if tasks else (), {"raw": raw, "target": target}
    with disassembling(source, path, ranges, arrays, schema=schema, **options) as result:
        text = "".join(result.text)
        if not (output is None or isinstance(output, str | os.PathLike)):
            write_stream(output, [text.encode()], [result.file])
    for warning in result.warnings:
        if warning not in result.program.warnings:
            hint = "pass a path as `output`, or a dict as `arrays`"
            message = f"{result.program.path}: {warning.replace('pass -o', hint)}"
            warn(message, RuntimeWarning, stacklevel=2)
    return text


@contextmanager
def disassembling(
    source: Source | Program,
    output: Path | None,
    ranges: Sequence[str] = (),
    arrays: MutableMapping[str, Any] | None = None,
    *,
    schema: Overlays = (),
    **options: str | None,
) -> Iterator[Disassembly]:
    """Yield a disassembly. The files of an `output` appear once all the text is taken."""
    overlays = overlay_paths(schema)
    with opened(source, schema=overlays, **options) as (program, file), ExitStack() as stack:
        image, members = take_apart(program, file)
        warnings = list(losses(program, members))
        warnings += (each for stream in image.streams for each in _name_shared_buffers(stream))
        if program.anec:
            warnings += _keep_habits(program.anec, file, image, members[0])
        if len(chosen := tasks_in(program, ranges)) < len(program.tasks):
            members = _narrow(image, members, set(chosen))
            image.layout = lasting_habits(program.anec) if program.anec else {}
        stored = [region for region in image.regions if region.content]
        if output is None:
            places = {
                each: _place_in_source(each, file) if arrays is None else _add_array(each, arrays)
                for each in stored
            }
            if None in places.values():
                warnings.append("its constants were not saved; pass -o")
            yield Disassembly(
                program, file, len(chosen), _text(image, members, places), (), warnings
            )
            return
        # The text is entered first so that it appears last, and never names a missing file.
        draft = stack.enter_context(writing(output, _TEXT, [file]))
        files, places = list[Path](), {}
        for region in stored:
            digest = cast(FileRange, region.content).sha256()
            path = output.with_name(f"{output.stem.lstrip('.')}_{digest[:12]}.weights.bin")
            places[region] = f"{quoted(path.name)} sha256={digest}"
            if path not in files:
                files.append(path)
                _save_weights(path, cast(FileRange, region.content), digest, stack)

        def saved(pieces: Iterable[str]) -> Iterator[str]:
            for piece in pieces:
                draft.write(piece.encode())
                yield piece

        yield Disassembly(
            program, file, len(chosen), saved(_text(image, members, places)), files, warnings
        )


def _narrow(image: Image, members: list[list[Task]], chosen: set[Task]) -> list[list[Task]]:
    """Leave only some tasks in an image, as a program of their own, and return each stream's."""
    streams, kept = [], []
    for stream, tasks in zip(image.streams, members, strict=True):
        if own := [task for task in tasks if task in chosen]:
            streams.append(replace(stream, gaps={}))
            kept.append([*own[:-1], _as_last(own[-1], tasks[-1])])
    image.streams = streams
    return kept


def _as_last(task: Task, last: Task) -> Task:
    """Return a task that ends its stream as the real last one does."""
    ours, theirs = descriptor_of(task), descriptor_of(last)
    flag = last_flag(ours.layout.schema)
    kept = ["header.next_size", "header.live_outs", flag.name if flag else ""]
    values = {name: theirs.get(name) or 0 for name in kept}
    for name, events in CLOSING_EVENTS.items():
        values[name] = (ours.get(name) or 0) | (theirs.get(name) or 0) & events
    return with_descriptor(task, with_values(ours, values))


def _save_weights(path: Path, content: FileRange, digest: str, stack: ExitStack) -> None:
    """Write a file that the user did not name, so it may replace nothing but the same bytes."""
    if path.is_symlink():
        raise UsageError(f"{path}: it is a link; remove it, or give the output another name")
    kind = OutputKind(
        "these weights", ".bin", lambda old: FileRange(old, 0, old.size()).sha256() == digest
    )
    stack.enter_context(writing(path, kind)).writelines(content())


def _keep_habits(anec: Anec, file: Input, image: Image, tasks: Sequence[Task]) -> list[str]:
    """Give an image the layout of its .anec, and return a warning if the bytes would differ."""
    for _, region, _, tensor in image.bindings:
        extent = extent_of(tensor) if tensor else region.size
        if tiles_for(extent, anec.tile_bytes) * anec.tile_bytes == region.size:
            region.size = extent
    whole = replace(image, streams=[replace(image.streams[0], tasks=[each.raw for each in tasks])])
    image.layout = whole.layout = layout_of(anec, whole)
    comparison = _Comparison(file)
    containers.write(whole, containers.anec, cast(IO[bytes], comparison))
    if comparison.is_same and comparison.position == file.size():
        return []
    return ["the text leaves out bytes that are no part of its header, tasks or weights"]


class _Comparison(io.RawIOBase):
    """An output that stores nothing, and compares what it is given with a file."""

    def __init__(self, file: Input) -> None:
        self._file, self.position, self.is_same = file, 0, True

    def write(self, data: Any) -> int:
        self.is_same &= self._file.read(self.position, len(data)) == data
        self.position += len(data)
        return len(data)


def _name_shared_buffers(stream: StreamPlan) -> Iterator[str]:
    """Name each section that several slots share, since the text can say so only by that name."""
    firsts = dict[Region, Binding]()
    for binding in stream.bindings:
        region, first = binding.region, firsts.setdefault(binding.region, binding)
        if first is binding or region.content:
            continue
        if region.place in ("scratch", "weights"):
            region.names = region.names or SECTION_NAMES[region.place]
        elif not binding.tensor or binding.tensor != first.tensor:
            yield f"the text cannot say that slots {first.slot} and {binding.slot} share a buffer"


def _add_array(region: Region, arrays: MutableMapping[str, Any]) -> str:
    """Add a region's weights to `arrays`, and return their name."""
    assert isinstance(region.content, FileRange)
    name = f"{region.content.sha256()[:12]}.weights.bin"
    arrays[name] = b"".join(region.content())
    return name


def _place_in_source(region: Region, file: Input) -> str | None:
    """Return where weights lie in the program's own file, if that has a name to find it by."""
    assert isinstance(region.content, FileRange)
    if file.name == STDIN or not file.is_at(Path(file.name)) or not Path(file.name).is_file():
        return None
    span = f"start={region.content.start:#x} size={region.size:#x}"
    return f"{quoted(file.name)} {span} sha256={region.content.sha256()}"


def _text(
    image: Image, members: Sequence[Sequence[Task]], places: Mapping[Region, str | None]
) -> Iterator[str]:
    yield f"format_version {FORMAT_VERSION}\ntarget {image.schema.target}\n"
    printer = TaskPrinter(image.schema)
    declared: dict[str, Sequence[Binding]] = {}
    for stream, tasks in zip(image.streams, members, strict=True):
        lines = ["", " ".join(_procedure_items(stream))]
        if declared.get(stream.name) != stream.bindings:
            lines += (
                _declaration(each, stream, places.get(each.region)) for each in stream.bindings
            )
        if not declared and image.layout:
            lines.append(" ".join(["layout", *(f"{k}={v:#x}" for k, v in image.layout.items())]))
        if not declared and image.compiler:
            lines.append(" ".join(["compiler", *map(quoted, image.compiler)]))
        declared[stream.name] = stream.bindings
        yield "\n".join(lines) + "\n"
        yield from printer.stream(stream, tasks)


def _procedure_items(stream: StreamPlan) -> Iterator[str]:
    yield f"procedure {quoted(stream.name)}"
    if stream.segment != "__TEXT":
        yield f"segment={quoted(stream.segment)}"
    if stream.opener is not None:
        yield f"opener={int(stream.opener == OPENER) if stream.opener else 'none'}"
    if stream.gap:
        yield f"gap={stream.gap:#x}"


def _declaration(binding: Binding, stream: StreamPlan, place: str | None) -> str:
    slot, region, offset, tensor = binding
    items = [region.place, f"slot={'none' if slot is None else slot}"]
    if tensor:
        items.insert(1, quoted(tensor.name))
        items += [
            f"type={quoted(tensor.element_type)}",
            f"shape={'x'.join(map(str, tensor.shape))}",
        ]
        if tensor.strides != usual_strides(tensor.shape, tensor.element_type):
            items.append(f"strides={','.join(map(str, tensor.strides))}")
        if tensor.procedure != stream.name:
            items.append(f"procedure={quoted(tensor.procedure)}")
    if place:
        items.insert(1, place)
    elif not tensor or region.size != extent_of(tensor):
        items.append(f"size={region.size:#x}")
    items += [f"offset={offset:#x}"] if offset else []
    items += [f"section={quoted(','.join(region.names))}"] if region.names else []
    if region.content and not place:
        items.append(" # they were not saved, since the text went to no file")
    return " ".join(items)
