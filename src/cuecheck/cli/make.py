"""The `make` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.shared import Json, Quiet, Seed, option, working
from cuecheck.core.errors import InputError
from cuecheck.core.text import harmless


def make(
    name: Annotated[str, typer.Argument(help="Such as two-cues or planted. See: cuecheck list")],
    folder: Annotated[Path, typer.Argument(help="Where to write it.")],
    set: Annotated[
        list[str] | None,
        option(
            "Benchmark", "Repeatable. See: cuecheck list", "--set", metavar="NAME.SETTING=VALUE"
        ),
    ] = None,
    config: Annotated[Path | None, option("Benchmark", "These options in a TOML file.")] = None,
    as_json: Json = False,
    overwrite: Annotated[
        bool, option("Results", "Replace another benchmark in FOLDER.", "--overwrite")
    ] = False,
    quiet: Quiet = False,
    seed: Seed = None,
) -> None:
    """Write a benchmark's images, masks and manifests."""
    with working():
        from cuecheck.cli.options import AuditOptions, gather

        given = {"set": set, "seed": seed, "overwrite": overwrite, "quiet": quiet}
        options = gather(AuditOptions, given, config)
        for other in sorted(options.model_fields_set - given.keys()):
            raise InputError(
                f"{config} sets '{other}', which make does not take. Remove it: a benchmark's "
                f"settings go under [{name}]."
            )

        from cuecheck.synthetic.record import summary
        from cuecheck.workflows.make import run_make

        record = run_make(
            name,
            folder,
            options.set,
            seed=options.seed,
            overwrite=options.overwrite,
            quiet=options.quiet,
        )
    if as_json:
        sys.stdout.write(record.to_json())
    else:
        for line in summary(record, folder):
            print(harmless(line, sys.stdout.encoding))
