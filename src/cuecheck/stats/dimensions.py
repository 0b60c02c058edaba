"""How much of a representation follows shape, and how much texture (Islam et al., 2021)."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from cuecheck.core.table import Table
from cuecheck.stats.intervals import Estimate, clustered_mean

Factor = Literal["shape", "texture", "residual"]
FACTORS: tuple[Factor, ...] = ("shape", "texture", "residual")


def covariances(features: NDArray[Any], labels: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Returns each image's part in the covariances, from features [images, textures, channels].

    Every pair counts: one image under two textures, and two classes' images under one texture.
    The other cue's means are taken out first. Left in, they would count against the score: with
    two classes, enough to cancel the texture's.
    """
    centred = features.astype(np.float64) - features.mean((0, 1), dtype=np.float64)
    textures = features.shape[1]
    by_image, by_texture = centred - centred.mean(0), centred - centred.mean(1, keepdims=True)
    with_others, total = np.empty(len(labels)), by_texture.sum(0)
    for label in np.unique(labels):
        own = by_texture[labels == label]
        others = (total - own.sum(0)) / (len(labels) - len(own))
        with_others[labels == label] = (own * others).sum((1, 2)) / textures
    with_itself = np.square(by_image.sum(1)).sum(1) - np.square(by_image).sum((1, 2))
    return {
        "shape": with_itself / (textures * (textures - 1)),
        "texture": with_others,
        "variance": np.square(centred).sum((1, 2)) / textures,
    }


def estimate(table: Table, factor: Factor, share: bool, level: float) -> Estimate:
    """Estimates a factor's score, or its share after the softmax, by the delta method."""
    variance = table["variance"].mean()
    if not variance > 0:
        return Estimate()
    values, influences = np.ones(3), np.zeros((3, table.row_count))
    # An image is on both sides of the texture pairs, so it moves that sum twice as much.
    for index, (name, sides) in enumerate((("shape", 1), ("texture", 2))):
        values[index] = table[name].mean() / variance
        moved = sides * (table[name] - table[name].mean())
        influences[index] = (moved - values[index] * (table["variance"] - variance)) / variance
    if share:
        values = softmax(values)
        influences = values[:, None] * (influences - values @ influences)
    index = FACTORS.index(factor)
    return clustered_mean(values[index] + influences[index], table.codes("unit"), level)
