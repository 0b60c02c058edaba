"""The `colour-statistics` scan."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.plugins import register
from cuecheck.scanning.judging import Tolerance, numbers, predict_labels
from cuecheck.scanning.survey import PLANES, ScanFinding, Survey, Views

# Places among an image's 256 sorted pixels.
_RANKS = {
    "lowest": 2,
    "lower quartile of": 64,
    "median": 128,
    "upper quartile of": 191,
    "highest": 253,
}
_NAMES = (
    *(f"{rank} {plane}" for plane in PLANES for rank in _RANKS),
    *(f"mean {plane}" for plane in PLANES),
    *(f"spread of {plane}" for plane in PLANES),
    *(f"{plane} of the {tone}" for tone in ("highlights", "shadows") for plane in PLANES[1:]),
    "saturation",
    "share of grey pixels",
)


@register("colour-statistics", revision=1)
@dataclass(frozen=True)
class ColourStatisticsScan:
    """Predicts the label from the distribution of colours alone, wherever they lie.

    This reveals classes that differ in lighting, staining or white balance. It also reveals the
    objects' own colours, which may be a legitimate sign of the class.
    """

    allowed_by: ClassVar[tuple[str, ...]] = ("colour",)  # the probe of the same cue

    tolerance: Tolerance = 0.1

    def describe(self, views: Views) -> Arrays:
        pixels = views.thumbnails[:, :, ::2, ::2].reshape(3, len(views.each), -1)
        ranked = np.sort(pixels)
        light, chroma = pixels[0], pixels[1:]
        # A cast is plainest in what would otherwise be white or black.
        tones = light >= ranked[0, :, -16, None], light <= ranked[0, :, 15, None]
        saturation = np.sqrt(np.square(chroma).sum(0))
        columns = [
            *ranked[:, :, list(_RANKS.values())].transpose(0, 2, 1),
            pixels.mean(2),
            np.log1p(pixels.std(2)),
            *((chroma * tone).sum(2) / tone.sum(1) for tone in tones),
            [np.log1p(saturation.mean(1)), (saturation < 2).mean(1)],
        ]
        return {"numbers": np.concatenate(columns, dtype=np.float32).T}

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        found = predict_labels(survey, numbers(_NAMES, described["numbers"]), self.tolerance)
        return replace(found, audit=["--probe", "colour"])
