"""The `borders` scan."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.plugins import register
from cuecheck.scanning import SIDE, Floats
from cuecheck.scanning.judging import Tolerance, numbers, predict_labels
from cuecheck.scanning.survey import PLANES, ScanFinding, Survey, Views

_SIDES = ("top", "bottom", "left", "right")
_CORNERS = ("top left", "top right", "bottom left", "bottom right")
_NAMES = (
    *(f"{plane} along the {side} edge" for plane in PLANES for side in _SIDES),
    *(f"{plane} in the {corner} corner" for plane in PLANES for corner in _CORNERS),
    *(f"{plane} of the {side} edge against its inside" for plane in PLANES for side in _SIDES),
    *(f"contrast of the {side} edge with its inside" for side in _SIDES),
    *(f"variation along the {side} edge" for side in _SIDES),
)


@register("borders", revision=1)
@dataclass(frozen=True)
class BordersScan:
    """Predicts the label from the outer sixteenth of each side alone.

    Frames, padding, vignettes and corner tags lie in that border. Scenery lies there too, so
    classes of ordinary photographs often differ in their borders without any fault in the data.
    """

    allowed_by: ClassVar[tuple[str, ...]] = ("background",)  # the probe of the same cue

    tolerance: Tolerance = 0.1

    def describe(self, views: Views) -> Arrays:
        small = views.thumbnails
        outer, inner, edge = _lines(small, 0), _lines(small, 1), _lines(views.lattices, 0)
        ends = (slice(0, 2), slice(SIDE - 2, SIDE))
        corners = [small[:, :, down, across].mean((2, 3)) for down in ends for across in ends]
        step = edge - inner
        columns = [
            *(outer + inner).mean(3) / 2,
            *np.stack(corners, 1),
            *step.mean(3),
            np.log1p(np.abs(step[0]).mean(2)),
            np.log1p(edge[0].std(2)),
        ]
        return {"numbers": np.concatenate(columns).T}

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        found = predict_labels(survey, numbers(_NAMES, described["numbers"]), self.tolerance)
        return replace(found, audit=["--probe", "border"])


def _lines(planes: Floats, depth: int) -> Floats:
    """[3, sides, N, SIDE]: the line of pixels that lies `depth` in from each side."""
    far = -1 - depth
    return np.stack(
        [planes[:, :, depth], planes[:, :, far], planes[..., depth], planes[..., far]], 1
    )
