"""What a benchmark makes: splits that are rendered as they are read, and the truth about them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ATTRIBUTE, ImageSet, TensorImages
from cuecheck.data.splitting import Index, scramble
from cuecheck.synthetic.record import PlantedCue, Split

# Prefixes of columns: the user's file behind a row, and whether a row lacks a mask.
SOURCE, BLANK = "source:", "blank:"

Rendered = tuple[Tensor, dict[str, Tensor]]  # images, and masks by name

_BLOCK_PIXELS = 256 * 32 * 32


def numbered(labels: NDArray[Any], seed: int) -> Table:
    """A table for `MadeImages`, in which every image has its own unit and seed."""
    ids = np.arange(len(labels), dtype=np.int64)
    seeds = (scramble(ids, seed) >> np.uint64(1)).astype(np.int64)
    return Table({"id": ids, "label": labels.astype(np.int64), "unit": ids, "seed": seeds})


def seeds_for(rows: Table, purpose: str) -> list[int]:
    return [seed >> 1 for seed in scramble(rows["seed"], derive_seed(purpose)).tolist()]


def blocks(count: int, shape: tuple[int, int]) -> Iterator[Index]:
    """Rows, few enough at a time to render together."""
    step = max(_BLOCK_PIXELS // (shape[0] * shape[1]), 1)
    for start in range(0, count, step):
        yield np.arange(start, min(start + step, count))


def values_of(data: ImageSet, attribute: str) -> list[str]:
    values = (*data.attribute_values[attribute], "")  # a missing value's code is -1
    return [values[code] for code in data.table[ATTRIBUTE + attribute]]


class MadeImages(ImageSet):
    """Images that `render` makes from rows of the table, rounded to 8 bits as a PNG is.

    `identity` names whatever the pixels depend on besides the source and the table's seeds.
    """

    def __init__(
        self,
        source: str,
        class_names: Sequence[str],
        table: Table,
        shape: tuple[int, int],
        render: Callable[[Table], Rendered],
        *,
        masks: Sequence[str] = (),
        attributes: Mapping[str, Sequence[str]] | None = None,
        identity: object = None,
    ) -> None:
        stem = fingerprint(source, shape, identity)[:16]
        table = table.with_columns(
            digest=np.array([f"{stem}{seed:016x}" for seed in table["seed"].tolist()]),
            height=np.full(table.row_count, shape[0]),
            width=np.full(table.row_count, shape[1]),
        )
        super().__init__(source, class_names, table)
        self._add_attributes(attributes or {})
        self._shape, self._render, self._mask_names = shape, render, tuple(masks)

    def rendered(self, rows: Table) -> Rendered:
        images, masks = self._render(rows)
        return (images.clamp(0, 1) * 255).round() / 255, masks

    def _given_masks(self) -> Sequence[str]:
        return self._mask_names

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        return self._at(rows, spec)[1][name]

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        return self._at(rows, spec)[0]

    def _at(self, rows: Table, spec: InputSpec) -> Rendered:
        if spec.shape != self._shape:
            raise InputError(
                f"{self.source} holds images of {self._shape}, but the model takes {spec.shape}. "
                "Make it at that size, or save it and load its manifests."
            )
        return self.rendered(rows)


def read(data: ImageSet, rows: Index, shape: tuple[int, int]) -> Rendered:
    """Images with all their masks, rendered once."""
    if isinstance(data, MadeImages):
        return data._at(data.table.select(rows), InputSpec(shape))
    spec = InputSpec(shape)
    masks = {name: data.masks(rows, spec, name) for name in data.mask_names}
    return data.load(rows, spec).images, masks


@dataclass(frozen=True)
class Benchmark:
    recipe: Any  # the plug-in, with its settings
    seed: int
    shape: tuple[int, int]
    splits: Mapping[Split, ImageSet]
    planted: Sequence[PlantedCue]
    clean: Mapping[Split, ImageSet] = field(default_factory=dict)  # the twin, where there is one
    stamp: Image.Image | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # fingerprints of the user's data
    reads: Sequence[Path] = ()  # the user's files and folders, which saving must leave alone
    notes: Sequence[str] = ()

    def in_memory(self) -> Self:
        """With every image rendered now, which is quicker for training on a small set."""
        splits, clean = (
            {name: _held(data, self.shape) for name, data in sets.items()}
            for sets in (self.splits, self.clean)
        )
        return dataclasses.replace(self, splits=splits, clean=clean)


def _held(data: ImageSet, shape: tuple[int, int]) -> TensorImages:
    parts = [read(data, rows, shape) for rows in blocks(len(data), shape)]
    held = TensorImages(
        torch.cat([images for images, _ in parts]),
        torch.from_numpy(data.table["label"]),
        data.class_names,
        data.source,
        masks={name: torch.cat([masks[name] for _, masks in parts]) for name in data.mask_names},
        attributes={name: values_of(data, name) for name in data.attribute_values},
    )
    return held.with_table(held.table.with_columns(**carried(data)))


def carried(data: ImageSet) -> dict[str, NDArray[Any]]:
    """The columns that stay with an image however it is redrawn."""
    names = (name for name in data.table if name == "unit" or name.startswith((SOURCE, BLANK)))
    return {name: data.table[name] for name in names}
