"""Which rows each step trains on."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from cuecheck.core.hashing import derive_seed
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index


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
