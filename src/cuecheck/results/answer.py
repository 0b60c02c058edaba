"""What an audit says as a whole: the model's accuracy, the one verdict, and what prevents one."""

from collections.abc import Mapping
from typing import Literal, TypeVar

import numpy as np

from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.results.record import AuditRecord, ProbeResult, Results
from cuecheck.stats.measures import Share
from cuecheck.stats.rules import overall

Class = TypeVar("Class")

ACCURACY = Share(column="prediction", equals="label", worse="lower")
BALANCED_ACCURACY = ACCURACY.model_copy(update={"balance": "label"})

GUESSING_CAUSES = (
    "Likely causes: the class order (--classes), the normalisation (--mean, --std), "
    "the input size (--size, --crop), or untrained weights (--weights)."
)
_JUDGED = ("relies", "inconclusive", "clear")


def clean_table(audit: AuditRecord) -> Table:
    """Returns the model's answers on the unedited images."""
    clean = audit.arrays[audit.table]
    return Table({n: clean[n] for n in ("prediction", "label", "unit", "margin") if n in clean})


def class_names(audit: AuditRecord) -> list[str]:
    """Returns the names of the classes, indexed by label."""
    return [str(name) for name in audit.arrays[audit.table]["class_names"]]


def class_images(audit: AuditRecord) -> dict[str, int]:
    """Counts the images of each class that has any."""
    names, counts = class_names(audit), np.bincount(audit.arrays[audit.table]["label"])
    return {names[label]: int(counts[label]) for label in np.flatnonzero(counts)}


def rare_classes(images: Mapping[Class, int]) -> list[Class]:
    """The classes with at most half as many images as the commonest, rarest first."""
    most = max(images.values(), default=0)
    return sorted((name for name in images if 2 * images[name] <= most), key=images.__getitem__)


def chance(clean: Table, outputs: int) -> float:
    """The balanced accuracy of giving the same answers without looking at the images."""
    classes = np.unique(clean["label"])
    among_them = float(np.isin(clean["prediction"], classes).mean())
    return max(1 / outputs, among_them / len(classes) if len(classes) > 1 else 0)


def is_guessing(clean: Table, outputs: int) -> bool:
    """Whether accuracy cannot be told from guessing. `clean` has `label`, `prediction`, `unit`."""
    return (BALANCED_ACCURACY.estimate(clean).low or 0) <= chance(clean, outputs)


def guesses(audit: AuditRecord) -> bool:
    """Whether a saved audit's model may be guessing. An old record's table has to show it."""
    if audit.guessing is not None:
        return audit.guessing
    clean = clean_table(audit)
    return is_guessing(clean, len(audit.arrays[audit.table]["class_names"]))


def guessing_advice(audit: AuditRecord) -> str:
    """Says what to check when accuracy cannot be told from guessing."""
    accuracy, clean = audit.balanced_accuracy.value or 0, clean_table(audit)
    level = chance(clean, len(audit.arrays[audit.table]["class_names"]))
    if accuracy < level + 0.3 * (1 - level):
        return GUESSING_CAUSES
    units = counted(audit.subject.data.units, "independent image")
    return f"It scores well, but on only {units}. Add images, from more patients or other units."


def withhold_clear(result: ProbeResult) -> None:
    """Turns `clear` into `inconclusive`, since no edit can move a model that guesses."""
    for judgement in result.classes.values():
        if judgement.verdict == "clear":
            judgement.verdict = "inconclusive"
    if result.verdict in _JUDGED:
        result.verdict, result.cannot_clear = overall([result.verdict, "inconclusive"]), True


def judged(record: Results) -> list[str]:
    """The probes that ran and gave a verdict."""
    return record.probes_with(_JUDGED)


def unsettled(audit: AuditRecord) -> list[str]:
    """The probes that leave it open whether a cue in the data is a shortcut."""
    named = {name for one in audit.shortcuts for name in (one.probe, *one.symptoms)}
    return [
        name
        for name, result in audit.results.items()
        if result.status == "failed"
        or (result.verdict in ("relies", "inconclusive") and result.in_data and name not in named)
    ]


def sensitivities(audit: AuditRecord) -> list[str]:
    """The probes that flag a cue which the data lacks."""
    symptoms = {name for shortcut in audit.shortcuts for name in shortcut.symptoms}
    flagged = audit.probes_with(["relies"])
    return [name for name in flagged if not audit.results[name].in_data and name not in symptoms]


def mostly_skipped(skipped: int, used: int) -> bool:
    return skipped > used


def verdict_of(audit: AuditRecord) -> Literal["relies", "inconclusive", "clear"]:
    """Returns the verdict of the whole audit, once its shortcuts are known."""
    if any(shortcut.verdict == "relies" for shortcut in audit.shortcuts):
        return "relies"
    unread = mostly_skipped(len(audit.images.skipped), audit.images.used)
    in_doubt = audit.shortcuts or audit.guessing or unread or unsettled(audit) or not judged(audit)
    return "inconclusive" if in_doubt else "clear"
