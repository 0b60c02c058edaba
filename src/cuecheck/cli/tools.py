"""The small commands: `export`, `make`, `cache`, `list` and `demo`."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.gate import finish_comparison
from cuecheck.cli.shared import (
    Channels,
    Classes,
    Crop,
    Device,
    Ema,
    Interpolation,
    Json,
    Mean,
    Model,
    ModelArgs,
    Overwrite,
    Quiet,
    Resize,
    Seed,
    Size,
    Std,
    Trust,
    Weights,
    option,
    working,
)
from cuecheck.core.errors import InputError
from cuecheck.core.text import counted, harmless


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
        from cuecheck.workflows.export import check_target
        from cuecheck.workflows.export import export as export_onnx

        given = {k: v for k, v in context.params.items() if k in SharedOptions.model_fields}
        check_target(file, overwrite)
        classifier = gather(SharedOptions, given, None).classifier(model)
        difference = export_onnx(classifier, file, overwrite=overwrite)
    lines = [
        *classifier.notes,
        *([] if classifier.class_names else ["It has no class names; --classes gives them."]),
        f"Input: {classifier.spec.describe()}. The graph takes RGB, and normalises it itself.",
        f"Wrote {file}. Its logits are within {difference:.1g} of the model's.",
    ]
    for line in lines:
        print(harmless(line, sys.stdout.encoding))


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

        from cuecheck.synthetic.benchmark import summary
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


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete Cuecheck's entries, and no other file.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the cache's folder, size and limit, or clear it."""
    with working():
        from cuecheck.engine import cache as cache_folder

        folder, limit = cache_folder.default_folder(), cache_folder.size_limit()
        held = cache_folder.entries(folder)
        size = sum(entry.size for entry in held)
        if clear:
            cache_folder.clear(folder)
            if left := {e.path for e in held} & {e.path for e in cache_folder.entries(folder)}:
                raise InputError(f"{min(left)} cannot be deleted. Check its folder's permissions.")
    if as_json:
        now = {"entries": 0, "bytes": 0} if clear else {"entries": len(held), "bytes": size}
        capped = None if math.isinf(limit) else limit
        print(json.dumps({"folder": str(folder), **now, "limit": capped}, indent=2))
        return
    amount = f"{cache_folder.readable_size(size)} in {counted(len(held), 'file')}"
    most = "none" if math.isinf(limit) else cache_folder.readable_size(int(limit))
    print(harmless(f"Folder   {folder} (CUECHECK_CACHE)", sys.stdout.encoding))
    print(f"Cleared  {amount}" if clear else f"Holds    {amount}")
    print(f"Limit    {most} (CUECHECK_CACHE_LIMIT)")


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
    finish_comparison(record, out, as_json, gated=False)
    print(outcome, file=sys.stderr if as_json else sys.stdout)
