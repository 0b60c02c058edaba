"""The `export` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.shared import (
    Channels,
    Classes,
    Crop,
    Ema,
    Interpolation,
    Mean,
    Model,
    ModelArgs,
    Resize,
    Size,
    Std,
    Trust,
    Weights,
    option,
    working,
)
from cuecheck.core.text import harmless


def export(
    context: typer.Context,
    model: Model,
    file: Annotated[Path, typer.Argument(help="The FILE.onnx to write.")],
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
    overwrite: Annotated[bool, option("Results", "Replace the file.", "--overwrite")] = False,
) -> None:
    """Write a model as one ONNX file, with its preprocessing and class names."""
    with working():
        from cuecheck.cli.options import SharedOptions, gather
        from cuecheck.workflows import export as exporting

        given = {k: v for k, v in context.params.items() if k in SharedOptions.model_fields}
        exporting.check_target(file, overwrite)
        classifier = gather(SharedOptions, given, None).classifier(model)
        difference = exporting.export(classifier, file, overwrite=overwrite)
    lines = [
        *classifier.notes,
        *([] if classifier.class_names else ["It has no class names; --classes gives them."]),
        f"Input: {classifier.spec.describe()}. The graph takes RGB, and normalises it itself.",
        f"Wrote {file}. Its logits are within {difference:.1g} of the model's.",
    ]
    for line in lines:
        print(harmless(line, sys.stdout.encoding))
