"""The `frequency` probe's saved details, and its and the `spectrum` scan's words and pictures."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from cuecheck.core.files import Arrays
from cuecheck.core.text import counted
from cuecheck.report.answer import audit_again
from cuecheck.report.numbers import percent, quoted, worst_first
from cuecheck.report.pictures import Chart, line_chart, mask_picture, picture, signed_picture
from cuecheck.report.scan import ranked_classes
from cuecheck.results import answer
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import (
    AuditRecord,
    Judgement,
    PredictionDetails,
    ProbeResult,
    ScanRecord,
)
from cuecheck.results.views import Compared, CueView, Headline, NextStep, ScanView
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop

_SPELLED_OUT = 5  # classes that get a sentence of their own
_PICTURED = 12
_MOST_CLASSES_NAMED = 20
_MOST_MAPS = 12
_RELIANCE = "reliance"  # what a comparison reads: no measure of its own, but the lesser of two
_X_LABELS = {
    "gradient": "step",
    "surrogate": "round",
    "hfss": "candidates drawn",
    "single": "frequencies removed singly, ranked",
}


class ShortcutCounts(BaseModel):
    """A row of Wang et al.'s table: how many classes stay recognisable through their masks."""

    stage: int = Field(description="The stage of the search, from 1. Later masks are narrower.")
    coverage: float = Field(description="The share of frequencies that its masks keep.")
    mean_tpr: float = Field(description="The classes' mean recall through their masks.")
    counts: list[int] = Field(description="The classes with a recall above each threshold.")


class StepCost(BaseModel):
    """What one step of the probe cost."""

    step: str = Field(description="The step's title.")
    method: str | None = Field(description="Its search method, or None if it is not a search.")
    seconds: float = Field(description="The time that it took.")
    forward_images: int = Field(description="The images that went forward through the model.")
    backward_images: int = Field(description="The images that also went backward.")


class FrequencyDetails(BaseModel):
    search: str = Field(description="The method that found the masks, or `imported`.")
    core_search: str = Field(description="The method that found the cores.")
    budgets: list[int] | None = Field(description="For `hfss`, the candidates at each stage.")
    coverage: float = Field(description="The share of frequencies that a mask keeps.")
    core_coverage: float = Field(description="The share of frequencies that a core keeps.")
    search_images: int = Field(description="The number of images that the searches could see.")
    held_out_images: int = Field(description="The number of images kept for measuring.")
    left_out: list[str] = Field(description="The classes with too few images to test.")
    empty_masks: list[str] = Field(description="The classes whose mask keeps no frequency.")
    thresholds: list[float] = Field(description="The recalls at which classes are counted.")
    shortcut_classes: list[ShortcutCounts] = Field(description="Those counts, for each stage.")
    steps: list[StepCost] = Field(description="The cost of each step, in order.")
    suspects: list[str] | None = Field(
        default=None, description="The classes that got the full search. Absent if all did."
    )
    unoffered: list[str] = Field(
        default=[], description="The classes that were not searched, as their spectra show no cue."
    )


class FrequencyView(CueView[FrequencyDetails]):
    details = FrequencyDetails
    position = 10

    def headlines(self, audit: AuditRecord, result: ProbeResult) -> Sequence[Headline]:
        return list(_headlines(audit, result, self.read(result)))

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        details = self.read(result)
        if not result.exhibits:  # no class was searched
            return {"tested": [], "brief": set(), "untested": _untested(result, details)}
        files = {name: audit.arrays[file] for name, file in result.exhibits.items()}
        return {
            "gallery": _gallery(
                result, details, files["masks"], files.get(EXAMPLES) if audit.pictured else None
            ),
            "charts": _charts(details, files["curves"]),
            "brief": _searched_briefly(result, details),
            "tested": _tested(result, details),
            "untested": _untested(result, details),
        }

    def follow_up(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        if not result.exhibits:  # no class was searched
            return None
        alone = list(audit.plan.probes) == ["frequency"] and not result.allowed
        return _further_search(audit) if alone or answer.unsettled(audit) == ["frequency"] else None

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        meaning = (
            "How far the model recognises a class by a few patterns of stripes or grain: how well "
            "they pick out the class alone, or how much of it is missed without them, whichever is "
            "less. Each model has its own search."
        )
        least = min(result.class_rule.above.values()) if result.class_rule else None
        return {
            _RELIANCE: Compared("frequency pattern", meaning, worst_class=True, tolerance=least)
        }

    def class_sizes(self, result: ProbeResult, measure: str) -> dict[str, float | None]:
        sizes: dict[str, float | None] = {}
        for name, judgement in result.classes.items():
            found = (judgement.estimates[m].value for m in ("core_j", "clean_tpr", "removed_tpr"))
            sufficient, clean, removed = found
            if sufficient is not None and clean is not None and removed is not None:
                sizes[name] = min(sufficient, clean - removed)
        return sizes

    def class_measures(self, result: ProbeResult, measure: str) -> list[Measure]:
        """A shortcut of frequencies is both sufficient and necessary, so the lesser counts."""
        lost = result.measures["recall_lost"]
        assert isinstance(lost, RelativeDrop)
        return [result.measures["core_j"], Contrast(plus=(lost.before,), minus=(lost.after,))]

    def comparison_note(self, results: Sequence[ProbeResult]) -> str | None:
        if all(self.read(one).suspects is None or not one.exhibits for one in results):
            return None
        return (
            "Classes that were not suspect got only a brief frequency search, which can overstate "
            "a change in that column. With --thorough, every model gets the same search."
        )

    def setting_may_differ(
        self, name: str, values: Collection[Any], given: bool, same_file: bool
    ) -> bool:
        """Some defaults follow the model: its input size, and whether it gives gradients."""
        if name == "search":
            return {*values} <= {"gradient", "surrogate"}
        by_model = name in ("steps", "coverage", "search_images", "patch") and not given
        return by_model or super().setting_may_differ(name, values, given, same_file)


class SpectrumView(ScanView[PredictionDetails]):
    def section(self, scan: ScanRecord, result: ProbeResult) -> dict[str, Any]:
        return {"maps": _maps(scan, result)}


def _tested(result: ProbeResult, details: FrequencyDetails) -> list[tuple[str, Judgement]]:
    """Lists the classes that were tested, the worst first."""
    spared = {*details.left_out, *details.unoffered}
    return [(name, judgement) for name, judgement in worst_first(result) if name not in spared]


def _untested(result: ProbeResult, details: FrequencyDetails) -> list[tuple[str, Judgement]]:
    """Lists the classes too small to test, unless `skip_small_classes` left them unjudged."""
    small = details.left_out
    return [(name, result.classes[name]) for name in small if name in result.classes]


def _searched_briefly(result: ProbeResult, details: FrequencyDetails) -> set[str]:
    """Names the classes that got only the brief search, which raised no suspicion."""
    if details.suspects is None:
        return set()
    return {name for name, _ in _tested(result, details)} - set(details.suspects)


def _gallery(
    result: ProbeResult, details: FrequencyDetails, masks: Arrays, examples: Arrays | None
) -> list[dict[str, Any]]:
    place = {name: index for index, name in enumerate(masks["class_names"].tolist())}
    if examples is None:
        examples = {
            "class_names": np.array([name for name, _ in _tested(result, details)[:_PICTURED]])
        }
    pictured = {name: index for index, name in enumerate(examples["class_names"].tolist())}
    cards = []
    for name, judgement in _tested(result, details):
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


def _charts(details: FrequencyDetails, curves: Arrays) -> list[Chart]:
    charts = []
    if curves["masks"].size:
        ends = list(itertools.accumulate(details.budgets or ()))[:-1]
        label = _X_LABELS[details.search]
        trials = np.stack([_mean_curve(trial) for trial in curves["masks"]])
        charts.append(line_chart(f"Masks ({details.search})", label, trials, ends))
    for name, title in (("cores", "Cores"), ("wrong_label_cores", "Wrong-label control")):
        if curves[name].size:
            method, mean = details.core_search, _mean_curve(curves[name])[None]
            charts.append(line_chart(f"{title} ({method})", _X_LABELS[method], mean))
    return charts


def _mean_curve(curves: NDArray[Any]) -> NDArray[Any]:
    """Averages the classes that ran to the end, since a mean would jump where others stop."""
    whole = ~np.isnan(curves[:, -1])
    return np.asarray(curves[whole if whole.any() else slice(None)].mean(0))


def _headlines(
    audit: AuditRecord, result: ProbeResult, details: FrequencyDetails
) -> Iterator[Headline]:
    titles = audit.class_titles()
    coverage = details.core_coverage
    share = percent(coverage, 0 if coverage >= 0.015 else 1)
    ranked = [(titles[name], judgement) for name, judgement in _tested(result, details)]
    unseen = [item for item in ranked if item[1].estimates["recall_lost"].value is None]
    relies, unsettled, clear = (
        [item for item in ranked if item[1].verdict == verdict and item not in unseen]
        for verdict in ("relies", "inconclusive", "clear")
    )
    for title, judgement in relies[:_SPELLED_OUT]:
        text = (
            f"The model recognises “{title}” from a few patterns of stripes or grain, "
            f"just {share} of an image's spatial frequencies."
        )
        yield Headline("relies", text, _evidence(judgement))
    if rest := relies[_SPELLED_OUT:]:
        text = f"The model recognises {counted(len(rest), 'more class')} from a few such patterns."
        yield Headline("relies", text, _titles(rest))
    if unsettled:
        text = (
            f"For {counted(len(unsettled), 'class')}, it is not settled whether the model relies "
            "on a few patterns of stripes or grain."
        )
        yield Headline("inconclusive", text, _titles(unsettled) + _nearest_to_verdict(unsettled))
    if unseen:
        text = f"The model never recognises {counted(len(unseen), 'class')}, even unedited."
        advice = "Check that the data's classes are matched to the right outputs of the model."
        yield Headline("inconclusive", text, f"{_titles(unseen)} {advice}")
    if clear:
        which = "any of the" if len(clear) == len(ranked) > 1 else "the other"
        where = f"{which} {len(clear):,} classes tested" if len(clear) > 1 else f"“{clear[0][0]}”"
        brief = sum(
            result.classes[name].verdict == "clear" for name in _searched_briefly(result, details)
        )
        some = "" if brief >= len(clear) else f" for {brief:,} of the classes"
        effort = f" The search was brief{some}; --thorough searches longer." if brief else ""
        yield Headline(
            "clear",
            f"No reliance on patterns of stripes or grain was found in {where}.",
            f"The search looked for a small set of such patterns, {share} of an image's spatial "
            "frequencies, from which alone the model recognises a class, and without which it "
            f"misses that class. It found no such set.{effort} Other kinds of shortcut are not "
            "ruled out.",
        )
    if plain := details.unoffered:
        whole = len(plain) == len(result.classes)
        yield _unoffered([titles[name] for name in plain], whole)
    if untested := _untested(result, details):
        yield _too_small([(titles[name], judgement) for name, judgement in untested])
    elif left_out := details.left_out:
        text = f"There are too few images to test {counted(len(left_out), 'class')}."
        yield Headline("skipped", text, _titles([(titles[name], None) for name in left_out]))


def _unoffered(titles: list[str], whole: bool) -> Headline:
    text = "No class has a pattern of stripes or grain of its own for the model to go by."
    if not whole:
        text = f"The images of {quoted(titles)} have no pattern of stripes or grain of their own."
    return Headline(
        "clear",
        text,
        "The images were compared, class by class, for a narrow range of spatial frequencies that "
        "stands out, apart from any cue that another test found. The model itself was not searched "
        "where there was none; --probe frequency does that.",
    )


def _nearest_to_verdict(unsettled: list[tuple[str, Judgement]]) -> str:
    counts = [(j.images_needed, title) for title, j in unsettled if j.images_needed]
    if not counts:
        return ""
    needed, title = min(counts)
    which = "It" if len(unsettled) == 1 else f"The nearest to a verdict, “{title}”,"
    return f" {which} needs about {needed:,} more test images to be settled."


def _too_small(untested: list[tuple[str, Judgement]]) -> Headline:
    more = counted(sum(j.images_needed or 0 for _, j in untested), "more image")
    one = len(untested) == 1
    text = (
        f"{quoted([title for title, _ in untested])} {'needs' if one else 'need'} at least {more}"
        f"{'' if one else ' in all'} to be tested for patterns of stripes or grain."
    )
    sizes = [f"“{t}” has {counted(j.images, 'image')}." for t, j in untested[:_SPELLED_OUT]]
    rule = "A class's images must also come from more than one unit, such as a patient."
    return Headline("inconclusive", text, " ".join([*sizes, rule]))


def _evidence(judgement: Judgement) -> str:
    rate = {name: percent(estimate.value) for name, estimate in judgement.estimates.items()}
    text = (
        f"Shown only those patterns, the model gives that answer for {rate['core_tpr']} of the "
        f"class's images and {rate['core_fpr']} of other images. With the patterns removed, it "
        f"gets {rate['removed_tpr']} of the class's images right, down from {rate['clean_tpr']}."
    )
    if (judgement.estimates["core_j_over_low_pass"].low or 0) <= 0:
        text += (
            " The model does about as well on heavily blurred images, so the cue may be coarse "
            "shape or colour."
        )
    if (judgement.estimates["wrong_label_j"].low or 0) > 0.5:
        text += (
            " The same search could also make these images pass for a wrong class, so this model "
            "is easily steered by filtering, and the finding is less telling."
        )
    return text


def _titles(items: list[tuple[str, Any]]) -> str:
    subject = "The class is" if len(items) == 1 else "The classes are"
    return f"{subject} {quoted([title for title, _ in items], 10)}."


def _further_search(audit: AuditRecord) -> NextStep:
    frequency, alone = audit.results["frequency"], ["frequency"]
    used, fresh = audit.plan.probes["frequency"].settings, {"seed": audit.plan.seed + 1}
    outputs = {match.name: str(match.output) for match in audit.subject.classes}
    suspects = [
        outputs[name] if "," in name else name
        for name, judgement in worst_first(frequency)
        if judgement.verdict == frequency.verdict
    ]
    changes: dict[str, Any] = {"frequency.classes": suspects[:_MOST_CLASSES_NAMED]}
    if frequency.verdict == "inconclusive":
        changes["frequency.other_images"] = 5 * used["other_images"]
        return NextStep(
            "Add images of the unsettled classes, then test those classes alone.",
            audit_again(audit, "unsettled", changes, fresh, alone),
        )
    return NextStep(
        "Nothing was flagged. For more assurance, search three times as long.",
        audit_again(audit, "longer", {"frequency.steps": 3 * used["steps"]}, fresh, alone),
    )


def _maps(scan: ScanRecord, result: ProbeResult) -> dict[str, list[tuple[str, str]]]:
    """The ADCS maps of the strongest classes, for each view."""
    arrays = scan.arrays.get(result.exhibits.get("adcs", ""))
    if arrays is None or len(arrays["class_names"]) < 2:
        return {}
    index = {name: row for row, name in enumerate(arrays["class_names"].tolist())}
    names = [name for name, _ in ranked_classes(result) if name in index][:_MOST_MAPS]
    return {
        view: [
            (name, signed_picture(arrays[view][index[name]] / (len(index) - 1))) for name in names
        ]
        for view in ("whole", "patch")
        if view in arrays
    }
