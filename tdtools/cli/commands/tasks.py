from typing import Annotated, Literal

import typer

from tdtools import notch
from tdtools.cli import common
from tdtools.cli.common import ChipOption
from tdtools.cli.programs import (
    FileArgument,
    RawOption,
    SchemaOption,
    TargetOption,
    TaskOption,
    finish,
    open_program,
)
from tdtools.programs.selection import tasks_in
from tdtools.programs.show.listing import Listing
from tdtools.programs.show.tasks import tasks_dot, tasks_json, tasks_text


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    flow: Annotated[
        bool, typer.Option("--flow", help="Show what each task reads and writes, and who wrote it.")
    ] = False,
    chip: ChipOption = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: Annotated[
        Literal["text", "json", "dot", "html"],
        typer.Option(
            "--format",
            help="How to print the result; dot is a graph for Graphviz, html a page to explore.",
        ),
    ] = "text",
) -> None:
    """List the tasks: operation, shapes, weights, the notch and the flow of data."""
    profile = notch.profile_for(chip) if chip else None
    program = open_program(path, raw, target, overlays)
    listing = Listing(program, tasks_in(program, ranges or ()), profile)
    if output == "html":
        common.show(_page(listing))
    elif output == "dot":
        common.show(tasks_dot(listing))
    elif output == "json":
        common.show(tasks_json(listing, flow=flow))
    else:
        common.show(tasks_text(listing, flow=flow))
    finish(program)


def _page(listing: Listing) -> str:
    """Return the page, with what `lint --strict` finds. Only this view needs the rules."""
    from tdtools.programs.lint.engine import default_rules, run_rules
    from tdtools.programs.lint.rules import builtin_rules, partly_checked
    from tdtools.programs.show.html import Remark, check_size, tasks_html

    check_size(listing)
    rules = default_rules(builtin_rules(listing.profile), is_strict=True)
    findings, failures, incomplete = run_rules(listing.program, rules)
    if failures:
        raise failures[0]
    remarks = [Remark(each.task, each.severity, each.rule, each.message) for each in findings]
    for reason, indices in partly_checked(listing.program).items():
        remarks += (Remark(index, None, "not fully checked", reason) for index in indices)
    return tasks_html(listing, remarks, is_complete=not incomplete)
