"""The probe's settings, and the searches that they call for: brief ones, masks and cores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.spec import is_small
from cuecheck.cues.frequency import outcomes
from cuecheck.cues.frequency.gradient import (
    classes_together,
    gradient_images,
    gradient_search,
    surrogate_images,
    surrogate_search,
)
from cuecheck.cues.frequency.hfss import hfss_search, removal_patches, single_search, stage_budgets
from cuecheck.cues.frequency.outcomes import Filter, complement
from cuecheck.cues.frequency.task import FrequencyGrid, Goal, SearchResult, SearchTask
from cuecheck.edits.spectrum import read_masks
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need
from cuecheck.probing.effort import Margin, Sparing, Thorough, is_thorough
from cuecheck.results.record import Cost

_FEWEST_CORE_STEPS = 40

OTHER_IMAGES = 20  # behind the FPRs of a class that is not suspect

_CORE_STEPS, _MASK_STEPS = 8, 4
_LENIENCE = 0.7  # of each bar, since a longer search may find a better core


@dataclass(frozen=True)
class FrequencySettings:
    search: Annotated[
        Literal["auto", "gradient", "surrogate", "hfss", "single"],
        Field(description="Finds the masks. auto is gradient, or surrogate without gradients."),
    ] = "auto"
    classes: Annotated[
        tuple[str, ...],
        Field(description="Classes to test, by name or output index. Default: all."),
    ] = ()
    steps: Annotated[
        int | None,
        Field(ge=1, description="Effort of gradient and surrogate. Default: 160; 40 above 64 px."),
    ] = None
    objective: Annotated[
        Literal["j", "tpr"],
        Field(description="What gradient and surrogate raise: TPR − FPR, or the paper's TPR."),
    ] = "j"
    coverage: Annotated[
        float | None,
        Field(gt=0, lt=1, description="A mask's share of frequencies. Default: 0.6 ^ stages."),
    ] = None
    core_coverage: Annotated[
        float, Field(gt=0, lt=1, description="A core's share of frequencies.")
    ] = 0.02
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The core's TPR − FPR above which a class relies.")
    ] = 0.5
    margin: Margin = None
    search_images: Annotated[
        int | None,
        Field(ge=1, description="Most of a class to search on. Default: 100; 30 for hfss, single."),
    ] = None
    other_images: Annotated[
        int, Field(ge=1, description="Most images of other classes behind each FPR.")
    ] = 200
    skip_small_classes: Annotated[
        bool, Field(description="Whether classes too small to test are left out of the verdict.")
    ] = False
    trials: Annotated[
        int, Field(ge=1, description="Independent mask searches. The first is reported.")
    ] = 1
    budget: Annotated[
        str,
        Field(description="For hfss: CF-1, CF-2.1 to CF-2.10, ImageNet-1k, or counts by stage."),
    ] = "CF-2.3"
    patch: Annotated[
        int | None,
        Field(ge=1, description="For single: the side of a patch. Default: input side / 32."),
    ] = None
    masks: Annotated[
        Path | None,
        Field(description="Measure the masks in this file: the papers' pickle, or a masks.npz."),
    ] = None
    thorough: Thorough = None
    sparing: Sparing = False

    def settled(self, model: Classifier) -> Self:
        """Returns a copy with the defaults that depend on the model filled in."""
        grid = FrequencyGrid(model.spec.shape)
        has_gradients = Need.GRADIENTS in model.offers
        if self.search == "gradient" and not has_gradients:
            raise InputError(
                f"{model.source} gives no gradients, which frequency.search=gradient needs. "
                "Use frequency.search=surrogate."
            )
        search = self.search
        if search == "auto":
            search = "gradient" if has_gradients else "surrogate"
        stage_budgets(self.budget, len(grid.stages))
        if search == "hfss" and self.coverage not in (None, grid.paper_coverage):
            raise InputError(
                "frequency.coverage has no effect on hfss, whose stages set it. "
                "To stop at an earlier stage, give frequency.budget fewer counts, as in 200,800."
            )
        if self.trials > 1 and (self.masks or search == "single"):
            raise InputError(
                "frequency.trials needs a random search: gradient, surrogate or hfss, "
                "without frequency.masks."
            )
        unscreenable = search in ("hfss", "single") or self.trials > 1 or self.masks is not None
        effort_given = self.thorough is None and bool(
            self.classes or self.steps or self.other_images != FrequencySettings.other_images
        )
        thorough = unscreenable or effort_given or is_thorough(self.thorough, model)
        return replace(
            self,
            thorough=thorough,
            sparing=self.sparing and not thorough and not is_thorough(None, model),
            search=search,
            steps=self.steps or (160 if is_small(grid.shape) else 40),
            coverage=self.coverage or grid.paper_coverage,
            search_images=self.search_images or (30 if search in ("hfss", "single") else 100),
            patch=self.patch or max(min(grid.shape) // 32, 1),
        )


@dataclass(frozen=True)
class Search:
    """A search that is ready to run, with what it is expected to cost."""

    title: str
    method: str
    workload: Cost
    find: Callable[[], SearchResult]
    indivisible: bool = False  # all its classes fit one batch


def run_searches(searches: Sequence[Search], task: SearchTask) -> list[tuple[SearchResult, Cost]]:
    """Runs the searches. Processes share each one, or take whole ones that cannot be divided."""
    run = task.run

    def one(number: int) -> tuple[SearchResult, Cost]:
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
    """Prepares a search for masks for each trial."""
    return [_mask_search(settings, task, trial) for trial in range(settings.trials)]


def _mask_search(settings: FrequencySettings, task: SearchTask, trial: int) -> Search:
    assert settings.coverage and settings.steps and settings.patch, "settings must be settled"
    if settings.masks:
        named = {task.model.module_outputs[c]: task.data.class_names[c] for c in task.classes}
        masks = read_masks(settings.masks, named, task.grid.shape)
        found = SearchResult(masks[None], torch.zeros(len(masks), 0))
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
    """Prepares the search for cores, and its control with wrong labels.

    The papers define no core. So whichever search finds the masks, the verdict rests on
    `gradient` or `surrogate`.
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
    """The brief searches that decide which classes deserve the full ones."""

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
        """Picks the classes whose brief core looks both sufficient and necessary.

        It uses the search images, although they favour a core, so that held-out ones stay unseen.
        """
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


def merged(task: SearchTask, *parts: tuple[Sequence[int], SearchResult]) -> SearchResult:
    """Joins results for several sets of classes, in the task's class order.

    A later part replaces an earlier one. A class that none covers has empty masks and a NaN curve.
    """
    first, steps = parts[0][1], max(found.curve.shape[1] for _, found in parts)
    stages = first.stages.new_zeros(len(first.stages), len(task.classes), *task.grid.shape)
    curve = torch.full((len(task.classes), steps), torch.nan)
    for classes, found in parts:
        places = np.searchsorted(task.classes, classes).tolist()
        stages[:, places], curve[places] = found.stages, torch.nan
        curve[places, : found.curve.shape[1]] = found.curve
    return SearchResult(stages, curve)
