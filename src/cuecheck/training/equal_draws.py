"""Drawing equally from each training domain at every step."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cuecheck.core.hashing import derive_seed
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index
from cuecheck.training.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class _EqualDraws(Sampling):
    """Its `rows` and `weights` only name it in the cache."""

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
    """A remedy's own rows and weights hold within each domain."""
    own = sampling or Sampling()
    if ATTRIBUTE + attribute not in data.table:  # images of a remedy's own making
        return own
    rows = np.arange(len(data)) if own.rows is None else own.rows
    weights = np.ones(len(rows)) if own.weights is None else own.weights
    domains = data.table[ATTRIBUTE + attribute][rows]
    members = [domains == domain for domain in np.unique(domains[weights > 0])]
    parts = (Sampling(rows[m], None if own.weights is None else weights[m]) for m in members)
    return _EqualDraws(rows=np.stack([rows, domains]), weights=own.weights, parts=tuple(parts))
