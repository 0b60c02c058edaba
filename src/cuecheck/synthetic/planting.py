"""The cues that `planted` adds, and which images get them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.table import Table
from cuecheck.cues.frequency.edits import AddGratings
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import Edit
from cuecheck.synthetic.drawing import OUTLINES, Dice, cover, hue, pasted, rgba
from cuecheck.synthetic.made import (
    MadeImages,
    Rendered,
    carried,
    numbered,
    read,
    seeds_for,
    values_of,
)

_BOX = 0.75  # of each side, taken for the object where there is no mask
_CO_OBJECTS = ("disc", "triangle", "square", "cross")

_ROLES = ("path", "label", "split", "unit", "mask", "box")  # headings that no attribute may take
NO_EDIT = -1


def choose_gratings(
    classes: Sequence[int], seed: int, size: int = 32, count: int = 3, amplitude: float = 0.04
) -> dict[int, AddGratings]:
    """`count` middle frequencies for each class, with no two neighbours among them all."""
    band = [
        (down, across)
        for down in range(-size // 2, size // 2, 2)
        for across in range(1, size // 2, 2)
        if size / 6 <= np.hypot(down, across) <= size / 2.4
    ]
    if len(classes) * count > len(band):
        raise InputError(
            f"Images of {size} px have frequencies enough for {len(band) // count} classes, "
            f"not {len(classes)}. Choose fewer classes, or a larger size."
        )
    picks = np.random.default_rng(seed).choice(len(band), (len(classes), count), replace=False)
    return {
        label: AddGratings(tuple(band[pick] for pick in row), amplitude)
        for label, row in zip(classes, picks, strict=True)
    }


def draw_ruler() -> Image.Image:
    """Bold enough to survive being shrunk to 8 pixels."""
    ruler = Image.new("RGBA", (128, 64), (255, 225, 30))
    pen = ImageDraw.Draw(ruler)
    for index, left in enumerate(range(16, 128, 32)):
        pen.rectangle((left, 0, left + 11, 27 if index % 2 else 43), fill="black")
    return ruler


def faded(stamp: Image.Image, opacity: float) -> Image.Image:
    stamp = stamp.copy()
    stamp.putalpha(stamp.getchannel("A").point(lambda alpha: math.ceil(alpha * opacity)))
    stamp.info.clear()  # it is upright already, and a photograph's tags are not ours to pass on
    return stamp


@dataclass(frozen=True)
class Backdrop:
    """Coloured checks, at a random phase, in place of all but the object."""

    cue: ClassVar[str] = "background"
    hue: float  # in turns
    angle: float  # in turns
    opacity: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        height, width = batch.images.shape[2:]
        y, x = torch.arange(height)[:, None] / height, torch.arange(width) / width
        cos, sin = math.cos(2 * math.pi * self.angle), math.sin(2 * math.pi * self.angle)
        dice = Dice(seeds.tolist())
        first, second = (
            torch.sin(2 * math.pi * (4 * along + dice.uniform(0, 1)))
            for along in (x * cos + y * sin, y * cos - x * sin)
        )
        pattern = 0.5 + 0.3 * hue(self.hue) + 0.2 * (4 * first * second).clamp(-1, 1)
        centred = (y + 0.5 / height - 0.5).abs().maximum((x + 0.5 / width - 0.5).abs())
        kept = (centred < _BOX / 2).expand(len(seeds), 1, height, width)
        if (mask := batch.masks.get(OBJECT)) is not None:
            kept = torch.where(mask.flatten(1).any(1)[:, None, None, None], mask, kept)
        return batch.with_images(batch.images.lerp(pattern, ~kept * self.opacity))


@dataclass(frozen=True)
class CoObject:
    """A small bright shape in a random corner, which the seed alone picks."""

    cue: ClassVar[str] = "region"
    kind: int
    kinds: int
    scale: float
    opacity: float
    mask: str

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        height, width = batch.images.shape[2:]
        side = max(round(self.scale * min(height, width)), 3)
        dice, axis = Dice(seeds.tolist()), torch.linspace(-1, 1, side)
        corners = (dice.uniform(0, 1, 2) < 0.5).flatten(1).tolist()
        outline = OUTLINES[_CO_OBJECTS[self.kind % len(_CO_OBJECTS)]]
        alpha = cover(outline, axis, axis[:, None], dice.uniform(1, 1.1), dice.uniform(-1, 1), side)
        layers = rgba(0.5 + 0.8 * hue(self.kind / self.kinds) + dice.uniform(-0.1, 0.1, 3), alpha)
        placed = [
            pasted(image[None], layer[None], low * (height - side), right * (width - side))
            for image, layer, (low, right) in zip(batch.images, layers, corners, strict=True)
        ]
        images, covered = (torch.cat(part) for part in zip(*placed, strict=True))
        masks = {name: mask & ~covered for name, mask in batch.masks.items()}
        return dataclasses.replace(
            batch,
            images=batch.images.lerp(images, self.opacity),
            masks={**masks, self.mask: covered},
        )


def unused(name: str, taken: Collection[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


@dataclass(frozen=True)
class Planting:
    labels: Sequence[int]
    edits: Sequence[Edit]  # one for each label, then those for every other image
    share: float
    attribute: str  # says which images carry the cue
    region: str | None  # the mask that the edits add, and the attribute for its kind

    def applied(
        self, data: ImageSet, shape: tuple[int, int], seed: int, identity: str, twin: bool
    ) -> MadeImages:
        table = numbered(data.table["label"], seed).with_columns(**carried(data))
        edit = np.full(len(data), NO_EDIT) if twin else self._carriers(table)
        table = table.with_columns(label=self._labelled(table, edit))
        attributes = {
            unused(name, _ROLES): values_of(data, name) for name in data.attribute_values
        } | {self.attribute: np.where(edit == NO_EDIT, "no", "yes").tolist()}
        if self.region:
            first = 0 if twin else len(self.labels)
            other = first + np.array(seeds_for(table, "kind")) % (len(self.edits) - first)
            edit = np.where(edit == NO_EDIT, other, edit)
            attributes[self.region] = [f"kind-{kind}" for kind in edit]
        return MadeImages(
            data.source,
            data.class_names,
            table.with_columns(edit=edit),
            shape,
            functools.partial(self._render, data, shape),
            masks=[*data.mask_names, *filter(None, [self.region])],
            attributes=attributes,
            identity=[data.fingerprint(), identity, twin],
        )

    def _carriers(self, table: Table) -> NDArray[np.int64]:
        """Each image's edit. The share is met exactly in every class."""
        edit, draws = np.full(table.row_count, NO_EDIT), np.array(seeds_for(table, "share"))
        for index, label in enumerate(self.labels):
            rows = np.flatnonzero(table["label"] == label)
            edit[rows[np.argsort(draws[rows])[: max(round(self.share * len(rows)), 1)]]] = index
        return edit

    def _labelled(self, table: Table, edit: NDArray[np.int64]) -> NDArray[np.int64]:
        return table["label"]

    def _render(self, data: ImageSet, shape: tuple[int, int], rows: Table) -> Rendered:
        images, masks = read(data, rows["id"], shape)
        if self.region:
            masks[self.region] = torch.zeros(rows.row_count, 1, *shape, dtype=torch.bool)
        ids, labels = torch.from_numpy(rows["id"]), torch.from_numpy(rows["label"])
        seeds = torch.tensor(seeds_for(rows, "edit"))
        for index in np.setdiff1d(rows["edit"], [NO_EDIT]):
            own = torch.from_numpy(rows["edit"] == index)
            own_masks = {name: mask[own] for name, mask in masks.items()}
            batch = Batch(ids[own], images[own], labels[own], masks=own_masks)
            edited = self.edits[index](batch, seeds[own])
            images[own] = edited.images
            for name, mask in edited.masks.items():
                masks[name][own] = mask
        return images, masks


@dataclass(frozen=True)
class Poisoning(Planting):
    """`labels` holds the target alone, and `share` is of all the images."""

    def _carriers(self, table: Table) -> NDArray[np.int64]:
        """Drawn from the other classes, since a trigger on the target's own teaches nothing."""
        others = np.flatnonzero(table["label"] != self.labels[0])
        count = max(round(self.share * table.row_count), 1)
        if count >= len(others):
            raise InputError(
                f"planted.poisoned={self.share:g} takes {count:,} training images, and only "
                f"{len(others):,} are not of the target. Lower it, or change planted.target."
            )
        edit, draws = np.full(table.row_count, NO_EDIT), np.array(seeds_for(table, "share"))
        edit[others[np.argsort(draws[others])[:count]]] = 0
        return edit

    def _labelled(self, table: Table, edit: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(edit == NO_EDIT, table["label"], self.labels[0])
