"""Splits the layers of a Core ML model, or of a folder of them, into a new copy."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tdtools import filetypes, notch
from tdtools.errors import FormatError, UsageError
from tdtools.files import is_within
from tdtools.models import hub
from tdtools.models.advice import (
    Advice,
    BeforeAfter,
    LayerGroup,
    Options,
    streaming_us,
)
from tdtools.models.copy import FolderCopy, check_links
from tdtools.models.coreml.load import COMPILED, PACKAGE, form_of, interpreting
from tdtools.models.coreml.rewrite import rewrite
from tdtools.models.coreml.save import check_files, own_files, save, stored_bytes
from tdtools.models.read import path_of, read, spec_of
from tdtools.models.survey import AdvisedOperation, Survey, Unchecked, label, rows_of
from tdtools.notch.splits import Axis
from tdtools.saving import files_in, write_folder
from tdtools.severity import reaches

if TYPE_CHECKING:
    from tdtools.programs.program import Program


@dataclass(frozen=True)
class SplitLayer(Advice):
    """An operation that was cut, or that needs it and could not be.

    `name` is the operation's own, and `label` is what a plan calls it. `is_copied` says that its
    weight is now stored twice.
    """

    name: str
    label: str
    path: str
    weight: str | None = None
    stage: str | None = None
    function: str | None = None
    piece_names: tuple[str, ...] = ()
    is_copied: bool = False


@dataclass(frozen=True)
class Split:
    """What `split` did, or in a dry run would do.

    `layer_count` and `function_count` cover all that was examined. `added_bytes` is the growth of
    the weights, and `output_bytes` is None after a dry run. `written` is also false if the output
    was there already. `fails` says that something was not checked, or that a layer at least as
    severe as `fail_on` was left. `program` is a new compiled program, and `model` a new module.
    """

    path: str
    profile: notch.Profile
    layers: tuple[SplitLayer, ...]
    layer_count: int
    streaming_us: BeforeAfter
    fails: bool
    output: Path | None = None
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    function_count: int = 1
    model_count: int = 1
    added_bytes: int = 0
    input_bytes: int | None = None
    output_bytes: int | None = None
    written: bool = False
    program: "Program | None" = None
    model: Any = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        path: str,
        options: Options,
        layers: Sequence[SplitLayer],
        examined: Sequence[Advice],
        **others: Any,
    ) -> "Split":
        """Return the result for some layers, with the totals of all that were `examined`."""
        left = {each.severity for each in examined if not each.pieces}
        left |= {"warning" for each in layers if each.reason}
        totals: dict[str, Any] = {
            "layer_count": len(examined),
            "streaming_us": streaming_us(examined),
            "fails": reaches(left, options.fail_on) or bool(others.get("unchecked")),
        }
        return cls(path, options.profile, tuple(layers), **totals | others)

    @property
    def data(self) -> bytes | None:
        """The bytes of `program`."""
        return self.program.data if self.program else None


class IncompleteSplitError(FormatError):
    """Something could not be read, so nothing was written. `split` says what would have been."""

    split: Split


def split_coreml(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    options: Options,
    dry_run: bool,
    progress: Callable[[Iterable[Any], int], Iterable[Any]] | None,
) -> Split:
    """Copy a Core ML model or a folder of them to `output`, with layers cut to miss the notch.

    A dry run without `output` needs no weights.
    """
    axis = options.axis
    is_in_memory, model = spec_of(path) is not None, path
    path, target = path_of(path), None if output is None else Path(output)
    source = _source(path, is_needed_whole=target is not None)
    found = read([model if is_in_memory else source], options.profile, options.ignore)
    survey = Survey(found, options)
    if not found.coreml:
        _refuse(path, survey.unread if form_of(source) or not source.is_file() else ())
    if target:
        _check_output(source, [model.path for model in found.coreml.values()], target)

    layers: list[SplitLayer] = []
    rewritten: set[Path] = set()
    added_bytes = 0
    for name, operations in survey.operations.items():
        files = {each.file.path: each.file for each in operations if each.advice.pieces}
        with interpreting(Path(name)):
            added_bytes -= sum(map(stored_bytes, files.values()))
            layers += _rewrite(operations, path if name == str(source) else name, axis)
            added_bytes += sum(map(stored_bytes, files.values()))
        rewritten |= files.keys()
    unconverted = [group for group in survey.groups if group.path in found.unconverted]
    layers += (
        _not_converted(group) for group in unconverted if group.severity in ("warning", "error")
    )
    operations = [each for per_model in survey.operations.values() for each in per_model]
    notes = list(survey.notes)
    if axis == "in" and any(each.advice.pieces and each.layer.quantize for each in operations):
        notes.append(
            "The pieces' results are added before they are quantised, since a partial sum may not"
            " fit the whole's scale. `axis='out'` quantises the result of each piece."
        )
    models = found.coreml.values()
    own = {each.path: own_files(each) for each in models}
    if not survey.unread:
        try:
            for coreml in models:
                check_links(source if source.is_dir() else source.parent, own[coreml.path])
                check_files(coreml, rewritten)
        except FormatError as error:
            if target:
                raise
            notes.append(f"To be written, the models must be whole. {error}.")
    result = Split.of(
        path,
        options,
        layers,
        [*(each.advice for each in operations), *(replace(e, pieces=None) for e in unconverted)],
        output=target,
        unchecked=tuple(survey.unchecked),
        layer_count=len(operations) + sum(bool(each.function) for each in survey.unchecked),
        function_count=len({each.layer.function for each in operations}),
        model_count=len(found.coreml),
        streaming_us=streaming_us(survey.groups),
        notes=tuple(notes),
        added_bytes=added_bytes,
    )
    if survey.unread:
        incomplete = IncompleteSplitError(
            result.unchecked[0].message, path=result.unchecked[0].path
        )
        incomplete.split = result
        raise incomplete
    if dry_run or not target:
        return result

    programs = [file for each in models for file in each.files]
    if is_in_memory:  # its specification may differ from the one on disk
        rewritten |= {file.path for file in programs}
    wrap = progress or (lambda items, _: items)

    def fill(draft: Path) -> None:
        copy = FolderCopy(source, draft, target, own)
        save(programs, rewritten, copy, lambda items, total, _: wrap(items, total))

    inputs = {*files_in(source), *filter(Path.is_file, chain(*own.values()))}
    input_bytes = sum(file.stat().st_size for file in inputs)
    written = write_folder(target, fill)
    output_bytes = sum(file.stat().st_size for file in files_in(target))
    return replace(result, input_bytes=input_bytes, output_bytes=output_bytes, written=written)


def _source(path: str, is_needed_whole: bool) -> Path:
    """Return the folder to copy, which for a model.mil is the compiled model around it."""
    if hub.is_hub(path):
        raise UsageError(f"{path}: split needs the model's files, so download it first")
    source = Path(path)
    if source.suffix.lower() != ".mil" or not source.is_file() or not is_needed_whole:
        return source
    folder = source.absolute().parent
    if source.name != "model.mil" or folder.suffix.lower() != COMPILED:
        raise UsageError(f"{path}: pass the whole {COMPILED}, since its weights are cut too")
    return folder


def _refuse(path: str, unread: Sequence[Unchecked]) -> NoReturn:
    """Raise the error for a path that holds no Core ML model that could be read."""
    for each in unread:
        raise FormatError(each.message, path=each.path)
    cause = (
        f"not an {PACKAGE}, an {COMPILED} or a folder of them; convert the model to Core ML first"
    )
    raise FormatError(filetypes.not_a_model(path) or cause, path=path)


def _not_converted(group: LayerGroup) -> SplitLayer:
    """Return a slow layer of a checkpoint or a config, which cannot be cut there."""
    reason = "it is in no Core ML model; convert it first, or leave it out with `ignore`"
    refused = replace(group, verdict="unsplittable", pieces=None, reason=reason)
    return SplitLayer(
        **{each.name: getattr(refused, each.name) for each in fields(Advice)},
        name=group.name,
        label=group.name,
        weight=group.weight,
        path=group.path or "",
    )


def _check_output(source: Path, models: Sequence[Path], output: Path) -> None:
    for each in (source, *models):  # a folder's models may be links to somewhere else
        if is_within(output, each):
            raise UsageError(f"{output}: the output cannot be the input, or inside it")
        if is_within(each, output):
            raise UsageError(f"{output}: the output cannot be a folder that holds the input")
    form, suffix = form_of(source), output.suffix.lower()
    # A model that has no suffix may go without one again.
    needs_suffix = suffix in (PACKAGE, COMPILED) or source.suffix.lower() in (form, ".mil")
    if needs_suffix and suffix != form:
        rule = f"must end in {form}" if form else f"cannot end in {suffix}, as it holds models"
        raise UsageError(f"{output}: the output's name {rule}")


def _rewrite(operations: Sequence[AdvisedOperation], path: str, axis: Axis) -> Iterator[SplitLayer]:
    cuts = {each.layer: pieces for each in operations if (pieces := each.advice.pieces)}
    piece_names = rewrite(cuts, axis)
    for _, stage, layer, advice, is_copied in operations:
        if advice.verdict != "clear":
            yield SplitLayer(
                **vars(replace(advice, rows=rows_of(layer, advice.rows))),
                name=layer.name,
                label=label(layer.name, layer.weight_name),
                weight=layer.weight_name,
                path=path,
                stage=stage or None,
                function=layer.function.name,
                piece_names=tuple(piece_names.get(layer, ())),
                is_copied=is_copied,
            )
