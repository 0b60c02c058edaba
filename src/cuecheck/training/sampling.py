"""Which rows each step trains on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from cuecheck.core.hashing import derive_seed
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
