"""What holds for the options of every command."""

import pytest


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("info x --raw h13 --raw=h14", "--raw"),
        ("lint x --target h16 --target h17", "--target"),
        ("diff x y --sweep D=1,2 --sweep D=3,4", "--sweep"),
        ("strip x -o a --output b", "--output"),
        ("plan --in 1 --in 2 --out 3", "--in"),
    ],
)
def test_a_second_value_is_refused(cli, command, option):
    result = cli(*command.split())
    assert (result.status, result.out) == (2, "")
    assert f"{option} takes one value" in result.err


def test_an_equal_value_and_a_list_may_be_repeated(cli):
    options = "--format json --format=json --task 0 --task 2"
    tasks = cli("tasks", "fixtures/h15.hwx", *options.split()).json["tasks"]
    assert [task["index"] for task in tasks] == [0, 2]
