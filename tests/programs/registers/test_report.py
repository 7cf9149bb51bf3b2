"""`tdtools schema`: a generation's map as text, JSON and a C header."""

import shutil
import subprocess

import pytest

import tdtools
from fixtures.build import TARGETS, dense

HOSTILE = r"""
extends = "h15"
chips = ["*/ #error chips /*"]

[ne.mine]
at = 0x80
bits = "4-7"
unit = "*\\\n/ #error unit"
description = "*/\n#error description\n/*/ ??/"
enum = { "a b" = 1, "a-b" = 2, "x 0\n#error label" = 3, "é" = 4, "" = 5, mask = 6 }
"""


@pytest.fixture
def run_c(cli, tmp_path):
    """Returns the value of each C expression, in a program that includes a target's header."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    def run(arguments, expressions, preamble=""):
        header = cli("schema", *arguments, "--format", "c")
        assert header.status == 0, header.err
        (tmp_path / "map.h").write_text(header.out, encoding="utf-8")
        prints = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
        includes = '#include "map.h"\n#include "map.h"\n#include <stdio.h>\n'
        (tmp_path / "main.c").write_text(f"{includes}{preamble}\nint main(void) {{\n{prints}}}\n")
        flags = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"
        subprocess.run(["cc", *flags, "main.c", "-o", "main"], cwd=tmp_path, check=True)
        return list(map(int, subprocess.check_output([tmp_path / "main"]).split()))

    return run


def check_header_reads(run_c, target, task):
    """Every field of a task, read in C through the header, is what the library reads."""
    words = ", ".join(f"{word}u" for word in memoryview(task.raw).cast("I"))
    positions = {write.address: write.offset // 4 for write in task.writes}
    cases = " ".join(f"case {address}: return task[{n}];" for address, n in positions.items())
    preamble = f"""
        static const unsigned task[] = {{{words}}};
        static unsigned header(unsigned offset) {{ return task[offset / 4]; }}
        static unsigned written(unsigned address) {{
            switch (address) {{ {cases} }}
            return 0xdeadbeef;
        }}"""
    prefix, expected = f"ANE_{target.upper()}", {}
    for name, number in task.fields.items():
        if value := tdtools.schema(target).values.get(name):
            register, index = value.word.register, value.word.index
            address = f"{prefix}_REG_{register.block}_{register.name}".upper()
            address += "" if index is None else f"({index})"
            word = f"{'header' if register.block == 'header' else 'written'}({address})"
            field = f"{prefix}_{register.block}_{value.field.name}".upper()
            expected[f"{field}_GET({word})"] = number
            expected[f"{field}_PACK({number}LL) == ({word} & {field}_MASK)"] = 1
    assert len(expected) > 40
    assert dict(zip(expected, run_c([target], expected, preamble), strict=True)) == expected


@pytest.mark.parametrize("target", TARGETS)
def test_the_header_reads_a_built_task(run_c, target):
    values = dense(target, 2048, 4096) | {"ne.binary_point": -3}
    if "kernel_dma.kernel_base_hi" in tdtools.schema(target).values:
        values["kernel_dma.kernel_base_hi"] = 3 << 32
    (task,) = tdtools.load(tdtools.build_file(target, [values])).tasks
    check_header_reads(run_c, target, task)


@pytest.mark.parametrize("name", ["h13_gemm512", "h15_matmul"])
def test_the_header_reads_a_real_task(run_c, corpus, name):
    program = tdtools.load(corpus / f"hwx/{name}.hwx")
    check_header_reads(run_c, program.target, program.tasks[0])


def test_the_header_has_the_known_addresses_and_values(run_c):
    known = {
        "ANE_H13_REG_HEADER_TIMING": 4,
        "ANE_H13_REG_KERNEL_DMA_COEFF_SIZE(15)": 0x1F8C4,
        "ANE_H13_REG_KERNEL_DMA_COEFF_SIZE_COUNT": 16,
        "ANE_H13_KERNEL_DMA_COEFF_SIZE_GET(0xff800)": 0xFF800,
        "ANE_H13_KERNEL_DMA_COEFF_SIZE_DEFAULT": 0x40,
        "ANE_H13_ENUM_PE_OPERATION_MUL": 1,
        "ANE_H13_HEADER_WORDS": 10,
    }
    assert run_c(["h13"], known) == list(known.values())


def test_text_from_an_overlay_cannot_break_out_of_the_header(run_c, save):
    names = "ENUM_NE_MINE_A_B", "ENUM_NE_MINE_A_B_2", "ENUM_NE_MINE_MASK", "NE_MINE_MASK"
    arguments = "h15", "--schema", save(HOSTILE, "mine.toml")
    assert run_c(arguments, [f"ANE_H15_{name}" for name in names]) == [1, 2, 6, 0xF0]


def test_a_generation_of_any_name_gives_identifiers(run_c, save):
    path = save('extends = "h19"\nsubtype = 12\n', "my chip-é.toml")
    assert run_c(["my chip-é", "--schema", path], ["ANE_MY_CHIP___SUBTYPE"]) == [12]


def test_two_fields_with_one_c_name_are_refused(cli, save):
    overlay = save('extends = "h15"\n[kernel]\nbase = 0x7000\ndma_coeff_size.at = 0', "mine.toml")
    result = cli("schema", "h15", "--schema", overlay, "--format", "c")
    assert (result.status, result.out) == (2, "")
    assert "would both be ANE_H15_REG_KERNEL_DMA_COEFF_SIZE" in result.err


@pytest.mark.parametrize("target", TARGETS)
def test_text(cli, golden, target):
    golden(f"schema_{target}", cli("schema", target).out)


def test_json(cli):
    document = cli("schema", "H13g", "--format", "json").json
    assert (document["target"], document["subtype"], document["lane_count"]) == ("h13", 4, 16)
    assert 0x13840 in document["reserved"]
    sizes = next(each for each in document["registers"] if each["name"] == "kernel_dma.coeff_size")
    assert (sizes["address"], sizes["count"], sizes["stride"]) == (0x1F888, 16, 4)
    (field,) = sizes["fields"]
    assert (field["lsb"], field["width"], field["scale"], field["default"]) == (6, 26, 64, 0x40)


@pytest.mark.parametrize("form", ["text", "json", "c"])
def test_an_overlay_is_laid_over_its_target_alone(cli, save, form):
    options = "--schema", save(HOSTILE, "mine.toml"), "--format", form
    amended, other = cli("schema", "h15", *options), cli("schema", "h16", *options)
    assert "ne.mine" in amended.out
    assert "\n#error" not in amended.out
    assert "ne.mine" not in other.out
    assert "mine.toml is for h15" in other.err


def test_an_unknown_target_is_refused_with_the_known_ones(cli):
    result = cli("schema", "m3")
    assert (result.status, "h15 (A16, M3)" in result.err) == (2, True)
