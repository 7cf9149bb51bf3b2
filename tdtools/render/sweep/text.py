"""Shows a sweep as text, with one row per value however many files there are."""

from collections.abc import Iterator, Sequence

from tdtools import wording
from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.forecasts import Forecast
from tdtools.render.diff import words as diff_words
from tdtools.render.diff.text import weight_lines
from tdtools.render.sweep import words
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table, titled_table

_MOST_FORECASTS = 5
_MOST_CROSSINGS = 8
_UNDER_NAME = " " * len("  TD+0x000-0x000    ")


def sweep_text(sweep: Sweep) -> Iterator[Line]:
    yield from paragraph(words.variable_text(sweep.variable))
    yield ""
    for entries in sweep.diff.summary.task_groups:
        yield from _task_group(sweep, entries)
        yield ""
    yield from weight_lines(sweep.diff)
    shown = sweep.forecasts if sweep.diff.options.everything else sweep.forecasts[:_MOST_FORECASTS]
    for forecast in shown:
        yield from _forecast(sweep, forecast)
        yield ""
    if rest := len(sweep.forecasts) - len(shown):
        yield f"Not shown: {wording.count(rest, 'more prediction')}; --all lists them."
    for note in _notes(sweep):
        yield from paragraph(note)


def _task_group(sweep: Sweep, entries: Sequence[TaskDiff]) -> Iterator[Line]:
    entry, tasks = entries[0], diff_words.entries_title(sweep.diff, entries)
    title = Styled(f"{tasks}  {diff_words.operations_text(entry)}", "heading")
    rows: list[Sequence[Span]] = []
    for run, fit, formula, support, departures in words.rows_of(sweep, entry):
        start: list[Span] = [Styled(diff_words.run_offsets_text(run, entry), "dim"), run.name]
        rows.append([*start, formula, support] if fit else [*start, Styled(formula, "note"), ""])
        rows += [["", f"  {line.lstrip()}"] for line in paragraph(departures, indent=_UNDER_NAME)]
    if rows:
        yield from titled_table(title, [headings("", "", "formula", "exact at"), *rows])
    else:
        yield title
    yield from paragraph(words.absence_text(sweep.variable, entry), indent="  ")


def _forecast(sweep: Sweep, forecast: Forecast) -> Iterator[Line]:
    tasks = diff_words.entries_title(sweep.diff, forecast.entries)
    yield Styled(f"{forecast.profile.notch_name}, {tasks}", "heading")
    yield from paragraph(words.files_text(sweep, forecast), indent="  ")
    for summary, rows in words.predictions(sweep, forecast):
        yield from paragraph(summary, indent="  ")
        shown = rows if sweep.diff.options.everything else rows[:_MOST_CROSSINGS]
        if shown:
            yield from table([headings(*words.NOTCH_COLUMNS), *shown], indent="    ")
        if rest := len(rows) - len(shown):
            yield f"    and {rest:,} more; --all lists them"


def _notes(sweep: Sweep) -> Iterator[str]:
    yield from diff_words.omissions(sweep.diff)
    if sweep.diff.tasks and not sweep.forecasts:
        yield words.no_forecast_text(sweep)
    if sweep.diff.tasks:
        yield words.CAVEAT
    yield diff_words.chip_text(sweep.diff)
    yield f"{diff_words.outcome_text(sweep.diff)} {diff_words.weights_hint(sweep.diff)}"
    if facts := len(sweep.diff.container):
        what = wording.count(facts, "difference")
        yield f"Not shown: {what} between the containers; a diff without --sweep lists them."
