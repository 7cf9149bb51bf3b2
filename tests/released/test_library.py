"""The documented names, attributes and parameters of the library."""

import inspect
from functools import cache
from pathlib import Path

import pytest

import tdtools
from tdtools import testing

ERRORS = "FormatError IncompleteError SchemaError BuildError RuleError UsageError"
EXPORTS = f"""
    load lint diff patch plan split strip suggest_split build_task build_file schema rule notch
    Program Procedure Task Lane Tensor Access Finding Problem Rule Diff Plan Split Schema
    Error {ERRORS}"""

LAYER = """name weight path in_channels out_channels bits kernel_area rows lane_bytes laps
    distance_lines severity lost_us verdict axis pieces reason notes"""

# Each key is an expression over the names that `examples` returns.
ATTRIBUTES = {
    "program": """path container target schema compiler flags tasks procedures tensors sections
        weight_bytes warnings errors""",
    "program.procedures[0]": "name tasks",
    "program.tensors[0]": "name procedure direction element_type shape strides",
    "program.sections[0]": "segment name address size offset",
    "task": """fields writes unknown_addresses index procedure offset size raw operation
        weight_format input_shape output_shape layers sources result slots lanes weight_location""",
    "task.writes[0]": "offset address value slot",
    "task.input_shape": "channels depth height width",
    "task.output_shape": "channels depth height width",
    "task.lanes[0]": "core base size",
    "task.weight_location": "section offset",
    "task.slots[1]": "place name section offset",
    "access": "port place name slot offset size producers known_producers gaps route footprint",
    "access.footprint": "row_bytes axes size",
    "access.footprint.axes[0]": "name length stride",
    "tdtools.lint(program)[0]": "rule severity path procedure task message data layers",
    "diff": """programs profile estimates weights errors positional_left_out container splits
        tasks""",
    "diff.splits[0]": "whole pieces axis",
    "diff.tasks[0]": "indices tasks one_sided changes",
    "resized.tasks[0].changes[0]": "name values",
    "resized.container[0]": "name values",
    "resized.weights": "same differing not_compared unpaired compared_bytes tasks",
    "resized.weights.tasks[0]": """indices differing resized not_compared reasons compared_bytes
        differing_bytes first_difference""",
    "edited": "edits findings is_harmful program",
    "edited.edits[0]": "task name before after",
    "plan": "layers errors profile counts fails",
    "plan.layers[0]": f"{LAYER} count",
    "split": "written added_bytes streaming_us layers fails",
    "split.layers[0]": "piece_names",
    "tdtools.notch.standing(64)": """lane_bytes laps distance_lines on_notch near_notch time_us
        lost_us""",
    "tdtools.notch.estimate(task.lanes)": "worst cores time_us lost_us severity",
    "program.schema": "target subtype chips framing registers task",
    "register": "address count stride fields struct",
    "register.fields[0]": "name lsb width scale unit enum evidence description",
    "incomplete": "path offset cause program",
}

SIGNATURES = {
    tdtools.load: lambda source, *, raw=None, schema=(): ...,
    tdtools.lint: lambda program, rules=None, *, chip=None, strict=False: ...,
    tdtools.diff: (
        lambda *programs, fields=(), ignore=(), everything=False, weights=False, chip=None: ...
    ),
    tdtools.patch: lambda source, output, values, *, raw=None, schema=(): ...,
    tdtools.strip: lambda source, output, *, schema=(): ...,
    tdtools.plan: lambda path: ...,
    tdtools.split: lambda path, output: ...,
    tdtools.suggest_split: lambda task: ...,
    tdtools.notch.profile_for: lambda chip: ...,
    tdtools.notch.standing: lambda lane_bytes: ...,
    tdtools.schema: lambda target, overlays=(): ...,
    tdtools.build_task: lambda target, values: ...,
    tdtools.build_file: (
        lambda target, tasks, *, tensors=(), weight_bytes=None, scratch_bytes=0, layers=None: ...
    ),
    tdtools.Lane: lambda core, base, size: ...,
    tdtools.Tensor: lambda name, procedure, direction, element_type, shape, strides: ...,
    tdtools.Finding: lambda rule, severity, path, procedure, task, message, data: ...,
    tdtools.Task.get: lambda self, name, default=None: ...,
    tdtools.Task.get_many: lambda self, names: ...,
    tdtools.Task.label: lambda self, name: ...,
    testing.programs: lambda target=None, values=None, max_tasks=5: ...,
    testing.tasks: lambda target=None, values=None: ...,
    testing.task_values: lambda target, values=None: ...,
    testing.valid_programs: lambda target=None, max_tasks=6: ...,
    testing.targets: lambda: ...,
    testing.lane_sizes: lambda: ...,
}


@cache
def examples():
    program = tdtools.load("mlp.hwx")
    with pytest.raises(tdtools.IncompleteError) as incomplete:
        tdtools.load("cut.hwx")
    return {
        "tdtools": tdtools,
        "program": program,
        "task": program.tasks[0],
        "access": tdtools.load("flow.hwx").tasks[2].sources[0],
        "diff": tdtools.diff(program, tdtools.load("mlp_split.hwx")),
        "resized": tdtools.diff(tdtools.load("d2044.hwx"), tdtools.load("d2048.hwx"), weights=True),
        "edited": tdtools.patch("flow.hwx", "edited.hwx", {0: {"kernel_dma.coeff_size[3]": 64}}),
        "plan": tdtools.plan("config.json", lm_head_shards=8),
        "split": tdtools.split("model.mlmodelc", "unwritten.mlmodelc", dry_run=True),
        "register": program.schema.registers["ne.mac_config"],
        "incomplete": incomplete.value,
    }


def test_exports():
    assert set(EXPORTS.split()) <= {name for name in tdtools.__all__ if hasattr(tdtools, name)}


def test_every_error_is_a_tdtools_error():
    assert all(issubclass(getattr(tdtools, name), tdtools.Error) for name in ERRORS.split())
    assert issubclass(tdtools.IncompleteError, tdtools.FormatError)


@pytest.mark.parametrize("expression", ATTRIBUTES)
def test_attributes(expression):
    owner = eval(expression, examples())
    for name in ATTRIBUTES[expression].split():
        assert not inspect.isroutine(getattr(owner, name)), name


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_documented_calls_bind_as_they_did(function):
    released = inspect.signature(SIGNATURES[function]).parameters
    current = dict(inspect.signature(function).parameters)
    order = list(current)
    for position, (name, old) in enumerate(released.items()):
        new = current.pop(name)
        if old.kind is not old.KEYWORD_ONLY:
            assert (order[position], new.kind) == (name, old.kind)
        assert old.default in (old.empty, new.default), name
    assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in current.values())


def test_a_task_gives_values_by_name():
    task = tdtools.load(Path("mlp.hwx").read_bytes()).tasks[0]
    assert task["common.in_channels"] == 2048
    assert task.get_many(["common.in_channels", "common.out_channels"]) == (2048, 8192)
    assert task.label("ne.op_mode") == "conv"
    assert task.lanes[1] == tdtools.Lane(core=1, base=0x200000, size=0x200000)
    assert "ne.no_such_field" not in task
    with pytest.raises(KeyError):
        task["ne.no_such_field"]


def test_the_notch_functions_take_a_profile():
    task = tdtools.load("d2048.hwx").tasks[0]
    m4 = tdtools.notch.profile_for("m4")
    assert tdtools.notch.standing(1 << 20).time_us == pytest.approx(866)
    assert tdtools.notch.standing(1 << 20, m4).time_us == pytest.approx(740)
    assert tdtools.notch.estimate(task.lanes, m4).time_us == pytest.approx(740)
    assert tdtools.notch.estimate([]) is None
    assert list(tdtools.suggest_split(task, m4)) == [2048, 2048]


def test_plan_and_split_take_their_options_as_keywords(tmp_path):
    shared = {"chip": "m4", "rows": 1, "only": ["*"], "ignore": ["other"], "axis": "in"}
    plan = tdtools.plan(in_channels=2048, out_channels=4096, bits=16, fail_on="never", **shared)
    assert (plan.fails, plan.layers[0].axis, list(plan.layers[0].pieces)) == (
        False,
        "in",
        [1024, 1024],
    )
    assert tdtools.plan(["config.json"], lm_head_tile=16384).fails

    result = tdtools.split(
        "model.mlmodelc",
        tmp_path / "new.mlmodelc",
        copy_shared=True,
        fail_on="error",
        progress=lambda items, total: items,
        **shared,
    )
    assert (result.written, result.fails, len(result.layers[0].piece_names)) == (True, False, 2)


def test_rules_yield_messages_and_problems():
    @tdtools.rule("ours", severity="note", scope="program", default=False)
    def ours(program):
        yield "plain"
        yield tdtools.Problem("full", severity="error", data={"n": 1}, task=0)

    program = tdtools.load("d2048.hwx")
    findings = {
        f.message: (f.rule, f.severity, f.task, f.data) for f in tdtools.lint(program, [ours])
    }
    assert findings == {"plain": ("ours", "note", None, {}), "full": ("ours", "error", 0, {"n": 1})}
    assert len(list(ours.check(program))) == 2


def test_the_structs_parse_and_build():
    h15 = tdtools.schema("h15")
    raw = tdtools.build_task(h15, {"common.in_channels": 8})
    parsed = h15.task.parse(raw)
    assert parsed.header.identity.task_size * 4 == len(raw)
    assert all(packet.head and packet.words for packet in parsed.packets)
    assert h15.task.build(parsed) == raw
    mac_config = h15.registers["ne.mac_config"].struct
    assert mac_config.parse(mac_config.build({"op_mode": "bypass"})).op_mode == 4
