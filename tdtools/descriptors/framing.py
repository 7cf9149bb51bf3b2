"""What both framings share: finding one task's packets, and accounting for the bytes between."""

import re

from tdtools.descriptors.descriptor import Descriptor, words_of
from tdtools.descriptors.generations import Schema
from tdtools.descriptors.layouts import Layout
from tdtools.errors import FormatError
from tdtools.registers.fields import WORD_BYTES

_NON_ZERO = re.compile(rb"[^\0]")


class TaskSection:
    """Bytes that hold tasks, and where they lie in the file. Positions count words."""

    def __init__(self, schema: Schema, data: bytes, offset: int) -> None:
        self.schema = schema
        self.data = data
        self.offset = offset
        self.words = words_of(data)
        self._extension_at = schema.header_position("dependency_enable")
        self._extension = schema.values["header.dependency_enable"].read
        self._read_head = schema.packets.read_head
        self._recent: dict[tuple[int, int], Layout] = {}
        self._heads: dict[Layout, object] = {}

    def fault(self, position: int, cause: str) -> FormatError:
        """Return the error for a fault at a position."""
        return FormatError(cause, self.offset + position * WORD_BYTES)

    def header_size(self, start: int, limit: int) -> int:
        """Return the words in the header of the task at `start`, with the optional one if any."""
        fixed = self.schema.header_words
        if start + fixed > limit:
            raise self.fault(start, f"a task's {fixed}-word header is cut off")
        return fixed + bool(self._extension(self.words[start + self._extension_at]))

    def span(self, position: int) -> int:
        """Return the number of words in the packet whose head is at `position`."""
        return 1 + len(self._read_head(self.words[position]).addresses)

    def task(self, start: int, size: int, limit: int) -> Descriptor:
        """Return the task of `size` words at `start`, which packets must fill exactly."""
        end = start + size
        if end > limit:
            remaining = max(limit - start, 0) * WORD_BYTES
            cause = f"a task of {size * WORD_BYTES} bytes is cut off: only {remaining} remain"
            raise self.fault(start, cause)
        header = self.header_size(start, limit)
        if header > size:
            raise self.fault(start, f"a task of {size} words is shorter than its header")
        # Checking the heads of the last task of this size is quicker than following them anew.
        layout = self._recent.get((header, size))
        if layout is None or layout.pick_heads(self.words[start:end]) != self._heads[layout]:
            layout = self._recent[header, size] = self._follow_heads(start, header, end)
            self._heads[layout] = layout.pick_heads(self.words[start:end])
        return Descriptor(layout, self.words, start)

    def _follow_heads(self, start: int, header: int, end: int) -> Layout:
        key, position = [header], start + header
        while position < end:
            head, span = self.words[position], self.span(position)
            if position + span > end:
                raise self.fault(
                    position, f"the packet with head {head:#x} runs past its task's end"
                )
            key.append(head)
            position += span
        return self.schema.layout(tuple(key))

    def first_non_zero(self, start: int, end: int) -> int | None:
        """Return the position of the first word from `start` up to `end` that is not zero."""
        match = _NON_ZERO.search(self.data, start * WORD_BYTES, end * WORD_BYTES)
        return match and match.start() // WORD_BYTES

    def unaccounted(self, position: int) -> FormatError:
        """Return the error for bytes that belong to no task."""
        return self.fault(position, "non-zero bytes that no task accounts for")
