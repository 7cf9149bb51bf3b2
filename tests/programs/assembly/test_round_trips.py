"""Unedited text gives back the program that it came from."""

import io
import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import TARGETS, dense, relu
from fuzz.assembly import exercise_assembly
from tdtools import testing
from tdtools.programs import containers
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan
from tdtools.programs.descriptors.framing import OPENER

FIXTURES = Path(__file__).parents[3] / "fixtures"


def round_trip(source, folder, suffix, **options):
    tdtools.disassemble(source, folder / "program.tds", **options)
    return tdtools.assemble(folder / "program.tds", folder / f"again{suffix}").program


def raws(program):
    return [task.raw for task in program.tasks]


def real_files(corpus):
    for path in sorted(corpus.glob("*/*")):
        if path.suffix in (".hwx", ".anec"):
            yield path, None
        elif path.suffix in (".bin", ".stream"):
            yield path, path.name.partition("_")[0]


def test_every_real_file(corpus, tmp_path):
    targets = set()
    for path, raw in real_files(corpus):
        program = tdtools.load(path, raw=raw)
        again = round_trip(program, tmp_path, path.suffix)
        targets.add(program.target)
        assert raws(again) == raws(program), path.name
        if path.suffix == ".hwx":
            result = tdtools.diff(program, again, weights=True, everything=True)
            assert (bool(result), result.container) == (False, ()), path.name
        else:
            assert Path(again.path).read_bytes() == path.read_bytes(), path.name
    assert targets == set(TARGETS)


def test_real_tasks_are_short_and_seldom_need_their_packets(corpus):
    texts = [
        task
        for path, raw in real_files(corpus)
        for task in tdtools.disassemble(path, raw=raw).split("\ntask")[1:]
    ]
    lengths = sorted(text.count("\n") for text in texts)
    assert lengths[len(lengths) * 3 // 4] <= 50
    assert sum("packets" in text for text in texts) < len(texts) / 4


def test_build_task_gives_real_tasks_from_their_fields(corpus):
    """The exceptions write the filler 0xdead to a spare register, in a packet of its own."""
    for path, raw in real_files(corpus):
        program = tdtools.load(path, raw=raw)
        for task in program.tasks:
            is_same = tdtools.build_task(program.target, task.fields) == task.raw
            assert is_same or task.get("tile_dma_dst.spare") == 0xDEAD, (path.name, task.index)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.hwx")), ids=lambda path: path.stem)
def test_every_fixture(path, tmp_path):
    program, again = tdtools.load(path), round_trip(path, tmp_path, ".hwx")
    result = tdtools.diff(program, again, everything=True)
    assert (raws(again), bool(result), result.container) == (raws(program), False, ())
    assert [task.layers for task in again.tasks] == [task.layers for task in program.tasks]


@given(program=testing.programs() | testing.valid_programs())
def test_any_program(program, tmp_path_factory):
    again = round_trip(program, tmp_path_factory.mktemp("any"), ".hwx")
    assert (raws(again), again.tensors) == (raws(program), program.tensors)


@st.composite
def packets(draw):
    """Runs, masks and relocated runs among the registers of h15's common block, in any order."""
    address, kind = draw(st.integers(1, 4)), draw(st.sampled_from([0, 1 << 29, 1 << 30, 1 << 31]))
    size = draw(st.integers(0, 7))
    count = 1 + (size.bit_count() if kind == 1 << 31 else size)
    slot = draw(st.integers(0, 63)) << 23 if kind == 1 << 29 else 0
    words = draw(st.lists(st.integers(0, 0xFFFFFFFF), min_size=count, max_size=count))
    return [kind | slot | size << 15 | address, *words]


@given(tasks=st.lists(st.lists(packets(), min_size=1, max_size=4), min_size=1, max_size=3))
def test_any_packets(tasks, tmp_path_factory):
    stream = OPENER
    for number, task in enumerate(tasks):
        words = [word for packet in task for word in packet]
        header = [(8 + len(words)) << 16 | number, *[0] * 7]
        stream += bytes(-len(stream) % 16) + struct.pack(f"<{8 + len(words)}I", *header, *words)
    again = round_trip(stream, tmp_path_factory.mktemp("packets"), ".bin", raw="h15")
    assert Path(again.path).read_bytes() == stream


def padded(target, number):
    task = tdtools.build_task(target, relu(target, 8) | {"header.task_id": number})
    return task + bytes(-len(task) % 16)


@pytest.mark.parametrize(
    "parts",
    [
        [0, 1],
        [bytes(16), 0, bytes(16), 1, bytes(64)],
        [OPENER, bytes(16), 0, 1, bytes(0x100), OPENER, 0],
    ],
)
def test_the_gaps_and_openers_of_a_bare_stream(parts, tmp_path):
    stream = b"".join(padded("h19", part) if isinstance(part, int) else part for part in parts)
    assert Path(round_trip(stream, tmp_path, ".bin", raw="h19").path).read_bytes() == stream


@pytest.mark.parametrize("tail", [b"", bytes(4), bytes(12) + b"constants", b"\xff" * 128])
def test_what_follows_a_bare_linked_stream(tail, tmp_path):
    task = tdtools.load(FIXTURES / "d2048.hwx").tasks[0].raw
    again = round_trip(task + tail, tmp_path, ".bin", raw=f"h13:{len(task)}")
    assert Path(again.path).read_bytes() == task + tail


def test_procedures_share_their_weights(tmp_path):
    tensors = [
        tdtools.Tensor("x y\n\x1b", name, "input", "int8", (1, 8, 1, 1), (512, 64, 64, 1))
        for name in ("prefill", "dé code")
    ]
    tasks = {each.procedure: [dense("h16", 32, 64)] for each in tensors}
    program = tdtools.load(tdtools.build_file("h16", tasks, tensors=tensors, weights=b"w" * 8192))
    again = round_trip(program, tmp_path, ".hwx")
    assert (tmp_path / "program.tds").read_text().replace("\n", "").isprintable()
    assert (again.tensors, again.weight_bytes) == (program.tensors, 8192)
    assert not tdtools.diff(program, again, weights=True)


def test_text_on_standard_output_refers_to_the_program_for_its_constants(cli, save, tmp_path):
    path = save(tdtools.build_file("h15", [dense("h15", 32, 64)], weights=bytes(range(256)) * 16))
    text = save(cli("disasm", path).out, "elsewhere/text.tds")
    again = tdtools.assemble(text, tmp_path / "again.hwx").program
    assert not tdtools.diff(tdtools.load(path), again, weights=True)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "has the file changed?" in cli("asm", text, "-o", tmp_path / "again.hwx").err


@given(data=st.data(), name=st.sampled_from(["flow.hwx", "relu.hwx", "h19.hwx"]))
def test_mutated_text_is_assembled_or_refused(data, name):
    words = (
        tdtools.disassemble(FIXTURES / name).replace("=", " = ").replace("\n", " \n ").split(" ")
    )
    places = st.integers(0, len(words) - 1)
    others = st.sampled_from([*words[:60], "", '"', "-1", "0x" + "f" * 40, "none", "i*3", "\0"])
    for place, other in data.draw(st.lists(st.tuples(places, others), max_size=3)):
        words[place] = other
    exercise_assembly(" ".join(words).encode())


@pytest.mark.parametrize("values", [{"pe.scale": 0x7E00}, {"ne.post_scale": 0xFE01}])
def test_a_nan_keeps_its_bits(values, tmp_path):
    program = tdtools.load(tdtools.build_file("h13", [relu("h13", 8) | values]))
    assert raws(round_trip(program, tmp_path, ".hwx")) == raws(program)


def test_a_rare_element_type(tmp_path):
    text = "format_version 1\ntarget h15\ninput x type=uint16 shape=1x2x1x40\ntask\nin_width=1\n"
    again = round_trip(tdtools.assemble(text, tmp_path / "a.hwx").program, tmp_path, ".hwx")
    assert again.tensors[0].element_type == "uint16"
    assert again.tensors[0].strides == (256, 128, 128, 2)


def test_texts_that_differ_in_their_suffix_keep_their_own_weights(tmp_path):
    for name in ("h13", "h15"):
        program = tdtools.build_file(name, [relu(name, 8)], weights=name.encode() * 64)
        tdtools.disassemble(program, tmp_path / f"model.{name}")
    tdtools.assemble(tmp_path / "model.h13", tmp_path / "out.hwx")
    assert (tmp_path / "out.hwx").read_bytes().endswith(b"h13" * 64)


def hwx_with(bindings):
    output = io.BytesIO()
    stream = StreamPlan("main", [tdtools.build_task("h15", relu("h15", 8))], bindings=bindings)
    containers.write(Image(tdtools.schema("h15"), [stream]), containers.hwx, output)
    return output.getvalue()


@pytest.mark.parametrize("place", ["scratch", "weights"])
def test_slots_that_share_a_section_still_do(place, tmp_path):
    region = Region(place, 0x8000)
    source = hwx_with([Binding(2, region), Binding(3, region, 0x4000)])
    slots = round_trip(source, tmp_path, ".hwx").tasks[0].slots
    assert (slots[2].section, slots[3].offset) == (slots[3].section, 0x4000)


def test_what_the_text_cannot_keep_is_said(cli, save, tmp_path):
    region, odd = Region("input", 128), Region("scratch", 64, names=("__ODD", "__odd"))
    path = save(hwx_with([Binding(4, region), Binding(5, region, 64), Binding(6, odd)]))
    warnings = cli("disasm", path).err
    assert "slots 4 and 5 share a buffer" in warnings
    assert "are left out: 6" in warnings
    assert cli("disasm", FIXTURES / "relu.hwx").err == ""
    tdtools.convert(FIXTURES / "relu.hwx", anec := tmp_path / "relu.anec")
    assert cli("disasm", anec).err == ""
    assert "leaves out bytes" in cli("disasm", save(anec.read_bytes() + b"signature")).err


def test_wrong_paths_are_explained(cli, save):
    assert "not a regular file" in cli("disasm", FIXTURES / "relu.hwx", "-o", ".").err
    assert "`tdtools asm`" in cli("lint", save("format_version 1\n", "relu.tds")).err


def test_a_chain_that_was_cut_short_keeps_its_last_link(tmp_path):
    task = tdtools.build_task("h13", relu("h13", 8) | {"header.next_size": 0x9C})
    again = round_trip(task, tmp_path, ".bin", raw=f"h13:{len(task)}")
    assert Path(again.path).read_bytes() == task


def test_an_anec_with_a_wild_size_in_its_header(tmp_path):
    tdtools.convert(FIXTURES / "relu.hwx", tmp_path / "relu.anec")
    data = bytearray((tmp_path / "relu.anec").read_bytes())
    data[11] = 0x80  # the high byte of the first task's size
    assert Path(round_trip(data, tmp_path, ".anec").path).read_bytes() == data
