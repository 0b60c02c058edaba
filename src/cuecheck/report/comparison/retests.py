"""The cues that `mitigate` tested again on every row, from the tables in the rows' audits."""

from collections.abc import Mapping, Sequence

from cuecheck.core.table import Table
from cuecheck.report.comparison.matrix import NO_CHANGE, Audits, identical, judge_change
from cuecheck.results.answer import class_names
from cuecheck.results.comparison import Example, RetestCell, RetestedCue
from cuecheck.results.record import AuditRecord, Retest
from cuecheck.stats import retests
from cuecheck.stats.changes import ChangeVerdict, changes, mean_value, read, with_seeds
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.retests import EQUALISED_ACCURACY

TOLERANCE = 0.1  # the pull, or the shift, that sound models show too
_LEAST_FALL = 0.25  # of the original's figure; a paired test can be sure of a trifle


def original_of(audits: Mapping[str, Audits]) -> str | None:
    """Names the row in which the cues were found, if just one of the rows is that."""
    rows = [n for n, own in audits.items() if (part := own[0].mitigation) and part.is_original]
    return rows[0] if len(rows) == 1 else None


def retests_in(audit: AuditRecord) -> Sequence[Retest]:
    return audit.mitigation.retests if audit.mitigation else ()


def table_of(audit: AuditRecord, cue: Retest) -> Table | None:
    """Returns the audit's table for that very edit of those very images, if it has one."""
    own = next((one for one in retests_in(audit) if one.fingerprint == cue.fingerprint), None)
    return None if own is None else Table(audit.arrays[own.table])


def retested(audits: Mapping[str, Audits], original: str) -> dict[str, RetestedCue]:
    """Sets every row against `original` on each cue, by the cue's key."""
    first, found = audits[original][0], {}
    names, level = class_names(first), 1 - 0.05 / max(len(retests_in(first)), 1)
    for cue in retests_in(first):
        tables = {}
        for name, seeds in audits.items():
            own = [table for audit in seeds if (table := table_of(audit, cue)) is not None]
            if len(own) == len(seeds):
                tables[name] = own
        if original not in tables:
            continue
        rows = {name: _cell(own, names) for name, own in tables.items()}
        for name, cell in rows.items():
            if not identical(audits[name], audits[original]):
                _judge(cell, rows[original], tables[name], tables[original], level)
        signs = tables[original][0]["sign"]
        found[cue.key] = RetestedCue(
            **cue.model_dump(include={"fingerprint", "verdict", "sentence", "change", "classes"}),
            images=int((signs != 0).sum()),
            added=bool((signs > 0).any()),
            removed=bool((signs < 0).any()),
            rows=rows,
            examples=[_example(tables, original, row, names) for row in cue.shown],
        )
    return found


def _example(
    tables: Mapping[str, Sequence[Table]], original: str, row: int, names: Sequence[str]
) -> Example:
    answers = {
        name: [names[own[0][column][row]] for column in ("clean", "edited")]
        for name, own in tables.items()
    }
    return Example(label=names[tables[original][0]["label"][row]], answers=answers)


def _cell(seeds: Sequence[Table], names: Sequence[str]) -> RetestCell:
    by_class = [table.split("label") for table in seeds]
    return RetestCell(
        pull=_mean([retests.pull(table) for table in seeds], -1),
        shift=retests.shift_change(seeds, []),
        accuracy=_mean([retests.equalised_accuracy(table) for table in seeds]),
        recall={
            names[label]: _mean([retests.equalised_accuracy(own[label]) for own in by_class])
            for label in by_class[0]
        },
        pull_change=NO_CHANGE,
        shift_change=NO_CHANGE,
        accuracy_change=NO_CHANGE,
        verdict="unchanged",
    )


def _mean(estimates: Sequence[Estimate], least: float = 0.0) -> Estimate:
    """Averages a figure over seeds, with an interval that includes their spread."""
    if any(one.value is None for one in estimates):
        return Estimate()
    ends = {e: [getattr(one, e) for one in estimates] for e in ("value", "low", "high")}
    mean = Estimate(**{end: sum(values) / len(values) for end, values in ends.items()})
    wide = with_seeds(mean, [ends["value"]], 0.95)
    return Estimate(value=wide.value, low=max(wide.low or 0, least), high=min(wide.high or 0, 1))


def _judge(
    cell: RetestCell, first: RetestCell, own: Sequence[Table], before: Sequence[Table], level: float
) -> None:
    """Fills in the cell's changes from the original's, and its verdict."""
    pulls, accuracies = (
        [[reading for table in side if (reading := reader(table))] for side in (own, before)]
        for reader in (retests.read_pull, lambda table: read(EQUALISED_ACCURACY, table))
    )
    cell.accuracy_change = changes({0: (accuracies[0], accuracies[1])}, 0.95)[0]
    cell.shift_change = retests.shift_change(own, before, level)
    cell.pull_change, by_pull = Estimate(), "inconclusive"
    if all(pulls):
        cell.pull_change = changes({0: (pulls[0], pulls[1])}, level)[0]
        by_pull = _verdict(cell.pull_change, mean_value(pulls[1]), mean_value(pulls[0]))
    by_shift = _verdict(cell.shift_change, first.shift.value or 0, cell.shift.value or 0)
    verdicts = {by_pull, by_shift}
    if {"reduced", "amplified"} <= verdicts:
        cell.verdict = "inconclusive"
    else:
        order: tuple[ChangeVerdict, ...] = ("amplified", "reduced", "unchanged", "inconclusive")
        cell.verdict = next(verdict for verdict in order if verdict in verdicts)


def _verdict(change: Estimate, before: float, after: float) -> ChangeVerdict:
    verdict, _ = judge_change(change, before, after, 1.0, TOLERANCE)
    slight = abs(after - before) < _LEAST_FALL * before
    return "inconclusive" if slight and verdict in ("reduced", "amplified") else verdict
