"""The commands that read images: `audit`, `scan`, `explain` and `mitigate`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cuecheck.cli import gate, shared
from cuecheck.cli.shared import Model, option, takes, working
from cuecheck.core.errors import InputError

if TYPE_CHECKING:
    from cuecheck.cli.options import AuditOptions, MitigateOptions
    from cuecheck.engine.run import Run
    from cuecheck.results.record import AuditRecord


@takes(
    **shared.PROBING,
    budget=Annotated[
        float | None,
        option("Probes", "Plan to fit this time, with fewer images.", metavar="MINUTES"),
    ],
    **shared.MODEL,
    keep_order=shared.KeepOrder,
    only_present_classes=Annotated[
        bool, option("Model", "Predict among the data's classes.", "--only-present-classes")
    ],
    split=Annotated[str | None, option("Data", "A manifest's split, or a sub-folder.")],
    column=shared.Columns,
    mask_values=shared.MaskValues,
    root=shared.Root,
    **shared.DECODING,
    out=Annotated[Path | None, option("Results", "Default: cuecheck-audit.")],
    fail_on=gate.FailOn,
    no_images=shared.NoImages,
    **shared.OUTPUT,
    seed=shared.Seed,
    **shared.RUNNING,
    processes=shared.Processes,
)
def audit(
    model: Model,
    data: Annotated[
        str, typer.Argument(help="A folder of class folders, a manifest, or an .npz of vectors.")
    ],
    **given: Any,
) -> None:
    """Which cues does this model rely on?"""
    with working(joining=given["processes"] != 1):
        from cuecheck.cli.options import AuditOptions, gather

        options = gather(AuditOptions, given, given["config"])
        stopping = gate.gate(options.fail_on)
        record = options.launch(partial(_load_and_audit, model, data, options))
    gate.finish_audit(record, options.out, given["as_json"], stopping)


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


@takes(
    scan=Annotated[
        list[str] | None, option("Scans", "Repeatable. Default: all that can run.", metavar="NAME")
    ],
    set=Annotated[
        list[str] | None,
        option("Scans", "Repeatable. See: cuecheck list", "--set", metavar="SCAN.NAME=VALUE"),
    ],
    allow=Annotated[
        list[str] | None,
        option("Scans", "Repeatable. A scan or attribute that is never flagged.", metavar="CUE"),
    ],
    config=Annotated[Path | None, option("Scans", "These options in a TOML file.")],
    split=Annotated[str | None, option("Data", "Only this split. Default: all together.")],
    column=shared.Columns,
    root=shared.Root,
    **shared.DECODING,
    out=Annotated[Path | None, option("Results", "Default: cuecheck-scan.")],
    fail_on=gate.FailOn,
    no_images=shared.NoImages,
    **shared.OUTPUT,
    seed=shared.Seed,
)
def scan(
    data: Annotated[str, typer.Argument(help="A folder of classes or of splits, or a manifest.")],
    **given: Any,
) -> None:
    """Which shortcuts does this data offer? Needs no model."""
    with working():
        from cuecheck.cli.options import ScanOptions, gather
        from cuecheck.workflows.scan import scan as run_scan

        options = gather(ScanOptions, given, given["config"])
        stopping = gate.gate(options.fail_on, of_scan=True)
        record = run_scan(
            data,
            scans=options.scan,
            settings=options.set,
            columns=options.column,
            **options.model_dump(exclude={"scan", "set", "column", "fail_on"}),
        )
    gate.finish_audit(record, options.out, given["as_json"], stopping)


@takes(
    **shared.MODEL,
    **shared.DECODING,
    out=Annotated[Path | None, option("Results", "Default: cuecheck-explain.")],
    **shared.OUTPUT,
    **shared.RUNNING,
)
def explain(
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
    **given: Any,
) -> None:
    """Where does this model look in these images?"""
    out = given["out"] or Path("cuecheck-explain")
    with working():
        from cuecheck.cli.options import SharedOptions, gather
        from cuecheck.report.heat_maps import print_explanation
        from cuecheck.results.store import to_json
        from cuecheck.workflows.explain import PAGE_FILE
        from cuecheck.workflows.explain import explain as explain_images

        options = gather(SharedOptions, given, None)
        names = {"value_range", "max_pixels", "loader", "skip_unreadable", "overwrite", "quiet"}
        others = options.model_dump(include=names | {"device", "precision", "batch_size"})
        found = explain_images(
            options.classifier(model), images, target=target, audit=audit, out=out, **others
        )
    if given["as_json"]:
        sys.stdout.write(to_json(found))
    else:
        print_explanation(found, out / PAGE_FILE)


@takes(
    remedy=Annotated[
        list[str] | None, option("Remedies", "Repeatable; also all. Default: auto.", metavar="NAME")
    ],
    test=Annotated[Path | None, option("Data", "Default: TRAIN's test split.")],
    val=Annotated[Path | None, option("Data", "Default: TRAIN's own, or 15% of it.")],
    unlabelled=Annotated[
        Path | None, option("Data", "Images from production. Any labels are ignored.")
    ],
    labelled=Annotated[
        Path | None, option("Data", "Some with labels, such as to_label.csv, filled in.")
    ],
    leave_one_domain_out=Annotated[
        bool,
        option(
            "Data",
            "Test on each domain of TRAIN in turn, training on the others.",
            "--leave-one-domain-out",
        ),
    ],
    **shared.PROBING,
    **shared.MODEL,
    keep_order=shared.KeepOrder,
    column=shared.Columns,
    mask_values=shared.MaskValues,
    root=shared.Root,
    **shared.DECODING,
    out=Annotated[Path | None, option("Results", "Default: cuecheck-fixes.")],
    fail_on=gate.FailOnAmplified,
    no_images=shared.NoImages,
    **shared.OUTPUT,
    seed=shared.Seed,
    **shared.RUNNING,
    processes=shared.Processes,
)
def mitigate(
    model: Model,
    train: Annotated[str, typer.Argument(help="Training images, or a DATA with splits.")],
    **given: Any,
) -> None:
    """Train remedies beside plain training, and see whether any made something else worse."""
    with working(joining=given["processes"] != 1):
        from cuecheck.cli.options import MitigateOptions, gather

        options = gather(MitigateOptions, given, given["config"])
        gated = gate.amplification_gate(options.fail_on, options.leave_one_domain_out)
        comparison = options.launch(partial(_load_and_mitigate, model, train, options))
    gate.finish_comparison(comparison, options.out, given["as_json"], gated)


def _load_and_mitigate(
    model: str, train: str, options: "MitigateOptions", run: "Run"
) -> "gate.AnyComparison":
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
        command=options.command(model, train),
        model_words=options.model_words(model),
    )
    others = options.test, options.val, options.unlabelled, options.labelled
    if options.leave_one_domain_out:
        refuse_other_splits(*others)
        decoder = Decoder.of(options.value_range, options.max_pixels, options.loader)
        domains = load_domains(train, options.column, options.mask_values, options.root, decoder)
        return run_domains(options.classifier(model), domains, plan, run)
    splits = find_splits(train, *others, **options.reading())
    return run_mitigation(options.classifier(model), splits, plan, run)
