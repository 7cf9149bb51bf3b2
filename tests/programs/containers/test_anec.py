"""The .anec files of each converter: generations, slots, tensors, and the rules about headers."""

import json
import re
import struct

import pytest

import tdtools
from tdtools.files import reading
from tdtools.programs.containers import anec
from tdtools.programs.containers.anec.header import HEADER
from tdtools.programs.lint.rules import partly_checked
from tdtools.testing.recipes import Data, Recipe

NOTCH = {"kernel-dma-notch", "kernel-dma-near-notch"}
COUNTS = ("body", "first", "count", "task_bytes", "weight_bytes", "inputs", "outputs")


def wrap(program, source, tensors, weights=b"", scratch=0, *, unit=0x4000, align=None, **stated):
    """An .anec of a program's tasks. `tensors` are by slot, and `stated` overrides the header."""
    first, last = program.tasks[0], program.tasks[-1]
    is_packed = program.schema.framing == "packed"
    tasks = bytes(16 * is_packed) + source[first.offset : last.offset + last.size]
    if align:  # end the tasks where no two alignments agree
        tasks += bytes((0x24 - len(tasks)) % 64)
    body = tasks + bytes(-len(tasks) % (align or (64 if is_packed else 16))) + weights
    outputs = sum(tensor.direction == "output" for tensor in tensors.values())
    right = len(body), first.size, len(program.tasks), len(tasks), len(weights)
    header = dict(zip(COUNTS, [*right, len(tensors) - outputs, outputs], strict=True)) | stated
    sizes, layouts = [header["body"], 0, 0, scratch] + [0] * 28, [0] * 6 * 32
    for slot, tensor in tensors.items():
        sizes[slot] = tensor.shape[0] * tensor.strides[0]
        layouts[6 * slot : 6 * slot + 6] = *tensor.shape, *tensor.strides[1:3]
    tiles = [stated.get("tiles", {}).get(n, -(-size // unit)) for n, size in enumerate(sizes)]
    head = struct.pack("<QIIQQII32I192Q", *(header[name] for name in COUNTS), *tiles, *layouts)
    return head.ljust(0x1000, b"\0") + body.ljust(header["body"], b"\0")


def built(target="h13", slots=(5, 4), *, header=None, values=(), weights=None, **options):
    """A convolution into scratch memory, and a ReLU of that into each output.

    `slots` are the input's and the outputs', and `header` gives them other slots in the header.
    """
    x, hidden = Data(8, 2, 40, slots[0]), Data(160, 2, 40, 3)
    outputs = [hidden._replace(slot=slot) for slot in slots[1:]]
    recipe = Recipe(target)
    recipe.add("conv", [x], hidden)
    for output in outputs:
        recipe.add("relu", [hidden], output)
    recipe.tasks[0].update(values)
    tensors = [x.tensor("x", "input"), *(each.tensor("y", "output") for each in outputs)]
    hwx = recipe.build()
    return wrap(
        tdtools.load(hwx),
        hwx,
        options.pop("tensors", {}) or dict(zip(header or slots, tensors, strict=True)),
        bytes(1 + n % 251 for n in range(recipe.weight_bytes)) if weights is None else weights,
        options.pop("scratch", hidden.size),
        **options,
    )


def findings(source, **options):
    return [(each.rule, each.severity) for each in tdtools.lint(tdtools.load(source, **options))]


def tensors_of(source):
    buffers = tdtools.load(source).tasks[0].slots.items()
    return {slot: (b.place, b.tensor.shape) for slot, b in buffers if b.tensor}


def is_same(a, b):
    return not tdtools.diff(tdtools.load(a), tdtools.load(b), weights=True)


X, Y = ("input", (1, 8, 2, 40)), ("output", (1, 160, 2, 40))
SLOT_ORDER = [("slot-order", "warning")]


@pytest.mark.parametrize("target", ["h11", "h13", "h14", "h15", "h16", "h18"])
def test_the_generation_comes_from_the_tasks(target):
    data = built(target)
    program = tdtools.load(data)
    assert target in program.anec.targets
    assert bool(program.warnings) == (len(program.anec.targets) > 1)
    assert (tensors_of(data), findings(data, target=target)) == ({4: Y, 5: X}, [])
    assert partly_checked(tdtools.load(data, target=target)) == {}


def test_every_command_takes_a_target(cli, save):
    path = save(built("h17"), "m.anec")
    out = path.with_name("out.anec")
    for command in (
        ["info", path],
        ["tasks", path],
        ["dump", path],
        ["lint", path],
        ["diff", path, path],
        ["explain", "op_mode", path],
        ["set", path, "header.exe_cycles=1", "--task=0", "-o", out],
    ):
        assert "h16" in (err := cli(*command).err) and "h17" in err and "--target" in err
        assert cli(*command, "--target=h17s")[::2] == (0, "")
    assert cli("strip", path, "-o", out, "--target=h17").status == 0
    assert cli("info", out, "--target=h17", "--format=json").json["target"] == "h17"
    assert tdtools.patch(path, out, {}, target="h17").program.target == "h17"


def test_a_wrong_target(cli, save):
    path = save(built("h14"), "m.anec")
    for target, cause in {"h13": "fit h14 better than h13", "h99": "unknown target"}.items():
        result = cli("lint", path, "--target", target)
        assert (result.status, cause in result.err) == (2, True)
    assert "is for h15, not h14" in cli("info", "fixtures/h15.hwx", "--target=h14").err
    assert cli("info", "fixtures/h15.hwx", "--target=h15").status == 0
    assert cli("diff", "fixtures/h15.hwx", path, "--target=h14")[::2] == (1, "")


@pytest.mark.parametrize("target", ["h13", "h14"])
def test_inputs_first_is_one_warning(target):
    data = built(target, (4, 5))
    assert (tensors_of(data), findings(data)) == ({4: X, 5: Y}, SLOT_ORDER)
    assert (
        "would compute zeros. Renumber the slots with `tdtools convert`"
        in tdtools.lint(tdtools.load(data))[0].message
    )


def test_tensors_may_begin_at_slot_6_only_in_later_generations():
    assert (findings(built("h15", (7, 6))), findings(built("h13", (7, 6)))) == ([], SLOT_ORDER)


@pytest.mark.parametrize(
    ("target", "slots", "header"),
    [("h14", (4, 5), (5, 4)), ("h15", (7, 6), (5, 4)), ("h14", (4, 5, 6), (5, 4, 6))],
)
def test_a_header_that_is_numbered_unlike_the_tasks(target, slots, header):
    data = built(target, slots, header=header, outputs=1)
    assert tensors_of(data) == {slots[0]: X, **dict.fromkeys(slots[1:], Y)}
    assert findings(data) == SLOT_ORDER
    assert tdtools.load(data).anec.header_slots == dict(zip(slots, header, strict=True))


def test_a_wrong_slot_is_not_taken_for_such_a_header():
    assert ("bad-slot", "error") in findings(built("h14", (20, 4), header=(5, 4)))
    assert ("buffer-out-of-bounds", "error") in findings(built("h13", (4, 5), header=(5, 4)))


def test_the_output_count_may_be_1_only_from_h14_on():
    assert findings(built("h14", (6, 4, 5), outputs=1)) == []
    assert findings(built("h13", (6, 4, 5), outputs=1)) == [("header-mismatch", "error")]


def test_a_slot_that_no_task_names_fills_the_counts():
    x, y = Data(8, 2, 40, 6).tensor("x", "input"), Data(160, 2, 40, 4).tensor("y", "output")
    data = built("h13", (6, 4), tensors={4: y, 5: y, 6: x, 7: x})
    assert tensors_of(data) == {4: Y, 5: Y, 6: X, 7: X}
    assert findings(data) == [("unused-tensor", "warning")] * 2


def test_the_weights_may_have_the_slot_behind_the_tensors():
    values = {"kernel_dma.kernel_base.slot": 8, "kernel_dma.kernel_base_hi.slot": 8}
    data = built("h16", (7, 6), values=values)
    assert (tdtools.load(data).tasks[0].sources[-1].place, findings(data)) == ("weights", [])


def test_the_element_type_comes_from_the_tasks():
    x, _ = tdtools.load(built(values={"common.in_format": "uint8"})).tensors
    assert (x.element_type, x.strides) == ("uint8", (2048, 256, 128, 1))


@pytest.mark.parametrize("habit", [{"body": 0x4000}, {"unit": 512}, {"body": 0x4000, "unit": 512}])
def test_a_whole_segment_and_small_tiles_change_nothing(habit):
    data = built(**habit)
    program = tdtools.load(data)
    assert (findings(data), program.warnings, is_same(data, built())) == ([], (), True)
    assert program.scratch_bytes == (160 * 256 if "unit" in habit else 0xC000)


@pytest.mark.parametrize("target", ["h13", "h14"])
@pytest.mark.parametrize(
    ("name", "change", "severity"),
    [
        ("first", 8, "error"),
        ("first", 0x8C, "error"),
        ("first", -0x20, "warning"),
        ("count", 1, "error"),
        ("count", -1, "error"),
        ("inputs", 1, "error"),
        ("outputs", 1, "error"),
    ],
)
def test_a_header_that_disagrees_is_a_finding(target, name, change, severity):
    right = struct.unpack_from("<QIIQQII", built(target))[COUNTS.index(name)]
    data = built(target, **{name: right + change})
    (finding,) = tdtools.lint(tdtools.load(data))
    assert (finding.rule, finding.severity) == ("header-mismatch", severity)
    assert (finding.data["actual"], is_same(data, built(target))) == (right, True)


def test_slots_that_are_too_small():
    assert ("header-mismatch", "error") in findings(built(tiles={4: 1}))
    assert findings(built(weights=bytes(0x8000), tiles={0: 1})) == [("header-mismatch", "error")]
    assert set(findings(built(scratch=0x4000))) == {("buffer-out-of-bounds", "error")}


def test_tasks_that_fill_slot_0_exactly():
    data = built(weights=b"", body=0x4000, task_bytes=0x4000)
    assert any("fill slot 0 exactly" in each.message for each in tdtools.lint(tdtools.load(data)))


@pytest.mark.parametrize(
    ("shape", "strides", "is_found"),
    [
        ((1, 1, 16, 40), (2048, 128), False),  # the same bytes in another shape
        ((1, 9, 2, 48), (256, 128), False),  # of which the task reads a slice
        ((1, 8, 2, 40), (160, 80), True),
        ((1, 8, 2, 40), (512, 256), True),
        ((1, 8, 2, 40), (384, 128), True),
        ((1, 40, 1, 1), (64, 64), True),
    ],
)
def test_header_strides(shape, strides, is_found):
    x = tdtools.Tensor("x", "main", "input", "float16", shape, (shape[1] * strides[0], *strides, 2))
    data = built(tensors={4: Data(160, 2, 40, 4).tensor("y", "output"), 5: x})
    assert findings(data) == [("header-strides", "warning")] * is_found


@pytest.mark.parametrize(("stride", "is_found"), [(0x4000, False), (0x4040, True)])
def test_an_unused_stride_past_its_slot(stride, is_found):
    data = built(values={"tile_dma_src.src1_depth_stride": stride})
    assert findings(data) == [("stride-past-slot", "error")] * is_found


def test_the_header_of_a_weight_file():
    blob = struct.pack("<II56xII56x", 1, 2, 0xDEADBEEF, 1) + bytes(0x1000)
    for before in (0, 0x100, 0x100040):
        assert findings(built(weights=bytes(before) + blob)) == [("blob-header", "warning")]


@pytest.mark.parametrize(("target", "align"), [("h13", 4), ("h14", 16), ("h13", 64)])
def test_misplaced_weights(target, align):
    data, right = built(target, align=align), built(target)
    task_bytes = struct.unpack_from("<Q", data, 0x10)[0]
    (finding,) = tdtools.lint(tdtools.load(data))
    stored = 0x1000 + task_bytes + -task_bytes % align
    assert (finding.rule, finding.data["stored_at"]) == ("misplaced-weights", stored)
    assert not is_same(data, right)


@pytest.mark.parametrize("trailing", [0, 12])
def test_weights_directly_behind_a_real_task(corpus, cli, save, trailing):
    right = corpus / "anec/h13_conv.anec"
    data = right.read_bytes()
    body = struct.pack("<Q", 0x274 + 0xC0 + trailing)
    path = save(body + data[8:0x1274] + data[0x1280:] + bytes(trailing), "direct.anec")
    assert "12 bytes late" in tdtools.lint(tdtools.load(path))[0].message
    assert cli("diff", "--weights", right, path).status != 0


@pytest.mark.parametrize("target", ["h13", "h14"])
def test_zeroed_tasks_are_damage_and_no_wrong_count(target):
    data = built(target)
    for task in tdtools.load(data).tasks:
        with pytest.raises(tdtools.FormatError):
            tdtools.load(data[: task.offset] + bytes(task.size) + data[task.offset + task.size :])


@pytest.mark.parametrize("target", ["h13", "h14"])
def test_the_parts_of_the_file(target, tmp_path):
    data = built(target)
    parts = tdtools.load(data).anec
    assert HEADER.build(parts.header) == data[:0x6A8]
    assert (parts.body, parts.tasks.start) == (range(0x1000, len(data)), 0x1000)
    assert (data[parts.weights.start :][:3], parts.weights.stop) == (b"\1\2\3", len(data))
    tdtools.strip(data, small := tmp_path / "small.anec")
    assert (findings(small), tdtools.load(small).warnings) == ([], ())
    assert tdtools.load(small).anec.is_stripped


def test_info_and_diff_show_the_sizes_and_the_flow_has_the_same_names(cli, save):
    a, b = save(built(), "a.anec"), save(built(scratch=0x4000), "b.anec")
    info = cli("info", a, "--format=json").json
    assert (info["scratch_bytes"], info["header"]["task_count"]) == (0xC000, 2)
    assert {"slot": 3, "bytes": 0xC000} in info["header"]["slots"]
    assert "scratch   48 KiB" in cli("info", a).out
    assert "scratch bytes 49,152 16,384" in " ".join(cli("diff", a, b).out.split())
    first, last = cli("tasks", a, "--flow", "--format=json").json["tasks"]
    names = [first["sources"][0]["name"], last["result"]["name"]]
    assert names == [tensor["name"] for tensor in info["tensors"]] == ["slot5", "slot4"]


@pytest.mark.parametrize(
    ("name", "target", "rules", "twin"),
    [
        ("h14_bmm", "h14", [], None),
        ("h14_attention", "h14", ["slot-order"], None),
        ("h16_reduce_max", "h16", ["slot-order"], None),
        ("h13_whole_segment", "h13", [], "conv"),
        ("h13_tiles_512", "h13", [], "conv"),
        ("h13_first_task_padded", "h13", ["header-mismatch"], "concat"),
        ("h13_first_task_capped", "h13", ["header-mismatch"], "concat"),
        ("h13_input_first", "h13", ["slot-order"], None),
        ("h13_header_strides", "h13", ["header-strides"], None),
        ("h13_depth_stride", "h13", ["stride-past-slot"], None),
        ("h13_blob_header", "h13", ["blob-header"], None),
        ("h13_select", "h13", [], None),
        ("h13_select_small_scratch", "h13", ["buffer-out-of-bounds"], None),
        ("h13_reduce_mean", "h13", ["slot-order"], None),
    ],
)
def test_the_files_of_other_converters(corpus, name, target, rules, twin):
    path = corpus / f"built/{name}.anec"
    program = tdtools.load(path.read_bytes())
    found = tdtools.lint(program)
    assert (program.target, sorted({each.rule for each in found})) == (target, rules)
    assert not twin or is_same(path, corpus / f"anec/h13_{twin}.anec")
    assert "first_task" not in name or "but it is 0x274" in found[0].message


def test_the_tensors_and_scratch_memory_of_those_files(corpus):
    first, select, small = (
        tdtools.load(corpus / f"built/h13_{name}.anec")
        for name in ("input_first", "select", "select_small_scratch")
    )
    assert {t.name: t.direction for t in first.tensors} == {"slot4": "input", "slot5": "output"}
    assert [t.element_type for t in select.tensors] == ["float16", "float16", "uint8", "float16"]
    assert dict(tdtools.diff(select, small).container)["scratch bytes"] == (417 << 14, 141 << 14)


def test_no_other_file_passes_for_one(corpus):
    for path in filter(lambda path: path.is_file(), corpus.rglob("*")):
        with reading(path) as file:
            assert anec.recognises(file) == (path.suffix == ".anec"), path


def test_each_buffer_of_a_real_hwx_leads_to_its_tensor(corpus):
    for path in corpus.glob("*/*.hwx"):
        program = tdtools.load(path)
        buffers = [b for b in program.tasks[0].slots.values() if b and b.place.endswith("put")]
        assert {buffer.tensor for buffer in buffers} == set(program.tensors), path
        assert all((b.name, b.place) == (b.tensor.name, b.tensor.direction) for b in buffers), path


@pytest.mark.parametrize("renumbers", [False, True])
def test_every_real_program_in_an_anec(corpus, renumbers):
    total = unchecked = 0
    for entry in json.loads((corpus / "programs.json").read_text()):
        name, target = entry["file"], entry["target"]
        source = (corpus / name).read_bytes()
        original = tdtools.load(source, raw=None if name.endswith(".hwx") else target)
        if renumbers and original.schema.framing == "linked":
            continue
        tensors = {
            t["slot"]: tdtools.Tensor(
                f"slot{t['slot']}", "main", side, t["dtype"], (*t["shape"],), (*t["strides"],)
            )
            for side in ("output", "input")
            for t in entry[f"{side}s"]
        }
        header = dict(enumerate(tensors.values(), 4)) if renumbers else tensors
        weights = constants(corpus, entry, source, original)
        program = tdtools.load(wrap(original, source, header, weights, entry["scratch_bytes"]))
        assert target in program.anec.targets, name
        rules = {each.rule for each in tdtools.lint(program)} - {"slot-order", *NOTCH}
        # The tests that made these two programs did take the header of weight.bin for weights.
        assert rules == ({"blob-header"} if re.search("h14_(rmsnorm|conv_k3)", name) else set()), (
            name
        )
        assert set(program.tensors) == set(tensors.values()), name
        total += len(program.tasks)
        unchecked += sum(map(len, partly_checked(program).values()))
    assert unchecked <= total // 20


def constants(corpus, entry, source, program):
    """A program's constants, or as many zeros as its tasks read if the corpus has none."""
    if "constants" in entry:
        return (corpus / entry["constants"]).read_bytes()
    if section := next((each for each in program.sections if each.holds_weights), None):
        return source[section.offset :][: section.size]
    end = program.tasks[-1].offset + program.tasks[-1].size
    slot = entry.get("constants_slot", -1)
    reads = [a.offset + a.size for task in program.tasks for a in task.sources if a.slot == slot]
    return source[end + -end % 64 :] or bytes(max(reads, default=0))
