"""Against the fields that the generator knows it put into the source."""

import os

import pytest

from fixtures.accessors import build, generate

WIDER_SET = generate.cases(rounds=10, seed=1)


def check(cli, library, cases):
    found = cli("recover", library, "--td-version", generate.VERSION, "--format", "json").json
    answers = {
        entry["name"]: (entry["object_offset"], entry["lsb"], entry["width"])
        for entry in found["accessors"]
        if entry["verdict"] != "unresolved"
    }
    fields = {case.name: case.field for case in cases}
    assert sorted(entry["name"] for entry in found["accessors"]) == sorted(fields)
    # The field of an accessor that must stay unresolved is None, so any answer to it is wrong.
    assert answers == {name: fields[name] for name in answers}
    solvable = sum(field is not None for field in fields.values())
    print(f"{len(answers)} of {solvable} resolved; {len(fields) - solvable} rightly refused")
    assert len(answers) >= 0.95 * solvable


def test_the_committed_library(cli):
    check(cli, build.LIBRARY, build.CASES)


def test_the_committed_source_is_current():
    current = generate.source(build.CASES)
    assert build.GENERATED.read_text() == current, "run `python -m fixtures.accessors.build`"


@pytest.fixture
def compiled(save):
    if missing := build.missing_tools():
        reason = f"building the wider set needs {' and '.join(missing)}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)

    def compile_(text, *flags):
        source = save(text, "accessors.cpp")
        build.compile_library([source], source.with_suffix(".dylib"), *flags)
        return source.with_suffix(".dylib")

    return compile_


@pytest.mark.parametrize(
    "flags",
    [["-O1"], ["-O2"], ["-Os"], ["-Oz", *build.AUTHENTICATED]],
    ids=["O1", "O2", "Os", "Oz with pointer authentication"],
)
def test_the_wider_set(cli, compiled, flags):
    check(cli, compiled(generate.source(WIDER_SET), *flags), WIDER_SET)


def test_the_committed_sample_is_current(cli, compiled):
    def fields(library):
        found = cli("recover", library, "--target", "h16", "--format", "json").json["accessors"]
        return {entry["symbol"]: entry | {"stopped": None} for entry in found}

    rebuilt = compiled((build.FOLDER / "sample.cpp").read_text(), "-O2")
    assert fields(rebuilt) == fields(build.LIBRARY)
