"""Arguments to objects, and outcomes to exit codes."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.audit import audit, show
from cuecheck.cli.cache import cache
from cuecheck.cli.compare import compare, finish, report_comparison
from cuecheck.cli.export import export
from cuecheck.cli.gate import apply_gate, gate
from cuecheck.cli.make import make
from cuecheck.cli.mitigate import mitigate
from cuecheck.cli.scan import scan
from cuecheck.cli.shared import PROBE_FAILED, Device, Json, Overwrite, Quiet, Seed, option, working
from cuecheck.core.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cuecheck {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Find, measure and fix shortcut learning in image classifiers."""


app.command()(audit)
app.command()(scan)
app.command()(mitigate)
app.command()(export)


@app.command()
def report(
    folder: Annotated[
        Path, typer.Argument(help="The --out folder of an audit, scan or comparison.")
    ],
    fail_on: Annotated[
        list[str] | None,
        option(
            "Results",
            "Exit with 1 on: shortcut, relies or inconclusive; amplified for a comparison.",
            metavar="VERDICT",
        ),
    ] = None,
    no_images: Annotated[
        bool,
        option(
            "Results", "Delete your images from the results, and from linked audits.", "--no-images"
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Draw the report again from saved results."""
    if report_comparison(folder, fail_on or (), no_images, as_json):
        return
    with working():
        from cuecheck.results.store import holds_scan
        from cuecheck.workflows.saved import (
            redraw,
            remove_pictures,
            results_folder,
            with_companions,
        )

        stopping = gate(fail_on or (), of_scan=holds_scan(results_folder(folder)))
        for one in with_companions(results_folder(folder)) if no_images else ():
            remove_pictures(one)
        record, page = redraw(folder)
    show(record, page.parent, as_json)
    apply_gate(record, stopping)
    if stopping and record.failed_probes():
        raise typer.Exit(PROBE_FAILED)


app.command()(compare)
app.command()(make)
app.command()(cache)


@app.command("list")
def list_plugins(as_json: Json = False) -> None:
    """Show the probes, scans, remedies and benchmarks with their settings, and built-in models."""
    with working():
        from cuecheck.report.terminal import print_catalogue
        from cuecheck.workflows.catalogue import catalogue

        entries = catalogue()
    if as_json:
        print(json.dumps(entries, indent=2))
    else:
        print_catalogue(entries)


@app.command()
def demo(
    out: Annotated[Path, option("Results", "Default: cuecheck-demo.")] = Path("cuecheck-demo"),
    as_json: Json = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    seed: Seed = None,
    device: Device = None,
) -> None:
    """Plant two shortcuts, train, audit, mitigate and compare. Needs no network."""
    with working():
        from cuecheck.engine.run import Run
        from cuecheck.workflows.demo import run_demo

        run = Run(seed=seed or 0, device=device or "auto", quiet=quiet)
        record, outcome = run_demo(out, run, overwrite)
    finish(record, out, as_json, gated=False)
    print(outcome, file=sys.stderr if as_json else sys.stdout)
