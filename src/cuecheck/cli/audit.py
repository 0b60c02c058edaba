"""The `audit` command."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.gate import FailOn, finish_audit, gate
from cuecheck.cli.shared import (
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
        record = options.launch(partial(_load_and_audit, model, data, options))
    finish_audit(record, options.out, as_json, stopping)


def _load_and_audit(model: str, data: str, options: "AuditOptions", run: "Run") -> "AuditRecord":
    from cuecheck.data.loading import load_images
    from cuecheck.data.npz import is_vector_file
    from cuecheck.workflows.audit import run_audit
    from cuecheck.workflows.request import Request
    from cuecheck.workflows.saved import writable_by_first
    from cuecheck.workflows.vector_audit import audit_vectors

    images = None
    if not is_vector_file(data):
        images = load_images(data, split=options.split, **options.reading())
    elif options.split or any(options.reading().values()):
        raise InputError(f"{data} holds vectors. Leave out --split and the other image options.")
    request = Request(
        probes=options.probe,
        settings=options.set,
        out=writable_by_first(options.out, run.world.leads),
        allow=options.allow,
        no_images=options.no_images,
        only_present_classes=options.only_present_classes,
        overwrite=options.overwrite,
        command=options.command(model, data),
        thorough=options.thorough,
        budget=options.budget,
    )
    classifier = options.classifier(model)
    if images is None:
        return audit_vectors(classifier, data, request, run, options.batch_size, options.precision)
    return run_audit(classifier, images, request, run)
