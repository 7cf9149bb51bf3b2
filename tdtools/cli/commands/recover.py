from typing import Annotated, Literal

import typer

from tdtools.cli import common
from tdtools.cli.programs import SchemaOption
from tdtools.errors import UsageError


def run(
    path: Annotated[
        str,
        typer.Argument(
            metavar="LIBRARY", help="ANECompiler from your own Mac: an arm64 or arm64e Mach-O."
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="TARGET", help="Only this target, such as h16."),
    ] = None,
    td_version: Annotated[
        int | None,
        typer.Option("--td-version", metavar="N", min=0, help="Only the version N of ZinAneTd<N>."),
    ] = None,
    overlays: SchemaOption = None,
    output: Annotated[
        Literal["text", "json", "toml"],
        typer.Option("--format", help="toml prints the new fields as a file for --schema."),
    ] = "text",
) -> None:
    """Experimental: read register fields from Apple's compiler.

    Follows the bits through the library's accessors, and compares each field with the schema.
    It has not been run on Apple's library, only on libraries built to test it.

    Exit status 0: every accessor agrees. 1: some do not, or are unresolved. 2: trouble.
    """
    # LIEF and Capstone are slow to load, and --help imports every command.
    from tdtools.programs.recover.overlay import overlay_of
    from tdtools.programs.recover.recovery import recover
    from tdtools.programs.recover.report import overlay_toml, recover_json, recover_text

    if target is not None and td_version is not None:
        raise UsageError("give --target or --td-version, not both")
    recovery = recover(path, target=target, td_version=td_version, overlays=overlays or ())
    if output == "toml":
        common.show(overlay_toml(overlay_of(recovery)))
    else:
        common.show(recover_json(recovery) if output == "json" else recover_text(recovery))
    common.conclude(found=not recovery.all_agree)
