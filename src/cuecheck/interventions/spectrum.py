"""Edits in the Fourier domain.

A *mask* is [..., H, W] with zero frequency at [H // 2, W // 2], as users see it. A *gain* is
the same filter in `rfft2`'s layout, [..., H, W // 2 + 1], which is half the work to apply.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.spec import Colour
from cuecheck.data.batch import Batch
from cuecheck.interventions.base import uniform


def gain_of(mask: Tensor) -> Tensor:
    """Averages a mask with its conjugate mirror, as keeping the real part of the image does."""
    natural = torch.fft.ifftshift(mask.float(), dim=(-2, -1))
    mirrored = natural.flip(-2, -1).roll((1, 1), dims=(-2, -1))
    gain: Tensor = ((natural + mirrored) / 2)[..., : mask.shape[-1] // 2 + 1]
    return gain.contiguous()


def complement(mask: Tensor) -> Tensor:
    """Every frequency but the mask's, and always the mean colour."""
    rest = ~mask
    rest[..., mask.shape[-2] // 2, mask.shape[-1] // 2] = True
    return rest


@dataclass(frozen=True)
class Fourier:
    """Filters around the model's mean, which equals filtering after normalisation."""

    shape: tuple[int, int]
    mean: Colour

    def spectra(self, images: Tensor) -> Tensor:
        """[N, 3, H, W] to [N, 3, H, W // 2 + 1]."""
        spectra: Tensor = torch.fft.rfft2((images - self._mean(images)).contiguous())
        return spectra

    def images(self, spectra: Tensor) -> Tensor:
        images: Tensor = torch.fft.irfft2(spectra, s=self.shape)
        return images + self._mean(images)

    def filtered(self, spectra: Tensor, gain: Tensor) -> Tensor:
        """Images, with one gain for all or one each. They may leave [0, 1]."""
        return self.images(spectra * gain.unsqueeze(-3))

    def _mean(self, like: Tensor) -> Tensor:
        return like.new_tensor(self.mean)[:, None, None]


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
