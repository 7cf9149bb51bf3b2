import csv
import shutil
import subprocess
import sys
import tomllib

import pytest

import tdtools
from fixtures.build import TARGETS, dense
from tdtools.programs.registers import catalog
from tdtools.programs.registers.keys import check_keys

SCALES = {"16B": 16, "64B lines": 64, "4GiB": 1 << 32}
HAS_LANES = "kernel_dma.master_has_lanes"
SRC2_DMA = "common.src2_dma_enable"


@pytest.mark.parametrize("target", TARGETS)
def test_every_row_of_the_register_tables(corpus, target):
    table = "h11" if target in ("m10", "t0", "h12") else target
    path = corpus.parent / "registers" / f"{table}.tsv"
    if not path.exists():
        pytest.skip("there is no registers folder beside TDTOOLS_CORPUS")
    expected = set()
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        lanes = {"m10": "2", "t0": "16"}.get(target) if row["block"] == "kernel_dma" else None
        numbers = [
            lanes or row["count"],
            *(row[k] for k in ("byte_address", "stride", "lsb", "width")),
        ]
        names = row["block"], row["register"], row["field"] or row["register"]
        unit = SCALES.get(row["unit"], row["unit"])
        expected.add((*names, *(int(n, 0) for n in numbers), unit, row["enum"], row["evidence"]))
    found = {
        (
            *(r.block, r.name, f.name, r.count, r.address, r.stride, f.lsb, f.width),
            f.scale if f.scale > 1 else f.unit,
            ";".join(f"{name}={number}" for name, number in f.enum.items()),
            f.evidence,
        )
        for r in tdtools.schema(target).registers.values()
        for f in r.fields
    }
    # Running whole programs corrected some rows, and the tables have none for a few bits.
    corrected = {"pool_mode", "post_function", "first_source", "acc_bias", "src2_from_dma"}
    corrected |= {"pe_out_transpose", "src1_transpose", "fill_lower_cores", "lut_base", "lut_size"}
    corrected |= {"kernel_ocg_stride", "kernel_group_stride", "aux_base", "aux_base_hi"}
    added = {"dependency_task_id", "src2_dma_enable", "src2_type", "master_has_transfer"}
    added |= {"relu_max", "dst_dependency"}
    assert {row[2] for row in expected - found} <= corrected
    assert {row[2] for row in found - expected} <= corrected | added
    assert {row[:-3] for row in expected - found if row[2] != "src2_from_dma"} <= {
        row[:-3] for row in found
    }


def real_tasks(corpus):
    programs = [tdtools.load(path) for path in corpus.glob("hwx/*.hwx")]
    streams = [*corpus.glob("streams/*.bin"), *corpus.glob("kernels/*.bin")]
    programs += [tdtools.load(path, raw=path.name.partition("_")[0]) for path in streams]
    return [task for program in programs for task in program.tasks]


def test_real_tasks_bear_out_the_bits_named_later(corpus):
    tasks = real_tasks(corpus)
    lanes = {(task.get(HAS_LANES, 0), bool(task.lanes)) for task in tasks if HAS_LANES in task}
    assert lanes == {(0, False), (1, True)}
    sources = {(task[SRC2_DMA], task["l2.src2_from_dma"]) for task in tasks if SRC2_DMA in task}
    assert sources == {(0, 0), (1, 1)}


def test_no_real_task_writes_an_unknown_address(corpus):
    assert {task.unknown_addresses for task in real_tasks(corpus)} == {()}


def built(target, values, **options):
    return tdtools.load(tdtools.build_file(target, [values]), **options).tasks[0]


def test_a_reserved_address_keeps_its_name_and_is_not_reported(save, cli):
    values = {"unknown.0x13840": 0x100, "unknown.0x13870": 1}
    task = built("h13", values)
    assert task["unknown.0x13840"] == task.fields["unknown.0x13840"] == 0x100
    assert task.unknown_addresses == (0x13870,)
    path = save(tdtools.build_file("h13", [values]))
    assert "unknown.0x13840" in cli("dump", path, "--field", "unknown.*").out


def test_a_later_generation_does_not_inherit_reserved_addresses():
    assert built("h14", {"unknown.0x1160": 1}).unknown_addresses == (0x1160,)


@pytest.mark.parametrize("target", TARGETS)
def test_a_shipped_map_has_valid_keys(target):
    document = tomllib.loads((catalog._SHIPPED / f"{target}.toml").read_text("utf-8"))
    check_keys(document)
    with pytest.raises(tdtools.Error, match="subtyp: unknown key; did you mean subtype"):
        check_keys(document | {"subtyp": 1})


def test_shipped_maps_load_without_msgspec():
    code = "import sys, tdtools; tdtools.schema('h19'); print('msgspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("text", "replaced"),
    [
        ('[ne.mac_config]\nmine = { bits = "2" }', {"ne.op_mode"}),
        ('[ne]\nmine = { at = 0x80, aliases = ["op_mode"] }', {"ne.op_mode"}),
        ('[ne]\nop_mode = { bits = "0" }', set()),
        ("[common]\nmine = { at = 0 }", {"common.in_width", "common.in_height"}),
    ],
)
def test_an_overlay_replaces_only_the_shipped_fields_in_its_way(save, text, replaced):
    schema = tdtools.schema("h15", save(f'extends = "h15"\n{text}\n', "mine.toml"))
    assert tdtools.schema("h15").values.keys() - schema.values.keys() == replaced


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("[tile_dma_src]\nmine = { at = 0x40 }", "tile_dma_src.mine", 0x100),
        ('[common.task_config]\nmine = { bits = "0-1" }', "common.mine", 3),
        ('[common.task_config]\nmine = { bits = "1" }', "common.task_config.unnamed", 1),
        ('[common.task_config]\nsrc2_dma_enable = { bits = "0" }', "common.task_config.unnamed", 2),
        ('[common]\nremove = ["task_config"]\nmine = { at = 0x34 }', "common.mine", 3),
    ],
)
def test_an_overlay_may_name_a_reserved_address_or_a_bit_named_later(save, text, name, value):
    overlay = save(f'extends = "h13"\n{text}\n', "mine.toml")
    values = {"unknown.0x13840": 0x100, "common.task_config.unnamed": 1, SRC2_DMA: 1}
    assert built("h13", values, schema=overlay)[name] == value


@pytest.mark.parametrize(
    ("target", "name", "default"),
    [
        ("h11", "kernel_dma.coeff_cache_hint[7]", 2),
        ("h13", "kernel_dma.coeff_cache_hint[0]", 2),
        ("h15", "kernel_dma.coeff_enable[15]", 0),
        ("h15", "kernel_dma.coeff_size[3]", 0x40),
        ("h14", "ne.palette_bits", 8),
        ("h18", "common.out_format", 2),
        ("h16", "common.in_width", 256),
        ("h15", "common.in_width", None),
        ("h19", "common.in_width", None),
    ],
)
def test_defaults(target, name, default):
    assert tdtools.load(tdtools.build_file(target, [{}])).tasks[0][name] == default


@pytest.mark.parametrize(("name", "target"), [("h15g", "h15"), ("H16", "h16"), ("h18g", "h19")])
def test_variants_share_a_map(name, target):
    assert tdtools.schema(name).target == target


def test_a_register_struct_parses_and_builds():
    struct = tdtools.schema("h15").registers["ne.mac_config"].struct
    parsed = struct.parse(bytes.fromhex("0c1c1080"))
    assert (parsed.op_mode, parsed.binary_point, parsed.unnamed) == (4, -4, 0x80000000)
    assert struct.build(parsed).hex() == "0c1c1080"
    assert struct.build({"op_mode": "bypass"}).hex() == "04000000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[ne.mac_config]\nmine = { bits = "2-3" }\nop_mode = { bits = "0-2" }',
            "ne.mac_config: fields op_mode and mine overlap",
        ),
        ("[ne]\na = { at = 4 }\nb = { at = 4 }", "ne.b: shares the address 0x4904 with ne.a"),
        ("[kernel_dma]\ncoeff_size = { count = 17 }", "as arrays of one length"),
        ('[ne]\nmine = { at = 0x80, bitz = "1" }', "ne.mine.bitz: unknown key; did you mean bits"),
        ('[ne]\nmine = { at = 0x80, bits = "9-3" }', "ne.mine.bits: must be a bit or a range"),
        ("[ne]\nmine = { at = 0x81 }", "ne.mine.at: must be a multiple of 4"),
        (
            '[ne]\nop_mod = { bits = "0" }',
            'ne.op_mod: a new register needs "at"; did you mean op_mode',
        ),
        ("[ne]\nop_mode = { default = 8 }", "ne.op_mode: its default or enum: 8 does not fit"),
        ('[ne]\nop_mode = { evidence = "sure" }', "ne.op_mode.evidence: must be"),
        ('[ne]\nop_mode = { unit = "fp16" }', "ne.op_mode: the unit fp16 needs 16 bits"),
        ('[ne]\nop_mode.aliases = ["b"]\nb.at = 0x80', "its alias ne.b is taken"),
        ('[ne]\nremove = ["nothing"]', "ne.remove: there is no field or register nothing"),
        ("[mine]\nx = { at = 0 }", 'mine: a new block needs "base"'),
        ('[header]\nremove = ["task_size"]', "header.task_size: packed framing needs it"),
        ('[kernel_dma]\nremove = ["coeff_base"]', "kernel_dma: needs coeff_enable"),
        ("header_words = 9", "header: needs a register for each of its 9 words"),
        ("format_version = 2", "needs a later tdtools"),
        ("[ne", "not TOML"),
        ("[ne]\nreserved = [3]", "ne.reserved: must be a list of offsets"),
        pytest.param("chips = " + "[" * 5000, "nested too deeply", id="deep array"),
        pytest.param("[ne]\nx = " + "{a=" * 5000, "nested too deeply", id="deep table"),
        pytest.param("[ne.op_mode.enum" + ".a" * 3000 + "]", "must be a table", id="long key"),
        pytest.param("subtype = " + "9" * 5000, "5000 digits", id="long number"),
        pytest.param("[ne]\nx.at = 0x" + "f" * 5000, "must be a multiple", id="long address"),
        pytest.param("[ne]\nop_mode.default = 0x" + "f" * 5000, "must be", id="long default"),
    ],
)
def test_a_faulty_map_is_refused_by_entry(save, cli, text, message):
    path = save(f'extends = "h15"\n{text}\n', "mine.toml")
    result = cli("lint", "fixtures/h13.hwx", "fixtures/h15.hwx", "--schema", path)
    assert result.status == 2
    assert result.err.startswith(f"tdtools: error: {path}: ")
    assert message in result.err
    assert result.err.count("\n") == 1


@pytest.mark.parametrize("kept", [[], ["h11.toml", "h15.toml"]])
def test_missing_maps_are_called_a_broken_installation(cli, monkeypatch, tmp_path, kept):
    for name in kept:
        shutil.copy(catalog._SHIPPED / name, tmp_path)
    monkeypatch.setattr(catalog, "_SHIPPED", tmp_path)
    monkeypatch.setattr(catalog, "_shipped", catalog._shipped.__wrapped__)
    result = cli("tasks", "fixtures/h15.hwx")
    assert (result.status, "installation of tdtools is broken" in result.err) == (2, True)


# Version 1 of the format. Users have stored such files, so this text must always load.
OVERLAY = """\
format_version = 1
extends = "h15"

[ne]
mystery = { at = 0x80, bits = "4-7", scale = 16, default = 32, enum = { big = 0xf0 } }
binary_point = { bits = "8-13", evidence = "reported" }
remove = ["arg_select"]

[ne.mac_config]
picker = { bits = "20-23", aliases = ["arg_select"], description = "Mine" }
"""


def test_an_overlay_adds_corrects_and_renames(save):
    data = tdtools.build_file("h15", [{"unknown.0x4980": 0xF1, "ne.arg_select": 3}, {}])
    overlay = save(OVERLAY, "mine.toml")
    program = tdtools.load(data, schema=overlay)
    first, second = program.tasks
    assert (first["ne.mystery"], first.label("ne.mystery"), second["ne.mystery"]) == (
        240,
        "big",
        32,
    )
    assert first["ne.mystery.unnamed"] == 1
    assert first["ne.picker"] == first["ne.arg_select"] == 3
    assert program.schema.values["ne.binary_point"].field.width == 6
    assert program.schema.values["common.in_channels"].field.evidence == "file"
    assert tdtools.load(data).tasks[0]["unknown.0x4980"] == 0xF1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_every_decoding_command_takes_an_overlay(save, cli, encoding):
    overlay = save(OVERLAY.replace("\n", "\r\n").encode(encoding), "mine.toml")
    a, b = (save(tdtools.build_file("h15", [{"unknown.0x4980": n}]), f"{n}.hwx") for n in (16, 32))
    for command in (["dump", a], ["diff", a, b], ["explain", "mystery"]):
        assert "ne.mystery" in cli(*command, "--schema", overlay).out
    for command in (["info"], ["tasks"], ["lint", "--select", "unknown-register"]):
        assert cli(*command, a, "--schema", overlay).status == 0


def test_a_utf16_overlay_is_refused(save):
    with pytest.raises(tdtools.SchemaError, match="save the file as UTF-8"):
        tdtools.schema("h15", save(OVERLAY.encode("utf-16"), "mine.toml"))


def test_an_overlay_for_another_target_is_mentioned(save, cli):
    result = cli("tasks", "fixtures/h14.hwx", "--schema", save(OVERLAY, "mine.toml"))
    assert "mine.toml is for h15" in result.err


def test_a_new_generation_is_one_file(save):
    overlay = save('extends = "h19"\nsubtype = 12\n[kernel_dma]\nbase = 0x6500\n', "h20.toml")
    schema = tdtools.schema("h20", overlay)
    data = tdtools.build_file(schema, [dense("h19", 2048, 4096)])
    with pytest.raises(tdtools.FormatError, match=r"subtype 12 .* --schema"):
        tdtools.load(data)
    program = tdtools.load(data, schema=[overlay])
    assert program.target == "h20"
    assert 0x65A0 in [write.address for write in program.tasks[0].writes]
    assert [finding.rule for finding in tdtools.lint(program)] == ["kernel-dma-notch"]
    assert {value.field.evidence for value in schema.values.values()} == {"inferred"}
