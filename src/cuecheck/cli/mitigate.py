"""The `mitigate` command."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.gate import FailOnAmplified, amplification_gate, finish_comparison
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

if TYPE_CHECKING:
    from cuecheck.cli.gate import AnyComparison
    from cuecheck.cli.options import MitigateOptions
    from cuecheck.engine.run import Run


def mitigate(
    context: typer.Context,
    model: Model,
    train: Annotated[str, typer.Argument(help="Training images, or a DATA with splits.")],
    remedy: Annotated[
        list[str] | None, option("Remedies", "Repeatable; also all. Default: auto.", metavar="NAME")
    ] = None,
    test: Annotated[Path | None, option("Data", "Default: TRAIN's test split.")] = None,
    val: Annotated[Path | None, option("Data", "Default: TRAIN's own, or 15% of it.")] = None,
    leave_one_domain_out: Annotated[
        bool,
        option(
            "Data",
            "Test on each domain of TRAIN in turn, training on the others.",
            "--leave-one-domain-out",
        ),
    ] = False,
    probe: Probes = None,
    set: Settings = None,
    allow: Allow = None,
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
    column: Columns = None,
    mask_values: MaskValues = None,
    root: Root = None,
    value_range: ValueRange = None,
    max_pixels: MaxPixels = None,
    loader: Loader = None,
    skip_unreadable: SkipUnreadable = False,
    out: Annotated[Path | None, option("Results", "Default: cuecheck-fixes.")] = None,
    fail_on: FailOnAmplified = None,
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
    """Train remedies beside plain training, and see whether any made something else worse."""
    with working(joining=processes != 1):
        from cuecheck.cli.options import MitigateOptions, gather

        given = {name: context.params[name] for name in MitigateOptions.model_fields}
        options = gather(MitigateOptions, given, config)
        gated = amplification_gate(options.fail_on, options.leave_one_domain_out)
        comparison = options.launch(partial(_load_and_mitigate, model, train, options))
    finish_comparison(comparison, options.out, as_json, gated)


def _load_and_mitigate(
    model: str, train: str, options: "MitigateOptions", run: "Run"
) -> "AnyComparison":
    from cuecheck.data.decoder import Decoder
    from cuecheck.data.domains import load_domains
    from cuecheck.workflows.mitigation.held_out_domains import refuse_other_splits, run_domains
    from cuecheck.workflows.mitigation.mitigate import run_mitigation
    from cuecheck.workflows.mitigation.plan import MitigationPlan
    from cuecheck.workflows.mitigation.splits import find_splits
    from cuecheck.workflows.saved import writable_by_first

    plan = MitigationPlan(
        remedies=options.remedy,
        probes=options.probe,
        settings=options.set,
        allow=options.allow,
        out=writable_by_first(options.out, run.world.leads),
        overwrite=options.overwrite,
        no_images=options.no_images,
        leave_one_domain_out=options.leave_one_domain_out,
        thorough=options.thorough,
    )
    if options.leave_one_domain_out:
        refuse_other_splits(options.test, options.val)
        decoder = Decoder.of(options.value_range, options.max_pixels, options.loader)
        domains = load_domains(train, options.column, options.mask_values, options.root, decoder)
        return run_domains(options.classifier(model), domains, plan, run)
    splits = find_splits(train, options.test, options.val, **options.reading())
    return run_mitigation(options.classifier(model), splits, plan, run)
