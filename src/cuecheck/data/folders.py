"""Lists a folder of class folders, and tells its masks from its images."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import printable
from cuecheck.core.text import counted
from cuecheck.data import image_files
from cuecheck.data.batch import OBJECT
from cuecheck.data.columns import unify_spelling
from cuecheck.data.files import (
    MASK_FOLDER,
    MASK_WORDS,
    contents,
    in_mask_folder,
    is_image,
    names_under,
)
from cuecheck.data.groups import label_in_name
from cuecheck.data.imageset import FileImages
from cuecheck.data.request import DOMAIN, SPLIT_NAMES, find_split, split_role
from cuecheck.data.tables import is_table

_ENDING = re.compile(rf"[ _.-]{MASK_WORDS}([ _-]\d+)?\Z", re.IGNORECASE)
_OF_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
_STORE = re.compile(rf"{_OF_IMAGES.pattern}([ _-](part[ _-]?)?\d+)?", re.IGNORECASE)
_SAMPLED = 3  # files of each kind, whose pixels are looked at
_FEW_COLOURS = 8
_MOST_TWINS = 8  # folders looked into; more are the frames of many videos

_PLAIN_SPLIT = re.compile(rf"({'|'.join(SPLIT_NAMES)})\d?", re.IGNORECASE)
_SPLIT = re.compile(
    rf"(?:.*[ _-])?({'|'.join(SPLIT_NAMES)})(?:[ _-]?(?:set|data|dataset|images|dir|\d))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _ImagesAndMasks:
    images: list[str]
    masks: list[str]  # for each image, or ""
    notes: tuple[str, ...] = ()


def _separate_masks(root: Path, files: Sequence[str], depth: int = 1) -> _ImagesAndMasks:
    """Pair each mask with its image. The first `depth` folders of a path name its class.

    Files are masks when their names and their pixels both say so. If only one does, this asks.
    """
    kinds: dict[tuple[str, bool], list[str]] = defaultdict(list)  # by folder, and by ending
    for file in files:
        kinds[posixpath.dirname(file), bool(_ENDING.search(_stem(file)))].append(file)
    named = {kind for kind, held in kinds.items() if kind[1] or in_mask_folder(held[0])}
    _refuse_unnamed(root, [held for kind, held in kinds.items() if kind not in named], depth)
    if not named:
        return _ImagesAndMasks(list(files), [""] * len(files))
    plain = {_pairing_key(file) for kind in kinds.keys() - named for file in kinds[kind]}
    masks = []
    for folder, ending in sorted(named):
        held = kinds[folder, ending]
        paired = any(_pairing_key(file) in plain for file in held)
        looks = all(_looks_like_mask(root / file, if_unreadable=paired) for file in held[:_SAMPLED])
        if paired and looks:
            masks += held
        # A class may be called `mask`, so there only the pixels raise a doubt.
        elif looks or (paired and not any(map(MASK_FOLDER.fullmatch, folder.split("/")[:depth]))):
            raise _maybe_masks_error(root, held[0])
    return _paired(files, masks)


def _paired(files: Sequence[str], masks: list[str]) -> _ImagesAndMasks:
    taken, by_key = set(masks), defaultdict(list)
    for mask in masks:
        by_key[_pairing_key(mask)].append(mask)
    images = [file for file in files if file not in taken]
    found = [by_key.get(_pairing_key(image), []) for image in images]
    notes = [f"{counted(len(masks), 'file')} beside the images are taken for masks."] * bool(masks)
    if several := sum(len(own) > 1 for own in found):
        notes.append(
            f"No mask is used for {counted(several, 'image')} with several. To say which is the "
            "object's, give a manifest with a mask column."
        )
    return _ImagesAndMasks(images, [own[0] if len(own) == 1 else "" for own in found], tuple(notes))


def _refuse_unnamed(root: Path, kinds: list[list[str]], depth: int) -> None:
    """Stops if two folders of a class hold the same names, and one of them looks like masks."""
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
            raise _maybe_masks_error(root, group[votes.index({True})][0])


def _maybe_masks_error(root: Path, file: str) -> InputError:
    return InputError(
        f"{root / file} and the files like it may be masks, and not images of a class. Move them "
        "out, or give a manifest that lists the images under path and any masks under mask."
    )


def _stem(file: str) -> str:
    return posixpath.splitext(file)[0]


def _pairing_key(file: str) -> tuple[str, str]:
    """Returns the folder and stem that an image shares with its mask."""
    folder, name = posixpath.split(_stem(file))
    return _folder_key(folder), _ENDING.sub("", name)


@lru_cache(1024)
def _folder_key(folder: str) -> str:
    parts = folder.split("/")
    return "/".join(p for p in parts if not (MASK_FOLDER.fullmatch(p) or _OF_IMAGES.fullmatch(p)))


def _looks_like_mask(path: Path, if_unreadable: bool) -> bool:
    """Whether a file has a few flat colours on black, or is black and white with soft edges."""
    try:
        image = image_files.load_image(path)
    except image_files.UnreadableError:
        return if_unreadable
    if image.mode in ("1", "P") and image.getcolors(_FEW_COLOURS):
        return True
    colours = image.convert("RGB")
    low, high = np.asarray(colours).min(2), np.asarray(colours).max(2)
    stark = ((high < 16) | (low > 239)).mean() > 0.9
    return bool(
        low.min() == 255 or (high.min() < 16 and (stark or colours.getcolors(_FEW_COLOURS)))
    )


def read_folders(
    root: Path, split: str | None = None, lenient: bool = False, any_file: bool = False
) -> FileImages:
    """Lists CLASS/image. With `lenient`, `split` is ignored if the folder has no splits."""
    folders, loose = _entries(root)
    names = [folder.name for folder in folders]
    splits = _split_folders(folders)
    # In a folder that is taken whole, a `train` full of images is a class, as in CIFAR-100.
    offered = names if splits or not lenient else [f.name for f in folders if contents(f)[0]]
    if split is not None and (
        chosen := find_split(split, offered) or splits.get(split_role(split))
    ):
        return read_folders(root / chosen, any_file=any_file)
    holding = (folder for folder in folders if any(names_under(folder, any_file, True)))
    filled = list(itertools.islice(holding, 2))
    if len(filled) == 1 and not loose:
        inner_folders, inner_images = _entries(filled[0], any_file)
        if inner_folders and not inner_images:  # a wrapper, as archives unpack
            return read_folders(filled[0], split, lenient, any_file)
    if split is not None and (splits or not lenient):
        raise InputError(f"{root} has no folder for --split {split}. {choices(split, names)}")
    if splits:
        raise InputError(
            f"{root} holds the splits {listing(names)}, not classes. "
            "Name one of those folders, or add --split NAME."
        )
    if loose and not filled and all(shapes := [label_in_name(file.name) for file in loose]):
        return FileImages(root, root, [file.name for file in loose], shapes)
    if loose:
        raise InputError(
            f"{root} holds images outside any class folder, such as {loose[0].name}. "
            "Move each into a folder named after its class, or give a CSV with path and label."
        )
    found = [f"{f.name}/{name}" for f in folders for name in names_under(f, True, strict=True)]
    files, notes = _images_among(root, found, any_file)
    if not files:
        raise InputError(
            f"{root} holds no images. Give a folder with one folder of images for each class, "
            f"or a CSV with path and label columns. {' '.join(notes)}".strip()
        )
    kept = _separate_masks(root, files)
    held, tops = ({file.partition("/")[0] for file in some} for some in (files, kept.images))
    # With `images/` beside `masks/`, the classes are one folder further in.
    inside = len(tops) == 1 < len(held)
    if inside and any(file.count("/") < 2 for file in kept.images):
        raise InputError(
            f"{root} holds images and their masks, but no class folders. "
            "Give a manifest with the columns path, label and mask."
        )
    labels = [file.split("/")[inside] for file in kept.images]
    if all(map(_STORE.fullmatch, stores := sorted(set(labels)))):
        tables = listing((file.name for file in contents(root)[1] if is_table(file)), 4)
        source = f" The labels may be in {tables}." if tables else ""
        raise InputError(
            f"{root} keeps its images in {listing(stores, 4)}, which names no class.{source} "
            "Give a CSV with path and label, or sort the images into a folder for each class."
        )
    images = _listed(root, kept, labels)
    if empty := [printable(name) for name in names if name not in held]:
        notes += (f"No images are in {listing(empty)}, so that is no class.",)
    images.notes = (*notes, *images.notes)
    return images


def images_under(root: Path, any_file: bool = False) -> list[str]:
    """Lists the images at any depth of a folder, without their masks."""
    if not (files := list(names_under(root, any_file, strict=True))):
        raise InputError(f"{root} holds no images. Give a folder of them, or a CSV of their paths.")
    return _separate_masks(root, files).images


def _split_folders(folders: list[Path]) -> dict[str, str]:
    """The folders that are splits, such as `seg_train` and `seg_test`, by role. Else none."""
    named = {SPLIT_NAMES[m[1].lower()]: f for f in folders if (m := _SPLIT.fullmatch(f.name))}
    plain = sum(bool(_PLAIN_SPLIT.fullmatch(folder.name)) for folder in folders) > 1
    # The classes `bullet_train` and `test_tube` hold images, where splits hold class folders.
    nested = sum(bool(contents(folder)[0]) for folder in named.values()) > 1
    are_splits = len(folders) > 1 and (plain or nested or len(named) == len(folders))
    return {role: folder.name for role, folder in named.items()} if are_splits else {}


def _listed(
    root: Path, kept: _ImagesAndMasks, labels: list[str], domains: Sequence[str] | None = None
) -> FileImages:
    labels, notes = unify_spelling("the folders' names", labels)
    images = FileImages(
        root,
        root,
        kept.images,
        labels,
        attributes=None if domains is None else {DOMAIN: domains},
        masks={OBJECT: kept.masks} if any(kept.masks) else None,
    )
    images.notes = (*kept.notes, *notes)
    return images


def _images_among(
    root: Path, files: list[str], any_file: bool
) -> tuple[list[str], tuple[str, ...]]:
    """Returns the files that are images, and a note of those that were passed over."""
    images, others = [], Counter[str]()
    for file in files:
        if is_image(root, file, any_file):
            images.append(file)
        else:
            others[printable(posixpath.splitext(file)[1].lower())] += 1
    note = (
        f"Passed over {counted(others.total(), 'file')} ending in {listing(others, 4)}. "
        "To decode other formats, give --loader."
    )
    return images, (note,) * bool(others)


def read_domain_folders(root: Path, any_file: bool = False) -> FileImages:
    """Lists DOMAIN/CLASS/image, as DomainBed lays its data sets out."""
    mend = "Arrange the images as DOMAIN/CLASS/image, or give a manifest with a domain column."
    files = list(names_under(root, any_file, strict=True))
    if not files:
        raise InputError(f"{root} holds no images. {mend}")
    if (shallowest := min(files, key=lambda file: file.count("/"))).count("/") < 2:
        raise InputError(f"{root / shallowest} is not inside a domain's class folder. {mend}")
    names = sorted({file.partition("/")[0] for file in files})
    if len(names) == 1 and shallowest.count("/") > 2:  # a wrapper, as archives unpack
        return read_domain_folders(root / names[0], any_file)
    if all(name.casefold() in SPLIT_NAMES for name in names):
        raise InputError(f"{root} holds the splits {listing(names)}, not domains. {mend}")
    kept = _separate_masks(root, files, depth=2)
    parts = [file.split("/") for file in kept.images]
    return _listed(root, kept, [p[1] for p in parts], [printable(p[0]) for p in parts])


def _entries(folder: Path, any_file: bool = False) -> tuple[list[Path], list[Path]]:
    """Returns a folder's sub-folders and its images."""
    folders, files = contents(folder)
    return folders, [file for file in files if is_image(folder, file.name, any_file)]
