"""A frequency shortcut, planted in chosen classes of any image set."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from cuecheck.core.files import atomic
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet, TensorImages
from cuecheck.interventions.spectrum import AddGratings


def choose_gratings(
    classes: Sequence[int], seed: int, size: int = 32, count: int = 3, amplitude: float = 0.04
) -> dict[int, AddGratings]:
    """`count` middle frequencies for each class, with no two neighbours among them all."""
    band = [
        (down, across)
        for down in range(-size // 2, size // 2, 2)
        for across in range(1, size // 2, 2)
        if size / 6 <= np.hypot(down, across) <= size / 2.4
    ]
    picks = np.random.default_rng(seed).choice(len(band), (len(classes), count), replace=False)
    return {
        label: AddGratings(tuple(band[pick] for pick in row), amplitude)
        for label, row in zip(classes, picks, strict=True)
    }


def plant(
    data: ImageSet, gratings: Mapping[int, AddGratings], spec: InputSpec, seed: int
) -> TensorImages:
    """`data` in memory, with each class's gratings on all its images, rounded to 8 bits."""
    images = data.load(range(len(data)), spec).images.clone()
    seeds = torch.from_numpy(np.random.default_rng(seed).integers(2**62, size=len(data)))
    for label, grating in gratings.items():
        rows = np.flatnonzero(data.table["label"] == label)
        images[rows] = grating(data.load(rows, spec), seeds[rows]).images
    labels = torch.from_numpy(data.table["label"])
    return TensorImages((images * 255).round() / 255, labels, data.class_names, data.source)


def write_folders(data: ImageSet, spec: InputSpec, folder: Path) -> None:
    """Class folders of PNG files. Only for class names of our own, which are safe as paths."""
    for row, label in enumerate(data.table["label"]):
        pixels = data.load([row], spec).images[0].permute(1, 2, 0)
        with atomic(folder / data.class_names[label] / f"{row:05}.png") as file:
            Image.fromarray((pixels * 255).round().byte().numpy()).save(file, "PNG")
