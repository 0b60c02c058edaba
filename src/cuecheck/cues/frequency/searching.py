"""The searches of an audit: a brief one for every class, then masks, cores and the control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cuecheck.cues.frequency import outcomes
from cuecheck.cues.frequency.edits import complement
from cuecheck.cues.frequency.gradient import (
    classes_together,
    gradient_images,
    gradient_search,
    surrogate_images,
    surrogate_search,
)
from cuecheck.cues.frequency.hfss import hfss_search, removal_patches, single_search, stage_budgets
from cuecheck.cues.frequency.outcomes import Filter
from cuecheck.cues.frequency.settings import FrequencySettings
from cuecheck.cues.frequency.task import Found, Goal, SearchTask
from cuecheck.edits.spectrum import read_masks
from cuecheck.plugins import Need
from cuecheck.results.record import Cost

_FEWEST_CORE_STEPS = 40

OTHER_IMAGES = 20  # behind the FPRs of a class that is not suspect

_CORE_STEPS, _MASK_STEPS = 8, 4
_LENIENCE = 0.7  # of each bar, since a longer search may find a better core


@dataclass(frozen=True)
class Search:
    """A search that is ready to run, with what it is expected to cost."""

    title: str
    method: str
    workload: Cost
    find: Callable[[], Found]
    indivisible: bool = False  # all its classes fit one batch


def carry_out(searches: Sequence[Search], task: SearchTask) -> list[tuple[Found, Cost]]:
    """Processes share each search, or take whole ones of those that cannot be divided."""
    run = task.run

    def one(number: int) -> tuple[Found, Cost]:
        with run.progress.task(searches[number].title, images[number]), run.meter() as cost:
            found = searches[number].find()
        return found, cost

    _ = task.typical_margin  # while the processes are together, so that it is measured once
    images = [s.workload.forward_images + s.workload.backward_images for s in searches]
    whole = [number for number, search in enumerate(searches) if search.indivisible]
    done = {number: one(number) for number in range(len(searches)) if number not in whole}
    lots: list[list[int]] = [[] for _ in range(run.world.size)]
    for number in sorted(whole, key=lambda number: -images[number]) if len(lots) > 1 else whole:
        min(lots, key=lambda lot: sum(images[taken] for taken in lot)).append(number)
    for lot in run.shared("searches", len(lots), lambda n: {i: one(i) for i in lots[n]}):
        done |= lot
    return [done[number] for number in range(len(searches))]


def mask_searches(settings: FrequencySettings, task: SearchTask) -> list[Search]:
    """One for each trial."""
    return [_mask_search(settings, task, trial) for trial in range(settings.trials)]


def _mask_search(settings: FrequencySettings, task: SearchTask, trial: int) -> Search:
    assert settings.coverage and settings.steps and settings.patch, "settings must be settled"
    if settings.masks:
        named = {task.model.module_outputs[c]: task.data.class_names[c] for c in task.classes}
        masks = read_masks(settings.masks, named, task.grid.shape)
        found = Found(masks[None], torch.zeros(len(masks), 0))
        return Search("Reading masks", "imported", Cost(), lambda: found)
    title = "Searching for masks" + (f", trial {trial + 1}" if settings.trials > 1 else "")
    images = int(np.isin(task.data.table["label"], task.classes).sum())
    if settings.search == "single":
        patches = int(removal_patches(task.grid, settings.patch).max()) + 1
        find = partial(single_search, task, settings.coverage, settings.patch)
        return Search(title, "single", Cost(forward_images=patches * images), find)
    if settings.search == "hfss":
        budgets = stage_budgets(settings.budget, len(task.grid.stages))
        cost = Cost(forward_images=sum(budgets) * images)
        return Search(title, "hfss", cost, partial(hfss_search, task, budgets, trial))
    goal = Goal(settings.coverage, spare_others=settings.objective == "j")
    return _our_search(title, settings.search, task, goal, settings.steps, trial)


def core_searches(settings: FrequencySettings, task: SearchTask) -> list[Search]:
    """The cores and their control.

    The papers define no core, so whichever search finds the masks, the verdict rests on one of
    the two whose error rates have been measured.
    """
    assert settings.steps
    gradients = Need.GRADIENTS in task.model.offers and settings.search != "surrogate"
    method = "gradient" if gradients else "surrogate"
    steps = max(settings.steps // 2, min(settings.steps, _FEWEST_CORE_STEPS))
    goals = {
        "Searching for cores": Goal(settings.core_coverage, necessary=True),
        "Searching with wrong labels": Goal(settings.core_coverage, wrong_label=True),
    }
    return [_our_search(title, method, task, goal, steps, 0) for title, goal in goals.items()]


def _our_search(
    title: str, method: str, task: SearchTask, goal: Goal, steps: int, trial: int
) -> Search:
    if method == "gradient":
        images = len(task.classes) * gradient_images(task, goal, steps)
        cost, find = Cost(forward_images=images, backward_images=images), gradient_search
    else:
        images = len(task.classes) * surrogate_images(task, goal, steps)
        cost, find = Cost(forward_images=images), surrogate_search
    indivisible = len(task.classes) <= (classes_together(task, goal) if method == "gradient" else 1)
    return Search(title, method, cost, partial(find, task, goal, steps, trial), indivisible)


@dataclass(frozen=True)
class Screen:
    settings: FrequencySettings
    task: SearchTask

    def cores(self) -> Search:
        brief = core_searches(replace(self.settings, steps=self._steps(_CORE_STEPS)), self.task)[0]
        return replace(brief, title="Screening for cores")

    def masks(self, classes: Sequence[int]) -> Search:
        settings = replace(self.settings, steps=self._steps(_MASK_STEPS))
        brief = mask_searches(settings, self.task.only(classes))[0]
        return replace(brief, title="Searching briefly for masks")

    def _steps(self, most: int) -> int:
        """Up to 64 px a full search takes four times the steps, and so does a brief one."""
        assert self.settings.steps
        return min(max(most, most * self.settings.steps // 40), self.settings.steps)

    def suspects(self, cores: Tensor) -> list[int]:
        """Judged on the search images, which flatter a core, so that held-out ones stay unseen."""
        task = self.task
        kept = self._recall(task.classes, cores)
        enough = kept >= _LENIENCE * self.settings.tolerance
        if not (classes := [c for c, ok in zip(task.classes, enough.tolist(), strict=True) if ok]):
            return []
        whole = self._recall(classes, torch.ones_like(cores[enough]))
        lost = whole - self._recall(classes, complement(cores[enough]))
        needed = lost >= _LENIENCE * outcomes.RECALL_LOST * whole
        return [c for c, suspect in zip(classes, needed.tolist(), strict=True) if suspect]

    def _recall(self, classes: Sequence[int], masks: Tensor) -> Tensor:
        task = self.task.only(classes)
        table = outcomes.pairings(task, task.data, dict.fromkeys(classes, 0))
        table = outcomes.predict_filtered(task, task.data, table, {"seen": Filter(masks)})
        return outcomes.class_rates(table, "seen", classes)


def merged(task: SearchTask, *parts: tuple[Sequence[int], Found]) -> Found:
    """In the task's class order, later parts winning. What was not searched is empty, or NaN."""
    first, steps = parts[0][1], max(found.curve.shape[1] for _, found in parts)
    stages = first.stages.new_zeros(len(first.stages), len(task.classes), *task.grid.shape)
    curve = torch.full((len(task.classes), steps), torch.nan)
    for classes, found in parts:
        places = np.searchsorted(task.classes, classes).tolist()
        stages[:, places], curve[places] = found.stages, torch.nan
        curve[places, : found.curve.shape[1]] = found.curve
    return Found(stages, curve)
