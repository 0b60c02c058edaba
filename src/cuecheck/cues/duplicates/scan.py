"""The `duplicates` scan."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.files import Arrays, printable
from cuecheck.core.table import Table
from cuecheck.core.text import escape_formula, quote_formula
from cuecheck.cues.duplicates.view import DuplicatesDetails, HeldOutSplit
from cuecheck.data.imageset import SPLIT, UNIT_NAME
from cuecheck.plugins import register
from cuecheck.results.finding import EXAMPLES, as_file
from cuecheck.results.record import ProbeResult
from cuecheck.scanning.survey import ScanFinding, Survey, Views
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Rule

Flags = NDArray[np.bool_]

_SHOWN = 8
_HELD_OUT = "held-out.csv"


@register("duplicates", revision=1)
@dataclass(frozen=True)
class DuplicatesScan:
    """Finds exact and near copies, and units such as patients, shared across splits or labels.

    If training and test images overlap, a model can score well from memory. If two copies have
    different labels, one of the labels is wrong.
    """

    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The share of images that may be involved unflagged.")
    ] = 0.0
    one_label_a_unit: Annotated[
        bool, Field(description="Also flag a unit with several labels, as a patient may well have.")
    ] = False

    def describe(self, views: Views) -> Arrays:
        return {}  # every scan needs the copies for its folds, so the survey finds them

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        table = survey.images.table
        copy, units = table["copy"], table.codes("unit")
        splits = np.where(table[SPLIT] == "", -1, table.codes(SPLIT))
        found = {
            "copies": np.bincount(copy)[copy] > 1,
            "copies_across_splits": _spans(copy, splits),
            "copies_across_labels": _spans(copy, table["label"]),
            "units_across_splits": _spans(units, splits),
            "units_across_labels": _spans(units, table["label"]),
        }
        judged = ["copies_across_splits", "copies_across_labels", "units_across_splits"]
        judged += ["units_across_labels"] * self.one_label_a_unit
        # Every image is looked at, so a share has no sampling error.
        shares = {name: float(flags.mean()) for name, flags in found.items()}
        estimates = {name: Estimate(value=x, low=x, high=x) for name, x in shares.items()}
        exact = np.bincount(table.codes("digest"))[table.codes("digest")] > 1
        leaked = found["copies_across_splits"] | found["units_across_splits"]
        held_out = table[SPLIT] == survey.pool.held_out
        result = ProbeResult(
            status="ok",
            verdict="relies" if any(shares[name] > self.tolerance for name in judged) else "clear",
            estimates=estimates,
            judged={name: estimates[name] for name in judged},
            rule=Rule(above=dict.fromkeys(judged, self.tolerance), takes="any"),
            details=DuplicatesDetails(
                images={name: int(flags.sum()) for name, flags in found.items()},
                exact_copies=int(exact.sum()),
                held_out=HeldOutSplit(
                    split=survey.pool.held_out,
                    images=int(held_out.sum()),
                    shared=int((leaked & held_out).sum()),
                ),
            ).model_dump(exclude_unset=True),
        )
        if len(np.unique(splits[splits >= 0])) < 2:
            result.notes.append("The data has one split. Scan all splits together to find leaks.")
        if not (table[UNIT_NAME] != "").any():
            result.notes.append(
                "No units are named. A manifest's unit column finds shared patients."
            )
        shown: Arrays = {}
        listed = np.logical_or.reduce(list(found.values()))
        if survey.pictured and listed.any():
            shown = _pairs(survey, found) | as_file("shared.csv", _shared(survey, found, listed))
        settles = survey.pictured and (leaked & held_out).any()
        if settles:
            shown |= as_file(_HELD_OUT, _held_out(survey, held_out, leaked))
        return ScanFinding(
            result,
            Table({"row": np.arange(table.row_count, dtype=np.int32), **found}),
            ["--probe", "groups"] if settles else [],
            {EXAMPLES: shown} if shown else {},
            _HELD_OUT if settles else None,
        )


def _spans(sets: NDArray[Any], values: NDArray[Any]) -> Flags:
    """Whether each row's set holds several of `values`. A negative one is unknown."""
    known, width = values >= 0, max(int(values.max()) + 1, 1)
    cells = np.unique(sets[known] * width + values[known])
    return np.asarray(np.bincount(cells // width, minlength=sets.max() + 1)[sets] > 1)


def _pairs(survey: Survey, found: dict[str, Flags]) -> Arrays:
    """Two images of each of a few sets of copies, those that cross a label or a split first."""
    table = survey.images.table
    kinds = ("copies_across_labels", "copies_across_splits", "copies")
    firsts = [k for kind in kinds for k in np.unique(table["copy"][found[kind]])[:_SHOWN].tolist()]
    rows = []
    for first in list(dict.fromkeys(firsts))[:_SHOWN]:
        others = np.flatnonzero(table["copy"] == first)[1:]
        differ = sum(table[name][others] != table[name][first] for name in ("label", SPLIT))
        rows += [first, others[np.argmax(differ)]]
    if not rows:
        return {}
    return {**survey.gallery(np.array(rows)), "rows": np.array(rows)}


def _shared(survey: Survey, found: dict[str, Flags], listed: Flags) -> bytes:
    """The CSV file of every image that has a copy, or whose unit spans splits or labels."""
    table, names = survey.images.table, survey.images.class_names
    rows = np.flatnonzero(listed)
    lines = (
        [
            table["path"][row],
            names[table["label"][row]],
            table[SPLIT][row],
            table[UNIT_NAME][row],
            table["copy"][row] if found["copies"][row] else "",
            " ".join(name for name, flags in found.items() if flags[row]),
        ]
        for row in rows[np.lexsort((table["copy"][rows], table["group"][rows]))]
    )
    return _csv(["path", "label", "split", "unit", "copy_set", "shared"], lines, quote_formula)


def _held_out(survey: Survey, held_out: Flags, leaked: Flags) -> bytes:
    """A manifest whose one attribute says if another split holds the image or its unit."""
    table, names = survey.images.table, survey.images.class_names
    lines = (
        [
            Path(survey.images.place(table["path"][row])).absolute(),
            names[table["label"][row]],
            table["group"][row],
            "yes" if leaked[row] else "no",
        ]
        for row in np.flatnonzero(held_out)
    )
    return _csv(["path", "label", "unit", "in_another_split"], lines, escape_formula)


def _csv(
    headings: Sequence[str], lines: Iterable[Sequence[object]], guard: Callable[[str], str]
) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(headings)
    for line in lines:
        writer.writerow(guard(str(cell)) for cell in line)
    return printable(text.getvalue()).encode()
