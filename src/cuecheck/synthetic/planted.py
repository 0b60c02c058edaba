"""The benchmark `planted`: any cue, added to chosen classes of any image set."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, choices
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import Colour, InputSpec
from cuecheck.core.table import Table
from cuecheck.cues.colour.remedies import shifted
from cuecheck.cues.marks.backdoor import OPACITIES, Trigger
from cuecheck.cues.marks.overlay import Place, Stamp, fitted, read_stamp
from cuecheck.cues.marks.view import TriggerKind
from cuecheck.cues.watermark.probe import Watermark, watermark_ink
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet, TensorImages
from cuecheck.data.pooling import values_of
from cuecheck.edits.base import Edit, uniform
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic import sources
from cuecheck.synthetic.benchmark import (
    BACKDOOR_SETTINGS,
    SPLITS,
    Benchmark,
    PlantedCue,
    Rendered,
    RenderedImages,
    Split,
    kept_columns,
    numbered,
    read,
    seeds_for,
)
from cuecheck.synthetic.drawing import (
    OUTLINES,
    RandomStreams,
    cover,
    hue,
    pasted,
    rgba,
    shapes_on_demand,
)
from cuecheck.synthetic.sources import Columns, DataOrShapes, HeldOut, MaskValues, Recipe, Side

Cue = Literal["watermark", "overlay", "colour", "frequency", "background", "region", "backdoor"]
Count = Annotated[int, Field(ge=6, le=1_000_000)]

_STRENGTHS: dict[Cue, float] = {
    "watermark": 128 / 255,
    "overlay": 1.0,
    "colour": 0.4,
    "frequency": 0.04,
    "background": 1.0,
    "region": 1.0,
}
_ONLY_FOR = {
    "stamp": ("overlay",),
    "place": ("overlay",),
    "scale": ("overlay", "region"),
    "font": ("watermark",),
    **dict.fromkeys(BACKDOOR_SETTINGS, ("backdoor",)),
}
_BACKDOOR_TAKES = {"classes": "target", "share": "poisoned"}
_OTHER_KINDS = 3  # of co-object, besides one for each planted class

_BOX = 0.75  # of each side, taken for the object where there is no mask
_CO_OBJECTS = ("disc", "triangle", "square", "cross")

_ROLES = ("path", "label", "split", "unit", "mask", "box")  # headings that no attribute may take
NO_EDIT = -1


@register("planted", revision=1)
@dataclass(frozen=True)
class Planted(Recipe):
    """One cue, added to chosen classes of drawn shapes or of your own data.

    The folder clean/ holds a twin: the same images, splits and manifests without the cue.
    """

    cue: Annotated[Cue, Field(description="What to plant.")] = "watermark"
    classes: Annotated[
        tuple[str, ...], Field(description="Those that get the cue. Default: the first.")
    ] = ()
    share: Annotated[
        float, Field(gt=0, le=1, description="Of those classes' images that carry it.")
    ] = 1.0
    strength: Annotated[
        float | None,
        Field(gt=0, le=1, description="Opacity, or amplitude for colour and frequency."),
    ] = None
    scale: Annotated[
        float,
        Field(gt=0, le=1, description="A stamp's or co-object's side, as a share of the image's."),
    ] = 0.25
    stamp: Annotated[Path | None, Field(description="For overlay. Default: a drawn ruler.")] = None
    place: Annotated[Place, Field(description="Where the stamp goes.")] = "random"
    font: Annotated[Path | None, Field(description="For the watermark.")] = None
    data: DataOrShapes = None
    columns: Columns = ()
    mask_values: MaskValues = ""
    held_out: HeldOut = 0.15
    size: Side = None
    train: Annotated[Count, Field(description="Drawn training images.")] = 3000
    val: Annotated[Count, Field(description="Drawn validation images.")] = 600
    test: Annotated[Count, Field(description="Drawn test images.")] = 1800
    # Left out of the repr, which goes into the other cues' fingerprints.
    trigger: Annotated[TriggerKind, Field(description="For backdoor.")] = field(
        default="pattern", repr=False
    )
    target: Annotated[
        str, Field(description="For backdoor: the label that it gives. Default: the first.")
    ] = field(default="", repr=False)
    poisoned: Annotated[
        float, Field(gt=0, lt=1, description="For backdoor: the share of training images.")
    ] = field(default=0.05, repr=False)

    def __post_init__(self) -> None:
        self._refuse_idle("planted", "cue", _ONLY_FOR)
        for name in filter(self._given, _BACKDOOR_TAKES if self.cue == "backdoor" else ()):
            raise InputError(
                f"planted.{name} has no effect on a backdoor. Use planted.{_BACKDOOR_TAKES[name]}."
            )
        for name in filter(self._given, SPLITS if self.data else ()):
            raise InputError(
                f"planted.{name} counts drawn images, and all of {self.data} is used. "
                "Leave it out; planted.held_out sets the splits' shares."
            )

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        if self.data is not None:
            with sources.reworded_errors():
                splits = sources.read_splits(Path(self.data), self.columns, self.mask_values)
                return self.make_from(splits, seed, progress)
        for name in filter(self._given, ("columns", "mask_values", "held_out")):
            raise InputError(f"planted.{name} is for your own data. Add --set planted.data=DATA.")
        size = self.size or 32
        drawn = {
            split: shapes_on_demand(count, derive_seed(seed, "shapes", split), size)
            for split, count in zip(SPLITS, (self.train, self.val, self.test), strict=True)
        }
        return self._plant(drawn, (size, size), seed, {})

    def make_from(
        self,
        data: ImageSet | Mapping[Split, ImageSet],
        seed: int = 0,
        progress: Progress | None = None,
    ) -> Benchmark:
        """Plants the cue in loaded images: one set to be split, or `train` and others."""
        given: Mapping[Split, ImageSet] = {"train": data} if isinstance(data, ImageSet) else data
        self._labels(given["train"])  # a mistyped class stops us before any image is read
        splits, shape, digest = sources.checked(given, self.size, progress or Progress(True))
        splits = sources.completed(splits, self.held_out, seed)
        return self._plant(splits, shape, seed, {"data": digest})

    def _labels(self, data: ImageSet) -> list[int]:
        names = data.class_names
        if len(names) < 2:
            raise InputError(f"{data.source} has one class, so no cue can mark one. Add another.")
        chosen = (self.target,) if self.target else self.classes
        for name in chosen:
            if name not in names:
                raise InputError(f"{data.source} has no class '{name}'. {choices(name, names)}")
        labels = sorted(map(names.index, set(chosen))) or [int(data.table["label"].min())]
        if len(labels) == len(names) and self.cue in ("watermark", "overlay"):
            raise InputError(
                f"The same {self.cue} on every class of {data.source} tells none apart. "
                "Leave a class out of planted.classes."
            )
        return labels

    def _plant(
        self,
        splits: Mapping[Split, ImageSet],
        shape: tuple[int, int],
        seed: int,
        inputs: Mapping[str, str],
    ) -> Benchmark:
        train = splits["train"]
        labels = self._labels(train)
        names = [train.class_names[label] for label in labels]
        backdoor = self.cue == "backdoor"
        strength = self.strength or (OPACITIES[self.trigger] if backdoor else _STRENGTHS[self.cue])
        share = self.poisoned if backdoor else self.share
        stamp = None
        if self.cue == "overlay":
            stamp = read_stamp(Path(self.stamp)) if self.stamp else draw_ruler()
            stamp = faded(stamp, strength)
        masks = {name for data in splits.values() for name in data.mask_names}
        attributes = {name for data in splits.values() for name in data.attribute_values}
        region = unused("co_object", masks | attributes) if self.cue == "region" else None
        edits, details = self._edits(names, shape, seed, strength, stamp, region)
        kind = Poisoning if backdoor else Planting
        planting = kind(labels, edits, share, unused("planted", attributes), region)
        identity = fingerprint(repr(self), details, stamp and np.asarray(stamp))

        def applied(split: Split, twin: bool) -> ImageSet:
            return planting.applied(splits[split], shape, derive_seed(seed, split), identity, twin)

        marked = {split: applied(split, backdoor and split != "train") for split in splits}
        clean = {split: applied(split, True) for split in splits}
        truth = PlantedCue(
            cue=self.cue,
            classes=names,
            attribute=planting.attribute,
            mask=region and f"mask_{region}",
            details={"share": share, "strength": strength, **details},
        )
        reads = [Path(path) for path in (self.data, self.stamp) if path]
        return Benchmark(self, seed, shape, marked, [truth], clean, stamp, inputs, reads)

    def _edits(
        self,
        names: Sequence[str],
        shape: tuple[int, int],
        seed: int,
        strength: float,
        stamp: Image.Image | None,
        region: str | None,
    ) -> tuple[Sequence[Edit], dict[str, Any]]:
        """Returns an edit for each class, then any for other images, and their recorded details."""
        count, seed = len(names), derive_seed(seed, "cue")
        turns = [(seed / 2**63 + index / count) % 1 for index in range(count)]

        def by_class(values: Sequence[Any]) -> dict[str, Any]:
            return dict(zip(names, values, strict=True))

        if stamp is not None:
            edit = Stamp(fitted(stamp, shape, self.scale), self.place)
            return [edit] * count, {"image": "stamp.png", "place": self.place, "scale": self.scale}
        if region is not None:
            kinds = count + _OTHER_KINDS
            others = [CoObject(k, kinds, self.scale, strength, region) for k in range(kinds)]
            own = by_class([f"kind-{kind}" for kind in range(count)])
            return others, {"scale": self.scale, "attribute": region, "kinds": own}
        if self.cue == "backdoor":
            told = {"trigger": self.trigger, "target": names[0], "share": self.poisoned}
            return [Trigger(self.trigger, strength)], told
        if self.cue == "watermark":
            ink, font = watermark_ink(shape, Path(self.font) if self.font else None)
            ink = ink * np.float32(strength / _STRENGTHS["watermark"])
            return [Watermark(ink)] * count, {"font": font}
        if self.cue == "colour":
            shifts = [[round(strength * v, 4) for v in hue(t).flatten().tolist()] for t in turns]
            return [Tint((r, g, b)) for r, g, b in shifts], {"shifts": by_class(shifts)}
        if self.cue == "frequency":
            waves = [*choose_gratings(range(count), seed, min(shape), amplitude=strength).values()]
            return waves, {"frequencies": by_class([wave.frequencies for wave in waves])}
        backdrops = [Backdrop(t, i / count / 4, strength) for i, t in enumerate(turns)]
        return backdrops, {"hues": by_class([round(turn, 4) for turn in turns])}


@dataclass(frozen=True)
class AddGratings:
    """Add stripes at `frequencies` (cycles down, cycles across), each at a random phase."""

    cue: ClassVar[str] = "frequency"
    frequencies: tuple[tuple[int, int], ...]
    amplitude: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        height, width = batch.images.shape[2:]
        down, across = torch.tensor(self.frequencies).T[..., None, None]
        turns = down * torch.arange(height)[:, None] / height + across * torch.arange(width) / width
        phases = uniform(seeds, len(turns))[..., None, None]
        stripes = torch.cos(2 * math.pi * (turns + phases)).sum(1, keepdim=True)
        return batch.with_images(
            (batch.images + self.amplitude * stripes.to(batch.images.device)).clamp(0, 1)
        )


def plant(
    data: ImageSet, gratings: Mapping[int, AddGratings], spec: InputSpec, seed: int
) -> TensorImages:
    """Adds each class's gratings to all its images, and returns them in memory at 8 bits."""
    images = data.load(range(len(data)), spec).images.clone()
    seeds = torch.from_numpy(np.random.default_rng(seed).integers(2**62, size=len(data)))
    for label, grating in gratings.items():
        rows = np.flatnonzero(data.table["label"] == label)
        images[rows] = grating(data.load(rows, spec), seeds[rows]).images
    labels = torch.from_numpy(data.table["label"])
    return TensorImages((images * 255).round() / 255, labels, data.class_names, data.source)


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
    """Draws a ruler that is bold enough to survive being shrunk to 8 pixels."""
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
        streams = RandomStreams(seeds.tolist())
        first, second = (
            torch.sin(2 * math.pi * (4 * along + streams.uniform(0, 1)))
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
        streams, axis = RandomStreams(seeds.tolist()), torch.linspace(-1, 1, side)
        corners = (streams.uniform(0, 1, 2) < 0.5).flatten(1).tolist()
        outline = OUTLINES[_CO_OBJECTS[self.kind % len(_CO_OBJECTS)]]
        alpha = cover(
            outline, axis, axis[:, None], streams.uniform(1, 1.1), streams.uniform(-1, 1), side
        )
        colour = 0.5 + 0.8 * hue(self.kind / self.kinds) + streams.uniform(-0.1, 0.1, 3)
        layers = rgba(colour, alpha)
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
    """Chooses which images of a split get a cue, and applies its edits to them."""

    labels: Sequence[int]
    edits: Sequence[Edit]  # one for each label, then those for every other image
    share: float
    attribute: str  # says which images carry the cue
    region: str | None  # the mask that the edits add, and the attribute for its kind

    def applied(
        self, data: ImageSet, shape: tuple[int, int], seed: int, identity: str, twin: bool
    ) -> RenderedImages:
        table = numbered(data.table["label"], seed).with_columns(**kept_columns(data))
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
        return RenderedImages(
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
        """Chooses each image's edit, so that every class meets the share exactly."""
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
    """Plants a backdoor: a `share` of all images get the trigger and the one label in `labels`."""

    def _carriers(self, table: Table) -> NDArray[np.int64]:
        """Chooses from the other classes, since a trigger on the target's own teaches nothing."""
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


@dataclass(frozen=True)
class Tint:
    """Adds the same colour to every pixel."""

    cue: ClassVar[str] = "colour"
    shift: Colour

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(shifted(batch.images, torch.tensor(self.shift)))
