"""Splits the tasks of a compiled program, and reports them as a model's layers are reported."""

import os
from itertools import accumulate
from pathlib import Path
from typing import Any

from tdtools import notch
from tdtools.errors import BuildError, UsageError
from tdtools.models.advice import Advice, Options
from tdtools.models.split import Split, SplitLayer
from tdtools.programs.load import opened
from tdtools.programs.program import Program, Task, check_map_fits
from tdtools.programs.split.pieces import lane_size
from tdtools.programs.split.rewrite import Rewrite
from tdtools.programs.writing.output import ContainerName, Output


def split_program(
    program: Program,
    output: Output,
    container: ContainerName | None,
    options: Options,
    dry_run: bool,
) -> Split:
    """Cut each task that is estimated to lose time to the notch. With `only`, a note suffices."""
    if options.axis != "out" or options.rows:
        raise UsageError(
            "a compiled program is cut along its outputs, and takes no `axis` or `rows`"
        )
    with opened(program) as (_, file):
        if misfit := check_map_fits(program.tasks):
            raise UsageError(f"{program.path}: {misfit}")
        names = {
            task: [f"task{task.index}", f"task {task.index}", *task.layers]
            for task in program.tasks
        }
        notes = options.check_globs({name for each in names.values() for name in each})
        estimates = {
            task: estimate
            for task in program.tasks
            if (estimate := notch.estimate(task.lanes, options.profile))
            and options.chooses(names[task])
        }
        grades = ("error", "warning", "note") if options.only else ("error", "warning")
        slow = [task for task, each in estimates.items() if each.severity in grades]
        rewrite = Rewrite(program, slow, options.profile, options.copy_shared)
        advice = {task: _advice(task, each, rewrite) for task, each in estimates.items()}
        starts = list(accumulate(map(rewrite.count, program.tasks), initial=0))
        layers = [
            SplitLayer(
                **vars(advice[task]),
                name=names[task][0],
                label=" ".join([f"task {task.index}", *(f"({name})" for name in task.layers[:1])]),
                path=program.path,
                function=task.procedure,
                piece_names=tuple(
                    f"task{starts[task.index] + n}" for n, _ in enumerate(advice[task].pieces or ())
                ),
                is_copied=rewrite.cuts.get(task) in rewrite.copied,
            )
            for task in slow
        ]
        result: dict[str, Any] = {
            "added_bytes": rewrite.added_bytes,
            "function_count": len(program.procedures),
        }
        if not dry_run:
            try:
                written = rewrite.write(file, output, container)
            except BuildError as error:
                raise BuildError(f"{program.path}: {error}") from None
            with opened(written.program) as (_, new):
                result |= {"input_bytes": file.size(), "output_bytes": new.size(), "written": True}
            result["program"] = written.program
            notes += (
                f"{each[0].upper()}{each[1:]}." for each in (*program.warnings, *written.warnings)
            )
    path = Path(output) if isinstance(output, str | os.PathLike) else None
    return Split.of(
        program.path,
        options,
        layers,
        list(advice.values()),
        output=path,
        notes=tuple(notes),
        **result,
    )


def _advice(task: Task, estimate: notch.Estimate, rewrite: Rewrite) -> Advice:
    kernel, worst, cut, reason = (
        task.op.kernel,
        estimate.worst,
        rewrite.cuts.get(task),
        rewrite.reasons.get(task),
    )
    pieces = tuple(each.outputs for each in cut.pieces) if cut else None
    lanes = (lane_size(cut.kernel, size, 0) for size in pieces or () if cut)
    return Advice(
        in_channels=task.input_shape.channels or 0,
        out_channels=task.output_shape.channels or 0,
        bits=kernel.bits if kernel else 16,
        kernel_area=kernel.height * kernel.width if kernel else 1,
        rows=(task.output_shape.height or 0) * (task.output_shape.width or 0) or None,
        lane_bytes=worst.lane_bytes,
        laps=worst.laps,
        distance_lines=worst.distance_lines,
        severity=estimate.severity,
        lost_us=estimate.lost_us,
        time_us=estimate.time_us,
        split_us=sum(notch.standing(lane, worst.profile).time_us for lane in lanes)
        or estimate.time_us,
        verdict="split" if cut else "unsplittable" if reason else "clear",
        axis="out",
        pieces=pieces,
        reason=reason,
        notes=(),
        is_certain=True,
        is_fp32=False,
    )
