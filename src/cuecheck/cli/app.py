"""Arguments to objects, and outcomes to exit codes."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.compare import compare, report_comparison
from cuecheck.cli.make import make
from cuecheck.cli.shared import (
    GATE_TRIPPED,
    PROBE_FAILED,
    Device,
    Json,
    Overwrite,
    Quiet,
    Seed,
    option,
    working,
)
from cuecheck.core.version import __version__

if TYPE_CHECKING:
    from cuecheck.results.record import AuditRecord

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


FailOn = Annotated[
    list[str] | None,
    option(
        "Results", "Exit with 1 on this verdict: relies, or inconclusive too.", metavar="VERDICT"
    ),
]
NoImages = Annotated[bool, option("Results", "Show and save none of your images.", "--no-images")]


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
    """Find and measure shortcut learning in image classifiers."""


@app.command()
def audit(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            help="timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME or FILE.py:FUNCTION"
        ),
    ],
    data: Annotated[str, typer.Argument(help="A folder of class folders, or a CSV manifest.")],
    probe: Annotated[
        list[str] | None,
        option(
            "Probes",
            "Repeatable; also default or all. Default: the quick ones that can run.",
            metavar="NAME",
        ),
    ] = None,
    set: Annotated[
        list[str] | None,
        option("Probes", "Repeatable. See: cuecheck list", "--set", metavar="PROBE.NAME=VALUE"),
    ] = None,
    allow: Annotated[
        list[str] | None,
        option("Probes", "Repeatable. A legitimate cue: measured, never flagged.", metavar="CUE"),
    ] = None,
    config: Annotated[Path | None, option("Probes", "These options in a TOML file.")] = None,
    weights: Annotated[Path | None, option("Model", "A checkpoint or safetensors file.")] = None,
    size: Annotated[str | None, option("Model", "224, or HEIGHTxWIDTH.")] = None,
    crop: Annotated[float | None, option("Model", "Central share kept; 1 is everything.")] = None,
    mean: Annotated[str | None, option("Model", "For pixels in 0-1.", metavar="R,G,B")] = None,
    std: Annotated[str | None, option("Model", "For pixels in 0-1.", metavar="R,G,B")] = None,
    classes: Annotated[Path | None, option("Model", "Class names in output order.")] = None,
    model_arg: Annotated[
        list[str] | None, option("Model", "Repeatable. For its constructor.", metavar="NAME=VALUE")
    ] = None,
    ema: Annotated[bool, option("Model", "Use the checkpoint's EMA weights.", "--ema")] = False,
    trust: Annotated[bool, option("Model", "Allow weights that can run code.", "--trust")] = False,
    only_present_classes: Annotated[
        bool, option("Model", "Predict among the data's classes.", "--only-present-classes")
    ] = False,
    split: Annotated[str | None, option("Data", "A manifest's split, or a sub-folder.")] = None,
    column: Annotated[
        list[str] | None,
        option("Data", "Repeatable. As in label=breed or unit=patient.", metavar="ROLE=NAME"),
    ] = None,
    mask_values: Annotated[
        str | None, option("Data", "The values that mark the object, as in 1,3.", metavar="LIST")
    ] = None,
    skip_unreadable: Annotated[
        bool, option("Data", "Leave out and list unreadable images.", "--skip-unreadable")
    ] = False,
    out: Annotated[Path | None, option("Results", "Default: cuecheck-audit.")] = None,
    fail_on: FailOn = None,
    no_images: NoImages = False,
    as_json: Json = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    seed: Seed = None,
    device: Device = None,
    precision: Annotated[
        str | None, option("Running", "fp32, bf16 or fp16. Default: mixed on a GPU.")
    ] = None,
    batch_size: Annotated[int | None, option("Running", "Default: by device and size.")] = None,
) -> None:
    """Which cues does this model rely on?"""
    with working():
        from cuecheck.cli.options import AuditOptions, gate, gather

        options = gather({name: context.params[name] for name in AuditOptions.model_fields}, config)
        stopping = gate(options.fail_on)

        from cuecheck.data.loading import load_images
        from cuecheck.models.loading import load_model
        from cuecheck.runtime.run import Run
        from cuecheck.workflows.audit import run_audit
        from cuecheck.workflows.request import Request

        images = load_images(
            data, split=options.split, columns=options.column, mask_values=options.mask_values
        )
        request = Request(
            probes=options.probe,
            settings=options.set,
            out=options.out,
            allow=options.allow,
            no_images=options.no_images,
            only_present_classes=options.only_present_classes,
            overwrite=options.overwrite,
            command=options.command(model, data),
        )
        running = {"seed", "device", "precision", "batch_size", "quiet", "skip_unreadable"}
        run = Run(**options.model_dump(include=running))
        overrides = {"weights", "classes", "size", "crop", "mean", "std", "ema", "trust"}
        classifier = load_model(
            model, arguments=options.model_arg, **options.model_dump(include=overrides)
        )
        record = run_audit(classifier, images, request, run)
    _show(record, options.out, as_json)
    _apply_gate(record, stopping)
    if record.failed_probes():
        raise typer.Exit(PROBE_FAILED)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="The --out folder of an audit or a comparison.")],
    fail_on: Annotated[
        list[str] | None,
        option(
            "Results",
            "Exit with 1 on this verdict: relies or inconclusive; amplified for a comparison.",
            metavar="VERDICT",
        ),
    ] = None,
    no_images: NoImages = False,
    as_json: Json = False,
) -> None:
    """Draw the report again from saved results."""
    if report_comparison(folder, fail_on or (), as_json):
        return
    with working():
        from cuecheck.cli.options import gate
        from cuecheck.workflows.saved import redraw

        stopping = gate(fail_on or ())
        record, page = redraw(folder, no_images)
    _show(record, page.parent, as_json)
    if no_images and record.pictured:
        print(
            "The report holds none of your images, but the examples.npz files beside it do.",
            file=sys.stderr,
        )
    _apply_gate(record, stopping)
    if stopping and record.failed_probes():
        raise typer.Exit(PROBE_FAILED)


app.command()(compare)
app.command()(make)


@app.command("list")
def list_plugins(as_json: Json = False) -> None:
    """Show the probes and benchmarks with their settings, and the built-in models."""
    with working():
        from cuecheck.report.terminal import print_catalogue
        from cuecheck.workflows.discovery import catalogue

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
    """Plant a shortcut, train a small network and audit it. Needs no network."""
    with working():
        from cuecheck.runtime.run import Run
        from cuecheck.workflows.demo import run_demo

        run = Run(seed=seed or 0, device=device or "auto", quiet=quiet)
        record, outcome = run_demo(out, run, overwrite)
    _show(record, out, as_json)
    print(outcome, file=sys.stderr if as_json else sys.stdout)
    if record.failed_probes():
        raise typer.Exit(PROBE_FAILED)


def _apply_gate(record: "AuditRecord", verdicts: Collection[str]) -> None:
    if tripped := record.probes_with(verdicts):
        print(f"The gate is tripped by: {', '.join(tripped)}.", file=sys.stderr)
        raise typer.Exit(GATE_TRIPPED)


def _show(record: "AuditRecord", folder: Path, as_json: bool) -> None:
    from cuecheck.report.terminal import print_audit
    from cuecheck.results.store import to_json
    from cuecheck.workflows.saved import REPORT_FILE

    if as_json:
        sys.stdout.write(to_json(record))
    else:
        print_audit(record, folder / REPORT_FILE)
