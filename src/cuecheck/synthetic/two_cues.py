"""An object, a background and a co-occurring object, by UrbanCars' recipe (Li et al., 2023)."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, listing
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data import image_files
from cuecheck.data.batch import OBJECT
from cuecheck.data.folders import read_folders
from cuecheck.data.imageset import MASK
from cuecheck.data.masks import read_mask
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic.benchmark import (
    SOURCE,
    SPLITS,
    Benchmark,
    PlantedCue,
    Rendered,
    RenderedImages,
    Split,
    numbered,
    seeds_for,
)
from cuecheck.synthetic.drawing import OUTLINES, RandomStreams, cover, pasted, polygon, rgba

KINDS = ("country", "urban")

_HOW_TO_CUT = (
    "Make it transparent around the object, or put a black and white NAME_mask.png beside it."
)

BACKGROUND, CO_OBJECT = "background", "co_object"


def draw_objects(urban: Tensor, streams: RandomStreams, side: int) -> Tensor:
    """Squares in town and discs in the country, with corners that vary in sharpness."""
    axis = torch.linspace(-1, 1, side)
    x, y = axis - streams.uniform(-0.12, 0.12), axis[:, None] - streams.uniform(-0.12, 0.12)
    roundness = streams.uniform(0, 0.45)
    roundness = torch.where(urban, roundness, 1 - roundness)

    def outline(x: Tensor, y: Tensor) -> Tensor:
        return (polygon(x, y, 4) - 0.8).lerp(x.hypot(y) - 0.9, roundness)

    alpha = cover(outline, x, y, streams.uniform(0.7, 0.9), streams.uniform(-0.5, 0.5), side)
    colour = 0.5 + streams.uniform(0.2, 0.45, 3) * streams.uniform(-1, 1).sign()
    return rgba(colour + streams.clutter(8, 0.05, side), alpha)


def draw_backgrounds(urban: Tensor, streams: RandomStreams, side: int) -> Tensor:
    """Bluish upright bars in town, and greenish level furrows in the country."""
    axis = torch.linspace(0, 1, side)
    slant = streams.uniform(-0.2, 0.2)
    along = torch.where(urban, axis + slant * axis[:, None], axis[:, None] + slant * axis)
    waves = torch.cos(2 * math.pi * (streams.uniform(3, 6) * along + streams.uniform(0, 1)))
    cast = torch.tensor([0.0, -1.0, 1.0])[:, None, None] * torch.where(urban, 0.04, -0.04)
    ground = streams.uniform(0.42, 0.58, 3) + cast + 0.08 * waves
    return (ground + streams.clutter(4, 0.05, side) + streams.clutter(32, 0.02, side)).clamp(0, 1)


def draw_co_objects(urban: Tensor, streams: RandomStreams, side: int) -> Tensor:
    """A red cross in town, and a yellow triangle in the country."""
    axis = torch.linspace(-1, 1, side)
    radius, turn = streams.uniform(0.95, 1.1), streams.uniform(-0.3, 0.3)
    cross, triangle = (
        cover(OUTLINES[name], axis, axis[:, None], radius, turn, side)
        for name in ("cross", "triangle")
    )
    red, yellow = torch.tensor([[0.9, 0.1, 0.1], [0.95, 0.85, 0.1]])[..., None, None]
    colour = torch.where(urban, red, yellow) + streams.uniform(-0.1, 0.1, 3)
    return rgba(colour, torch.where(urban, cross, triangle))


_DRAW = {OBJECT: draw_objects, BACKGROUND: draw_backgrounds, CO_OBJECT: draw_co_objects}
_KIND, _ITEM = "kind:", "item:"  # prefixes of a layer's columns

Agreement = Annotated[float, Field(ge=0, le=1)]
Balanced = Annotated[int, Field(ge=8, le=1_000_000, multiple_of=8)]


@dataclass(frozen=True)
class Item:
    path: Path
    mask: Path | None


@dataclass(frozen=True)
class Library:
    """The user's pictures for one layer: objects, backgrounds or co-objects."""

    folder: Path
    kinds: tuple[str, ...]
    items: dict[str, list[Item]]  # by kind, with no picture twice
    fingerprint: str
    copies: int  # left out


def read_library(folder: Path, cut: bool, progress: Progress) -> Library:
    """Lists a folder and proves that every item can be used. `cut` is false for backgrounds."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one with two class folders of images.")
    data = read_folders(folder)
    if len(data.class_names) != 2:
        raise InputError(
            f"{folder} has the classes {listing(data.class_names)}, and two-cues needs two. "
            "Give a folder with two class folders."
        )
    files = [data.root.absolute() / path for path in data.table["path"]]
    named = data.table.get(MASK + OBJECT, np.full(len(data), ""))
    masks = [data.root.absolute() / mask if mask else None for mask in named]
    items: dict[str, list[Item]] = {kind: [] for kind in data.class_names}
    seen: dict[str, tuple[str, Path]] = {}
    digests = []
    with progress.task(f"Checking {folder.name}", len(files)):
        for file, mask, label in zip(files, masks, data.table["label"], strict=True):
            progress.advance(1)
            kind, item = data.class_names[label], Item(file, mask)
            (_cut_out if cut else _picture)(item)
            digest = _digest(file)
            digests.append([kind, digest, item.mask and _digest(item.mask)])
            first_kind, first = seen.setdefault(digest, (kind, file))
            if first_kind != kind:
                raise InputError(f"{first} and {file} are one picture in two classes. Remove one.")
            if first == file:  # a copy could land in another split
                items[kind].append(item)
    for kind, own in items.items():
        if len(own) < 3:
            raise InputError(
                f"{data.root / kind} has {len(own)} different pictures, and no picture may serve "
                "in two splits. Give at least 3."
            )
    return Library(folder, data.class_names, items, fingerprint(digests), len(digests) - len(seen))


def deal(items: Sequence[Item], needs: Sequence[int], seed: int) -> list[list[Item]]:
    """Draws `needs[i]` items for split i. No two splits share one, and reuse is even."""
    draw = np.random.default_rng(seed)
    spare = np.round(np.cumsum(needs) / sum(needs) * (len(items) - len(needs))).astype(int)
    ends = np.cumsum(needs) if len(items) >= sum(needs) else spare + np.arange(len(needs)) + 1
    hands = np.split(draw.permutation(len(items)), ends)
    return [
        [items[index] for index in draw.permutation(np.resize(hand, need))]
        for hand, need in zip(hands, needs, strict=False)
    ]


def load_backgrounds(items: Sequence[Item], side: int) -> Tensor:
    spec = InputSpec((side, side), squash=False)
    pixels = np.stack([image_files.frame(_picture(item), spec) for item in items])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def load_cut_outs(items: Sequence[Item], side: int) -> Tensor:
    """RGBA squares, each with its object centred and as large as fits."""
    squares = np.zeros((len(items), side, side, 4), dtype=np.float32)
    for square, item in zip(squares, items, strict=True):
        cut = _cut_out(item)
        width, height = (max(round(length * side / max(cut.size)), 1) for length in cut.size)
        top, left = (side - height) // 2, (side - width) // 2
        fitted = cut.resize((width, height), Image.Resampling.BILINEAR)
        square[top : top + height, left : left + width] = np.asarray(fitted) / 255
    return torch.from_numpy(squares).permute(0, 3, 1, 2)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _picture(item: Item, keep_alpha: bool = False) -> Image.Image:
    try:
        image = image_files.load_image(item.path)
        if keep_alpha and image.has_transparency_data and not image.mode.startswith("I"):
            return ImageOps.exif_transpose(image).convert("RGBA")
        return image_files.upright(image)
    except image_files.UnreadableError as error:
        raise InputError(f"{item.path} cannot be read: {error}. Replace or remove it.") from error


def _cut_out(item: Item) -> Image.Image:
    """RGBA, cropped to the object."""
    image = _picture(item, keep_alpha=item.mask is None)
    if image.mode == "F":
        image = Image.fromarray((np.asarray(image) * 255).round().astype(np.uint8))
    image = image.convert("RGBA")
    if item.mask is not None:
        image.putalpha(_mask(item.mask, item.path, image.size))
    elif np.asarray(image.getchannel("A")).min() == 255:
        raise InputError(f"{item.path} has neither transparency nor a mask. {_HOW_TO_CUT}")
    box = image.getchannel("A").point(lambda alpha: alpha // 128).getbbox()
    if box is None:
        raise InputError(f"{item.mask or item.path} marks no object. {_HOW_TO_CUT}")
    return image.crop(box)


def _mask(path: Path, image: Path, size: tuple[int, int]) -> Image.Image:
    spec = InputSpec((max(size[1], SMALLEST_SIDE), max(size[0], SMALLEST_SIDE)))
    try:
        marked = read_mask(path, image, spec, ())
    except image_files.UnreadableError as error:
        raise InputError(f"{path} cannot be used as a mask: {error}. Replace it.") from error
    except InputError as error:  # its own mend is an option that `make` lacks
        raise InputError(f"{path} is not black and white. {_HOW_TO_CUT}") from error
    return Image.fromarray(marked).resize(size, Image.Resampling.NEAREST).convert("L")


@register("two-cues", revision=1)
@dataclass(frozen=True)
class TwoCues:
    """Two shortcuts at once, by UrbanCars' recipe: a background and a co-occurring object.

    The central object is the class. In training each cue agrees with it most of the time;
    validation and test are balanced over all eight groups. Each layer is drawn unless you give a
    folder of two class folders for it.
    """

    background_agreement: Annotated[
        Agreement, Field(description="Share of training images whose background is their class's.")
    ] = 0.95
    co_object_agreement: Annotated[
        Agreement, Field(description="Share of training images whose co-object is their class's.")
    ] = 0.95
    size: Annotated[int, Field(ge=SMALLEST_SIDE, le=2048, description="Side in pixels.")] = 32
    train: Annotated[
        int, Field(ge=8, le=1_000_000, multiple_of=2, description="Training images.")
    ] = 4000
    val: Annotated[Balanced, Field(description="Validation images.")] = 1000
    test: Annotated[Balanced, Field(description="Test images.")] = 1000
    objects: Annotated[
        Path | None, Field(description="Your objects, cut out by alpha or by NAME_mask.png.")
    ] = None
    backgrounds: Annotated[Path | None, Field(description="Your backgrounds.")] = None
    co_objects: Annotated[
        Path | None, Field(description="Your co-objects, cut out as objects are.")
    ] = None

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        folders = {OBJECT: self.objects, BACKGROUND: self.backgrounds, CO_OBJECT: self.co_objects}
        libraries = {
            layer: read_library(Path(folder), layer != BACKGROUND, progress or Progress(True))
            for layer, folder in folders.items()
            if folder is not None
        }
        kinds = {layer: _kinds(libraries.get(layer), libraries.get(OBJECT)) for layer in _DRAW}
        agreements = {BACKGROUND: self.background_agreement, CO_OBJECT: self.co_object_agreement}
        counts = [group_counts(self.train // 2, *agreements.values())]
        counts += [group_counts(count // 2, 0.5, 0.5) for count in (self.val, self.test)]
        tables = {
            split: _groups(own, derive_seed(seed, "two-cues", split))
            for split, own in zip(SPLITS, counts, strict=True)
        }
        notes = []
        for layer, library in libraries.items():
            tables = _with_items(tables, layer, library, kinds[layer], seed)
            notes += _notes(tables, layer, library)
        inputs = {f"{layer}s": library.fingerprint for layer, library in libraries.items()}
        splits = {
            split: RenderedImages(
                f"two-cues ({split})",
                kinds[OBJECT],
                table,
                (self.size, self.size),
                functools.partial(_render, self.size),
                masks=[OBJECT, CO_OBJECT],
                attributes={cue: [kinds[cue][k] for k in table[_KIND + cue]] for cue in agreements},
                identity=[inputs, counts],
            )
            for split, table in tables.items()
        }
        planted = [
            PlantedCue(
                cue="background" if cue == BACKGROUND else "region",
                classes=list(kinds[OBJECT]),
                attribute=cue,
                mask=None if cue == BACKGROUND else f"mask_{cue}",
                details={
                    "agreement": agreement,
                    "kinds": dict(zip(kinds[OBJECT], kinds[cue], strict=True)),
                },
            )
            for cue, agreement in agreements.items()
        ]
        reads = [library.folder for library in libraries.values()]
        shape = self.size, self.size
        return Benchmark(
            self, seed, shape, splits, planted, inputs=inputs, reads=reads, notes=notes
        )


def group_counts(per_class: int, background: float, co_object: float) -> list[int]:
    """Splits a class into four groups: no conflict, background only, co-object only, and both."""
    shares = np.outer([co_object, 1 - co_object], [background, 1 - background]).ravel()
    exact = (per_class * shares).round(6)
    counts = exact.astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: per_class - counts.sum()]] += 1
    return [int(count) for count in counts]


def _kinds(library: Library | None, objects: Library | None) -> tuple[str, ...]:
    """Orders a layer's kinds like the classes they go with: by name if names match, else sorted."""
    classes = objects.kinds if objects else KINDS
    kinds = library.kinds if library else KINDS
    crossed = any(a.casefold() == b.casefold() for a, b in zip(kinds[::-1], classes, strict=True))
    return kinds[::-1] if crossed and kinds != classes else kinds


def _groups(counts: Sequence[int], seed: int) -> Table:
    conflicts = np.tile(np.repeat(np.arange(4), counts), 2)
    labels = np.repeat([0, 1], sum(counts))
    kinds = {OBJECT: labels, BACKGROUND: labels ^ conflicts % 2, CO_OBJECT: labels ^ conflicts // 2}
    return numbered(labels, seed).with_columns(**{_KIND + n: kind for n, kind in kinds.items()})


def _with_items(
    tables: Mapping[Split, Table], layer: str, library: Library, kinds: Sequence[str], seed: int
) -> dict[Split, Table]:
    columns = [np.empty(table.row_count, dtype=object) for table in tables.values()]
    for code, kind in enumerate(kinds):
        rows = [np.flatnonzero(table[_KIND + layer] == code) for table in tables.values()]
        needs = [len(own) for own in rows]
        hands = deal(library.items[kind], needs, derive_seed(seed, layer, code))
        for column, own, hand in zip(columns, rows, hands, strict=True):
            column[own] = np.array(hand, dtype=object)
    changed = {}
    for (split, table), items in zip(tables.items(), columns, strict=True):
        files = np.array([str(item.path) for item in items], dtype=object)
        added: dict[str, NDArray[Any]] = {_ITEM + layer: items, SOURCE + layer: files}
        if layer == OBJECT:  # pictures of one object are not independent
            added["unit"] = np.unique(files, return_inverse=True)[1] + SPLITS.index(split) * 2**32
        changed[split] = table.with_columns(**added)
    return changed


def _notes(tables: Mapping[Split, Table], layer: str, library: Library) -> list[str]:
    files = [file for table in tables.values() for file in table[SOURCE + layer]]
    notes = []
    if (used := len(set(files))) < len(files):
        notes.append(
            f"{used:,} pictures from {library.folder} serve {len(files):,} images, "
            "so they repeat within a split."
        )
    if library.copies:
        notes.append(f"Left out of {library.folder}: {counted(library.copies, 'duplicate')}.")
    return notes


def _render(size: int, rows: Table) -> Rendered:
    """The object is half the side, centred. The co-object is a quarter, at the right edge."""
    half, quarter = size // 2, size // 4
    images = _layer(BACKGROUND, rows, size)
    co_objects = _layer(CO_OBJECT, rows, quarter)
    images, beside = pasted(images, co_objects, (size - quarter) // 2, size - quarter)
    images, central = pasted(images, _layer(OBJECT, rows, half), quarter, quarter)
    return images, {OBJECT: central, CO_OBJECT: beside}


def _layer(layer: str, rows: Table, side: int) -> Tensor:
    if _ITEM + layer in rows:
        load = load_backgrounds if layer == BACKGROUND else load_cut_outs
        return load(rows[_ITEM + layer].tolist(), side)
    urban = torch.from_numpy(rows[_KIND + layer] == 1)[:, None, None, None]
    return _DRAW[layer](urban, RandomStreams(seeds_for(rows, layer)), side)
