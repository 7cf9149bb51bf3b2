"""Reads the tasks, tensors and buffers of a .hwx, and accounts for every byte among the tasks."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.programs.containers.contents import (
    FIRST_TENSOR_SLOT,
    MAX_TASK_BYTES,
    SCRATCH_SLOT,
    UNNAMED_STREAM,
    WEIGHT_SLOT,
    Buffer,
    DecodedStreams,
    Section,
    Stream,
    Tensor,
    place_of,
)
from tdtools.programs.containers.hwx.structs import (
    BINDINGS,
    DIRECTIONS,
    ELEMENT_TYPES,
    MACH_HEADER,
    OUTPUT_SUFFIX,
    PROCEDURES,
    SHORT_NAME,
    TENSOR,
    TENSOR_FLAVOR,
    Command,
    LoadCommands,
)
from tdtools.programs.containers.hwx.symbols import element_types, stream_names
from tdtools.programs.containers.hwx.write import BUILDER
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.framing import (
    TaskSection,
    lost_at_end,
    lost_between,
    openers,
    opens_at,
    walk_linked,
    walk_packed,
)
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.registers.fields import WORD_BYTES

# Procedure commands, each with what it parses to, in the order of their addresses.
Procedures = list[tuple[Command, Any]]


def read_sections(schema: Schema, commands: LoadCommands, file: Input) -> DecodedStreams:
    """Return the streams of all the task sections."""
    sections = [(section, entry) for section, entry in commands.sections if section.holds_tasks]
    if not sections:
        raise FormatError("there is no __TEXT,__text section, so no tasks", MACH_HEADER.sizeof())
    if (total := sum(section.size for section, _ in sections)) > MAX_TASK_BYTES:
        limit = f"the limit is {MAX_TASK_BYTES >> 30} GiB"
        raise FormatError(f"the task sections claim {total} bytes; {limit}", sections[0][1].offset)
    decoded = DecodedStreams()
    procedures = _procedures(schema, commands, decoded)
    for section, entry in sorted(sections, key=lambda pair: pair[0].offset):
        if section.size and not section.offset:
            decoded.faults.append(FormatError(f"{section} has no bytes in the file", entry.offset))
            continue
        data = file.read(section.offset, section.size)
        if len(data) < section.size:
            cause = f"the file is cut off: {section} has {len(data)} of its {section.size} bytes"
            decoded.faults.append(FormatError(cause, file.size()))
        tasks = TaskSection(schema, data, section.offset)
        span = range(section.address, section.address + section.size)
        inside = [pair for pair in procedures if pair[1].address in span]
        procedures = [pair for pair in procedures if pair[1].address not in span]
        if inside:
            _read_procedures(decoded, tasks, section, inside)
        elif data:
            _read_without_procedures(decoded, tasks, section, stream_names(commands, file))
    for command, procedure in procedures:
        cause = f"a procedure starts at address {procedure.address:#x}, outside the task sections"
        decoded.faults.append(FormatError(cause, command.offset))
    decoded.check_address_limit()
    if not decoded.task_count:
        raise (decoded.faults or [FormatError("it holds no tasks", sections[0][0].offset)])[0]
    return decoded


def _procedures(schema: Schema, commands: LoadCommands, decoded: DecodedStreams) -> Procedures:
    flavor, struct = PROCEDURES[schema.framing]
    threads = commands.threads.get(flavor, [])
    if not threads and schema.procedure_commands:
        for framing, (other, _) in PROCEDURES.items():
            if other in commands.threads:
                cause = f"its procedures have {framing} framing, which {schema.target} has not"
                raise FormatError(cause, commands.threads[other][0].offset)
        decoded.warnings.append("it has no procedure command to check its task count against")
    procedures = [(command, command.parse_thread(struct)) for command in threads]
    return sorted(procedures, key=lambda pair: pair[1].address)


def _read_procedures(
    decoded: DecodedStreams, tasks: TaskSection, section: Section, procedures: Procedures
) -> None:
    origins = [(procedure.address - section.address) // WORD_BYTES for _, procedure in procedures]
    decoded.check_unused(tasks, 0, origins[0])
    for (command, procedure), origin, following in zip(
        procedures, origins, [*origins[1:], None], strict=True
    ):
        stream = Stream(command.string(procedure.name_offset), section.offset, procedure.slots)
        limit = len(tasks.words) if following is None else min(following, len(tasks.words))
        if (procedure.address - section.address) % WORD_BYTES or origin == following:
            cause = f"procedure {stream.name} starts inside a word, or where another does"
            decoded.faults.append(FormatError(cause, command.offset))
        elif decoded.add_stream(stream, _walk(tasks, origin, limit, procedure)):
            decoded.check_unused(tasks, max(origin, stream.end), following)
            if len(stream.tasks) != procedure.task_count:
                counts = f"{procedure.task_count}, but its stream has {len(stream.tasks)}"
                cause = f"procedure {stream.name} gives a task count of {counts}"
                decoded.faults.append(FormatError(cause, command.offset))


def _walk(tasks: TaskSection, origin: int, limit: int, procedure: Any) -> Iterator[Descriptor]:
    if tasks.schema.framing == "linked":
        yield from walk_linked(tasks, origin, limit, procedure.first_words_minus_one + 1)
        return
    end = origin + procedure.stream_words
    yield from walk_packed(tasks, origin, min(end, limit))
    if end > limit:
        cause = f"a stream claims {procedure.stream_words} words, but has room for {limit - origin}"
        raise tasks.fault(origin, cause)


def _read_without_procedures(
    decoded: DecodedStreams, tasks: TaskSection, section: Section, names: dict[int, str]
) -> None:
    """Read a section that no command points into. Openers divide it, and symbols name it."""
    limit = len(tasks.words)
    fallback = UNNAMED_STREAM if section.segment == "__TEXT" else section.segment
    if tasks.schema.framing == "linked":
        if tasks.first_non_zero(0, limit + 1) is None:
            decoded.faults += lost_at_end(tasks, 0)
            return
        stream = Stream(names.get(section.address, fallback), section.offset)
        if decoded.add_stream(stream, walk_linked(tasks, 0, limit, None)):
            decoded.check_unused(tasks, stream.end)
            decoded.faults += lost_at_end(tasks, stream.end)
        return
    starts = {(address - section.address) // WORD_BYTES: name for address, name in names.items()}
    for start, name in starts.items():
        if 0 <= start < section.size // WORD_BYTES and not opens_at(tasks, start):
            decoded.faults.append(
                tasks.fault(start, f"stream {name} should open here, but does not")
            )
    whole = Stream(fallback, section.offset)
    if decoded.add_stream(whole, walk_packed(tasks, 0, limit)):
        decoded.check_unused(tasks, limit)
        decoded.faults += lost_between(tasks, whole.tasks, named=bool(starts))
        decoded.faults += lost_at_end(tasks, whole.end)
    decoded.streams.pop()
    decoded.streams += _split_at_openers(whole, tasks, starts)


def _split_at_openers(whole: Stream, tasks: TaskSection, names: dict[int, str]) -> list[Stream]:
    parts: list[Stream] = []
    end = 0
    for task in whole.tasks:
        # Take the last one before this task, since an empty stream may come first.
        opener = max(openers(tasks, end, task.start), default=None)
        if opener is not None or not parts:
            unnamed = f"{whole.name}.{len(parts)}" if parts else whole.name
            parts.append(Stream(names.get(opener or 0, unnamed), whole.offset))
        parts[-1].tasks.append(task)
        end = task.start + task.layout.size
    return parts


def read_io_tensors(
    commands: LoadCommands, file: Input, warn: Callable[[str], None]
) -> tuple[Tensor, ...]:
    """Return the inputs and outputs. One that cannot be read is only a warning."""
    named_types = cache(lambda: element_types(commands, file))
    tensors = []
    for command in commands.threads.get(TENSOR_FLAVOR, []):
        try:
            raw = command.parse_thread(TENSOR)
            names = command.string(raw.name_offset), command.string(raw.procedure_offset)
        except FormatError as error:
            warn(f"a tensor is left out: {error.message}")
            continue
        direction = DIRECTIONS.get(raw.direction, f"direction {raw.direction}")
        types = ELEMENT_TYPES if raw.element_type in ELEMENT_TYPES else named_types()
        kind = types.get(raw.element_type, f"type {raw.element_type}")
        tensors.append(Tensor(*names, direction, kind, tuple(raw.shape), tuple(raw.strides)))
    return tuple(tensors)


def read_buffers(
    commands: LoadCommands,
    streams: Sequence[Stream],
    tensors: Iterable[Tensor],
    warn: Callable[[str], None],
) -> None:
    """Tell each stream what its base slots point into."""
    sections = sorted(
        (section for section, _ in commands.sections if section.size and place_of(section)),
        key=lambda section: section.address,
    )
    names, full_names = _bound_names(commands, warn), _full_names(commands)
    by_name: dict[str, dict[tuple[str, str], Tensor]] = {}
    for tensor in tensors:
        by_name.setdefault(tensor.name, {})[tensor.procedure, tensor.direction] = tensor

    def buffer_at(address: int, procedure: str) -> Buffer | None:
        below = bisect_right(sections, address, key=lambda section: section.address)
        if not address or not below:
            return None
        section = sections[below - 1]
        place, offset = place_of(section), address - section.address
        if place is None or offset >= section.size:
            return None
        name = names.get(address, names.get(section.address))
        # Newer compilers leave the suffix out of the binding, but not out of the tensor's name.
        if place == "output" and f"{name}{OUTPUT_SUFFIX}" in by_name:
            name = f"{name}{OUTPUT_SUFFIX}"
        elif name not in by_name:
            name = full_names.get((procedure, name), name)
        # Procedures may each have a tensor of this name, and state has no one direction.
        named = by_name.get(name or "", {})
        tensor = named.get((procedure, place)) or next(
            (each for each in named.values() if each.procedure == procedure or len(named) == 1),
            None,
        )
        return Buffer(place, name, section, offset, tensor)

    # An h19 file has no table of slots, but one that tdtools built has the usual ones.
    usual = dict(enumerate(names, FIRST_TENSOR_SLOT))
    others = [each for each in sections if place_of(each) in ("weights", "scratch")]
    usual |= {WEIGHT_SLOT if s.holds_weights else SCRATCH_SLOT: s.address for s in others}
    is_usual = read_compiler(commands)[0] == BUILDER and len(usual) == len(names) + len(others)
    for stream in streams:
        stream.are_inferred = not stream.slots
        addresses = dict(enumerate(stream.slots))
        if not addresses and is_usual and len(streams) == 1:
            addresses = usual
        found = ((slot, buffer_at(addresses[slot], stream.name)) for slot in sorted(addresses))
        stream.buffers = {slot: buffer for slot, buffer in found if buffer}


def _bound_names(commands: LoadCommands, warn: Callable[[str], None]) -> dict[int, str]:
    """Return the names of inputs and outputs, by the address of their section."""
    names = {}
    for command in commands.bindings:
        try:
            binding = command.parse(BINDINGS[command.kind]).fields
            names[binding.address] = command.string(binding.name_offset)
        except FormatError as error:
            warn(f"an input or output has no name: {error.message}")
    return names


def _full_names(commands: LoadCommands) -> dict[tuple[str, str | None], str]:
    """Return the names of the tensors that have a short one too, by procedure and short name."""
    names: dict[tuple[str, str | None], str] = {}
    for command in commands.threads.get(TENSOR_FLAVOR, []):
        with suppress(FormatError):
            short = command.string(command.parse_thread(SHORT_NAME).name_offset)
            raw = command.parse_thread(TENSOR)
            names[command.string(raw.procedure_offset), short] = command.string(raw.name_offset)
    return names


def read_compiler(commands: LoadCommands) -> tuple[str | None, tuple[str, ...]]:
    """Return the compiler's name and version, and its flags."""
    lines = [line for line in map(str.strip, commands.identity.splitlines()) if line]
    flags = tuple(line for line in lines if line.startswith("-"))
    compiler = next((line for line in lines if not line.startswith(("ANEC v", "-"))), None)
    return compiler, flags
