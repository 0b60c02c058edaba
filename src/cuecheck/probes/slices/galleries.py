"""Typical held-out members of each slice, beside random ones from the rest of its class."""

from collections.abc import Sequence

import numpy as np
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, scramble
from cuecheck.probes.slices.dividing import Divided

_PICTURED = 6
_LONGEST_SIDE = 160


def galleries(
    shown: Sequence[tuple[Divided, int]], data: ImageSet, answers: Index, spec: InputSpec, seed: int
) -> Arrays:
    """`gallery` is each picture's place in `shown`, and `inside` whether it is of the slice."""
    picks = [
        (row, place, inside)
        for place, (divided, number) in enumerate(shown)
        for inside, rows in zip((True, False), _chosen(divided, number, data, seed), strict=True)
        for row in rows
    ]
    rows, places, inside = np.array(picks, np.int64).reshape(-1, 3).T
    images = data.load(rows, spec).images
    if len(rows) and (scale := _LONGEST_SIDE / max(spec.shape)) < 1:
        size = [max(round(side * scale), 1) for side in spec.shape]
        images = functional.interpolate(images, size, mode="area")
    return {
        "images": (images.clamp(0, 1).movedim(1, -1) * 255).round().byte().numpy(),
        "answers": np.array(data.class_names)[answers[rows]],
        "gallery": places,
        "inside": inside.astype(bool),
    }


def _chosen(divided: Divided, number: int, data: ImageSet, seed: int) -> tuple[Index, Index]:
    inside, held = divided.slices == number, ~divided.fitted
    distances = np.linalg.norm(divided.points - divided.points[inside].mean(0), axis=1)
    members, rest = divided.rows[inside & held], divided.rows[~inside & held]
    typical = members[np.argsort(distances[inside & held], kind="stable")]
    return typical[:_PICTURED], rest[np.argsort(scramble(data.table["id"][rest], seed))][:_PICTURED]
