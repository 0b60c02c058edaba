"""The edit that probes and remedies share."""

from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from cuecheck.data.batch import Batch


class Intervention(Protocol):
    """A frozen dataclass whose fields settle the edit, since they go into the cache key.

    `seeds` holds one seed for each image, so that batching cannot change any edit.
    """

    cue: ClassVar[str]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch: ...


def generators(seeds: Tensor) -> list[np.random.Generator]:
    return [np.random.default_rng(seed) for seed in seeds.tolist()]


def uniform(seeds: Tensor, count: int = 1) -> Tensor:
    """[N, count] draws from 0 to 1, on the CPU."""
    return torch.tensor(np.array([g.random(count) for g in generators(seeds)]), dtype=torch.float32)
