"""The probe's settings, the classes that it tests, and the images that it keeps from the search."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.cues.frequency.hfss import stage_budgets
from cuecheck.cues.frequency.task import FrequencyGrid
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, split_by_unit
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need
from cuecheck.probing.effort import SMALL_IMAGE, Margin, Thorough, is_thorough

_SEARCH_SHARE = 0.4
_FEWEST_IMAGES = 5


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
        bool,
        Field(description="Whether classes too small to test are left out of the verdict."),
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

    def settled(self, model: Classifier) -> Self:
        """A copy with no default left open."""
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
        return replace(
            self,
            thorough=unscreenable or effort_given or is_thorough(self.thorough, model),
            search=search,
            steps=self.steps or (160 if grid.shape[0] * grid.shape[1] <= SMALL_IMAGE else 40),
            coverage=self.coverage or grid.paper_coverage,
            search_images=self.search_images or (30 if search in ("hfss", "single") else 100),
            patch=self.patch or max(min(grid.shape) // 32, 1),
        )


@dataclass(frozen=True)
class Split:
    classes: tuple[int, ...]
    too_small: dict[int, int]  # classes that cannot be split, with the images that each lacks
    search: Index
    held_out: Index


def split_images(
    settings: FrequencySettings, model: Classifier, data: ImageSet, seed: int
) -> Split:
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
