"""`--fail-on`: from a record to an exit status. A gate never passes because nothing was judged."""

import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.shared import BAD_INPUT, GATE_TRIPPED, option
from cuecheck.core.errors import InputError, choices
from cuecheck.core.text import harmless

if TYPE_CHECKING:
    from cuecheck.results.record import AuditRecord
    from cuecheck.results.scan import ScanRecord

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


def gate(fail_on: Iterable[str], *, of_scan: bool = False) -> set[str]:
    """The verdicts that --fail-on stands for. Each also stops on all that is graver."""
    words = {word.strip() for entry in fail_on for word in entry.split(",")}
    for word in words - set(_GATES):
        raise InputError(f"An audit has no verdict '{word}' for --fail-on. {choices(word, _GATES)}")
    if of_scan and "shortcut" in words:
        raise InputError("A scan has no model to take a shortcut. Use --fail-on relies.")
    return set(_GATES[: max((_GATES.index(word) + 1 for word in words), default=0)])


def apply_gate(record: "AuditRecord | ScanRecord", verdicts: Collection[str]) -> None:
    """Exits with 2 if the record cannot be judged, and with 1 if it meets one of `verdicts`."""
    if not verdicts:
        return
    if obstacle := _obstacle(record, verdicts):
        _stop(f"Error: The gate cannot be judged. {obstacle}", BAD_INPUT)
    shortcuts = getattr(record, "shortcuts", ())
    kinds = ("relies", "offered") if "inconclusive" in verdicts else ("relies",)
    tripped = [one.probe for one in shortcuts if one.verdict in kinds]
    if tripped := list(dict.fromkeys(tripped + record.probes_with(verdicts))):
        _stop(f"The gate is tripped by: {', '.join(tripped)}.", GATE_TRIPPED)


def _obstacle(record: "AuditRecord | ScanRecord", verdicts: Collection[str]) -> str | None:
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
