"""The split, against its definition written out afresh."""

from math import ceil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tdtools
from fixtures.build import dense
from tdtools.notch import splits
from tdtools.notch.splits import Layer, split_layer

MIB = 1 << 20
axes = st.sampled_from(["out", "in"])


@st.composite
def layers_in_the_notch(draw):
    """One side is drawn freely, and the other puts the lanes about on a multiple of 1 MiB."""
    bits, area = draw(st.sampled_from([16, 8, 6, 4])), draw(st.sampled_from([1, 1, 3, 9]))
    side = draw(st.integers(64, 20_000) | st.integers(1, 64).map(lambda n: 256 * n))
    weights = draw(st.integers(1, 12)) * MIB * 8 // (bits * area)
    if draw(st.booleans()):
        return Layer(max(1, round(weights / ceil(side / 16))), side, bits, area)
    return Layer(side, max(1, 16 * round(weights / side) - draw(st.integers(0, 1))), bits, area)


def is_clear(layer, axis, size):
    inputs, outputs = (layer.in_channels, size) if axis == "out" else (size, layer.out_channels)
    lane = ceil(ceil(outputs / 16) * inputs * layer.kernel_area * layer.bits / 8)
    if size > {"out": 65_536, "in": 16_384}[axis]:
        return False
    return all(abs(lane - laps * MIB) >= 32 << 10 for laps in range(1, lane // MIB + 2))


def dealt(channels, count, step):
    """Steps dealt to the pieces in turn."""
    return {step * len(range(piece, channels // step, count)) for piece in (0, count - 1)}


def fewest(layer, axis, step):
    channels = layer.out_channels if axis == "out" else layer.in_channels
    counts = range(1, channels // step + 1) if channels % step == 0 else ()
    return next(
        (n for n in counts if all(is_clear(layer, axis, s) for s in dealt(channels, n, step))), None
    )


@settings(max_examples=500)
@given(layers_in_the_notch(), axes)
@example(Layer(32768, 512), "out")  # any multiple of 256 channels is on the notch
@example(Layer(1 << 19, 64), "out")  # and here, any number of them
def test_a_split_is_the_fewest_near_equal_pieces_that_are_clear(layer, axis):
    pieces, in_256s = split_layer(layer, axis), fewest(layer, axis, 256)
    assert (pieces and len(pieces)) == (in_256s or fewest(layer, axis, 1))
    if pieces:
        assert sum(pieces) == layer.channels(axis)
        assert all(size > 0 and is_clear(layer, axis, size) for size in pieces)
        assert list(pieces) == sorted(pieces, reverse=True)
        assert pieces[0] - pieces[-1] <= (256 if in_256s else 16)
        assert not in_256s or all(size % 256 == 0 for size in pieces)


@settings(max_examples=200)
@given(layers_in_the_notch(), axes, st.sampled_from([2, 8, 24, 32, 512]))
def test_no_cut_goes_through_a_block(layer, axis, block):
    layer = layer.piece(axis, block * ceil(layer.channels(axis) / block))
    pieces = split_layer(layer, axis, block)
    assert pieces or not fewest(layer, axis, block)
    assert all(size % block == 0 and is_clear(layer, axis, size) for size in pieces or ())


@pytest.mark.parametrize(
    ("layer", "axis", "pieces"),
    [
        (Layer(2048, 4096), "out", (2048, 2048)),
        (Layer(2048, 8192), "out", (2816, 2816, 2560)),  # halves of 2 MiB are on the notch
        (Layer(8192, 2048), "in", (2816, 2816, 2560)),
        (Layer(2048, 4112), "out", (2064, 2048)),
        (Layer(2044, 4096), "in", (1022, 1022)),
    ],
)
def test_examples(layer, axis, pieces):
    assert split_layer(layer, axis) == pieces


def test_the_search_is_bounded_whatever_the_size(monkeypatch):
    tried = []
    monkeypatch.setattr(splits, "is_well_outside", lambda size, _: tried.append(size))
    assert split_layer.__wrapped__(Layer(1 << 19, 1 << 16)) is None
    assert splits.MAX_PIECES <= len(tried) <= 3 * splits.MAX_PIECES


@pytest.mark.parametrize(
    "shape", [(2048, 8192), (8192, 2048), (2044, 4096), (2560, 16388), (4096, 14336)]
)
def test_lint_gives_the_same_advice_and_severity(cli, shape):
    program = tdtools.load(tdtools.build_file("h15", [dense("h15", *shape)]))
    (finding,) = tdtools.lint(program)
    (layer,) = cli("plan", "--in", shape[0], "--out", shape[1], "--format", "json").json["layers"]
    assert list(tdtools.suggest_split(program.tasks[0])) == layer["split"]["pieces"]
    assert " + ".join(map(str, layer["split"]["pieces"])) in finding.message
    assert (finding.severity, finding.data["lost_us"]) == (layer["severity"], layer["lost_us"])


def test_lint_names_no_split_if_the_channels_do_not_account_for_the_lanes():
    task = dense("h15", 2048, 8192) | {"common.in_channels": 1024}
    assert tdtools.suggest_split(tdtools.load(tdtools.build_file("h15", [task])).tasks[0]) is None
