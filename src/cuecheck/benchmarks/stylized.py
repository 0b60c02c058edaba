"""Any image set, with styles from outside its task."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from cuecheck.benchmarks import sources
from cuecheck.benchmarks.made import Benchmark
from cuecheck.benchmarks.record import Split
from cuecheck.benchmarks.restyled import OwnData, restyled, run_for
from cuecheck.core.errors import InputError
from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.learned.style.settings import OutsideStyles
from cuecheck.learned.style.styles import Styles, check_sizes, digests_of, styles_from
from cuecheck.plugins import register
from cuecheck.runtime.progress import Progress

_NAME = "stylized"


@register(_NAME, revision=1)
@dataclass(frozen=True)
class Stylized(OutsideStyles, OwnData):
    """Your own images, each with a texture that says nothing of its class.

    No style appears in two splits.
    """

    copies: Annotated[int, Field(ge=1, le=100, description="Of each training image.")] = 1

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        with sources.in_our_terms(_NAME):
            return self.make_from(self.splits(_NAME), seed, progress)

    def make_from(
        self, given: Mapping[Split, ImageSet], seed: int = 0, progress: Progress | None = None
    ) -> Benchmark:
        run = run_for(seed, progress)
        splits, shape, digest = sources.checked(given, self.size, run.progress)
        for data in splits.values():
            check_sizes(data)
        styles = styles_from(self.styles, shape, _NAME, digests_of(splits.values()), run)
        if styles.count < len(splits):
            raise InputError(
                f"{self.styles} has fewer styles than the {len(splits)} splits, which share none. "
                "Add more."
            )
        transfer = self.transfer(_NAME, splits["train"], InputSpec(shape), run)
        inputs = {"data": digest, "styles": styles.identity, "transfer": transfer().fingerprint()}
        pools = _pools(styles, list(splits), seed)
        made = {}
        for split, data in splits.items():

            def lent(rows: Table, pool: np.ndarray = pools[split]) -> Tensor:
                return styles(pool[rows["seed"] % len(pool)].tolist())

            rows = np.repeat(np.arange(len(data)), self.copies if split == "train" else 1)
            made[split] = restyled(
                data,
                rows,
                lent,
                transfer,
                shape,
                run,
                seed=derive_seed(seed, split),
                identity=inputs,
            )
        reads = [Path(path) for path in (self.data, self.styles) if path]
        return Benchmark(self, seed, shape, made, [], inputs=inputs, reads=reads)


def _pools(styles: Styles, splits: list[Split], seed: int) -> dict[Split, np.ndarray]:
    """A sixth of the styles for each held-out split, and the rest for training."""
    left = np.random.default_rng(derive_seed(seed, "pools")).permutation(styles.count)
    pools: dict[Split, np.ndarray] = {}
    for split in splits:
        if split != "train":
            pools[split], left = np.split(left, [max(styles.count // 6, 1)])
    return {**pools, "train": left}
