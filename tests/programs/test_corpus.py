"""Real compiler output, against its index, another project's decoding, and LIEF."""

import csv
import json
from itertools import groupby

import lief
import pytest

import tdtools


@pytest.fixture(scope="module")
def files(corpus):
    """Each row of the index, with its path and its program."""
    with (corpus / "index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    assert rows
    paths = [corpus / row["file"] for row in rows]
    return [
        (row, path, tdtools.load(path, raw=row["target"] if path.suffix == ".bin" else None))
        for row, path in zip(rows, paths, strict=True)
    ]


def test_targets_tasks_and_lanes_are_as_listed(files):
    for row, _, program in files:
        lanes = [
            f"{task.index}:{len(task.lanes)}x"
            + "|".join(map(hex, sorted({lane.size for lane in task.lanes})))
            for task in program.tasks
            if task.lanes
        ]
        found = program.target, str(len(program.tasks)), " ".join(lanes) or "-", program.warnings
        assert found == (row["target"], row["tasks"], row["lanes"], ()), row["file"]


def test_registers_match_an_independent_decoding(files):
    decoded = [(path, program) for _, path, program in files if path.with_suffix(".json").exists()]
    assert decoded
    for path, program in decoded:
        expected = json.loads(path.with_suffix(".json").read_text())["tasks"]
        for task, answer in zip(program.tasks, expected, strict=True):
            registers = {int(key, 16): int(word, 16) for key, word in answer["registers"].items()}
            assert {write.address: write.value for write in task.writes} == registers, path
            assert task.size == answer["size"]


def test_every_task_encodes_to_its_own_bytes(files):
    for _, path, program in files:
        data, struct = path.read_bytes(), program.schema.task
        for task in program.tasks:
            assert struct.build(struct.parse(task.raw)) == data[task.offset :][: task.size], path


def test_fields_are_what_the_structs_parse(files):
    for _, path, program in files:
        for task in program.tasks:
            for address, raw in {write.address: write.value for write in task.writes}.items():
                word = program.schema.word_at(address)
                parsed = word.register.struct.parse(raw.to_bytes(4, "little"))
                for value in word.fields:
                    assert task[value.name] == parsed[value.field.name], (path, value.name)


def test_a_task_rebuilt_from_its_fields_has_the_same_words(files):
    for _, path, program in files:
        rebuilt = tdtools.build_file(program.target, [task.fields for task in program.tasks])
        for ours, real in zip(tdtools.load(rebuilt).tasks, program.tasks, strict=True):
            assert {w[1:] for w in ours.writes} == {w[1:] for w in real.writes}, path


def test_sections_agree_with_lief(files):
    for _, path, program in files:
        if path.suffix == ".hwx":
            fat = lief.MachO.parse(str(path))
            theirs = [
                (s.segment_name, s.name, s.virtual_address, s.size, s.offset)
                for s in fat.at(0).sections
            ]
            assert [tuple(vars(section).values()) for section in program.sections] == theirs


def test_only_the_notch_rules_fire_and_only_on_lanes_of_a_mebibyte(files):
    for row, _, program in files:
        listed = [entry.split(":") for entry in row["lanes"].split() if entry != "-"]
        large = [int(task) for task, lanes in listed if int(lanes.split("x")[-1], 16) >= 1 << 20]
        findings = tdtools.lint(program)
        assert [finding.task for finding in findings] == large
        assert {finding.rule for finding in findings} <= {
            "kernel-dma-notch",
            "kernel-dma-near-notch",
        }


def test_lanes_with_constant_weights_end_where_the_section_does(corpus):
    (task,) = tdtools.load(corpus / "hwx/h13_gemm512.hwx").tasks
    section, offset = task.weight_location
    assert offset + task.lanes[-1].base + task.lanes[-1].size == section.size == 512 * 512 * 2
    assert tdtools.load(corpus / "hwx/h15_matmul.hwx").tasks[0].weight_location is None


def test_a_stripped_file_is_the_same_program(files, tmp_path):
    for _, path, program in files:
        if path.suffix == ".hwx":
            tdtools.strip(path, tmp_path / "small.hwx")
            small = tdtools.load(tmp_path / "small.hwx")
            result = tdtools.diff(program, small)
            assert (bool(result), result.container, small.warnings) == (False, (), ())
            saved = path.stat().st_size - (tmp_path / "small.hwx").stat().st_size
            assert saved == program.weight_bytes


def test_another_generation_is_refused_or_doubted(files):
    families = {"h13": ["h11", "h14", "h15"], "h14": ["h13", "h15", "h16"], "h15": ["h13", "h14"]}
    for row, path, _ in files:
        for wrong in families.get(row["target"], ["h13", "h14"]) if path.suffix == ".bin" else ():
            with pytest.raises(tdtools.FormatError, match=f"is {wrong} the right target"):
                tdtools.load(path, raw=wrong)
        if row["target"] == "h16":
            assert "is h15 the right target" in tdtools.load(path, raw="h15").warnings[0]


def test_two_generations_of_one_layer_agree_on_shape_and_lanes(corpus, cli):
    files = corpus / "hwx/h14_matmul.hwx", corpus / "hwx/h15_matmul.hwx"
    chosen = "common.in_*,common.out_*,coeff_enable,coeff_base,coeff_size"
    assert cli("diff", *files, "--field", chosen, "--all").status == 0
    short, full = (cli("diff", *files, "--format=json", *more) for more in ([], ["--all"]))
    (entry,), (everything,) = short.json["tasks"], full.json["tasks"]
    assert short.status == 1
    assert (
        entry["one_sided"] == sum(None in change["values"] for change in everything["changes"]) > 0
    )


def test_softmin_is_softmax_with_one_task_in_front(corpus, cli):
    files = [corpus / f"streams/h13_{name}.bin" for name in ("softmax", "softmin")]
    tasks = cli("diff", "--raw", "h13", *files, "--format", "json").json["tasks"]
    assert [entry["indices"] for entry in tasks] == [[None, 0], [0, 1], [1, 2]]


def test_the_mlp_is_near_the_notch_and_on_it(corpus, cli):
    path = corpus / "streams/h14_mlp_m1_k2048_h4096.bin"
    findings = cli("lint", "--raw", "h14", path, "--format", "json").json["findings"]
    assert [(each["rule"], each["task"], each["data"]["distance_lines"]) for each in findings] == [
        ("kernel-dma-near-notch", 1, 2),
        ("kernel-dma-notch", 2, 0),
    ]
    assert cli("lint", corpus / "hwx").status == 0


def test_info_and_symbols(corpus, cli):
    info = cli("info", corpus / "hwx/h13_conv.hwx", "--symbols", "--format", "json").json
    assert info["compiler"] == "zin_ane_compiler v4.2.1"
    assert [(t["name"], t["direction"], t["shape"]) for t in info["tensors"]] == [
        ("image", "input", [1, 3, 1, 1]),
        ("probs@output", "output", [1, 3, 1, 1]),
    ]
    assert [s["name"][-5:] for s in info["symbols"][:3]] == ["_ne_0", "_ne_1", "_ne_2"]
    assert [entry["offset"] for entry in info["relocations"]] == [0x74, 0x78, 0x7C]


def test_operations_are_what_the_index_says(files):
    operations = {
        path.stem: [name for name, _ in groupby(task.operation for task in program.tasks)]
        for _, path, program in files
    }
    assert operations["h13_relu"] == ["relu activation"]
    assert operations["h13_concat"] == ["copy"]
    assert operations["h13_mul"] == ["elementwise mul"]
    assert operations["h16_add_1x64x8x8"] == ["elementwise add"]
    assert operations["h14_conv_k3_c128_n128_s16_st2_g1_bias1"] == ["conv 3x3"]
