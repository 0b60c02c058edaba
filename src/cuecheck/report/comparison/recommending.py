"""Which row to recommend. Only validation audits come here, so the test figures stay unbiased."""

from collections.abc import Mapping
from statistics import fmean

from cuecheck.core.errors import listing
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.plugins import view_of
from cuecheck.report.comparison.matrix import Audits, Matrix, group_probe, matrix_of
from cuecheck.results.answer import (
    BALANCED_ACCURACY,
    class_images,
    class_names,
    clean_table,
    rare_classes,
)
from cuecheck.results.comparison import Row
from cuecheck.results.record import AuditRecord
from cuecheck.stats.changes import MARGIN, SAME, Reading, changes, read
from cuecheck.stats.measures import Measure

_RECALL_LOST = 2 * SAME  # of one class in two, which is SAME of balanced accuracy
_WORDS = {
    "worst_group_accuracy": "worst-group accuracy",
    "mean_group_accuracy": "mean group accuracy",
    "balanced_accuracy": "balanced accuracy",
}


def recommend(audits: Mapping[str, Audits], baseline: str) -> tuple[str | None, str]:
    """Picks a row that reduces a gap, amplifies none and does no harm, and says why."""
    if baseline not in audits or len(audits) < 2:
        return None, (
            "Choosing needs audits of validation images, for the baseline and another model. A "
            "model that was chosen on the test images would look better on them than it is."
        )
    matrix, first = matrix_of(audits, baseline), audits[baseline][0]
    where = f"On {counted(first.images.used, 'validation image')}"
    grouped = all(row.mean_group_accuracy.value is not None for row in matrix.rows.values())
    guard = "mean_group_accuracy" if grouped else "balanced_accuracy"
    helping = [name for name, row in matrix.rows.items() if row.having("reduced")]
    if not helping:
        unsettled = any(row.having("inconclusive") for row in matrix.rows.values())
        more = " More images or seeds may settle the inconclusive changes." if unsettled else ""
        return None, f"{where}, no model is shown to lean less on any cue.{more}"

    faults = {}
    for name in helping:
        row = matrix.rows[name]
        if (training := audits[name][0].subject.model.training) and training.unproven:
            faults[name] = "did not beat its control in Cuecheck's own trials"
        elif row.having("amplified"):
            faults[name] = f"amplifies {_titles(matrix, row.having('amplified'))}"
        elif row.failed_probes:
            faults[name] = f"was not measured by {listing(row.failed_probes)}"
        elif loss := _harm(audits[name], audits[baseline], grouped):
            faults[name] = f"loses {100 * loss:.1f} points of {_WORDS[guard]}"
        elif fault := _harm_to_rare_classes(audits[name], audits[baseline], grouped):
            faults[name] = fault
    sound = [name for name in helping if name not in faults]
    if not sound:
        told = "; ".join(f"{name} {fault}" for name, fault in list(faults.items())[:3])
        rest = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        return None, f"{where}, no model helps without doing harm: {told}{rest}."

    # The worst of groups with a handful of images each is mostly luck.
    probe = group_probe(first)
    thin = probe and view_of(probe).has_thin_groups(first.results[probe])
    merit = "worst_group_accuracy" if grouped and not thin else guard
    best = max(sound, key=lambda n: _value(matrix.rows[n], merit) - _remaining(matrix.rows[n]))
    row = matrix.rows[best]
    rank = (
        f"Of the {len(sound)} models that help without doing harm, it has the best "
        f"{_WORDS[merit]} once the gaps that remain are taken off."
        if len(sound) > 1
        else "No other model helps without doing harm."
    )
    if not grouped and (erased := _without_cue(first, first)):
        rank += f" {erased[1]}"
    return best, (
        f"{where}, {best} reduces {_titles(matrix, row.having('reduced'))}, is not shown to "
        f"make any other gap worse, and has a {_WORDS[merit]} of {_value(row, merit):.1%} against "
        f"{baseline}'s {_value(matrix.rows[baseline], merit):.1%}. {rank}"
    )


def _outcomes(audit: AuditRecord, baseline: AuditRecord, grouped: bool) -> tuple[Measure, Table]:
    """Returns the measure and the table to judge accuracy by, with any groups weighted equally.

    A model that gives up a shortcut loses accuracy on the images where the shortcut works.
    """
    if not grouped:
        erased = _without_cue(audit, baseline)
        return BALANCED_ACCURACY, erased[0] if erased else clean_table(audit)
    result = audit.results[group_probe(audit) or ""]
    return result.measures["mean_group_accuracy"], Table(audit.arrays[result.table or ""])


def _without_cue(audit: AuditRecord, baseline: AuditRecord) -> tuple[Table, str] | None:
    """Returns the answers with the baseline's shortcut taken out, if a probe saved those."""
    flagged = baseline.probes_with(["relies"])
    return next(filter(None, (view_of(p).without_cue(audit, baseline) for p in flagged)), None)


def _harm(seeds: Audits, baseline: Audits, grouped: bool) -> float:
    """Returns the accuracy lost if that is large, or smaller but sure, and otherwise zero."""
    after, before = (
        [r for a in side if (r := read(*_outcomes(a, baseline[0], grouped)))]
        for side in (seeds, baseline)
    )
    change = changes({0: (after, before)}, 0.95)[0]
    loss = -(change.value or 0.0)
    return loss if loss > SAME or (loss > MARGIN and (change.high or 0.0) < 0) else 0.0


def _harm_to_rare_classes(seeds: Audits, baseline: Audits, grouped: bool) -> str | None:
    """Describes a large loss of recall, sure for one rare class or in the mean of them all.

    Gains in common classes can hide it from any accuracy.
    """
    if not (classes := rare_classes(class_images(baseline[0]))):
        return None
    after, before = (_recalls(side, baseline[0], grouped) for side in (seeds, baseline))
    pairs = {name: (after[name], before[name]) for name in classes if name in after}
    moved = changes(pairs, 1 - 0.05 / len(classes))
    lost = {name: -(change.value or 0.0) for name, change in moved.items()}
    large = [name for name in lost if lost[name] > _RECALL_LOST]
    if large and fmean(lost.values()) <= _RECALL_LOST:
        large = [name for name in large if (moved[name].high or 0.0) < 0]
    if not large:
        return None
    worst = max(large, key=lost.__getitem__)
    return f"loses {100 * lost[worst]:.1f} points of recall of the rare class “{worst}”"


def _recalls(seeds: Audits, baseline: AuditRecord, grouped: bool) -> dict[str, list[Reading]]:
    found: dict[str, list[Reading]] = {}
    for audit in seeds:
        (measure, table), names = _outcomes(audit, baseline, grouped), class_names(audit)
        for label, own in table.split("label").items():
            if reading := read(measure, own):
                found.setdefault(names[label], []).append(reading)
    return found


def _value(row: Row, measure: str) -> float:
    return float(getattr(row, measure).value or 0.0)


def _remaining(row: Row) -> float:
    judged = [cell for cell in row.measures.values() if cell.verdict != "measured"]
    return fmean(max(cell.value or 0.0, 0.0) for cell in judged)


def _titles(matrix: Matrix, keys: list[str]) -> str:
    *most, last = (f"“{matrix.columns[key].title}”" for key in keys)
    return f"{', '.join(most)} and {last}" if most else last
