"""How well each row does the task itself, by measures that a rare class cannot hide in."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from cuecheck.core.table import Table
from cuecheck.results.comparison import Row
from cuecheck.results.matrix import NO_CHANGE, Audits
from cuecheck.results.record import AuditRecord
from cuecheck.stats.changes import Reading, changes, mean_rate, over_images, read
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Share
from cuecheck.stats.ranking import read_auroc

Class = TypeVar("Class")
_Key = tuple[str, str]  # a score, and the class if it is a recall

_RIGHT = Share(column="prediction", equals="label", worse="lower")
BALANCED = _RIGHT.model_copy(update={"balance": "label"})
_BALANCED, _AUROC = ("balanced", ""), ("auroc", "")


def clean_table(audit: AuditRecord) -> Table:
    clean = audit.arrays[audit.table]
    return Table({n: clean[n] for n in ("prediction", "label", "unit", "margin") if n in clean})


def class_names(audit: AuditRecord) -> list[str]:
    """By label."""
    return [str(name) for name in audit.arrays[audit.table]["class_names"]]


def class_images(audit: AuditRecord) -> dict[str, int]:
    names, counts = class_names(audit), np.bincount(audit.arrays[audit.table]["label"])
    return {names[label]: int(counts[label]) for label in np.flatnonzero(counts)}


def rare(images: Mapping[Class, int]) -> list[Class]:
    """The classes with at most half as many images as the commonest, rarest first."""
    most = max(images.values(), default=0)
    return sorted((name for name in images if 2 * images[name] <= most), key=images.__getitem__)


def add_scores(rows: Mapping[str, Row], audits: Mapping[str, Audits], baseline: str) -> None:
    """Gives each audited row its recalls and AUROC, and their changes from the baseline's."""
    before = _readings(audits[baseline])
    for name, seeds in audits.items():
        row = rows[name]
        if name == baseline:
            after, moved = before, dict.fromkeys(before, NO_CHANGE)
        else:
            after = _readings(seeds)
            pairs = {key: (after[key], before[key]) for key in after if key in before}
            moved = {key: _bounded(change) for key, change in changes(pairs, 0.95).items()}
        values = {
            key: mean_rate([over_images([reading], (), 0.95) for reading in readings])
            for key, readings in after.items()
        }
        row.balanced_accuracy_change = moved[_BALANCED]
        row.auroc, row.auroc_change = (each.get(_AUROC, Estimate()) for each in (values, moved))
        row.recall, row.recall_change = (
            {subject: found for (score, subject), found in each.items() if score == "recall"}
            for each in (values, moved)
        )


def _readings(seeds: Audits) -> dict[_Key, Sequence[Reading]]:
    found: dict[_Key, list[Reading]] = {}
    for audit in seeds:
        table, names = clean_table(audit), class_names(audit)
        readings = {
            _BALANCED: read(BALANCED, table),
            _AUROC: read_auroc(table, "margin") if "margin" in table else None,
            **{("recall", names[k]): read(_RIGHT, own) for k, own in table.split("label").items()},
        }
        for key, reading in readings.items():
            if reading:
                found.setdefault(key, []).append(reading)
    return {key: each for key, each in found.items() if len(each) == len(seeds)}


def _bounded(change: Estimate) -> Estimate:
    """The spread between a few seeds can stretch an interval past what a rate can change by."""
    low, high = max(change.low or 0.0, -1.0), min(change.high or 0.0, 1.0)
    return Estimate(value=change.value, low=low, high=high)
