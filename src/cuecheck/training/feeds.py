"""What each step trains on: which rows, as pixels edited when needed or as cached features."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch, concatenated
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import Edit, seeds_from
from cuecheck.engine import loading
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.training.last_stage import SplitBody

_HELD_PIXELS = 40_000_000  # half a gigabyte
_HELD_ACTIVATIONS = 250_000_000  # a gigabyte
_LOADED_TOGETHER = 8
_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Sampling:
    """Epochs over `rows`, which may repeat; or with `weights`, draws with replacement."""

    rows: Index | None = None
    weights: np.ndarray | None = None

    def batches(self, count: int, size: int, seed: int) -> Iterator[Index]:
        generator = torch.Generator().manual_seed(derive_seed(seed, "fit"))
        rows = np.arange(count) if self.rows is None else self.rows
        size = min(size, len(rows))
        while True:
            if self.weights is None:
                order = torch.randperm(len(rows), generator=generator)
            else:
                order = torch.multinomial(
                    torch.from_numpy(self.weights), count, True, generator=generator
                )
            yield from rows[order[: len(order) // size * size].numpy()].reshape(-1, size)


def by_class(data: ImageSet, sampling: Sampling | None) -> Sampling:
    """Draw each class equally often, unless `sampling` has weights of its own."""
    if sampling and sampling.weights is not None:
        return sampling
    rows = sampling.rows if sampling else None
    labels = data.table["label"] if rows is None else data.table["label"][rows]
    return Sampling(rows, 1 / np.bincount(labels)[labels])


@dataclass(frozen=True, kw_only=True)
class _EqualDraws(Sampling):
    """Draws from each domain in turn. Its `rows` and `weights` only name it in the cache."""

    parts: tuple[Sampling, ...]  # one for each domain, with its `rows`

    def batches(self, count: int, size: int, seed: int) -> Iterator[Index]:
        streams = [
            itertools.chain.from_iterable(part.batches(count, 1, derive_seed(seed, number)))
            for number, part in enumerate(self.parts)
        ]
        # In turn, so that a batch's odd images fall to each domain as often.
        drawn = (next(stream) for stream in itertools.cycle(streams))
        shuffler = np.random.default_rng(derive_seed(seed, "order"))
        while True:
            yield shuffler.permutation(np.fromiter(drawn, np.int64, min(size, count)))


def by_domain(data: ImageSet, attribute: str, sampling: Sampling | None) -> Sampling:
    """Draw each domain equally often. A remedy's own rows and weights hold within each."""
    own = sampling or Sampling()
    if ATTRIBUTE + attribute not in data.table:  # images of a remedy's own making
        return own
    rows = np.arange(len(data)) if own.rows is None else own.rows
    weights = np.ones(len(rows)) if own.weights is None else own.weights
    domains = data.table[ATTRIBUTE + attribute][rows]
    members = [domains == domain for domain in np.unique(domains[weights > 0])]
    parts = (Sampling(rows[m], None if own.weights is None else weights[m]) for m in members)
    return _EqualDraws(rows=np.stack([rows, domains]), weights=own.weights, parts=tuple(parts))


def full_precision(device: torch.device) -> torch.autocast:
    """Switch mixed precision off, for edits and for a loss's own arithmetic."""
    return torch.autocast(device.type, enabled=False)


class Feed(ABC):
    """Gives training steps their inputs from one set of images."""

    def __init__(self, data: ImageSet, spec: InputSpec, run: Run) -> None:
        self.data, self.spec, self.run, self.device = data, spec, run, run.device
        self.labels = torch.from_numpy(data.table["label"]).to(run.device)
        self._fits = len(data) * spec.shape[0] * spec.shape[1] <= _HELD_PIXELS

    @cached_property
    def _held(self) -> Batch:
        return self._decoded(np.arange(len(self.data)), 256).to(self.device)

    def pixels(self, rows: Index) -> Batch:
        """A copy of these images, on the device."""
        return self._held.select(rows) if self._fits else self._decoded(rows).to(self.device)

    def _decoded(self, rows: Index, together: int = _LOADED_TOGETHER) -> Batch:
        parts = chunks(rows, together)
        loaded = loading.in_order(lambda part: self.data.load(part, self.spec), parts, ahead=True)
        batch = concatenated(list(loaded))
        return batch.with_images(batch.images.contiguous(memory_format=torch.channels_last))

    def prefetched(
        self, batches: Iterator[Index], own: Callable[[Index], Index]
    ) -> Generator[Index]:
        """Yield `batches`. A feed may meanwhile load this process's `own` rows of later ones."""
        yield from batches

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
        self._current: tuple[Index, Batch] | None = None

    def prefetched(
        self, batches: Iterator[Index], own: Callable[[Index], Index]
    ) -> Generator[Index]:
        if self._fits or self.device.type == "cpu":  # there, decoding would stall the model
            yield from batches
            return
        with ThreadPoolExecutor(_BATCHES_AHEAD) as pool:
            begun = ((rows, pool.submit(self._decoded, own(rows))) for rows in batches)
            pending = deque(itertools.islice(begun, _BATCHES_AHEAD))
            while pending:
                pending.extend(itertools.islice(begun, 1))
                rows, decoding = pending.popleft()
                self._current = own(rows), decoding.result().to(self.device)
                yield rows

    def pixels(self, rows: Index) -> Batch:
        if self._current and np.array_equal(rows, self._current[0]):
            return self._current[1].select(np.arange(len(rows)))
        return super().pixels(rows)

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


class ActivationFeed(PixelFeed):
    """Gives what the frozen layers make of pixels. Those of unedited images are computed once."""

    def __init__(
        self,
        data: ImageSet,
        spec: InputSpec,
        run: Run,
        layout: torch.memory_format,
        body: SplitBody,
        mixed: bool,
    ) -> None:
        super().__init__(data, spec, run, layout)
        self._body, self._mixed = body, mixed
        self._holds = len(data) * body.shape.numel() <= _HELD_ACTIVATIONS

    @cached_property
    def _plain(self) -> Tensor:
        """In fixed batches, so that a resumed run gets the same last digits."""
        held = torch.empty(len(self.data), self._body.shape.numel(), device=self.device)
        with torch.no_grad():
            for rows, batch in self.run.batches(self.data.without_masks(), self.spec):
                held[rows] = self.encoded(batch.images)
        return held

    def encoded(self, images: Tensor) -> Tensor:
        with self.run.fabric.autocast() if self._mixed else nullcontext():
            return self._body.activations(super().encoded(images)).float()

    def inputs(self, rows: Index, edits: Sequence[Edit | None], which: Index, seed: int) -> Tensor:
        if self._holds and not any(edits):
            return self._plain[rows]
        return super().inputs(rows, edits, which, seed)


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
        edited_rows: int | None = None,
    ) -> None:
        super().__init__(data, model.spec, run)
        self._body = heads.body_of(model, head_path)
        # Through the whole model, the features are the ones that its audits cache too.
        self._source = model if run.separates(model) else self._body
        part = data.select(np.arange(edited_rows or len(data)))
        with run.progress.task("Computing features", len(data) + len(part) * copies * len(edits)):
            self.plain = self._features(data.without_masks(), None, 0)
            self._edited = {
                id(edit): torch.stack([self._features(part, edit, copy) for copy in range(copies)])
                for edit in edits
            }

    @cached_property
    def variance(self) -> float:
        """The mean variance of a feature over the unedited images."""
        return float(self.plain.var(0).mean())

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
