"""Stylised copies of a set's images, each drawn once and then kept."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet, PixelCache
from cuecheck.data.splitting import Index, scramble
from cuecheck.interventions.base import quick_uniform
from cuecheck.interventions.redraw import picks
from cuecheck.learned.style.settings import Pending
from cuecheck.learned.style.styles import Styles
from cuecheck.runtime.cache import code_fingerprint
from cuecheck.runtime.run import Run

_BLOCK_PIXELS = 64 * 32 * 32  # kept together; one image at 224 px, so that none is read in vain
_HELD_BYTES = 512 * 2**20


class StylisedCopies:
    """With `same_style`, copy n of every image has style n; otherwise each has its own."""

    def __init__(
        self,
        data: ImageSet,
        spec: InputSpec,
        transfer: Pending,
        styles: Styles,
        run: Run,
        same_style: bool = False,
    ) -> None:
        self._data, self._spec, self._run = data.without_masks(), spec, run
        self._transfer, self._styles, self._same_style = transfer, styles, same_style
        self._size = max(_BLOCK_PIXELS // (spec.shape[0] * spec.shape[1]), 1)
        self._by_id = np.argsort(data.table["id"])
        self._held = PixelCache(_HELD_BYTES)

    def fingerprint(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        spec, pictures = self._spec, [self._data.table[name] for name in ("id", "digest")]
        framing = spec.framing()
        chosen = [self._styles, self._same_style, self._run.seed]
        return fingerprint(pictures, framing, self._transfer(), chosen, self._run.device.type)

    def images(self, ids: Index, copies: Index) -> Tensor:
        """[N, 3, H, W], on the CPU."""
        rows = self._by_id[np.searchsorted(self._data.table["id"], ids, sorter=self._by_id)]
        levels = []
        for row, copy in zip(rows.tolist(), copies.tolist(), strict=True):
            block, place = divmod(row, self._size)
            levels.append(self._held.get((block, copy), partial(self._block, block, copy))[place])
        return (torch.from_numpy(np.stack(levels)) / 255).movedim(-1, 1)

    def _block(self, block: int, copy: int) -> np.ndarray:
        key = fingerprint(code_fingerprint(), "stylised", self._identity, block, copy)
        if (saved := self._run.cache.get(key)) is None:
            rows = np.arange(block * self._size, min((block + 1) * self._size, len(self._data)))
            batch = self._data.load(rows, self._spec).to(self._run.device)
            numbers = scramble(batch.ids.numpy(), self._run.seed_for("style", copy)).tolist()
            styles = self._styles([copy] * len(rows) if self._same_style else numbers)
            drawn = self._transfer()(batch.images, styles.to(batch.images))
            saved = {"levels": (drawn.movedim(1, -1) * 255).round().byte().cpu().numpy()}
            self._run.cache.put(key, saved)
        return saved["levels"]


@dataclass(frozen=True)
class Stylise:
    """Swaps each image for one of `count` stylised copies, so it comes before any other edit."""

    cue: ClassVar[str] = "texture"
    copies: StylisedCopies
    count: int
    first: int = 0
    weakest: float = 1.0  # each is mixed with the plain image, at a share from this to 1

    def numbered(self, copy: int) -> Self:
        return replace(self, count=1, first=self.first + copy % self.count)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        which, share = quick_uniform(seeds, 2).T
        chosen = self.first + picks(which, self.count).numpy()
        images = self.copies.images(batch.ids.numpy(), chosen).to(batch.images)
        if self.weakest < 1:
            share = self.weakest + (1 - self.weakest) * share
            images = batch.images.lerp(images, share[:, None, None, None].to(images))
        return batch.with_images(images)
