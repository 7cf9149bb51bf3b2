"""Slices and blobs, against plain Python and against coremltools' own writer."""

import io
from itertools import product
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtools.files import reading
from tdtools.models.coreml.mil import Slice, Stored
from tdtools.models.coreml.save import BlobWriter


def packed(numbers, bits):
    digits = "".join(f"{number:0{bits}b}"[::-1] for number in numbers)
    return bytes(int(digits[at : at + 8][::-1], 2) for at in range(0, len(digits), 8))


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.sampled_from([1, 2, 3, 4, 6, 8, 16]),
    st.data(),
)
def test_a_slice_of_packed_elements(shape, bits, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    start = data.draw(st.integers(0, shape[axis] - 1))
    stop = data.draw(st.integers(start + 1, shape[axis]))
    random = data.draw(st.randoms(use_true_random=True))
    numbers = [random.getrandbits(bits) for _ in range(prod(shape))]
    indexed = zip(product(*map(range, shape)), numbers, strict=True)
    kept = [number for index, number in indexed if start <= index[axis] < stop]
    whole, part = packed(numbers, bits), Slice(tuple(shape), bits, axis, start, stop)
    assert b"".join(part.take(lambda at, count: whole[at : at + count])) == packed(kept, bits)
    assert (part.whole_bytes, part.kept_bits) == (len(whole), len(kept) * bits)


@pytest.mark.parametrize(
    "kind", ["uint1", "uint2", "uint3", "uint4", "uint6", "uint8", "int4", "fp16"]
)
def test_a_file_of_weights_is_what_coremltools_would_write(tmp_path, kind):
    storage = pytest.importorskip("coremltools.libmilstoragepython")
    np = pytest.importorskip("numpy")

    def write(name, *arrays):
        writer = storage._BlobStorageWriter(str(tmp_path / name))
        return [getattr(writer, f"write_{kind}_data")(array.flatten()) for array in arrays]

    bits = int(kind.lstrip("uintfp"))
    dtype, low = {"fp16": (np.uint16, 0), "int4": (np.int8, -8)}.get(kind, (np.uint8, 0))
    whole = np.random.default_rng(0).integers(low, low + (1 << bits), (7, 11), dtype)
    (offset,) = write("old.bin", whole)
    expected = write("new.bin", whole[:, 3:8], whole)
    target = io.BytesIO()
    with reading(tmp_path / "old.bin") as file:
        writer, blob = BlobWriter(file, target), Stored("old.bin", offset)
        piece = blob._replace(part=Slice((7, 11), bits, 1, 3, 8))
        assert [writer.add(piece), writer.add(blob)] == expected
    assert target.getvalue() == (tmp_path / "new.bin").read_bytes()
