"""From each row's audits to the comparison's columns and cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cuecheck.core.table import Table
from cuecheck.plugins import view_of
from cuecheck.results.comparison import Cell, Column, Row
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared
from cuecheck.stats.changes import (
    ChangeVerdict,
    Reading,
    changes,
    mean_rate,
    mean_value,
    over_images,
    read,
    verdict_of,
)
from cuecheck.stats.intervals import Estimate

Audits = Sequence[AuditRecord]  # one for each training seed

BELOW_ZERO = "Much of this change lies below zero, where a gap shows no reliance."
COLLAPSED = "The loss of accuracy alone could explain this fall."
TOLERATED = "Both values are within the probe's tolerance, where sound models differ too."

NO_CHANGE = Estimate(value=0.0, low=0.0, high=0.0)


def identical(one: Audits, other: Audits) -> bool:
    """Whether two rows hold the same models, which no further image or seed could tell apart."""

    def traits(audit: AuditRecord) -> object:
        # A function has no weights to fingerprint, so its outputs count too.
        model, clean = audit.subject.model, audit.arrays[audit.table]
        outputs = (clean[name].tobytes() for name in ("prediction", "score") if name in clean)
        return model.fingerprint, model.preprocessing, *model.signature, *outputs

    return set(map(traits, one)) == set(map(traits, other))


def columns_of(audit: AuditRecord) -> dict[str, Column]:
    """Returns a column for each cue that the audit measured, by `PROBE.MEASURE`."""
    found = {}
    ran = [probe for probe, result in audit.results.items() if result.status == "ok"]
    for probe in sorted(ran, key=lambda name: view_of(name).position):
        result = audit.results[probe]
        own, limits = view_of(probe).columns(result), result.class_rule
        for measure, shown in (_plain_columns(probe, result) if own is None else own).items():
            tolerance = limits.above.get(measure) if limits and shown.worst_class else None
            excused = result.allowed or measure.partition(":")[2] in audit.plan.allowed
            column = Column(
                probe=probe,
                measure=measure,
                title=shown.title,
                meaning=shown.meaning,
                worst_class=shown.worst_class,
                tolerance=tolerance if shown.tolerance is None else shown.tolerance,
                judged=shown.judged and not excused,
            )
            if reading_of(audit, column):
                found[f"{probe}.{measure}"] = column
    return found


def _plain_columns(probe: str, result: ProbeResult) -> dict[str, Compared]:
    """Makes columns of the measures that a probe's rules judge, if its view names none."""
    whole = result.rule.above if result.rule and not result.class_column else {}
    by_class = result.class_rule.above if result.class_rule else {}
    return {
        name: Compared(
            f"{probe} {name}", f"The measure {name} of the {probe} probe.", name not in whole
        )
        for name in (*whole, *by_class)
    }


def reading_of(audit: AuditRecord, column: Column) -> tuple[Reading, str | None] | None:
    """Returns the audit's value and the class that it is read at, or None if it is undefined."""
    result = audit.results.get(column.probe)
    if result is None or result.table is None:
        return None
    table = Table(audit.arrays[result.table])
    if not column.worst_class:
        measure = result.measures.get(column.measure)
        reading = read(measure, table) if measure else None
        return (reading, None) if reading else None

    names = audit.arrays[audit.table]["class_names"].tolist()
    view = view_of(column.probe)
    sizes = {
        name: size
        for name, size in view.class_sizes(result, column.measure).items()
        if size is not None and name in names
    }
    if not sizes:
        return None
    worst = max(sizes, key=sizes.__getitem__)
    index = names.index(worst)
    if result.class_column:
        table = table.select(table[result.class_column] == index)
    else:
        own = table["label"] == index
        table = table.with_columns(target=np.full(table.row_count, index), own=own)
    measures = view.class_measures(result, column.measure)
    readings = [found for m in measures if (found := read(m, table))]
    if not readings:
        return None
    least = min(readings, key=lambda reading: reading.value)
    tested = result.per_class.tested if result.per_class else len(result.classes)
    return replace(least, candidates=least.candidates * tested), worst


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
    same = {name for name, seeds in audits.items() if identical(seeds, audits[baseline])}
    pairs = {
        (name, key): (after, readings[baseline, key])
        for (name, key), after in readings.items()
        if name not in same and key in columns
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
                or (result and view_of(column.probe).trained_on_edit(result))
            )
    for probe in dict.fromkeys(column.probe for column in columns.values()):
        own = {key: column.measure for key, column in columns.items() if column.probe == probe}
        for row in rows.values():
            view_of(probe).review({measure: row.measures[key] for key, measure in own.items()})
    return Matrix(columns, rows, level, left_out)


def judge_change(
    change: Estimate, before: float, after: float, skill_kept: float, tolerance: float | None = None
) -> tuple[ChangeVerdict, str | None]:
    """Returns a change's verdict, and a note if that is weaker than its interval says.

    A change must still count without its part below zero, and without that due to lost accuracy.
    """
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


def group_probe(audit: AuditRecord) -> str | None:
    """Names the probe that measured accuracy in each group, if one did."""
    return next((n for n, r in audit.results.items() if "mean_group_accuracy" in r.measures), None)


def group_accuracy(seeds: Audits, measure: str) -> Estimate:
    results = [audit.results.get(group_probe(audit) or "") for audit in seeds]
    return mean_rate([r.estimates.get(measure, Estimate()) if r else Estimate() for r in results])


def _skill_kept(seeds: Audits, baseline: Audits) -> float:
    """Returns the share left of the baseline's accuracy above chance, by the kindest measure.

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
    """Returns the probes that cannot be compared, with the rows that lack each.

    A probe that crashed in one row costs only that row its cells, unless it is the baseline.
    """
    everyone = [audit for seeds in audits.values() for audit in seeds]
    ran = sorted({p for audit in everyone for p, r in audit.results.items() if r.status == "ok"})

    def lacks(name: str, probe: str) -> bool:
        usable = ("ok",) if name == baseline else ("ok", "failed")
        results = [audit.results.get(probe) for audit in audits[name]]
        return any(result is None or result.status not in usable for result in results)

    lacking = {probe: [name for name in audits if lacks(name, probe)] for probe in ran}
    return {probe: names for probe, names in lacking.items() if names}


def _row(seeds: Audits) -> Row:
    model, verdicts = seeds[0].subject.model, [audit.verdict for audit in seeds]
    used = (one.sentence for audit in seeds for one in audit.shortcuts if one.verdict == "relies")
    return Row(
        verdict=min(verdicts, key=("relies", None, "inconclusive", "clear").index),
        shortcuts=list(dict.fromkeys(used)),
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
