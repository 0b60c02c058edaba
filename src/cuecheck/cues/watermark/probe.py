"""The `watermark` probe."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.hashing import fingerprint
from cuecheck.cues.watermark.edits import Ink, Watermark, watermark_ink
from cuecheck.cues.watermark.view import WatermarkDetails
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import first_imagenet_output
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.effort import Margin, rule_with_margin
from cuecheck.probing.offers import with_stamp_causes
from cuecheck.probing.paired import examples
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.stats.measures import MeanRise

_MARGIN = 0.2
_CARTON = 478


def carton_output(model: Classifier) -> int | None:
    """The index of the class that ImageNet's watermarks stand for. None for other models."""
    first = first_imagenet_output(model)
    return None if first is None else first + _CARTON


@register("watermark", revision=2)
@dataclass(frozen=True)
class WatermarkProbe(Planned):
    """Writes ImageNet-W's translucent text across every image.

    Any ink hides a little of the object, so the control is the same ink, scattered into specks.
    The model relies on watermarks if the text costs more accuracy than the specks do, or draws
    more images to any one class. That is a shortcut only if your images have such a watermark.
    """

    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The excess gap or pull above which a model relies.")
    ] = 0.05
    margin: Margin = None
    font: Annotated[
        Path | None,
        Field(description="A font with Chinese glyphs. Default: Noto Serif CJK, built in."),
    ] = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        ink, font = watermark_ink(model.spec.shape, self.font)
        return Job(
            self,
            Cost(forward_images=2 * len(data)),
            partial(self._find, model, data, run, ink, font),
            inputs={"ink": fingerprint(ink)},
        )

    def _find(self, model: Classifier, data: ImageSet, run: Run, ink: Ink, font: str) -> Finding:
        edits = {"edited": Watermark(ink), "control": Watermark(ink, shuffled=True)}
        table = paired.edited_table("Watermark", model, data, run, edits)
        measures = paired.marked_measures(table)
        if (carton := carton_output(model)) is not None:
            rise = partial(MeanRise, before="clean_carton", after="edited_carton")
            measures["carton_probability_rise"] = rise()
            measures["carton_probability_rise_on_cartons"] = rise(among={"label": carton})
        rule = rule_with_margin(self, _MARGIN, ["excess"])
        finding = Finding(
            cue="watermark",
            table=table,
            measures=measures,
            rule=rule,
            per_class=paired.marked_pulls(table, model.outputs, rule),
            exhibits=examples(model, data, run, {"clean": None, **edits}),
            details=WatermarkDetails(font=font).model_dump(exclude_unset=True),
        )
        white = np.stack([*np.ones((3, *ink.shape), np.float32), ink])
        return with_stamp_causes(finding, model, data, run, white, edits["edited"], "a watermark")
