"""Tasks that name their tensors: against Apple's own tasks, and against NumPy."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tdtools
from tdtools.programs.assembly.activations import TABLES
from tdtools.programs.operations.table import Table
from tests.programs.real import layers_of

TARGETS = ["h13", "h14"]
RANDOM = np.random.default_rng(0)
FUNCTIONS = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "exp": np.exp,
}
MLP = """
input x shape=1x64x1x32
output y shape=1x32x1x32
tensor h shape=1x128x1x32

task src1=x dst=h
  kernel w1.npy bias=b1.npy
  table gelu
task src1=h dst=y
  kernel w2.npy
"""


def draw(*shape):
    return RANDOM.uniform(-1, 1, shape).astype("f2")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Return a function that assembles some lines, with arrays saved under their names."""

    def build(target, text, name="out.anec", **arrays):
        folder = tmp_path_factory.mktemp("short")
        for key, array in arrays.items():
            np.save(folder / f"{key}.npy", array)
        (folder / "in.tds").write_text(f"format_version 1\ntarget {target}\n{text}")
        return tdtools.assemble(folder / "in.tds", folder / name)

    return build


def run(written, *inputs):
    """An .anec names no tensors, and has the inputs behind its one output."""
    assert not written.findings
    arrays = {f"slot{slot}": array for slot, array in enumerate(inputs, 5)}
    return tdtools.run(written.program, arrays)["slot4"]


def declared(**shapes):
    return "".join(
        f"{'output' if name == 'y' else 'input'} {name} shape={'x'.join(map(str, shape))}\n"
        for name, shape in shapes.items()
    )


@pytest.mark.parametrize("target", TARGETS)
def test_two_layers(build, target):
    x, w1, b1, w2 = draw(64, 32), draw(128, 64) / 8, draw(128), draw(32, 128) / 8
    written = build(target, MLP, w1=w1, b1=b1, w2=w2)
    hidden = FUNCTIONS["gelu"](w1.astype(float) @ x + b1[:, None])
    assert np.allclose(run(written, x)[0, :, 0], w2 @ hidden, atol=0.02)
    assert not written.not_fully_checked
    assert [task["src1_dependency_mode"] for task in written.program.tasks] == [0, 1]
    assert [task["log_events"] & 0x22 for task in written.program.tasks] == [0, 0x22]


@settings(max_examples=60)
@given(st.data())
def test_any_convolution(build, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    groups, inputs, outputs = one_of(1, 1, 3, 20), one_of(1, 2, 5), one_of(1, 1, 2, 37, 100)
    sides, stride = (one_of(1, 2, 3), one_of(1, 3, 5)), one_of(1, 2)
    x = draw(1, groups * inputs, one_of(7, 12), one_of(12, 13, 150))
    weight, bias = draw(groups * outputs, inputs, *sides), draw(groups * outputs)
    weight[weight < -0.5] = 0
    # TensorFlow's SAME or VALID.
    is_same, pads = one_of(True, False), []
    for size, side in zip(x.shape[2:], sides, strict=True):
        total = is_same * max((-(-size // stride) - 1) * stride + side - size, 0)
        pads.append((total // 2, total - total // 2))
    padded = np.pad(x[0].astype(float), [(0, 0), *pads])
    windows = np.lib.stride_tricks.sliding_window_view(padded, sides, (1, 2))[:, ::stride, ::stride]
    windows = windows.reshape(groups, inputs, *windows.shape[1:])
    y = np.einsum("giyxrc,goirc->goyx", windows, weight.reshape(groups, outputs, inputs, *sides))
    y = np.maximum(y.reshape(1, -1, *y.shape[2:]) + bias[:, None, None], 0)
    text = f"{declared(x=x.shape, y=y.shape)}task src1=x dst=y\nkernel w.npy bias=b.npy\n"
    written = build(one_of(*TARGETS), f"{text}ne.nonlinear_mode=relu", w=weight, b=bias)
    assert np.allclose(run(written, x), y, 0.002, 0.002)
    assert (tdtools.weights(written.program)["task0.weight"] == weight).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("first", "second", "values", "function"),
    [
        ((1, 8, 3, 40), (1, 8, 3, 40), "", np.add),
        ((2, 8, 3, 40), (1, 8, 1, 1), "pe.operation=mul", np.multiply),
        ((1, 1, 3, 40), (1, 5, 3, 1), "pe.second_source=negated_src2", np.subtract),
        ((1, 4096, 2, 300), (1, 4096, 2, 300), "pe.operation=max", np.maximum),
        ((1, 8, 3, 40), None, "pe.scale=2.0 bias=1.0", lambda x: 2 * x + 1),
        ((3, 37, 9, 9), None, "ne.nonlinear_mode=relu", lambda x: np.maximum(x, 0)),
        ((1, 3, 1, 300), None, "", lambda x: x),
    ],
)
def test_elementwise_tasks(build, target, first, second, values, function):
    arrays = {"a": draw(*first)} | ({"b": draw(*second)} if second else {})
    y = function(*arrays.values())
    head = declared(**{name: each.shape for name, each in arrays.items()}, y=y.shape)
    written = build(target, f"{head}task src1=a {'src2=b' * bool(second)} dst=y\n{values}")
    assert np.allclose(run(written, *arrays.values()), y, atol=0.002)
    assert not written.not_fully_checked


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "error"),
    {"sigmoid": 0.004, "tanh": 0.002, "gelu": 0.007, "silu": 0.017, "exp": 0.001}.items(),
)
def test_an_activation_alone(build, target, name, error):
    x = np.linspace(-20, 10, 4000).astype("f2").reshape(1, 20, 1, 200)
    text = f"{declared(x=x.shape, y=x.shape)}task src1=x dst=y\ntable {name.upper()}"
    assert np.allclose(run(build(target, text), x), FUNCTIONS[name](x.astype(float)), 0.008, error)


def test_the_tables_are_like_apples(corpus):
    """Apple fits the knots of GELU to the curve between them, and has the others exact."""
    for name, file, index, error in [
        ("sigmoid", "hwx/h13_sigmoid.hwx", 0, 0),
        ("tanh", "kernels/h13_tanh.bin", 0, 0),
        ("exp", "streams/h13_softmax.bin", 2, 0),
        ("gelu", "streams/h13_gelu.bin", 0, 0.0062),
    ]:
        (path,) = corpus.glob(f"*/{Path(file).name}")
        program = tdtools.load(path, raw="h13" if path.suffix == ".bin" else None)
        place = program.tasks[index].op.table
        theirs = Table.parse(path.read_bytes()[place.buffer.section.offset + place.offset :])
        ours = Table.parse(TABLES[name])
        assert (ours.limits, ours.beyond, *ours[4:]) == (theirs.limits, theirs.beyond, *theirs[4:])
        assert np.allclose(ours.knots, theirs.knots, 0, error), name


@pytest.mark.parametrize("target", TARGETS)
def test_a_typed_value_wins_and_the_rest_follows(build, target):
    x, w = draw(1, 8, 1, 4), draw(64, 8)
    text = f"{declared(x=x.shape, y=(1, 64, 1, 4))}task src1=x dst=y\nkernel w.npy\n"
    written = build(target, f"{text}active_cores=1 l2.src1_base=0x1000 ne.post_scale=2.0", w=w)
    (task,) = written.program.tasks
    assert (len(task.lanes), task["core_enable"], task["l2.result_base"]) == (2, 2, 0x1080)
    assert np.allclose(run(written, x)[0, :, 0], 2 * w.astype(float) @ x[0, :, 0], 0.002, 0.002)


@pytest.mark.parametrize(
    ("size", "side", "output", "stride", "padding"),
    [(8, 7, 4, 2, 2), (4, 3, 2, 1, 0), (8, 3, 7, 1, 0), (9, 3, 4, 2, 0), (8, 1, 4, 2, 0)],
)
def test_the_stride_that_the_shapes_mean(build, size, side, output, stride, padding):
    text = declared(x=(1, 2, size, size), y=(1, 2, output, output))
    written = build("h14", f"{text}task src1=x dst=y\nkernel w.npy", w=draw(2, 2, side, side))
    conv = written.program.tasks[0].op.conv
    assert (conv.stride, conv.padding) == ((stride, stride), (padding, padding))


def test_a_size_of_256_is_the_default(build):
    """Apple leaves it unwritten, as aurora-silicon/mil-hwx-compiler records of a sigmoid."""
    x = draw(1, 1, 256, 256)
    written = build("h14", f"{declared(x=x.shape, y=x.shape)}task src1=x dst=y")
    assert "common.in_width" not in written.program.tasks[0].fields
    assert (run(written, x) == x).all()


def test_only_the_short_form_puts_the_outputs_first(build):
    head = declared(x=(1, 1, 1, 8), y=(1, 1, 1, 8))
    for task, slots in {"task src1=x dst=y": ["y", "x"], "task\nin_width=8": ["x", "y"]}.items():
        (built,) = build("h14", head + task, "out.hwx").program.tasks
        assert [built.slots[slot].name for slot in (4, 5)] == slots


@pytest.mark.parametrize("target", TARGETS)
def test_disasm_shows_all_that_was_derived(build, target, tmp_path):
    written = build(target, MLP, w1=draw(128, 64), b1=draw(128), w2=draw(32, 128))
    tdtools.disassemble(written.program, tmp_path / "long.tds")
    tdtools.assemble(tmp_path / "long.tds", tmp_path / "again.anec")
    assert (tmp_path / "again.anec").read_bytes() == Path(written.program.path).read_bytes()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("task src1=x", "line 7: .* needs both src1= and dst="),
        ("task src1=x dst=yy", "dst: no tensor with a slot is named yy; did you mean y"),
        ("task src1=x dst=wide", "the result is 1x4x1x8, but wide is 1x4x1x20"),
        ("task src1=x src2=wide dst=y", "cannot be broadcast"),
        ("task src1=x dst=wide\nkernel w.npy", "width of 1 does not lead from the width 8 of x"),
        ("task src1=x dst=y\nkernel b.npy\ntable tanh\ntable tanh", "line 10: .* table already"),
        ("task src1=x dst=y\nkernel odd.npy", "4 outputs × 3 inputs does not lead"),
        ("task src1=x src2=x dst=y\nkernel w.npy", "has no src2"),
        ("task src1=y dst=y\nkernel w.npy", "overwrite its source"),
        ("task src1=x src2=x dst=y\nne.nonlinear_mode=relu", "its ReLU is pe.relu_enable=1"),
        ("task src1=x dst=y\nkernel w.npy\npe.scale=2.0", "ignores pe.scale"),
        ("task src1=x dst=y\ntable relu", "line 8: .*ReLU is ne.nonlinear_mode=relu"),
        ("task src1=x dst=y\ntable b.npy", "has 8 bytes, but a table has 128"),
        ("task src1=x dst=y\ntable gelu\nnonlinear_mode=relu", "must be lut"),
        ("task src1=x dst=y\nnonlinear_mode=lut", "needs a line such as `table gelu`"),
        ("task src1=x dst=y\ntable exp\nne.post_scale=2.0", "needs ne.post_scale for itself"),
        ("task src1=x dst=y\nkernel w.npy\n\ncoeff_size[1]=0x80", "line 10: .* needs 0x40"),
        ("task src1=x dst=y\nkernel w.npy\ncoeff_base[1]=0x80", "line 9: .* delete it"),
        ("task src1=big dst=big\ntable gelu", "needs over 4 MiB there"),
        ("task src1=y dst=x", "dst: x is an input"),
        ("task src1=x dst=wide\nnum_groups=1", "the result is 1x4x1x8"),
        ("task src1=x dst=y\npe.operation=mul", "line 8: this pe.operation needs src2="),
        ("task src1=x dst=y\nkernel one_side.npy", r"has the shape \(4, 4, 3\)"),
        ("task src1=x dst=y\ntable zeros.npy", "zeros.npy is no table"),
        ("tensor x shape=1x1x1x1", "another tensor named x"),
        ("tensor f shape=1x4x1x8 type=float\ntask src1=f dst=y", "f is float 1x4x1x8"),
        ("tensor f shape=1x4x1x8 strides=256,64,64,4\ntask src1=f dst=y", "step 4 bytes"),
    ],
)
def test_mistakes(build, lines, cause):
    head = declared(x=(1, 4, 1, 8), y=(1, 4, 1, 8))
    head += "tensor wide shape=1x4x1x20\ntensor big shape=1x512x64x64\n"
    with pytest.raises(tdtools.FormatError, match=cause):
        build(
            "h14",
            head + lines,
            w=draw(4, 4),
            b=draw(4),
            odd=draw(4, 3),
            one_side=draw(4, 4, 3),
            zeros=np.zeros(16),
        )


def test_other_generations_are_refused(build):
    with pytest.raises(tdtools.FormatError, match="only for h13 and h14"):
        build("h15", f"{declared(x=(1, 1, 1, 8), y=(1, 1, 1, 8))}task src1=x dst=y")


def apple_programs(corpus):
    """Yield each real program once, with its constants if its file lacks them."""
    entries = {each["file"]: each for each in json.loads((corpus / "programs.json").read_text())}
    files = [*corpus.glob("hwx/*.hwx"), *corpus.glob("kernels/*.bin")]
    for file in sorted({*entries, *(path.relative_to(corpus).as_posix() for path in files)}):
        entry = entries.get(file, {"target": "h13"})
        constants = entry.get("constants") and (corpus / entry["constants"]).read_bytes()
        raw = None if file.endswith(".hwx") else entry["target"]
        yield Path(file).name, tdtools.load(corpus / file, raw=raw), constants
    for name, entry in layers_of(corpus).entries().items():
        stream, constants, _ = layers_of(corpus).load(entry)
        yield name, tdtools.load(stream, raw=entry["target"]), constants


def is_of_a_short_kind(program):
    op = program.tasks[0].op
    buffer = op.weights and op.weights.buffer
    return (
        program.target in ("h13", "h14")
        and len(program.tasks) == 1
        and all(each.route == "dma" and not each.is_transposed for each in op.operands)
        and not (buffer and buffer.place != "weights")
        and not (op.conv and (op.conv.is_unity or op.conv.upsampling != (1, 1)))
        and not any(isinstance(step, tdtools.Reduce) for step in op.steps)
    )


def with_constants(program, constants, folder):
    """Return a program whose file holds its weights."""
    if not constants:
        return program
    (folder / "constants.bin").write_bytes(constants)
    head, tasks = tdtools.disassemble(program).split("\ntask", 1)
    head = "\n".join(line for line in head.splitlines() if not line.startswith("weights"))
    (folder / "apple.tds").write_text(f"{head}\nweights constants.bin\ntask{tasks}")
    return tdtools.assemble(folder / "apple.tds", folder / "apple.hwx").program


def stored_bytes(program):
    weights, lanes = program.tasks[0].op.weights, program.tasks[0].lanes
    start = weights.buffer.section.offset + weights.buffer.offset + weights.offset
    data = Path(program.path).read_bytes()
    return [data[start + lane.base :][: lane.size] for lane in lanes]


UNSETTLED = (
    r"acc_double_buffer|log_events|exe_cycles|task_size|kernel_dma.*_(hint|size)|arg_select"
    r"|binary_point|kernel_format|palette_bits|group_stride|zero_pad|spare|0x13840"
)
MEANING = ["pe.operation", "pe.pre_scale", "pe.scale", "pe.condition", "pe.relu_enable"]


def short_form(program, folder):
    """Return the text of a task's layer. It types only slots and what the layer computes."""
    task = program.tasks[0]
    op, lines, names = task.op, ["format_version 1", f"target {program.target}"], []
    for each in op.operands:
        channels, _, height, width = each.shape
        _, channel, _, row = each.strides
        row = row or task.get(f"tile_dma_{each.port[:3]}.{each.port}_row_stride", 64)
        channel = channel or task.get(f"tile_dma_{each.port[:3]}.{each.port}_channel_stride", 64)
        size = max(channel * channels * each.groups, row * height)
        line = f"{'output' if each.port == 'dst' else 'input'} t{each.slot} slot={each.slot}"
        line += (
            f" shape=1x{channels * each.groups}x{height}x{width} strides={size},{channel},{row},2"
        )
        lines += [line] * (line not in lines)
        names.append(f"{each.port}=t{each.slot}")
    lines.append(f"task {' '.join(names)}")
    if op.kernel:
        arrays = tdtools.weights(program)
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        lines.append("kernel task0.weight.npy" + " bias=task0.bias.npy" * op.kernel.has_bias)
    elif op.lookup:
        (folder / "table.bin").write_bytes(stored_bytes(program)[0])
        lines.append("table table.bin")
    typed = [*MEANING, "l2.src2_relu"] if op.unit == "pe" else ["ne.nonlinear_mode"]
    lines += (f"{name}={task[name]:#x}" for name in typed if task[name] is not None)
    return "\n".join(lines)


def test_apples_own_layers(corpus, tmp_path):
    """The tile size is derived too. `others` are the fields for which no one rule was found."""
    same, others, count = [], set(), 0
    for name, program, constants in apple_programs(corpus):
        if not is_of_a_short_kind(program):
            continue
        apple = with_constants(program, constants, tmp_path)
        (tmp_path / "short.tds").write_text(short_form(apple, tmp_path))
        written = tdtools.assemble(tmp_path / "short.tds", tmp_path / "short.hwx")
        (theirs,), (ours,) = apple.tasks, written.program.tasks
        assert not written.findings, name
        assert (ours.op.steps, ours.op.kernel, ours.lanes) == (
            theirs.op.steps,
            theirs.op.kernel,
            theirs.lanes,
        ), name
        for mine, real in zip(ours.op.operands, theirs.op.operands, strict=True):
            assert mine._replace(buffer=None) == real._replace(buffer=None), name
        assert not ours.lanes or stored_bytes(written.program) == stored_bytes(apple), name
        count, same = count + 1, same + [name] * (ours.raw == theirs.raw)
        names = {*ours.fields, *theirs.fields}
        others |= {each.partition("[")[0] for each in names if ours[each] != theirs[each]}
    assert (count, len(same)) == (27, 12)
    # Apple's compilers for h13 disagree among themselves in most of these.
    assert all(re.search(UNSETTLED, name) for name in others), others
