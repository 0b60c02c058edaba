"""The edit that probes and remedies share."""

import dataclasses
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import fingerprint
from cuecheck.data.batch import Batch


class Intervention(Protocol):
    """A frozen dataclass whose fields settle the edit, since they go into the cache key.

    `seeds` holds one seed for each image, so that batching cannot change any edit.
    """

    cue: ClassVar[str]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch: ...


def identity(edit: Intervention) -> str:
    """Of the edit's kind and fields, but for those marked `compare=False`."""
    assert dataclasses.is_dataclass(edit)
    fields = {f.name: getattr(edit, f.name) for f in dataclasses.fields(edit) if f.compare}
    inner = {name: identity(value) for name, value in fields.items() if hasattr(value, "cue")}
    return fingerprint(type(edit).__qualname__, {**fields, **inner})


def generators(seeds: Tensor) -> list[np.random.Generator]:
    return [np.random.default_rng(seed) for seed in seeds.tolist()]


def uniform(seeds: Tensor, count: int = 1) -> Tensor:
    """[N, count] draws from 0 to 1, on the CPU."""
    return torch.tensor(np.array([g.random(count) for g in generators(seeds)]), dtype=torch.float32)
