"""A linear discriminant with equal class priors, cross-validated by unit.

It is solved from each fold's sums, so all folds and the permuted control together cost about one
pass over the features. Fitting scikit-learn's ten times would cost more than decoding small images.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed
from cuecheck.data.splitting import chunks
from cuecheck.evidence.scanning.copies import Index
from cuecheck.evidence.scanning.features import class_sums
from cuecheck.evidence.scanning.views import Floats

FOLDS = 5
CONTROL = "control_"
_RIVALS = 3
_RIDGE = 0.02
_BLOCK = 4096


@dataclass(frozen=True)
class Design:
    """The draws that every cue shares. Labels are numbered from zero, with none missing."""

    labels: Index
    permuted: Index
    folds: Index
    steps: Index  # [N, rivals]; added to a label, they name the other classes that are asked

    @classmethod
    def of(cls, labels: Index, units: NDArray[Any], seed: int) -> "Design":
        draw = np.random.default_rng(derive_seed(seed, "scan"))
        classes = int(labels.max()) + 1
        units = np.unique(units, return_inverse=True)[1]
        # A unit's images of one class stay together, so the control is as clustered as the labels.
        cells, cell_of = np.unique(units * classes + labels, return_inverse=True)
        permuted = draw.permutation(cells % classes)[cell_of]
        # Units are dealt to the folds class by class, each under the rarest class that it holds.
        rarity = np.full(units.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(rarity, units, np.bincount(labels)[labels] * classes + labels)
        turns = np.lexsort((draw.random(len(rarity)), rarity)).argsort()
        first = draw.integers(classes - 1, size=(len(labels), 1))
        steps = 1 + (first + np.arange(min(_RIVALS, classes - 1))) % (classes - 1)
        return cls(labels, permuted, turns[units] % FOLDS, steps)

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1


def cross_validate(values: Floats, design: Design) -> Arrays:
    """Each image's outcomes from a learner that never saw its unit, and the control's.

    A class accepts an image if its probability is above the prior, which is the best rule for
    telling that class from the rest. `rivals` are other classes that were asked too.
    """
    folds = [np.flatnonzero(design.folds == fold) for fold in range(FOLDS)]
    width, classes = values.shape[1], design.classes
    moments = np.zeros((FOLDS, width, width))
    for fold, rows in enumerate(folds):
        for block in chunks(rows, _BLOCK):
            part = values[block].astype(np.float64)
            moments[fold] += part.T @ part
    found: Arrays = {}
    for prefix, labels in (("", design.labels), (CONTROL, design.permuted)):
        cells = design.folds * classes + labels
        counts = np.bincount(cells, minlength=FOLDS * classes).reshape(FOLDS, classes)
        sums = class_sums(values, cells, FOLDS * classes).reshape(FOLDS, classes, width)
        asked = np.column_stack([labels, (labels[:, None] + design.steps) % classes])
        prediction, lift = np.zeros_like(labels), np.zeros(asked.shape, np.float32)
        for fold, rows in enumerate(folds):
            weights, bias = fit(*(each.sum(0) - each[fold] for each in (counts, sums, moments)))
            for block in chunks(rows, _BLOCK):
                scores = weights @ values[block].T + bias[:, None]
                prediction[block] = scores.argmax(0)
                odds = np.exp(np.maximum(scores - scores.max(0), -60))
                odds /= odds.mean(0)
                lift[block] = np.take_along_axis(odds.T, asked[block], 1)
        accepted = lift > 1.001  # a tie accepts nothing
        outcomes = {"label": labels, "prediction": prediction, "rivals": asked[:, 1:]}
        outcomes |= {"accepted": accepted[:, 0], "rivals_accepted": accepted[:, 1:]}
        found |= {prefix + name: column for name, column in outcomes.items()}
        found.setdefault("lift", lift[:, 0])
    return found


def fit(counts: NDArray[Any], sums: NDArray[Any], moments: NDArray[Any]) -> tuple[Floats, Floats]:
    """Weights [C, D] and biases [C], from each class's count and sum, and the sum of x xᵀ."""
    total, width = max(int(counts.sum()), 1), len(moments)
    means = sums / np.maximum(counts, 1)[:, None]
    within = (moments - means.T @ sums) / total
    weights = np.linalg.solve(within + (_RIDGE + width / total) * np.eye(width), means.T).T
    bias = np.where(counts > 0, -0.5 * np.einsum("ij,ij->i", weights, means), -1e30)
    return weights.astype(np.float32), bias.astype(np.float32)
