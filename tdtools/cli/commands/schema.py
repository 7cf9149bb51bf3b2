from typing import Annotated, Literal

import typer

from tdtools.cli import common
from tdtools.cli.programs import SchemaOption
from tdtools.programs.descriptors.generations import schema
from tdtools.programs.registers.catalog import catalog
from tdtools.programs.registers.report import c_header, schema_json, schema_text


def run(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A generation, such as h15.")],
    overlays: SchemaOption = None,
    output: Annotated[
        Literal["text", "json", "c"],
        typer.Option("--format", help="How to print the map; c is a C header."),
    ] = "text",
) -> None:
    """Print a generation's whole register map."""
    register_map = schema(target, overlays or ())
    if output == "c":
        common.show(c_header(register_map))
    else:
        common.show(schema_json(register_map) if output == "json" else schema_text(register_map))
    for file, amended in catalog(overlays or ()).amendments():
        if amended != register_map.target:
            common.warn(f"{file.path} is for {amended}, so it does not apply")
