"""Unpacks a convolution's weights and biases from its lanes, and packs them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tdtools.errors import BuildError, RunError
from tdtools.programs.operations.lanes import BIAS_BYTES, Kernel, Lane, whole_lines
from tdtools.programs.simulator.memory import TYPES, Array, Memory, View

_LENGTH_BYTES = 3
_FP16 = TYPES["fp16"]


class KernelArrays(NamedTuple):
    """Arrays of group, output, input, row and column, and of group and output.

    With upsampling, each phase of an output counts as an output of `weight`.
    """

    weight: Array
    bias: Array | None


class Tiles(NamedTuple):
    """Tiles of one size in a lane, whose first outputs are `starts`.

    The views are of group, tile, tap and output. The biases count as one tap.
    """

    starts: range
    weight: View
    bias: View

    def part_of(self, array: Array, phases: int = 1) -> Array:
        """Return what these tiles hold of an array of group, tap and output, without a copy."""
        groups, tiles, _, size = self.bias.shape
        group, tap, output = array.strides
        shape = groups, tiles, array.shape[1], size * phases
        strides = group, self.starts.step * phases * output, tap, output
        return as_strided(array[..., self.starts[0] * phases :], shape, strides)


def tiles_of(kernel: Kernel, share: int, offset: int) -> Iterator[Tiles]:
    """Yield where the dense tiles of one group of cores lie, if the first is at `offset`."""
    dtype = TYPES[kernel.element_type]
    group_stride = (
        kernel.group_stride if kernel.ocg_stride else whole_lines(kernel.group_bytes(share))
    )
    for starts, size in kernel.runs(share):
        step = kernel.ocg_stride or kernel.tile_bytes(size)
        # The outputs that a last tile does not use are not read.
        whole = len(starts) - (starts[-1] + size > kernel.outputs)
        for part, used in ((starts[:whole], size), (starts[whole:], kernel.outputs % size)):
            if not part:
                continue
            shape, steps = (kernel.groups, len(part)), (group_stride, step)
            bias = View(offset, (*shape, 1, used), (*steps, 0, BIAS_BYTES), _FP16)
            first = offset + kernel.has_bias * size * BIAS_BYTES
            strides = *steps, kernel.columns(size) * dtype.itemsize, dtype.itemsize
            weight = View(first, (*shape, kernel.taps, used * kernel.phases), strides, dtype)
            yield Tiles(part, weight, bias)
            offset += len(part) * step


def lanes_read(kernel: Kernel, lanes: Sequence[Lane]) -> Iterator[tuple[int, Lane]]:
    """Yield each group of cores that has outputs, with the lane that it reads."""
    by_core = {lane.core: lane for lane in lanes}
    return ((share, by_core[share * kernel.group_cores]) for share in kernel.shares)


def unpacked_bytes(kernel: Kernel) -> int:
    """Return about how much memory `unpack` takes."""
    size = kernel.groups * kernel.outputs * kernel.phases * kernel.taps * _FP16.itemsize
    return size * (8 if kernel.is_sparse or kernel.palette_bits else 1)


def unpack(kernel: Kernel, lanes: Sequence[Lane], memory: Memory, base: int) -> KernelArrays:
    """Return a kernel's weights and biases in the model's order. Its lanes count from `base`."""
    groups, step, dense = kernel.groups, kernel.stride, kernel._replace(palette_bits=0)
    weight = np.zeros(
        (groups, kernel.taps, kernel.outputs * kernel.phases), TYPES[kernel.element_type]
    )
    bias = np.zeros((groups, 1, kernel.outputs), _FP16)
    for share, lane in lanes_read(kernel, lanes):
        source, start = memory, base + lane.base + kernel.header_bytes
        if kernel.is_sparse or kernel.palette_bits:
            data = memory.read(View.of_bytes(base + lane.base, lane.size)).tobytes()
            data = (_expand if kernel.is_sparse else _look_up)(kernel, share, data)
            source, start = Memory("a lane", len(data)).fill(data), 0
        for tiles in tiles_of(dense, share, start):
            tiles.part_of(weight, kernel.phases)[...] = source.read(tiles.weight)
            if kernel.has_bias:
                tiles.part_of(bias)[...] = source.read(tiles.bias)
    # Taps go by the parity of their row and column, and then by row and column ÷ stride.
    rows, columns = kernel.sides
    weight = weight.reshape(groups, kernel.inputs, step, step, rows // step, columns // step, -1)
    weight = np.einsum("gipqyxo->goiypxq", weight).reshape(groups, -1, kernel.inputs, rows, columns)
    if weight[..., kernel.height :, :].any() or weight[..., kernel.width :].any():
        raise RunError("its sparse weights have taps outside the kernel's height and width")
    weight = weight[..., : kernel.height, : kernel.width]
    return KernelArrays(weight, bias[:, 0] if kernel.has_bias else None)


def _tile_places(kernel: Kernel, share: int) -> Iterator[tuple[int, int, int, bool]]:
    """Yield each tile's offset in a dense lane, the bytes of its biases, its number of weights,
    and whether it is the last of its group."""
    dense = kernel._replace(palette_bits=0)
    sizes = [size for starts, size in kernel.runs(share) for _ in starts]
    parts = {
        n: (kernel.has_bias * n * BIAS_BYTES, kernel.taps * kernel.columns(n)) for n in {*sizes}
    }
    for group in range(kernel.groups):
        offset = group * whole_lines(dense.group_bytes(share))
        for number, size in enumerate(sizes, 1):
            biases, count = parts[size]
            yield offset, biases, count, number == len(sizes)
            offset += biases + count * _FP16.itemsize


def _dense_lane(kernel: Kernel, share: int) -> bytearray:
    size = whole_lines(kernel._replace(palette_bits=0).group_bytes(share))
    return bytearray(kernel.groups * size + kernel.mask_bits * _FP16.itemsize)


def _look_up(kernel: Kernel, share: int, data: bytes) -> bytes:
    """Return a lane's tiles with each code replaced by its entry of the palette."""
    bits, lane, at = kernel.palette_bits, _dense_lane(kernel, share), kernel.header_bytes
    palette = np.frombuffer(data, _FP16, 1 << bits)
    for offset, biases, count, is_last in _tile_places(kernel, share):
        packed = np.frombuffer(data, np.uint8, -(-count * bits // 8), at + biases)
        digits = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
        codes = np.packbits(digits, axis=1, bitorder="little")
        tile = data[at : at + biases] + palette[codes].tobytes()
        lane[offset : offset + len(tile)] = tile
        at += biases + len(packed)
        at = whole_lines(at) if is_last else at
    return bytes(lane)


def _expand(kernel: Kernel, share: int, data: bytes) -> bytes:
    """Return a sparse lane's tiles with their zeros. Each mask precedes its non-zero weights."""
    bits, lane, at = kernel.mask_bits, _dense_lane(kernel, share), kernel.header_bytes
    mask_bytes, raw = bits // 8, np.frombuffer(data, np.uint8)
    ones = np.unpackbits(raw).reshape(-1, 8).sum(axis=1, dtype=np.uint8)
    # The distance to the next mask, if a mask starts at this byte.
    steps = (mask_bytes + 2 * (ones if mask_bytes == 1 else ones[:-1] + ones[1:])).tobytes()
    masks, targets = list[int](), list[int]()
    for offset, biases, count, is_last in _tile_places(kernel, share):
        lane[offset : offset + biases] = data[at : at + biases].ljust(biases)
        start = at = at + biases + _LENGTH_BYTES
        targets += (places := range((offset + biases) // 2, (offset + biases) // 2 + count, bits))
        for _ in places:
            masks.append(at)
            at += steps[at] if at < len(steps) else len(data)
        if at > len(data):
            raise RunError(
                f"the sparse weights of lane {share * kernel.group_cores} run past its end"
            )
        if (length := int.from_bytes(data[start - _LENGTH_BYTES : start], "little")) != at - start:
            lane_name = f"lane {share * kernel.group_cores}"
            raise RunError(
                f"a sparse tile in {lane_name} has {at - start} bytes, but says {length}"
            )
        if (
            count % bits
            and int.from_bytes(data[masks[-1] : masks[-1] + mask_bytes], "little") >> count % bits
        ):
            raise RunError("a sparse tile has more weights than its kernel")
        at = whole_lines(at) if is_last else at
    starts = np.array(masks)[:, None]
    is_stored = np.unpackbits(raw[starts + np.arange(mask_bytes)], axis=1, bitorder="little") > 0
    sources = (starts + mask_bytes + 2 * (is_stored.cumsum(axis=1) - 1))[is_stored]
    pairs = np.frombuffer(lane, np.uint8).reshape(-1, 2)
    pairs[(np.array(targets)[:, None] + np.arange(bits))[is_stored]] = raw[
        sources[:, None] + [0, 1]
    ]
    return bytes(lane)


def _compress(kernel: Kernel, share: int, data: Array) -> bytes:
    """Return a dense lane's tiles without their zeros. This is the reverse of `_expand`."""
    lane = bytearray()
    for offset, biases, count, is_last in _tile_places(kernel, share):
        values = data[offset + biases :][: count * _FP16.itemsize].view(_FP16)
        values = np.pad(values, (0, -count % kernel.mask_bits)).reshape(-1, kernel.mask_bits)
        is_stored = values.view(np.uint16) << 1 != 0  # the sign of a zero is not kept
        masks = np.packbits(is_stored, axis=1, bitorder="little")
        is_kept = np.hstack([np.ones_like(masks, bool), is_stored.repeat(_FP16.itemsize, axis=1)])
        body = np.hstack([masks, values.view(np.uint8)])[is_kept]
        if len(body) >> 8 * _LENGTH_BYTES:
            raise BuildError("a sparse tile would be over 16 MiB long; use fewer outputs in a tile")
        lane += data[offset:][:biases].tobytes() + len(body).to_bytes(_LENGTH_BYTES, "little")
        lane += body.tobytes()
        lane += bytes(whole_lines(len(lane)) - len(lane) if is_last else 0)
    return bytes(lane)


def pack(kernel: Kernel, arrays: KernelArrays, table: bytes = b"") -> tuple[list[Lane], bytes]:
    """Return a kernel's lanes, end to end, and their bytes. Each starts with `table`."""
    (rows, columns), step, groups = kernel.sides, kernel.stride, kernel.groups
    weight = arrays.weight.reshape(-1, kernel.height, kernel.width)
    weight = np.pad(weight, ((0, 0), (0, rows - kernel.height), (0, columns - kernel.width)))
    weight = weight.reshape(groups, -1, kernel.inputs, rows // step, step, columns // step, step)
    weight = (
        np.einsum("goiypxq->goipqyx", weight).reshape(groups, kernel.outputs, -1).swapaxes(1, 2)
    )
    lanes, pieces, size = list[Lane](), list[bytes](), 0
    for core in kernel.cores:
        share = core // kernel.group_cores
        data = np.zeros(groups * whole_lines(kernel.group_bytes(share)), np.uint8)
        for tiles in tiles_of(kernel, share, 0):
            tiles.weight.of(data)[...] = tiles.part_of(weight)
            if arrays.bias is not None:
                tiles.bias.of(data)[...] = tiles.part_of(arrays.bias.reshape(groups, 1, -1))
        pieces += table, _compress(kernel, share, data) if kernel.is_sparse else data.tobytes()
        lanes.append(Lane(core, size, len(table) + len(pieces[-1])))
        size += lanes[-1].size
    return lanes, b"".join(pieces)
