"""Where a step's inputs come from: pixels edited as they are needed, or cached features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch, concatenated
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import Edit, seeds_from
from cuecheck.engine import loading
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier

_HELD_PIXELS = 40_000_000  # half a gigabyte
_LOADED_TOGETHER = 8


def full_precision(device: torch.device) -> torch.autocast:
    """Switch mixed precision off, for edits and for a loss's own arithmetic."""
    return torch.autocast(device.type, enabled=False)


class Feed(ABC):
    """Gives training steps their inputs from one set of images."""

    def __init__(self, data: ImageSet, spec: InputSpec, run: Run) -> None:
        self.data, self.spec, self.run, self.device = data, spec, run, run.device
        self.labels = torch.from_numpy(data.table["label"]).to(run.device)

    @cached_property
    def _held(self) -> Batch | None:
        fits = len(self.data) * self.spec.shape[0] * self.spec.shape[1] <= _HELD_PIXELS
        return self._loaded(np.arange(len(self.data)), 256) if fits else None

    def pixels(self, rows: Index) -> Batch:
        return self._held.select(rows) if self._held else self._loaded(rows, _LOADED_TOGETHER)

    def _loaded(self, rows: Index, together: int) -> Batch:
        parts = chunks(rows, together)
        loaded = loading.in_order(lambda part: self.data.load(part, self.spec), parts, ahead=True)
        batch = concatenated(list(loaded)).to(self.device)
        return batch.with_images(batch.images.contiguous(memory_format=torch.channels_last))

    @abstractmethod
    def encoded(self, images: Tensor) -> Tensor:
        """Turn pixels into what the model in training takes."""

    def traced(self, images: Tensor) -> Tensor:
        return self.encoded(images)

    @abstractmethod
    def inputs(
        self, rows: Index, edits: Sequence[Edit | None], which: Index, seed: int
    ) -> Tensor: ...


class PixelFeed(Feed):
    """Gives pixels, edited afresh at each step, for training all layers."""

    def __init__(
        self, data: ImageSet, spec: InputSpec, run: Run, layout: torch.memory_format
    ) -> None:
        super().__init__(data, spec, run)
        self._layout = layout

    def encoded(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=self._layout)

    def inputs(self, rows: Index, edits: Sequence[Edit | None], which: Index, seed: int) -> Tensor:
        batch = self.pixels(rows)  # a copy, which may be written to
        seeds = seeds_from(np.arange(len(rows)), seed)
        with full_precision(self.device):
            for number, edit in enumerate(edits):
                chosen = np.flatnonzero(which == number)
                if edit and len(chosen) == len(rows):
                    batch = edit(batch, seeds)
                elif edit and len(chosen):
                    batch.images[chosen] = edit(batch.select(chosen), seeds[chosen]).images
        return self.encoded(batch.images)


class FeatureFeed(Feed):
    """Holds the features of every image, and of `copies` draws of each edit of it."""

    def __init__(
        self,
        data: ImageSet,
        model: Classifier,
        head_path: str,
        run: Run,
        edits: Sequence[Edit],
        copies: int,
    ) -> None:
        super().__init__(data, model.spec, run)
        self._body = heads.body_of(model, head_path)
        # Through the whole model, the features are the ones that its audits cache too.
        self._source = model if run.separates(model) else self._body
        with run.progress.task("Computing features", len(data) * (1 + copies * len(edits))):
            self.plain = self._features(data.without_masks(), None, 0)
            self._edited = {
                id(edit): torch.stack([self._features(data, edit, copy) for copy in range(copies)])
                for edit in edits
            }

    def _features(self, data: ImageSet, edit: Edit | None, copy: int) -> Tensor:
        # Not by the training seed, so that every seed and remedy finds the same copies.
        seed = derive_seed(self.run.seed, "copy", copy)
        if numbered := getattr(edit, "numbered", None):  # it has fixed copies: take each once
            edit = numbered(copy)
        found = self.run.features(self._source, data, {"copy": edit}, seed)
        return torch.from_numpy(found["copy"]).to(self.device)

    def encoded(self, images: Tensor) -> Tensor:
        with self.run.progress.paused():
            return self.run.logits(self._body, images).clone()

    def traced(self, images: Tensor) -> Tensor:
        with self.run.progress.paused():
            return self.run.traced_logits(self._body, images)

    def inputs(self, rows: Index, edits: Sequence[Edit | None], which: Index, seed: int) -> Tensor:
        features, draws = self.plain[rows], np.random.default_rng(seed)
        for number, edit in enumerate(edits):
            if edit and len(chosen := np.flatnonzero(which == number)):
                copies = self._edited[id(edit)]
                features[chosen] = copies[
                    draws.integers(len(copies), size=len(chosen)), rows[chosen]
                ]
        return features
