"""A stand-in for `coremltools.libcoremlpython`, so that coremltools' real wrappers run on Linux.

Its times are simulated. FAKE_CORE_ML holds its settings as JSON: `period` (null for no notch),
`cpu` (a pattern for the operations that fall to the CPU), and `fail`, `crash` or `hang` (a pattern
for "step model", where the step is compile, load or predict). `after` delays those by some calls.
"""

import json
import os
import random
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fixtures.timings.simulate import MIB, task_us

_chance = random.Random(0)
_calls = []


class _MLCPUComputeDeviceProxy: ...


class _MLGPUComputeDeviceProxy: ...


class _MLNeuralEngineComputeDeviceProxy: ...


class Function(NamedTuple):
    inputs: dict  # a shape by name, where None is a flexible size
    has_state: bool
    operations: list  # (type, result, the weight's shape or None)
    outputs: list


def settings():
    return json.loads(os.environ["FAKE_CORE_ML"])


def misbehave(step, name):
    os.write(1, b"noise from Core ML\n")
    _calls.append(step)
    wanted = {key for key in ("fail", "crash", "hang") if key in settings()}
    wanted = {key for key in wanted if re.search(settings()[key], f"{step} {name}")}
    if _calls.count(step) <= settings().get("after", 0):
        return
    if "fail" in wanted:
        raise RuntimeError("Failed to build the model\nexecution plan")
    if "crash" in wanted:
        os.kill(os.getpid(), 9)
    if "hang" in wanted:
        time.sleep(60)


def is_on_cpu(function, result, weight):
    pattern = settings().get("cpu")
    return bool(pattern and re.search(pattern, f"{function} {result} {weight}"))


def package_in(compiled):
    return next(Path(compiled).glob("*.mlpackage"), None)


def read(compiled):
    """Return a model's functions, the default one first."""
    assert compiled.endswith(".mlmodelc"), "the real one aborts on a package"
    assert not any(map(Path.is_symlink, Path(compiled).rglob("*"))), "it would run on the CPU"
    package = package_in(compiled)
    return dict(_read_package(package) if package else _read_text(Path(compiled, "model.mil")))


def _read_package(package):
    import coremltools

    spec = coremltools.utils.load_spec(str(package / "Data/com.apple.CoreML/model.mlmodel"))
    default = spec.description.defaultFunctionName
    for name, function in sorted(spec.mlProgram.functions.items(), key=lambda f: f[0] != default):
        block = function.block_specializations[function.opset]
        variables = [*function.inputs, *(each for op in block.operations for each in op.outputs)]
        shapes = {
            each.name: tuple(n.constant.size or None for n in each.type.tensorType.dimensions)
            for each in variables
            if each.type.HasField("tensorType")
        }
        weights = [op.inputs.get("weight") for op in block.operations]
        operations = [
            (op.type, op.outputs[0].name, weight and shapes[weight.arguments[0].name])
            for op, weight in zip(block.operations, weights, strict=True)
            if op.outputs
        ]
        inputs = {each.name: shapes[each.name] for each in function.inputs if each.name in shapes}
        yield name, Function(inputs, len(inputs) < len(function.inputs), operations, block.outputs)


def _read_text(path):
    def shapes(text):
        found = re.findall(r"tensor<\w+, \[([\d?, ]*)\]> (\w+)", text)
        return {
            name: tuple(None if n == "?" else int(n) for n in re.findall(r"[\d?]+", sizes))
            for sizes, name in found
        }

    pattern = r"func (\w+)<\w+>\((.*?)\) .*?\n(.*?)\} -> \((.*?)\)"
    for name, inputs, body, outputs in re.findall(pattern, path.read_text(), re.DOTALL):
        known = shapes(body)
        operations = [
            (kind, result, known.get("".join(re.findall(r"weight = (\w+)", rest))))
            for result, kind, rest in re.findall(r"^[^=]*? (\w+) = (\w+)(.*)", body, re.MULTILINE)
        ]
        yield name, Function(shapes(inputs), "state<" in inputs, operations, outputs.split(", "))


def _evaluate(package, function, inputs, state):
    """Run the few operations that the tests' packages have."""
    import coremltools
    from coremltools.converters.mil.frontend.milproto.load import load

    data = package / "Data/com.apple.CoreML"
    spec = coremltools.utils.load_spec(str(data / "model.mlmodel"))
    body = load(spec, spec.specificationVersion, str(data / "weights")).functions[function]
    values = {name: np.float16(value) for name, value in inputs.items()}

    def of(var):
        return values[var.name] if var.val is None else var.val

    def part(op):
        ends = zip(of(op.begin), of(op.end), of(op.end_mask), strict=True)
        return of(op.x)[tuple(slice(begin, None if whole else end) for begin, end, whole in ends)]

    def update(op):
        state[op.state.name] = of(op.value)
        return of(op.value)

    rules = {
        "linear": lambda op: np.float32(of(op.x)) @ np.float32(of(op.weight)).T + of(op.bias),
        "concat": lambda op: np.concatenate([of(each) for each in op.values], of(op.axis)),
        "add": lambda op: of(op.x) + of(op.y),
        "slice_by_index": part,
        "read_state": lambda op: state.get(op.input.name, np.zeros(op.input.shape)),
        "coreml_update_state": update,
    }
    for op in body.operations:
        if op.op_type != "const":
            values[op.outputs[0].name] = np.float16(rules[op.op_type](op))
    return {each.name: np.float32(values[each.name]) for each in body.outputs}


class _MLComputePlanProxy:
    def __init__(self, functions):
        from coremltools.models import compute_plan as plan

        def block(name, function):
            operations = [
                plan.MLModelStructureProgramOperation(
                    {},
                    f"ios18.{kind}",
                    [plan.MLModelStructureProgramNamedValueType(result, None)],
                    [],
                    (name, result, weight),
                )
                for kind, result, weight in function.operations
            ]
            return plan.MLModelStructureProgramBlock([], operations, list(function.outputs))

        bodies = {
            name: plan.MLModelStructureProgramFunction([], block(name, function))
            for name, function in functions.items()
        }
        self.default = next(iter(functions))
        self.model_structure = plan.MLModelStructure(
            None, plan.MLModelStructureProgram(bodies), None
        )

    def get_compute_device_usage_for_mlprogram_operation(self, op):
        from coremltools.models import compute_device, compute_plan

        if op.operator_name.endswith("const") or op.__proxy__[0] != self.default:
            return None
        device = compute_device.MLNeuralEngineComputeDevice(_MLNeuralEngineComputeDeviceProxy())
        if is_on_cpu(*op.__proxy__):
            device = compute_device.MLCPUComputeDevice(_MLCPUComputeDeviceProxy())
        return compute_plan.MLComputePlanDeviceUsage(device, [device])


class _MLModelProxy:
    def __init__(self, path, units, function, hints, asset):
        assert units == "CPU_AND_NE"
        self.package, functions = package_in(path), read(path)
        self.title = (self.package or Path(path)).name
        misbehave("load", self.title)
        self.name = function or next(iter(functions))
        self.function, self.outputs, self.nanoseconds = functions[self.name], [], None

    @staticmethod
    def compileModel(path):  # noqa: N802
        misbehave("compile", Path(path).name)
        compiled = Path(tempfile.mkdtemp(".mlmodelc"))
        shutil.copytree(path, compiled / Path(path).name, symlinks=True)
        return str(compiled)

    @staticmethod
    def get_compute_plan(path, units):
        from coremltools.models.compute_plan import MLComputePlan

        return MLComputePlan(_MLComputePlanProxy(read(path)))

    def newState(self):  # noqa: N802
        assert self.function.has_state
        return {}

    def predict(self, inputs, state):
        misbehave("predict", self.title)
        assert (state is not None) == self.function.has_state
        assert inputs.keys() == self.function.inputs.keys()
        for name, value in inputs.items():
            assert value.dtype in (np.float32, np.int32) and value.flags.writeable
            sizes = zip(value.shape, self.function.inputs[name], strict=True)
            assert all(size == (wanted or size) > 0 for size, wanted in sizes)
        total = 110
        for _, result, weight in self.function.operations:
            if weight and is_on_cpu(self.name, result, weight):
                total += 2 * np.prod(weight) / 90_000
            elif weight:
                total += task_us(-(-weight[0] // 16) * weight[1] * 2, settings().get("period", MIB))
        self.nanoseconds = int(1000 * total * _chance.lognormvariate(0, 0.03))
        if not self.package or any(op[0] == "conv" for op in self.function.operations):
            return {name: np.ones(1, np.float32) for name in self.function.outputs}
        if len(self.outputs) < 2:  # later calls are only timed
            self.outputs.append(_evaluate(self.package, self.name, inputs, state))
        return self.outputs[-1]

    def get_last_predict_duration_in_nano_seconds(self):
        return self.nanoseconds
