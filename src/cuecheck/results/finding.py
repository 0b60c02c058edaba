"""What a probe returns, and how it becomes estimates and verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.results.record import Judgement, ProbeResult
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule, overall


@dataclass(frozen=True)
class Finding:
    """Outcomes, and the measures to compute from them.

    `table` has the columns `id`, `unit` and `label`, and a row for each image. With a
    `class_column` it has a row for each image and class tested on it; the measures are then
    also computed on each class's rows, and the rule judges the classes one by one.
    """

    cue: str
    table: Table
    measures: Mapping[str, Measure]
    rule: Rule | None
    class_column: str | None = None
    exhibits: Mapping[str, Arrays] = field(default_factory=dict)  # one .npz file each
    details: Mapping[str, Any] = field(default_factory=dict)  # goes into audit.json


def judge(finding: Finding, class_names: Sequence[str]) -> ProbeResult:
    table, rule = finding.table, finding.rule
    result = ProbeResult(
        status="ok",
        cue=finding.cue,
        measures=dict(finding.measures),
        rule=rule,
        class_column=finding.class_column,
        details=dict(finding.details),
    )
    if finding.class_column is None:
        result.level = rule.level(1) if rule else None
        whole = _judgement(finding, table, result.level, table.row_count)
        result.verdict, result.estimates = whole.verdict, whole.estimates
        result.judged, result.images_needed = whole.judged, whole.images_needed
        return result

    tested = table[finding.class_column]
    classes = np.unique(tested)
    result.level = rule.level(len(classes)) if rule else None
    for index in classes:
        rows = table.select(np.flatnonzero(tested == index))
        images = int((rows["label"] == index).sum())
        result.classes[class_names[index]] = _judgement(finding, rows, result.level, images)
    result.estimates = {name: m.estimate(table) for name, m in finding.measures.items()}
    result.verdict = overall(judgement.verdict for judgement in result.classes.values())
    return result


def _judgement(finding: Finding, table: Table, level: float | None, images: int) -> Judgement:
    estimates = {name: measure.estimate(table) for name, measure in finding.measures.items()}
    rule = finding.rule
    if rule is None or level is None:
        return Judgement(verdict="measured", estimates=estimates, images=images)
    judged = {name: finding.measures[name].estimate(table, level) for name in rule.above}
    verdict = rule.verdict(judged)
    needed = rule.images_needed(judged, images) if verdict == "inconclusive" else None
    return Judgement(
        verdict=verdict, estimates=estimates, judged=judged, images=images, images_needed=needed
    )
