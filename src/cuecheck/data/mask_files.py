"""Telling masks from the images that they lie beside, in class folders."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError
from cuecheck.core.text import counted
from cuecheck.data import decode

_MASK = r"(masks?|segs?|segmentations?|trimaps?|gt|ground[ _-]?truths?)"
_FOLDER = re.compile(rf"(.*[ _-])?{_MASK}", re.IGNORECASE)
_ENDING = re.compile(rf"[ _.-]{_MASK}([ _-]\d+)?\Z", re.IGNORECASE)
_OF_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
_SAMPLED = 3  # files of each kind, whose pixels are looked at
_FEW_COLOURS = 8
_MOST_TWINS = 8  # folders looked into; more are the frames of many videos


@dataclass(frozen=True)
class Sorted:
    images: list[str]
    masks: list[str]  # for each image, or ""
    notes: tuple[str, ...] = ()


def in_mask_folder(file: str) -> bool:
    return any(map(_FOLDER.fullmatch, file.split("/")[:-1]))


def sort_out(root: Path, files: Sequence[str], depth: int = 1) -> Sorted:
    """Pair each mask with its image. The first `depth` folders of a path name its class.

    Files are masks when their names and their pixels both say so. If only one does, this asks.
    """
    kinds: dict[tuple[str, bool], list[str]] = defaultdict(list)  # by folder, and by ending
    for file in files:
        kinds[posixpath.dirname(file), bool(_ENDING.search(_stem(file)))].append(file)
    named = {kind for kind, held in kinds.items() if kind[1] or in_mask_folder(held[0])}
    _refuse_unnamed(root, [held for kind, held in kinds.items() if kind not in named], depth)
    if not named:
        return Sorted(list(files), [""] * len(files))
    plain = {_key(file) for kind in kinds.keys() - named for file in kinds[kind]}
    masks = []
    for folder, ending in sorted(named):
        held = kinds[folder, ending]
        paired = any(_key(file) in plain for file in held)
        looks = _look_like_masks(root, held, if_unreadable=paired)
        if paired and looks:
            masks += held
        # A class may be called `mask`, so there only the pixels raise a doubt.
        elif looks or (paired and not any(map(_FOLDER.fullmatch, folder.split("/")[:depth]))):
            raise _doubt(root, held[0])
    return _paired(files, masks)


def _paired(files: Sequence[str], masks: list[str]) -> Sorted:
    taken, by_key = set(masks), defaultdict(list)
    for mask in masks:
        by_key[_key(mask)].append(mask)
    images = [file for file in files if file not in taken]
    found = [by_key.get(_key(image), []) for image in images]
    notes = [f"{counted(len(masks), 'file')} beside the images are taken for masks."] * bool(masks)
    if several := sum(len(own) > 1 for own in found):
        notes.append(
            f"No mask is used for {counted(several, 'image')} with several. To say which is the "
            "object's, give a manifest with a mask column."
        )
    return Sorted(images, [own[0] if len(own) == 1 else "" for own in found], tuple(notes))


def _refuse_unnamed(root: Path, kinds: list[list[str]], depth: int) -> None:
    """Two folders of a class that hold the same names, only one of them pictures."""
    twins = defaultdict(list)
    for held in kinds:
        parts = held[0].split("/")
        twins[(*parts[:-1][:depth], _stem(parts[-1]))].append(held)
    for group in (group for group in twins.values() if len(group) > 1):
        votes = [
            {_looks_like_mask(root / file, False) for file in held[:_SAMPLED]}
            for held in group[:_MOST_TWINS]
        ]
        if {True} in votes and {False} in votes:
            raise _doubt(root, group[votes.index({True})][0])


def _doubt(root: Path, file: str) -> InputError:
    return InputError(
        f"{root / file} and the files like it may be masks, and not images of a class. Move them "
        "out, or give a manifest that lists the images under path and any masks under mask."
    )


def _stem(file: str) -> str:
    return posixpath.splitext(file)[0]


def _key(file: str) -> tuple[str, str]:
    """What an image and its mask have in common."""
    folder, name = posixpath.split(_stem(file))
    return _place(folder), _ENDING.sub("", name)


@lru_cache(1024)
def _place(folder: str) -> str:
    parts = folder.split("/")
    return "/".join(p for p in parts if not (_FOLDER.fullmatch(p) or _OF_IMAGES.fullmatch(p)))


def _look_like_masks(root: Path, files: Sequence[str], if_unreadable: bool) -> bool:
    return all(_looks_like_mask(root / file, if_unreadable) for file in files[:_SAMPLED])


def _looks_like_mask(path: Path, if_unreadable: bool) -> bool:
    """A few flat colours on black, or black and white with soft edges."""
    try:
        image = decode.loaded(path)
    except decode.UnreadableError:
        return if_unreadable
    if image.mode in ("1", "P") and image.getcolors(_FEW_COLOURS):
        return True
    colours = image.convert("RGB")
    low, high = np.asarray(colours).min(2), np.asarray(colours).max(2)
    stark = ((high < 16) | (low > 239)).mean() > 0.9
    return bool(
        low.min() == 255 or (high.min() < 16 and (stark or colours.getcolors(_FEW_COLOURS)))
    )
