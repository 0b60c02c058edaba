"""An audit as flat data: a row for each image, and a dictionary of numbers."""

import csv
import io
from typing import Any

import numpy as np

from cuecheck.core.cells import neutral
from cuecheck.results.record import AuditRecord
from cuecheck.stats.intervals import Estimate

_FLAGS = {-1: None, 0: False, 1: True}


def image_columns(audit: AuditRecord) -> dict[str, list[Any]]:
    """The columns of `images.csv`. A flag is None where it could not be told."""
    clean = audit.arrays[audit.table]
    columns = {
        "path": clean.get("path", clean["id"]).tolist(),
        **{name: clean["class_names"][clean[name]].tolist() for name in ("label", "prediction")},
    }
    flags = audit.arrays[audit.shortcut_table] if audit.shortcut_table else {}
    for number, key in enumerate(shortcut_keys(audit)):
        for name, heading in (("has", "has"), ("turns", "turns_on")):
            values = flags.get(f"{number}:{name}", np.full(len(clean["label"]), -1))
            columns[f"{heading}:{key}"] = [_FLAGS[value] for value in values.tolist()]
    return columns


def shortcut_keys(audit: AuditRecord) -> list[str]:
    """Each shortcut's key, numbered where two would share one."""
    keys = [shortcut.key for shortcut in audit.shortcuts]
    return [
        f"{key}.{keys[:n].count(key) + 1}" if key in keys[:n] else key for n, key in enumerate(keys)
    ]


def images_csv(audit: AuditRecord) -> str:
    columns, text = image_columns(audit), io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(
        [neutral(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def metrics(audit: AuditRecord) -> dict[str, float]:
    """Names use only the characters that MLflow accepts. Undefined figures are left out."""
    found: dict[str, Estimate] = {
        "accuracy": audit.accuracy,
        "balanced_accuracy": audit.balanced_accuracy,
    }
    counts = {"images": audit.images.used, "images_skipped": len(audit.images.skipped)}
    if audit.verdict:
        counts |= {f"verdict/{v}": audit.verdict == v for v in ("relies", "inconclusive", "clear")}
        for verdict in ("relies", "offered"):
            counts[f"shortcuts/{verdict}"] = sum(s.verdict == verdict for s in audit.shortcuts)
    for key, shortcut in zip(shortcut_keys(audit), audit.shortcuts, strict=True):
        found[f"shortcut/{key}/pull"] = shortcut.pull
        found[f"shortcut/{key}/accuracy_without"] = shortcut.accuracy_without
    for probe, result in audit.results.items():
        found |= {f"{probe}/{name}": estimate for name, estimate in result.estimates.items()}
    values = {**counts, **{name: estimate.value for name, estimate in found.items()}}
    return {
        "".join(c if c.isalnum() or c in "_-./" else "_" for c in name): float(value)
        for name, value in values.items()
        if value is not None
    }
