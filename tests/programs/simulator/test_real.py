"""Real programs compute what they are known to, and hold the weights that they are known to."""

import csv
import json
import math
from contextlib import suppress

import numpy as np
import pytest

import tdtools
from tdtools.programs.simulator.table import look_up
from tests.programs.real import layer_programs, layers_of

RANDOM = np.random.default_rng(0)


def draw(domain, shape):
    if "integers" in domain:
        return RANDOM.integers(*domain["integers"], shape, endpoint=True)
    values = RANDOM.uniform(*domain["uniform"], shape)
    return values * RANDOM.choice([-1, 1], shape) if domain.get("random_sign") else values


def packed(task, weight, table=b""):
    """Return a matrix in a task's 16 lanes, as other compilers' sources describe them."""
    tiles = weight.reshape(-1, 16, 2 ** task["ocg_size"], weight.shape[1]).transpose(1, 0, 3, 2)
    return b"".join(table + lane.tobytes() for lane in tiles)


def gelu_table(corpus):
    return (corpus / "kernels/h13_gelu.bin").read_bytes()[-128:]


def constants(corpus, entry, program):
    """Return the bytes of a program's constants if its file lacks them, and the arrays in them."""
    arrays = entry.get("weights") or {}
    if entry.get("constants"):
        known = dict(np.load(corpus / arrays)) if arrays else {}
        return (corpus / entry["constants"]).read_bytes(), known
    arrays = {name: (draw({"uniform": [-1, 1]}, s) / 40).astype("f2") for name, s in arrays.items()}
    layers = zip(program.tasks[1:], arrays.values(), strict=False)
    tables = {True: gelu_table(corpus), False: b""}
    return b"".join(packed(t, w, tables["lut" in t.operation]) for t, w in layers), arrays


def entries(corpus):
    for entry in json.loads((corpus / "programs.json").read_text()):
        raw = None if entry["file"].endswith(".hwx") else entry["target"]
        yield entry, tdtools.load(corpus / entry["file"], raw=raw)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_known_program_at_full_size(corpus):
    for entry, program in entries(corpus):
        data, arrays = constants(corpus, entry, program)
        inputs = {f"slot{entry['constants_slot']}": np.frombuffer(data, np.uint8)} if data else {}
        for each in entry["inputs"]:
            array = draw(entry["input_domain"][each["name"]], each["shape"]).astype(each["dtype"])
            inputs[f"slot{each['slot']}"] = arrays[each["name"]] = array
        (result,) = tdtools.run(program, inputs).values()
        names = {name: array.astype(float) for name, array in arrays.items()}
        expected = eval(entry["computes"], {"np": np, "math": math, **names})
        assert np.allclose(result.ravel(), expected.ravel(), **entry["tolerance"]), entry["file"]


def test_a_converted_file_computes_the_same(corpus, tmp_path):
    a, b = draw({"integers": [-9, 9]}, (2, 3)), draw({"integers": [-9, 9]}, (3, 2))
    for target in ("h13", "h14", "h15"):
        program = tdtools.convert(corpus / f"hwx/{target}_matmul.hwx", tmp_path / "m.anec").program
        assert (tdtools.run(program, {"slot5": a, "slot6": b})["slot4"] == a @ b).all()


def test_the_figures_of_an_m1(corpus):
    """allbilly/ane measured the first, and sbryngelson/ane-guide the worst errors."""
    (sigmoid,) = tdtools.run(corpus / "hwx/h13_sigmoid.hwx", {"image": np.full(77, 3)}).values()
    assert (sigmoid == 0.95263671875).all()
    x = np.linspace(-8, 8, 20001).astype("f2").astype(float)
    section = tdtools.load(corpus / "hwx/h13_sigmoid.hwx").tasks[0].weight_location.section
    for table, exact, measured in [
        (
            (corpus / "hwx/h13_sigmoid.hwx").read_bytes()[section.offset :][:128],
            1 / (1 + np.exp(-x)),
            0.0034,
        ),
        ((corpus / "kernels/h13_tanh.bin").read_bytes()[-128:], np.tanh(x), 0.0017),
        (gelu_table(corpus), x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)), 0.0059),
    ]:
        assert abs(look_up(table, x) - exact).max() == pytest.approx(measured, rel=0.06)


def test_known_weights(corpus):
    counting = tdtools.weights(corpus / "programs/h13_conv_counting.hwx")
    assert (counting["task0.weight"] == np.arange(9).reshape(3, 3, 1, 1) * 2.0**-24).all()
    biased = tdtools.weights(corpus / "programs/h13_conv_bias.hwx")
    assert {key: array.ravel().tolist() for key, array in biased.items()} == {
        "task0.weight": [3] * 6,
        "task0.bias": [1, 1],
    }
    knots = tdtools.weights(corpus / "hwx/h13_sigmoid.hwx")["task0.table"]
    assert np.allclose(knots, 1 / (1 + np.exp(-np.linspace(-8, 8, 33))), atol=1e-3)


def test_packed_arrays_come_back_exactly(corpus, tmp_path):
    checked = 0
    for entry, program in entries(corpus):
        if isinstance(entry.get("weights"), str) and "rmsnorm" not in entry["file"]:
            data, arrays = constants(corpus, entry, program)
            (tmp_path / "constants").write_bytes(data)
            line = f"\nweights constants slot={entry['constants_slot']}\ntask"
            (tmp_path / "p.tds").write_text(tdtools.disassemble(program).replace("\ntask", line, 1))
            found = tdtools.weights(
                tdtools.assemble(tmp_path / "p.tds", tmp_path / "p.hwx").program
            )
            for ours, theirs in zip(found.values(), arrays.values(), strict=True):
                assert np.array_equal(ours.ravel(), theirs.ravel()), entry["file"]
            checked += 1
    assert checked == 4


def test_a_kernel_line_packs_as_apples_compiler_does(corpus, tmp_path):
    for name in ("hwx/h13_gemm512.hwx", "programs/h13_conv_bias.hwx"):
        program, arrays = tdtools.load(corpus / name), tdtools.weights(corpus / name)
        for key, array in arrays.items():
            np.save(tmp_path / f"{key}.npy", array)
        kept = (
            line
            for line in tdtools.disassemble(program).splitlines()
            if not line.startswith("weights")
        )
        bias = " bias=task0.bias.npy" * ("task0.bias" in arrays)
        (tmp_path / "p.tds").write_text("\n".join([*kept, f"kernel task0.weight.npy{bias}"]))
        again = tdtools.assemble(tmp_path / "p.tds", tmp_path / "p.hwx").program
        assert again.tasks[0].raw == program.tasks[0].raw
        assert not tdtools.diff(program, again, weights=True)


def test_too_little_scratch_memory_is_refused(corpus):
    program = tdtools.load(corpus / "built/h13_select_small_scratch.anec")
    inputs = {
        each.name: np.zeros(each.shape) for each in program.tensors if each.direction == "input"
    }
    # This file's own tables are all zeros.
    inputs["slot1"] = np.fromfile(corpus / "programs/h13_select_1x8x375x375.const", np.uint8)
    with pytest.raises(tdtools.RunError, match=r"task \d: .*slot3 .*past its end"):
        tdtools.run(program, inputs)


def test_every_layer(corpus, tmp_path):
    layers = layers_of(corpus)
    for name, entry, program in layer_programs(corpus):
        (_, data, arrays), drawn = layers.load(entry), layers.draw(entry)
        inputs = {f"slot{each['slot']}": drawn[each["name"]] for each in entry["inputs"]}
        inputs |= {f"slot{entry['constants_slot']}": np.frombuffer(data, np.uint8)} if data else {}
        (result,) = tdtools.run(program, inputs).values()
        expected = layers.expected(entry, arrays | drawn)
        assert np.allclose(result.ravel(), expected.ravel(), **entry["tolerance"]), name
        assert {each.rule for each in tdtools.lint(program, strict=True)} <= {"kernel-dma-notch"}
        assert not program.warnings
        if data:
            (tmp_path / "constants").write_bytes(data)
            lines = (
                f"\nweights constants slot={entry['constants_slot']}\nscratch size=0x400000\ntask"
            )
            (tmp_path / "p.tds").write_text(
                tdtools.disassemble(program).replace("\ntask", lines, 1)
            )
            found = tdtools.weights(
                tdtools.assemble(tmp_path / "p.tds", tmp_path / "p.hwx").program
            )
            if "W" in arrays and len(program.tasks) == 1:
                assert np.array_equal(found["task0.weight"], arrays["W"]), name


def test_the_edits_of_an_m1(corpus):
    """Each edit that did not hang gives the output that it gave there, or is refused."""
    data, x = (corpus / "hwx/h13_relu.hwx").read_bytes(), np.r_[-3.0, 5.0, 1:76]
    start, agreed = tdtools.load(data).tasks[0].offset, 0
    for row in csv.DictReader((corpus / "m1_edits.tsv").read_text().splitlines(), delimiter="\t"):
        at, word = start + int(row["offset"], 16), int(row["word"], 16).to_bytes(4, "little")
        program = tdtools.load(data[:at] + word + data[at + 4 :])
        if row["outcome"] == "hang":
            rules = {each.rule for each in tdtools.lint(program, strict=True)}
            assert rules - {"buffer-out-of-bounds"}, row
        with suppress(tdtools.RunError):
            (y,) = tdtools.run(program, {"image": x}).values()
            if row["outcome"] != "hang":
                assert np.array_equal(y.ravel(), x.clip(0)) == (row["outcome"] == "same output"), (
                    row
                )
                agreed += 1
    assert agreed >= 24
