"""`--fail-on`: from a record to an exit status."""

import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.shared import GATE_TRIPPED, option
from cuecheck.core.errors import InputError, choices

if TYPE_CHECKING:
    from cuecheck.results.record import Results

_GATES = ("relies", "inconclusive")

FailOn = Annotated[
    list[str] | None,
    option(
        "Results", "Exit with 1 on this verdict: relies, or inconclusive too.", metavar="VERDICT"
    ),
]


def gate(fail_on: Iterable[str]) -> set[str]:
    """The verdicts that --fail-on stands for. A gate on doubt also stops certain reliance."""
    verdicts = {word.strip() for entry in fail_on for word in entry.split(",")}
    for word in verdicts - set(_GATES):
        raise InputError(f"An audit has no verdict '{word}' for --fail-on. {choices(word, _GATES)}")
    return verdicts and verdicts | {"relies"}


def apply_gate(record: "Results", verdicts: Collection[str]) -> None:
    if tripped := record.probes_with(verdicts):
        print(f"The gate is tripped by: {', '.join(tripped)}.", file=sys.stderr)
        raise typer.Exit(GATE_TRIPPED)
