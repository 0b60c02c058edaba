"""What `auto` does about a trace of capture: it gives the other images that trace too."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from cuecheck.cues.capture.fitting import DISTORTIONS, Recapture
from cuecheck.data.batch import Batch
from cuecheck.edits.base import Edit, picks, quick_uniform, seeds_from
from cuecheck.models.classifier import Classifier
from cuecheck.probing.probe import Found
from cuecheck.training.context import Context
from cuecheck.training.repair import DrawnRepair

_AROUND = (-0.75, -0.25, 0.25, 0.75)  # in steps of the distortion's own levels


@dataclass(frozen=True)
class RandomRecapture:
    """Gives each image one of the `edits`, since no real trace is equally strong in every image."""

    cue: ClassVar[str] = "capture"
    edits: tuple[Recapture, ...]

    @classmethod
    def around(cls, edit: Recapture) -> "RandomRecapture":
        levels = np.sort(DISTORTIONS[edit.dial].levels)
        places = np.interp(edit.level, levels, range(len(levels))) + np.array(_AROUND)
        near = np.interp(places, range(len(levels)), levels).round(3).tolist()
        return cls(tuple(replace(edit, level=level) for level in near))

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, own = batch.images.clone(), seeds_from(seeds.numpy(), 0)
        chosen = picks(quick_uniform(seeds, 1)[:, 0], len(self.edits)).numpy()
        for number in np.unique(chosen):
            rows = np.flatnonzero(chosen == number)
            images[rows] = self.edits[number](batch.select(rows), own[rows]).images
        return batch.with_images(images)


class CaptureRepair(DrawnRepair):
    probe = "capture"
    needs_search = True
    order = 45  # a camera acts on all that lies before it

    def drawing(self, found: Found, model: Classifier, context: Context) -> Edit | None:
        edit = found.cause.equaliser and found.cause.equaliser.edit
        return RandomRecapture.around(edit) if isinstance(edit, Recapture) else None
