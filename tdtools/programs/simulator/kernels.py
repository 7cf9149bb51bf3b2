"""Unpacks a convolution's weights and biases from its lanes, and packs them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tdtools.errors import RunError
from tdtools.programs.lanes import BIAS_BYTES, LANE_LINE_BYTES, TABLE_BYTES, Kernel, Lane
from tdtools.programs.simulator.memory import TYPES, Array, Memory, Span

_MASK_BITS, _LENGTH_BYTES = 16, 3


class Weights(NamedTuple):
    """Arrays of group, output, input, row and column, and of group and output."""

    weight: Array
    bias: Array | None


class Tiles(NamedTuple):
    """Tiles of one size in a lane, whose first channels are `starts`.

    A tile holds its biases, and then weights by input, row, column and, innermost, output. The
    spans are of group, tile, weight and output, and the biases count as one weight.
    """

    starts: range
    weight: Span
    bias: Span

    def part_of(self, array: Array) -> Array:
        """Return the view that these tiles hold, of an array of group, weight and output."""
        groups, tiles, _, size = self.weight.shape
        group, weight, output = array.strides
        strides = group, self.starts.step * output, weight, output
        return as_strided(
            array[..., self.starts[0] :], (groups, tiles, array.shape[1], size), strides
        )


def tiles_of(kernel: Kernel, lanes: Sequence[Lane], base: int) -> Iterator[Tiles]:
    """Yield where a dense kernel lies, if its lanes count from `base`."""
    for lane in _lanes_with_tiles(kernel, lanes):
        start, table = base + lane.base, kernel.has_table * TABLE_BYTES
        found = list(_lane_tiles(kernel, lane.core, start + table))
        if kernel.ocg_stride:  # the lane's size is that of one tile
            needed = table + len(next(kernel.tiles(lane.core))) * kernel.output_bytes
        else:
            needed = found[-1].weight.end - start
        if needed > lane.size:
            raise _short_lane(lane, f"its tiles take {needed:#x} bytes")
        yield from found


def _lane_tiles(kernel: Kernel, core: int, offset: int) -> Iterator[Tiles]:
    dtype, count = TYPES[kernel.element_type], kernel.inputs * kernel.height * kernel.width
    group_stride = kernel.group_stride if kernel.ocg_stride else kernel.group_bytes(core)
    for starts, size in kernel.runs(core):
        step = kernel.ocg_stride or size * kernel.output_bytes
        # The channels that a last tile does not use are not read.
        whole = len(starts) - bool(starts and starts[-1] + size > kernel.outputs)
        for part, used in ((starts[:whole], size), (starts[whole:], kernel.outputs % size)):
            if not part:
                continue
            shape, steps = (kernel.groups, len(part)), (group_stride, step)
            bias = Span(offset, (*shape, 1, used), (*steps, 0, BIAS_BYTES), TYPES["fp16"])
            first = offset + kernel.has_bias * size * BIAS_BYTES
            strides = *steps, size * dtype.itemsize, dtype.itemsize
            yield Tiles(part, Span(first, (*shape, count, used), strides, dtype), bias)
            offset += len(part) * step


def _lanes_with_tiles(kernel: Kernel, lanes: Sequence[Lane]) -> Iterator[Lane]:
    by_core = {lane.core: lane for lane in lanes}
    for core in range(kernel.cores):
        if kernel.share(core)[0]:
            if core not in by_core:
                raise RunError(
                    f"core {core} has output channels, but kernel_dma.coeff_enable[{core}] is 0"
                )
            yield by_core[core]


def _short_lane(lane: Lane, reason: str) -> RunError:
    return RunError(f"kernel_dma.coeff_size[{lane.core}] is {lane.size:#x}, but {reason}")


def unpacked_bytes(kernel: Kernel) -> int:
    """Return about how much memory `unpack` takes. Sparse weights are padded, and then copied."""
    return kernel.groups * kernel.outputs * kernel.output_bytes * (9 if kernel.is_sparse else 1)


def unpack(kernel: Kernel, lanes: Sequence[Lane], memory: Memory, base: int) -> Weights:
    """Return a kernel's weights and biases in the model's order."""
    if kernel.is_sparse:
        return _unpack_sparse(kernel, lanes, memory, base)
    weight, bias = _empty(kernel, kernel.height, kernel.width)
    for tiles in tiles_of(kernel, lanes, base):
        tiles.part_of(weight)[...] = memory.read(tiles.weight)
        if kernel.has_bias:
            tiles.part_of(bias)[...] = memory.read(tiles.bias)
    weight = weight.reshape(kernel.groups, kernel.inputs, kernel.height, kernel.width, -1)
    return Weights(np.moveaxis(weight, -1, 1), bias[:, 0] if kernel.has_bias else None)


def _empty(kernel: Kernel, height: int, width: int) -> tuple[Array, Array]:
    """Return arrays for weights and biases in the lanes' order: group, weight and output."""
    shape = kernel.groups, kernel.inputs * height * width, kernel.outputs
    return np.zeros(shape, TYPES[kernel.element_type]), np.zeros((shape[0], 1, shape[2]), "float16")


def _unpack_sparse(kernel: Kernel, lanes: Sequence[Lane], memory: Memory, base: int) -> Weights:
    """Return sparse weights. At a stride of 2, the kernel has even sides, and taps go by parity."""
    step = kernel.stride[0]
    rows, columns = -(-kernel.height // step), -(-kernel.width // step)
    weight, bias = _empty(kernel, rows * step, columns * step)
    for lane in _lanes_with_tiles(kernel, lanes):
        data = memory.read(Span(base + lane.base, (lane.size,), (1,), TYPES["uint8"])).tobytes()
        offset = kernel.has_table * TABLE_BYTES
        for group in range(kernel.groups):
            for tile in kernel.tiles(lane.core):
                biases = data[offset : offset + kernel.has_bias * len(tile) * BIAS_BYTES]
                count = weight.shape[1] * len(tile)
                values, offset = _expand(lane, data, offset + len(biases), count)
                used = min(len(tile), kernel.outputs - tile.start)
                own = slice(tile.start, tile.start + used)
                weight[group, :, own] = values.reshape(-1, len(tile))[:, :used]
                if biases:
                    bias[group, 0, own] = np.frombuffer(biases, "float16")[:used]
            offset += -offset % LANE_LINE_BYTES
    weight = weight.reshape(kernel.groups, kernel.inputs, step, step, rows, columns, -1)
    weight = np.einsum("gipqyxo->goiypxq", weight)  # row y × step + p, column x × step + q
    weight = weight.reshape(*weight.shape[:3], rows * step, columns * step)
    if weight[..., kernel.height :, :].any() or weight[..., kernel.width :].any():
        raise RunError("its sparse weights have taps outside common.kernel_height and kernel_width")
    return Weights(
        weight[..., : kernel.height, : kernel.width], bias[:, 0] if kernel.has_bias else None
    )


def _expand(lane: Lane, data: bytes, offset: int, count: int) -> tuple[Array, int]:
    """Return a sparse tile's weights and its end. Each mask is followed by its non-zero ones."""
    start = offset + _LENGTH_BYTES
    length = int.from_bytes(data[offset:start], "little")
    words = np.frombuffer(data[start : len(data) - (len(data) - start) % 2], "<u2")
    numbers, masks, position = words.data, list[int](), 0
    while len(masks) * _MASK_BITS < count and position < len(words):
        masks.append(position)
        position += 1 + numbers[position].bit_count()
    if position > len(words) or len(masks) * _MASK_BITS < count:
        raise _short_lane(lane, "its sparse weights run past that")
    if length != 2 * position:
        raise RunError(
            f"a sparse tile in lane {lane.core} has {2 * position} bytes, but says {length}"
        )
    is_stored = np.unpackbits(words[masks].view(np.uint8), bitorder="little").astype(bool)
    values = np.zeros(len(is_stored), "<u2")
    values[is_stored] = np.delete(words[:position], masks)
    return values[:count].view("float16"), start + 2 * position


def pack(kernel: Kernel, weights: Weights, table: bytes = b"") -> tuple[list[Lane], bytes]:
    """Return a dense kernel's lanes, end to end, and their bytes. Each starts with `table`."""
    lanes, size = list[Lane](), 0
    for core in range(kernel.cores):
        if group_bytes := kernel.group_bytes(core):
            lanes.append(Lane(core, size, len(table) + kernel.groups * group_bytes))
            size += lanes[-1].size
    data = np.zeros(size, np.uint8)
    for lane in lanes:
        data[lane.base : lane.base + len(table)] = np.frombuffer(table, np.uint8)
    weight = np.moveaxis(weights.weight.reshape(kernel.groups, kernel.outputs, -1), 1, -1)
    for tiles in tiles_of(kernel, lanes, 0):
        tiles.weight.of(data)[...] = tiles.part_of(weight)
        if weights.bias is not None:
            tiles.bias.of(data)[...] = tiles.part_of(weights.bias.reshape(kernel.groups, 1, -1))
    return lanes, data.tobytes()
