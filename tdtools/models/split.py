"""Splits the layers of a Core ML model, or of a folder of them, into a new copy."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tdtools import filetypes, notch
from tdtools.errors import FormatError, UsageError
from tdtools.files import Progress, is_within, size_of, unreadable, write_folder
from tdtools.models import hub
from tdtools.models.advice import (
    Advice,
    BeforeAfter,
    Chip,
    Globs,
    make_options,
    notes_on,
    streaming_us,
)
from tdtools.models.coreml.load import (
    COMPILED,
    PACKAGE,
    ProgramFile,
    find_models,
    form_of,
    interpreting,
    open_model,
    second_forms,
)
from tdtools.models.coreml.rewrite import rewrite
from tdtools.models.coreml.save import check_weights, save, stored_bytes
from tdtools.models.survey import (
    Survey,
    Unchecked,
    duplicate_packages,
    label,
    require_program,
    rows_of,
    selection_notes,
    survey_coreml,
)
from tdtools.notch.splits import Axis
from tdtools.severity import FailLevel, reaches


@dataclass(frozen=True)
class SplitLayer(Advice):
    """An operation that was cut, or that needs it and could not be.

    `name` is the operation's own, and `label` is what a plan calls it. It `is_copied` if its
    weight is now stored twice.
    """

    name: str
    label: str
    weight: str | None
    path: str
    stage: str | None
    function: str
    piece_names: tuple[str, ...]
    is_copied: bool


@dataclass(frozen=True)
class Split:
    """What `split` did, or in a dry run would do.

    `layer_count` and `function_count` cover all that was examined. `added_bytes` is the growth of
    the weights, and `output_bytes` is None after a dry run. `written` is also false if the output
    was there already. It `fails` if something at least as severe as `fail_on` was left.
    """

    path: str
    output: Path | None
    profile: notch.Profile
    layers: tuple[SplitLayer, ...]
    unchecked: tuple[Unchecked, ...]
    layer_count: int
    function_count: int
    model_count: int
    streaming_us: BeforeAfter
    notes: tuple[str, ...]
    fails: bool
    added_bytes: int
    input_bytes: int | None = None
    output_bytes: int | None = None
    written: bool = False


def split(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    axis: Axis = "out",
    dry_run: bool = False,
    copy_shared: bool = False,
    rows: int | None = None,
    chip: Chip = None,
    only: Globs = None,
    ignore: Globs = None,
    fail_on: FailLevel = "warning",
    progress: Callable[[Iterable[Any], int], Iterable[Any]] | None = None,
) -> Split:
    """Copy a Core ML model or a folder of them to `output`, with layers cut to miss the notch.

    A dry run needs no weights and no `output`. `progress(items, total)` may wrap the blobs of each
    file of weights as they are written.
    """
    options = make_options(chip, axis, rows, only, ignore, fail_on)._replace(
        copy_shared=copy_shared
    )
    if output is None and not dry_run:
        raise UsageError("pass `output`, or `dry_run`")
    path, target = os.fspath(path), None if output is None else Path(output)
    source = _source(path, is_needed_whole=not dry_run)
    paths = [source] if form_of(source) else _models_in(path)
    if target:
        _check_output(source, paths, target)
    if paths == [source]:
        surveys = {source: survey_coreml(require_program(open_model(source)), path, options)}
    else:
        # A bare or zipped model is reported only if it is not there compiled as well.
        compiled_too = second_forms(paths)
        paths = [each for each in paths if form_of(each) or each not in compiled_too]
        surveys = {each: survey_coreml(open_model(each), str(each), options) for each in paths}
    twins = second_forms(paths) | duplicate_packages(surveys)
    distinct = [survey for each, survey in surveys.items() if each not in twins]
    groups = [group for survey in distinct for group in survey.groups]
    notes = [*(note for survey in distinct for note in survey.notes), *notes_on(groups)]
    notes += selection_notes(list(surveys.values()), options)
    notes += ["Both forms of a model are split, but the estimates count it once."] if twins else []

    layers: list[SplitLayer] = []
    rewritten: list[ProgramFile] = []
    added_bytes = 0
    for each, survey in surveys.items():
        files = _files_to_rewrite(survey)
        with interpreting(each):
            added_bytes -= sum(map(stored_bytes, files))
            layers += _rewrite(survey, path if each == source else str(each), axis)
            added_bytes += sum(map(stored_bytes, files))
        rewritten += files

    operations = [each for survey in surveys.values() for each in survey.operations]
    unchecked = tuple(each for survey in surveys.values() for each in survey.unchecked)
    if axis == "in" and any(each.advice.pieces and each.layer.quantize for each in operations):
        notes.append(
            "The pieces' results are added before they are quantised, since a partial sum may not"
            " fit the whole's scale. `axis='out'` quantises the result of each piece."
        )
    left = {each.advice.severity for each in operations if not each.advice.pieces}
    if unchecked or any(layer.reason for layer in layers):
        left.add("warning")
    result = Split(
        path=path,
        output=target,
        profile=options.profile,
        layers=tuple(layers),
        unchecked=unchecked,
        layer_count=len(operations) + sum(bool(each.function) for each in unchecked),
        function_count=len({each.layer.function for each in operations}),
        model_count=len(surveys),
        streaming_us=streaming_us(groups),
        notes=tuple(notes),
        fails=reaches(left, options.fail_on),
        added_bytes=added_bytes,
    )
    if dry_run or not target:
        return result
    wrap = progress or (lambda items, _: items)
    return _write(result, source, target, rewritten, lambda items, total, _: wrap(items, total))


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


def _models_in(path: str) -> list[Path]:
    if not os.path.lexists(path):
        raise FormatError("cannot read it: No such file or directory", path=path)
    if models := find_models(Path(path)):
        return models
    cause = (
        f"not an {PACKAGE}, an {COMPILED} or a folder of them; convert the model to Core ML first"
    )
    raise FormatError(filetypes.not_a_model(path) or cause, path=path)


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


def _files_to_rewrite(survey: Survey) -> list[ProgramFile]:
    files = {each.file.path: each.file for each in survey.operations if each.advice.pieces}
    return list(files.values())


def _rewrite(survey: Survey, path: str, axis: Axis) -> Iterator[SplitLayer]:
    cuts = {each.layer: pieces for each in survey.operations if (pieces := each.advice.pieces)}
    piece_names = rewrite(cuts, axis)
    for _, stage, layer, advice, is_copied in survey.operations:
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


def _write(
    result: Split,
    source: Path,
    target: Path,
    rewritten: Sequence[ProgramFile],
    progress: Progress,
) -> Split:
    for file in rewritten:
        check_weights(file)
    try:
        input_bytes = size_of(source)
    except OSError as error:
        raise unreadable(error.filename, error) from error
    written = write_folder(target, lambda draft: save(source, rewritten, draft, progress))
    return replace(result, input_bytes=input_bytes, output_bytes=size_of(target), written=written)
