"""Every call into Core ML.

The calls run in a child process, since one cannot be interrupted and some kill the interpreter.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from tdtools.errors import Error
from tdtools.timing.table import ENGINE

Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")
# The device of each operation, by its stage in a pipeline, its function and its first result.
Devices = Mapping[tuple[str, str], Mapping[str, str]]

_START_SECONDS = 300
_DEVICES = {
    "MLNeuralEngineComputeDevice": ENGINE,
    "MLCPUComputeDevice": "cpu",
    "MLGPUComputeDevice": "gpu",
}


class InputSpec(NamedTuple):
    """An input of a function, which gets zeros if it holds positions or token ids."""

    name: str
    shape: tuple[int, ...]
    is_integer: bool


class CallSpec(NamedTuple):
    """A function's name, inputs and state. `function` is None for a model's only one."""

    function: str | None
    inputs: tuple[InputSpec, ...]
    has_state: bool = False


class CoreML:
    """The child's side. Models are known by the paths of their compiled forms.

    A method's name is a verb, which goes into the message if the method fails.
    """

    def __init__(self) -> None:
        import coremltools

        self._tools = coremltools
        self._units = coremltools.ComputeUnit.CPU_AND_NE
        self._loaded: dict[str, tuple[Any, dict[str, Any], Any]] = {}
        # Core ML is reported to crash if an input is freed, even long after its call.
        self._inputs: dict[InputSpec, Any] = {}

    def compile(self, package: str, compiled: str) -> None:
        self._tools.utils.compile_model(package, compiled)

    def place(self, compiled: str) -> Devices:
        from coremltools.models.compute_plan import MLComputePlan

        plan = MLComputePlan.load_from_path(compiled, self._units)

        def devices(block: Any) -> Iterator[tuple[str, str]]:
            for op in block.operations:
                usage = plan.get_compute_device_usage_for_mlprogram_operation(op)
                if usage and op.outputs:
                    kind = type(usage.preferred_compute_device).__name__
                    yield op.outputs[0].name, _DEVICES[kind]
                for inner in op.blocks:
                    yield from devices(inner)

        return {key: dict(devices(block)) for key, block in _bodies(plan.model_structure, "")}

    def load(self, compiled: str, call_spec: CallSpec) -> None:
        model = self._tools.models.CompiledMLModel(compiled, self._units, call_spec.function)
        for each in call_spec.inputs:
            if each not in self._inputs:
                self._inputs[each] = _random_input(each)
        inputs = {each.name: self._inputs[each] for each in call_spec.inputs}
        self._loaded[compiled] = model, inputs, model.make_state() if call_spec.has_state else None

    def unload(self, compiled: str) -> None:
        del self._loaded[compiled]

    def run(self, compiled: str) -> dict[str, Any]:
        model, inputs, state = self._loaded[compiled]
        return dict(model.predict(inputs, state))

    def time(self, compiled: str) -> float:
        """Return the µs of one call, by Core ML's own clock. A call before it wakes the engine."""
        self.run(compiled)
        self.run(compiled)
        nanoseconds = self._loaded[compiled][0]._proxy.get_last_predict_duration_in_nano_seconds()
        if not nanoseconds:
            raise ValueError("it gave no time for the call")
        return float(nanoseconds) / 1000


def _bodies(structure: Any, stage: str) -> Iterator[tuple[tuple[str, str], Any]]:
    if structure.program:
        yield from (((stage, name), f.block) for name, f in structure.program.functions.items())
    if structure.pipeline:
        for number, (_, inner) in enumerate(structure.pipeline.sub_models):
            yield from _bodies(inner, f"{stage}/model{number}".lstrip("/"))


def _random_input(spec: InputSpec) -> Any:
    if spec.is_integer:
        return np.zeros(spec.shape, np.int32)
    generator = np.random.default_rng(list(spec.name.encode()))
    return generator.standard_normal(spec.shape, np.float32)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    for number in (1, 2):  # Core ML writes to both, and would spoil the command's output
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)
    core = CoreML()
    connection.send("ready")
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((method(core, *arguments), None))
        except Exception as error:
            connection.send((None, " ".join(str(error).split()) or type(error).__name__))


class Runtime(NamedTuple):
    """The parent's side. `timeout` is the limit on one call, in seconds."""

    process: BaseProcess
    connection: Connection
    timeout: float

    def call(
        self, model: str, method: Callable[[CoreML, *Arguments], Answer], *arguments: *Arguments
    ) -> Answer:
        """Run a method of CoreML in the child. Any failure raises an Error that names `model`."""
        task = method.__name__
        answer: Answer
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(self.timeout):
                raise Error(
                    f"{model}: Core ML hung for {self.timeout:g} s when asked to {task} it;"
                    " if it is only slow, raise --timeout"
                )
            answer, failure = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Error(f"{model}: Core ML crashed when asked to {task} it ({cause})") from None
        if failure:
            raise Error(f"{model}: Core ML failed to {task} it: {failure}")
        return answer


@contextmanager
def running(timeout: float) -> Iterator[Runtime]:
    """Yield a child process that is ready for calls, and end it afterwards."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    try:
        theirs.close()
        with suppress(EOFError):  # the first call reports a child that died
            if not ours.poll(_START_SECONDS):
                raise Error(f"coremltools did not load within {_START_SECONDS} s")
            ours.recv()
        yield Runtime(process, ours, timeout)
    finally:
        process.kill()
        process.join()
        ours.close()
