import io
import struct

import pytest

import tdtools
from fixtures.build import TARGETS, dense, small_program
from tdtools.programs.edit.patch import patch

SCALED = {"pe.scale": 0x3C00, "pe.operation": "add", "common.in_channels": 8}


@pytest.fixture
def model(save):
    return save(small_program("h13"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.hwx"


def differing_words(a, b):
    assert len(a) == len(b)
    return [at for at in range(0, len(a), 4) if a[at : at + 4] != b[at : at + 4]]


@pytest.mark.parametrize("operation", ["mul", "max"])
def test_it_makes_what_the_compiler_makes(operation, corpus, cli, out):
    streams, out = corpus / "streams", out.with_suffix(".bin")
    result = cli(
        "set", "--raw=h13", streams / "h13_add.bin", f"pe.operation={operation}", "-o", out
    )
    assert result.status == 0
    assert out.read_bytes() == (streams / f"h13_{operation}.bin").read_bytes()


@pytest.mark.parametrize("target", TARGETS)
def test_every_other_byte_stays(target, out):
    data = small_program(target) + b"trailer!"
    result = patch(data, out, {2: {"kernel_dma.coeff_size[1]": 0x40}})
    task = tdtools.load(data).tasks[2]
    (offset,) = differing_words(data, out.read_bytes())
    assert task.offset < offset < task.offset + task.size
    assert tdtools.load(out).tasks[2].lanes[1].size == 0x40
    assert result.edits == ((2, "kernel_dma.coeff_size[1]", task.lanes[1].size, 0x40),)


@pytest.mark.parametrize("name", ["anec/h13_conv.anec", "hwx/h13_conv.hwx", "hwx/h15_matmul.hwx"])
def test_an_edit_can_be_undone(name, corpus, out):
    out = out.with_suffix((corpus / name).suffix)
    (edit,) = patch(corpus / name, out, {0: {"in_channels": 7}}).edits
    assert len(differing_words((corpus / name).read_bytes(), out.read_bytes())) == 1
    patch(out, out.with_name("back"), {0: {edit.name: edit.before}})
    assert out.with_name("back").read_bytes() == (corpus / name).read_bytes()


def test_ranges_of_lanes_and_tasks(cli, model, out):
    result = cli("set", model, "coeff_size[2-4]=0x80", "--task=0,2", "-o", out, "--format=json")
    assert len(result.json["edits"]) == 6
    for task in tdtools.load(out).tasks[::2]:
        assert [lane.core for lane in task.lanes if lane.size == 0x80] == [2, 3, 4]


@pytest.mark.parametrize(
    ("given", "bits"),
    [
        (0.5, 0x3800),
        ("0.5", 0x3800),
        ("-1", 0xBC00),
        ("+2", 0x4000),
        ("0x4000", 0x4000),
        (0x4000, 0x4000),
        ("0", 0),
    ],
)
def test_half_precision(given, bits, out):
    patch(tdtools.build_file("h13", [SCALED]), out, {0: {"pe.scale": given}})
    assert tdtools.load(out).tasks[0]["pe.scale"] == bits


def test_of_two_writes_the_one_that_holds_is_changed(out):
    raw = struct.pack("<12I", 12 << 16, *[0] * 7, 3, 10, 3, 20)
    patch(tdtools.build_file("h15", [raw]), out, {0: {"common.in_channels": 30}})
    assert [write.value for write in tdtools.load(out).tasks[0].writes] == [10, 30]


def test_the_slot_of_a_relocated_packet(out):
    data, slot = tdtools.build_file("h15", [dense("h15", 64, 64)]), "kernel_dma.kernel_base.slot"
    patch(data, out, {0: {slot: 9}})
    assert {write.slot for write in tdtools.load(out).tasks[0].writes} == {None, 9}
    with pytest.raises(tdtools.BuildError, match="shares its bits"):
        patch(data, out, {0: {slot: 9, "kernel_dma.kernel_base_hi.slot": 8}})


@pytest.mark.parametrize(
    ("target", "assignment", "cause"),
    [
        ("h13", "common.in_channels=0x1000000", "does not fit"),
        ("h13", "common.in_channels=-1", "does not fit"),
        ("h13", "common.in_channels=1.5", "must be an integer"),
        ("h13", "pe.operation=divide", "mul"),
        ("h13", "pe.scale=1e6", "does not fit"),
        ("h13", "pe.scale=1e400", "does not fit"),
        ("h13", "coeff_size=64", "within coeff_size[0-15]"),
        ("h13", "coeff_size[0-16]=64", "within coeff_size[0-15]"),
        ("h13", "src2_base=0", "write l2.src2_base or tile_dma_src.src2_base"),
        ("h13", "pe.scale=1e-9", "does not fit"),
        ("h13", "pe.scale=2", "write 2.0"),
        ("h13", "pe.scale=half", "such as 0.5"),
        ("h13", "coeff_size[0]=64", "does not write"),
        ("h13", "coeff_size[3-1]=64", "lower index first"),
        ("h13", "header.dependency_task_id=0", "does not write"),
        ("h13", "header.next_pointer=0x100", "framing"),
        ("h13", "header.dependency_enable=1", "framing"),
        ("h15", "header.task_size=9", "framing"),
        ("h15", "common.in_channels.slot=1", "kind of a packet"),
        ("h13", "in_chanels=1", "did you mean"),
        ("h13", "pe.operation", "NAME=VALUE"),
    ],
)
def test_what_is_refused_writes_nothing(target, assignment, cause, cli, save, out):
    path = save(tdtools.build_file(target, [SCALED if target == "h13" else dense(target, 64, 64)]))
    result = cli("set", path, assignment, "-o", out)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("target", TARGETS)
def test_a_whole_header_word_cannot_break_the_framing(target, out):
    data, schema = small_program(target), tdtools.schema(target)
    first = tdtools.load(data).tasks[0]
    names = ("task_size", "next_size", "next_pointer", "dependency_enable")
    for ref in filter(None, (schema.find(f"header.{name}") for name in names)):
        word = ref.word.name
        for bit in range(ref.field.lsb, ref.field.lsb + ref.field.width):
            with pytest.raises(tdtools.BuildError, match="framing"):
                patch(data, out, {0: {word: first[word] ^ 1 << bit}})
            assert not out.exists()
    word = schema.find("header.task_id").word.name
    assert patch(data, out, {0: {word: first[word] ^ 1}}).program.tasks[0]["header.task_id"] == 1


@pytest.mark.parametrize("command", [["set", "in_channels=3"], ["strip"]])
@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("fixtures/d2048.hwx", "x.anec"),
        ("fixtures/d2048.hwx", "x.ANE"),
        ("tests/released/inputs/stripped.anec", "x.hwx"),
    ],
)
def test_a_copy_is_not_named_as_another_container(cli, tmp_path, command, source, name):
    every_task = ["--task=0-"] * len(command[1:])
    result = cli(command[0], source, *command[1:], *every_task, "-o", tmp_path / name)
    assert (result.status, "tdtools convert" in result.err) == (2, True)
    assert not list(tmp_path.iterdir())


def test_a_bare_stream_is_not_named_as_a_container(out):
    with pytest.raises(tdtools.UsageError, match="bare stream"):
        patch(tdtools.build_task("h13", SCALED), out, {0: {"in_channels": 3}}, raw="h13")


def test_a_task_must_be_chosen_among_several(cli, model, out):
    assert "--task" in cli("set", model, "in_channels=1", "-o", out).err
    with pytest.raises(tdtools.UsageError, match="no task -1"):
        patch(model, out, {-1: {"in_channels": 1}})


def test_it_never_writes_over_its_input(cli, model, save):
    original = model.read_bytes()
    overlay = save('extends = "h13"\n', "mine.toml")
    for output in (model, overlay):
        result = cli("set", model, "in_channels=1", "--task=0", "--schema", overlay, "-o", output)
        assert (result.status, "another name" in result.err) == (2, True)
    with pytest.raises(tdtools.UsageError, match="same bytes as the input"):
        patch(io.BytesIO(original), model, {0: {"in_channels": 1}})
    assert (model.read_bytes(), overlay.read_text()) == (original, 'extends = "h13"\n')


def test_only_the_findings_that_the_edit_caused_are_reported(cli, corpus, out):
    first = cli("set", corpus / "hwx/h13_gemm512.hwx", "end_of_network=0", "-o", out)
    assert (first.status, "error end-of-network: task 0" in first.out) == (1, True)
    second = cli("set", out, "header.exe_cycles=5", "-o", out.with_name("second.hwx"))
    assert (second.status, "caused no findings" in second.out) == (0, True)


def test_a_notch_that_was_there_is_not_blamed_on_the_edit(cli, out):
    result = cli("set", "fixtures/d2048.hwx", "in_channels=2047", "-o", out)
    assert (result.status, "caused no findings" in result.out) == (0, True)


def test_a_lane_moved_out_of_its_section_is_reported(corpus, out):
    result = patch(corpus / "hwx/h13_gemm512.hwx", out, {0: {"coeff_base[15]": 0x80000}})
    assert [finding.rule for finding in result.findings] == ["kernel-dma-out-of-bounds"]


def test_a_finding_names_its_layer(cli, save, out):
    path = save(tdtools.build_file("h13", [SCALED], layers={0: ["probs"]}))
    assert "bad-shape: task 0, layer probs" in cli("set", path, "in_channels=0", "-o", out).out
