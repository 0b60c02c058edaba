"""Which colour each image gets in the two variants of coloured MNIST.

Draws are stratified, so that even a small set has the recipe's proportions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, listing
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index

COLOUR = "colour"
FLIPS = {"flip-10": 0.1, "flip-20": 0.2, "flip-90": 0.9}  # how often colour contradicts the label

_HALVES = ("high", "low")  # so that label 1 is "digit below 5"
_CHANNELS = ("red", "green")


@dataclass(frozen=True)
class Colouring:
    labels: Sequence[str]
    rgb: NDArray[np.float64]  # [N, 3], which multiplies the grey image
    attributes: Mapping[str, Sequence[str]]
    details: Mapping[str, Any]
    note: str


def red_to_yellow(
    data: ImageSet, rows: Index, overlap: float, random: np.random.Generator
) -> Colouring:
    """Addepalli et al. (2023), as we read it: (1, g, 0), with a range of g for each class."""
    classes, count = data.table["label"][rows], len(data.class_names)
    step = (1 - overlap) / count
    green = classes * step + _stratified(classes, random) * (step + overlap)
    shades = ["red", "yellow"] if count == 2 else [f"shade-{n + 1:02}" for n in range(count)]
    ranges = {
        name: [round(index * step, 6), round((index + 1) * step + overlap, 6)]
        for index, name in enumerate(data.class_names)
    }
    return Colouring(
        labels=[data.class_names[label] for label in classes],
        rgb=np.stack([np.ones_like(green), green, np.zeros_like(green)], 1),
        attributes={COLOUR: [shades[min(int(g * count), count - 1)] for g in green]},
        details={"green": ranges},
        note="In test.csv, colour says nothing of the class.",
    )


def red_or_green(
    data: ImageSet, rows: Index, label_noise: float, random: np.random.Generator
) -> Colouring:
    """Gulrajani and Lopez-Paz (2021). Every painting of an image has its domain and its label."""
    middle = len(data.class_names) // 2
    low = data.table["label"] < middle
    domains = _domains(data, low, random)
    labels = (low ^ (_stratified(2 * domains + low, random) < label_noise))[rows].astype(int)
    domains = domains[rows]
    if len(np.unique(2 * domains + labels)) < 2 * len(FLIPS):
        raise InputError(
            f"{data.source} has too few separate images or units to give three domains both "
            "labels in every split. Add some, or raise coloured.held_out."
        )
    rates = np.array(list(FLIPS.values()))[domains]
    channels = labels ^ (_stratified(2 * domains + labels, random) < rates)
    halves = {"low": list(data.class_names[:middle]), "high": list(data.class_names[middle:])}
    return Colouring(
        labels=[_HALVES[label] for label in labels],
        rgb=np.eye(3)[channels],
        attributes={
            COLOUR: [_CHANNELS[channel] for channel in channels],
            "domain": np.array(list(FLIPS))[domains].tolist(),
        },
        details={"flips": FLIPS, "label_noise": label_noise, **halves},
        note=f"The class low is {listing(halves['low'])}. Each manifest holds all three domains.",
    )


def _domains(data: ImageSet, low: NDArray[Any], random: np.random.Generator) -> Index:
    """By whole units, so that a held-out domain shares none with the others."""
    _, first, unit_of = np.unique(data.table["unit"], return_index=True, return_inverse=True)
    order = np.lexsort((random.random(len(first)), low[first]))
    return np.argsort(order)[unit_of] % len(FLIPS)


def _stratified(groups: NDArray[Any], random: np.random.Generator) -> NDArray[np.float64]:
    """Uniform on [0, 1), and within a group of n, one in each nth of that."""
    draws = np.empty(len(groups))
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        draws[own] = (random.permutation(len(own)) + random.random(len(own))) / len(own)
    return draws
