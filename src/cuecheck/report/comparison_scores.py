"""Balanced accuracy, AUROC and recalls, as a comparison's page and terminal text both give them."""

from collections.abc import Callable
from dataclasses import dataclass

from cuecheck.core.text import counted
from cuecheck.report.numbers import Headline, decimal, quoted
from cuecheck.results.comparison import ComparisonRecord, Row
from cuecheck.results.scoring import rare
from cuecheck.stats.changes import verdict_of
from cuecheck.stats.intervals import Estimate

_HEADLINED_CLASSES = 3
_AUROC = "AUROC, a score for ranking one class above the other"
_DIRECTIONS = {"amplified": "better", "reduced": "worse"}  # for a score, higher is better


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
    few = rare(comparison.class_images)[:_HEADLINED_CLASSES]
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
