"""Making an .anec of a .hwx."""

import io
import struct

import pytest

import tdtools
from fixtures.build import dense, residual_block
from tdtools.programs import containers
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan

TENSOR = tdtools.Tensor("x", "main", "input", "float16", (1, 32, 1, 1), (2048, 64, 64, 2))


def places(program):
    return {slot: buffer.place for slot, buffer in program.tasks[0].slots.items()}


@pytest.mark.parametrize("name", ["h13_add", "h13_concat", "h13_conv", "h13_sigmoid"])
def test_the_published_files(corpus, tmp_path, name):
    tdtools.convert(corpus / f"hwx/{name}.hwx", tmp_path / "out.ane")
    assert (tmp_path / "out.ane").read_bytes() == (corpus / f"anec/{name}.anec").read_bytes()


@pytest.mark.parametrize("target", ["h13", "h14", "h15"])
def test_a_newer_compilers_slots_are_renumbered(corpus, tmp_path, target):
    written = tdtools.convert(corpus / f"hwx/{target}_matmul.hwx", tmp_path / "out.anec")
    (task,) = written.program.tasks
    assert written.findings == ()
    assert places(written.program) == {
        0: "tasks",
        1: "weights",
        4: "output",
        5: "input",
        6: "input",
    }
    assert [access.slot for access in (*task.sources, task.result)] == [6, 5, 4]
    # h15's slot 4 holds no buffer, and must not become the output's.
    assert task.get("tile_dma_src.src1_config.slot") not in places(written.program)


def test_the_header_of_a_packed_file(tmp_path):
    tdtools.convert("fixtures/relu.hwx", tmp_path / "out.anec")
    data, size = (
        (tmp_path / "out.anec").read_bytes(),
        tdtools.load("fixtures/relu.hwx").tasks[0].size,
    )
    body = 16 + size + -(16 + size) % 64
    assert struct.unpack_from("<QIIQQII6I", data) == (
        body,
        size,
        1,
        16 + size,
        0,
        1,
        1,
        1,
        0,
        0,
        0,
        1,
        1,
    )
    assert (len(data), data[0x1000:0x1010]) == (0x1000 + body, bytes(16))


@pytest.mark.parametrize(
    ("target", "slot_field"), [("h13", "kernel0_slot"), ("h16", "kernel_base.slot")]
)
def test_weight_sections_are_joined(tmp_path, target, slot_field):
    contents = {9: b"a" * 4096, 10: b"b" * 64 + b"c" * 4096}
    values = {k: v for k, v in dense(target, 32, 64).items() if not k.endswith("slot")}
    tasks = [tdtools.build_task(target, values | {slot_field: slot}) for slot in contents]
    bindings = [Binding(4, Region("input", 2048), 0, TENSOR)]
    for number, (slot, data) in enumerate(contents.items()):
        names = f"__KERN_{number}", f"__kern_{number}"
        region = Region("weights", len(data), lambda data=data: [data], names)
        bindings.append(Binding(slot, region, len(data) - 4096))
    source = io.BytesIO()
    image = Image(tdtools.schema(target), [StreamPlan("main", tasks, bindings=bindings)])
    containers.write(image, containers.hwx, source)
    program = tdtools.convert(source.getvalue(), tmp_path / "out.anec").program
    data = (tmp_path / "out.anec").read_bytes()
    for task, letter in zip(program.tasks, b"ac", strict=True):
        section, offset = task.weight_location
        starts = [(section.offset + offset + lane.base, lane.size) for lane in task.lanes]
        assert b"".join(data[at : at + size] for at, size in starts) == bytes([letter]) * 4096


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (tdtools.build_file("h15", {"a": [{}], "b": [{}]}), "a in __TEXT and b in __TEXT"),
        (tdtools.build_file("h19", [dense("h19", 32, 64)]), "no table of slots"),
        (tdtools.build_file("h15", [dense("h15", 32, 64)]), "needs the sizes of its inputs"),
    ],
    ids=["procedures", "h19", "no tensors"],
)
def test_what_an_anec_cannot_hold_is_refused(cli, save, tmp_path, source, reason):
    result = cli("convert", save(source), "-o", tmp_path / "out.anec")
    assert (result.status, reason in result.err) == (2, True)
    assert not (tmp_path / "out.anec").exists()


def test_a_stripped_file_is_said_to_have_no_weights(cli, save, tmp_path):
    recipe = residual_block()
    source = tdtools.build_file("h13", recipe.tasks, tensors=recipe.tensors, scratch_bytes=0x4000)
    result = cli("convert", save(source), "-o", tmp_path / "out.anec")
    assert (result.status, "has no weights" in result.err) == (0, True)


@pytest.mark.parametrize("gap", [0, 0x100])
def test_misplaced_weights_move_to_where_the_driver_reads_them(gap, tmp_path):
    weights, bad = bytes(range(1, 129)) * 32, tmp_path / "bad.anec"
    source = tdtools.build_file("h13", [dense("h13", 32, 64)], tensors=[TENSOR], weights=weights)
    text = tdtools.disassemble(source, tmp_path / "in.tds") + f"layout gap={gap}\n"
    (tmp_path / "in.tds").write_text(text)
    findings = tdtools.assemble(tmp_path / "in.tds", bad).findings
    assert "misplaced-weights" in {each.rule for each in findings}
    (task,) = tdtools.convert(bad, tmp_path / "good.anec").program.tasks
    assert (tmp_path / "good.anec").read_bytes()[0x1000 + task.size + -task.size % 16 :] == weights
    tdtools.disassemble(bad, tmp_path / "bad.tds")
    tdtools.assemble(tmp_path / "bad.tds", tmp_path / "again.anec")
    assert (tmp_path / "again.anec").read_bytes() == bad.read_bytes()


def test_a_slot_that_is_left_out_is_reported(tmp_path):
    odd = Region("scratch", 64, names=("__ODD", "__odd"))
    bindings = [Binding(4, Region("input", 2048), 0, TENSOR), Binding(6, odd)]
    stream = StreamPlan("main", [tdtools.build_task("h15", {"in_width": 1})], bindings=bindings)
    source = io.BytesIO()
    containers.write(Image(tdtools.schema("h15"), [stream]), containers.hwx, source)
    (warning,) = tdtools.convert(source.getvalue(), tmp_path / "out.anec").warnings
    assert warning.endswith("are left out: 6")
