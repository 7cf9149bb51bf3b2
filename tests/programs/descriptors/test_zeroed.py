"""A zeroed stretch, as an interrupted download leaves it, must never pass for a whole program."""

import struct

import pytest

import tdtools
from fixtures.build import TARGETS, dense, relu, small_program


def zeroed(data, start, end=None):
    return data[:start] + bytes(len(data[start:end])) + (data[end:] if end else b"")


def packets(program):
    return [[write.address for write in task.writes] for task in program.tasks]


def unnoticed(data, stretches, raw=None):
    """The stretches that lose a packet or a task, and still load without a word."""
    whole, missed = tdtools.load(data, raw=raw), []
    for start, end in stretches:
        try:
            program = tdtools.load(zeroed(data, start, end), raw=raw)
        except tdtools.FormatError:
            continue
        if packets(program) != packets(whole) and program.warnings == whole.warnings:
            missed.append((start, end))
    return missed


def task_offsets(data, step, raw=None):
    tasks = tdtools.load(data, raw=raw).tasks
    return [at for task in tasks for at in range(task.offset, task.offset + task.size, step)]


def h19_file(names=("main",), count=331):
    tasks = [dense("h19", 2048, 4096), relu("h19", 64)] * count
    return tdtools.build_file("h19", dict.fromkeys(names, tasks[:count]))


def without_symbols(data):
    return data.replace(b"text_section_start_for_", b"x" * 23)


@pytest.mark.parametrize("target", TARGETS)
def test_a_built_file_zeroed_from_anywhere(target):
    data = small_program(target)
    offsets = task_offsets(data, 52)
    assert unnoticed(data, [(at, end) for at in offsets for end in (None, at + 512)]) == []


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_a_file_without_a_procedure_command(target):
    flavor = {"h13": (1, 0x20C), "h15": (4, 0x20F)}[target]
    data = small_program(target).replace(struct.pack("<2I", *flavor), struct.pack("<2I", 77, 0))
    assert "no procedure command" in tdtools.load(data).warnings[0]
    assert unnoticed(data, [(at, None) for at in task_offsets(data, 20)]) == []


def test_real_files_zeroed_from_anywhere(corpus):
    for folder in ("hwx", "anec", "streams"):
        for path in sorted((corpus / folder).glob("h1[359]_*[!n]")):
            data, raw = path.read_bytes(), path.name[:3] if folder == "streams" else None
            offsets = task_offsets(data, 148, raw)
            stretches = [(at, end) for at in offsets for end in (None, at + 512)]
            assert unnoticed(data, stretches, raw) == [], path.name


@pytest.mark.parametrize("name", ["d2048.hwx", "h15_d2048.hwx"])
def test_zeroed_lanes_are_not_clean(name, cli, save, request):
    data = (request.config.rootpath / "fixtures" / name).read_bytes()
    result = cli("lint", save(zeroed(data, tdtools.load(data).tasks[0].offset + 0x40)))
    assert (result.status, "No findings" in result.out) == (2, False)


@pytest.mark.parametrize("prepare", [bytes, without_symbols])
def test_an_h19_file_has_no_task_count_to_check(prepare):
    data = prepare(h19_file())
    tasks = tdtools.load(data).tasks
    stretches = [
        (at, end) for at in range(0x1000, len(data), 0x1000) for end in (None, at + 0x1000)
    ]
    stretches += [(tasks[22].offset, None), (tasks[-1].offset, None)]
    stretches += [(tasks[22].offset, tasks[23].offset), (tasks[0].offset - 16, tasks[9].offset)]
    assert unnoticed(data, stretches) == []
    with pytest.raises(tdtools.IncompleteError, match="zero bytes where tasks belong") as raised:
        tdtools.load(zeroed(data, tasks[22].offset))
    assert len(raised.value.program.tasks) == 22


@pytest.mark.parametrize("prepare", [bytes, without_symbols])
@pytest.mark.parametrize("page", range(3))
def test_a_whole_h19_stream_is_lost(prepare, page):
    data = prepare(h19_file("abc", 4))
    start = tdtools.load(data).sections[0].offset + page * 0x4000
    with pytest.raises(tdtools.IncompleteError):
        tdtools.load(zeroed(data, start, start + 0x4000))


@pytest.mark.parametrize("target", ["h13", "h15", "h19"])
def test_a_width_of_zero_is_no_damage(target):
    values = {"common.in_width": 0}
    assert len(tdtools.load(tdtools.build_file(target, [values, values])).tasks) == 2


def test_address_0_may_be_written_twice():
    raw = struct.pack("<12I", 12 << 16, *[0] * 7, 0, 10, 0, 20)
    assert tdtools.load(tdtools.build_file("h15", [raw])).tasks[0]["common.in_width"] == 20


def test_padding_is_no_damage():
    first, second = (
        tdtools.build_task("h15", relu("h15", 8) | {"header.task_id": n}) for n in range(2)
    )
    stream = struct.pack("<4I", 1, 0, 0, 0) + first.ljust(0x200, b"\0") + second
    program = tdtools.load(stream.ljust(0x4000, b"\0"), raw="h15")
    assert (len(program.tasks), program.warnings) == (2, ())
    assert "unless they are padding" in tdtools.load(stream + bytes(4096), raw="h15").warnings[0]
