"""How a command ends: it prints its record, and `--fail-on` turns that into an exit status.

A gate never passes because nothing was judged.
"""

import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.shared import BAD_INPUT, GATE_TRIPPED, PROBE_FAILED, option
from cuecheck.core.errors import InputError, choices
from cuecheck.core.text import harmless

if TYPE_CHECKING:
    from cuecheck.results.comparison import ComparisonRecord
    from cuecheck.results.domains import DomainRecord
    from cuecheck.results.record import AuditRecord, ScanRecord

    AnyAudit = AuditRecord | ScanRecord
    AnyComparison = ComparisonRecord | DomainRecord

_GATES = ("shortcut", "relies", "inconclusive")

FailOn = Annotated[
    list[str] | None,
    option(
        "Results",
        "Exit with 1 on: shortcut, for one that the model uses; relies, for any flagged cue; or "
        "inconclusive, for doubt too.",
        metavar="VERDICT",
    ),
]

FailOnAmplified = Annotated[
    list[str] | None, option("Results", "Exit with 1 if any gap is: amplified.", metavar="VERDICT")
]


def gate(fail_on: Iterable[str], *, of_scan: bool = False) -> set[str]:
    """The verdicts that --fail-on stands for. Each also stops on all that is graver."""
    words = {word.strip() for entry in fail_on for word in entry.split(",")}
    for word in words - set(_GATES):
        raise InputError(f"An audit has no verdict '{word}' for --fail-on. {choices(word, _GATES)}")
    if of_scan and "shortcut" in words:
        raise InputError("A scan has no model to take a shortcut. Use --fail-on relies.")
    return set(_GATES[: max((_GATES.index(word) + 1 for word in words), default=0)])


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


def show(record: "AnyAudit | AnyComparison", folder: Path, as_json: bool) -> None:
    """Prints the record that is saved in `folder`, as JSON or in words."""
    from cuecheck.report.comparison.output import print_comparison
    from cuecheck.report.domains import print_domains
    from cuecheck.report.scan import print_scan
    from cuecheck.report.terminal import print_audit
    from cuecheck.results.domains import DomainRecord
    from cuecheck.results.record import AuditRecord, ScanRecord
    from cuecheck.results.store import to_json
    from cuecheck.workflows.saved import REPORT_FILE

    if as_json:
        sys.stdout.write(to_json(record))
    elif isinstance(record, AuditRecord):
        print_audit(record, folder / REPORT_FILE)
    elif isinstance(record, ScanRecord):
        print_scan(record, folder / REPORT_FILE)
    elif isinstance(record, DomainRecord):
        print_domains(record, folder / REPORT_FILE)
    else:
        print_comparison(record, folder / REPORT_FILE)


def finish_audit(
    record: "AnyAudit", folder: Path, as_json: bool, verdicts: Collection[str]
) -> None:
    """Prints an audit or a scan, and exits if it meets one of `verdicts` or anything failed."""
    show(record, folder, as_json)
    if verdicts:
        _apply_gate(record, verdicts)
    if record.failed_probes():
        raise typer.Exit(PROBE_FAILED)


def finish_comparison(record: "AnyComparison", folder: Path, as_json: bool, gated: bool) -> None:
    """Prints a comparison, and exits if the gate trips or anything failed."""
    from cuecheck.results.comparison import ComparisonRecord

    show(record, folder, as_json)
    if gated and isinstance(record, ComparisonRecord) and (tripped := record.amplified()):
        _stop(f"The gate is tripped by: {', '.join(tripped)}.", GATE_TRIPPED)
    if record.incomplete():
        raise typer.Exit(PROBE_FAILED)


def _apply_gate(record: "AnyAudit", verdicts: Collection[str]) -> None:
    """Exits with 2 if the record cannot be judged, and with 1 if it meets one of `verdicts`."""
    if obstacle := _obstacle(record, verdicts):
        _stop(f"Error: The gate cannot be judged. {obstacle}", BAD_INPUT)
    shortcuts = getattr(record, "shortcuts", ())
    kinds = ("relies", "offered") if "inconclusive" in verdicts else ("relies",)
    tripped = [one.probe for one in shortcuts if one.verdict in kinds]
    if tripped := list(dict.fromkeys(tripped + record.probes_with(verdicts))):
        _stop(f"The gate is tripped by: {', '.join(tripped)}.", GATE_TRIPPED)


def _obstacle(record: "AnyAudit", verdicts: Collection[str]) -> str | None:
    """Says why the gate cannot be judged, or returns None if it can."""
    from cuecheck.results import answer
    from cuecheck.results.record import AuditRecord

    skipped, used = len(record.images.skipped), record.images.used
    if answer.mostly_skipped(skipped, used):
        return (
            f"{skipped:,} of the {skipped + used:,} images could not be read. audit.json gives the "
            "reason for each; mend or remove them."
        )
    if isinstance(record, AuditRecord):
        if record.verdict is None and "relies" not in verdicts:
            return (
                "This audit was saved before there was a verdict. Repeat the audit, or use "
                "--fail-on relies."
            )
        if answer.guesses(record):
            return f"Accuracy cannot be told from guessing. {answer.guessing_advice(record)}"
    if not answer.judged(record):
        return (
            "Nothing that gives a verdict ran: all was skipped, failed, allowed or only measured. "
            "Mend what the report names, or add a probe that judges."
        )
    return None


def _stop(message: str, status: int) -> None:
    print(harmless(message, sys.stderr.encoding), file=sys.stderr)
    raise typer.Exit(status)
