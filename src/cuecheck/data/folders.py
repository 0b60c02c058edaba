"""A folder of class folders."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import printable
from cuecheck.core.text import counted
from cuecheck.data.decode import IMAGE_SUFFIXES
from cuecheck.data.imageset import FileImages
from cuecheck.data.request import DOMAIN, SPLIT_NAMES, find_split
from cuecheck.data.stimuli import shape_in_name

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_NEVER_IMAGES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".md", ".db", ".ini", ".py")


def read_folders(
    root: Path, split: str | None = None, lenient: bool = False, any_file: bool = False
) -> FileImages:
    """With `lenient`, a folder that has no splits is taken whole."""
    folders, loose = _entries(root)
    names = [folder.name for folder in folders]
    if split is not None and (chosen := find_split(split, names)):
        return read_folders(root / chosen, any_file=any_file)
    holding = (folder for folder in folders if any(images_under(folder, set(), any_file)))
    filled = list(itertools.islice(holding, 2))
    if len(filled) == 1 and not loose:
        inner_folders, inner_images = _entries(filled[0], any_file)
        if inner_folders and not inner_images:  # a wrapper, as archives unpack
            return read_folders(filled[0], split, lenient, any_file)
    only_splits = len(names) > 1 and all(name.casefold() in SPLIT_NAMES for name in names)
    if split is not None and (only_splits or not lenient):
        raise InputError(f"{root} has no folder for --split {split}. {choices(split, names)}")
    if only_splits:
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
    found = [path.relative_to(root) for f in folders for path in images_under(f, set(), True)]
    files, notes = _images_among(found, any_file)
    if not files:
        raise InputError(
            f"{root} holds no images. Give a folder with one folder of images for each class, "
            f"or a CSV with path and label columns. {' '.join(notes)}".strip()
        )
    images = FileImages(root, root, [f.as_posix() for f in files], [f.parts[0] for f in files])
    if empty := [printable(name) for name in names if printable(name) not in images.class_names]:
        notes += (f"No images are in {listing(empty)}, so that is no class.",)
    images.notes = notes
    return images


def _images_among(files: list[Path], any_file: bool) -> tuple[list[Path], tuple[str, ...]]:
    """With a note of the rest, which may be images in a format of their own."""
    if any_file:
        return files, ()
    suffixes = Counter(printable(file.suffix.lower()) for file in files)
    others = {suffix: count for suffix, count in suffixes.items() if suffix not in IMAGE_SUFFIXES}
    note = (
        f"Passed over {counted(sum(others.values()), 'file')} ending in {listing(others, 4)}. "
        "To decode other formats, give --loader."
    )
    return [f for f in files if f.suffix.lower() in IMAGE_SUFFIXES], (note,) * bool(others)


def read_domain_folders(root: Path, any_file: bool = False) -> FileImages:
    """DOMAIN/CLASS/image, as DomainBed lays its data sets out."""
    mend = "Arrange the images as DOMAIN/CLASS/image, or give a manifest with a domain column."
    files = [path.relative_to(root) for path in images_under(root, set(), any_file)]
    if not files:
        raise InputError(f"{root} holds no images. {mend}")
    if len((shallowest := min(files, key=lambda file: len(file.parts))).parts) < 3:
        raise InputError(f"{root / shallowest} is not inside a domain's class folder. {mend}")
    names = sorted({file.parts[0] for file in files})
    if len(names) == 1 and len(shallowest.parts) > 3:  # a wrapper, as archives unpack
        return read_domain_folders(root / names[0], any_file)
    if all(name.casefold() in SPLIT_NAMES for name in names):
        raise InputError(f"{root} holds the splits {listing(names)}, not domains. {mend}")
    return FileImages(
        root,
        root,
        [file.as_posix() for file in files],
        [file.parts[1] for file in files],
        attributes={DOMAIN: [printable(file.parts[0]) for file in files]},
    )


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Sub-folders and files, without the litter of editors and operating systems."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted(
                (entry.name, entry.is_dir())
                for entry in scan
                if not entry.name.startswith(".") and entry.name not in _LITTER
            )
    except OSError as error:
        raise InputError(
            f"{folder} cannot be listed: {error.strerror}. Check its permissions."
        ) from error
    return (
        [folder / name for name, is_folder in entries if is_folder],
        [folder / name for name, is_folder in entries if not is_folder],
    )


def _entries(folder: Path, any_file: bool = False) -> tuple[list[Path], list[Path]]:
    """Sub-folders and images."""
    folders, files = contents(folder)
    if any_file:
        return folders, [file for file in files if file.suffix.lower() not in _NEVER_IMAGES]
    return folders, [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def images_under(folder: Path, visited: set[Path], any_file: bool = False) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link back to a parent
        return
    visited.add(folder.resolve())
    folders, images = _entries(folder, any_file)
    yield from images
    for inner in folders:
        yield from images_under(inner, visited, any_file)
