import re
from pathlib import Path

import pytest

import tdtools
from fixtures.build import TARGETS, dense, relu
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.lint import rules

PACKAGE = Path(tdtools.__file__).parent


def registers(cli, *arguments):
    return cli("explain", *arguments, "--format", "json").json["registers"]


def test_a_field_in_each_generation(cli):
    (entry,) = registers(cli, "coeff_size")
    addresses = {each["target"]: each["address"] for each in entry["generations"]}
    assert list(addresses) == TARGETS
    assert (addresses["h13"], addresses["h14"], addresses["h15"]) == (0x1F888, 0x1998, 0x55A0)


@pytest.mark.parametrize(
    ("arguments", "name", "index", "word"),
    [
        (["0x55a4", "--target", "h15"], "kernel_dma.coeff_size", 1, None),
        (["kernel_dma.coeff_size[3]", "fixtures/d2044.hwx"], "kernel_dma.coeff_size", 3, 0xFF800),
        (["TD+0x1f0", "fixtures/d2048.hwx"], "l2.src1_row_stride", None, 0x8000),
        (["td+4", "fixtures/d2052.hwx"], "header.timing", None, 0x1EC),
        (["in_channels", "fixtures/h15.hwx", "--task", "1"], "common.in_channels", None, 128),
        (["kernel_dma.kernel_base.slot"], "kernel_dma.kernel_base", None, None),
        (["coeff_size[0-15]"], "kernel_dma.coeff_size", 0, None),
        (["ne.mac_config"], "ne.mac_config", None, None),
    ],
)
def test_ways_to_name_a_register(cli, arguments, name, index, word):
    (entry,) = registers(cli, *arguments)
    assert (entry["name"], entry["index"], entry["word"]) == (name, index, word)


def test_a_glob_and_a_packet_head(cli):
    names = [entry["name"] for entry in registers(cli, "l2.src1_*stride", "--target=h11")]
    assert names == ["l2.src1_channel_stride", "l2.src1_row_stride"]
    assert "run packet: 62 registers" in cli("explain", "TD+0x28", "fixtures/d2048.hwx").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["coef_size"], "did you mean coeff_size"),
        (["kernel-dma-noch"], "did you mean kernel-dma-notch"),
        (["m4-mx"], "did you mean m4-max"),
        (["m10"], "m10 is a target, not a chip"),
        (["m4*"], "no rule, register, field or chip"),
        (["fixtures/h15.hwx"], "no rule, register, field or chip"),
        (["missing.toml"], "cannot read it"),
        (["unknown.0x13840", "--target=h13"], "though real tasks write it"),
        (["0x55a0"], "--target"),
        (["0x7000", "--target=h15"], "no known register"),
        (["TD+0x1f0"], "FILE"),
        (["TD+0x274", "fixtures/d2048.hwx"], "to TD+0x270"),
        (["cache_dma.flush", "--target=h13"], "h15, h16"),
    ],
)
def test_what_is_not_found(cli, arguments, message):
    result = cli("explain", *arguments)
    assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize("rule", rules.builtin_rules(), ids=lambda rule: rule.name)
def test_a_rule_has_its_four_parts(cli, rule):
    text = cli("explain", rule.name).out
    assert all(f"  {part}: " in text for part in ("What goes wrong", "Evidence", "Example", "Fix"))


@pytest.mark.parametrize("rule", rules.notch_rules(tdtools.notch.M3), ids=lambda rule: rule.name)
def test_the_example_of_a_rule_is_what_lint_says(rule):
    text = " ".join(rule.description.split())
    pattern = r"(\d+) → (\d+) channels.*?(0x\w+) bytes"
    pattern += r".* estimated (\S+ µs), of which (\S+ µs).* into ([\d+ ]+) out"
    d, n, size, time, lost, pieces = re.search(pattern, text).groups()
    values = dense("h15", int(d), int(n)) | {
        f"kernel_dma.coeff_size[{i}]": int(size, 16) for i in range(16)
    }
    (finding,) = tdtools.lint(tdtools.load(tdtools.build_file("h15", [values])))
    assert finding.rule == rule.name
    assert f"{lost} of {time}" in finding.message
    assert finding.message.endswith(f"into {pieces}.")


@pytest.mark.parametrize("target", TARGETS)
def test_every_field_that_the_rules_and_views_read_is_described(cli, save, monkeypatch, target):
    read, original = set(), Descriptor.get

    def record(task, name):
        read.update(filter(None, [task.layout.schema.find(name)]))
        return original(task, name)

    monkeypatch.setattr(Descriptor, "get", record)
    # An overlay makes a new map, so no result is cached from another test.
    overlay = save(f'extends = "{target}"', "empty.toml")
    fields = tdtools.schema(target).values
    kinds = fields["common.task_type"].field.enum if "common.task_type" in fields else ()
    others = [relu(target, 8) | {"common.task_type": kind} for kind in kinds]
    path = save(tdtools.build_file(target, [dense(target, 64, 64), relu(target, 64), *others]))
    for command in (["lint", "--strict"], ["tasks", "--flow"], ["info"], ["diff", path]):
        assert cli(*command, path, "--schema", overlay).status in (0, 1)
    # Some fields are read only for a kind of task that is not built here, but are named in full.
    source = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    used = {value.array for value in read} | set(re.findall(r'"(\w+\.\w+)"', source))
    assert len(read) > 40
    undescribed = {value.array for value in fields.values() if not value.field.description}
    assert not undescribed & used, " ".join(sorted(undescribed & used))


def chips(cli, *arguments):
    return cli("explain", *arguments, "--format", "json").json["chips"]


@pytest.mark.parametrize("spelling", ["m4-max", "M4 Max", "m4max", "Apple M4 Max", "M4_MAX"])
def test_a_chip_in_any_spelling(cli, spelling):
    (chip,) = chips(cli, spelling)
    assert (chip["name"], chip["verdict"], chip["bandwidth_gb_s"]) == ("m4-max", "affected", 112)
    assert chip["own_figures"] == ["bandwidth_gb_s", "lap_us"]
    assert (chip["most_in_channels"], chip["call_us"]) == (65_536, 110)


def test_the_text_of_a_chip_says_whose_each_figure_is(cli):
    text = cli("explain", "m4-max").out
    assert re.search(r"112 GB/s +its own", text)
    assert re.search(r"110 µs +the M3's", text)
    assert re.search(r"per lap +\S+ µs +scaled from the M3's", text)


def test_the_table_of_chips(cli):
    verdicts = {chip["name"]: chip["verdict"] for chip in chips(cli, "chips")}
    affected = {name for name, verdict in verdicts.items() if verdict == "affected"}
    assert affected == {"m3", "m4", "m4-max"}
    assert set(verdicts) - affected == {"m1", "m2", "m3-pro", "m3-max", "m5-pro", "m5-max"}
    assert re.search(
        r"m3-max +reported unaffected +117 GB/s .* no dip", cli("explain", "chips").out
    )


@pytest.mark.parametrize("name", ["m7", "M2 Ultra", "A17 Pro", "a12z"])
def test_an_unknown_chip_has_the_figures_of_the_m3(cli, name):
    (chip,) = chips(cli, name)
    assert (chip["verdict"], chip["estimates_for"], chip["own_figures"]) == ("unknown", "m3", [])
    assert "so the M3's are used" in cli("explain", name).out


def test_a_profile_by_its_path(cli, save):
    text = 'format_version = 1\nverdict = "affected"\nperiod_bytes = 0x200000\nlap_us = 900\n'
    path = save(text, "mine.toml")
    (chip,) = chips(cli, path)
    assert (chip["name"], chip["period_bytes"], chip["lap_us"]) == ("mine", 2 << 20, 900)
    assert re.search(r"2 MiB +its own", cli("explain", path).out)


def test_a_field_comes_before_a_chip_of_its_name(cli, save):
    overlay = save('extends = "h15"\n[ne]\nm4.at = 0x80\nchips.at = 0x84\n', "mine.toml")
    for name in ("m4", "chips"):
        assert [each["name"] for each in registers(cli, name, "--schema", overlay)] == [
            f"ne.{name}"
        ]
        assert chips(cli, name, "--schema", overlay) == []


def test_a_chip_is_not_said_to_be_in_a_task(cli):
    assert cli("explain", "m3", "fixtures/h15.hwx").out.startswith("M3: affected")


def test_every_field_that_a_real_task_sets_is_described(corpus):
    containers = [*corpus.glob("*/*.hwx"), *corpus.glob("*/*.anec")]
    streams = [*corpus.glob("*/*.bin"), *corpus.glob("*/*.stream")]
    set_by_tasks = set()
    for path in containers + streams:
        program = tdtools.load(path, raw=path.name.split("_")[0] if path in streams else None)
        for task in program.tasks:
            for name, number in task.fields.items():
                if (value := program.schema.values.get(name)) and (number or value.default):
                    set_by_tasks.add(value)
    assert len({value.array for value in set_by_tasks}) > 200
    assert not {value.array for value in set_by_tasks if not value.field.description}


def test_a_value_with_two_names_is_listed_once(cli):
    assert "0 = sum, 1 = avg" in " ".join(cli("explain", "pe.pool_mode").out.split())
