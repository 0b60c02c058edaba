"""Search on some images, then measure the masks and their controls on the others."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.spectrum import complement
from cuecheck.learned.frequency.hfss import stage_budgets
from cuecheck.learned.frequency.task import Found, SearchTask
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.frequency import exhibits, outcomes
from cuecheck.probes.frequency.outcomes import Filter
from cuecheck.probes.frequency.searching import Search, carry_out, core_searches, mask_searches
from cuecheck.probes.frequency.settings import FrequencySettings
from cuecheck.probes.frequency.split import Split, split_images
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.rules import Rule


@register("frequency", revision=1)
@dataclass(frozen=True)
class FrequencyProbe(FrequencySettings, Planned):
    """Finds the classes that the model recognises from a few spatial frequencies.

    For each class it searches for a small core of frequencies, then tests the core on images
    that the search never saw. A class relies on its core when the core is sufficient (alone, it
    tells the class from the others) and necessary (without it, recall at least halves).
    """

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        probe = self.settled(model)
        split = split_images(probe, model, data, run.seed_for("frequency split"))
        task = SearchTask(model, data.select(split.search), split.classes, run)
        searches = mask_searches(probe, task) + core_searches(probe, task)
        table = outcomes.pairings(task, data.select(split.held_out), self.other_images)
        own_only = len(task.grid.stages) + self.trials - 1
        tested = 3 * table.row_count + own_only * int(table["own"].sum()) + 2 * len(split.held_out)
        workload = Cost(
            forward_images=tested + sum(search.workload.forward_images for search in searches),
            backward_images=sum(search.workload.backward_images for search in searches),
        )
        return Job(probe, workload, partial(probe._find, data, split, task, searches))

    def _find(
        self, data: ImageSet, split: Split, task: SearchTask, searches: list[Search]
    ) -> Finding:
        model, run = task.model, task.run
        found, steps = [], []
        for search, (result, cost) in zip(searches, carry_out(searches, task), strict=True):
            found.append(result)
            steps.append({"step": search.title, "method": search.method, **cost.model_dump()})
        *trials, cores, wrong = found

        held_out = data.select(split.held_out)
        table = outcomes.pairings(task, held_out, self.other_images)
        clean = run.predict(model, data)["prediction"][split.held_out][table["row"]]
        filters = _filters(task, trials, cores, wrong)
        title = "Testing on held-out images"
        with run.progress.task(title, outcomes.images_needed(table, filters)), run.meter() as cost:
            table = outcomes.predict_filtered(task, held_out, table, filters)
        steps.append({"step": title, "method": None, **cost.model_dump()})
        table = table.with_columns(clean=clean)

        names = np.array([data.class_names[label] for label in task.classes])
        later = [name for name in filters if name.startswith("trial_")]
        stages = [*(name for name in filters if name.startswith("stage_")), "mask"]
        masks = trials[0].masks
        hfss = searches[0].method == "hfss"
        return Finding(
            cue="frequency",
            table=table,
            measures=outcomes.measures(later),
            rule=Rule(above={"core_j": self.tolerance, "recall_lost": 0.5}),
            class_column="target",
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
                "left_out": [data.class_names[label] for label in split.left_out],
                "empty_masks": names[~masks.flatten(1).any(1).numpy()].tolist(),
                "thresholds": exhibits.THRESHOLDS,
                "shortcut_classes": exhibits.shortcut_counts(task, table, filters, stages),
                "steps": steps,
            },
        )


def _filters(
    task: SearchTask, trials: list[Found], cores: Found, wrong: Found
) -> dict[str, Filter]:
    masks = trials[0].masks
    filters = {
        "mask": Filter(masks),
        "core": Filter(cores.masks),
        "removed": Filter(complement(cores.masks), own_only=True),
        "wrong_label": Filter(wrong.masks, target="wrong_target"),
        "low_pass": Filter(task.grid.low_pass(exhibits.coverage_of(masks))),
        "low_pass_core": Filter(task.grid.low_pass(exhibits.coverage_of(cores.masks))),
    }
    for stage, wider in enumerate(trials[0].stages[:-1], 1):
        filters[f"stage_{stage}"] = Filter(wider, own_only=True)
    for number, trial in enumerate(trials[1:], 2):
        filters[f"trial_{number}"] = Filter(trial.masks, own_only=True)
    return filters
