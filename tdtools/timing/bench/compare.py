"""Times a model against its split, and compares their outputs and their devices."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import bdtr

from tdtools import wording
from tdtools.errors import FormatError, UsageError
from tdtools.files import Progress
from tdtools.models import hub
from tdtools.models.copy import FolderCopy
from tdtools.models.coreml.load import COMPILED, PACKAGE, CoreMLModel, interpreting
from tdtools.models.coreml.mil import FLEXIBLE, Function, Operation
from tdtools.models.coreml.save import own_files
from tdtools.models.read import read
from tdtools.timing.bench.mac import Mac
from tdtools.timing.bench.runtime import CallSpec, CoreML, Devices, InputSpec, Runtime, running
from tdtools.timing.table import ENGINE, UNKNOWN_DEVICE

Speed = Literal["faster", "slower", "no difference"]
Outputs = Literal["identical", "close", "different", "unknown"]

# Outputs are close if they differ by no more than this fraction of their largest value.
_TOLERANCE = 0.01
_MIN_SPEEDUP = 1.01
# The second call reads the state that the first one wrote.
_COMPARED_CALLS = 2


class Body(NamedTuple):
    """A function in one stage of a model. `layers` maps a layer's result to the layer's name."""

    function: Function
    layers: Mapping[str, str]
    devices: Mapping[str, str]

    def device(self, result: str) -> str:
        return self.devices.get(result, UNKNOWN_DEVICE)

    def operations(self) -> dict[str, Operation]:
        return {each.name: op for op in self.function.operations() for each in op.outputs}


class Move(NamedTuple):
    """A layer of A that was on the engine, and an operation in its place in B that is not."""

    layer: str
    operation: str
    device: str


class Side(NamedTuple):
    """One model's median time per call, and the number of its layers on each device."""

    time_us: float
    layers: Mapping[str, int]

    @property
    def device(self) -> str:
        """The device of every layer, or else "mixed" or "unknown"."""
        if UNKNOWN_DEVICE in self.layers or not self.layers:
            return UNKNOWN_DEVICE
        return "mixed" if len(self.layers) > 1 else next(iter(self.layers))


class FunctionComparison(NamedTuple):
    """The speed, outputs and devices of one function in both models.

    `speedup` is A's time over B's, with its 95% `interval`. `difference` is that of `worst_output`,
    as a fraction of its largest value. `stayed` is None if that is unknown, or A has no layer on
    the engine.
    """

    name: str
    a: Side
    b: Side
    speedup: float
    interval: tuple[float, float]
    outputs: Outputs
    worst_output: str | None
    difference: float | None
    stayed: bool | None
    moves: Sequence[Move]

    @property
    def speed(self) -> Speed:
        low, high = self.interval
        if low > _MIN_SPEEDUP:
            return "faster"
        return "slower" if high < 1 / _MIN_SPEEDUP else "no difference"


class Comparison(NamedTuple):
    a: str
    b: str
    mac: Mac
    rounds: int
    functions: Sequence[FunctionComparison]

    @property
    def verdict(self) -> Literal["better", "not better", "unknown"]:
        """Whether B can replace A: nothing is worse, and something on the engine is faster."""
        functions = self.functions
        if any(f.speed == "slower" or f.outputs == "different" or f.moves for f in functions):
            return "not better"
        if not any(f.stayed for f in functions) or any(f.outputs == "unknown" for f in functions):
            return "unknown"
        return "better" if any(f.speed == "faster" for f in functions) else "not better"


class _Model(NamedTuple):
    """A model's functions, each with its body in every stage. The bodies have no devices yet."""

    path: str
    source: CoreMLModel
    functions: Mapping[str, Mapping[str, Body]]

    def call_spec(self, name: str) -> CallSpec:
        inputs: dict[str, InputSpec] = {}
        made: set[str] = set()
        has_state = False
        for function, *_ in self.functions[name].values():
            for variable, kind in function.inputs:
                if not kind.element:
                    has_state = True
                elif variable not in made:  # or else an earlier stage supplies it
                    shape = self._shape(function, variable, kind.shape)
                    inputs.setdefault(
                        variable, InputSpec(variable, shape, "fp" not in kind.element)
                    )
            made.update(each for body in function.bodies.values() for each in body.outputs)
        is_only = list(self.functions) == ["main"]
        return CallSpec(None if is_only else name, tuple(sorted(inputs.values())), has_state)

    def with_devices(self, name: str, devices: Devices) -> dict[str, Body]:
        return {
            stage: body._replace(devices=_planned_devices(devices, stage, name))
            for stage, body in self.functions[name].items()
        }

    def _shape(self, function: Function, name: str, declared: tuple[int, ...]) -> tuple[int, ...]:
        if FLEXIBLE not in declared:
            return declared or (1,)
        # The compute plan is of the default shape, and another shape may run on the CPU.
        flexible = function.flexible_inputs.get(name)
        if not flexible or not flexible.default:
            raise FormatError(f"it does not say what default shape {name} has", path=self.path)
        return flexible.default


def compare_models(
    paths: Sequence[str],
    functions: Sequence[str],
    mac: Mac,
    rounds: int,
    timeout: float,
    progress: Progress,
) -> Comparison:
    """Compare two models in the named functions, or in all of them."""
    a, b = models = [_read(path) for path in paths]
    if a.source.path.samefile(b.source.path):
        raise UsageError(f"{a.path} and {b.path} are the same model; pass a model and its split")
    names = list(dict.fromkeys(functions or [*a.functions, *b.functions]))
    for name in names:
        _check_alike(a, b, name)
    with tempfile.TemporaryDirectory(prefix="tdtools-") as folder, running(timeout) as core:
        jobs = progress(zip(models, "ab", strict=True), 2, "compiling")
        compiled = [_compile(model, Path(folder, name), core) for model, name in jobs]
        results = _Pair(core, models, compiled, rounds, progress).compare(names)
        return Comparison(a.path, b.path, mac, rounds, list(results))


def _read(path: str) -> _Model:
    if hub.is_hub(path):
        raise UsageError(f"{path}: bench needs the model's files, so download it first")
    found = read([path])
    if found.unread:
        place, reason, at = found.unread[0]
        raise FormatError(f"{at}: {reason}" if at else reason, path=place)
    model = found.coreml.get(str(Path(path)))
    if not model or not model.path.is_dir():
        cause = f"bench takes the folder of one {PACKAGE} or {COMPILED} that holds a program"
        raise FormatError(cause, path=path)
    functions: dict[str, dict[str, Body]] = {}
    with interpreting(model.path):
        for stage, program in (item for file in model.files for item in file.programs.items()):
            sized = {each.op for each in model.layers[stage].layers}
            for function in program.functions:
                unsized = {u.name for u in model.layers[stage].unsized if u.function is function}
                layers = {
                    op.outputs[0].name: op.name
                    for op in function.operations()
                    if op in sized or op.name in unsized
                }
                functions.setdefault(function.name, {})[stage] = Body(function, layers, {})
    return _Model(path, model, functions)


def _check_alike(a: _Model, b: _Model, name: str) -> None:
    for model in (a, b):
        if name not in model.functions:
            known = wording.listing(list(model.functions))
            raise UsageError(f"{model.path} has no function {name}, only {known}; see --function")
    has_same_inputs = a.call_spec(name).inputs == b.call_spec(name).inputs
    if not has_same_inputs or list(a.functions[name]) != list(b.functions[name]):
        raise UsageError(
            f"{a.path} and {b.path} differ in the inputs or stages of {name};"
            " pass a model and its split"
        )


def _compile(model: _Model, stem: Path, core: Runtime) -> str:
    """Return the path of a model's compiled form. The model itself is only read."""
    path = str(_as_real_files(model.source, stem))
    if not model.source.is_package:
        return path
    compiled = str(stem.with_suffix(COMPILED))
    core.call(model.path, CoreML.compile, path, compiled)
    return compiled


def _as_real_files(model: CoreMLModel, stem: Path) -> Path:
    """Return a model's folder, or a copy of it if it has links or lacks its suffix.

    Core ML goes by the name, and a link out of a model is reported to move it to the CPU.
    """
    folder = model.path.resolve()
    copy = stem.with_suffix(PACKAGE if model.is_package else COMPILED)
    own = {each for path in own_files(model) for each in (path, *path.parents)}
    own -= {*model.path.parents}
    inside = {each for path in own for each in path.rglob("*")}
    if folder.suffix == copy.suffix and not any(map(Path.is_symlink, inside)):
        return folder
    # Core ML may read any file, but a link to a folder that is not the model's could lead anywhere.
    folder_links = {each for each in inside if each.is_symlink() and not each.is_file()} - own
    try:
        copy.mkdir()
        FolderCopy(model.path, copy, copy, {model.path: inside - folder_links}).fill(folder_links)
    except OSError as error:
        cause = f"cannot copy it to {copy.parent} for Core ML: {error.strerror or error}"
        raise FormatError(cause, path=str(model.path)) from error
    return copy


class _Pair(NamedTuple):
    """Two compiled models. A `side` is 0 for A and 1 for B."""

    core: Runtime
    models: Sequence[_Model]
    compiled: Sequence[str]
    rounds: int
    progress: Progress

    def compare(self, names: Sequence[str]) -> Iterator[FunctionComparison]:
        devices: list[Devices] = []
        for name in names:
            for side in self.progress((0, 1), 2, "loading"):
                self._call(side, CoreML.load, self.models[side].call_spec(name))
            # Load first: a bad model fails to load with a message, but its compute plan may abort.
            devices = devices or [self._call(side, CoreML.place) for side in (0, 1)]
            calls = [[self._call(s, CoreML.run) for s in (0, 1)] for _ in range(_COMPARED_CALLS)]
            times: tuple[list[float], list[float]] = [], []
            for number in self.progress(range(self.rounds), self.rounds, "timing"):
                for side in (number % 2, 1 - number % 2):
                    times[side].append(self._call(side, CoreML.time))
            for side in (0, 1):
                self._call(side, CoreML.unload)
            bodies = [self.models[side].with_devices(name, devices[side]) for side in (0, 1)]
            a, b = (Side(median(times[s]), _count_devices(bodies[s].values())) for s in (0, 1))
            speedup, interval = _speedup(*times)
            outputs, worst, difference = _compare_outputs(calls)
            stayed, moves = _stayed(a, *bodies)
            yield FunctionComparison(
                name, a, b, speedup, interval, outputs, worst, difference, stayed, moves
            )

    def _call(self, side: int, method: Any, *arguments: object) -> Any:
        return self.core.call(self.models[side].path, method, self.compiled[side], *arguments)


def _speedup(a: Sequence[float], b: Sequence[float]) -> tuple[float, tuple[float, float]]:
    """Return the median ratio of a round's two times, and the sign test's 95% interval for it."""
    ratios = sorted(x / y for x, y in zip(a, b, strict=True))
    outside = int(np.sum(bdtr(np.arange(len(ratios)), len(ratios), 0.5) <= 0.025)) - 1
    return median(ratios), (ratios[outside], ratios[-1 - outside])


def _planned_devices(devices: Devices, stage: str, function: str) -> Mapping[str, str]:
    """Return the devices of a function's operations, or none if the plan may not have covered it.

    A compute plan is for the default function alone, and does not say which that is.
    """
    own = devices.get((stage, function), {})
    planned = [key for key, found in devices.items() if key[0] == stage and found]
    return own if len(planned) == 1 or ENGINE in own.values() else {}


def _compare_devices(a: Body, b: Body) -> tuple[list[Move], bool]:
    """Return what left the engine, and whether every layer could be followed."""
    old, new = a.operations(), b.operations()
    pieces = {result: list(_pieces(result, old, new, b.layers)) for result in a.layers}
    # A model that was converted again has other names, so its layers are compared as a group.
    renamed = [result for result, found in pieces.items() if not b.layers.keys() & found]
    matched = {each for found in pieces.values() for each in found}
    unmatched = [result for result in b.layers if result not in matched]
    all_were_on_engine = all(a.device(result) == ENGINE for result in renamed)

    moves: dict[str, Move] = {}
    is_complete = UNKNOWN_DEVICE not in map(a.device, a.layers)
    for result in (each for each in a.layers if a.device(each) == ENGINE):
        is_renamed = result in renamed
        is_complete &= bool(unmatched) or not is_renamed
        for piece in unmatched if is_renamed else pieces[result]:
            device = b.device(piece)
            if device == UNKNOWN_DEVICE:
                is_complete &= piece not in b.layers  # constants have no device
            elif device != ENGINE and is_renamed and not all_were_on_engine:
                is_complete = False
            elif device != ENGINE:
                name = new[piece].name
                layer = name if is_renamed else a.layers[result]
                moves.setdefault(piece, Move(layer, name, device))
    return list(moves.values()), is_complete


def _pieces(
    result: str,
    old: Mapping[str, Operation],
    new: Mapping[str, Operation],
    layers: Mapping[str, str],
) -> Iterator[str]:
    """Yield the results that take a layer's place: its own, and the new ones that lead to it."""
    pending, seen = [result], set()
    while pending:
        if (name := pending.pop()) in new and name not in seen:
            seen.add(name)
            yield new[name].outputs[0].name
            if name != result or name not in layers:
                pending += [each for each in reversed(new[name].names_read()) if each not in old]


def _count_devices(bodies: Iterable[Body]) -> dict[str, int]:
    """Return the number of layers on each device."""
    return dict(Counter(sorted(body.device(result) for body in bodies for result in body.layers)))


def _stayed(
    side: Side, a: Mapping[str, Body], b: Mapping[str, Body]
) -> tuple[bool | None, list[Move]]:
    """Return whether A's layers stayed on the engine, or None if unknown, and those that left."""
    found = [_compare_devices(a[stage], b[stage]) for stage in a]
    if moves := [move for each, _ in found for move in each]:
        return False, moves
    is_known = ENGINE in side.layers and all(is_complete for _, is_complete in found)
    return (True if is_known else None), []


def _compare_outputs(
    calls: Sequence[Sequence[Mapping[str, Any]]],
) -> tuple[Outputs, str | None, float | None]:
    """Return the verdict on the outputs, the one that differs most, and by how much."""
    pairs = [
        (name, *_comparable(a.get(name), b.get(name)))
        for a, b in calls
        for name in sorted({*a, *b})
        # A label may flip between near-equal probabilities, so those are compared in its place.
        if not (_is_top_label(a.get(name), a) and _is_top_label(b.get(name), b))
    ]
    differences = [(_difference(x, y), name) for name, x, y in pairs]
    worst, name = max(differences, key=lambda each: each[0], default=(0, ""))
    if worst > _TOLERANCE:
        return "different", name, worst if worst < np.inf else None
    if not any(_is_informative(x) for _, x, _ in pairs):
        return "unknown", None, None
    return ("close", name, worst) if worst else ("identical", None, 0)


def _is_top_label(output: object, outputs: Mapping[str, Any]) -> bool:
    """Return whether an output is the likeliest class of a classifier's probabilities."""
    return isinstance(output, str | int) and any(
        output in each and not each[output] < max(each.values())
        for each in outputs.values()
        if isinstance(each, dict)
    )


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """Return two outputs as arrays. Probabilities of the same classes are put in one order."""
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        a, b = [*a.values()], [b[label] for label in a]
    return np.asarray(a), np.asarray(b)


def _is_informative(output: Any) -> bool:
    """Return whether an output has more than zeros and overflows, which any model may give."""
    return output.dtype.kind != "f" or bool(np.any(np.isfinite(output) & (output != 0)))


def _difference(a: Any, b: Any) -> float:
    """Return the largest difference as a fraction of the largest value, infinite if undefined."""
    if a.shape != b.shape or a.dtype.kind != "f" or b.dtype.kind != "f":
        return 0 if np.array_equal(a, b) else np.inf
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    a, b = a[finite].astype(float), b[finite].astype(float)
    largest = max(abs(a).max(initial=0), abs(b).max(initial=0))
    return float(abs(a - b).max() / largest) if largest else 0
