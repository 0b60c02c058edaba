"""A folder of class folders."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import printable
from cuecheck.core.text import counted
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import FileImages
from cuecheck.data.listing import contents, is_image, names_under
from cuecheck.data.mask_files import Sorted, sort_out
from cuecheck.data.request import DOMAIN, SPLIT_NAMES, find_split, split_role
from cuecheck.data.spelling import one_spelling
from cuecheck.data.stimuli import shape_in_name

_SPLIT = re.compile(
    rf"(?:.*[ _-])?({'|'.join(SPLIT_NAMES)})(?:[ _-]?(?:set|data|dataset|images|dir))?",
    re.IGNORECASE,
)


def read_folders(
    root: Path, split: str | None = None, lenient: bool = False, any_file: bool = False
) -> FileImages:
    """With `lenient`, a folder that has no splits is taken whole."""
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
    if loose and not filled and all(shapes := [shape_in_name(file.name) for file in loose]):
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
    kept = sort_out(root, files)
    held, tops = ({file.partition("/")[0] for file in some} for some in (files, kept.images))
    # With `images/` beside `masks/`, the classes are one folder further in.
    inside = len(tops) == 1 < len(held)
    if inside and any(file.count("/") < 2 for file in kept.images):
        raise InputError(
            f"{root} holds images and their masks, but no class folders. "
            "Give a manifest with the columns path, label and mask."
        )
    images = _listed(root, kept, [file.split("/")[inside] for file in kept.images])
    if empty := [printable(name) for name in names if name not in held]:
        notes += (f"No images are in {listing(empty)}, so that is no class.",)
    images.notes = (*notes, *images.notes)
    return images


def _split_folders(folders: list[Path]) -> dict[str, str]:
    """The folders that are splits, such as `seg_train` and `seg_test`, by role. Else none."""
    named = {SPLIT_NAMES[m[1].lower()]: f for f in folders if (m := _SPLIT.fullmatch(f.name))}
    plain = all(folder.name.casefold() in SPLIT_NAMES for folder in folders)
    # The classes `bullet_train` and `test_tube` hold images, where splits hold class folders.
    nested = sum(bool(contents(folder)[0]) for folder in named.values()) > 1
    are_splits = len(folders) > 1 and (plain or nested or len(named) == len(folders))
    return {role: folder.name for role, folder in named.items()} if are_splits else {}


def _listed(
    root: Path, kept: Sorted, labels: list[str], domains: Sequence[str] | None = None
) -> FileImages:
    labels, notes = one_spelling("the folders' names", labels)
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
    """With a note of the rest, which may be images in a format of their own."""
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
    """DOMAIN/CLASS/image, as DomainBed lays its data sets out."""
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
    kept = sort_out(root, files, depth=2)
    parts = [file.split("/") for file in kept.images]
    return _listed(root, kept, [p[1] for p in parts], [printable(p[0]) for p in parts])


def _entries(folder: Path, any_file: bool = False) -> tuple[list[Path], list[Path]]:
    """Sub-folders and images."""
    folders, files = contents(folder)
    return folders, [file for file in files if is_image(folder, file.name, any_file)]
