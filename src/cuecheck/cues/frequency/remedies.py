"""DFM-X (Wang et al., 2023), the repair that `auto` uses, and the edits that they train with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.core.spec import Colour, is_small
from cuecheck.cues.frequency.gradient import gradient_images, gradient_search
from cuecheck.cues.frequency.task import Goal, SearchTask
from cuecheck.data.batch import Batch
from cuecheck.edits.base import picks, quick_uniform
from cuecheck.edits.spectrum import filtered, read_masks
from cuecheck.edits.swap import Bank
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.probing import paired
from cuecheck.results.record import AuditRecord, Stage
from cuecheck.training.augmentation import Augmentation, fit_augmented, refuse_allowed
from cuecheck.training.context import Context
from cuecheck.training.findings import Lead
from cuecheck.training.repair import Repair

_SEARCH_IMAGES = 100  # of each class


@dataclass(frozen=True)
class RedrawFrequencies:
    """Takes the frequencies in `mask` from a donor of a random class."""

    cue: ClassVar[str] = "frequency"
    bank: Bank
    mask: NDArray[np.bool_]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = self.bank.drawn(batch.labels, quick_uniform(seeds, 2), other_class=False)
        lent = self.bank.donors.images[rows].to(batch.images)
        change = filtered(lent - batch.images, torch.from_numpy(self.mask))
        return batch.with_images((batch.images + change).clamp_(0, 1))


@dataclass(frozen=True)
class OtherClassFilter:
    """DFM-X's edit: keep only the frequencies of another class's mask, and the mean colour."""

    cue: ClassVar[str] = "frequency"
    classes: tuple[int, ...]
    masks: NDArray[np.bool_]
    mean: Colour

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        drawn = picks(quick_uniform(seeds, 1)[:, 0], len(self.classes))
        masks = torch.from_numpy(self.masks)[drawn]
        masks[:, masks.shape[1] // 2, masks.shape[2] // 2] = True
        masks[torch.tensor(self.classes)[drawn] == batch.labels.cpu()] = True
        return batch.with_images(filtered(batch.images, masks, self.mean))


@register("dfm-x", revision=1)
@dataclass(frozen=True)
class DfmX:
    """Filters images with the frequency masks that the control has for other classes."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.GRADIENTS})

    chance: Annotated[
        float, Field(gt=0, le=1, description="X, the share of images that draw a class.")
    ] = 0.3
    masks: Annotated[
        Path | None,
        Field(description="A mask file. Default: search the control, on training images."),
    ] = None
    steps: Annotated[
        int | None, Field(ge=1, description="Of that search. Default: 160; 40 above 64 px.")
    ] = None

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        refuse_allowed("frequency", context)
        if self.masks:
            self._masks(model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        classes = tuple(paired.present(context.train.table))
        edit = OtherClassFilter(classes, self._masks(model, context, run).numpy(), model.spec.mean)
        return fit_augmented(model, [Augmentation("frequency", edit, self.chance)], context)

    def _masks(self, model: Classifier, context: Context, run: Run) -> Tensor:
        train = context.train
        classes = paired.present(train.table)
        if self.masks:
            return read_masks(
                self.masks, {c: train.class_names[c] for c in classes}, model.spec.shape
            )
        sample = train.select(paired.sampled(train, _SEARCH_IMAGES * len(classes), run, "dfm-x"))
        task = SearchTask(context.control(), sample, classes, run)
        goal = Goal(task.grid.paper_coverage)
        steps = self.steps or (160 if is_small(task.grid.shape) else 40)
        images = 2 * len(classes) * gradient_images(task, goal, steps)
        with run.progress.task("Searching for masks", images), run.meter() as cost:
            masks = gradient_search(task, goal, steps).masks
        context.record.stages.append(
            Stage(name="mask search", steps=steps, layers="none", seconds=cost.seconds, extra=True)
        )
        return masks


class FrequencyRepair(Repair):
    """Takes the flagged classes' core frequencies from random donors."""

    probe = "frequency"
    needs_search = True

    def accuracies(self, audit: AuditRecord) -> list[float]:
        return []

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        mask = _flagged_cores(lead.audit)
        if earlier and isinstance(earlier.edit, RedrawFrequencies):
            if not (mask & ~earlier.edit.mask).any():
                return None
            mask |= earlier.edit.mask
        return Augmentation(self.probe, RedrawFrequencies(context.bank(model), mask), order=20)


def _flagged_cores(audit: AuditRecord) -> np.ndarray:
    result = audit.results["frequency"]
    masks = audit.arrays[result.exhibits["masks"]]
    flagged = [result.classes[name].verdict == "relies" for name in masks["class_names"].tolist()]
    return np.asarray(masks["cores"][flagged].any(0))
