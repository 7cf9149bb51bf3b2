"""Replaces layers by their pieces in a package's specification. All else is left as it is."""

import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate, count, groupby, pairwise
from typing import NamedTuple

from tdtools.models.coreml import constants, mil
from tdtools.models.coreml.constants import Computed, Literal
from tdtools.models.coreml.library import Message
from tdtools.models.coreml.slices import Slice
from tdtools.planning.survey import Site

# A part of an axis, from 0 to 1, so that it fits a weight and its scales alike.
Span = tuple[Fraction, Fraction]

# The file that a piece's value names until it is saved. Its offset counts the cuts.
UNSAVED = "@unsaved"


class Cut(NamedTuple):
    """A piece that is yet to be taken from a file of weights. With no `part`, it is zeros of the
    blob's type and size."""

    file: str
    offset: int
    part: Slice | None
    is_flat: bool = False


def rewrite(sites: Iterable[Site]) -> list[Cut]:
    """`sites` are in the order of the survey. Those without pieces are passed over."""
    cuts: list[Cut] = []
    for _, group in groupby(sites, key=lambda site: site.function):
        if chosen := [site for site in group if site.advice.pieces]:
            editor = _Editor(chosen[0].definition, cuts)
            for site in reversed(chosen):  # so that the earlier positions hold
                editor.replace(site)
            editor.remove_unread()
    return cuts


class _Editor:
    """Edits one function."""

    def __init__(self, function: Message, cuts: list[Cut]) -> None:
        self._function = function
        self._cuts = cuts
        self._names = _names_in(function)
        self._superseded: set[str] = set()
        self._new: list[Message] = []

    def replace(self, site: Site) -> None:
        op, pieces = site.block.operations[site.position], site.advice.pieces or ()
        edges = (Fraction(edge, sum(pieces)) for edge in accumulate(pieces, initial=0))
        build = self._concatenated if site.advice.axis == "out" else self._summed
        last = build(site, op, list(pairwise(edges)))
        mil.set_name(last, site.name)
        op.CopyFrom(last)
        while self._new:
            site.block.operations.insert(site.position, self._new.pop())

    def remove_unread(self) -> None:
        """Drop the whole weights, now that nothing reads them."""
        blocks = list(mil.with_nested(mil.bodies(self._function)))
        reads = Counter(name for block in blocks for name in block.outputs)
        reads.update(n for block in blocks for op in block.operations for n in mil.names_read(op))
        for block in reversed(blocks):
            for position, op in reversed(list(enumerate(block.operations))):
                name = op.outputs[0].name if op.outputs else None
                if name in self._superseded and not reads[name]:
                    reads.subtract(mil.names_read(op))
                    del block.operations[position]

    def _concatenated(self, site: Site, op: Message, spans: Sequence[Span]) -> Message:
        dense, result = site.dense, op.outputs[0]
        # A vector has no axis of rows, in the operand or in the result.
        is_vector = len(mil.shape_of(site.source)) == 1
        axis = (-1 if is_vector else dense.result_axis) % len(mil.shape_of(result))
        parts = []
        for span, size in zip(spans, site.advice.pieces or (), strict=True):
            piece = self._with_weight(site, op, span)
            piece.outputs[0].CopyFrom(mil.resized(result, axis, size))
            if dense.bias:
                self._cut_operand(piece, "bias", dense.bias, 0, span)
            parts += self._add(piece, f"{result.name}_piece")
        return mil.operation(
            "concat",
            [result],
            values=parts,
            axis=self._const(mil.literal("INT32", (), ints=[axis]), f"{result.name}_axis"),
            interleave=self._const(
                mil.literal("BOOL", (), bools=[False]), f"{result.name}_interleave"
            ),
        )

    def _summed(self, site: Site, op: Message, spans: Sequence[Span]) -> Message:
        result, bias = op.outputs[0], site.dense.bias
        parts: list[str] = []
        # Only the first piece adds the bias, but coremltools never writes a linear without one.
        zeros = None
        if op.type == "linear" and isinstance(bias, Computed):
            zeros = self._const(self._zeros_like(bias), f"{result.name}_no_bias")
        for span, source in zip(spans, self._split_source(site, result.name), strict=True):
            piece = self._with_weight(site, op, span)
            mil.bind(piece, site.dense.source, source)
            if parts and zeros:
                mil.bind(piece, "bias", *zeros)
            elif parts and "bias" in piece.inputs:
                del piece.inputs["bias"]
            parts += self._add(piece, f"{result.name}_piece")
        total = parts[:1]
        for part in parts[1:-1]:
            total = self._add(
                mil.operation("add", [result], x=total, y=[part]), f"{result.name}_sum"
            )
        return mil.operation("add", [result], x=total, y=parts[-1:])

    def _zeros_like(self, bias: Computed) -> Message:
        """In the file of weights if the bias is, so that functions share them."""
        if bias.op.type != "const" or not bias.bulk.value.HasField("blobFileValue"):
            return mil.zeros(mil.element_of(bias.op.outputs[0]), bias.shape[0])
        value = mil.copy(bias.bulk.value)
        self._defer(value.blobFileValue, None)
        return value

    def _split_source(self, site: Site, stem: str) -> list[str]:
        pieces, rank = site.advice.pieces or (), len(mil.shape_of(site.source))
        axis = site.dense.source_axis % rank
        sizes = mil.literal("INT32", (len(pieces),), ints=pieces)
        split = mil.operation(
            "split",
            [mil.resized(site.source, axis, size) for size in pieces],
            x=[site.source.name],
            split_sizes=self._const(sizes, f"{stem}_sizes"),
            axis=self._const(mil.literal("INT32", (), ints=[axis]), f"{stem}_axis"),
        )
        return self._add(split, f"{stem}_input")

    def _with_weight(self, site: Site, op: Message, span: Span) -> Message:
        dense, piece = site.dense, mil.copy(op)
        axis = dense.weight_axes[site.advice.axis]
        self._cut_operand(piece, dense.parameter, dense.weight, axis, span)
        return piece

    def _cut_operand(
        self, op: Message, parameter: str, whole: constants.Constant, axis: int, span: Span
    ) -> None:
        if isinstance(whole, Computed):
            mil.bind(op, parameter, *self._cut_computed(whole, axis, span))
        elif parameter in op.attributes:
            self._cut_literal(op.attributes[parameter], whole, axis, span)
        else:
            self._cut_literal(op.inputs[parameter].arguments[0].value, whole, axis, span)

    def _cut_computed(self, whole: Computed, axis: int, span: Span) -> list[str]:
        piece, output = mil.copy(whole.op), whole.op.outputs[0]
        piece.outputs[0].CopyFrom(
            mil.resized(output, axis, int(whole.shape[axis] * (span[1] - span[0])))
        )
        for name, inner_axis in constants.aligned(whole, axis):
            self._cut_operand(piece, name, whole.operands[name], inner_axis, span)
        if constants.has_flat_indices(piece):
            shape = mil.shape_of(piece.outputs[0])
            mil.set_elements(piece.attributes["shape"], struct.pack(f"<{len(shape)}I", *shape))
        self._superseded.add(output.name)
        return self._add(piece, f"{output.name}_piece")

    def _cut_literal(self, value: Message, whole: Literal, axis: int, span: Span) -> None:
        """`value` is a copy of the whole's, and becomes the piece's."""
        part = Slice(whole.shape, whole.bits, axis, *(int(whole.shape[axis] * end) for end in span))
        is_flat = whole.shape != mil.shape_of(value)
        size = (0, -(-part.kept_bits // 8)) if is_flat else (axis, part.stop - part.start)
        value.CopyFrom(mil.resized(value, *size))
        if value.HasField("blobFileValue"):
            self._defer(value.blobFileValue, part, is_flat)
        elif isinstance(items := mil.elements(value), bytes):
            mil.set_elements(value, b"".join(part.take(lambda at, size: items[at : at + size])))
        else:
            mil.set_elements(value, [items[index] for run in part.runs() for index in run])

    def _defer(self, stored: Message, part: Slice | None, is_flat: bool = False) -> None:
        self._cuts.append(Cut(stored.fileName, stored.offset, part, is_flat))
        stored.fileName, stored.offset = UNSAVED, len(self._cuts) - 1

    def _const(self, value: Message, stem: str) -> list[str]:
        return self._add(mil.const(value), stem)

    def _add(self, op: Message, stem: str) -> list[str]:
        """Returns its outputs' names. They must be new: a clash would change the results."""
        for output in op.outputs:
            output.name = next(name for n in count() if (name := f"{stem}_{n}") not in self._names)
            self._names.add(output.name)
        mil.set_name(op, op.outputs[0].name)
        self._new.append(op)
        return [output.name for output in op.outputs]


def _names_in(function: Message) -> set[str]:
    names = {variable.name for variable in function.inputs}
    for block in mil.with_nested(mil.bodies(function)):
        names.update(variable.name for variable in block.inputs)
        for op in filter(lambda op: op.outputs, block.operations):
            names.update([mil.name_of(op), *(variable.name for variable in op.outputs)])
    return names
