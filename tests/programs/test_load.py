import io
import struct

import pytest

import tdtools
from fixtures.build import TARGETS, dense, relu, write_container
from tdtools.programs.containers.image import StreamPlan


def task_bytes(target, channels):
    return tdtools.build_task(target, relu(target, channels))


def channels(tasks):
    return [task["common.in_channels"] for task in tasks]


@pytest.mark.parametrize("target", TARGETS)
def test_several_procedures(target):
    procedures = {"prefill": [relu(target, 1), relu(target, 2)], "infer": [relu(target, 3)]}
    program = tdtools.load(tdtools.build_file(target, procedures))
    assert [(p.name, channels(p.tasks)) for p in program.procedures] == [
        ("prefill", [1, 2]),
        ("infer", [3]),
    ]
    assert [(task.index, task.procedure) for task in program.tasks][2] == (2, "infer")


@pytest.mark.parametrize("target", ["h13", "h16", "h19"])
def test_a_long_procedure_and_an_init_section(target):
    streams = [
        StreamPlan("setup", [task_bytes(target, 1)], "__INIT"),
        StreamPlan("main", [task_bytes(target, 2)]),
        StreamPlan("main", [task_bytes(target, 3)]),
    ]
    program = tdtools.load(write_container(tdtools.schema(target), streams))
    assert [(p.name, channels(p.tasks)) for p in program.procedures] == [
        ("setup", [1]),
        ("main", [2, 3]),
    ]


def test_h19_streams_without_symbols_are_numbered():
    data = tdtools.build_file("h19", {name: [relu("h19", 1)] for name in "abc"})
    program = tdtools.load(data.replace(b"text_section_start_for_", b"x" * 23))
    assert [p.name for p in program.procedures] == ["main", "main.1", "main.2"]
    assert [task.offset - program.sections[0].offset for task in program.tasks] == [
        16,
        0x4010,
        0x8010,
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_a_bare_stream(target):
    data = tdtools.build_file(target, [dense(target, 64, 64), relu(target, 7)])
    whole = tdtools.load(data)
    stream = data[whole.sections[0].offset :]
    constants = b"\x01\x02\x03" * 9 if whole.schema.framing == "linked" else bytes(32)
    program = tdtools.load(stream + constants, raw=target)
    assert [task.raw for task in program.tasks] == [task.raw for task in whole.tasks]
    assert program.weight_bytes is None


def test_an_unwritten_register_is_not_carried_over():
    first = dense("h15", 2048, 4096) | {"common.num_groups": 4, "l2.result_base": 0x100}
    _, task = tdtools.load(tdtools.build_file("h15", [first, relu("h15", 8)])).tasks
    assert (task["common.num_groups"], task["l2.result_base"], task.lanes) == (1, 0, ())
    assert task.weight_format is None
    assert "common.num_groups" not in task.fields


def test_the_last_write_holds():
    raw = struct.pack("<12I", 12 << 16, *[0] * 7, 3, 10, 3, 20)
    (task,) = tdtools.load(tdtools.build_file("h15", [raw])).tasks
    assert task["common.in_channels"] == 20
    assert [write.value for write in task.writes] == [10, 20]


def test_tasks_of_one_size_with_other_packets_are_told_apart():
    tasks = [{"common.in_channels": 5}, {"common.out_channels": 6}] * 2
    assert channels(tdtools.load(tdtools.build_file("h15", tasks)).tasks) == [5, 16, 5, 16]


def test_unknown_registers_and_unnamed_bits_are_kept():
    values = {"unknown.0x7000": 9, "kernel_dma.coeff_size.unnamed[2]": 3}
    (task,) = tdtools.load(tdtools.build_file("h15", [values])).tasks
    assert values.items() <= task.fields.items()
    assert task.unknown_addresses == (0x7000,)


def test_a_wrong_name_raises_with_a_hint_and_get_does_not():
    task = tdtools.load(tdtools.build_file("h15", [{}])).tasks[0]
    with pytest.raises(KeyError, match=r"did you mean common\.in_channels"):
        task["common.in_chanels"]
    assert task.get("common.in_channels.slot", 5) == 5


def test_unknown_commands_and_flavors_are_stepped_over():
    data = tdtools.build_file(
        "h15", [{}], tensors=[tdtools.Tensor("x", "main", "input", "int8", (1,) * 4, (1,) * 4)]
    )
    tensor = struct.pack("<2I", 3, 0x18)
    odd = data.replace(tensor, struct.pack("<2I", 77, 0x18))
    ident = odd.index(b"ANEC v1") - 8
    program = tdtools.load(odd[:ident] + b"\x99" + odd[ident + 1 :])
    assert len(tdtools.load(data).tensors) == 1
    assert (len(program.tasks), program.tensors, program.compiler) == (1, (), None)


@pytest.mark.parametrize("section", [("__TEXT", "__const"), ("__KERN_0", "__kern_0")])
def test_weights_are_never_read(section):
    class Watched(io.BytesIO):
        furthest = 0

        def read(self, size=-1):
            data = super().read(size)
            self.furthest = max(self.furthest, self.tell())
            return data

    streams = [StreamPlan("main", [tdtools.build_task("h16", dense("h16", 512, 512))])]
    head = write_container(
        tdtools.schema("h16"), streams, (), 1 << 19, weights_follow=True, weight_section=section
    )
    file = Watched(head + bytes(1 << 19))
    program = tdtools.load(file)
    assert (program.weight_bytes, program.warnings) == (1 << 19, ())
    assert file.furthest <= len(head)
    assert "before the end of its weights" in tdtools.load(head + bytes(100)).warnings[0]


def test_an_h19_stream_that_is_missing_or_empty():
    data = bytearray(tdtools.build_file("h19", {name: [relu("h19", 1)] for name in "ab"}))
    first = tdtools.load(data).tasks[0]
    data[first.offset : first.offset + first.size] = bytes(first.size)
    assert [procedure.name for procedure in tdtools.load(data).procedures] == ["b"]
    data[first.offset - 16] = 0
    with pytest.raises(tdtools.IncompleteError, match="stream a should open here"):
        tdtools.load(data)


def test_a_tensor_that_cannot_be_read_is_only_a_warning():
    tensor = tdtools.Tensor("x", "main", "input", "int8", (1,) * 4, (1,) * 4)
    data = bytearray(tdtools.build_file("h15", [{}], tensors=[tensor]))
    data[data.index(struct.pack("<2I", 3, 0x18)) + 0x18] = 0  # its name's offset
    program = tdtools.load(data)
    assert (program.tensors, "a tensor is left out" in program.warnings[0]) == ((), True)


@pytest.mark.parametrize("source", [io.StringIO("text"), 3])
def test_what_is_no_source(source):
    with pytest.raises(tdtools.UsageError, match="binary mode"):
        tdtools.load(source)
