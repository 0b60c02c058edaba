"""The size that a corruption works at, and its random draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional

WORDS = 2**16


@dataclass(frozen=True)
class Canvas:
    """Draws are on the CPU, with a first dimension that runs over the images."""

    shape: tuple[int, int]
    scale: float  # of lengths, against the size that the constants were chosen for
    seeds: Sequence[int]
    purpose: int

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng([seed % 2**64, self.purpose]) for seed in self.seeds]

    @property
    def native(self) -> tuple[int, int]:
        """The shape at which a layer needs no scaling of its constants."""
        return round(self.shape[0] / self.scale), round(self.shape[1] / self.scale)

    def fit(self, layer: Tensor, like: Tensor) -> Tensor:
        """A layer of the native shape, at the images' size and on their device."""
        layer = layer.to(like.device)
        if layer.shape[-2:] == self.shape:
            return layer
        return functional.interpolate(layer, self.shape, mode="bilinear", antialias=True)

    def words(self, *shape: int) -> NDArray[np.uint16]:
        """Uniform 16-bit integers: four from each raw draw, and ample for 8-bit pixels."""
        count = int(np.prod(shape))
        raw = np.stack([each.bit_generator.random_raw(-(-count // 4)) for each in self.generators])
        return raw.view(np.uint16)[:, :count].reshape(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """From -1 to 1."""
        words = torch.from_numpy(self.words(*shape).astype(np.float32))
        return words.add_((1 - WORDS) / 2).mul_(2 / WORDS)

    def normal(self, *shape: int) -> Tensor:
        """By looking up quantiles, which is several times faster than NumPy's sampler."""
        return torch.from_numpy(_normal_quantiles().take(self.words(*shape), mode="wrap"))


@cache
def _normal_quantiles() -> NDArray[np.float32]:
    return np.asarray(ndtri((np.arange(WORDS) + 0.5) / WORDS), dtype=np.float32)
