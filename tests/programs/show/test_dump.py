"""`tdtools dump`, beyond its golden files."""

import io
import re

import pytest

import tdtools
from fixtures.build import TARGETS, dense, relu
from tdtools.output.terminal import write_lines
from tdtools.programs.program import Task
from tdtools.programs.show.dump import fields_text, packets_text


def dumped(cli, *arguments):
    return cli("dump", *arguments, "--format", "json").json["tasks"]


def table_rows(text):
    """Return the cells of each row from its name on, by that name."""
    rows = re.findall(r" ([a-z0-9_]+\.\S+)  +(.*)", text)
    return {name: re.split("  +", rest) for name, rest in rows}


def test_json(cli):
    document = cli("dump", "fixtures/d2048.hwx", "--format", "json").json
    (task,) = document["tasks"]
    assert document["target"] == "h13"
    assert (task["index"], task["procedure"], task["size"]) == (0, "main", 0x274)
    assert {"offset": 0xB4, "address": 0x1F888, "value": 1 << 20} in task["registers"]
    assert task["fields"]["header.exe_cycles"] == 0x1EB
    assert task["fields"]["unknown.0x13840"] == 0
    assert (task["fields"]["ne.op_mode"], task["labels"]["ne.op_mode"]) == (0, "conv")


@pytest.mark.parametrize("target", TARGETS)
def test_json_holds_what_the_library_reads(cli, target):
    path = f"fixtures/{target}.hwx"
    for entry, task in zip(dumped(cli, path), tdtools.load(path).tasks, strict=True):
        assert entry["fields"] | entry["heads"] == task.fields
        writes = [(each["offset"], each["address"], each["value"]) for each in entry["registers"]]
        assert writes == [write[:3] for write in task.writes]


def test_narrowed(cli):
    tasks = dumped(cli, "fixtures/h15.hwx", "--task", "0,2", "--field", "coeff_size[1]")
    assert [(task["index"], task["fields"]) for task in tasks] == [
        (0, {"kernel_dma.coeff_size[1]": 64 * 8 * 2}),
        (2, {"kernel_dma.coeff_size[1]": 128 * 2 * 2}),
    ]


@pytest.mark.parametrize("choice", ["3", "2-1", "x", "-1", ""])
def test_a_task_that_is_not_there(cli, choice):
    result = cli("dump", "fixtures/h15.hwx", f"--task={choice}")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("target", ["h11", "h13", "h15"])
def test_a_task_looks_the_same_alone_and_after_others(cli, save, target):
    tasks = [dense(target, 64, 64), relu(target, 8), dense(target, 2048, 4096)] * 2
    path = save(tdtools.build_file(target, tasks))
    alone = [cli("dump", path, "--task", index).out for index in range(len(tasks))]
    assert cli("dump", path).out == "\n".join(alone)


def test_the_rows_of_interleaved_arrays_are_in_the_order_of_their_words(cli, save):
    sizes = {f"kernel_dma.coeff_size[{lane}]": 64 << lane for lane in range(8)}
    bases = {f"kernel_dma.coeff_base[{lane}]": 64 << lane for lane in range(8)}
    path = save(tdtools.build_file("h11", [dense("h11", 64, 64) | sizes | bases]))
    text = cli("dump", path, "--field", "coeff_size,coeff_base").out
    offsets = [int(offset, 16) for offset in re.findall(r"TD\+(\w+)", text)]
    assert (len(offsets), offsets) == (16, sorted(offsets))


def test_a_slot_of_a_real_header_names_its_buffer(cli, corpus):
    path = corpus / "hwx/h13_concat.hwx"
    sources = [task["buffers"]["header.src1_slot"] for task in dumped(cli, path)]
    assert [(each["place"], each["name"]) for each in sources] == [
        ("input", "input_0"),
        ("input", "input_1"),
    ]
    rows = table_rows(cli("dump", path, "--task", "1").out)
    assert rows["header.src1_slot"][1] == "input input_1"
    assert rows["header.dst_slot"][1].startswith("output ")
    assert rows["header.src2_slot"] == ["0"]  # not enabled


def test_a_slot_of_a_packet_names_its_buffer(cli):
    name = "kernel_dma.kernel_base.slot"
    (task,) = dumped(cli, "fixtures/h15_d2048.hwx")
    assert task["buffers"][name]["place"] == "weights"
    assert table_rows(cli("dump", "fixtures/h15_d2048.hwx").out)[name][1].startswith("weights")


def test_a_bare_stream_has_no_buffers(cli, save):
    path = save(tdtools.build_task("h13", dense("h13", 64, 64)), "bare.bin")
    assert dumped(cli, path, "--raw", "h13")[0]["buffers"] == {}


def test_layers_are_shown_as_text(cli, monkeypatch):
    monkeypatch.setattr(Task, "layers", ("probs", 'a"\x1b[2J'))
    assert dumped(cli, "fixtures/d2048.hwx")[0]["layers"] == ["probs", 'a"\x1b[2J']
    for options in ([], ["--packets"]):
        heading = cli("dump", "fixtures/d2048.hwx", *options).out.splitlines()[0]
        assert heading.endswith(r'layers probs, a"\x1b[2J')


def test_text_from_an_overlay_stays_text(cli, save):
    entry = r'op_mode = { unit = "%s\u001b", enum = { "%d\"\n" = 0 } }'
    options = (
        "fixtures/h15_d2048.hwx",
        "--schema",
        save(f'extends = "h15"\n[ne]\n{entry}', "a.toml"),
    )
    assert table_rows(cli("dump", *options).out)["ne.op_mode"] == [r'0 (%d"\n)', r"%s\x1b"]
    assert dumped(cli, *options)[0]["labels"]["ne.op_mode"] == '%d"\n'


def test_colour_changes_nothing_else():
    program = tdtools.load(tdtools.build_file("h15", [dense("h15", 64, 64), relu("h15", 8)]))

    def printed(colour):
        stream = io.StringIO()
        write_lines(fields_text(program, program.tasks, None, colour), stream)
        write_lines(packets_text(program.tasks, None, colour), stream)
        return stream.getvalue()

    stripped, codes = re.subn(r"\x1b\[\d+m", "", printed(colour=True))
    assert codes > 0
    assert re.sub(" +\n", "\n", stripped) == printed(colour=False)
