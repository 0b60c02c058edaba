"""Search on some images, then measure the masks and their controls on the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from cuecheck.data.imageset import ImageSet
from cuecheck.evidence.causes import CausalFinding
from cuecheck.evidence.margins import rule_with_margin
from cuecheck.interventions.spectrum import complement
from cuecheck.learned.frequency.hfss import stage_budgets
from cuecheck.learned.frequency.task import Found, SearchTask
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.frequency import causes, exhibits, outcomes, screening
from cuecheck.probes.frequency.outcomes import Filter
from cuecheck.probes.frequency.searching import Search, carry_out, core_searches, mask_searches
from cuecheck.probes.frequency.settings import FrequencySettings
from cuecheck.probes.frequency.split import Split, split_images
from cuecheck.results.finding import Finding, Ruling
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run

Steps = list[dict[str, Any]]
Parts = list[tuple[Sequence[int], Found]]

_MARGIN = 0.7
_SUSPECT_SHARE = 0.1  # a guess, for the expected time


@register("frequency", revision=2)
@dataclass(frozen=True)
class FrequencyProbe(FrequencySettings, Planned):
    """Finds the classes that the model recognises from a few patterns of stripes or grain.

    Every image is a sum of wave patterns, from coarse to fine, called spatial frequencies. For each
    class, the probe searches for a small set of them, the core, and tests it on images that the
    search never saw. The model relies on a core if the core alone lets it tell the class from the
    others, and if removing the core makes it miss over half of the images that it had right.
    """

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        probe = self.settled(model)
        split = split_images(probe, model, data, run.seed_for("frequency split"))
        task = SearchTask(model, data.select(split.search), split.classes, run)
        searches = mask_searches(probe, task) + core_searches(probe, task)
        workload = probe._workload(data, split, task, searches)
        return Job(probe, workload, partial(probe._find, data, split, task, searches))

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
            screen = screening.Screen(self, task)
            brief = screen.cores().workload, screen.masks(task.classes).workload
            tested = len(split.search) + 3 * own + 2 * len(task.classes) * screening.OTHER_IMAGES
            share = max(_SUSPECT_SHARE, 1 / len(task.classes))
            forward = int(share * forward) + tested + sum(w.forward_images for w in brief)
            backward = int(share * backward) + sum(w.backward_images for w in brief)
        return Cost(forward_images=forward + 2 * len(split.held_out), backward_images=backward)

    def _screened(self, task: SearchTask, steps: Steps) -> tuple[list[int], list[Found]]:
        """The suspect classes, and every class's mask, core and control."""
        screen = screening.Screen(self, task)
        (brief,) = _carried_out([screen.cores()], task, steps)
        with task.run.progress.task("Choosing suspects", len(task.data)), task.run.meter() as cost:
            suspects = screen.suspects(brief.masks)
        steps.append({"step": "Choosing suspects", "method": None, **cost.model_dump()})
        nothing = Found(brief.stages[:, :0], brief.curve[:0, :0])
        masks: Parts = []
        cores: Parts = [(task.classes, brief)]
        wrong: Parts = [((), nothing)]
        if rest := [label for label in task.classes if label not in suspects]:
            masks.append((rest, _carried_out([screen.masks(rest)], task, steps)[0]))
        if suspects:
            narrowed = task.only(suspects)
            searches = mask_searches(self, narrowed) + core_searches(self, narrowed)
            full = _carried_out(searches, task, steps)
            for parts, found in zip((masks, cores, wrong), full, strict=True):
                parts.append((narrowed.classes, found))
        return suspects, [screening.merged(task, *parts) for parts in (masks, cores, wrong)]

    def _find(
        self, data: ImageSet, split: Split, task: SearchTask, searches: list[Search]
    ) -> Finding:
        model, run, steps = task.model, task.run, Steps()
        others = dict.fromkeys(task.classes, self.other_images)
        if self.thorough:
            suspects, (*trials, cores, wrong) = None, _carried_out(searches, task, steps)
        else:
            suspects, (*trials, cores, wrong) = self._screened(task, steps)
            few = min(self.other_images, screening.OTHER_IMAGES)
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
        steps.append({"step": title, "method": None, **cost.model_dump()})
        table = table.with_columns(clean=clean)

        names = np.array([data.class_names[label] for label in task.classes])
        later = [name for name in filters if name.startswith("trial_")]
        stages = {n: f"stage_{n}" for n in range(len(trials[0].stages)) if f"stage_{n}" in filters}
        stages[len(trials[0].stages)] = "mask"
        masks = trials[0].masks
        hfss = searches[0].method == "hfss"
        screened = {} if suspects is None else {"suspects": [data.class_names[c] for c in suspects]}
        small = [data.class_names[label] for label in split.too_small]
        sizes = np.bincount(data.table["label"])
        rulings = {c: Ruling("inconclusive", int(sizes[c]), n) for c, n in split.too_small.items()}
        distinct = {c: cores.masks[task.classes.index(c)] for c in causes.patterned(table)}
        rule = rule_with_margin(self, _MARGIN, ["core_j"])
        rule.above["recall_lost"] = outcomes.RECALL_LOST
        return CausalFinding(
            causes=partial(causes.causes, data, distinct),
            in_data=[*distinct, *rulings],
            cue="frequency",
            table=table,
            measures=outcomes.measures(later, screened=suspects is not None),
            rule=rule,
            class_column="target",
            rulings={} if self.skip_small_classes else rulings,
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
                "examples": exhibits.examples(
                    task, held_out, table, filters, ["mask", "core", "removed", *later]
                ),
                "split": {
                    "search_ids": data.table["id"][split.search],
                    "held_out_ids": data.table["id"][split.held_out],
                },
            },
            details={
                "search": searches[0].method,
                "core_search": searches[-1].method,
                "budgets": stage_budgets(self.budget, len(task.grid.stages)) if hfss else None,
                "coverage": exhibits.coverage_of(masks),
                "core_coverage": exhibits.coverage_of(cores.masks),
                "search_images": len(split.search),
                "held_out_images": len(split.held_out),
                "left_out": small,
                "empty_masks": names[~masks.flatten(1).any(1).numpy()].tolist(),
                "thresholds": exhibits.THRESHOLDS,
                "shortcut_classes": exhibits.shortcut_counts(task, table, filters, stages),
                "steps": steps,
                **screened,
            },
            notes=[] if suspects is None else [_screening_note(len(suspects), len(task.classes))],
        )


def _carried_out(searches: list[Search], task: SearchTask, steps: Steps) -> list[Found]:
    """Adds the cost of each to `steps`."""
    done = carry_out(searches, task)
    for search, (_, cost) in zip(searches, done, strict=True):
        steps.append({"step": search.title, "method": search.method, **cost.model_dump()})
    return [found for found, _ in done]


def _screening_note(suspects: int, classes: int) -> str:
    return (
        f"Every class got a brief search, which raised a suspicion for {suspects or 'none'} of the "
        f"{classes}. Only suspect classes get the full searches and the wrong-label control. Add "
        "--thorough to give them to every class."
    )


def _filters(
    task: SearchTask, trials: list[Found], cores: Found, wrong: Found, screened: bool
) -> dict[str, Filter]:
    masks = trials[0].masks
    filters = {
        "mask": Filter(masks),
        "core": Filter(cores.masks),
        "removed": Filter(complement(cores.masks), only="own"),
        "wrong_label": Filter(wrong.masks, "suspect" if screened else None, "wrong_target"),
        "low_pass": Filter(task.grid.low_pass(exhibits.coverage_of(masks))),
        "low_pass_core": Filter(task.grid.low_pass(exhibits.coverage_of(cores.masks))),
    }
    for stage, wider in enumerate(() if screened else trials[0].stages[:-1], 1):
        filters[f"stage_{stage}"] = Filter(wider, only="own")
    for number, trial in enumerate(trials[1:], 2):
        filters[f"trial_{number}"] = Filter(trial.masks, only="own")
    return filters
