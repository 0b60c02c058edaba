"""The commands that read saved results: `compare` and `report`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.gate import (
    FailOnAmplified,
    amplification_gate,
    finish_audit,
    finish_comparison,
    gate,
    show,
)
from cuecheck.cli.shared import Json, Overwrite, option, working


def compare(
    baseline: Annotated[Path, typer.Argument(help="The audit that the others are set against.")],
    others: Annotated[list[Path], typer.Argument(help="Audits of the same images.")],
    out: Annotated[Path, option("Results", "Default: cuecheck-comparison.")] = Path(
        "cuecheck-comparison"
    ),
    fail_on: FailOnAmplified = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Set saved audits side by side: which gaps shrank, and which grew?"""
    with working():
        gated = amplification_gate(fail_on or ())

        from cuecheck.workflows.compare import compare as compare_audits

        comparison = compare_audits(baseline, *others, out=out, overwrite=overwrite)
    finish_comparison(comparison, out, as_json, gated)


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

        stopping = gate(fail_on or (), of_scan=holds_scan(results_folder(folder)))
        for one in with_companions(results_folder(folder)) if no_images else ():
            remove_pictures(one)
        record, page = redraw(folder)
    if stopping:
        finish_audit(record, page.parent, as_json, stopping)
    else:  # drawing an old failure again is no new one
        show(record, page.parent, as_json)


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
        gated = amplification_gate(fail_on, isinstance(comparison, DomainRecord))
        if no_images:
            remove_linked_pictures(comparison, folder)
    if gated:
        finish_comparison(comparison, folder, as_json, gated)
    else:
        show(comparison, folder, as_json)
    return True
