"""The `audit` command."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.gate import FailOn, apply_gate, gate
from cuecheck.cli.shared import (
    PROBE_FAILED,
    Allow,
    BatchSize,
    Channels,
    Classes,
    Columns,
    Config,
    Crop,
    Device,
    Ema,
    Interpolation,
    Json,
    KeepOrder,
    Loader,
    MaskValues,
    MaxPixels,
    Mean,
    Model,
    ModelArgs,
    NoImages,
    Overwrite,
    Precision,
    Probes,
    Processes,
    Quiet,
    Resize,
    Root,
    Seed,
    Settings,
    Size,
    SkipUnreadable,
    Std,
    Thorough,
    Trust,
    ValueRange,
    Weights,
    option,
    working,
)
from cuecheck.core.errors import InputError

if TYPE_CHECKING:
    from cuecheck.cli.options import AuditOptions
    from cuecheck.engine.run import Run
    from cuecheck.results.record import AuditRecord
    from cuecheck.results.scan import ScanRecord


def audit(
    context: typer.Context,
    model: Model,
    data: Annotated[
        str,
        typer.Argument(help="A folder of class folders, a manifest, or an .npz of vectors."),
    ],
    probe: Probes = None,
    set: Settings = None,
    allow: Allow = None,
    budget: Annotated[
        float | None,
        option("Probes", "Plan to fit this time, with fewer images.", metavar="MINUTES"),
    ] = None,
    thorough: Thorough = False,
    config: Config = None,
    weights: Weights = None,
    size: Size = None,
    crop: Crop = None,
    resize: Resize = None,
    interpolation: Interpolation = None,
    channels: Channels = None,
    mean: Mean = None,
    std: Std = None,
    classes: Classes = None,
    keep_order: KeepOrder = False,
    model_arg: ModelArgs = None,
    ema: Ema = False,
    trust: Trust = False,
    only_present_classes: Annotated[
        bool, option("Model", "Predict among the data's classes.", "--only-present-classes")
    ] = False,
    split: Annotated[str | None, option("Data", "A manifest's split, or a sub-folder.")] = None,
    column: Columns = None,
    mask_values: MaskValues = None,
    root: Root = None,
    value_range: ValueRange = None,
    max_pixels: MaxPixels = None,
    loader: Loader = None,
    skip_unreadable: SkipUnreadable = False,
    out: Annotated[Path | None, option("Results", "Default: cuecheck-audit.")] = None,
    fail_on: FailOn = None,
    no_images: NoImages = False,
    as_json: Json = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    batch_size: BatchSize = None,
    processes: Processes = None,
) -> None:
    """Which cues does this model rely on?"""
    with working(joining=processes != 1):
        from cuecheck.cli.options import AuditOptions, gather

        options = gather(
            AuditOptions, {name: context.params[name] for name in AuditOptions.model_fields}, config
        )
        stopping = gate(options.fail_on)
        record = options.launch(partial(_audit, model, data, options))
    show(record, options.out, as_json)
    apply_gate(record, stopping)
    if record.failed_probes():
        raise typer.Exit(PROBE_FAILED)


def _audit(model: str, data: str, options: "AuditOptions", run: "Run") -> "AuditRecord":
    from cuecheck.data.loading import load_images
    from cuecheck.data.npz import is_vector_file
    from cuecheck.workflows.audit import run_audit
    from cuecheck.workflows.request import Request
    from cuecheck.workflows.vector_audit import audit_vectors

    images = None
    if not is_vector_file(data):
        images = load_images(data, split=options.split, **options.reading())
    elif options.split or any(options.reading().values()):
        raise InputError(f"{data} holds vectors. Leave out --split and the other image options.")
    request = Request(
        probes=options.probe,
        settings=options.set,
        out=options.out if run.world.leads else None,
        allow=options.allow,
        no_images=options.no_images,
        only_present_classes=options.only_present_classes,
        overwrite=options.overwrite,
        command=options.command(model, data),
        thorough=options.thorough,
        budget=options.budget,
    )
    if images is None:
        return audit_vectors(options.classifier(model), data, request, run, options.batch_size)
    return run_audit(options.classifier(model), images, request, run)


def show(record: "AuditRecord | ScanRecord", folder: Path, as_json: bool) -> None:
    from cuecheck.report.scan import print_scan
    from cuecheck.report.terminal import print_audit
    from cuecheck.results.scan import ScanRecord
    from cuecheck.results.store import to_json
    from cuecheck.workflows.saved import REPORT_FILE

    if as_json:
        sys.stdout.write(to_json(record))
    elif isinstance(record, ScanRecord):
        print_scan(record, folder / REPORT_FILE)
    else:
        print_audit(record, folder / REPORT_FILE)
