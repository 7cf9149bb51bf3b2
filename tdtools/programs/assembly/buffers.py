"""Reads the lines that declare a stream's buffers and tensors, and gives those their slots."""

import re
from itertools import count
from typing import NamedTuple, cast

from tdtools.errors import BuildError, did_you_mean
from tdtools.programs.assembly.conventions import usual_strides
from tdtools.programs.assembly.syntax import Directive
from tdtools.programs.containers.contents import (
    FIRST_TENSOR_SLOT,
    SCRATCH_SLOT,
    WEIGHT_SLOT,
    BufferPlace,
    Section,
    Tensor,
    place_of,
)
from tdtools.programs.containers.hwx.structs import ELEMENT_TYPES
from tdtools.programs.containers.image import Binding, Region, StreamPlan, extent_of
from tdtools.programs.operations.lanes import whole_lines
from tdtools.programs.parts import FileRange

_LAST_SLOT = 0xFF
_FIRST_WORDS = {"input": "a name", "output": "a name", "weights": "a file"}
_KEYS_OF_A_NAME = ("type", "shape", "strides", "procedure", "start", "sha256")
_TYPES = {name: name for name in ELEMENT_TYPES.values()}


class Placed(NamedTuple):
    """A tensor that begins `offset` bytes from a slot's address."""

    tensor: Tensor
    slot: int
    offset: int = 0


class Buffers:
    """What the slots of one stream point into. `regions` are those of the whole text.

    A procedure's later stream has the slots of its `earlier` one, unless it declares any.
    """

    def __init__(
        self, stream: StreamPlan, regions: dict[object, Region], earlier: "Buffers | None" = None
    ) -> None:
        self._stream, self._regions, self._inherits = stream, regions, bool(earlier)
        self._bindings: list[Binding] = list(earlier._bindings) if earlier else []
        self._in_scratch: dict[str, Placed] = dict(earlier._in_scratch) if earlier else {}
        self._by_slot = {each.slot: each for each in self._bindings if each.slot}
        self._tensors = {
            (e.tensor.name, e.region.place): e.tensor for e in self._bindings if e.tensor
        }
        self._untyped: list[int] = []  # the positions of the tensors whose slot was not typed
        stream.bindings = self._bindings

    def declare(self, line: Directive, content: FileRange | None = None) -> Binding:
        """Bind a slot to an input, an output, scratch memory or weights."""
        if self._inherits:
            for each in (self._bindings, self._in_scratch, self._by_slot, self._tensors):
                each.clear()
        self._inherits, place = False, cast(BufferPlace, line.keyword)
        if not line.words and (key := next(filter(line.text, _KEYS_OF_A_NAME), None)):
            raise BuildError(f"{key}= needs {_FIRST_WORDS[place]} before it")
        slot, tensor = self._slot(line), None
        if place in ("input", "output") and line.words:
            tensor = _tensor(line, self._stream.name)
            is_another = self._tensors.setdefault((tensor.name, place), tensor) != tensor
            if is_another or tensor.name in self._in_scratch:
                raise BuildError(f"there is another {place} or tensor named {tensor.name}")
        size = content.size if content else line.number("size", tensor and extent_of(tensor))
        if size is None:
            choices = filter(None, [_FIRST_WORDS.get(place), "size=BYTES"])
            raise BuildError(f"{place} needs {', or '.join(choices)}")
        names = _section_names(line)
        # Lines mean one buffer if they name the same bytes, tensor or section, or else one slot.
        identity = place, size, names, content or tensor or names or slot
        region = self._regions.setdefault(identity, Region(place, size, content, names))
        if tensor and line.text("slot") is None:
            self._untyped.append(len(self._bindings))
        self._bindings.append(Binding(slot, region, line.number("offset", 0, size), tensor))
        if slot:
            self._by_slot[slot] = self._bindings[-1]
        return self._bindings[-1]

    def _slot(self, line: Directive) -> int | None:
        if line.text("slot", "").lower() == "none":
            return None
        free = next(slot for slot in count(FIRST_TENSOR_SLOT) if slot not in self._by_slot)
        usual = {"scratch": SCRATCH_SLOT, "weights": WEIGHT_SLOT}.get(line.keyword, free)
        slot: int = line.number("slot", usual, _LAST_SLOT)
        if slot > _LAST_SLOT:
            raise BuildError(f"no slot is left for this {line.keyword}; the last is {_LAST_SLOT}")
        if slot == 0 or slot in self._by_slot:
            owner = f"an earlier line's {self._by_slot[slot].region.place}" if slot else "the tasks"
            raise BuildError(f"slot {slot} is taken already, by {owner}")
        return slot

    def growable(self, place: BufferPlace, slot: int | None = None) -> Binding:
        """Return the weights or scratch memory in a slot, or else the first, or else new ones."""
        bound = [each for each in self._by_slot.values() if each.region.place == place]
        if not bound:
            self._inherits = False
            return self.declare(Directive(place, [], [("size", "0")]))
        return next((each for each in bound if each.slot == slot), bound[0])

    def add_tensor(self, line: Directive) -> None:
        """Lay a tensor out behind all that scratch memory holds."""
        tensor = _tensor(line, self._stream.name)
        if tensor.name in self._in_scratch or self._named(tensor.name):
            raise BuildError(f"there is another tensor named {tensor.name}")
        slot, region, start, _ = self.growable("scratch")
        offset = whole_lines(region.size - start)
        region.size = start + offset + extent_of(tensor)
        self._in_scratch[tensor.name] = Placed(tensor, slot or 0, offset)

    def put_outputs_first(self) -> bool:
        """Renumber the tensors with no typed slot, as Linux expects. Say whether any moved."""
        slots = sorted(self._bindings[at].slot or 0 for at in self._untyped)
        positions = sorted(self._untyped, key=lambda at: self._bindings[at].region.place == "input")
        for at, slot in zip(positions, slots, strict=True):
            self._by_slot[slot] = self._bindings[at] = self._bindings[at]._replace(slot=slot)
        return positions != self._untyped

    def placed(self, name: str, port: str) -> Placed:
        """Return the tensor of a name. If an input and an output share it, the port chooses."""
        if name in self._in_scratch:
            return self._in_scratch[name]
        found = self._named(name)
        if not found:
            known = [*self._in_scratch, *(name for name, _ in self._tensors)]
            hint = did_you_mean(name, known) or "; declare it as an input, an output or a tensor"
            raise BuildError(f"{port}: no tensor with a slot is named {name}{hint}")
        outputs = [each for each in found if each.tensor.direction == "output"]
        if port == "dst" and not outputs:
            raise BuildError(
                f"dst: {name} is an input; declare a tensor or an output for the result"
            )
        return (
            outputs[0] if port == "dst" else next((e for e in found if e not in outputs), found[0])
        )

    def _named(self, name: str) -> list[Placed]:
        tensors = ((each.tensor, slot) for slot, each in self._by_slot.items())
        return [Placed(tensor, slot) for tensor, slot in tensors if tensor and tensor.name == name]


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
