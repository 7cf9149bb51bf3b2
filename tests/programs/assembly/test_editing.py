"""Text that a person has written or changed."""

import hashlib
import re

import pytest

import tdtools
from fixtures.build import dense, relu

HEAD = "format_version 1\ntarget h15\n"


@pytest.fixture
def assembled(tmp_path):
    return lambda text, name="out.hwx": tdtools.assemble(text, tmp_path / name).program


def text_of(target, tasks):
    return tdtools.disassemble(tdtools.build_file(target, tasks))


@pytest.mark.parametrize("target", ["h11", "h13", "h14", "h18"])
def test_inserting_and_deleting_tasks(target, assembled):
    waits = relu(target, 3) | {"header.dependency_task_id": 1}
    head, *tasks = re.split(
        r"(?m)^(?=task)", text_of(target, [relu(target, 1), relu(target, 2), waits])
    )
    program = assembled("".join([head, tasks[0], tasks[0], tasks[1], tasks[2], tasks[0]]))
    assert [task["in_channels"] for task in program.tasks] == [1, 1, 2, 3, 1]
    assert [task["header.task_id"] for task in program.tasks] == [0, 1, 2, 3, 4]
    assert program.tasks[3]["dependency_task_id"] == 2
    flag = "end_of_network" if "end_of_network" in program.tasks[0] else "master_last_task"
    assert [task.get(flag, 0) for task in program.tasks] == [0, 0, 0, 0, 1]
    with pytest.raises(tdtools.FormatError, match="no earlier task has the label t1"):
        assembled(head + tasks[0] + tasks[2])


def test_tags_follow_the_id(assembled):
    tagged = [
        relu("h15", 8) | {"master_tag": n + 1, "dst_user_tag": n, "dst_enable": 1} for n in range(2)
    ]
    head, first, second = re.split(r"(?m)^(?=task)", text_of("h15", tagged))
    tasks = assembled(head + second + first + first).tasks
    assert [task.get_many(["master_tag", "dst_user_tag"]) for task in tasks][::2] == [
        (1, 0),
        (3, 2),
    ]


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_adding_a_register_keeps_the_others(target, assembled):
    before = tdtools.load(tdtools.build_file(target, [dense(target, 32, 64)])).tasks[0]
    (after,) = assembled(text_of(target, [dense(target, 32, 64)]) + "pe.final_scale=0.5\n").tasks
    assert after["pe.final_scale"] == 0x3F000000
    changed = {name for name, value in before.fields.items() if after[name] != value}
    assert changed <= {"header.task_size"}


def test_a_linked_task_writes_every_register_as_real_ones_do(assembled):
    (task,) = assembled("format_version 1\ntarget h13\ntask\nin_channels=3\n").tasks
    assert (task.size, task.raw[0x28:0x2C].hex()) == (0x274, "00f801f4")


def test_a_slot_applies_to_the_high_word(assembled):
    (task,) = assembled(HEAD + "task\ntile_dma_src.src1_base.slot=7\n").tasks
    assert task["src1_base_hi.slot"] == 7


def test_one_vocabulary(assembled, tmp_path):
    values = {
        "coeff_enable[0-3]": 1,
        "coeff_base[0-3]": "0x40+i*0x80",
        "ne.mac_config": 0x10000C,
        "task_type": "elementwise_unary",
        "pe.scale": 0.5,
    }
    built = tdtools.build_file("h15", [values])
    blank = tdtools.build_file("h15", [dict.fromkeys(values, 0)])
    for program in (
        tdtools.load(built),
        tdtools.patch(blank, tmp_path / "set.hwx", {0: values}).program,
        assembled(HEAD + "task\n" + "\n".join(f"{k}={v}" for k, v in values.items())),
    ):
        assert [program.tasks[0][name] for name in values] == [
            (1, 1, 1, 1),
            (0x40, 0xC0, 0x140, 0x1C0),
            0x10000C,
            2,
            0x3F000000,
        ]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: text.upper(),
        lambda text: text.replace("=", " = ").replace("\n", '\t# café = 1 "\n\n'),
        lambda text: text.replace("target ", "target = ").replace("  ", "\u00a0"),
    ],
)
def test_text_as_people_save_it(change, assembled):
    text = tdtools.disassemble("fixtures/flow.hwx")
    changed, tidy = assembled(change(text).encode(), "changed.hwx"), assembled(text)
    assert [task.raw for task in changed.tasks] == [task.raw for task in tidy.tasks]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: assembly text begins with the line `format_version 1`"),
        ("format_version 2\n", "line 1: format_version 2 needs a later tdtools"),
        ("format_version 1\ntask\n", "line 2: a line such as `target h13` must come"),
        ("format_version 1.0\n", "line 1: assembly text begins with"),
        (HEAD + "procedure a segment=TEXT\n", "line 3: segment must be __text or __init"),
        (HEAD + "scratch 64\n", "KEY is slot, size, offset or section"),
        (HEAD + "taks\n", "line 3: taks is no directive; did you mean task?"),
        (HEAD + "pe.scale=1.0\n", "line 3: a line that says `task` must come"),
        (
            HEAD + "task\n\nin_chanels=3\n",
            "line 5: h15 has no value named in_chanels; did you mean",
        ),
        (HEAD + "task\noperation=mull\n", "line 4: operation must be an integer or add"),
        (HEAD + "task\nin_width=1\nin_width=2\n", "line 5: common.in_width is given two values"),
        (HEAD + "task\nin_width=99999\n", "line 4: in_width: 99999 does not fit"),
        (HEAD + "task\nunknown.0x1f800=1\n", "line 3: unknown.0x1f800: this address is in no"),
        (HEAD + "input x shap=1x1x1x1\n", "line 3: input has no key shap; did you mean shape?"),
        (HEAD + "input x shape=1x2\n", "line 3: shape must be four numbers"),
        (HEAD + "scratch size=64\nscratch size=64\n", "line 4: slot 3 is taken already"),
        (HEAD + "weights missing.bin\n", "missing.bin: cannot read it"),
        (HEAD + "weights ../secret.bin\n", "line 3: ../secret.bin is outside the text's folder"),
        (HEAD + 'procedure "a\n', "line 3: a quote is not closed"),
        (HEAD + "procedure a\nprocedure b\ntask\n", "line 4: procedure a has no task"),
        (HEAD + "#" * 70_000, "line 3: it is longer than 64 KiB"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(text, message, cli, save, tmp_path):
    save("private", "secret.bin")
    result = cli("asm", save(text, "text/bad.tds"), "-o", tmp_path / "out.hwx")
    assert (result.status, "bad.tds: line " in result.err) == (2, True)
    assert message in result.err
    assert not list(tmp_path.glob("*out*"))


def test_findings_are_reported_with_their_line(cli, save, tmp_path):
    text = tdtools.disassemble("fixtures/relu.hwx").replace("dst_enable=1", "dst_enable=0")
    line = 1 + next(n for n, each in enumerate(text.splitlines()) if each.startswith("task"))
    result = cli("asm", save(text, "in.tds"), "-o", tmp_path / "out.anec")
    assert (result.status, (tmp_path / "out.anec").exists()) == (1, True)
    assert f"error dma-mismatch: task 0 on line {line}" in result.out


def test_no_input_is_overwritten(cli, save):
    weights = save(b"w" * 64, "w.bin")
    text = save(HEAD + "weights w.bin\ntask\nin_channels=1\n", "in.tds")
    program = save(tdtools.build_file("h15", [relu("h15", 8)], weights=b"w"), "a.weights.bin")
    before = [path.read_bytes() for path in (weights, text, program)]
    for result in (
        cli("asm", text, "-o", text),
        cli("asm", text, "-o", weights),
        cli("disasm", program, "-o", program),
    ):
        assert (result.status, "this is the input" in result.err) == (2, True)
    assert [path.read_bytes() for path in (weights, text, program)] == before


@pytest.mark.parametrize("name", [".ssh/id", "../secret", "link", "../text/.ssh/id"])
@pytest.mark.parametrize("keys", ["", f" size=1 sha256={hashlib.sha256(b's').hexdigest()}"])
def test_text_reaches_no_private_file(cli, save, tmp_path, name, keys):
    save("secret", "text/.ssh/id")
    (tmp_path / "text/link").symlink_to(save("secret", "secret"))
    text = save(f"{HEAD}weights {name}{keys}\ntask\nin_channels=1\n", "text/in.tds")
    assert "outside the text's folder, or hidden" in cli("asm", text, "-o", tmp_path / "x.hwx").err


def test_text_may_reach_into_a_bare_stream_in_a_hidden_folder(cli, save, tmp_path):
    task = tdtools.build_task("h13", relu("h13", 8))
    stream = task + bytes(-len(task) % 16) + b"w" * 64
    source = save(stream, ".cache/x.bin")
    text = save(cli("disasm", source, "--raw", f"h13:{len(task)}").out, "text/in.tds")
    assert f"Embedded {source}" in cli("asm", text, "-o", tmp_path / "y.bin").out
    assert (tmp_path / "y.bin").read_bytes() == stream


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_ids_that_do_not_start_at_0_follow_an_insertion(target, assembled):
    text = text_of(target, [relu(target, 8) | {"header.task_id": n} for n in (5, 6, 7)])
    head, first, second, third = re.split(r"(?m)^(?=task)", text)
    tasks = assembled(head + first + second + second + third).tasks
    assert [task["header.task_id"] for task in tasks] == [5, 6, 7, 8]


def test_an_anec_refuses_slots_that_share_a_buffer(assembled):
    text = HEAD + "input x shape=1x1x1x1\n" * 2 + "task\nin_width=1\n"
    with pytest.raises(tdtools.FormatError, match="two slots share a buffer"):
        assembled(text, "out.anec")
