"""What a probe returns, and how it becomes estimates and verdicts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.results.record import Judgement, PerClass, ProbeResult
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule, Verdict, overall

EXAMPLES = "examples"  # the one exhibit that may hold the user's images
FILE = "file:"  # starts the name of an exhibit's array that is also saved as a file for users


def as_file(name: str, content: bytes) -> Arrays:
    """Makes a part of an exhibit that is also saved as the file `PROBE/name`.

    Only the exhibit `EXAMPLES` may name or show any of the user's images.
    """
    return {FILE + name: np.frombuffer(content, np.uint8)}


@dataclass(frozen=True)
class Ruling:
    """A class's verdict, where something other than its intervals settles it."""

    verdict: Verdict
    images: int
    images_needed: int | None = None


@dataclass(frozen=True)
class Finding:
    """Outcomes, and the measures to compute from them.

    `table` has the columns `id`, `unit` and `label`, and a row for each image. Classes are judged
    in one of two ways. Where each has its own edit, the table has a row for each image and class,
    `class_column` says which, and the measures and the rule apply to each class's rows. Where one
    edit serves all, `per_class` holds further measures and a further rule.
    """

    cue: str
    table: Table
    measures: Mapping[str, Measure]
    rule: Rule | None
    class_column: str | None = None
    exhibits: Mapping[str, Arrays] = field(default_factory=dict)  # one .npz file each
    details: Mapping[str, Any] = field(default_factory=dict)  # goes into audit.json
    per_class: PerClass | None = None
    notes: Sequence[str] = ()  # what was assumed or left out
    warnings: Sequence[str] = ()  # why the numbers may mislead
    doubts: Sequence[str] = ()  # warnings that rule out `clear`
    class_names: Sequence[str] = ()  # of the table's labels, if they are not the audited data's
    judged_on_others: bool = False  # a class is settled by more images of the other classes
    rulings: Mapping[int, Ruling] = field(default_factory=dict)  # a class here needs no rows
    # Whether the cue is in the images, or the labels of the classes that it gives away there.
    # Relying on a cue that is not is a sensitivity, and no shortcut.
    in_data: bool | Collection[int] = True


def judge(
    finding: Finding, class_names: Sequence[str], allowed: Collection[str] = ()
) -> ProbeResult:
    """Computes a finding's estimates and verdicts. An `allowed` cue is never flagged."""
    per_class = finding.per_class and finding.per_class.model_copy()
    rule, class_rule = finding.rule, per_class.rule if per_class else None
    kept = [whole and whole.without(allowed) for whole in (rule, class_rule)]
    excused = finding.cue in allowed or (bool(rule or class_rule) and not any(kept))
    if not excused:
        rule, class_rule = kept
    result = ProbeResult(
        status="ok",
        cue=finding.cue,
        measures=dict(finding.measures),
        rule=rule,
        class_column=finding.class_column,
        per_class=per_class,
        details=dict(finding.details),
        notes=list(finding.notes),
        warnings=[*finding.doubts, *finding.warnings],
        cannot_clear=bool(finding.doubts),
    )
    verdicts: list[Verdict] = []
    rules = 2 if rule and class_rule else 1  # which share the 5% between them
    table = finding.table
    if finding.class_column:
        result.estimates = {name: m.estimate(table) for name, m in finding.measures.items()}
        parts = table.split(finding.class_column)
        result.level = rule.level(len(parts)) if rule else None
        for index, rows in parts.items():
            own = int((rows["label"] == index).sum())
            evidence = rows.row_count - own if finding.judged_on_others else own
            judgement = _judgement(finding.measures, rule, result.level, rows, own, evidence)
            result.classes[class_names[index]] = judgement
    else:
        result.level = rule.level(rules) if rule else None
        images = len(np.unique(table["id"]))
        whole = _judgement(finding.measures, rule, result.level, table, images, images)
        result.estimates, result.judged = whole.estimates, whole.judged
        result.images_needed = whole.images_needed
        verdicts.append(whole.verdict)
        if per_class:
            per_class.rule = class_rule
            per_class.level = class_rule.level(rules * per_class.tested) if class_rule else None
            for index, rows in seen_by_each(table, per_class.outputs):
                result.classes[class_names[index]] = _judgement(
                    per_class.measures,
                    class_rule,
                    per_class.level,
                    rows,
                    int(rows["own"].sum()),
                    images,
                )
    for index, ruling in finding.rulings.items():
        blank = Judgement(
            verdict=ruling.verdict,
            estimates=dict.fromkeys((per_class or finding).measures, Estimate()),
            judged=dict.fromkeys(result.class_rule.above if result.class_rule else (), Estimate()),
        )
        measured = result.classes.get(class_names[index], blank)
        result.classes[class_names[index]] = measured.model_copy(update=asdict(ruling))
    if finding.doubts and rule:
        verdicts.append("inconclusive")
    result.verdict = overall(verdicts + [j.verdict for j in result.classes.values()])
    if excused:
        result.excuse()
    if isinstance(finding.in_data, bool):
        result.in_data = finding.in_data
    else:
        offered = (result.classes.get(class_names[index]) for index in finding.in_data)
        result.in_data = any(j and j.verdict != "clear" for j in offered)
    return result


def seen_by_each(table: Table, outputs: Sequence[int]) -> Iterator[tuple[int, Table]]:
    """Yields the table with each output in turn as its `target`."""
    for index in outputs:
        target = np.full(table.row_count, index)
        yield index, table.with_columns(target=target, own=table["label"] == index)


def _judgement(
    measures: Mapping[str, Measure],
    rule: Rule | None,
    level: float | None,
    table: Table,
    images: int,
    evidence: int,
) -> Judgement:
    estimates = {name: measure.estimate(table) for name, measure in measures.items()}
    if rule is None or level is None:
        return Judgement(verdict="measured", estimates=estimates, images=images)
    judged = {name: measures[name].estimate(table, level) for name in rule.above}
    verdict = rule.verdict(judged)
    needed = rule.images_needed(judged, evidence) if verdict == "inconclusive" else None
    return Judgement(
        verdict=verdict, estimates=estimates, judged=judged, images=images, images_needed=needed
    )
