"""What an audit found, in plain sentences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cuecheck.core.text import counted
from cuecheck.report.numbers import VERDICT_ORDER, decimal, outcome, percent, worst_first
from cuecheck.results.record import AuditRecord, Judgement, ProbeResult

_SPELLED_OUT = 5  # classes that get a sentence of their own


@dataclass(frozen=True)
class Headline:
    verdict: str
    text: str
    detail: str = ""


def headlines(audit: AuditRecord) -> list[Headline]:
    """Worst first."""
    found: list[Headline] = []
    for name, result in audit.results.items():
        if result.status != "ok":
            text = f"The {name} probe {'failed' if result.status == 'failed' else 'was skipped'}."
            found.append(Headline(result.status, text, result.reason or ""))
        elif name == "frequency":
            found += _frequency_headlines(result, audit.class_titles())
        else:
            text = {
                "relies": "The model relies on {}.",
                "inconclusive": "It is not settled whether the model relies on {}.",
                "clear": "No reliance on {} was found.",
                "measured": "The effect of {} was measured.",
            }[outcome(result)]
            found.append(Headline(outcome(result), text.format(result.cue)))
    return sorted(found, key=lambda headline: VERDICT_ORDER.index(headline.verdict))


def _frequency_headlines(result: ProbeResult, titles: Mapping[str, str]) -> Iterator[Headline]:
    coverage = result.details["core_coverage"]
    share = percent(coverage, 0 if coverage >= 0.015 else 1)
    ranked = [(titles[name], judgement) for name, judgement in worst_first(result)]
    unseen = [item for item in ranked if item[1].estimates["recall_lost"].value is None]
    relies, unsettled, clear = (
        [item for item in ranked if item[1].verdict == verdict and item not in unseen]
        for verdict in ("relies", "inconclusive", "clear")
    )
    for title, judgement in relies[:_SPELLED_OUT]:
        text = f"The model recognises “{title}” from {share} of the spatial frequencies."
        yield Headline("relies", text, _evidence(judgement))
    if rest := relies[_SPELLED_OUT:]:
        yield Headline(
            "relies", f"So it does for {counted(len(rest), 'more class')}.", _names(rest)
        )
    if unsettled:
        needed = min((j.images_needed for _, j in unsettled if j.images_needed), default=None)
        which = "It" if len(unsettled) == 1 else "The nearest to a verdict"
        more = f" {which} needs about {needed:,} more held-out images." if needed else ""
        count = counted(len(unsettled), "class")
        text = f"For {count}, it is not settled whether the model relies on a few frequencies."
        yield Headline("inconclusive", text, _names(unsettled) + more)
    if unseen:
        text = f"The model never recognises {counted(len(unseen), 'class')}, even unfiltered."
        yield Headline("inconclusive", text, f"{_names(unseen)} Check the class mapping.")
    if clear:
        which = "any of the" if len(clear) == len(ranked) > 1 else "the other"
        where = f"{which} {len(clear):,} classes tested." if len(clear) > 1 else _names(clear)
        yield Headline(
            "clear",
            f"No frequency shortcut was found in {where}",
            f"The search found no {share} of the frequencies that both suffice for such a class "
            "and cannot be done without. Other kinds of shortcut are not ruled out.",
        )
    if left_out := result.details["left_out"]:
        text = f"Too few images to test {counted(len(left_out), 'class')}."
        yield Headline("skipped", text, _names([(titles[name], None) for name in left_out]))


def _evidence(judgement: Judgement) -> str:
    rate = {name: percent(estimate.value) for name, estimate in judgement.estimates.items()}
    text = (
        f"Shown only those, it gives that answer for {rate['core_tpr']} of the class's images and "
        f"{rate['core_fpr']} of the others. Without them, recall falls from {rate['clean_tpr']} "
        f"to {rate['removed_tpr']}."
    )
    if (judgement.estimates["core_j_over_low_pass"].low or 0) <= 0:
        text += " A plain blur does about as well, so the cue may be coarse shape or colour."
    if (wrong := judgement.estimates["wrong_label_j"]).low and wrong.low > 0.5:
        text += (
            f" A search for a wrong label also scored {decimal(wrong.value)}, "
            "so filters steer this model easily."
        )
    return text


def _names(items: list[tuple[str, Any]]) -> str:
    more = f", and {len(items) - 10} more" if len(items) > 10 else ""
    return ", ".join(f"“{title}”" for title, _ in items[:10]) + f"{more}."
