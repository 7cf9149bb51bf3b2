import struct
import subprocess
import sys
import tomllib

import pytest

import tdtools
from fixtures.accessors import build

LIBRARY = "fixtures/accessors/accessors.dylib"
BYTES = build.LIBRARY.read_bytes()
ARM64, ARM64E, X86_64 = (0x0100000C, 0), (0x0100000C, 0x80000002), (0x01000007, 3)
REAL_SAMPLE = struct.pack("<3I", 0xB9449C08, 0x33181428, 0xB9049C08)


def thin(cpu):
    return BYTES[:4] + struct.pack("<2I", *cpu) + BYTES[12:]


def universal(*cpus):
    room = 1 << 17
    entries = [struct.pack(">5I", *cpu, room * n, len(BYTES), 14) for n, cpu in enumerate(cpus, 1)]
    header = struct.pack(">2I", 0xCAFEBABE, len(cpus)) + b"".join(entries)
    return b"".join(part.ljust(room, b"\0") for part in [header, *map(thin, cpus)])


def renamed(old, new):
    assert old in BYTES and len(old) == len(new)
    return BYTES.replace(old, new)


@pytest.fixture
def accessors(cli):
    def by_name(*options, library=LIBRARY):
        found = cli("recover", library, "--format", "json", *options).json["accessors"]
        return {entry["name"]: entry for entry in found}

    return by_name


def test_text(cli, golden):
    result = cli("recover", LIBRARY, "--target", "h16")
    assert (result.status, result.err) == (1, "")
    golden("recover", result.out)


def test_the_real_sample_is_the_binary_point(accessors):
    assert REAL_SAMPLE in BYTES  # clang makes the same three words of sample.cpp
    assert accessors("--target", "h16")["SetNEBinaryPoint"] == {
        "td_version": 17,
        "target": "h16",
        "name": "SetNEBinaryPoint",
        "symbol": "__ZN8ZinAneTdILj17EE16SetNEBinaryPointEi",
        "verdict": "agrees",
        "object_offset": 0x49C,
        "lsb": 8,
        "width": 6,
        "block": "ne",
        "address": 0x4904,
        "extrapolated": False,
        "schema_fields": [{"name": "ne.binary_point", "address": 0x4904, "lsb": 8, "width": 6}],
        "stopped": None,
    }


@pytest.mark.parametrize(
    ("name", "verdict", "address", "ours"),
    [
        ("GetWin", "agrees", 0x4, ["common.in_width"]),
        ("SetPEBias", "agrees", 0x4504, ["pe.bias"]),
        ("SetKernelWidth", "differs", 0x28, ["common.kernel_width"]),
        ("SetNEZeroPoint", "differs", 0x492C, ["ne.zero_point"]),
        ("SetNEDitherMode", "new", 0x4904, []),
        ("SetL2Spare", "new", 0x4160, []),
        ("SetNETail", "new", 0x4930, []),
        ("SetBookkeeping", "unplaced", None, []),
        ("SetStrides", "unresolved", None, []),
    ],
)
def test_verdicts(accessors, name, verdict, address, ours):
    entry = accessors("--td-version", 17)[name]
    assert (entry["verdict"], entry["address"]) == (verdict, address)
    assert [field["name"] for field in entry["schema_fields"]] == ours
    assert entry["extrapolated"] == (name == "SetNETail")


def test_an_unresolved_accessor_says_where_it_stopped(accessors):
    stop = accessors()["SetStrides"]["stopped"]
    assert stop["instruction"] == "str w8, [x0, #0x220]"
    assert struct.unpack_from("<I", BYTES, stop["at"]) == (0xB9022008,)


def test_a_field_that_lands_exactly_on_another_differs(accessors, save):
    swapped = """extends = "h16"
        [ne.mac_config]
        binary_point = { bits = "2-7" }
        other = { bits = "8-13" }
        [ne]
        remove = ["op_mode", "kernel_mode", "bias_enable", "passthrough_enable",
                  "matrix_bias_enable"]"""
    entry = accessors("--schema", save(swapped, "swapped.toml"))["SetNEBinaryPoint"]
    assert entry["verdict"] == "differs"
    assert [field["name"] for field in entry["schema_fields"]] == ["ne.binary_point", "ne.other"]


def test_without_a_choice_every_version_is_read(accessors):
    assert {(e["td_version"], e["target"]) for e in accessors().values()} == {
        (17, "h16"),
        (20, "h18"),
    }


def test_the_status_is_0_only_if_all_agree(cli, save):
    agreeing = renamed(b"Lj17EE16SetNEBinaryPoint", b"Lj99EE16SetNEBinaryPoint")
    schema = save('extends = "h16"\ntd_version = 99', "v99.toml")
    assert cli("recover", save(agreeing), "--td-version", 99, "--schema", schema).status == 0
    assert cli("recover", save(agreeing), "--td-version", 99).status == 1
    unresolved = renamed(b"Lj17EE10SetStrides", b"Lj99EE10SetStrides")
    assert cli("recover", save(unresolved), "--td-version", 99, "--schema", schema).status == 1


def test_a_user_supplies_the_offsets_of_a_new_version(cli, accessors, save):
    library = save(BYTES.replace(b"ILj17EE", b"ILj31EE"))
    assert "td_version = 31" in cli("recover", library, "--td-version", 31).out
    assert accessors(library=library)["SetNEBinaryPoint"]["address"] is None

    text = 'extends = "h16"\nsubtype = 99\ntd_version = 31\n[ne]\nobject_offset = 0x498'
    options = "--target", "h20", "--schema", save(text, "h20.toml")
    found = accessors(*options, library=library)
    assert found["SetNEBinaryPoint"]["verdict"] == "agrees"
    # With offsets missing, what lies behind ne may be any other block.
    assert found["SetNETail"]["verdict"] == found["SetPEBias"]["verdict"] == "unplaced"
    assert "tile_dma_src" in cli("recover", library, *options).out


def test_the_overlay_makes_the_new_fields_agree(cli, accessors, save, golden):
    text = cli("recover", LIBRARY, "--target", "h16", "--format", "toml").out
    golden("recover_overlay", text)
    overlay = save(text, "new.toml")
    value = tdtools.schema("h16", overlay).values["ne.dither_mode"]
    assert (value.word.address, value.field.mask) == (0x4904, 0x30000000)
    assert cli("dump", "fixtures/h16.hwx", "--schema", overlay).status == 0
    before, after = accessors("--target", "h16"), accessors("--target", "h16", "--schema", overlay)
    for name, entry in before.items():
        assert after[name]["verdict"] == {"new": "agrees"}.get(entry["verdict"], entry["verdict"])


@pytest.mark.parametrize("start", [0x0, 0x200, 0x400, 0x600])
def test_an_overlay_of_random_fields_is_accepted_and_only_adds(cli, save, start):
    blocks = "kernel_dma", "tile_dma_src", "tile_dma_dst", "l2", "pe", "ne", "common", "cache_dma"
    tables = "".join(f"[{b}]\nobject_offset = {start + 0xC0 * n}\n" for n, b in enumerate(blocks))
    offsets = save(f'extends = "h18"\n{tables}', "offsets.toml")
    result = cli("recover", LIBRARY, "--target", "h18", "--schema", offsets, "--format", "toml")
    before, after = (
        {name: (value.word.address, value.field.mask) for name, value in schema.values.items()}
        for schema in (tdtools.schema("h18"), tdtools.schema("h18", save(result.out, "new.toml")))
    )
    assert before.items() < after.items()


def test_new_fields_that_overlap_are_left_out(cli, save):
    wider = renamed(struct.pack("<I", 0x531C7500), struct.pack("<I", 0x531C7900))  # ubfx, 2 to 3
    text = cli("recover", save(wider), "--target", "h16", "--format", "toml").out
    assert "mac_config" not in tomllib.loads(text)["ne"]
    assert "overlap another new field's: SetNEDitherMode" in text


@pytest.mark.parametrize(
    ("name", "field"),
    [
        (b'Set"\\\n\x1b\xff"\x7f', ""),
        (b"SetUnnamed", "unnamed_2"),
        (b"SetControl", "control_2"),
        (b"Set2ndPass", "field_2_nd_pass"),
    ],
)
def test_any_name_gives_a_valid_overlay(cli, save, name, field):
    library = save(renamed(b"SetL2Spare", name))
    assert "\x1b" not in cli("recover", library, "--target", "h16").out
    overlay = save(cli("recover", library, "--target", "h16", "--format", "toml").out, "new.toml")
    names = [v.name for v in tdtools.schema("h16", overlay).word_at(0x4160).fields]
    assert len(names) == 1 and names[0].startswith(f"l2.{field}")


@pytest.mark.parametrize(
    ("content", "architecture"),
    [
        (thin(ARM64E), "arm64e"),
        (universal(X86_64, ARM64), "arm64"),
        (universal(ARM64, ARM64E, X86_64), "arm64e"),
    ],
    ids=["arm64e", "universal", "both"],
)
def test_thin_and_universal(cli, save, content, architecture):
    found, plain = (
        cli("recover", path, "--target", "h16", "--format", "json").json
        for path in (save(content), LIBRARY)
    )
    assert (found["architecture"], found["accessors"]) == (architecture, plain["accessors"])


def refusal(result):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    return result.err


BAD_FILES = {
    "stripped or is another library; extract": BYTES.replace(b"Zin", b"Zap"),
    "is for x86_64, not arm64; extract": thin(X86_64),
    "its code is for x86_64": universal(X86_64),
    "for an unknown CPU": thin((0x1234, 0)),
    "whole dyld shared cache; extract": b"dyld_v1  arm64e\0" + bytes(4096),
    "linker's stub": b"--- !tapi-tbd\n",
    "this is a .hwx": (build.FOLDER.parent / "h16.hwx").read_bytes(),
    "not a Mach-O": b"",
    "cut off at offset": BYTES[:-100],
    "cut off": BYTES[:20],
    "damaged or cut off": universal(X86_64, ARM64)[:200_000],
    "no __TEXT segment": BYTES.replace(b"__TEXT", b"__TE\xffT"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files(cli, save, cause):
    assert cause in refusal(cli("recover", save(BAD_FILES[cause])))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fixtures"], "this is a folder"),
        (["nothing.dylib"], "cannot read it"),
        (["/System/Library/NoSuch.framework/ANECompiler"], "dyld shared cache"),
        ([LIBRARY, "--target", "h16", "--td-version", 17], "not both"),
        ([LIBRARY, "--target", "h15"], "no accessors of version 8, only of 17 and 20"),
        ([LIBRARY, "--target", "h99"], "unknown target"),
        ([LIBRARY, "--target", "m10"], "version of m10 is not known"),
        ([LIBRARY, "--format", "toml"], "choose among 17, 20"),
        ([LIBRARY, "--format", "toml", "--target", "h18"], "needs the block offsets"),
    ],
)
def test_bad_arguments(cli, arguments, cause):
    assert cause in refusal(cli("recover", *arguments))


def test_two_blocks_cannot_share_an_offset(cli, save):
    schema = save('extends = "h16"\n[pe]\nobject_offset = 0x498', "clash.toml")
    assert "share the object_offset" in refusal(cli("recover", LIBRARY, "--schema", schema))


def test_the_help_says_experimental_and_loads_nothing_heavy():
    script = (
        "import sys; from tdtools.cli.main import run; run(['-h']); run(['recover', '-h']);"
        "sys.exit(bool({'lief', 'capstone', 'tdtools.programs.recover'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    words = " ".join(done.stdout.split())
    assert words.count("Experimental") == 2
    assert "has not been run on Apple's library" in words


@pytest.mark.parametrize("output", ["text", "toml"])
def test_the_whole_output(cli, golden, output):
    golden(f"recover_{output}", cli("recover", LIBRARY, "--target", "h16", "--format", output).out)
