"""Slots and their buffers, layer names, Asahi's container, and the ends of bare tasks."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import dense, relu, tensors, write_container
from fuzz.exercise import anec_of, exercise
from tdtools.programs.containers.image import StreamPlan
from tdtools.programs.load import load_partial
from tdtools.programs.program import buffers_of

ANECS = ["h13_add", "h13_concat", "h13_conv", "h13_sigmoid"]


def slots(source):
    buffers = buffers_of(tdtools.load(source).tasks[0])
    return {slot: (b.place, b.name, b.section.size) for slot, b in buffers.items()}


def built(target="h15", names=("main",), **options):
    task = tdtools.build_task(target, relu(target, 8))
    streams = [StreamPlan(name, [task, task]) for name in names]
    return write_container(tdtools.schema(target), streams, **options)


def test_the_slots_of_real_files(corpus):
    assert slots(corpus / "hwx/h13_concat.hwx") == {
        0: ("tasks", None, 0x574),
        1: ("weights", None, 0x4000),
        4: ("output", "output@output", 16400 * 64),
        5: ("input", "input_1", 16 * 64),
        6: ("input", "input_0", 16384 * 64),
    }
    assert slots(corpus / "hwx/h15_matmul.hwx")[8] == ("output", "matmul_0@output", 0x80)


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_the_slots_of_built_files(target):
    found = slots(built(target, tensors=tensors(2, 3), scratch_bytes=999))
    assert [found[slot] for slot in (3, 4, 5)] == [
        ("scratch", None, 999),
        ("input", "x", 128),
        ("output", "y", 192),
    ]


def with_debug_info(records):
    """A file whose procedure `net` has two tasks, with these bytes as its debug info."""
    data = bytearray(built(names=["net"], layers={"net": {0: ["x" * 400]}}))
    (section,) = (s for s in tdtools.load(data).sections if s.segment == "__DEBUG")
    size_at = data.index(b"__debug_info") + 40
    struct.pack_into("<Q", data, size_at, len(records))
    return bytes(data[: section.offset] + records)


def record(kind, payload=b""):
    payload = struct.pack("<Q", payload) if isinstance(payload, int) else payload
    return struct.pack("<II", kind, 8 + len(payload)) + payload


# The records of the one real file seen, in their order.
STRINGS = b"/tmp/net.plist\0net\0zin_ane_compiler\0\0probs\0 \0\0\0"
REAL_RECORDS = [
    *[(0,), (0x80D, 1), (8,), (0x803, STRINGS), (0x801, 0), (1,), (0x800, 1), (9,), (3,)],
    *[(0x800, 3), (4,), (0x800, 4), (5,), (0x802, 0), (0x814, 0), (0x80F, 2)],
]


def test_layer_names_as_the_compiler_writes_them():
    program = tdtools.load(with_debug_info(b"".join(record(*each) for each in REAL_RECORDS)))
    assert ([task.layers for task in program.tasks], program.warnings) == ([("probs",), ()], ())


def test_layer_names_count_through_a_procedure_of_several_streams():
    layers = {"a": {0: ["q", "k"], 3: ["v"]}, "b": {1: ["o"]}}
    program = tdtools.load(built(names="aba", layers=layers))
    assert [task.layers for task in program.tasks] == [("q", "k"), (), (), ("o",), (), ("v",)]


@pytest.mark.parametrize(
    ("position", "replacement", "cause"),
    [
        (1, record(0x80D, 2), "version 2"),
        (9, record(0x800, 99), "no string 99"),
        (9, record(0x800, b"abc"), "cannot have 3 bytes"),
        (13, record(0x802, 2), "task 2 of net"),
        (5, b"", "outside any procedure"),
        (7, struct.pack("<II", 9, 0), "cannot be 0 bytes"),
        (7, struct.pack("<II", 9, 1 << 31), "cannot be 2147483648 bytes"),
    ],
)
def test_damaged_debug_info_is_only_a_warning(position, replacement, cause):
    records = [record(*each) for each in REAL_RECORDS]
    records[position] = replacement
    program = tdtools.load(with_debug_info(b"".join(records)))
    assert [task.layers for task in program.tasks] == [(), ()]
    assert cause in program.warnings[0]


@pytest.mark.parametrize("name", ANECS)
@pytest.mark.parametrize("body", [0x1000, 0x800])
def test_an_anec_is_its_hwx(name, body, corpus, cli, save):
    data, hwx = (corpus / f"anec/{name}.anec").read_bytes(), corpus / f"hwx/{name}.hwx"
    path = save(data[:body] + data[0x1000:], "no-suffix")
    anec, original = tdtools.load(path), tdtools.load(hwx)
    assert (anec.container, anec.warnings) == ("anec", ())
    assert sorted((t.direction, t.shape, t.strides) for t in anec.tensors) == sorted(
        (t.direction, t.shape, t.strides) for t in original.tensors
    )
    assert {n: s[0] for n, s in slots(path).items()} == {n: s[0] for n, s in slots(hwx).items()}
    mine, theirs = (next(s for s in p.sections if s.holds_weights) for p in (anec, original))
    assert path.read_bytes()[mine.offset :] == hwx.read_bytes()[theirs.offset :][: theirs.size]
    assert cli("diff", path, hwx).status == 0


@pytest.fixture
def anec(save):
    return save(
        anec_of(tdtools.build_file("h13", [dense("h13", 64, 64), relu("h13", 64)])), "m.ane"
    )


def test_every_command_reads_an_anec(anec, cli):
    for command in (["info"], ["tasks"], ["dump"], ["diff", anec]):
        assert cli(*command, anec).status == 0
    assert "has no symbols" in cli("info", "--symbols", anec).err
    assert "leave out --raw" in cli("info", "--raw=h13", anec).err
    assert load_partial(anec, raw="h15", raw_if_bare=True).container == "anec"
    anec.with_name("notes.txt").write_text("not a program")
    anec.with_name("adobe.ane").write_bytes(b"PK\3\4")
    anec.rename(anec.with_name("unnamed"))
    assert cli("lint", anec.parent, "--format=json").json["files"] == [
        str(anec.with_name("unnamed"))
    ]


def test_a_stripped_anec(anec, cli):
    small = anec.with_name("small.ane")
    assert cli("strip", anec, "-o", small).status == 0
    before, after = tdtools.load(anec), tdtools.load(small)
    assert small.stat().st_size == anec.stat().st_size - 64 * 64 * 2
    assert (after.weight_bytes, after.warnings) == (before.weight_bytes, ())
    assert after.tasks[0].weight_location.section.offset == 0
    assert "before the end of its weights" in tdtools.load(anec.read_bytes()[:-1]).warnings[0]


def test_a_damaged_anec(anec):
    data = anec.read_bytes()
    for size in range(0, tdtools.load(data).tasks[-1].offset + 40, 37):
        with pytest.raises(tdtools.FormatError):
            tdtools.load(data[:size])
    anec.write_bytes(b"\1" + data[1:])
    with pytest.raises(tdtools.FormatError, match="the size of its body"):
        tdtools.load(anec)


@pytest.mark.parametrize(
    "original",
    [anec_of(built("h13")), built(tensors=tensors(1, 1), layers={"main": {0: "ab", 1: "c"}})],
    ids=["anec", "debug info"],
)
@given(data=st.data())
def test_a_mutated_file_decodes_or_is_refused(original, data):
    content = bytearray(original)
    places = st.sampled_from([at for at, byte in enumerate(content) if byte])
    for place in data.draw(st.lists(places | st.integers(0, 0xA8), max_size=4)):
        content[place] = data.draw(st.integers(0, 255))
    exercise(bytes(content))  # raises on anything else


@pytest.mark.parametrize("weight", [1.0, 2.0, -0.37])
def test_weights_directly_behind_a_real_task(weight, corpus):
    task = tdtools.load(corpus / "hwx/h13_gemm512.hwx").tasks[0].raw
    program = tdtools.load(task + struct.pack("<e", weight) * 2048, raw="h13")
    assert [each.raw for each in program.tasks] == [task]
    assert ["reads the weights from 0x280" in each for each in program.warnings] == [True]


@pytest.mark.parametrize("name", ["tanh", "gelu", "rsqrt"])
def test_a_real_table_directly_behind_its_task(name, corpus):
    data = (corpus / f"kernels/h13_{name}.bin").read_bytes()
    program = tdtools.load(data[:0x274] + data[0x280:], raw="h13")
    assert ([task.size for task in program.tasks], len(program.warnings)) == ([0x274], 1)


def test_a_packet_added_to_a_real_task_is_not_taken_for_weights(corpus):
    task = tdtools.load(corpus / "hwx/h13_gemm512.hwx").tasks[0].raw
    program = tdtools.load(task + struct.pack("<2I", 0x7000, 9), raw="h13")
    assert program.tasks[0]["unknown.0x7000"] == 9
    assert "if they are weights" in program.warnings[0]


def test_the_size_of_a_bare_task_can_be_given(cli, save):
    task = tdtools.build_task("h13", dense("h13", 64, 64))
    path = save(task + b"\x01\x3c" * 4096, "task.bin")
    assert "as in --raw h13:0x274" in cli("tasks", "--raw=h13", path).err
    assert tdtools.load(path, raw=f"h13:{len(task):#x}").tasks[0].raw == task
    for raw, cause in {"h13:7": "multiple of 4", "h13:x": "in bytes", "h15:64": "own size"}.items():
        with pytest.raises(tdtools.UsageError, match=cause):
            tdtools.load(path, raw=raw)
