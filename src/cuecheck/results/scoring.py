"""How well each row does the task itself, by measures that a rare class cannot hide in."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from cuecheck.core.table import Table
from cuecheck.results.record import AuditRecord
from cuecheck.stats.measures import Share

Class = TypeVar("Class")

RIGHT = Share(column="prediction", equals="label", worse="lower")
BALANCED = RIGHT.model_copy(update={"balance": "label"})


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
