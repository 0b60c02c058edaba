"""The opening of a comparison from `mitigate`: its advice, and each cue before and after."""

from dataclasses import dataclass

from cuecheck.core.text import counted
from cuecheck.report.numbers import percent, quoted
from cuecheck.report.pictures import picture
from cuecheck.results.comparison import ORIGINAL, ComparisonRecord, RetestCell, RetestedCue, Row
from cuecheck.results.views import Headline
from cuecheck.stats.intervals import Estimate

_MOST_CUES = 4


def in_order(comparison: ComparisonRecord) -> dict[str, Row]:
    """The rows as they are shown, with the original first."""
    names = [comparison.original or comparison.baseline, *comparison.rows]
    return {name: comparison.rows[name] for name in names}


def opening(comparison: ComparisonRecord) -> str:
    """The advice in one sentence."""
    chosen = comparison.recommended
    if comparison.advice == "ship":
        return (
            "Ship the model as it is." if chosen == ORIGINAL else f"Ship {quoted([chosen or ''])}."
        )
    if comparison.advice == "collect":
        return "Do not ship any of these models. Collect other images first."
    best = f"{quoted([chosen])} is the best model here, but it" if chosen else "No model here"
    verb = "is not" if chosen else "is"
    return f"{best} {verb} ready to ship. Label some images from production."


def untreated(comparison: ComparisonRecord) -> list[str]:
    return [
        f"{quoted([name])} treated nothing, so no model is saved under its name. {why}"
        for name, why in comparison.untreated.items()
    ]


def with_range(estimate: Estimate) -> str:
    if estimate.value is None:
        return "–"
    return f"{percent(estimate.value):>4} ({percent(estimate.low)} to {percent(estimate.high)})"


@dataclass(frozen=True)
class ShownCue:
    """A retested cue, with its words and pictures."""

    found: RetestedCue
    original: str
    rows: dict[str, RetestCell]
    origin: str
    method: str
    meaning: str  # of its pull
    classes: list[str]  # whose recall is shown
    left_out: str
    pictures: list[list[str]]  # for each example, before and after


def cues(comparison: ComparisonRecord, most_classes: int) -> list[ShownCue]:
    """Describes the gravest of the cues that were tested again."""
    original, shown = comparison.original or comparison.baseline, []
    for key, cue in list(comparison.retests.items())[:_MOST_CUES]:
        rows = {name: cue.rows[name] for name in in_order(comparison) if name in cue.rows}
        classes, left_out = list(rows[original].recall), ""
        if len(classes) > most_classes:
            lowest = {c: min(row.recall[c].value or 0 for row in rows.values()) for c in classes}
            classes = sorted(classes, key=lambda c: (c not in cue.classes, lowest[c]))
            classes = classes[: most_classes // 2]
            left_out = "comparison.json has every class's recall."
        pairs = comparison.pictures[key].swapaxes(0, 1) if key in comparison.pictures else ()
        shown.append(
            ShownCue(
                found=cue,
                original=original,
                rows=rows,
                origin=f"A shortcut of {quoted([original])}:"
                if cue.verdict == "relies"
                else f"A cue that {quoted([original])} was not seen to use:",
                method=f"To even this cue out, {cue.change}. Every model sees the same images.",
                meaning=_meaning(cue),
                classes=classes,
                left_out=left_out,
                pictures=[[picture(pixels) for pixels in pair] for pair in pairs],
            )
        )
    return shown


def _meaning(cue: RetestedCue) -> str:
    if cue.added and (cue.removed or len(cue.classes) != 1):
        result = "whose answer follows the cue"
    elif cue.added:
        result = f"that are then taken for {quoted(cue.classes)}"
    else:
        result = "that are then no longer recognised"
    return f"The pull is the share of {counted(cue.images, 'edited image')} {result}."


def searches(comparison: ComparisonRecord) -> list[Headline]:
    """Says what each row's own audit found."""
    words = {
        "relies": "takes a shortcut.",
        "inconclusive": "was not seen to take a shortcut.",
        "clear": "takes no shortcut that was found.",
    }
    doubt = "Its audit has the cues that the data offers, and the tests that are not settled."
    return [
        Headline(
            row.verdict,
            f"{quoted([name])} {words[row.verdict]}",
            doubt if row.verdict == "inconclusive" else " ".join(row.shortcuts[:_MOST_CUES]),
        )
        for name, row in in_order(comparison).items()
        if comparison.original and row.verdict
    ]
