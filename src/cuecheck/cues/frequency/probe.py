"""The `frequency` probe: it searches on some images, and measures what it finds on the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.cues.frequency import outcomes, peaks
from cuecheck.cues.frequency.hfss import stage_budgets
from cuecheck.cues.frequency.outcomes import Filter, KeepFrequencies, class_rates, complement
from cuecheck.cues.frequency.searching import (
    OTHER_IMAGES,
    FrequencySettings,
    Screen,
    Search,
    core_searches,
    mask_searches,
    merged,
    run_searches,
)
from cuecheck.cues.frequency.task import SearchResult, SearchTask
from cuecheck.cues.frequency.view import FrequencyDetails, ShortcutCounts, StepCost
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, split_by_unit
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import offers
from cuecheck.probing.effort import rule_with_margin
from cuecheck.probing.paired import as_bytes
from cuecheck.probing.probe import CLASSES, CausalFinding, Cause, Equaliser, Job, Planned, flagged
from cuecheck.results.finding import Finding, Ruling
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.rules import Rule

Steps = list[StepCost]
Parts = list[tuple[Sequence[int], SearchResult]]

_MARGIN = 0.7
_SUSPECT_SHARE, _OFFERED_SHARE = 0.1, 0.05  # guesses, for the expected time
_COLUMNS = ("id", "label", "unit", "target", "wrong_target", "own", "foreign", "suspect", "clean")
_FILTERED = ("mask", "core", "removed", "wrong_label", "low_pass", "low_pass_core")

_BLUR_KEEPS = 0.5  # of a core's separation; beyond that, a blurred copy explains the core

THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
_CLASSES_PICTURED = 12
_EXAMPLES = 2

_SEARCH_SHARE = 0.4
_FEWEST_IMAGES, _FEWEST_OFFERED = 5, 15


@dataclass(frozen=True)
class Split:
    classes: tuple[int, ...]
    too_small: dict[int, int]  # classes that cannot be split, with the images that each lacks
    search: Index
    held_out: Index


@register("frequency", revision=3)
@dataclass(frozen=True)
class FrequencyProbe(FrequencySettings, Planned):
    """Finds the classes that the model recognises from a few patterns of stripes or grain.

    Every image is a sum of wave patterns, from coarse to fine, called spatial frequencies. For each
    class, the probe searches for a small set of them, the core, and tests it on images that the
    search never saw. The model relies on a core if the core alone lets it tell the class from the
    others, and if removing the core makes it miss over half of the images that it had right.
    Above 64 px, the default audit searches only the classes that have such a pattern of their own.
    """

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        probe = self.settled(model)
        split = split_images(probe, model, data, run.seed_for("frequency split"))
        task = SearchTask(model, data.select(split.search), split.classes, run)
        searches = mask_searches(probe, task) + core_searches(probe, task)
        workload = probe._workload(data, split, task, searches)
        if not probe.sparing:
            return Job(probe, workload, partial(probe._find, data, split, task, searches))
        find = partial(probe._find_offered, data, split, task, searches)
        return Job(probe, workload, find, measure_knowing=find)

    @property
    def _rule(self) -> Rule:
        rule = rule_with_margin(self, _MARGIN, ["core_j"])
        rule.above["recall_lost"] = outcomes.RECALL_LOST
        return rule

    def _workload(
        self, data: ImageSet, split: Split, task: SearchTask, searches: list[Search]
    ) -> Cost:
        own = int(np.isin(data.table["label"][split.held_out], task.classes).sum())
        others = len(split.held_out) - own // len(task.classes)
        pairs = own + len(task.classes) * min(self.other_images, others)
        tested = 3 * pairs + (len(task.grid.stages) + self.trials - 1) * own
        forward = tested + sum(search.workload.forward_images for search in searches)
        backward = sum(search.workload.backward_images for search in searches)
        if not self.thorough:
            screen = Screen(self, task)
            brief = screen.cores().workload, screen.masks(task.classes).workload
            tested = len(split.search) + 3 * own + 2 * len(task.classes) * OTHER_IMAGES
            share = max(_SUSPECT_SHARE, 1 / len(task.classes))
            forward = int(share * forward) + tested + sum(w.forward_images for w in brief)
            backward = int(share * backward) + sum(w.backward_images for w in brief)
        forward += 2 * len(split.held_out)
        share = _OFFERED_SHARE if self.sparing else 1
        return Cost(forward_images=int(share * forward), backward_images=int(share * backward))

    def _find_offered(
        self,
        data: ImageSet,
        split: Split,
        task: SearchTask,
        searches: list[Search],
        known: Sequence[Cause] = (),
    ) -> Finding:
        """Searches only the classes whose spectra have a peak or a ring that the others lack."""
        # A few images can show neither that a class has no such cue, nor that the model uses one.
        few = offers.small_classes(data.table)
        enough = np.bincount(data.table["label"]) >= _FEWEST_OFFERED
        with task.run.progress.task("Comparing the classes' spectra", len(data)):
            labels = [label for label in task.classes if enough[label]]
            offered = peaks.offering(data, task.model.spec, labels, task.run, known)
        short = {c: few[c] for c in few if c not in offered}
        plain = [label for label in task.classes if label not in (*offered, *short)]
        split = replace(split, classes=tuple(offered), too_small=split.too_small | short)
        if offered:
            found = self._find(data, split, task.only(offered), searches)
        else:
            found = self._unsearched(data, split, searches)
        unoffered = [data.class_names[label] for label in plain]
        return replace(
            found,
            rulings={**found.rulings, **offers.untested_rulings(data.table, plain, {})},
            details={**found.details, "unoffered": unoffered},
            notes=[_offer_note(len(offered), len(task.classes)), *found.notes],
        )

    def _small_rulings(self, data: ImageSet, split: Split) -> dict[int, Ruling]:
        if self.skip_small_classes:
            return {}
        return offers.untested_rulings(data.table, split.too_small, split.too_small)

    def _unsearched(self, data: ImageSet, split: Split, searches: list[Search]) -> Finding:
        """The finding when no class was worth a search."""
        assert self.coverage
        return Finding(
            cue="frequency",
            table=Table({name: np.zeros(0, int) for name in (*_COLUMNS, *_FILTERED)}),
            measures=outcomes.measures([], screened=True),
            rule=self._rule,
            class_column="target",
            rulings=self._small_rulings(data, split),
            in_data=list(split.too_small),
            details=FrequencyDetails(
                search=searches[0].method,
                core_search=searches[-1].method,
                budgets=None,
                coverage=self.coverage,
                core_coverage=self.core_coverage,
                search_images=0,
                held_out_images=0,
                left_out=[data.class_names[label] for label in split.too_small],
                empty_masks=[],
                thresholds=THRESHOLDS,
                shortcut_classes=[],
                steps=[],
                suspects=[],
            ).model_dump(exclude_defaults=True),
        )

    def _screened(self, task: SearchTask, steps: Steps) -> tuple[list[int], list[SearchResult]]:
        """Searches every class briefly, and the suspects in full.

        Returns the suspects, and then the masks, the cores and the wrong-label control.
        """
        screen = Screen(self, task)
        (brief,) = _run_and_record([screen.cores()], task, steps)
        with task.run.progress.task("Choosing suspects", len(task.data)), task.run.meter() as cost:
            suspects = screen.suspects(brief.masks)
        steps.append(StepCost(step="Choosing suspects", method=None, **cost.model_dump()))
        nothing = SearchResult(brief.stages[:, :0], brief.curve[:0, :0])
        masks: Parts = []
        cores: Parts = [(task.classes, brief)]
        wrong: Parts = [((), nothing)]
        if rest := [label for label in task.classes if label not in suspects]:
            masks.append((rest, _run_and_record([screen.masks(rest)], task, steps)[0]))
        if suspects:
            narrowed = task.only(suspects)
            searches = mask_searches(self, narrowed) + core_searches(self, narrowed)
            full = _run_and_record(searches, task, steps)
            for parts, found in zip((masks, cores, wrong), full, strict=True):
                parts.append((narrowed.classes, found))
        return suspects, [merged(task, *parts) for parts in (masks, cores, wrong)]

    def _find(
        self, data: ImageSet, split: Split, task: SearchTask, searches: list[Search]
    ) -> Finding:
        model, run, steps = task.model, task.run, Steps()
        others = dict.fromkeys(task.classes, self.other_images)
        if self.thorough:
            suspects, (*trials, cores, wrong) = None, _run_and_record(searches, task, steps)
        else:
            suspects, (*trials, cores, wrong) = self._screened(task, steps)
            few = min(self.other_images, OTHER_IMAGES)
            others |= {label: few for label in task.classes if label not in suspects}

        held_out = data.select(split.held_out)
        table = outcomes.pairings(task, held_out, others)
        if suspects is not None:
            table = table.with_columns(suspect=np.isin(table["target"], suspects))
        clean = run.predict(model, data)["prediction"][split.held_out][table["row"]]
        filters = _filters(task, trials, cores, wrong, screened=suspects is not None)
        title = "Testing on held-out images"
        with run.progress.task(title, outcomes.images_needed(table, filters)), run.meter() as cost:
            table = outcomes.predict_filtered(task, held_out, table, filters)
        steps.append(StepCost(step=title, method=None, **cost.model_dump()))
        table = table.with_columns(clean=clean)

        names = np.array([data.class_names[label] for label in task.classes])
        later = [name for name in filters if name.startswith("trial_")]
        stages = {n: f"stage_{n}" for n in range(len(trials[0].stages)) if f"stage_{n}" in filters}
        stages[len(trials[0].stages)] = "mask"
        masks = trials[0].masks
        hfss = searches[0].method == "hfss"
        small = [data.class_names[label] for label in split.too_small]
        distinct = {c: cores.masks[task.classes.index(c)] for c in patterned(table)}
        return CausalFinding(
            causes=partial(causes, data, distinct),
            in_data=[*distinct, *split.too_small],
            cue="frequency",
            table=table,
            measures=outcomes.measures(later, screened=suspects is not None),
            rule=self._rule,
            class_column="target",
            rulings=self._small_rulings(data, split),
            exhibits={
                "masks": {
                    "class_names": names,
                    "masks": masks.numpy(),
                    "cores": cores.masks.numpy(),
                    "wrong_label_cores": wrong.masks.numpy(),
                    "stages": trials[0].stages.numpy(),
                    "trials": torch.stack([trial.masks for trial in trials]).numpy(),
                },
                "curves": {
                    "masks": torch.stack([trial.curve for trial in trials]).numpy(),
                    "cores": cores.curve.numpy(),
                    "wrong_label_cores": wrong.curve.numpy(),
                },
                "examples": examples(
                    task, held_out, table, filters, ["mask", "core", "removed", *later]
                ),
                "split": {
                    "search_ids": data.table["id"][split.search],
                    "held_out_ids": data.table["id"][split.held_out],
                },
            },
            details=FrequencyDetails(
                search=searches[0].method,
                core_search=searches[-1].method,
                budgets=list(stage_budgets(self.budget, len(task.grid.stages))) if hfss else None,
                coverage=coverage_of(masks),
                core_coverage=coverage_of(cores.masks),
                search_images=len(split.search),
                held_out_images=len(split.held_out),
                left_out=small,
                empty_masks=names[~masks.flatten(1).any(1).numpy()].tolist(),
                thresholds=THRESHOLDS,
                shortcut_classes=shortcut_counts(task, table, filters, stages),
                steps=steps,
                suspects=None if suspects is None else [data.class_names[c] for c in suspects],
            ).model_dump(exclude_defaults=True),
            notes=[] if suspects is None else [_screening_note(len(suspects), len(task.classes))],
        )


def _run_and_record(searches: list[Search], task: SearchTask, steps: Steps) -> list[SearchResult]:
    """Runs the searches, and adds the cost of each to `steps`."""
    done = run_searches(searches, task)
    for search, (_, cost) in zip(searches, done, strict=True):
        steps.append(StepCost(step=search.title, method=search.method, **cost.model_dump()))
    return [found for found, _ in done]


def _offer_note(offered: int, classes: int) -> str:
    return (
        "Only classes whose images have stripes or a band of grain of their own are searched, and "
        f"that is {offered or 'none'} of the {classes}. To search every class, add --probe default "
        "--probe frequency."
    )


def _screening_note(suspects: int, classes: int) -> str:
    return (
        f"A brief search of each class raised a suspicion for {suspects or 'none'} of the "
        f"{classes}. Only suspect classes get the full searches and the wrong-label control. Add "
        "--thorough to give them to every class."
    )


def _filters(
    task: SearchTask,
    trials: list[SearchResult],
    cores: SearchResult,
    wrong: SearchResult,
    screened: bool,
) -> dict[str, Filter]:
    masks = trials[0].masks
    filters = {
        "mask": Filter(masks),
        "core": Filter(cores.masks),
        "removed": Filter(complement(cores.masks), only="own"),
        "wrong_label": Filter(wrong.masks, "suspect" if screened else None, "wrong_target"),
        "low_pass": Filter(task.grid.low_pass(coverage_of(masks))),
        "low_pass_core": Filter(task.grid.low_pass(coverage_of(cores.masks))),
    }
    for stage, wider in enumerate(() if screened else trials[0].stages[:-1], 1):
        filters[f"stage_{stage}"] = Filter(wider, only="own")
    for number, trial in enumerate(trials[1:], 2):
        filters[f"trial_{number}"] = Filter(trial.masks, only="own")
    return filters


def patterned(table: Table) -> list[int]:
    """Lists the classes whose core does far better than a low-pass filter of the same size."""
    core, blur = (outcomes.rates(column, "")["j"] for column in ("core", "low_pass_core"))
    return [
        label
        for label, rows in table.split("target").items()
        if (blur.estimate(rows).value or 0) < _BLUR_KEEPS * (core.estimate(rows).value or 0)
    ]


def causes(data: ImageSet, cores: Mapping[int, Tensor], result: ProbeResult) -> list[Cause]:
    """Makes a single cause of all the flagged classes that are in `cores`."""
    if not (labels := [label for label in flagged(result, data) if label in cores]):
        return []
    kept = complement(torch.stack([cores[label] for label in labels]).any(0))
    found = result.classes[data.class_names[labels[0]]].estimates
    cause = Cause(
        "relies",
        f"The model recognises {CLASSES} by a pattern of stripes or grain.",
        labels,
        evidence="A few spatial frequencies are enough for the model to give that answer, and "
        "without them it misses most of the class.",
        pull=found["core_j"],
        equaliser=Equaliser(KeepFrequencies(kept.numpy()), data, "that pattern is filtered out"),
    )
    return [cause]


def shortcut_counts(
    task: SearchTask, table: Table, filters: Mapping[str, Filter], stages: Mapping[int, str]
) -> list[ShortcutCounts]:
    """Counts, as the paper does, the classes with a TPR above each threshold at each stage."""
    tprs = {stage: class_rates(table, column, task.classes) for stage, column in stages.items()}
    return [
        ShortcutCounts(
            stage=stage,
            coverage=coverage_of(filters[stages[stage]].masks),
            mean_tpr=float(tpr.mean()),
            counts=[int((tpr > threshold).sum()) for threshold in THRESHOLDS],
        )
        for stage, tpr in tprs.items()
    ]


def coverage_of(masks: Tensor) -> float:
    return int(masks.count_nonzero()) / masks.numel()


def examples(
    task: SearchTask,
    held_out: ImageSet,
    table: Table,
    filters: Mapping[str, Filter],
    columns: Sequence[str],
) -> Arrays:
    """[classes, examples, H, W, 3] pictures for the most suspect classes, under each filter.

    The examples are a class's first held-out images, whatever the model makes of them.
    """

    def rate(column: str, own: bool = True) -> Tensor:
        return class_rates(table, column, task.classes, own)

    lost = 1 - rate("removed") / rate("clean").clamp_min(1e-9)
    suspicion = torch.minimum(rate("core") - rate("core", own=False), lost)
    places = suspicion.argsort(descending=True, stable=True)[:_CLASSES_PICTURED].tolist()
    pictures: dict[str, list[Tensor]] = {name: [] for name in ("original", *columns)}
    for place in places:
        rows = np.resize(np.flatnonzero(held_out.table["label"] == task.classes[place]), _EXAMPLES)
        batch = held_out.load(rows, task.model.spec)
        pictures["original"].append(batch.images)
        for column in columns:
            keep = KeepFrequencies(filters[column].masks[place].numpy(), task.model.spec.mean)
            filtered = keep(batch, batch.ids).images
            low, high = filtered.amin((1, 2, 3), True), filtered.amax((1, 2, 3), True)
            pictures[column].append((filtered - low) / (high - low).clamp_min(1e-3))
    arrays = {name: as_bytes(torch.stack(images)) for name, images in pictures.items()}
    names = [held_out.class_names[task.classes[place]] for place in places]
    return {**arrays, "class_names": np.array(names)}


def split_images(
    settings: FrequencySettings, model: Classifier, data: ImageSet, seed: int
) -> Split:
    """Chooses the classes to test, and splits the images into those to search and to hold out."""
    assert settings.search_images is not None
    labels = data.table["label"]
    counts = np.bincount(labels, minlength=len(data.class_names))
    present = np.flatnonzero(counts).tolist()
    quotas = {c: min(settings.search_images, int(_SEARCH_SHARE * counts[c])) for c in present}
    search, held_out = split_by_unit(data.table, quotas, seed)
    searched = np.bincount(labels[search], minlength=len(counts))

    wanted = sorted({_class_index(name, model, data, present) for name in settings.classes})
    wanted = wanted or present
    small = [c for c in wanted if counts[c] < _FEWEST_IMAGES or searched[c] in (0, counts[c])]
    if small == wanted:
        sizes = listing((f"{data.class_names[c]}: {counts[c]}" for c in small), 5)
        raise UnmetNeedError(
            f"{data.source} has too few images to split ({sizes}). The frequency probe searches "
            f"on some and reports on the others, so a class needs {_FEWEST_IMAGES} images, from "
            "more than one unit, such as a patient. Add images."
        )
    if np.count_nonzero(searched) < 2:
        raise UnmetNeedError(
            f"{data.source} has enough images of one class only. The frequency probe sets each "
            "class against others, so add images of a second class."
        )
    # A class with enough images, all of one unit, lacks an image of another.
    lacking = {c: max(_FEWEST_IMAGES - int(counts[c]), 1) for c in small}
    return Split(tuple(sorted(set(wanted) - set(small))), lacking, search, held_out)


def _class_index(name: str, model: Classifier, data: ImageSet, present: list[int]) -> int:
    for names in (data.class_names, model.class_names, list(map(str, model.module_outputs))):
        for spell in (str, str.casefold):
            found = [c for c in present if names and spell(names[c]) == spell(name)]
            if len(found) == 1:
                return found[0]
    known = [data.class_names[c] for c in present]
    raise InputError(
        f"frequency.classes names '{name}', which is not one class of {data.source}. "
        + choices(name, known)
    )
