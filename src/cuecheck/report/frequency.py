"""What the frequency probe's headlines say, and its section of the page shows."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.core.text import counted
from cuecheck.report.charts import Chart, line_chart
from cuecheck.report.numbers import Headline, figure, percent, quoted, worst_first
from cuecheck.report.pictures import mask_picture, picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, Judgement, ProbeResult

_SPELLED_OUT = 5  # classes that get a sentence of their own
_PICTURED = 12
_X_LABELS = {
    "gradient": "step",
    "surrogate": "round",
    "hfss": "candidates drawn",
    "single": "frequencies removed singly, ranked",
}


def section(audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
    files = {name: audit.arrays[file] for name, file in result.exhibits.items()}
    return {
        "gallery": _gallery(result, files["masks"], files.get(EXAMPLES) if pictured else None),
        "charts": _charts(result.details, files["curves"]),
        "brief": _searched_briefly(result),
    }


def _searched_briefly(result: ProbeResult) -> set[str]:
    """The classes that screening left unsuspected."""
    return set(result.classes) - set(result.details.get("suspects", result.classes))


def _gallery(result: ProbeResult, masks: Arrays, examples: Arrays | None) -> list[dict[str, Any]]:
    place = {name: index for index, name in enumerate(masks["class_names"].tolist())}
    if examples is None:
        examples = {"class_names": np.array([name for name, _ in worst_first(result)[:_PICTURED]])}
    pictured = {name: index for index, name in enumerate(examples["class_names"].tolist())}
    cards = []
    for name, judgement in worst_first(result):
        if name not in pictured:
            continue
        shown = {
            kind: [picture(image) for image in images[pictured[name]]]
            for kind, images in examples.items()
            if kind != "class_names"
        }
        trials = [
            {
                "mask": mask_picture(mask),
                "image": shown.get(f"trial_{number}" if number > 1 else "mask", [None])[0],
                "tpr": judgement.estimates[f"trial_{number}_tpr" if number > 1 else "tpr"],
            }
            for number, mask in enumerate(masks["trials"][:, place[name]], 1)
        ]
        cards.append(
            {
                "name": name,
                "judgement": judgement,
                "core": mask_picture(masks["cores"][place[name]]),
                "images": shown,
                "trials": trials,
            }
        )
    return cards


def _charts(details: dict[str, Any], curves: Arrays) -> list[Chart]:
    charts = []
    if curves["masks"].size:
        ends = list(itertools.accumulate(details["budgets"] or ()))[:-1]
        label = _X_LABELS[details["search"]]
        trials = np.stack([_mean_curve(trial) for trial in curves["masks"]])
        charts.append(line_chart(f"Masks ({details['search']})", label, trials, ends))
    for name, title in (("cores", "Cores"), ("wrong_label_cores", "Wrong-label control")):
        if curves[name].size:
            method, mean = details["core_search"], _mean_curve(curves[name])[None]
            charts.append(line_chart(f"{title} ({method})", _X_LABELS[method], mean))
    return charts


def _mean_curve(curves: NDArray[Any]) -> NDArray[Any]:
    """Of the classes that ran to the end: where brief searches drop out, a mean would jump."""
    whole = ~np.isnan(curves[:, -1])
    return np.asarray(curves[whole if whole.any() else slice(None)].mean(0))


def headlines(audit: AuditRecord, result: ProbeResult) -> Iterator[Headline]:
    titles = audit.class_titles()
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
            "relies", f"So it does for {counted(len(rest), 'more class')}.", _titles(rest)
        )
    if unsettled:
        needed = min((j.images_needed for _, j in unsettled if j.images_needed), default=None)
        which = "It" if len(unsettled) == 1 else "The nearest to a verdict"
        more = f" {which} needs about {needed:,} more held-out images." if needed else ""
        count = counted(len(unsettled), "class")
        text = f"For {count}, it is not settled whether the model relies on a few frequencies."
        yield Headline("inconclusive", text, _titles(unsettled) + more)
    if unseen:
        text = f"The model never recognises {counted(len(unseen), 'class')}, even unfiltered."
        yield Headline("inconclusive", text, f"{_titles(unseen)} Check the class mapping.")
    if clear:
        which = "any of the" if len(clear) == len(ranked) > 1 else "the other"
        where = f"{which} {len(clear):,} classes tested." if len(clear) > 1 else _titles(clear)
        brief = sum(result.classes[name].verdict == "clear" for name in _searched_briefly(result))
        some = "" if brief >= len(clear) else f" for {brief:,} of them"
        effort = f" It was brief{some}; --thorough searches longer." if brief else ""
        yield Headline(
            "clear",
            f"No frequency shortcut was found in {where}",
            f"The search found no {share} of the frequencies that both suffice for such a class "
            f"and cannot be done without.{effort} Other kinds of shortcut are not ruled out.",
        )
    if left_out := result.details["left_out"]:
        text = f"Too few images to test {counted(len(left_out), 'class')}."
        yield Headline("skipped", text, _titles([(titles[name], None) for name in left_out]))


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
            f" A search for a wrong label also separated them by {figure(wrong.value, 'points')}, "
            "so filters steer this model easily."
        )
    return text


def _titles(items: list[tuple[str, Any]]) -> str:
    return quoted([title for title, _ in items], 10) + "."
