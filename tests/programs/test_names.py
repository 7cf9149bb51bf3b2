"""The names that `Task.get`, `get_many` and `label` take."""

import pytest

import tdtools
from fixtures.build import TARGETS, small_program
from tdtools.programs.descriptors.generations import Schema

READERS = [tdtools.Task.get, tdtools.Task.label, lambda task, name: task.get_many([name])[0]]


def first_task(target, **options):
    return tdtools.load(small_program(target), **options).tasks[0]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("common.in_chanels", "common.in_channels"),
        ("l2.in_channels", "common.in_channels"),
        ("kernel_dma.coeff_size", "kernel_dma.coeff_size[0]"),
        ("header.next_ponter", "header.next_pointer"),
    ],
)
def test_a_name_that_no_generation_has_is_an_error(read, name, meant):
    with pytest.raises(KeyError) as error:
        read(first_task("h15"), name)
    assert f"named {name}; did you mean {meant}" in str(error.value)


@pytest.mark.parametrize("read", READERS)
def test_a_name_of_another_generation_or_its_overlay_has_no_value(read, save):
    overlay = save('extends = "h18"\n[ne]\nmine = { at = 0x80 }\n', "mine.toml")
    assert read(first_task("h15"), "header.next_pointer") is None
    assert read(first_task("h11"), "kernel_dma.lut_base_hi") is None
    assert read(first_task("h15", schema=overlay), "ne.mine") is None
    with pytest.raises(KeyError):
        read(first_task("h15"), "ne.mine")


def test_a_misspelt_rule_fails_the_run(cli, save):
    rule = '@tdtools.rule("wide")\ndef wide(task):\n    return task.get("common.in_chanels", 0)\n'
    result = cli("lint", "fixtures/h13.hwx", "--plugin", save(f"import tdtools\n{rule}", "r.py"))
    assert (result.status, "did you mean common.in_channels" in result.err) == (2, True)


@pytest.mark.parametrize("target", TARGETS)
def test_the_commands_need_no_other_generation(cli, save, monkeypatch, target):
    monkeypatch.delattr(Schema, "others")
    # With an overlay the map is a new one, for which no answer is cached.
    overlay = save(f'extends = "{target}"\n', "mine.toml")
    for command in (["lint", "--strict"], ["tasks", "--flow"], ["info"], ["dump"]):
        result = cli(*command, f"fixtures/{target}.hwx", "--schema", overlay)
        assert (result.status < 2, result.err) == (True, "")


def test_an_address_is_no_name():
    with pytest.raises(tdtools.BuildError, match="34816 is no name"):
        tdtools.build_task("h14", {0x8800: 1})
