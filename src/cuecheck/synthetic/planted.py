"""Any cue, planted in chosen classes of any image set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import atomic
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.cues.colour.edits import Tint
from cuecheck.cues.frequency.edits import AddGratings
from cuecheck.cues.marks.backdoor import OPACITIES, Trigger
from cuecheck.cues.marks.overlay import Place, Stamp, fitted, read_stamp
from cuecheck.cues.marks.view import TriggerKind
from cuecheck.cues.watermark.edits import Watermark, watermark_ink
from cuecheck.data.imageset import ImageSet, TensorImages
from cuecheck.edits.base import Edit
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic import sources
from cuecheck.synthetic.drawing import hue, shapes_on_demand
from cuecheck.synthetic.made import Benchmark
from cuecheck.synthetic.planting import (
    Backdrop,
    CoObject,
    Planting,
    Poisoning,
    choose_gratings,
    draw_ruler,
    faded,
    unused,
)
from cuecheck.synthetic.record import BACKDOOR_SETTINGS, SPLITS, PlantedCue, Split
from cuecheck.synthetic.sources import Columns, DataOrShapes, HeldOut, MaskValues, Recipe, Side

__all__ = ["Planted", "choose_gratings", "plant", "write_folders"]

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
        """A setting that would do nothing is a mistake that should not pass in silence."""
        for name, meant in _ONLY_FOR.items():
            if self.cue not in meant and self._given(name):
                raise InputError(
                    f"planted.{name} has no effect on the cue '{self.cue}'. "
                    f"Leave it out, or add --set planted.cue={meant[0]}."
                )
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
            with sources.in_our_terms():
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
        """From images that are loaded already: one set to be split, or `train` and others."""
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
        """An edit for each class, then any for other images; and what the record says of them."""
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


def plant(
    data: ImageSet, gratings: Mapping[int, AddGratings], spec: InputSpec, seed: int
) -> TensorImages:
    """`data` in memory, with each class's gratings on all its images, rounded to 8 bits."""
    images = data.load(range(len(data)), spec).images.clone()
    seeds = torch.from_numpy(np.random.default_rng(seed).integers(2**62, size=len(data)))
    for label, grating in gratings.items():
        rows = np.flatnonzero(data.table["label"] == label)
        images[rows] = grating(data.load(rows, spec), seeds[rows]).images
    labels = torch.from_numpy(data.table["label"])
    return TensorImages((images * 255).round() / 255, labels, data.class_names, data.source)


def write_folders(data: ImageSet, spec: InputSpec, folder: Path) -> None:
    """Class folders of PNG files. Only for class names of our own, which are safe as paths."""
    for row, label in enumerate(data.table["label"]):
        pixels = data.load([row], spec).images[0].permute(1, 2, 0)
        with atomic(folder / data.class_names[label] / f"{row:05}.png") as file:
            Image.fromarray((pixels * 255).round().byte().numpy()).save(file, "PNG")
