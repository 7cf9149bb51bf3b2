"""`tdtools diff --sweep` as text: a row a value, however many files there are."""

from collections.abc import Iterator, Sequence

from tdtools import wording
from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.groups import Groups
from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.fits import FEWEST_POINTS
from tdtools.comparing.sweeps.forecasts import Forecast
from tdtools.comparing.sweeps.variables import Variable
from tdtools.render import sweep_notch
from tdtools.render.diff import place_text
from tdtools.render.diff_words import (
    entries_title,
    omissions,
    operations_text,
    outcome_text,
)
from tdtools.render.sweep_rows import rows_of, span_text, stretches_text
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table, titled_table

_MOST_VALUES = 6
_MOST_FORECASTS = 5
_MOST_CROSSINGS = 8
_UNDER_NAME = " " * len("  TD+0x000-0x000    ")


def sweep_text(sweep: Sweep, *, everything: bool = False, filtered: bool = False) -> Iterator[Line]:
    groups = sweep.groups(everything)
    yield from paragraph(variable_text(sweep.variable))
    yield ""
    for entries in groups.listed:
        yield from _task_group(sweep, entries)
        yield ""
    shown = sweep.forecasts if everything else sweep.forecasts[:_MOST_FORECASTS]
    for forecast in shown:
        yield from _forecast(sweep, forecast, everything)
        yield ""
    if rest := len(sweep.forecasts) - len(shown):
        yield f"Not shown: {wording.count(rest, 'more prediction')}; --all lists them."
    for note in _notes(sweep, groups, filtered):
        yield from paragraph(note)


def variable_text(variable: Variable) -> str:
    ds = list(dict.fromkeys(variable.values))
    listed = ", ".join(map(str, ds))
    values = listed if len(ds) <= _MOST_VALUES else f"{span_text(ds)} ({len(ds):,} points)"
    text = f"{variable.name} = {values} in {len(variable.values):,} files"
    if variable.field:
        tasks = sorted(set(variable.tasks))
        source = f"task {tasks[0]}"
        if len(tasks) > 1:
            source = (
                f"each file's heaviest task, which is not the same in all ({wording.ranges(tasks)};"
                " --task chooses one)"
            )
        text += f", read from {variable.field} of {source}"
    short = f" A formula takes {FEWEST_POINTS} distinct points." if len(ds) < FEWEST_POINTS else ""
    return f"{text}.{short}"


def absence_text(variable: Variable, entry: TaskDiff) -> str:
    """Where the task is missing, if anywhere."""
    return stretches_text(variable, [None if task else "no such task" for task in entry.tasks])


def _task_group(sweep: Sweep, entries: Sequence[TaskDiff]) -> Iterator[Line]:
    entry = entries[0]
    title = Styled(f"{entries_title(sweep.diff, entries)}  {operations_text(entry)}", "heading")
    rows: list[Sequence[Span]] = []
    for run, fit, formula, support, departures in rows_of(sweep, entry):
        start: list[Span] = [Styled(place_text(run, entry), "dim"), run.name]
        rows.append([*start, formula, support] if fit else [*start, Styled(formula, "note"), ""])
        rows += [["", f"  {line.lstrip()}"] for line in paragraph(departures, indent=_UNDER_NAME)]
    if rows:
        yield from titled_table(title, [headings("", "", "formula", "exact at"), *rows])
    else:
        yield title
    yield from paragraph(absence_text(sweep.variable, entry), indent="  ")


def _forecast(sweep: Sweep, forecast: Forecast, everything: bool) -> Iterator[Line]:
    yield Styled(f"1 MiB notch, {entries_title(sweep.diff, forecast.entries)}", "heading")
    yield from paragraph(sweep_notch.files_text(sweep.variable, forecast), indent="  ")
    for summary, rows in sweep_notch.predictions(sweep.variable, forecast):
        yield from paragraph(summary, indent="  ")
        shown = rows if everything else rows[:_MOST_CROSSINGS]
        if shown:
            yield from table([headings(*sweep_notch.COLUMNS), *shown], indent="    ")
        if rest := len(rows) - len(shown):
            yield f"    and {rest:,} more; --all lists them"


def _notes(sweep: Sweep, groups: Groups, filtered: bool) -> Iterator[str]:
    yield from omissions(sweep.diff, groups)
    if sweep.diff.tasks and not sweep.forecasts:
        yield sweep_notch.no_forecast_text(filtered)
    if sweep.diff.tasks:
        yield sweep_notch.CAVEAT
    yield f"{outcome_text(sweep.diff, groups, filtered)} Weights are not compared."
    if facts := len(sweep.diff.container):
        what = wording.count(facts, "difference")
        yield f"Not shown: {what} between the containers; a diff without --sweep lists them."
