import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import TARGETS, dense
from tdtools import testing

PACKED = [target for target in TARGETS if tdtools.schema(target).framing == "packed"]
WORDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("target", TARGETS)
@given(data=st.data())
def test_built_values_are_read_back(target, data):
    given_values = data.draw(st.lists(testing.task_values(target), min_size=1, max_size=3))
    program = tdtools.load(tdtools.build_file(target, given_values))
    assert program.target == target
    for values, task in zip(given_values, program.tasks, strict=True):
        assert {name: task[name] for name in values} == values
        assert program.schema.task.build(program.schema.task.parse(task.raw)) == task.raw


@st.composite
def packets(draw, kind):
    """A packet's words and what they write, worked out here from the format's description."""
    address = draw(st.integers(0, 0x7FFF))
    if kind == "masked":
        mask = draw(st.integers(0, 0xFFFF))
        steps = [0] + [bit + 1 for bit in range(16) if mask >> bit & 1]
        head, slot = 1 << 31 | mask << 15 | address, None
    else:
        steps = range(draw(st.integers(1, 64)))
        slot = draw(st.integers(0, 63)) if kind == "relocated" else None
        head = (len(steps) - 1) << 15 | address | (0 if slot is None else 1 << 29 | slot << 23)
        if kind == "linked":
            head = (len(steps) - 1) << 26 | 4 * address
    values = draw(st.lists(WORDS, min_size=len(steps), max_size=len(steps)))
    return [head, *values], [
        (4 * (address + s), v, slot) for s, v in zip(steps, values, strict=True)
    ]


@pytest.mark.parametrize("target", TARGETS)
@given(data=st.data(), extended=st.booleans())
def test_every_kind_of_packet(target, data, extended):
    kinds = ["run", "relocated", "masked"] if target in PACKED else ["linked"]
    drawn = data.draw(st.permutations([data.draw(packets(kind)) for kind in kinds]))
    schema = tdtools.schema(target)
    words = [0] * (schema.header_words + extended) + [word for each, _ in drawn for word in each]
    if target in PACKED:
        words[0], words[schema.header_words - 1] = len(words) << 16, extended << 1
    else:
        words[6 if target == "h13" else 4] = extended << 24
    raw = struct.pack(f"<{len(words)}I", *words)
    (task,) = tdtools.load(tdtools.build_file(target, [raw])).tasks
    assert [write[1:] for write in task.writes] == [write for _, each in drawn for write in each]
    assert ("header.dependency_task_id" in task.fields) == extended
    assert schema.task.build(schema.task.parse(raw)) == raw == task.raw


@pytest.mark.parametrize(
    ("target", "address", "meant"),
    [
        ("h14", 0x13808, "it is tile_dma_src.src1_base on h13, so write that name"),
        ("h14", 0x13840, "tasks of h13 write it"),
        ("h15", 0xC804, "it is ne.mac_config on h13"),
        ("h15", 0x1108, "on h14"),
        ("h13", 0x500, "on h14"),
    ],
)
def test_an_address_of_another_generation_is_refused(target, address, meant, save):
    with pytest.raises(tdtools.BuildError, match=f"is in no block of {target}; .*{meant}"):
        tdtools.build_task(target, {f"unknown.{address:#x}": 1})
    block = f"[mine]\nbase = {address}\nword = {{ at = 0 }}"
    schema = tdtools.schema(target, save(f'extends = "{target}"\n{block}\n', "mine.toml"))
    assert struct.pack("<I", 0xABCD) in tdtools.build_task(schema, {"mine.word": 0xABCD})


@pytest.mark.parametrize(
    ("target", "address"),
    [("h14", 0x7000), ("h14", 0x1160), ("h15", 0x41A0), ("h13", 0x13840), ("h13", 0x13870)],
)
def test_unknown_addresses_and_later_registers_of_a_block_can_be_written(target, address):
    [task] = tdtools.load(tdtools.build_file(target, [{f"unknown.{address:#x}": 7}])).tasks
    assert [write[1:3] for write in task.writes] == [(address, 7)]


def test_the_builder_uses_all_three_kinds_of_packet():
    raw = tdtools.build_task("h15", dense("h15", 64, 64))
    kinds = {packet.head.kind for packet in tdtools.schema("h15").task.parse(raw).packets}
    assert kinds == {"run", "relocated", "masked"}


def test_the_task_struct_refuses_a_cut_off_packet():
    from construct import ConstructError

    with pytest.raises(ConstructError):
        tdtools.schema("h15").task.parse(tdtools.build_task("h15", dense("h15", 64, 64))[:-4])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"common.in_channels": 1 << 17},
            "131072 does not fit in_channels, which holds 0 to 131071",
        ),
        ({"common.in_channels": -1}, "does not fit"),
        ({"common.in_channels": 2.0}, "holds an integer"),
        ({"kernel_dma.coeff_size[0]": 65}, "in steps of 64"),
        ({"kernel_dma.coeff_size[16]": 64}, "give an index"),
        ({"ne.binary_point": 16}, "-16 to 15"),
        ({"ne.op_mode": "divide"}, "conv or multiply"),
        ({"common.in_chanels": 1}, "did you mean common.in_channels"),
        ({"common.in_channels.unnamed": 1}, "not within the unnamed bits"),
        ({"unknown.0x20000": 1}, "no packet of h15 can reach"),
        ({"header.dependency_task_id": 1, "header.dependency_enable": 0}, "dependency_enable"),
        ({f"unknown.{0xA000 + 4 * i:#x}": 0 for i in range(2048)}, "too long"),
    ],
)
def test_the_builder_refuses_what_does_not_fit(values, message):
    with pytest.raises(tdtools.BuildError, match=message):
        tdtools.build_task("h15", values)


@pytest.mark.parametrize(
    "tasks", [[], {}, [b"\0" * 12], [tdtools.build_task("h15", {}) + bytes(8)]]
)
def test_the_builder_refuses_what_is_no_program(tasks):
    with pytest.raises(tdtools.BuildError):
        tdtools.build_file("h15", tasks)
