"""Chooses the tasks to cut, and writes the program in which they are cut."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate

from tdtools import notch
from tdtools.files import Input
from tdtools.programs.containers.anec.write import lasting_habits
from tdtools.programs.containers.contents import Buffer, Section
from tdtools.programs.containers.image import Image
from tdtools.programs.parts import FileRange, take_apart
from tdtools.programs.program import Program, Task, buffers_of
from tdtools.programs.split.check import check_split
from tdtools.programs.split.pieces import UncuttableTaskError, pieces_of
from tdtools.programs.split.tasks import encoded
from tdtools.programs.split.weights import Cut, Relayout, lie_end_to_end, other_readers
from tdtools.programs.writing.output import ContainerName, Output, own_container, write_copy
from tdtools.programs.writing.save import Written, save


class Rewrite:
    """The `cuts` of some tasks of a program, and the `reasons` why the others of them have none.

    A cut is `copied` if its weights are stored twice, which needs `copy_shared`.
    """

    def __init__(
        self, program: Program, tasks: Iterable[Task], profile: notch.Profile, copy_shared: bool
    ) -> None:
        self._program, self._profile = program, profile
        self.cuts: dict[Task, Cut] = {}
        self.reasons: dict[Task, str] = {}
        for task in tasks:
            try:
                self.cuts[task] = Cut.of(task, pieces_of(task, profile))
            except UncuttableTaskError as error:
                self.reasons[task] = str(error)
        readers = other_readers(program.tasks, self.cuts)
        moved, self.copied = dict[Cut, None](), dict[Cut, None]()
        for task, cut in list(self.cuts.items()):
            is_stored = (
                cut.section and cut.section.holds_weights and cut.span.stop <= cut.section.size
            )
            if is_stored and cut not in readers and lie_end_to_end(cut.lanes):
                moved[cut] = None
            elif not cut.kernel.header_bytes:  # its pieces can read their slices where they lie
                continue
            elif is_stored and copy_shared:
                self.copied[cut] = None
            else:
                self.reasons[task] = _why_fixed(readers.get(self.cuts.pop(task)), bool(is_stored))
        by_section = defaultdict[Section | None, list[Cut]](list)
        for cut in dict.fromkeys(self.cuts.values()):
            by_section[cut.section].append(cut)
        self._relayouts = {
            section: Relayout(
                section.size if section else sys.maxsize,  # a bare stream gives no size
                filter(moved.__contains__, cuts),
                filter(self.copied.__contains__, cuts),
            )
            for section, cuts in by_section.items()
        }

    @property
    def added_bytes(self) -> int:
        return sum(new.size - old.size for old, new in self._relayouts.items() if old)

    def count(self, task: Task) -> int:
        """Return how many tasks a task becomes."""
        return len(self.cuts[task].pieces) if task in self.cuts else 1

    def write(self, file: Input, output: Output, container: ContainerName | None) -> Written:
        """Write the new program. Raises BuildError if it does not pass its check."""
        program = self._program
        if not self.cuts:
            copy = write_copy(
                program,
                file,
                output,
                container,
                lambda draft: draft.writelines(file.chunks(0, file.size())),
            )
            return Written(copy)
        image, members = take_apart(program, file)
        image.layout = lasting_habits(program.anec) if program.anec else image.layout
        for stream, tasks in zip(image.streams, members, strict=True):
            starts = list(accumulate(map(self.count, tasks), initial=0))
            stream.tasks, stream.gaps = list(encoded(tasks, starts, self.cuts, self._relayouts)), {}
            stream.layers = {
                at: task.layers
                for task, start in zip(tasks, starts, strict=False)
                for at in range(start, start + self.count(task))
                if task.layers
            }
        self._move_weights(image, [buffers_of(tasks[0]) for tasks in members])
        wholes = [task for task in program.tasks for _ in range(self.count(task))]
        check = partial(check_split, program, wholes, self._relayouts, self._profile)
        return save(image, output, own_container(program, container), [file], check)

    def _move_weights(self, image: Image, buffers: list[Mapping[int, Buffer]]) -> None:
        regions = {}
        for stream, by_slot in zip(image.streams, buffers, strict=True):
            bindings = []
            for binding in stream.bindings:
                buffer = by_slot.get(binding.slot or -1)
                if (
                    buffer
                    and buffer.place == "weights"
                    and (relayout := self._relayouts.get(buffer.section))
                ):
                    regions[binding.region] = relayout
                    binding = binding._replace(offset=relayout.moved(binding.offset))
                bindings.append(binding)
            stream.bindings = bindings
        for region, relayout in regions.items():
            region.size = relayout.size
            if isinstance(region.content, FileRange):
                region.content = partial(relayout.chunks, region.content)


def _why_fixed(reader: Task | None, is_stored: bool) -> str:
    cause = "each piece needs a copy of the table or palette in its lanes"
    if not is_stored:
        return f"{cause}, but the file does not hold its weights"
    why = (
        f"task {reader.index} needs its weights whole"
        if reader
        else "its lanes do not lie end to end"
    )
    return f"{cause}, but {why}; split with `copy_shared` to store the weights twice"
