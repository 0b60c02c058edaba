"""Parts of one image moved to another: donors, masks, and filling the holes that are left."""

import functools
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch, concatenated
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, chunks
from cuecheck.edits.base import picks

_MARGIN = 0.02  # of the side; masks are rarely exact, and a fringe would betray the object
_LEAST_SOURCE = 0.1  # of the image, to fill a hole from

_BANK_PIXELS = 12_000_000  # 240 donors at 224 px
_MOST_DONORS = 4096
_BLOCK_PIXELS = 500_000


class Donors:
    """Says which row of `data` lends its pixels to each image, by the image's id."""

    def __init__(self, data: ImageSet, spec: InputSpec, ids: Index, rows: Index) -> None:
        self.data, self._spec = data, spec
        self._row_of = dict(zip(ids.tolist(), rows.tolist(), strict=True))
        self._fingerprint = fingerprint(data.fingerprint(), ids, rows)

    def fingerprint(self) -> str:
        return self._fingerprint

    def units(self, ids: Index) -> Index:
        return np.asarray(self.data.table["unit"][[self._row_of[image] for image in ids.tolist()]])

    def labels(self, ids: Index) -> Index:
        return np.asarray(self.data.table["label"][[self._row_of[image] for image in ids.tolist()]])

    def lent_to(self, batch: Batch) -> Batch:
        """Loads the donor of each image of the batch."""
        rows = [self._row_of[image] for image in batch.ids.tolist()]
        return self.data.load(rows, self._spec).to(batch.images.device)


def union(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_or, masks)


def box_around(masks: Tensor, margin: int = 0) -> Tensor:
    """Fills the bounding box of each of [N, 1, H, W] masks, widened by `margin` pixels."""

    def span(marked: Tensor) -> Tensor:
        places = torch.arange(marked.shape[-1], device=marked.device)
        first = torch.where(marked, places, 2**30).amin(-1, keepdim=True)
        last = torch.where(marked, places, -(2**30)).amax(-1, keepdim=True)
        return (places >= first - margin) & (places <= last + margin)

    return span(masks.any(3))[..., None] & span(masks.any(2))[..., None, :]


def erased(images: Tensor, masks: Sequence[Tensor], spared: Sequence[Tensor] = ()) -> Tensor:
    """`images` with the box around each of `masks` tiled over from the rest of the image.

    Filling the mask alone would leave its outline to be read. Nothing is copied from `spared`.
    """
    hole, known = _hole(masks, spared)
    count, _, height, width = hole.shape
    own = torch.arange(height * width, dtype=torch.int32, device=hole.device)
    source = own = own.view(1, 1, height, width).expand_as(hole)
    # Long shifts first, for large whole tiles; sideways first, to keep sky above ground.
    for axis, step in ((3, width), (2, height)):
        while step > 1 and (hole & ~known).any():
            step = (step + 1) // 2
            for shift in (step, -step):
                source = torch.where(known, source, source.roll(shift, axis))
                known = known | known.roll(shift, axis)
    index = torch.where(hole & known, source, own).flatten(1)
    index = index + torch.arange(count, device=hole.device)[:, None] * height * width
    pixels = images.movedim(1, -1)
    return pixels.reshape(-1, 3).index_select(0, index.flatten()).view(pixels.shape).movedim(-1, 1)


def _hole(masks: Sequence[Tensor], spared: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the pixels to fill, and the pixels to fill them from.

    The hole is the masks' boxes. Where those leave too little, it is the masks widened, or bare.
    """
    margin = max(round(_MARGIN * min(masks[0].shape[2:])), 1)

    def too_large(hole: Tensor) -> Tensor:
        left = (~union([hole, *spared])).flatten(1).sum(1) / hole[0].numel()
        return (left < _LEAST_SOURCE).view(-1, 1, 1, 1)

    hole = union(box_around(mask, margin) for mask in masks)
    if (large := too_large(hole)).any():
        bare = union(masks)
        widened = functional.max_pool2d(bare.float(), 2 * margin + 1, 1, margin) > 0
        hole = torch.where(large, torch.where(too_large(widened), bare, widened), hole)
    return hole, ~union([hole, *spared])


class Bank:
    """A sample of `data` and its masks, kept in memory, from which training draws donors."""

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
        """Draws a donor's row for each image: first a class, evenly, and then one of its images."""
        count = len(self._classes)
        place = picks(draws[:, 0], count)
        if other_class and count > 1:
            own = torch.searchsorted(self._classes, labels.cpu().contiguous())
            place = (own + 1 + picks(draws[:, 0], count - 1)) % count
        return self._starts[place] + picks(draws[:, 1], self._sizes[place])
