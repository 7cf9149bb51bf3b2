"""The released names and signatures. library.json has each under an expression that gives it."""

import inspect
import json
from pathlib import Path

import pytest

import tdtools
from tdtools import notch, testing

RELEASED = json.loads(Path(__file__).with_name("library.json").read_text(encoding="utf-8"))


def examples():
    """What the expressions may refer to."""
    program = tdtools.load("mlp.hwx")
    with pytest.raises(tdtools.IncompleteError) as incomplete:
        tdtools.load("cut.hwx")
    return {
        "tdtools": tdtools,
        "notch": notch,
        "testing": testing,
        "program": program,
        "task": program.tasks[0],
        "diff": tdtools.diff(program, tdtools.load("mlp_split.hwx")),
        "resized": tdtools.diff(tdtools.load("d2044.hwx"), tdtools.load("d2048.hwx")),
        "register": program.schema.registers["ne.mac_config"],
        "incomplete": incomplete.value,
    }


@pytest.fixture
def find():
    names = examples()
    return lambda expression: eval(expression, names)


def parameters(function):
    """[name, kind], and the default's repr if there is one."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


@pytest.mark.parametrize("module", RELEASED["exports"])
def test_exports(find, module):
    assert set(RELEASED["exports"][module]) <= set(find(module).__all__)


@pytest.mark.parametrize("expression", RELEASED["members"])
def test_members(find, expression):
    """A method must stay a method, and a property or field must not become one."""
    owner, released = find(expression), RELEASED["members"][expression]
    assert {name: inspect.isroutine(getattr(owner, name)) for name in released} == released


@pytest.mark.parametrize("expression", RELEASED["signatures"])
def test_released_calls_bind_as_they_did(find, expression):
    released, current = RELEASED["signatures"][expression], parameters(find(expression))
    by_name = {name: rest for name, *rest in current}
    for position, (name, kind, *default) in enumerate(released):
        if kind == "KEYWORD_ONLY":
            assert by_name[name][0] in (kind, "POSITIONAL_OR_KEYWORD")
        else:
            assert current[position][:2] == [name, kind]
        if default:
            assert by_name[name][1:] == default, name
        del by_name[name]
    required = [n for n, (kind, *default) in by_name.items() if not default and "VAR_" not in kind]
    assert required == []


@pytest.mark.parametrize("expression", RELEASED["tuples"])
def test_tuples_unpack_as_they_did(find, expression):
    value = find(expression)
    assert isinstance(value, tuple)
    assert list(value._fields) == RELEASED["tuples"][expression]


@pytest.mark.parametrize("name", RELEASED["bases"])
def test_errors_are_caught_as_they_were(find, name):
    assert [
        base for base in RELEASED["bases"][name] if not issubclass(find(name), find(base))
    ] == []


@pytest.mark.parametrize("expression", RELEASED["values"])
def test_values(find, expression):
    assert json.loads(json.dumps(find(expression))) == RELEASED["values"][expression]
