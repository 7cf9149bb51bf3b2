from enum import StrEnum
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import SchemaOption
from tdtools.programs.descriptors.generations import schema
from tdtools.programs.registers.catalog import catalog
from tdtools.programs.registers.report import c_header, schema_json, schema_text


class SchemaFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    C = "c"


_VIEWS = {SchemaFormat.TEXT: schema_text, SchemaFormat.JSON: schema_json, SchemaFormat.C: c_header}


def run(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A generation, such as h15.")],
    overlays: SchemaOption = None,
    output: Annotated[
        SchemaFormat, typer.Option("--format", help="How to print the map; c is a C header.")
    ] = SchemaFormat.TEXT,
) -> None:
    """Print a generation's whole register map."""
    register_map = schema(target, overlays or ())
    common.show(_VIEWS[output](register_map))
    for file, amended in catalog(overlays or ()).amendments():
        if amended != register_map.target:
            common.warn(f"{file.path} is for {amended}, so it does not apply")
