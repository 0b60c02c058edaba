"""The `scan` command."""

from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.gate import FailOn, finish_audit, gate
from cuecheck.cli.shared import (
    Columns,
    Json,
    Loader,
    MaxPixels,
    NoImages,
    Overwrite,
    Quiet,
    Root,
    Seed,
    SkipUnreadable,
    ValueRange,
    option,
    working,
)


def scan(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help="A folder of classes or of splits, or a manifest.")],
    scan: Annotated[
        list[str] | None, option("Scans", "Repeatable. Default: all that can run.", metavar="NAME")
    ] = None,
    set: Annotated[
        list[str] | None,
        option("Scans", "Repeatable. See: cuecheck list", "--set", metavar="SCAN.NAME=VALUE"),
    ] = None,
    allow: Annotated[
        list[str] | None,
        option("Scans", "Repeatable. A scan or attribute that is never flagged.", metavar="CUE"),
    ] = None,
    config: Annotated[Path | None, option("Scans", "These options in a TOML file.")] = None,
    split: Annotated[str | None, option("Data", "Only this split. Default: all together.")] = None,
    column: Columns = None,
    root: Root = None,
    value_range: ValueRange = None,
    max_pixels: MaxPixels = None,
    loader: Loader = None,
    skip_unreadable: SkipUnreadable = False,
    out: Annotated[Path | None, option("Results", "Default: cuecheck-scan.")] = None,
    fail_on: FailOn = None,
    no_images: NoImages = False,
    as_json: Json = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    seed: Seed = None,
) -> None:
    """Which shortcuts does this data offer? Needs no model."""
    with working():
        from cuecheck.cli.options import ScanOptions, gather
        from cuecheck.workflows.scan import scan as run_scan

        given = {name: context.params[name] for name in ScanOptions.model_fields}
        options = gather(ScanOptions, given, config)
        stopping = gate(options.fail_on, of_scan=True)
        record = run_scan(
            data,
            scans=options.scan,
            settings=options.set,
            columns=options.column,
            **options.model_dump(exclude={"scan", "set", "column", "fail_on"}),
        )
    finish_audit(record, options.out, as_json, stopping)
