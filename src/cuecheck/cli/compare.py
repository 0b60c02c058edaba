"""The `compare` command, and the ending that every comparison shares."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.shared import GATE_TRIPPED, PROBE_FAILED, Json, Overwrite, option, working
from cuecheck.core.errors import InputError
from cuecheck.core.text import harmless

if TYPE_CHECKING:
    from cuecheck.results.comparison import ComparisonRecord
    from cuecheck.results.domains import DomainRecord

    AnyComparison = ComparisonRecord | DomainRecord

FailOnAmplified = Annotated[
    list[str] | None, option("Results", "Exit with 1 if any gap is: amplified.", metavar="VERDICT")
]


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
    finish(comparison, out, as_json, gated)


def report_comparison(path: Path, fail_on: Iterable[str], no_images: bool, as_json: bool) -> bool:
    """`report` for a comparison. False if `path` holds none."""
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
        finish(comparison, folder, as_json, gated)
    else:  # as for an audit, drawing an old failure again is no new one
        _show(comparison, folder, as_json)
    return True


def amplification_gate(fail_on: Iterable[str], of_domains: bool = False) -> bool:
    """Whether --fail-on asks for the gate. Any other verdict raises `InputError`."""
    words = {word.strip() for entry in fail_on for word in entry.split(",")}
    if words and of_domains:
        raise InputError(
            "A leave-one-domain-out evaluation compares accuracy and has no verdicts. Leave "
            "--fail-on out."
        )
    for word in sorted(words - {"amplified"}):
        raise InputError(f"A comparison has no gate '{word}' for --fail-on. Use 'amplified'.")
    return bool(words)


def finish(comparison: "AnyComparison", folder: Path, as_json: bool, gated: bool) -> None:
    """Print the comparison saved in `folder`, and exit if the gate trips or anything failed."""
    from cuecheck.results.comparison import ComparisonRecord

    _show(comparison, folder, as_json)
    if gated and isinstance(comparison, ComparisonRecord) and (tripped := comparison.amplified()):
        message = f"The gate is tripped by: {', '.join(tripped)}."
        print(harmless(message, sys.stderr.encoding), file=sys.stderr)
        raise typer.Exit(GATE_TRIPPED)
    if comparison.incomplete():
        raise typer.Exit(PROBE_FAILED)


def _show(comparison: "AnyComparison", folder: Path, as_json: bool) -> None:
    from cuecheck.report.comparison.output import print_comparison
    from cuecheck.report.domains import print_domains
    from cuecheck.results.domains import DomainRecord
    from cuecheck.results.store import to_json
    from cuecheck.workflows.saved import REPORT_FILE

    if as_json:
        sys.stdout.write(to_json(comparison))
    elif isinstance(comparison, DomainRecord):
        print_domains(comparison, folder / REPORT_FILE)
    else:
        print_comparison(comparison, folder / REPORT_FILE)
