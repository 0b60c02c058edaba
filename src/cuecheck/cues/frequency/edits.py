"""Edits that keep some of an image's frequencies, add new ones, or take them from a donor."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.spec import Colour
from cuecheck.data.batch import Batch
from cuecheck.edits.base import picks, quick_uniform, uniform
from cuecheck.edits.spectrum import Fourier, gain_of
from cuecheck.edits.swap import Bank


def complement(mask: Tensor) -> Tensor:
    """Every frequency but the mask's, and always the mean colour."""
    rest = ~mask
    rest[..., mask.shape[-2] // 2, mask.shape[-1] // 2] = True
    return rest


@dataclass(frozen=True)
class KeepFrequencies:
    """Keep only the frequencies in `mask`."""

    cue: ClassVar[str] = "frequency"
    mask: NDArray[np.bool_]
    mean: Colour = (0.0, 0.0, 0.0)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        fourier = Fourier((self.mask.shape[0], self.mask.shape[1]), self.mean)
        gain = gain_of(torch.from_numpy(self.mask)).to(batch.images.device)
        return batch.with_images(fourier.filtered(fourier.spectra(batch.images), gain))


@dataclass(frozen=True)
class AddGratings:
    """Add stripes at `frequencies` (cycles down, cycles across), each at a random phase."""

    cue: ClassVar[str] = "frequency"
    frequencies: tuple[tuple[int, int], ...]
    amplitude: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        height, width = batch.images.shape[2:]
        down, across = torch.tensor(self.frequencies).T[..., None, None]
        turns = down * torch.arange(height)[:, None] / height + across * torch.arange(width) / width
        phases = uniform(seeds, len(turns))[..., None, None]
        stripes = torch.cos(2 * math.pi * (turns + phases)).sum(1, keepdim=True)
        return batch.with_images(
            (batch.images + self.amplitude * stripes.to(batch.images.device)).clamp(0, 1)
        )


@dataclass(frozen=True)
class RedrawFrequencies:
    """Takes the frequencies in `mask` from a donor of a random class."""

    cue: ClassVar[str] = "frequency"
    bank: Bank
    mask: NDArray[np.bool_]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = self.bank.drawn(batch.labels, quick_uniform(seeds, 2), other_class=False)
        lent = self.bank.donors.images[rows].to(batch.images)
        fourier = Fourier((self.mask.shape[0], self.mask.shape[1]), (0.0, 0.0, 0.0))
        gain = gain_of(torch.from_numpy(self.mask)).to(lent.device)
        change = fourier.filtered(fourier.spectra(lent - batch.images), gain)
        return batch.with_images((batch.images + change).clamp_(0, 1))


@dataclass(frozen=True)
class OtherClassFilter:
    """DFM-X's edit: keep only the frequencies of another class's mask, and the mean colour."""

    cue: ClassVar[str] = "frequency"
    classes: tuple[int, ...]
    masks: NDArray[np.bool_]
    mean: Colour

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        drawn = picks(quick_uniform(seeds, 1)[:, 0], len(self.classes))
        masks = torch.from_numpy(self.masks)[drawn]
        masks[:, masks.shape[1] // 2, masks.shape[2] // 2] = True
        masks[torch.tensor(self.classes)[drawn] == batch.labels.cpu()] = True
        fourier = Fourier((masks.shape[1], masks.shape[2]), self.mean)
        gains = gain_of(masks).to(batch.images.device)
        return batch.with_images(fourier.filtered(fourier.spectra(batch.images), gains))
