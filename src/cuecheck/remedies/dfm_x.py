"""DFM-X (Wang et al., 2023), with masks from our gradient search."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from cuecheck.core.need import Need
from cuecheck.evidence import paired
from cuecheck.interventions.recompose import OtherClassFilter
from cuecheck.learned.frequency.gradient import gradient_images, gradient_search
from cuecheck.learned.frequency.imported import read_masks
from cuecheck.learned.frequency.recipes import SMALL_IMAGE
from cuecheck.learned.frequency.task import Goal, SearchTask
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.results.record import Stage
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.redrawing import fit_redrawn

_SEARCH_IMAGES = 100  # of each class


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
        cues.refuse_allowed("frequency", context)
        if self.masks:
            self._masks(model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        classes = tuple(paired.present(context.train.table))
        edit = OtherClassFilter(classes, self._masks(model, context, run).numpy(), model.spec.mean)
        return fit_redrawn(model, [Treatment("frequency", edit, self.chance)], context)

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
        steps = self.steps or (160 if task.pixels <= SMALL_IMAGE else 40)
        images = 2 * len(classes) * gradient_images(task, goal, steps)
        with run.progress.task("Searching for masks", images), run.meter() as cost:
            masks = gradient_search(task, goal, steps).masks
        context.record.stages.append(
            Stage(name="mask search", steps=steps, layers="none", seconds=cost.seconds, extra=True)
        )
        return masks
