"""Which factor each feature follows, after Addepalli et al. (2023).

A factor is the label or an attribute, as codes from zero. Weights sum to 1.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.data.splitting import Index

Floats = NDArray[np.float64]

NEITHER, DEAD = -1, -2

_ROUNDING = 1e-5  # of a feature's size: what varies less is the noise of 32-bit arithmetic
_MOST_ASSOCIATION = 0.2
_MOST_BY_CHANCE = 0.25


def balancing(groups: Index) -> Floats:
    """Weights under which every group counts the same."""
    weights = 1 / np.bincount(groups)[groups]
    return np.asarray(weights / weights.sum())


def standardised(values: NDArray[Any], weights: Floats) -> Floats:
    """Each column at mean 0 and variance 1, or all zeros if it is constant."""
    centred = values - weights @ values
    spread = np.sqrt(weights @ centred**2)
    alive = spread > _ROUNDING * np.abs(values).max(0)
    return np.asarray(centred / np.where(alive, spread, np.inf))


def correlation_ratios(standard: Floats, factor: Index, weights: Floats) -> Floats:
    """For each column. With two values, this is the size of Pearson's correlation."""
    sums = np.zeros((factor.max() + 1, standard.shape[1]))
    np.add.at(sums, factor, weights[:, None] * standard)
    return np.asarray(np.sqrt((sums**2 / np.bincount(factor, weights)[:, None]).sum(0)))


def output_correlations(standard: Floats, logits: NDArray[Any], weights: Floats) -> Floats:
    """The strongest with any class's centred logit: for two classes, with the logit difference."""
    outputs = standardised(logits - logits.mean(1, keepdims=True), weights)
    return np.asarray(np.abs(standard.T @ (weights[:, None] * outputs)).max(1))


def assigned(standard: Floats, ratios: Floats, threshold: float) -> Index:
    """Each feature's factor, or NEITHER or DEAD. `ratios` is [factors, features]."""
    follows = np.where(ratios.max(0) >= threshold, ratios.argmax(0), NEITHER)
    return np.where(standard.any(0), follows, DEAD)


def association(first: Index, second: Index, weights: Floats) -> float:
    """Cramér's V."""
    joint = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(joint, (first, second), weights)
    expected = np.outer(joint.sum(1), joint.sum(0))
    return math.sqrt(((joint - expected) ** 2 / expected).sum() / (min(joint.shape) - 1))


def effective_size(weights: Floats, units: NDArray[Any]) -> float:
    """Kish's, counting the images of one unit as one."""
    return float(1 / (np.bincount(np.unique(units, return_inverse=True)[1], weights) ** 2).sum())


def obstacle(
    factors: Sequence[Index], titles: Sequence[str], weights: Floats, units: NDArray[Any]
) -> str | None:
    """Why a count would mislead on this data, if it would."""
    for first, second in itertools.combinations(range(len(factors)), 2):
        if association(factors[first], factors[second], weights) > _MOST_ASSOCIATION:
            return (
                f"No weights make {titles[first]} and {titles[second]} independent, because some "
                "combinations have no image. Add such images, or choose fewer attributes with "
                "replication.attributes."
            )
    size = effective_size(weights, units)
    # Noise has a squared correlation ratio of about (values - 1) / size.
    needed = math.ceil(max(factor.max() for factor in factors) / _MOST_BY_CHANCE**2)
    if round(size) < needed:
        return (
            f"With groups weighted equally, the images are worth {size:,.0f} independent ones, and "
            f"it takes {needed:,} to tell a correlation from chance. Add images to the smallest "
            "groups."
        )
    return None
