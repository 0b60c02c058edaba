"""The `explain` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.shared import (
    BatchSize,
    Channels,
    Classes,
    Crop,
    Device,
    Ema,
    Interpolation,
    Json,
    Loader,
    MaxPixels,
    Mean,
    Model,
    ModelArgs,
    Overwrite,
    Precision,
    Quiet,
    Resize,
    Size,
    SkipUnreadable,
    Std,
    Trust,
    ValueRange,
    Weights,
    option,
    working,
)


def explain(
    context: typer.Context,
    model: Model,
    images: Annotated[
        list[str], typer.Argument(help="Image files, or folders of them.", metavar="IMAGE...")
    ],
    target: Annotated[
        str | None,
        option("Heat maps", "A name or an output's number. Default: the answer.", "--class"),
    ] = None,
    audit: Annotated[
        Path | None,
        option("Heat maps", "Say which of its shortcuts each answer turns on.", metavar="FOLDER"),
    ] = None,
    weights: Weights = None,
    size: Size = None,
    crop: Crop = None,
    resize: Resize = None,
    interpolation: Interpolation = None,
    channels: Channels = None,
    mean: Mean = None,
    std: Std = None,
    classes: Classes = None,
    model_arg: ModelArgs = None,
    ema: Ema = False,
    trust: Trust = False,
    value_range: ValueRange = None,
    max_pixels: MaxPixels = None,
    loader: Loader = None,
    skip_unreadable: SkipUnreadable = False,
    out: Annotated[Path, option("Results", "Default: cuecheck-explain.")] = Path(
        "cuecheck-explain"
    ),
    as_json: Json = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    device: Device = None,
    precision: Precision = None,
    batch_size: BatchSize = None,
) -> None:
    """Where does this model look in these images?"""
    with working():
        from cuecheck.cli.options import SharedOptions, gather
        from cuecheck.report.heat_maps import print_explanation
        from cuecheck.results.store import to_json
        from cuecheck.workflows.explain import PAGE_FILE
        from cuecheck.workflows.explain import explain as explain_images

        given = {k: v for k, v in context.params.items() if k in SharedOptions.model_fields}
        options = gather(SharedOptions, given, None)
        names = {"value_range", "max_pixels", "loader", "skip_unreadable", "overwrite", "quiet"}
        others = options.model_dump(include=names | {"device", "precision", "batch_size"})
        found = explain_images(
            options.classifier(model), images, target=target, audit=audit, out=out, **others
        )
    if as_json:
        sys.stdout.write(to_json(found))
    else:
        print_explanation(found, out / PAGE_FILE)
