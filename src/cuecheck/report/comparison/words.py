"""What a comparison's page and its terminal text both say."""

from collections.abc import Callable
from dataclasses import dataclass

from cuecheck.core.text import counted
from cuecheck.report.numbers import decimal, points, quoted
from cuecheck.results.answer import rare_classes
from cuecheck.results.comparison import Cell, ComparisonRecord, Row
from cuecheck.results.views import Headline
from cuecheck.stats.changes import verdict_of
from cuecheck.stats.intervals import Estimate

SHAPE_BIAS = "cue-conflict.shape_bias"  # the one column that is no gap
_NAMED = 3  # rows that get a headline each; more share one

_HEADLINED_CLASSES = 3
_AUROC = "AUROC, a score for ranking one class above the other"
_DIRECTIONS = {"amplified": "better", "reduced": "worse"}  # for a score, higher is better


def in_points(value: float | None, signed: bool = False) -> str:
    text = decimal(None if value is None else 100 * value, 1)
    return f"+{text}" if signed and value is not None and round(100 * value, 1) > 0 else text


def brief_points(value: float | None) -> str:
    """Signed, and short enough for a matrix of many columns."""
    if value is not None and abs(value) >= 0.0995:
        return f"{100 * value:+.0f}".replace("-", "−")
    return in_points(value, signed=True)


def ratio(cell: Cell) -> str:
    return "–" if cell.ratio is None else f"×{cell.ratio:.{2 if cell.ratio < 10 else 0}f}"


def headlines(comparison: ComparisonRecord) -> list[Headline]:
    chosen = comparison.recommended
    found = [
        Headline("recommended", f"{quoted([chosen])} is recommended.", comparison.reason)
        if chosen
        else Headline("none", "No model is recommended.", comparison.reason)
    ]
    amplified, baseline = comparison.amplified(), quoted([comparison.baseline])
    if len(amplified) > _NAMED:
        text = f"{len(amplified)} models are hurt more by some cue than {baseline} is."
        found.append(Headline("amplified", text, f"They are {quoted(amplified, 30)}."))
    else:
        found += [_amplifying(comparison, name) for name in amplified]
    found += score_headlines(comparison) + _shape_headlines(comparison)
    for name, row in comparison.rows.items():
        if row.failure is not None:
            found.append(Headline("failed", f"{quoted([name])} failed.", row.failure))
        found += [
            Headline("failed", f"The {probe} probe failed on {quoted([name])}.", reason)
            for probe, reason in row.failed_probes.items()
        ]
    if not amplified:
        unsettled = sum(len(row.having("inconclusive")) for row in comparison.rows.values())
        detail = f"For {counted(unsettled, 'result')} in the table, the evidence is inconclusive."
        verdict = "inconclusive" if unsettled else "clear"
        text = f"No model is shown to be hurt more by any cue than {baseline} is."
        found.insert(1, Headline(verdict, text, detail if unsettled else ""))
    return found


def _shape_headlines(comparison: ComparisonRecord) -> list[Headline]:
    """Shape bias is never judged, but a large move is what its remedies are run for."""
    cells = {
        n: row.measures[SHAPE_BIAS]
        for n, row in comparison.rows.items()
        if SHAPE_BIAS in row.measures
    }
    found = []
    for verdict, towards in (("amplified", "shape"), ("reduced", "texture")):
        if moved := {n: cell for n, cell in cells.items() if verdict_of(cell.change) == verdict}:
            name = max(moved, key=lambda n: abs(moved[n].change.value or 0))
            cell = moved[name]
            verb = "goes" if len(moved) == 1 else "go"
            text = f"{quoted(list(moved))} {verb} more by {towards} than the baseline does."
            detail = (
                "Shape bias is how often a model goes by shape when shape and texture disagree. "
                f"It is {in_points(cell.baseline)}% for the baseline and {in_points(cell.value)}% "
                f"for {quoted([name])}, a change of {points(cell.change)}."
            )
            flattered = " That model trained on images restyled like the test's, which flatters it."
            found.append(Headline("measured", text, detail + flattered * cell.trained_on_edit))
    return found


def _amplifying(comparison: ComparisonRecord, name: str) -> Headline:
    row = comparison.rows[name]

    def titles(keys: list[str]) -> str:
        return quoted([comparison.columns[key].title for key in keys])

    grown, shrunk = row.having("amplified"), row.having("reduced")
    key = max(grown, key=lambda key: row.measures[key].change.value or 0)
    cell, meaning = row.measures[key], comparison.columns[key].meaning
    return Headline(
        "amplified",
        f"{quoted([name])} does worse than {quoted([comparison.baseline])} on {titles(grown)}.",
        f"The cost of {titles([key])} goes from {in_points(cell.baseline)} to "
        f"{in_points(cell.value)} points, a rise of {points(cell.change)}. "
        f"What that measures: {meaning[:1].lower()}{meaning[1:]}"
        + (f" The model does better on {titles(shrunk)}." if shrunk else ""),
    )


def advantages(row: Row) -> list[str]:
    """What the row had that plain training did not."""
    if row.training is None:
        return []
    had = {
        "group labels": row.training.group_labels,
        "the test's own edit": row.training.probe_edits,
        "extra stages": any(stage.extra for stage in row.training.stages),
    }
    return [name for name, present in had.items() if present]


@dataclass(frozen=True)
class Score:
    """A column. AUROC is written as a fraction, and the others as percentages."""

    title: str
    subtitle: str
    values: dict[str, Estimate]  # by row
    changes: dict[str, Estimate]
    fraction: bool = False

    def number(self, value: float | None, signed: bool = False) -> str:
        if value is None:
            return "–"
        text = decimal(value, 3) if self.fraction else decimal(100 * value, 1)
        return f"+{text}" if signed and round(value, 3) > 0 else text

    def interval(self, estimate: Estimate, signed: bool = False) -> str:
        return f"{self.number(estimate.low, signed)} to {self.number(estimate.high, signed)}"

    def direction(self, row: str) -> str:
        """`better`, `worse`, or nothing where the interval settles neither."""
        return _DIRECTIONS.get(verdict_of(self.changes[row]), "")


def scores(comparison: ComparisonRecord, most_classes: int) -> list[Score]:
    """Empty for a comparison that was saved without them."""
    if not comparison.class_images:
        return []
    balanced = _score(
        comparison,
        "balanced",
        "accuracy",
        lambda row: (row.balanced_accuracy, row.balanced_accuracy_change),
    )
    recalls = [_recall(comparison, name) for name in _shown(comparison, most_classes)]
    return [balanced, *_auroc(comparison), *recalls]


def left_out(comparison: ComparisonRecord, most_classes: int) -> str:
    shown, count = len(_shown(comparison, most_classes)), len(comparison.class_images)
    if shown == count:
        return ""
    return (
        f"These are the {shown} of {count:,} classes with the lowest recall for any model; "
        "comparison.json has them all."
    )


def _shown(comparison: ComparisonRecord, most: int) -> list[str]:
    """Every class, or if there are too many, a few of the hardest."""
    classes = list(comparison.class_images)
    if len(classes) <= most:
        return classes
    recalls = [row.recall for row in comparison.rows.values() if row.recall]
    classes.sort(key=lambda name: min(recall[name].value or 0 for recall in recalls))
    return classes[: most // 2]


def score_headlines(comparison: ComparisonRecord) -> list[Headline]:
    """Where classes are unequal, the changes that accuracy would hide."""
    few = rare_classes(comparison.class_images)[:_HEADLINED_CLASSES]
    watched = [(_AUROC, score) for score in _auroc(comparison) if few]
    watched += [(f"accuracy on the rare class {quoted([c])}", _recall(comparison, c)) for c in few]
    found, baseline = [], comparison.baseline
    for what, score in watched:
        for direction, word in (("worse", "lower"), ("better", "higher")):
            if not (names := [n for n in score.changes if score.direction(n) == direction]):
                continue
            most = max(names, key=lambda name: abs(score.changes[name].value or 0))
            change, unit = score.changes[most], "" if score.fraction else "%"
            whose = "It" if len(names) == 1 else f"For {quoted([most])} it"
            found.append(
                Headline(
                    direction,
                    f"{quoted(names)} {'has' if len(names) == 1 else 'have'} a {word} {what}.",
                    f"{whose} is {score.number(score.values[most].value)}{unit} "
                    f"against {baseline}'s {score.number(score.values[baseline].value)}{unit}, a "
                    f"change of {score.number(change.value, True)}{' points' if unit else ''} "
                    f"({score.interval(change, True)}).",
                )
            )
    return found


def _auroc(comparison: ComparisonRecord) -> list[Score]:
    score = _score(comparison, "AUROC", "", lambda row: (row.auroc, row.auroc_change), True)
    return [score] if any(found.value is not None for found in score.values.values()) else []


def _recall(comparison: ComparisonRecord, name: str) -> Score:
    return _score(
        comparison,
        f"recall of {name}",
        counted(comparison.class_images[name], "image"),
        lambda row: (row.recall[name], row.recall_change[name]),
    )


def _score(
    comparison: ComparisonRecord,
    title: str,
    subtitle: str,
    of: Callable[[Row], tuple[Estimate, Estimate]],
    fraction: bool = False,
) -> Score:
    pairs = {name: of(row) for name, row in comparison.rows.items() if row.failure is None}
    values = {name: value for name, (value, _) in pairs.items()}
    changes = {name: change for name, (_, change) in pairs.items()}
    return Score(title, subtitle, values, changes, fraction)
