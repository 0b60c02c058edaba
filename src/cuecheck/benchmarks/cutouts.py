"""The user's own layers for `two-cues`: folders of two class folders."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from cuecheck.core.errors import InputError, listing
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec
from cuecheck.data import image_files
from cuecheck.data.batch import OBJECT
from cuecheck.data.folders import read_folders
from cuecheck.data.imageset import MASK
from cuecheck.data.masks import read_mask
from cuecheck.runtime.progress import Progress

_HOW_TO_CUT = (
    "Make it transparent around the object, or put a black and white NAME_mask.png beside it."
)


@dataclass(frozen=True)
class Item:
    path: Path
    mask: Path | None


@dataclass(frozen=True)
class Library:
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
    """`needs[i]` items for split i. No two splits share one, and each reuses its own evenly."""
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
