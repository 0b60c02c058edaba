"""Training edits that borrow from a bank of donors held in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.spec import Colour, InputSpec
from cuecheck.data.batch import OBJECT, Batch, concatenated
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample, chunks
from cuecheck.interventions.base import quick_uniform
from cuecheck.interventions.redraw import picks
from cuecheck.interventions.spectrum import Fourier, gain_of
from cuecheck.interventions.swap import erased, union

_BANK_PIXELS = 12_000_000  # 240 donors at 224 px
_MOST_DONORS = 4096
_BLOCK_PIXELS = 500_000


class Bank:
    """A sample of `data`, with whichever masks it carries."""

    def __init__(self, data: ImageSet, spec: InputSpec, seed: int) -> None:
        count = min(max(_BANK_PIXELS // (spec.shape[0] * spec.shape[1]), 16), _MOST_DONORS)
        rows = balanced_sample(data.table, np.arange(len(data)), count, seed)
        self._data = data.select(rows[np.argsort(data.table["label"][rows], kind="stable")])
        self._spec = spec
        known = np.unique(self._data.table["label"], return_index=True, return_counts=True)
        self._classes, self._starts, self._sizes = map(torch.from_numpy, known)

    def fingerprint(self) -> str:
        return self._data.fingerprint()

    @cached_property
    def _blocks(self) -> list[np.ndarray]:
        size = max(_BLOCK_PIXELS // (self._spec.shape[0] * self._spec.shape[1]), 1)
        return chunks(np.arange(len(self._data)), size)

    @cached_property
    def donors(self) -> Batch:
        return concatenated([self._data.load(rows, self._spec) for rows in self._blocks])

    @cached_property
    def backgrounds(self) -> Tensor:
        parts = (self.donors.select(rows) for rows in self._blocks)
        return torch.cat([erased(part.images, list(part.masks.values())) for part in parts])

    def drawn(self, labels: Tensor, draws: Tensor, other_class: bool) -> Tensor:
        """A donor for each image: first a class, evenly, and then one of its images."""
        count = len(self._classes)
        place = picks(draws[:, 0], count)
        if other_class and count > 1:
            own = torch.searchsorted(self._classes, labels.cpu().contiguous())
            place = (own + 1 + picks(draws[:, 0], count - 1)) % count
        return self._starts[place] + picks(draws[:, 1], self._sizes[place])


@dataclass(frozen=True)
class Recompose:
    """Keeps the object, and takes the background and each of `regions` from a donor of its own.

    An image without an object mask keeps its background.
    """

    cue: ClassVar[str] = "scene"
    bank: Bank
    background: bool
    regions: tuple[str, ...] = ()
    other_class: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, device = batch.images, batch.images.device
        draws = quick_uniform(seeds, 2 + 2 * len(self.regions)).split(2, 1)
        rows = [self.bank.drawn(batch.labels, pair, self.other_class) for pair in draws]
        nothing = torch.zeros_like(images[:, :1], dtype=torch.bool)
        going = [batch.masks[name] for name in self.regions]
        staying = [mask for name, mask in batch.masks.items() if name not in self.regions]
        kept = union([nothing, *staying]) & ~union([nothing, *going])
        if self.background:
            masked = batch.masks[OBJECT].flatten(1).any(1)
            behind = self.bank.backgrounds.movedim(1, -1)[rows[0]].movedim(-1, 1).to(device)
            if not masked.all():
                own = erased(images, going) if going else images
                behind = torch.where(masked[:, None, None, None], behind, own)
        else:
            behind = erased(images, going, staying)
        for name, donors in zip(self.regions, rows[1:], strict=True):
            lent = self.bank.donors.select(donors.numpy()).to(device)
            behind = torch.where(lent.masks[name], lent.images, behind)
        return batch.with_images(torch.where(kept, images, behind))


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
