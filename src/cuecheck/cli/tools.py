"""The small commands: `export`, `compare`, `report`, `make`, `cache`, `list` and `demo`."""

import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from cuecheck.cli import gate, shared
from cuecheck.cli.shared import Device, Json, Model, Overwrite, Quiet, Seed, option, takes, working
from cuecheck.core.errors import InputError
from cuecheck.core.text import counted, harmless


@takes(
    **shared.MODEL, overwrite=Annotated[bool, option("Results", "Replace the file.", "--overwrite")]
)
def export(
    model: Model,
    file: Annotated[Path, typer.Argument(help="The FILE.onnx to write.")],
    **given: Any,
) -> None:
    """Write a model as one ONNX file, with its preprocessing and class names."""
    with working():
        from cuecheck.cli.options import SharedOptions, gather
        from cuecheck.workflows.export import check_target
        from cuecheck.workflows.export import export as export_onnx

        check_target(file, given["overwrite"])
        classifier = gather(SharedOptions, given, None).classifier(model)
        difference = export_onnx(classifier, file, overwrite=given["overwrite"])
    lines = [
        *classifier.notes,
        *([] if classifier.class_names else ["It has no class names; --classes gives them."]),
        f"Input: {classifier.spec.describe()}. The graph takes RGB, and normalises it itself.",
        f"Wrote {file}. Its logits are within {difference:.1g} of the model's.",
    ]
    for line in lines:
        print(harmless(line, sys.stdout.encoding))


def compare(
    baseline: Annotated[Path, typer.Argument(help="The audit that the others are set against.")],
    others: Annotated[list[Path], typer.Argument(help="Audits of the same images.")],
    out: Annotated[Path, option("Results", "Default: cuecheck-comparison.")] = Path(
        "cuecheck-comparison"
    ),
    fail_on: gate.FailOnAmplified = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Set saved audits side by side: which gaps shrank, and which grew?"""
    with working():
        gated = gate.amplification_gate(fail_on or ())

        from cuecheck.workflows.compare import compare as compare_audits

        comparison = compare_audits(baseline, *others, out=out, overwrite=overwrite)
    gate.finish_comparison(comparison, out, as_json, gated)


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
    if _report_comparison(folder, fail_on or (), no_images, as_json):
        return
    with working():
        from cuecheck.results.store import holds_scan
        from cuecheck.workflows.saved import (
            redraw,
            remove_pictures,
            results_folder,
            with_companions,
        )

        stopping = gate.gate(fail_on or (), of_scan=holds_scan(results_folder(folder)))
        for one in with_companions(results_folder(folder)) if no_images else ():
            remove_pictures(one)
        record, page = redraw(folder)
    if stopping:
        gate.finish_audit(record, page.parent, as_json, stopping)
    else:  # drawing an old failure again is no new one
        gate.show(record, page.parent, as_json)


def _report_comparison(path: Path, fail_on: Iterable[str], no_images: bool, as_json: bool) -> bool:
    """Does `report` for a comparison. Returns False if `path` holds none."""
    with working():
        from cuecheck.results.domains import DomainRecord
        from cuecheck.workflows.compare import (
            holds_comparison,
            redraw_comparison,
            remove_linked_pictures,
        )

        if not holds_comparison(path):
            return False
        comparison, folder = redraw_comparison(path)
        gated = gate.amplification_gate(fail_on, isinstance(comparison, DomainRecord))
        if no_images:
            remove_linked_pictures(comparison, folder)
    if gated:
        gate.finish_comparison(comparison, folder, as_json, gated)
    else:
        gate.show(comparison, folder, as_json)
    return True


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
        from cuecheck.engine.launch import launch
        from cuecheck.workflows.demo import run_demo

        record, outcome = launch(
            lambda run: run_demo(out, run, overwrite),
            keep_pixels=True,
            seed=seed or 0,
            device=device or "auto",
            quiet=quiet,
        )
    gate.finish_comparison(record, out, as_json, gated=False)
    print(outcome, file=sys.stderr if as_json else sys.stdout)
