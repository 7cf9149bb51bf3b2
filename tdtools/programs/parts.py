"""Takes a decoded program apart, into the image from which a container is written."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from tdtools import wording
from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.programs.containers.bare import CONSTANT_ALIGNMENT
from tdtools.programs.containers.contents import (
    SECTION_NAMES,
    TASK_SLOT,
    Section,
    Stream,
    place_of,
)
from tdtools.programs.containers.image import (
    Binding,
    Image,
    Region,
    StreamPlan,
)
from tdtools.programs.descriptors.framing import LINK_ALIGNMENT, OPENER, ZERO_OPENER
from tdtools.programs.program import Program, Task, buffers_of, stream_of

_TENSORS = ("input", "output")


@dataclass(frozen=True)
class FileRange:
    """Bytes of an open file, as the content of a region."""

    file: Input
    start: int
    size: int

    def __call__(self) -> Iterator[bytes]:
        return self.file.chunks(self.start, self.start + self.size)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self():
            digest.update(chunk)
        return digest.hexdigest()


def take_apart(program: Program, file: Input) -> tuple[Image, list[list[Task]]]:
    """Return a program's image, and the tasks of each stream. The image's own are left empty."""
    sections = program.sections or [each.section for each in buffers_of(program.tasks[0]).values()]
    regions = {each: _region(program, each, file) for each in sections if place_of(each)}
    plans, members = [], []
    for _, group in groupby(program.tasks, key=lambda task: id(stream_of(task))):
        tasks = list(group)
        plan = StreamPlan(
            tasks[0].procedure, [], bindings=_bindings(program, stream_of(tasks[0]), regions)
        )
        plan.segment = _segment(program, tasks[0])
        plan.layers = dict(stream_of(tasks[0]).layers)
        for part, own in _framed(program, file, plan, tasks):
            plans.append(part)
            members.append(own)
    image = Image(program.schema, plans)
    if program.container == "bare":
        end = program.tasks[-1].offset + program.tasks[-1].size
        if not regions and end < file.size():
            image.layout = {"padding": file.size() - end}
        elif any(each.offset == end and end % CONSTANT_ALIGNMENT for each in regions):
            image.layout = {"gap": 0}  # the padding is not zero, and is kept with the weights
    elif program.container == "hwx":
        image.compiler = (program.compiler or "", *program.flags)
        bound = set(image.regions)
        unbound = (r for r in regions.values() if r.place == "weights" and r not in bound)
        plans[0].bindings = [*plans[0].bindings, *(Binding(None, region) for region in unbound)]
    return image, members


def losses(program: Program, members: list[list[Task]]) -> Iterator[str]:
    """Yield the program's own warnings, and what its image leaves out."""
    yield from program.warnings
    empty = {section.address for section in program.sections if not section.size}
    left_out = {
        slot
        for first, *_ in members
        for slot, buffer in first.slots.items()
        if slot != TASK_SLOT
        and (buffer.place == "tasks" if buffer else stream_of(first).slots[slot] not in empty)
    }
    if left_out:
        slots = wording.ranges(sorted(left_out))
        yield f"slots that hold no tensor, weights or scratch memory are left out: {slots}"


def _region(program: Program, section: Section, file: Input) -> Region:
    place, names = place_of(section) or "scratch", (section.segment, section.name)
    region = Region(place, section.size, names=None if names == SECTION_NAMES[place] else names)
    if place == "weights" and section.offset and section.size:
        # Some converters put the weights beside the place where the driver looks for them.
        start = program.anec.stored_weights if program.anec else section.offset
        if file.size() < start + section.size:
            raise FormatError("it is cut off before the end of its weights", file.size())
        region.content = FileRange(file, start, section.size)
    return region


def _segment(program: Program, task: Task) -> str:
    sections = (each for each in program.sections if each.holds_tasks)
    return next((s.segment for s in sections if 0 <= task.offset - s.offset < s.size), "__TEXT")


def _bindings(program: Program, stream: Stream, regions: dict[Section, Region]) -> list[Binding]:
    """Return a stream's tensors in the file's order, and then its other buffers."""
    bound = [
        Binding(
            slot,
            regions[buffer.section],
            buffer.offset,
            buffer.tensor if buffer.place in _TENSORS else None,
        )
        for slot, buffer in stream.buffers.items()
        if buffer.place != "tasks"
    ]
    others = {procedure.name for procedure in program.procedures} - {stream.name}
    tensors = []
    for tensor in (each for each in program.tensors if each.procedure not in others):
        tensors += [each for each in bound if each.tensor == tensor] or [Binding.unbound(tensor)]
    return tensors + [binding for binding in bound if binding not in tensors]


def _framed(
    program: Program, file: Input, plan: StreamPlan, tasks: list[Task]
) -> Iterator[tuple[StreamPlan, list[Task]]]:
    """Yield a stream with the gaps between its tasks. A bare one may hold several openers."""
    is_linked, is_exact = program.schema.framing == "linked", program.container != "hwx"
    alignment = LINK_ALIGNMENT if is_linked else len(OPENER)
    own: list[Task] = []
    gaps: dict[int, int] = {}
    origin = end = stream_of(tasks[0]).offset if is_exact else tasks[0].offset
    for task in tasks:
        gap = task.offset - end
        if is_exact and not is_linked and (not own or gap >= alignment):
            before, found, after = file.read(end, gap).rpartition(OPENER)
            if found and own:
                yield replace(plan, gaps=gaps), own
                own, gaps = [], {}
            if not own:
                opener = found or after[: len(OPENER)]
                usual = OPENER if program.container == "bare" else ZERO_OPENER
                plan = replace(plan, opener=None if opener == usual else opener, gap=len(before))
                origin, gap = task.offset, gap - len(before + opener)
                end = origin - gap
        if gap != (origin - end) % alignment:
            gaps[len(own)] = gap
        own.append(task)
        end = task.offset + task.size
    yield replace(plan, gaps=gaps), own
