from typing import Annotated, Literal

import typer

from tdtools.cli import common
from tdtools.cli.programs import FieldOption, PathsArgument, RawOption, SchemaOption, TargetOption
from tdtools.programs.query.collect import Query, querying
from tdtools.programs.query.conditions import Condition
from tdtools.programs.query.report import query_csv, query_json, query_text


def run(
    paths: PathsArgument,
    fields: FieldOption = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option(
            "--where", metavar="CONDITION", help="Only tasks with, say, 'in_channels>=2048'."
        ),
    ] = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: Annotated[Literal["text", "csv", "json"], common.FORMAT] = "text",
) -> None:
    """Tabulate the tasks of many files, a row for each.

    With no --field, the columns are the values that differ among the tasks.
    """
    parsed = [Condition.parse(each) for each in conditions or ()]
    query = Query(common.split_commas(fields), parsed, raw, target, overlays or ())
    with querying(paths, query, common.with_progress) as result:
        common.show(
            query_json(result)
            if output == "json"
            else (query_csv if output == "csv" else query_text)(result)
        )
    common.conclude(result.warnings, [": ".join(error) for error in result.errors], found=False)
