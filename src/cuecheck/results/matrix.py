"""From each row's audits to its cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cuecheck.results.columns import columns_of, reading_of
from cuecheck.results.comparison import Cell, Column, Row
from cuecheck.results.record import AuditRecord
from cuecheck.stats.changes import (
    ChangeVerdict,
    Reading,
    changes,
    mean_rate,
    mean_value,
    over_images,
    verdict_of,
)
from cuecheck.stats.intervals import Estimate

Audits = Sequence[AuditRecord]  # one for each training seed

BELOW_ZERO = "Much of this change lies below zero, where a gap shows no reliance."
COLLAPSED = "The loss of accuracy alone could explain this fall."
TOLERATED = "Both values are within the probe's tolerance, where sound models differ too."
ANY_INK = "The excess did not rise with it, so any ink over the object may do as much."

NO_CHANGE = Estimate(value=0.0, low=0.0, high=0.0)


@dataclass(frozen=True)
class Matrix:
    columns: dict[str, Column]
    rows: dict[str, Row]
    level: float
    left_out: dict[str, list[str]]  # probes, with the rows that lack them


def matrix_of(audits: Mapping[str, Audits], baseline: str) -> Matrix:
    left_out = _left_out(audits, baseline)
    columns = {
        key: column
        for key, column in columns_of(audits[baseline][0]).items()
        if column.probe not in left_out
    }
    level = 1 - 0.05 / max(sum(column.judged for column in columns.values()), 1)
    readings: dict[tuple[str, str], list[Reading]] = {}
    classes: dict[tuple[str, str], list[str]] = {}
    for name, seeds in audits.items():
        for key, column in columns.items():
            found = [pair for audit in seeds if (pair := reading_of(audit, column))]
            if len(found) == len(seeds):
                readings[name, key] = [reading for reading, _ in found]
                classes[name, key] = [worst for _, worst in found if worst is not None]
    columns = {key: column for key, column in columns.items() if (baseline, key) in readings}
    pairs = {
        (name, key): (after, readings[baseline, key])
        for (name, key), after in readings.items()
        if name != baseline and key in columns
    }
    moved = changes(pairs, level)

    rows = {name: _row(seeds) for name, seeds in audits.items()}
    kept = {name: _skill_kept(seeds, audits[baseline]) for name, seeds in audits.items()}
    for key, column in columns.items():
        start = over_images(readings[baseline, key], (), 0.95)
        before = mean_value(readings[baseline, key])
        distinct = (start.low or 0) > 0 or (start.high or 0) < 0
        for name, row in rows.items():
            cell = row.measures[key] = Cell(
                baseline=before, value=None, ratio=None, change=Estimate(), verdict="inconclusive"
            )
            if after := readings.get((name, key)):
                cell.value = value = mean_value(after)
                alike = distinct and (value >= 0) == (before > 0)
                cell.ratio = value / before if alike else None
                cell.change = moved.get((name, key), NO_CHANGE)
                cell.verdict, cell.note = judge_change(
                    cell.change, before, value, kept[name], column.tolerance
                )
                cell.seeds, cell.classes = [r.value for r in after], classes[name, key]
            if not column.judged:
                cell.verdict, cell.note = "measured", None
            result = audits[name][0].results.get(column.probe)
            cell.trained_on_edit = bool(
                (row.training and column.probe in row.training.probe_edits)
                or (result and result.details.get("same_generator"))
            )
    for row in rows.values():
        gap, excess = (row.measures.get(f"watermark.{name}") for name in ("gap", "excess"))
        if gap and excess and gap.verdict == "amplified" != excess.verdict:
            gap.verdict, gap.note = "inconclusive", ANY_INK
    return Matrix(columns, rows, level, left_out)


def judge_change(
    change: Estimate, before: float, after: float, skill_kept: float, tolerance: float | None = None
) -> tuple[ChangeVerdict, str | None]:
    """A change must still count without its part below zero, and that due to lost accuracy."""
    verdict = verdict_of(change)
    if verdict not in ("reduced", "amplified"):
        return verdict, None
    if tolerance is not None and max(before, after) <= tolerance:
        return "inconclusive", TOLERATED
    below_zero = min(before, 0) - min(after, 0)
    if verdict_of(change, below_zero) != verdict:
        return "inconclusive", BELOW_ZERO
    guessed = (1 - skill_kept) * before
    if verdict == "reduced" and verdict_of(change, below_zero + guessed) != verdict:
        return "inconclusive", COLLAPSED
    return verdict, None


def group_accuracy(seeds: Audits, measure: str) -> Estimate:
    results = [audit.results.get("groups") for audit in seeds]
    return mean_rate([r.estimates.get(measure, Estimate()) if r else Estimate() for r in results])


def _skill_kept(seeds: Audits, baseline: Audits) -> float:
    """The share of the baseline's accuracy above chance that is left, by the kindest measure.

    A model that guesses on a share of the images loses that share of every gap.
    """

    def accuracies(audits: Audits) -> list[float | None]:
        grouped = (group_accuracy(audits, m) for m in ("mean_group_accuracy", "id_accuracy"))
        return [e.value for e in (mean_rate([a.balanced_accuracy for a in audits]), *grouped)]

    subject = baseline[0].subject
    chance = 1 / (len(subject.classes) if len(subject.classes) > 1 else subject.model.outputs)
    shares = [
        1.0 if after >= before else (after - chance) / (before - chance)
        for after, before in zip(accuracies(seeds), accuracies(baseline), strict=True)
        if after is not None and before is not None and after > chance + 0.1 * (1 - chance)
    ]
    return max(shares, default=0.0)


def _left_out(audits: Mapping[str, Audits], baseline: str) -> dict[str, list[str]]:
    """A probe that crashed in one row costs only that row its cells, unless it is the baseline."""
    everyone = [audit for seeds in audits.values() for audit in seeds]
    ran = sorted({p for audit in everyone for p, r in audit.results.items() if r.status == "ok"})

    def lacks(name: str, probe: str) -> bool:
        usable = ("ok",) if name == baseline else ("ok", "failed")
        results = [audit.results.get(probe) for audit in audits[name]]
        return any(result is None or result.status not in usable for result in results)

    lacking = {probe: [name for name in audits if lacks(name, probe)] for probe in ran}
    return {probe: names for probe, names in lacking.items() if names}


def _row(seeds: Audits) -> Row:
    model = seeds[0].subject.model
    return Row(
        failed_probes={
            probe: audit.results[probe].reason or ""
            for audit in seeds
            for probe in sorted(audit.failed_probes())
        },
        model=model.source,
        seeds=len(seeds),
        accuracy=mean_rate([audit.accuracy for audit in seeds]),
        balanced_accuracy=mean_rate([audit.balanced_accuracy for audit in seeds]),
        mean_group_accuracy=group_accuracy(seeds, "mean_group_accuracy"),
        worst_group_accuracy=group_accuracy(seeds, "worst_group_accuracy"),
        training=model.training,
    )
