"""What an edit is, its random draws, and the conversion to grey that many edits use."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import fingerprint
from cuecheck.data.batch import Batch
from cuecheck.data.splitting import scramble

LUMA = (0.299, 0.587, 0.114)


class Edit(Protocol):
    """A frozen dataclass whose fields settle the edit, since they go into the cache key.

    `seeds` holds one seed for each image, so that batching cannot change any edit.
    """

    cue: ClassVar[str]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch: ...


def identity(edit: Edit) -> str:
    """A fingerprint of the edit's class and fields, without those marked `compare=False`."""
    assert dataclasses.is_dataclass(edit)
    fields = {f.name: getattr(edit, f.name) for f in dataclasses.fields(edit) if f.compare}
    return fingerprint(type(edit).__qualname__, {name: _part(v) for name, v in fields.items()})


def is_self_contained(edit: object) -> bool:
    """Whether `identity` covers all of the edit. That of an attack leaves out its model."""
    if isinstance(edit, tuple):
        return all(map(is_self_contained, edit))
    fields = dataclasses.fields(edit) if dataclasses.is_dataclass(edit) else ()
    nested = hasattr(edit, "cue")
    return not nested or all(f.compare and is_self_contained(getattr(edit, f.name)) for f in fields)


def _part(value: Any) -> object:
    if isinstance(value, tuple):
        return [_part(item) for item in value]
    return identity(value) if hasattr(value, "cue") else value


def seeds_from(ids: np.ndarray, seed: int) -> Tensor:
    """One seed for each image id, whatever batch the image is in."""
    return torch.from_numpy((scramble(ids, seed) >> np.uint64(1)).astype(np.int64))


def quick_uniform(seeds: Tensor, count: int) -> Tensor:
    """[N, count] draws from 0 to 1, by hashing. It is faster than `uniform`, and differs."""
    cells = seeds.numpy().astype(np.uint64)[:, None] + scramble(np.arange(count), 1)
    return torch.from_numpy((scramble(cells, 2) >> np.uint64(40)).astype(np.float32)) / 2**24


def generators(seeds: Tensor) -> list[np.random.Generator]:
    return [np.random.default_rng(seed) for seed in seeds.tolist()]


def uniform(seeds: Tensor, count: int = 1) -> Tensor:
    """[N, count] draws from 0 to 1, on the CPU."""
    return torch.tensor(np.array([g.random(count) for g in generators(seeds)]), dtype=torch.float32)


def picks(draws: Tensor, count: int | Tensor) -> Tensor:
    """Turns draws from 0 to 1 into whole numbers below `count`."""
    return (draws.double() * count).long()


@dataclass(frozen=True)
class Together:
    """Applies each edit in turn, to its own random share of the images."""

    cue: ClassVar[str] = "several"
    edits: tuple[Edit, ...]
    chances: tuple[float, ...]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        draws = quick_uniform(seeds, len(self.edits)).numpy()
        for number, (edit, chance) in enumerate(zip(self.edits, self.chances, strict=True)):
            own, rows = seeds_from(seeds.numpy(), number), np.flatnonzero(draws[:, number] < chance)
            if len(rows) == len(seeds):
                batch = edit(batch, own)
            elif len(rows):
                images = batch.images.clone()
                images[rows] = edit(batch.select(rows), own[rows]).images
                batch = batch.with_images(images)
        return batch


def grey(images: Tensor) -> Tensor:
    """[N, 1, H, W]: the luma of RGB images."""
    return (images.movedim(1, -1) @ images.new_tensor(LUMA))[:, None]
